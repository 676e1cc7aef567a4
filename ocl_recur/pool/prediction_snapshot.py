"""What a prediction depends on besides the active concept, as `remember` stores it and `recall` restores it."""

from copy import deepcopy

import numpy as np

from ocl_recur.pool.method import ConceptPoolMethod
from ocl_recur.pool.router import WARMUP_STEPS
from ocl_recur.rows import joined
from ocl_recur.state import Stateful


class PredictionSnapshot(Stateful, tag="prediction-snapshot"):
    """A copy of the pool's predictor and challenger, and of the rows that only the predictor has learned so far."""

    def __init__(self, pool: ConceptPoolMethod, masked_classes: list[int]) -> None:
        self.predictor = pool.predictor.copy_state()
        self.challenger = None if pool.trainer.challenger is None else pool.learner.copy(pool.trainer.challenger)
        self.open_block = joined(pool.pending_block_parts) if pool.pending_block_parts else None
        self.predicted_classes = [index for index in range(pool.outputs) if index not in masked_classes]
        self.next_concept_id = pool.store.next_id
        """The snapshot holds no row that was attributed to a concept with this id or a higher one."""

    def restore(self, pool: ConceptPoolMethod) -> None:
        """Put a copy of the snapshot into `pool`, whose recent state has just been reset."""
        trainer, predictor = pool.trainer, pool.predictor
        if trainer.challenger is not None and self.challenger is not None:
            trainer.challenger = pool.learner.copy(self.challenger)
        predictor.restore_state(self.predictor, trainer.challenger is not None)
        pool.class_masks = pool.controller.compute_class_masks()

        stored_mixture, state_ids = self.predictor.mixture, predictor.mixture.state_ids
        is_same_state = np.equal.outer(stored_mixture.state_ids, state_ids)
        class_weights = stored_mixture.class_weights @ is_same_state + np.finfo(float).tiny
        predictor.mixture.class_weights = class_weights / class_weights.sum(axis=1, keepdims=True)
        # A new concept would disable the router until its warm-up, which is due at the end of the next block anyway.
        if self.predictor.router.step_count >= WARMUP_STEPS:
            predictor.router.step_count = max(predictor.router.step_count, WARMUP_STEPS)

        if self.open_block is not None:  # the networks train on these entries as on delayed labels
            pool.pending_block_parts = [deepcopy(self.open_block)]
            pool.pending_entry_count = pool.predicted_entry_count = len(self.open_block)
