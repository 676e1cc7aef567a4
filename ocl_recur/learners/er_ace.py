"""Experience replay with asymmetric cross-entropy."""

import math
from typing import TYPE_CHECKING

from ocl_recur.learners.torch_learner import TorchLearner

if TYPE_CHECKING:
    from torch import Tensor

    from ocl_recur.networks.torch.training_batch import TrainingBatch
    from ocl_recur.networks.torch.training_module import TrainingModule


class AsymmetricReplay(TorchLearner, tag="er-ace"):
    """ER-ACE (Caccia et al., 2022): new rows do not lower the logits of the earlier classes that are absent from them.

    The new rows' softmax covers their own classes, and the replayed rows' covers all classes so far. The loss is the
    sum of the two mean cross-entropies. Without replayed rows, it is the plain cross-entropy.

    Other implementations also lower the logits of future classes. The averaged weights would then predict a new class
    only long after its arrival.

    Parameters
    ----------
    network
        The network to train, passed by the estimator.
    task
        Classification, passed by the estimator.
    """

    supports_regression = False

    def compute_loss(self, module: "TrainingModule", batch: "TrainingBatch") -> "Tensor":
        logits, new_count = module(batch.inputs), batch.new_count
        if new_count == len(logits):
            return batch.compute_row_losses(logits).mean()
        assert batch.is_seen_class is not None
        is_absent_class = batch.is_seen_class.index_fill(0, batch.labels[:new_count], False)
        losses = batch.compute_row_losses(logits.masked_fill(is_absent_class & ~batch.is_replay[:, None], -math.inf))
        return losses[:new_count].mean() + losses[new_count:].mean()
