"""One instance of a user's module, which runs the weights and buffers of any state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ocl_recur.networks.torch.layer_trace import LayerTrace, forward_with_layer_inputs, pool_features, trace_layers
from ocl_recur.networks.torch.module_factory import (
    PROBE_BATCH_SIZE,
    BuiltModule,
    ModuleWithHeads,
    extract_logits,
    find_embedding_layers,
    get_output_field,
)
from ocl_recur.networks.torch.randomness import is_builtin_torch_class
from ocl_recur.networks.torch.tensors import (
    copy_to_device,
    find_frozen_submodules,
    get_promoted_dtype,
    get_training_dtype,
)
from ocl_recur.networks.torch.weight_swapping import (
    bind_tensor_data,
    locate_tensors,
    swap_tensor_data,
    use_forward_pre_hook,
)

MAX_FORWARD_BATCH_SIZE = 256  # rows per forward pass: a CNN's activations are hundreds of times larger than its inputs

NamedTensors = dict[str, Tensor]


def partition_tensors(module: nn.Module) -> tuple[NamedTensors, NamedTensors, NamedTensors]:
    """Return the trainable parameters, the mutable buffers and the frozen tensors of `module`, each by name."""
    frozen_buffer_ids = {id(buffer) for submodule in find_frozen_submodules(module) for buffer in submodule.buffers()}
    weights: NamedTensors = {}
    buffers: NamedTensors = {}
    frozen: NamedTensors = {}
    for name, parameter in module.named_parameters():
        (weights if parameter.requires_grad else frozen)[name] = parameter
    for name, buffer in module.named_buffers():
        (frozen if id(buffer) in frozen_buffer_ids else buffers)[name] = buffer
    return weights, buffers, frozen


class ModuleExecutor:
    """Binds a state's tensors to one module instance without copying weights, so that a state needs no module.

    Frozen submodules stay in evaluation mode, which fixes their BatchNorm statistics along with their weights.
    """

    def __init__(self, built_module: BuiltModule, device: torch.device) -> None:
        module, self.input_shape, self.dtype, self.output_count = built_module
        self.module = module
        has_heads = isinstance(module, ModuleWithHeads)
        self.user_module: Any = module.module if has_heads else module
        self.extra_heads: Any = module.heads if has_heads else nn.ModuleDict()
        self.device = device
        weights, buffers, frozen = partition_tensors(module)
        self.tensor_shapes = {name: list(tensor.shape) for name, tensor in (weights | buffers | frozen).items()}
        self.frozen_names = list(frozen)
        self.parameters = list(weights.values())
        if not self.parameters:
            raise ValueError("the module has no parameter to train: set requires_grad=True on at least its last layer")
        if any(parameter.is_complex() for parameter in self.parameters):
            raise ValueError("complex trainable parameters are not supported: use separate real and imaginary parts")
        self.master_parameters = [
            p if p.dtype == get_training_dtype(p.dtype) else nn.Parameter(p.float()) for p in self.parameters
        ]
        """The parameters that the optimizer updates. Each half-precision parameter has a float32 master copy here."""
        self.half_precision_masters = {
            p: master for p, master in zip(self.parameters, self.master_parameters, strict=True) if p is not master
        }
        self.dtype_reference = torch.ones((), dtype=get_promoted_dtype(self.master_parameters), device=device)
        """A scalar with the dtype and device in which losses and gradients are computed."""
        self.embedding_layers = find_embedding_layers(module)
        self.validated_id_range: tuple[np.ndarray, np.ndarray] | None = None
        """The minimum and maximum of each column among the rows that passed `check_embedding_ids`."""
        self.device_cache: dict[str, tuple[np.ndarray, Tensor]] = {}
        self.is_builtin_torch_class = all(map(is_builtin_torch_class, module.modules()))
        self.buffer_locations = locate_tensors(module, buffers)

        self.batch_norm_layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
        if not all(layer.track_running_stats for layer in self.batch_norm_layers):
            raise ValueError("BatchNorm needs track_running_stats=True, or a prediction would depend on its batch")
        # Switch modes once to find the affected layers: the module may override `train` to keep some in one mode.
        module.eval()
        eval_mode_layers = [layer for layer in module.modules() if not layer.training]
        module.train()
        self.frozen_output_cache: dict[nn.Module, tuple[Tensor, Tensor]] | None = None
        for submodule in find_frozen_submodules(module):
            submodule.eval()
            vars(submodule)["forward"] = partial(self._forward_frozen_submodule, submodule, submodule.forward)
        self.mode_switched_layers = [layer for layer in eval_mode_layers if layer.training]
        self.batch_norm_layers = [layer for layer in self.batch_norm_layers if layer.training]
        self.training = True
        self.memory_format = torch.contiguous_format
        self.training_autocast_dtype: torch.dtype | None = None
        self.returned_losses: list[Tensor] = []
        """The `loss` fields of the module's outputs with gradients, until a backward pass consumes them."""
        self.row_counts = np.zeros(2, np.int64)
        """The number of rows passed forward, and of those with gradients enabled."""

    @cached_property
    def layer_trace(self) -> LayerTrace:
        with self.use_tensors(self.get_weights(), self.get_buffers()):
            return trace_layers(self.user_module, self._create_probe(), partial(self.forward, training=False))

    def select_image_formats(self) -> None:
        """Use channels-last inputs, and bfloat16 for training on CUDA, each if a trial pass of the module succeeds."""
        changes: list[tuple[str, Any]] = [("memory_format", torch.channels_last)]
        if self.device.type == "cuda" and self.dtype == torch.float32 and torch.cuda.is_bf16_supported(False):
            changes.append(("training_autocast_dtype", torch.bfloat16))
        for name, value in changes:
            valid_value = getattr(self, name)
            setattr(self, name, value)
            # For example, `view` fails on channels-last activations.
            with suppress(RuntimeError, TypeError), self.use_tensors(self.get_weights(), self.get_buffers()):
                with torch.enable_grad(), self.enter_training_autocast():
                    outputs = self.forward(self._create_probe().to(memory_format=self.memory_format), training=True)
                    loss = outputs.sum()
                loss.backward()
                valid_value = value
            setattr(self, name, valid_value)

    def enter_training_autocast(self) -> AbstractContextManager:
        if self.training_autocast_dtype is None:
            return nullcontext()
        # The cache of cast weights would keep stale values in a captured graph.
        return torch.autocast(self.device.type, self.training_autocast_dtype, cache_enabled=False)

    def bind_frozen_tensors(self, frozen_tensors: NamedTensors) -> None:
        """Replace the data of the module's frozen tensors with `frozen_tensors`."""
        tensors = [getattr(*location) for location in locate_tensors(self.module, frozen_tensors)]
        bind_tensor_data(tensors, frozen_tensors.values())

    def bind_tensors(self, weights: list[Tensor], buffers: list[Tensor]) -> None:
        """Bind `weights` to the parameters without copying, and give the module copies of `buffers`.

        The module's changes to the buffers are discarded unless the caller reads them with `get_buffers`.
        """
        bind_tensor_data(self.master_parameters, weights)
        for (layer, name), buffer in zip(self.buffer_locations, buffers, strict=True):
            setattr(layer, name, buffer.clone())

    @contextmanager
    def use_tensors(self, weights: list[Tensor], buffers: list[Tensor]) -> Iterator[None]:
        """Apply `bind_tensors` for the duration of the context, which may lie between a forward and a backward pass."""
        original_buffers, was_training = [getattr(*location) for location in self.buffer_locations], self.training
        tensors = [*self.master_parameters, *self.half_precision_masters]
        with swap_tensor_data(tensors, [tensor.data for tensor in tensors]):
            self.bind_tensors(weights, buffers)
            try:
                yield
            finally:
                self.set_training_mode(was_training)
                for (layer, name), buffer in zip(self.buffer_locations, original_buffers, strict=True):
                    setattr(layer, name, buffer)

    def get_weights(self) -> list[Tensor]:
        return [parameter.data for parameter in self.master_parameters]

    def get_buffers(self) -> list[Tensor]:
        return [getattr(layer, name).detach() for layer, name in self.buffer_locations]

    def get_running_variances(self) -> list[Tensor]:
        """Return BatchNorm's running variances, which are the first tensors to overflow."""
        return [layer.running_var for layer in self.batch_norm_layers]  # type: ignore[misc]

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def get_cached_tensor(self, name: str, values: np.ndarray) -> Tensor:
        """Return a device copy of `values`, cached under `name` until a different array object is passed."""
        if name not in self.device_cache or self.device_cache[name][0] is not values:
            self.device_cache[name] = values, copy_to_device(values, self.device, self.dtype_reference.dtype)
        return self.device_cache[name][1]

    def prepare_inputs(self, X: np.ndarray) -> Tensor:
        """Return a device copy of `X` that the module may modify, with NaN and infinity replaced by 0."""
        inputs = copy_to_device(X, self.device, self.dtype)
        return inputs.nan_to_num_(0, 0, 0) if inputs.is_floating_point() else inputs

    def copy_inputs(self, X: Tensor) -> Tensor:
        """Return a copy of `X` in the module's memory format, which the module may modify."""
        return X.clone(memory_format=self.memory_format if X.ndim == 4 else torch.contiguous_format)

    def forward(self, X: Tensor, training: bool) -> Tensor:
        """Run the module with the bound tensors in training or evaluation mode. Return rows × outputs."""
        self.cast_master_parameters()
        row_count = X.shape[0]
        self.set_training_mode(training, row_count)
        outputs = self.module(X)
        self.row_counts += row_count, row_count * torch.is_grad_enabled()
        if isinstance(loss := get_output_field(outputs, "loss"), Tensor) and loss.requires_grad:
            self.returned_losses.append(loss.mean())
        logits = extract_logits(outputs)
        return logits if logits.ndim == 2 else logits.reshape(row_count, -1)

    def forward_with_features(self, X: Tensor, training: bool, needs_features: bool) -> tuple[Tensor, Tensor | None]:
        """Return the result of `forward`, and if `needs_features` the last layer's inputs as rows × features."""
        if not needs_features:
            return self.forward(X, training), None
        outputs, layer, inputs = forward_with_layer_inputs(self.user_module, lambda: self.forward(X, training))
        return outputs, pool_features(layer, inputs)

    def cast_master_parameters(self) -> None:
        """Update the half-precision parameters from their masters, and clear the autocast cache."""
        masters = self.half_precision_masters
        bind_tensor_data(masters, [master.data.to(parameter.dtype) for parameter, master in masters.items()])

    def set_training_mode(self, training: bool, row_count: int = PROBE_BATCH_SIZE) -> None:
        # `nn.Module.__setattr__` takes as long as a small layer's forward pass.
        set_attribute = object.__setattr__ if self.is_builtin_torch_class else setattr
        if training != self.training:
            for layer in self.mode_switched_layers:
                set_attribute(layer, "training", training)
            self.training = training
        if training:
            for layer in self.batch_norm_layers:
                set_attribute(layer, "training", row_count > 1)  # one row has no variance: use the running statistics

    def compute_embeddings(self, X: Tensor) -> Tensor:
        """Return the flattened inputs of the last linear or convolutional layer to run, or else the outputs."""
        _, _, inputs = forward_with_layer_inputs(self.user_module, lambda: self.forward(X, training=False))
        return inputs.reshape(len(X), -1)

    def check_embedding_ids(self, X: np.ndarray) -> None:
        """Raise `ValueError` if a row of `X` would pass an out-of-range id to an embedding layer.

        Only the rows that hold a new minimum or maximum of a column are run through the module.
        """

        def check_ids(layer: Any, arguments: tuple[Tensor, ...]) -> None:
            for ids in arguments[:1]:
                if len(invalid_ids := ids[(ids < 0) | (ids >= layer.num_embeddings)]):
                    max_id = layer.num_embeddings - 1
                    raise ValueError(f"the module's embedding layer accepts ids 0 to {max_id}, not {invalid_ids[0]}")

        minima, maxima = X.min(axis=0), X.max(axis=0)
        min_rows, max_rows = X.argmin(axis=0), X.argmax(axis=0)
        if self.validated_id_range:
            old_minima, old_maxima = self.validated_id_range
            min_rows, max_rows = min_rows[minima < old_minima], max_rows[maxima > old_maxima]
            minima, maxima = np.minimum(minima, old_minima), np.maximum(maxima, old_maxima)
        row_indices = np.union1d(min_rows, max_rows)
        # A subclass may map the ids to others before the lookup, so only torch's own classes are checked.
        layers = [layer for layer in self.embedding_layers if is_builtin_torch_class(layer)]
        for start in range(0, len(row_indices), MAX_FORWARD_BATCH_SIZE):
            self.bind_tensors(self.get_weights(), self.get_buffers())
            inputs = self.prepare_inputs(X[row_indices[start : start + MAX_FORWARD_BATCH_SIZE]])
            with use_forward_pre_hook(layers, check_ids):
                self.forward(inputs, training=False)
        self.validated_id_range = minima, maxima

    @contextmanager
    def cache_frozen_outputs(self) -> Iterator[None]:
        """Cache the outputs of frozen submodules, so that a backbone runs once for several states on the same rows."""
        self.frozen_output_cache = {}
        try:
            yield
        finally:
            self.frozen_output_cache = None

    def _create_probe(self) -> Tensor:
        return torch.zeros(PROBE_BATCH_SIZE, *self.input_shape, dtype=self.dtype, device=self.device)

    def _forward_frozen_submodule(
        self, submodule: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Call `forward`, or return its cached output if caching is on and the single input tensor is unchanged."""
        if self.frozen_output_cache is None or kwargs or [type(argument) for argument in args] != [Tensor]:
            return forward(*args, **kwargs)
        if submodule in self.frozen_output_cache and torch.equal(self.frozen_output_cache[submodule][0], args[0]):
            return self.frozen_output_cache[submodule][1].clone()
        inputs = args[0].clone()  # inputs and outputs are cloned, since a layer may modify them in place
        outputs = forward(*args)
        if isinstance(outputs, Tensor):
            self.frozen_output_cache[submodule] = inputs, outputs.clone()
        return outputs
