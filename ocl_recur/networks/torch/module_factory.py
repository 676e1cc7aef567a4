"""Creation of private instances of a user's module, validated against the input shape."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ocl_recur.networks.torch.layer_trace import trace_layers

PROBE_BATCH_SIZE = 2  # the smallest size that distinguishes the batch axis from an axis of length 1

HeadFactory = Callable[[int, int], Mapping[str, nn.Module]]


def validate_device(device: str | torch.device) -> torch.device:
    """Return `device` as a `torch.device`, or raise `ValueError` if it is unavailable."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the backend
        raise ValueError(f"device {str(device)!r} cannot be used: {summarize_error(error)}") from error
    return torch.device(device)


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`."""
    return str(error).strip().partition("\n")[0]


def disable_autocast(device: torch.device) -> AbstractContextManager:
    """Return a context manager that disables autocast on `device` if it is enabled."""
    is_enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()


def get_output_field(outputs: Any, name: str) -> Any:
    """Return the attribute or key `name` of a module's outputs, or None."""
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def extract_logits(outputs: Any) -> Tensor:
    """Return `outputs` if it is a tensor, or else its `logits` attribute or key, as in Hugging Face models."""
    if isinstance(outputs, Tensor):
        return outputs
    if not isinstance(logits := get_output_field(outputs, "logits"), Tensor):
        raise TypeError(f"the module must return one tensor or an object with `.logits`; got {type(outputs).__name__}")
    return logits


def find_embedding_layers(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]


class ModuleWithHeads(nn.Module):
    """A user's module with a learner's further heads, so that one state holds the tensors of both."""

    def __init__(self, module: nn.Module, heads: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.module, self.heads = module, nn.ModuleDict(heads)

    def forward(self, X: Tensor) -> Any:
        return self.module(X)


class BuiltModule(NamedTuple):
    module: nn.Module
    input_shape: tuple[int, ...]
    dtype: torch.dtype
    """The dtype of the module's inputs."""
    output_count: int


class ModuleFactory:
    """Builds independent modules. If `create_module` reuses layers, as `lambda: net` does, each result is copied."""

    def __init__(self, create_module: Callable[[], nn.Module]) -> None:
        if isinstance(create_module, nn.Module):
            raise TypeError(
                "module must be a function that returns a module, not an instance: write module=lambda: net"
            )
        if not callable(create_module):
            raise TypeError(
                f"module must be a function that returns a torch.nn.Module; got {type(create_module).__name__}"
            )
        self.create_module = create_module
        self.shares_parameters: bool | None = None

    def build_module(
        self,
        input_shape: tuple[int, ...],
        has_integer_inputs: bool,
        device: torch.device,
        create_heads: HeadFactory | None = None,
    ) -> BuiltModule:
        """Create a module on `device`, and run a probe batch of `input_shape` rows to initialize its lazy layers."""
        module = self._instantiate_module()
        if self.shares_parameters is None:
            second_module = self._instantiate_module()
            first_ids, second_ids = (
                {*map(id, chain(instance.modules(), instance.parameters()))} for instance in (module, second_module)
            )
            self.shares_parameters = not first_ids.isdisjoint(second_ids)
        if self.shares_parameters:
            module = _copy_module(module)
        outputs, dtype = _probe_module(module.to(device).eval(), input_shape, has_integer_inputs, device)
        logits = extract_logits(outputs)
        if logits.shape[:1] != (PROBE_BATCH_SIZE,) or logits.squeeze().ndim > 2:
            raise ValueError(
                f"the module must return rows × outputs; got shape {tuple(logits.shape)} "
                f"for a batch of shape {(PROBE_BATCH_SIZE, *input_shape)}"
            )
        output_count = logits.numel() // PROBE_BATCH_SIZE
        if create_heads is not None:
            probe = torch.zeros(PROBE_BATCH_SIZE, *input_shape, dtype=dtype, device=device)
            feature_count = trace_layers(module, probe, lambda X: extract_logits(module(X))).feature_count
            heads = ModuleWithHeads(module, create_heads(feature_count, output_count))
            heads.heads.to(device, torch.promote_types(logits.dtype, torch.float32))
            return BuiltModule(heads.eval(), input_shape, dtype, output_count)
        return BuiltModule(module, input_shape, dtype, output_count)

    def _instantiate_module(self) -> nn.Module:
        module = self.create_module()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module() must return a torch.nn.Module; got {type(module).__name__}")
        return module


def _copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy. Pruning and weight normalization cache results of autograd, which `deepcopy` rejects."""
    values = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in values if not value.is_leaf})


def _probe_module(
    module: nn.Module, input_shape: tuple[int, ...], has_integer_inputs: bool, device: torch.device
) -> tuple[Any, torch.dtype]:
    """Run `module` on a batch of zeros in the most precise dtype that it accepts. Return the outputs and the dtype."""
    float_dtypes = {
        torch.float32,
        *(parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()),
    }
    dtypes = sorted(float_dtypes, key=lambda dtype: (-dtype.itemsize, str(dtype)))
    if find_embedding_layers(module):
        dtypes.insert(0 if has_integer_inputs else len(dtypes), torch.int64)
    errors = []
    # Try without the caller's autocast first, because a later call may be made outside it.
    for autocast_context, dtype in product((disable_autocast, nullcontext), dtypes):
        try:
            with autocast_context(device), torch.no_grad():  # type: ignore[operator]
                return module(torch.zeros(PROBE_BATCH_SIZE, *input_shape, dtype=dtype, device=device)), dtype
        except Exception as error:
            errors.append(error)
    dtype_names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
    causes = "; ".join(dict.fromkeys(map(summarize_error, errors)))
    raise ValueError(f"the module does not take {dtype_names} rows of shape {input_shape}: {causes}") from errors[0]
