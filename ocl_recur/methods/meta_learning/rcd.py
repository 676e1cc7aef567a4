"""RCD, the recurring concept drifts framework (Gonçalves and Barros, 2013)."""

import numpy as np
from scipy.special import ndtr

from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.detectors import create_detector
from ocl_recur.methods.parts.reactive import Reactive
from ocl_recur.methods.parts.space import DIMENSION_COUNT, Space, compute_squared_distances
from ocl_recur.rows import Rows

NEIGHBOUR_COUNT, MAX_SAMPLE_ROWS = 5, 400  # MOA's settings
MAX_SAMPLE_SIZE_RATIO = 3  # stored rows per new row, since the test loses power when the sample sizes are very unequal
CLASS_MISMATCH_PENALTY = 1e6  # added to squared distances across classes, so that same-class rows are always nearer


class RCD(Reactive[np.ndarray], tag="rcd"):
    """Stores a sample of each concept's rows. After a drift, a two-sample test finds the one that matches.

    Checked against the first author's code in MOA (`RCD.java`, `KNN.java`), which gives the nearest-neighbour test, the
    sample size of 400 and the significance level of 0.01. Differences:

    - The default detector is Page-Hinkley. `detector="ddm"` selects DDM, which misses a change that occurs while a
      network's error is still decreasing.
    - The concept with the highest p-value above `significance` is reused, as the survey describes. MOA's code takes one
      whose p-value is *below* it, which is a concept that the test rejects.
    - The test also uses the labels. MOA's uses only the inputs, so it cannot separate concepts that differ only in
      their labels.
    - The warning window is extended to `zone` rows, since the test has no power on a few, and the previous model does
      not train on it.
    - If only the active concept passes the test, the alarm is treated as false. There is no periodic test between
      drifts.

    Parameters
    ----------
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    significance
        The p-value at or below which the new rows do not match a concept.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        detector: object = "page-hinkley",
        zone: int = 32,
        significance: float = 0.01,
        scout: bool = True,
    ) -> None:
        super().__init__(setup, create_detector(detector), zone, scout=scout)
        self.significance_level = check_positive("significance", significance, exclusive_max=1)
        self.feature_space = Space()

    def create_profile(self) -> np.ndarray:
        return np.empty((0, DIMENSION_COUNT + 1))

    def encode_labelled_rows(self, rows: Rows) -> np.ndarray:
        """Return each row's point in the feature space, with its class as the last column."""
        return np.column_stack([self.feature_space(rows.X), self.error_metric.discretize_targets(rows.y)])

    def observe_and_select_rows(self, block: Rows) -> Rows:
        self.feature_space.update(block.X)
        return super().observe_and_select_rows(block)

    def train_active_concept(self, rows: Rows) -> None:
        super().train_active_concept(rows)
        sample = np.concatenate([self.active_concept.profile, self.encode_labelled_rows(rows)])
        self.active_concept.profile = sample[-MAX_SAMPLE_ROWS:]

    def choose(self, zone: Rows) -> None:
        points, p_values = self.encode_labelled_rows(zone), {}
        for concept in self.pool:
            # Exclude the most recent rows: after a late alarm, they belong to the following concept.
            sample = concept.profile[: max(len(concept.profile) - self.warning_window_size, len(concept.profile) // 2)]
            p_values[concept] = compute_two_sample_p_value(points, sample[-MAX_SAMPLE_SIZE_RATIO * len(zone) :])
        best_concept = max(self.get_inactive_concepts(), key=p_values.__getitem__, default=self.active_concept)
        if p_values[best_concept] > self.significance_level:
            self.return_to(best_concept, zone.row[0], p_value=p_values[best_concept])
        elif p_values[self.active_concept] <= self.significance_level:
            self.open_concept(zone.row[0], p_value=p_values[best_concept])


def compute_two_sample_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the p-value of Schilling's k-nearest-neighbour test that `first` and `second` have one distribution.

    The statistic is the fraction of neighbours that come from a row's own sample. The last column is the class.

    >>> points = np.c_[np.random.default_rng(0).normal(size=(90, 2)), np.zeros(90)]
    >>> [compute_two_sample_p_value(points[:40] + [shift, 0, 0], points[40:]) > 0.01 for shift in (0, 2)]
    [True, False]
    """
    if min(len(first), len(second)) <= NEIGHBOUR_COUNT:
        return 0.0
    pooled, size = np.concatenate([first, second]), len(first) + len(second)
    is_other_class = pooled[:, -1] != pooled[:, -1:]
    distances = compute_squared_distances(pooled[:, :-1], pooled[:, :-1]) + CLASS_MISMATCH_PENALTY * is_other_class
    np.fill_diagonal(distances, np.inf)
    neighbour_indices = distances.argpartition(NEIGHBOUR_COUNT, axis=1)[:, :NEIGHBOUR_COUNT]
    observed_fraction = ((neighbour_indices < len(first)) == (np.arange(size) < len(first))[:, None]).mean()
    expected_fraction = (len(first) * (len(first) - 1) + len(second) * (len(second) - 1)) / (size * (size - 1))
    proportion_product = len(first) * len(second) / size**2
    asymptotic_variance = proportion_product + 4 * proportion_product**2
    return float(ndtr((expected_fraction - observed_fraction) * np.sqrt(size * NEIGHBOUR_COUNT / asymptotic_variance)))
