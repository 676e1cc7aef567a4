"""PMRCD, pool management for recurring concept drift (Hosseini, Ahmadi and Beigy, 2012)."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from ocl_recur.concepts.buffers import ReservoirSamplingBuffer
from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_fraction, check_integer
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.pool import PoolMethod
from ocl_recur.networks.base import ModelState
from ocl_recur.rows import Rows, joined

COMPARISON_SAMPLE_ROWS = 96  # the size of the reservoir sample on which model disagreement is measured
ERROR_DECAY_RATE = 0.3  # the weight of the latest batch in a concept's running error


class PMRCD(PoolMethod[list[ModelState]], tag="pmrcd"):
    """Keeps an ensemble for each concept, with one model per batch. Concepts merge and split within fixed capacities.

    A batch is assigned to the concept that is most accurate on it, if that accuracy is within `tolerance` of the
    concept's running accuracy, and otherwise to a new concept. That concept's members vote on the next batch. The
    distance between two models is their disagreement on a sample of rows.

    At `max_concepts`, the two nearest concepts merge. Above `members`, the largest concept drops the older of its two
    nearest models. Below `max_concepts`, a concept splits if its models form two clusters more than `split` apart on
    its latest batch. A split is an `evolve` event, with that distance under the evidence key `split`.

    Based on the paper's abstract, which gives the ensembles, the capacities, the merge and the split; no code was
    found. All rules are our own. One batch is too small to train a network, so each model is warm-started from its
    concept's previous one.

    Parameters
    ----------
    batch
        The number of rows in a batch.
    members
        The maximum number of models over all concepts.
    tolerance
        The amount by which a concept's accuracy on a batch may fall below its running accuracy and still match.
    split
        The disagreement between two clusters of a concept's models above which the concept splits.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True
    uses_learning_rate_decay = False

    def __init__(
        self,
        setup: Setup,
        batch: int = 64,
        members: int = 32,
        tolerance: float = 0.15,
        split: float = 0.4,
        scout: bool = True,
    ) -> None:
        super().__init__(setup, scout)
        self.rows_per_batch = check_integer("batch", batch, min_value=2)
        self.max_members = check_integer("members", members)
        self.accuracy_tolerance = check_fraction("tolerance", tolerance)
        self.split_threshold = check_fraction("split", split)
        self.batch_blocks: list[Rows] = []
        self.comparison_reservoir = ReservoirSamplingBuffer(COMPARISON_SAMPLE_ROWS)
        self.mean_errors: dict[int, float] = {}
        """Maps each concept id to its running error on the batches assigned to it."""

    def create_profile(self) -> list[ModelState]:
        """Return an empty list for the states of the earlier members. The newest member is the concept's `model`."""
        return []

    def get_member_states(self, concept: Concept) -> list[ModelState]:
        return [*concept.profile, concept.model.state]

    def predict_with_concept(self, concept: Concept, X: np.ndarray) -> np.ndarray:
        return self.learner.predict(self.get_member_states(concept), self.match_feature_count(X)).mean(axis=1)

    def update(self, block: Rows, errors: np.ndarray) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        self.batch_blocks.append(new_rows)
        self.comparison_reservoir.add(new_rows, self.rng)
        if is_first_batch := not self.mean_errors:  # it always belongs to the first concept
            self.active_concept.model.partial_fit(new_rows, self)
        if sum(map(len, self.batch_blocks)) < self.rows_per_batch:
            return
        rows, self.batch_blocks = joined(self.batch_blocks), []
        if is_first_batch:
            self.mean_errors[self.active_concept.id] = self.active_concept.mean_error
            return
        self.assign_batch(rows)
        if self.active_concept.model.row_count:
            self.active_concept.profile.append(self.learner.copy(self.active_concept.model.state))
        self.active_concept.model.partial_fit(rows, self)
        self.split_and_prune_concepts(rows)

    def assign_batch(self, rows: Rows) -> None:
        """Activate the most accurate concept on `rows` if it is within tolerance, and otherwise a new concept."""
        predictions = np.stack([self.predict_with_concept(concept, rows.X) for concept in self.pool], axis=1)
        errors = self.error_metric.compute_errors(predictions, rows.y).mean(axis=0)
        best_concept, error = self.pool[errors.argmin()], float(errors.min())
        mean_error = self.mean_errors.get(best_concept.id, error)
        if error <= mean_error + self.accuracy_tolerance or self.setup.max_concepts == 1:
            self.mean_errors[best_concept.id] = mean_error + (error - mean_error) * ERROR_DECAY_RATE
            self.return_to(best_concept, rows.row[0], accuracy=1 - error)
            return
        if len(self.pool) == self.setup.max_concepts:
            self.merge_nearest_concepts()
        self.open_concept(rows.row[0], accuracy=1 - error)

    def compute_disagreement(self, states: list[ModelState], rows: Rows | None = None) -> np.ndarray:
        """Return the pairwise disagreement of `states` on `rows`, or by default on the reservoir sample."""
        X = self.match_feature_count((rows or self.comparison_reservoir.get_rows()).X)
        return self.error_metric.compute_disagreement(self.learner.predict(states, X))

    def merge_nearest_concepts(self) -> None:
        """Merge the two concepts whose newest models disagree least. The older one takes all members."""
        distances = self.compute_disagreement([concept.model.state for concept in self.pool])
        distances = distances + 2 * np.eye(len(self.pool))  # above any disagreement, which excludes the diagonal
        older, newer = (self.pool[k] for k in sorted(np.unravel_index(distances.argmin(), distances.shape)))
        older.profile = [*self.get_member_states(newer), *older.profile]
        self.merge(newer, older, distance=distances.min())

    def split_and_prune_concepts(self, batch: Rows) -> None:
        """Split the active concept if its members form two clusters on `batch`, then enforce `max_members`."""
        active_concept = self.active_concept
        if len(active_concept.profile) > 1 and len(self.pool) < self.setup.max_concepts:
            distances = self.compute_disagreement(self.get_member_states(active_concept), batch)
            dendrogram = linkage(squareform(distances, checks=False), "average")
            if (root_distance := float(dendrogram[-1, 2])) > self.split_threshold:
                self.split_concept(active_concept, fcluster(dendrogram, 2, "maxclust"), root_distance)
        while sum(len(concept.profile) + 1 for concept in self.pool) > max(self.max_members, len(self.pool)):
            largest_concept = max(self.pool, key=lambda concept: len(concept.profile))
            distances = self.compute_disagreement(self.get_member_states(largest_concept))[:-1]
            distances_to_newer = np.where(np.triu(np.ones_like(distances), 1), distances, np.inf)
            del largest_concept.profile[distances_to_newer.min(axis=1).argmin()]

    def split_concept(self, concept: Concept, cluster_labels: np.ndarray, distance: float) -> None:
        """Move the members in the newest model's cluster from `concept` to a new concept, which becomes active."""
        states, is_moved = self.get_member_states(concept), cluster_labels == cluster_labels[-1]
        retained_states, moved_states = ([states[k] for k in np.flatnonzero(mask)] for mask in (~is_moved, is_moved))
        if min(len(retained_states), len(moved_states)) < 2:  # a single outlying model is not a concept
            return
        trailing_batch_count = int(is_moved[::-1].argmin())
        start_row = self.last_row_index + 1 - self.rows_per_batch * trailing_batch_count
        start_row = max(start_row, self.store.visit_start_row + 1)
        model = self.create_model()
        model.state, model.row_count = moved_states[-1], self.rows_per_batch * len(moved_states)
        concept.model.state, concept.profile = retained_states[-1], retained_states[:-1]
        concept.model.replay_buffer.remove_since(start_row)
        self.open_concept(start_row, model, split=distance)
        self.active_concept.profile = moved_states[:-1]

    def on_concept_removed(self, concept: Concept, merge_target: Concept | None) -> None:
        self.mean_errors.pop(concept.id, None)
