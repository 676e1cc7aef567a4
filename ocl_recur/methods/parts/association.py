"""Association rules between feature terciles, and a detector of changes in their match frequencies (ProChange)."""

import numpy as np

from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE
from ocl_recur.methods.parts.detectors import Alarm, compute_adwin_bound
from ocl_recur.methods.parts.moments import compute_hellinger_distance
from ocl_recur.methods.parts.space import DIMENSION_COUNT
from ocl_recur.state import Stateful

MIN_RULE_CONFIDENCE, DRIFT_SIGNIFICANCE_LEVEL = 0.05, 0.05  # the settings of ProChange's authors
MIN_DISTANCE_COUNT = 4  # distances needed before their mean is used
OUTLIER_Z_SCORE = 2.5  # a distance with a higher z-score is excluded from the running mean and variance
DISTANCE_WINDOW_SIZE = 32  # distances in the running mean, few enough that it tracks slow drift
# Overlapping windows underestimate the standard deviation of the distances, so it has a floor of
# (MIN_RELATIVE_STD + RELATIVE_STD_PER_RULE / sqrt(rule count)) times the mean distance.
MIN_RELATIVE_STD, RELATIVE_STD_PER_RULE = 0.03, 0.7


class AssociationRules(Stateful, tag="association-rules"):
    """Item pairs with lift above 1, mined from a concept's first `window_size` rows. An item is a feature's tercile.

    Each later row is added to `support_counts` once it has left the sliding window that the counts are compared with.
    """

    def __init__(self, window_size: int) -> None:
        self.window_size = window_size
        self.row_count = self.distance_count = 0
        self.window_points = np.empty((0, DIMENSION_COUNT))
        self.tercile_edges = np.zeros((2, 0))
        self.column_indices = np.empty(0, np.intp)
        self.rule_mask = np.zeros((0, 0), bool)
        """Items × items: True for the pairs that form a rule."""
        self.support_counts = np.empty(0)
        self.unmatched_fraction = self.distance_mean = self.distance_variance = 0.0

    @property
    def is_ready(self) -> bool:
        return self.distance_count >= MIN_DISTANCE_COUNT

    def update(self, points: np.ndarray) -> None:
        """Add `points` block by block, and update the rules' support and the running statistics of the distance."""
        for start in range(0, len(points), DEFAULT_BLOCK_SIZE):
            block = points[start : start + DEFAULT_BLOCK_SIZE]
            previous_row_count = self.row_count
            self.row_count += len(block)
            extended_window = np.concatenate([self.window_points, block])
            self.window_points = extended_window[-self.window_size :]
            if self.row_count >= 2 * self.window_size:
                items = self._encode_items(extended_window[: -self.window_size])
                self.support_counts += (items.T @ items)[self.rule_mask]
            if previous_row_count < self.window_size <= self.row_count:
                self._mine_rules()
            elif self.row_count >= 2 * self.window_size:
                distance = self.compute_match_statistics(self.window_points)[0]
                if self.is_ready and distance > self.distance_mean + OUTLIER_Z_SCORE * self.distance_std:
                    continue  # an undetected drift must not shift the reference statistics
                self.distance_count += 1
                step_size = 1 / min(self.distance_count, DISTANCE_WINDOW_SIZE)
                self.distance_mean += step_size * (distance - self.distance_mean)
                self.distance_variance += step_size * ((distance - self.distance_mean) ** 2 - self.distance_variance)

    def compute_match_statistics(self, points: np.ndarray) -> tuple[float, float]:
        """Compare the rules' support in `points` with the stored support.

        Returns the Hellinger distance between the two, and the fraction of `points` that match no rule.
        """
        items = self._encode_items(points)
        match_counts = (items @ self.rule_mask * items).sum(axis=1)
        distance = compute_hellinger_distance(self.support_counts, (items.T @ items)[self.rule_mask])
        return distance, float((match_counts == 0).mean())

    def compute_z_score(self, points: np.ndarray) -> float:
        """Return the z-score of the Hellinger distance of `points`, relative to the concept's earlier windows."""
        return (self.compute_match_statistics(points)[0] - self.distance_mean) / self.distance_std

    @property
    def distance_std(self) -> float:
        """The standard deviation of the earlier windows' distances, with a floor."""
        min_relative_std = MIN_RELATIVE_STD + RELATIVE_STD_PER_RULE / max(len(self.support_counts), 1) ** 0.5
        return max(self.distance_variance**0.5, min_relative_std * self.distance_mean, float(np.finfo(float).eps))

    def _encode_items(self, points: np.ndarray) -> np.ndarray:
        """Return the one-hot encoding of each non-constant feature's tercile, as rows × items."""
        terciles = (points[:, None, self.column_indices] > self.tercile_edges).sum(axis=1)
        return np.hstack([terciles == tercile for tercile in range(3)]).astype(np.float32)

    def _mine_rules(self) -> None:
        """Fix the terciles on the current window, and select the item pairs with lift above 1 and enough confidence."""
        self.column_indices = np.flatnonzero(np.ptp(self.window_points, axis=0))
        self.tercile_edges = np.quantile(self.window_points[:, self.column_indices], [1 / 3, 2 / 3], axis=0)
        items = self._encode_items(self.window_points)
        pair_counts, item_counts = items.T @ items, items.sum(axis=0)
        has_lift = pair_counts * len(items) > np.outer(item_counts, item_counts)
        is_confident = pair_counts >= MIN_RULE_CONFIDENCE * np.minimum.outer(item_counts, item_counts)
        self.rule_mask = np.triu(has_lift & is_confident, 1)
        self.support_counts = pair_counts[self.rule_mask].astype(float)
        self.unmatched_fraction = self.compute_match_statistics(self.window_points)[1]


class AssociationRuleDetector(Stateful, tag="rule-window"):
    """Drift detector that compares a sliding window of points with `rules`.

    A virtual drift is a Hellinger distance with a z-score above `threshold`. A real drift is a significant increase in
    the fraction of rows that match no rule.
    """

    def __init__(self, window_size: int) -> None:
        self.window_size = window_size
        self.rules = AssociationRules(window_size)
        self.threshold = 0.0
        self.window_points = np.empty((0, DIMENSION_COUNT))

    def reset(self) -> None:
        """Keep the window: it holds the rows by which the next `rules` were selected."""

    def update(self, values: np.ndarray) -> Alarm:
        """Append the points `values` to the window, and test it for drift."""
        self.window_points = np.concatenate([self.window_points, values])[-self.window_size :]
        if len(self.window_points) < self.window_size or not self.rules.is_ready:
            return Alarm(False, 0)
        distance, unmatched_fraction = self.rules.compute_match_statistics(self.window_points)
        pooled_fraction = (unmatched_fraction + self.rules.unmatched_fraction) / 2
        variance = pooled_fraction * (1 - pooled_fraction)
        bound = compute_adwin_bound(self.window_size, self.window_size, variance, DRIFT_SIGNIFICANCE_LEVEL)
        is_real_drift = unmatched_fraction - self.rules.unmatched_fraction > bound
        is_virtual_drift = distance > self.rules.distance_mean + self.threshold * self.rules.distance_std
        is_drift = bool(is_real_drift or is_virtual_drift)
        # A change is detected when it covers about a quarter of the window.
        return Alarm(is_drift, is_drift * self.window_size // 4)
