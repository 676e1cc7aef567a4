"""A trained state as an independent `torch.nn.Module`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ocl_recur.networks.torch.executor import partition_tensors
from ocl_recur.networks.torch.input_transform import scale_inputs
from ocl_recur.networks.torch.layer_trace import forward_with_layer_inputs, pool_features
from ocl_recur.networks.torch.module_factory import ModuleWithHeads, extract_logits
from ocl_recur.networks.torch.module_state import ModuleState
from ocl_recur.networks.torch.network import EVALUATION_SEED, ModuleNetwork
from ocl_recur.networks.torch.randomness import fork_global_rngs
from ocl_recur.networks.torch.tensors import MASKED_LOGIT
from ocl_recur.preprocessing import scaling
from ocl_recur.preprocessing.dict_module import DictInputModule


def export_module(
    network: ModuleNetwork,
    state: ModuleState,
    is_assigned: np.ndarray | None = None,
    log_prior: np.ndarray | None = None,
    head_index: int = 0,
    class_means: np.ndarray | None = None,
) -> nn.Module:
    """Return a module in evaluation mode that predicts as `state` does. It is the user's own class if that suffices.

    Parameters
    ----------
    is_assigned
        Whether each of the first logits has a class. The other logits are masked. None in regression.
    log_prior
        Replaces the state's own class prior.
    head_index
        The labelling head.
    class_means
        If given, the logits are the products of the normalized embedding with these vectors.
    """
    executor = network.executor
    assert executor is not None
    with fork_global_rngs(EVALUATION_SEED, executor.device), torch.inference_mode(False), torch.no_grad():
        module = network.build_module()
        weights, buffers, frozen = partition_tensors(module)
        values = [*network.get_averaged_tensors(state), *(network.frozen_tensors[name] for name in frozen)]
        for tensor, value in zip((weights | buffers | frozen).values(), values, strict=True):
            tensor.data = value.to(tensor.dtype, copy=True)
        module = module.module if isinstance(module, ModuleWithHeads) else module
        module = module.module if isinstance(module, DictInputModule) else module
        arrays, output_count = network.get_transform_arrays(state), executor.output_count
        arrays.pop("mappings", None)
        bias, used_count = np.zeros(output_count), network.output_count
        if class_means is not None:
            arrays["class_means"] = np.pad(class_means, ((0, output_count - len(class_means)), (0, 0)))
        elif head_index and (heads := state.labelling_heads) is not None:
            mapping = heads.mappings[head_index]
            arrays["output_weight"] = np.pad(mapping - 1 / len(mapping), (0, output_count - len(mapping)))
            arrays["feature_weight"] = heads.averaged_deltas[head_index - 1].numpy(force=True)
            bias -= arrays["feature_weight"] @ heads.feature_mean.numpy(force=True)
        elif network.scales_targets and state.target_scaler_state is not None:
            arrays["output_weight"] = (
                np.eye(used_count, output_count) * state.target_scaler_state[scaling.SCALE, :, None]
            )
            bias = state.target_scaler_state[scaling.CENTER].copy()
        if is_assigned is not None:
            bias[:used_count] += network.get_log_prior(state) if log_prior is None else log_prior
            bias[~np.isin(np.arange(output_count), np.flatnonzero(is_assigned[:used_count]))] = MASKED_LOGIT
        if bias.any():
            arrays["bias"] = bias
        averages_flips = network.averages_flips and class_means is None
        if arrays or averages_flips:
            module = ScaledModule(module, arrays, executor.dtype, averages_flips).to(executor.device)
        return module.eval()


class ScaledModule(nn.Module):
    """The user's `module`, between a model's input scaling and its affine map of the outputs.

    Each buffer is optional: `center`, `inverse_scale` and `clip_limit` apply to the inputs, and `output_weight`,
    `feature_weight`, `class_means` and `bias` make the outputs.
    """

    def __init__(
        self, module: nn.Module, arrays: Mapping[str, np.ndarray], dtype: torch.dtype, averages_flips: bool
    ) -> None:
        super().__init__()
        self.module, self.input_dtype, self.averages_flips = module, dtype, averages_flips
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.promote_types(dtype, torch.float32)))

    def forward(self, X: Any = None, **fields: Tensor) -> Tensor:
        tensors = dict(self.named_buffers(recurse=False))
        if not isinstance(X, Tensor):  # the fields of dict rows, as keywords or as one dict
            return self._forward_view(partial(self.module, *filter(None, [X]), **fields), tensors) + tensors.get(
                "bias", 0
            )
        if self.input_dtype.is_floating_point:
            X = X.to(torch.promote_types(self.input_dtype, torch.float32))
            X = scale_inputs(X.where(X.isfinite(), tensors.get("center", 0)), tensors)
        X = X.to(self.input_dtype)
        views = [X, X.flip(3)] if self.averages_flips else [X]
        outputs = torch.stack([self._forward_view(partial(self.module, view), tensors) for view in views]).mean(dim=0)
        return outputs + tensors.get("bias", 0)

    def _forward_view(self, call_module: Callable[[], Any], tensors: dict[str, Tensor]) -> Tensor:
        dtype = torch.promote_types(self.input_dtype, torch.float32)
        if not tensors.keys() & {"feature_weight", "class_means"}:
            outputs = extract_logits(call_module())
            outputs = outputs.reshape(len(outputs), -1).to(dtype)
            return outputs @ tensors["output_weight"].T if "output_weight" in tensors else outputs
        outputs, layer, inputs = forward_with_layer_inputs(self.module, lambda: extract_logits(call_module()))
        if "class_means" in tensors:
            return normalize(inputs.flatten(1).to(dtype)) @ tensors["class_means"].T
        features = pool_features(layer, inputs).to(dtype)
        return outputs.flatten(1).to(dtype) @ tensors["output_weight"].T + features @ tensors["feature_weight"].T
