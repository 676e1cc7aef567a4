"""The `batch` argument of `TorchLearner.compute_loss`."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cross_entropy, huber_loss

from ocl_recur.networks.torch.input_transform import Augmentation, InputTransform


@dataclass
class TrainingBatch:
    """The new rows, followed by the replayed rows. All tensors are on the module's device."""

    inputs: Tensor
    """The inputs of the module: augmented, and then scaled if the model scales them."""
    labels: Tensor
    """The int64 index of each row's logit. In regression, rows × targets, in the scale of the module's outputs."""
    is_replay: Tensor
    """Whether each row comes from the replay buffer."""
    weights: Tensor
    """The sample weights, with a mean of 1."""
    new_count: int
    """The number of new rows. Slicing by it reads nothing back from the device, unlike indexing by `is_replay`."""
    class_count: int
    """One more than the highest index of a class so far, or the number of regression targets."""
    is_seen_class: Tensor | None
    """For each of the module's logits, whether this state has had a row of its class, this batch included."""
    auxiliary: Tensor | None
    """What `add_auxiliary_data` stored with each row, with NaN for a new row. None if no row has any."""
    replay_counts: Tensor
    """The expected number of times that each row has been replayed before."""
    labelling_indices: Tensor
    raw_inputs: Tensor
    transform: InputTransform

    @property
    def original_inputs(self) -> Tensor:
        """The inputs of the module without augmentation."""
        return self.transform.scale(self.transform.fill_missing(self.raw_inputs))

    def augment(self, function: Augmentation | None = None) -> Tensor:
        """Return another view of the rows, as inputs of the module.

        Parameters
        ----------
        function
            Augments a batch of rows as the user gave them. The default is the model's `augmentation`.
        """
        return self.transform.augment(self.raw_inputs, self.labels, function)

    def compute_row_losses(self, outputs: Tensor) -> Tensor:
        """Return each row's cross-entropy over the classes so far, or its Huber loss, times its weight.

        Parameters
        ----------
        outputs
            The module's outputs for all rows of the batch.
        """
        outputs = outputs[:, : self.class_count]
        if self.labels.is_floating_point():
            return self.weights * huber_loss(outputs, self.labels, reduction="none").sum(dim=1)
        return self.weights * cross_entropy(outputs, self.labels, reduction="none")
