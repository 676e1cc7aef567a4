"""Output heads with which one network serves several conflicting labellings of the same inputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ocl_recur.networks.torch.muon import apply_adamw, compute_width_factor, create_adam_state
from ocl_recur.networks.torch.tensors import map_tree, tree_to_arrays, tree_to_tensors
from ocl_recur.state import Stateful

DELTA_RATE = 0.003
DELTA_WEIGHT_DECAY = 2.0  # strong, because a delta otherwise memorizes its labelling's few stored rows
FEATURE_MEAN_RATE = 0.05  # the deltas see centred features: the common mode of ReLU features would only add noise
TENSOR_FIELDS = ("deltas", "averaged_deltas", "adam_state", "feature_mean")


class LabellingHeads(Stateful, tag="labelling-heads"):
    """Head 0 is the module's own output. Head h outputs `mappings[h] @ logits + deltas[h - 1] @ features`.

    The mapping says which of the module's classes each label names, and is estimated by the method. The delta is
    trained, and learns whatever is no such renaming.
    """

    def __init__(self, output_count: int, feature_count: int, like: Tensor) -> None:
        self.mappings = np.ones((1, 1, 1))
        """Heads × labels × classes. Like the next two arrays, it is replaced and never modified in place."""
        self.visit_start_rows = np.zeros(1, np.int64)
        self.visit_heads = np.zeros(1, np.int64)
        """The head of the rows from each of `visit_start_rows` on."""
        self.active_index = 0
        """The head that `forward` and a learner's `module` apply."""
        self.deltas = like.new_zeros(0, output_count, feature_count)
        self.averaged_deltas = self.deltas.clone()
        self.adam_state = create_adam_state(self.deltas)
        self.feature_mean = like.new_zeros(feature_count)

    @property
    def count(self) -> int:
        return len(self.deltas) + 1

    def get_row_heads(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the head of each stream position."""
        return self.visit_heads[np.searchsorted(self.visit_start_rows[1:], row_indices, side="right")]

    def resize(self, output_count: int) -> None:
        """Add outputs up to `output_count`, with deltas of zero."""
        if (added_count := output_count - self.deltas.shape[1]) > 0:
            self.deltas, self.averaged_deltas, *self.adam_state[:2] = (
                pad(tensor, (0, 0, 0, added_count))
                for tensor in (self.deltas, self.averaged_deltas, *self.adam_state[:2])
            )

    def reset_head(self, index: int) -> None:
        """Set the delta of head `index` to zero. It is an existing head other than 0, or the next one."""

        def reset(tensor: Tensor) -> Tensor:
            return torch.cat([tensor[: index - 1], tensor.new_zeros(1, *tensor.shape[1:]), tensor[index:]])

        self.deltas, self.averaged_deltas = reset(self.deltas), reset(self.averaged_deltas)
        self.adam_state[:2] = map(reset, self.adam_state[:2])

    def copy_head(self, index: int, source: "LabellingHeads") -> None:
        """Take the delta of head `index`, and the feature mean, from a snapshot."""
        self.deltas[index - 1], self.averaged_deltas[index - 1] = (
            source.deltas[index - 1],
            source.averaged_deltas[index - 1],
        )
        self.feature_mean.copy_(source.feature_mean)

    def apply_heads(self, logits: Tensor, features: Tensor, mappings: Tensor, deltas: Tensor) -> Tensor:
        """Return rows × heads × labels from the module's `logits`, with the device copy of `mappings`."""
        class_count = mappings.shape[1]
        logits = logits[:, :class_count]
        outputs = (logits - logits.mean(dim=1, keepdim=True)) @ mappings[1:].flatten(0, 1).T
        outputs = outputs + (features - self.feature_mean) @ deltas[:, :class_count].flatten(0, 1).T
        return torch.cat([logits, outputs], dim=1).unflatten(1, (-1, class_count))

    @torch.no_grad()
    def step(self, gradient: Tensor, features: Tensor, is_finite: Tensor, averaging_rate: float | Tensor) -> None:
        """Train the deltas on their `gradient`, and update the mean with a batch of `features`."""
        rate = DELTA_RATE * compute_width_factor(len(self.feature_mean))
        gradient = gradient.where(is_finite, 0).contiguous()
        apply_adamw([(self.deltas, gradient, *self.adam_state)], rate, DELTA_WEIGHT_DECAY)
        self.averaged_deltas.lerp_(self.deltas, averaging_rate)
        self.feature_mean.lerp_(features.mean(dim=0).where(is_finite, self.feature_mean), FEATURE_MEAN_RATE)

    def move_to_device(self, device: torch.device) -> None:
        vars(self).update(map_tree({name: getattr(self, name) for name in TENSOR_FIELDS}, lambda t: t.to(device)))

    def __getstate__(self) -> dict[str, Any]:
        return tree_to_arrays(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {name: tree_to_tensors(state[name]) for name in TENSOR_FIELDS})
