"""Snapshots of a strategy's model and optimizer, which are run and restored without replacing either object."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from avalanche.models import TrainEvalModel
from torch import Tensor, nn
from torch.optim import Optimizer

from ocl_recur.avalanche.class_means import RunningClassMeans, compute_embeddings
from ocl_recur.networks.torch.tensors import clone_tree
from ocl_recur.networks.torch.weight_swapping import locate_tensors, swap_tensor_data, use_forward_pre_hook
from ocl_recur.state import Stateful

MAX_FORWARD_VALUES = 2**18  # input values per forward pass, so that large images fit in device memory
MIN_FORWARD_ROWS = 32  # rows per forward pass, however large they are
CLASS_MASK_BUFFER_NAME = "active_units"  # the buffer in which `IncrementalClassifier` marks its enabled classes
CLASS_MEANS_NAME = (
    ".class_means"  # the key of `RunningClassMeans.means` in a snapshot; no module has such a tensor name
)


@dataclass
class ModelSnapshot(Stateful, tag="model-snapshot"):
    """Tensors and optimizer state, keyed by name because a growing head replaces its parameter objects."""

    tensors: dict[str, Tensor]
    """All buffers, and the weights that have ever been trainable. The other weights are the same in all states."""
    optimizer_state: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The optimizer's state for each weight. Hyperparameters are omitted, because the scheduler controls them."""


class StrategyModel:
    """A view of a module's current tensors. Create a new one whenever Avalanche may have adapted the module.

    With `class_means`, the module outputs embeddings. The means then classify them, and are part of each state.
    """

    def __init__(self, module: nn.Module, class_means: RunningClassMeans | None = None) -> None:
        self.module, self.class_means = module, class_means
        self.submodules = list(module.modules())
        self.train_eval_modules = [layer for layer in self.submodules if isinstance(layer, TrainEvalModel)]
        self.parameters = dict(module.named_parameters())
        # Buffers are looked up on each use, because a layer may replace one instead of modifying it in place.
        buffer_names = [name for name, _ in module.named_buffers()]
        self.buffer_locations = dict(zip(buffer_names, locate_tensors(module, buffer_names), strict=True))

    def create_snapshot(self, trained_names: Collection[str], optimizer: Optimizer | None = None) -> ModelSnapshot:
        """Copy the weights in `trained_names`, the buffers and, if `optimizer` is given, its state."""
        tensors = {
            name: tensor
            for name, tensor in self.get_named_tensors().items()
            if name in trained_names or name not in self.parameters
        }
        states = optimizer.state if optimizer else {}
        optimizer_state = {name: states[weight] for name, weight in self.parameters.items() if weight in states}
        return ModelSnapshot(clone_tree(tensors), clone_tree(optimizer_state))

    @torch.no_grad()
    def restore_snapshot(self, state: ModelSnapshot, optimizer: Optimizer) -> None:
        """Copy `state` into the module's tensors in place, so that the references of `optimizer` stay valid."""
        for name, tensor, stored in self.align_tensors(state):
            # Classes that appeared after the snapshot must stay enabled, or they could not be learned.
            tensor.copy_(torch.maximum(tensor, stored) if name.endswith(CLASS_MASK_BUFFER_NAME) else stored)
        for name, weight in self.parameters.items():
            optimizer.state.pop(weight, None)
            if name in state.optimizer_state:
                optimizer.state[weight] = clone_tree(state.optimizer_state[name])

    def forward_with_states(self, states: Sequence[ModelSnapshot], X: Tensor, training: bool = False) -> list[Any]:
        """Return the module's output in evaluation mode under each state, leaving its weights and mode unchanged.

        A `TrainEvalModel` has an evaluation head that is fitted to the active weights after each experience. Its
        training head is used instead for stored states, and also for the active state if `training` is true.
        """
        outputs = []
        with self.use_eval_mode():
            for state in states:
                aligned = list(self.align_tensors(state))
                self._select_heads(training or bool(state.tensors))
                with swap_tensor_data([tensor for _, tensor, _ in aligned], [stored for _, _, stored in aligned]):
                    outputs.append(self._compute_logits(X.clone()))  # the first layer may modify its input in place
        return outputs

    def update_class_means(self, X: Tensor, labels: Tensor) -> None:
        assert self.class_means is not None
        with self.use_eval_mode():
            self.class_means.update(compute_embeddings(self.module, X.clone()), labels)

    def forward_with_features(self, X: Tensor) -> tuple[Any, Tensor]:
        """Return the active state's output, and the input of the last linear layer (the output, if there is none)."""
        if self.class_means is not None:
            with self.use_eval_mode():
                embeddings = compute_embeddings(self.module, X.clone())
                return self.class_means.compute_logits(embeddings), embeddings
        features: list[Tensor] = []

        def record_inputs(layer: nn.Module, inputs: tuple) -> None:
            features[:] = [tensor for tensor in inputs[:1] if len(tensor) == len(X)] or features

        with use_forward_pre_hook([layer for layer in self.submodules if isinstance(layer, nn.Linear)], record_inputs):
            output = self.forward_with_states([ModelSnapshot({})], X)[0]
        return output, features[0] if features else output

    @staticmethod
    def compute_batch_size(X: np.ndarray) -> int:
        """Return the number of rows of `X` to process in one forward pass."""
        return max(MAX_FORWARD_VALUES // X[0].size, MIN_FORWARD_ROWS)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Disable gradients and training mode, but select the training head of a `TrainEvalModel`."""
        modes = [layer.training for layer in self.submodules]
        self.module.eval()
        self._select_heads(True)
        try:
            with torch.no_grad():
                yield
        finally:
            for layer, was_training in zip(self.submodules, modes, strict=True):
                vars(layer)["training"] = was_training

    def _select_heads(self, training: bool) -> None:
        for layer in self.train_eval_modules:
            layer.training = training

    def _compute_logits(self, X: Tensor) -> Any:
        if self.class_means is None:
            return self.module(X)
        return self.class_means.compute_logits(compute_embeddings(self.module, X))

    def get_named_tensors(self) -> dict[str, Tensor]:
        buffers = {name: getattr(*location) for name, location in self.buffer_locations.items()}
        return self.parameters | buffers | ({CLASS_MEANS_NAME: self.class_means.means} if self.class_means else {})

    def align_tensors(self, state: ModelSnapshot) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield the name, the module's tensor and the stored tensor for each tensor that both have.

        If the module's tensor has grown, the one in `state` is replaced with a zero-padded copy.
        """
        for name, tensor in self.get_named_tensors().items():
            if (stored := state.tensors.get(name)) is None:
                continue
            if stored.shape != tensor.shape:
                overlap = tuple(slice(min(sizes)) for sizes in zip(stored.shape, tensor.shape, strict=True))
                state.tensors[name] = torch.zeros_like(tensor)
                state.tensors[name][overlap] = stored[overlap]
                state.optimizer_state.pop(name, None)  # as Avalanche does when it resizes a parameter
            yield name, tensor, state.tensors[name]
