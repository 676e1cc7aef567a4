"""A moving average of a strategy's weights, with which the pool for images scores and predicts."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ocl_recur.avalanche.model_state import ModelSnapshot, StrategyModel
from ocl_recur.networks.schedule import MAX_SCHEDULE_ROWS, compute_averaging_rate
from ocl_recur.networks.torch.settings import ModuleSettings
from ocl_recur.state import Stateful


class AveragedWeights(Stateful, tag="averaged-weights"):
    """Averages the trainable weights and BatchNorm's statistics. For any other tensor, the model's own is used."""

    caches = ("versions",)

    def __init__(self) -> None:
        self.state, self.step_count = ModelSnapshot({}), 0
        self.versions: dict[str, tuple[int, int]] | None = None
        """The identity and the count of in-place changes of each weight, as last seen."""

    def update(self, model: StrategyModel, row_count: int) -> float:
        """Move the average towards the model after an optimizer step, and return the rate.

        The rate falls with `row_count`, the rows of the active concept, so the average follows a new concept closely.
        """
        rate = compute_averaging_rate(
            ModuleSettings.averaging, min(row_count, MAX_SCHEDULE_ROWS), self.step_count, has_images=True
        )
        self.step_count += 1
        with torch.no_grad():
            for name, tensor in model.get_named_tensors().items():
                layer = model.buffer_locations.get(name, (None,))[0]
                is_averaged = tensor.requires_grad or (isinstance(layer, _BatchNorm) and tensor.is_floating_point())
                if is_averaged and name not in self.state.tensors:
                    self.state.tensors[name] = tensor.detach().clone()
            if aligned := list(model.align_tensors(self.state)):
                _, tensors, averages = zip(*aligned, strict=True)
                torch._foreach_lerp_(averages, tensors, rate)
        self.versions = _get_versions(model)
        return rate

    def discard_overwritten_weights(self, model: StrategyModel) -> None:
        """Restart the average if something other than a step, such as `load_state_dict`, has changed a weight."""
        previous_versions, self.versions = self.versions or {}, _get_versions(model)
        for name, (identity, version) in self.versions.items():
            previous_identity, previous_version = previous_versions.get(name, (None, None))
            if identity == previous_identity and version != previous_version:
                self.state, self.step_count = ModelSnapshot({}), 0


def _get_versions(model: StrategyModel) -> dict[str, tuple[int, int]]:
    return {name: (id(weight), weight._version) for name, weight in model.parameters.items()}
