"""Frozen backbones for feature extraction: a timm model, a user's module, or a sentence embedding model."""

import copy
import hashlib
import inspect
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ocl_recur.core.extras import get_install_command
from ocl_recur.networks.torch.module_factory import find_embedding_layers, summarize_error, validate_device
from ocl_recur.networks.torch.randomness import fork_global_rngs

TIMM_PREFIX = "timm:"
BACKBONE_SEED = 0  # makes a randomly initialized backbone identical when the model is loaded again
MAX_IMAGE_BATCH_SIZE, MAX_ROW_BATCH_SIZE = 32, 256  # a CNN's activations are hundreds of times larger than its inputs
MAX_CACHE_BYTES = 64_000_000  # holds the features of 30,000 rows for a ResNet-18
CACHE_ENTRY_OVERHEAD_BYTES = 300  # size of an entry's key and array header
POOLED_OUTPUT_NAMES = ("pooler_output", "logits", "image_embeds", "text_embeds")  # in order of preference
HIDDEN_STATE_NAME = "last_hidden_state"
UINT8_MAX = 255
MAX_FLOAT_PIXEL_VALUE = 8  # far above 1, which noisy pixels may exceed, and far below `UINT8_MAX`


class FeatureExtractor:
    """Runs a backbone. Recent features are cached by row hash, so that predicting and learning a row take one pass."""

    def __init__(self, network: Any, device: torch.device, transform: Callable[[Tensor], Tensor] | None = None) -> None:
        is_module = isinstance(network, nn.Module)
        self.is_text_model = hasattr(network, "encode") and (not is_module or hasattr(network, "tokenizer"))
        if not (is_module or self.is_text_model):
            raise TypeError(f"backbone() must return a torch module or a sentence model; got {type(network).__name__}")
        self.checksum = _compute_weight_checksum(network) if is_module else 0
        self.network = network.to(device).eval() if is_module else network
        self.device, self.transform, self.resizes_inputs = device, transform, transform is not None
        self._feature_cache: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()  # several models may share one timm extractor

    def extract_features(self, rows: np.ndarray | Sequence[str]) -> np.ndarray:
        """Return the float32 features of `rows`, rows × features. The backbone runs only on uncached rows."""
        keys = list(map(_hash_row, rows))
        batch_size = MAX_IMAGE_BATCH_SIZE if getattr(rows, "ndim", 1) > 2 else MAX_ROW_BATCH_SIZE
        with self._lock:
            features = {key: self._feature_cache[key] for key in keys if key in self._feature_cache}
            uncached_indices = list({key: index for index, key in enumerate(keys) if key not in features}.values())
            for start in range(0, len(uncached_indices), batch_size):
                indices = uncached_indices[start : start + batch_size]
                batch = rows[indices] if isinstance(rows, np.ndarray) else [rows[index] for index in indices]
                for index, row_features in zip(indices, self._forward_batch(batch), strict=True):
                    features[keys[index]] = row_features.copy()
            self._feature_cache.update(features)
            entry_bytes = features[keys[0]].nbytes + CACHE_ENTRY_OVERHEAD_BYTES
            while len(self._feature_cache) * entry_bytes > MAX_CACHE_BYTES:
                self._feature_cache.popitem(last=False)
        return np.stack([features[key] for key in keys])

    def clear_cache(self) -> None:
        with self._lock:
            self._feature_cache.clear()

    def _forward_batch(self, rows: Any) -> np.ndarray:
        """Run the backbone on one batch of arrays or texts, and return its outputs as rows × features."""
        with fork_global_rngs(BACKBONE_SEED, self.device, torch_only=True), torch.no_grad():
            if self.is_text_model:
                outputs = torch.as_tensor(self.network.encode(rows))
            else:
                inputs = self._prepare_inputs(rows)
                try:
                    outputs = self._run_module(inputs)
                except (RuntimeError, IndexError, AssertionError) as error:
                    cause = summarize_error(error)
                    raise ValueError(f"the backbone does not take rows of shape {rows.shape[1:]}: {cause}") from error
        if outputs.shape[:1] != (len(rows),):
            raise ValueError(f"the backbone must return rows × features; got shape {tuple(outputs.shape)}")
        return outputs.reshape(len(rows), -1).float().cpu().numpy()

    def _run_module(self, inputs: Tensor) -> Tensor:
        """Return the module's output or, of a Hugging Face model, its pooled output or else its mean hidden state."""
        outputs = self.network(inputs)
        if isinstance(outputs, Tensor):
            return outputs
        fields = _get_output_fields(outputs)
        if name := next((name for name in POOLED_OUTPUT_NAMES if name in fields), None):
            return fields[name]
        if (hidden_states := fields.get(HIDDEN_STATE_NAME)) is None:
            raise TypeError(
                f"the backbone must return a tensor, or one of {', '.join(POOLED_OUTPUT_NAMES)} and"
                f" {HIDDEN_STATE_NAME}; got {type(outputs).__name__}"
            )
        if hidden_states.ndim != 3:  # a convolutional model has its channels first
            return hidden_states.reshape(*hidden_states.shape[:2], -1).mean(dim=2)
        pad_id = getattr(getattr(self.network, "config", None), "pad_token_id", None)
        if pad_id is None or inputs.is_floating_point() or (is_token := inputs != pad_id).all():
            return hidden_states.mean(dim=1)
        if "attention_mask" in inspect.signature(self.network.forward).parameters:
            hidden_states = _get_output_fields(self.network(inputs, attention_mask=is_token.long()))[HIDDEN_STATE_NAME]
        return hidden_states.where(is_token[..., None], 0).sum(dim=1) / is_token.sum(dim=1, keepdim=True).clamp(min=1)

    def _prepare_inputs(self, X: np.ndarray) -> Tensor:
        """Convert `X` to the backbone's input: int64 ids for embeddings, or floats with 0 for non-finite values."""
        if X.dtype.kind in "iu" and find_embedding_layers(self.network) and not self.resizes_inputs:
            return torch.as_tensor(X.astype(np.int64), device=self.device)
        inputs = torch.as_tensor(np.nan_to_num(X.astype(np.float32), posinf=0, neginf=0), device=self.device)
        if self.transform is not None:
            inputs = self.transform(_to_rgb_channels_first(inputs / UINT8_MAX if X.dtype == np.uint8 else inputs))
        return inputs.to(next((p.dtype for p in self.network.parameters() if p.is_floating_point()), torch.float32))


def load_feature_extractor(source: Any, device: Any) -> FeatureExtractor:
    """Create the extractor for `source`, which is `"timm:NAME"` or a function that returns the backbone."""
    if isinstance(source, str):
        if not source.startswith(TIMM_PREFIX):
            raise ValueError(f"a backbone name must be like 'timm:resnet18.a1_in1k'; got {source!r}")
        return _load_timm_extractor(source.removeprefix(TIMM_PREFIX), validate_device(device))
    if isinstance(source, nn.Module) or not callable(source):
        raise TypeError("backbone must be a name or a function that returns a module: write backbone=lambda: net")
    with fork_global_rngs(BACKBONE_SEED, torch.device("cpu")):
        network = source()
    # Copy the module, because the user may train the original later.
    return FeatureExtractor(
        copy.deepcopy(network) if isinstance(network, nn.Module) else network, validate_device(device)
    )


@lru_cache(maxsize=1)
def _load_timm_extractor(name: str, device: torch.device) -> FeatureExtractor:
    """Load a pretrained timm model. The result is cached, so that models in one process share their features."""
    try:
        import timm
    except ImportError:
        raise ImportError(f"a timm backbone needs the timm extra: {get_install_command('timm')}") from None
    # timm also accepts hub repositories and local directories, which a checkpoint must not be able to load.
    if name not in {*timm.list_pretrained(), *timm.list_models(pretrained=True, include_tags=False)}:
        raise ValueError(f"timm has no pretrained model {name!r}; see timm.list_pretrained() for the valid names")
    with fork_global_rngs(BACKBONE_SEED, torch.device("cpu")):
        network = timm.create_model(name, pretrained=True, num_classes=0)
    transform = timm.data.create_transform(**(config := timm.data.resolve_model_data_config(network)))
    if config.get("crop_mode") == "border":
        # timm pads with the mean as 8-bit values, which only a PIL image accepts. After normalization, the mean is 0.
        resize, pad, *normalization = transform.transforms
        pad.fill, transform.transforms = 0, [resize, *normalization, pad]
    return FeatureExtractor(network, device, transform)


def _to_rgb_channels_first(images: Tensor) -> Tensor:
    """Convert greyscale or RGB images, with channels first, last or absent, to rows × 3 × height × width."""
    shape = tuple(images.shape[1:])
    images = images[:, None] if len(shape) == 2 else images
    if images.ndim == 4 and images.shape[1] not in (1, 3):
        images = images.permute(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise ValueError(f"a timm backbone needs images of shape channels × height × width; got rows of shape {shape}")
    if images.max() > MAX_FLOAT_PIXEL_VALUE:
        raise ValueError(f"a timm backbone needs uint8 pixels or floats from 0 to 1; got a maximum of {images.max():g}")
    return images.expand(-1, 3, -1, -1)


def _get_output_fields(outputs: Any) -> dict[str, Tensor]:
    """Return the tensors of a mapping or a record by name. A plain tuple starts with the hidden state."""
    if isinstance(outputs, tuple | list):
        outputs = dict(zip(getattr(outputs, "_fields", [HIDDEN_STATE_NAME]), outputs, strict=False))
    fields = outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {})
    return {name: value for name, value in fields.items() if isinstance(value, Tensor)}


def _hash_row(row: np.ndarray | str) -> bytes:
    if isinstance(row, str):
        return hashlib.sha256(row.encode(errors="surrogatepass")).digest()
    return hashlib.sha256(f"{row.dtype}{row.shape}".encode() + row.tobytes()).digest()


def _compute_weight_checksum(network: nn.Module) -> int:
    checksum = 0
    for tensor in network.state_dict().values():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            checksum = zlib.crc32(tensor.detach().cpu().reshape(-1).float().numpy().tobytes(), checksum)
    return checksum
