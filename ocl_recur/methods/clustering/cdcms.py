"""CDCMS, concept drift handling based on clustering in the model space (Chiu and Minku, 2020)."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from ocl_recur.core.validation import check_boolean, check_integer, check_positive
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.parts.backlog import MAX_LOOKBACK_ROWS
from ocl_recur.methods.parts.committee import Committee, EnsembleMember
from ocl_recur.methods.parts.detectors import create_detector
from ocl_recur.methods.parts.ensemble import vote
from ocl_recur.rows import Rows

VOTE_INVERSE_TEMPERATURE = 20.0  # a voting weight falls by a factor of e for every 0.05 of error


class CDCMS(Committee, tag="cdcms"):
    """Represents each model by its errors on the last `window` rows, and clusters the stored models by these vectors.

    The current ensemble trains online and gains a member every window. Its worst member moves to the repository, which
    is kept diverse by Yule's Q. At a drift, the current ensemble is stored and frozen, one model from each cluster
    forms a diverse ensemble, and the current ensemble restarts with one new model. All three vote while the current one
    is the worst. One window later, the stored models in the new model's cluster are copied into the current ensemble,
    which handles recurrence.

    Checked against the authors' code (michaelchiucw/CDCMS: `CDCMS.java`). Differences:

    - There are 3 members instead of 10, the repository holds `max_concepts` models per member, and the window has 96
      rows instead of 500.
    - Clustering is agglomerative instead of EM, and joins models whose errors differ on at most the fraction `radius`
      of the rows. The default detector is Page-Hinkley.
    - Voting weights fall exponentially with the recent error, which decays faster. With weights equal to accuracy, two
      wrong ensembles would outvote a correct one. All three vote until the current one is the best, and for at most one
      window.
    - The authors' code takes a cluster's least trained models first, and negates Q. This class follows their intent: it
      takes the most trained, and tests for Q above `similarity`.

    Parameters
    ----------
    members
        The maximum number of ensemble members.
    window
        The number of recent rows on which models are compared.
    radius
        The fraction of those rows on which the errors of the models in one cluster may differ.
    similarity
        The value of Yule's Q above which two stored models are similar.
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    recall
        Whether stored models are copied back into the current ensemble.
    """

    def __init__(
        self,
        setup: Setup,
        members: int = 3,
        window: int = 96,
        radius: float = 0.35,
        similarity: float = 0.8,
        detector: object = "page-hinkley",
        recall: bool = True,
    ) -> None:
        super().__init__(setup, members)
        self.window_size = check_integer("window", window, min_value=DEFAULT_BLOCK_SIZE, max_value=MAX_LOOKBACK_ROWS)
        self.cluster_radius = check_positive("radius", radius, exclusive_max=1)
        self.similarity_threshold = check_positive("similarity", similarity, exclusive_max=1)
        self.detector = create_detector(detector)
        self.uses_model_recovery = check_boolean("recall", recall)
        self.members, self.candidate_member = [self.create_member()], self.create_member()
        self.stored_members: list[EnsembleMember] = []
        self.frozen_members: list[EnsembleMember] = []
        """The previous ensemble and the diverse ensemble, during the window after a drift. Otherwise empty."""
        self.candidate_row_count = 0
        """The number of rows since the candidate was created or the ensemble was restarted."""

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        best_error = min(member.recent_error for member in self.members)
        is_frozen_better = any(member.recent_error < best_error for member in self.frozen_members)
        voters = [*self.members, *self.frozen_members] if is_frozen_better else self.members
        weights = np.exp(-VOTE_INVERSE_TEMPERATURE * np.array([member.recent_error for member in voters]))
        return vote(self.predict_members(voters, X), weights)

    def update(self, new_rows: Rows) -> None:
        """Test for drift and train the members. After each window, promote the candidate or recover stored models."""
        alarm = None
        if self.members[0].model.row_count:
            errors = self.error_metric.compute_errors(self.predict_known(new_rows.X)[:, None], new_rows.y)[:, 0]
            alarm = self.detector.update(errors)
        if alarm and alarm.drift:
            new_rows = self.delay_buffer.get_recent_rows(min(alarm.suspects, self.window_size))
            self.restart_ensemble(new_rows)
        else:
            trained_candidates = [self.candidate_member] if self.candidate_member.model.row_count else []
            self.evaluate_members([*self.members, *self.frozen_members, *trained_candidates], new_rows)
        for member in self.members if self.frozen_members else [*self.members, self.candidate_member]:
            self.train_member(member, new_rows)
        self.candidate_row_count += len(new_rows)
        if self.candidate_row_count >= self.window_size:
            if self.frozen_members:
                self.recover_stored_members()
            else:
                self.promote_candidate()
            self.candidate_row_count, self.frozen_members, self.candidate_member = 0, [], self.create_member()

    def promote_candidate(self) -> None:
        """Add the candidate to the ensemble. If the ensemble is full, its worst member moves to the repository."""
        if len(self.members) == self.ensemble_size:
            self.members.remove(worst_member := max(self.members, key=lambda member: member.recent_error))
            self.store_member(worst_member)
        self.members.append(self.candidate_member)

    def restart_ensemble(self, warning_window: Rows) -> None:
        """Handle a drift: store and freeze the members, build the diverse ensemble, and restart with one new model."""
        previous_members, self.members, self.candidate_row_count = self.members, [self.create_member()], 0
        self.detector.reset()
        for member in previous_members:
            member.model.replay_buffer.remove_since(int(warning_window.row[0]))
            self.store_member(member)
        clusters = sorted(self.cluster_members(self.stored_members), key=len, reverse=True)
        self.frozen_members = list(dict.fromkeys([*previous_members, *(cluster[0] for cluster in clusters)]))
        errors = self.compute_errors(self.frozen_members, warning_window).mean(axis=0).tolist()
        for member, error in zip(self.frozen_members, errors, strict=True):
            member.recent_error = error
        self.members[0].recent_error = max(errors)
        self.record_event("evolve", previous_members[0].id, self.members[0].id, warning_window, clusters=len(clusters))

    def recover_stored_members(self) -> None:
        """Copy the most accurate stored models in the new member's cluster into the ensemble."""
        new_member, window = self.members[0], self.delay_buffer.get_recent_rows(self.window_size)
        clusters = self.cluster_members([*self.stored_members, new_member])
        similar_members = next(cluster for cluster in clusters if new_member in cluster)
        errors = dict(zip(similar_members, self.compute_errors(similar_members, window).mean(axis=0), strict=True))
        del errors[new_member]
        max_recovered = self.ensemble_size - 1 if self.uses_model_recovery else 0
        for member in sorted(errors, key=errors.__getitem__)[:max_recovered]:
            self.members.append(clone := self.create_member())
            clone.model = member.model.copy(self)
            clone.update_error_rates(self.compute_errors([clone], window)[:, 0])
            rows_since_drift = self.delay_buffer.get_recent_rows(self.candidate_row_count)
            self.record_event("devolve", new_member.id, member.id, rows_since_drift)

    def cluster_members(self, members: list[EnsembleMember]) -> list[list[EnsembleMember]]:
        """Cluster `members` by their errors on the window. Each cluster lists its most trained model first."""
        members = sorted(members, key=lambda member: -member.model.row_count)
        if len(members) < 2:
            return [members]
        errors = self.compute_errors(members, self.delay_buffer.get_recent_rows(self.window_size))
        labels = fcluster(linkage(errors.T, "average", "cityblock"), self.cluster_radius * len(errors), "distance")
        return [[members[k] for k in np.flatnonzero(labels == label)] for label in np.unique(labels)]

    def store_member(self, member: EnsembleMember) -> None:
        """Add `member` to the repository, and evict one model if that exceeds the capacity.

        `member` replaces the stored model with the highest Yule's Q if that Q exceeds `similarity` and `member` has
        trained on more rows. Otherwise `member` itself is evicted.
        """
        self.stored_members.append(member)
        if len(self.stored_members) > self.ensemble_size * self.setup.max_concepts:
            window = self.delay_buffer.get_recent_rows(self.window_size)
            q_statistics = _compute_yule_q(self.compute_errors(self.stored_members, window))[:-1]
            most_similar = self.stored_members[q_statistics.argmax()]
            is_similar = q_statistics.max() > self.similarity_threshold
            is_replacement = is_similar and member.model.row_count > most_similar.model.row_count
            evicted_member = most_similar if is_replacement else member
            self.stored_members.remove(evicted_member)
            self.record_event("evict", evicted_member.id, q=q_statistics.max())


def _compute_yule_q(errors: np.ndarray) -> np.ndarray:
    """Return Yule's Q between the last model and every model, from `errors` of shape rows × models.

    Adding 0.5 to each cell of the contingency table keeps Q defined.
    """
    last_outcomes = np.array([errors[:, -1], 1 - errors[:, -1]])
    both_wrong, only_other_wrong = last_outcomes @ errors + 0.5
    only_last_wrong, both_correct = last_outcomes @ (1 - errors) + 0.5
    concordant, discordant = both_wrong * both_correct, only_last_wrong * only_other_wrong
    return (concordant - discordant) / (concordant + discordant)
