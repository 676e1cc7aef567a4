"""The gradient of a `LossSpec` with respect to a module's outputs, computed on the module's device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ocl_recur.networks.loss import HUBER_DELTA_FACTOR, MIN_NOISY_LABEL_WEIGHT, LossSpec
from ocl_recur.networks.torch.tensors import copy_to_device
from ocl_recur.rows import pad_columns


class DeviceLoss(NamedTuple):
    """A `LossSpec` as 2-D tensors with one row per sample. It is transferred once for all steps of a block."""

    y: Tensor
    sample_weights: Tensor | None
    label_noise: float
    distillation_targets: Tensor | None
    distillation_weights: Tensor | None

    @classmethod
    def from_spec(cls, loss: LossSpec, output_count: int, like: Tensor) -> "DeviceLoss":
        """Copy `loss` to the device of `like`. Class labels become int64, and all else gets the dtype of `like`."""

        def to_matrix(values: np.ndarray | None) -> Tensor | None:
            return None if values is None else copy_to_device(values.reshape(len(values), -1), like.device, like.dtype)

        y_dtype = torch.int64 if loss.y.ndim == 1 else like.dtype
        y = copy_to_device(loss.y.reshape(len(loss.y), -1), like.device, y_dtype)
        targets = None if loss.distillation_targets is None else pad_columns(loss.distillation_targets, output_count)
        return cls(
            y,
            to_matrix(loss.sample_weights),
            loss.label_noise,
            to_matrix(targets),
            to_matrix(loss.distillation_weights),
        )

    def compute_output_gradients(self, outputs: Tensor, row_slice: slice) -> Tensor:
        """Return the gradient of the loss on the rows `row_slice` with respect to their `outputs`.

        It is computed in closed form, because autograd would take longer for the loss than for a small network.
        """
        y, row_count = self.y[row_slice], outputs.shape[0]
        if y.is_floating_point():
            gradients = outputs - y
            huber_delta = HUBER_DELTA_FACTOR * gradients.abs().kthvalue(3 * row_count // 4 + 1, dim=0).values
            gradients = gradients.clamp(-huber_delta, huber_delta)
        else:
            gradients = outputs.softmax(dim=1)
            label_probabilities = gradients.gather(1, y)
            gradients.scatter_(1, y, label_probabilities - 1)
            if self.label_noise:
                class_counts = (y == y.T).sum(dim=1, keepdim=True)
                noisy_probabilities = label_probabilities.add(class_counts, alpha=self.label_noise / row_count)
                gradients *= label_probabilities.div_(noisy_probabilities).clamp_(min=MIN_NOISY_LABEL_WEIGHT)
        gradients *= 1 / row_count if self.sample_weights is None else self.sample_weights[row_slice]
        if self.distillation_targets is not None and self.distillation_weights is not None:
            targets = self.distillation_targets[row_slice]
            excess = (outputs - targets.nan_to_num(torch.inf).amin(dim=1, keepdim=True)).clamp(min=0)
            differences = torch.where(targets.isnan(), excess, outputs - targets)
            gradients += differences * self.distillation_weights[row_slice] * (2 / outputs.shape[1])
        return gradients
