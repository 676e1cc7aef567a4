"""MDP, the metadata drift predictor (Anderson, Koh and Dobbie, 2018), on a `PlainPool`."""

from collections import deque

import numpy as np
from scipy.special import expit

from ocl_recur.core.validation import check_choice, check_integer, check_positive
from ocl_recur.methods.base import DEFAULT_BLOCK_SIZE, Setup
from ocl_recur.methods.parts.detectors import Alarm, Seed
from ocl_recur.methods.parts.moments import compute_hellinger_distance
from ocl_recur.methods.parts.space import Space
from ocl_recur.methods.parts.steering import SteeredPool
from ocl_recur.rows import Rows

# The authors' settings.
METADATA_WINDOW_ROWS = 30  # the size of the two compared windows: the first and the latest rows of a visit
INSIDE_CLUSTER_SLOPE, OUTSIDE_CLUSTER_SLOPE = 5.0, 1.0  # of the sigmoid from cluster distance to drift probability
MODE_PARAMETERS = {"balanced": (0.0, 1.0, 1.0), "sensitive": (0.5, 1.0, 1.5), "conservative": (0.0, 0.5, 0.5)}
"""For each mode: the minimum and the maximum drift probability, and the multiplier of the cluster radius."""

CLUSTER_RADIUS = 0.5  # with each metadata feature scaled to a range of 1
MAX_STORED_DRIFTS = 64
MAX_DELTA = 0.9  # the upper limit to which the detector's δ is raised


class MDP(SteeredPool, tag="mdp"):
    """Clusters the stream's metadata at past drifts, and makes the detector more sensitive near those clusters.

    The metadata are the accuracy and the number of rows since the last drift, and the shifts in the class frequencies
    and in the feature means since then. The estimated drift probability rises as the current metadata approach a
    cluster, and scales the detector's `risk` by between 1 / `factor` and `factor`.

    Checked against the authors' code (rand079/MDP). Differences:

    - The adjustment starts after 5 drifts instead of 250. The clusters have one fixed radius, and are rebuilt at each
      drift from the last 64. The original uses DenStream, which needs many points.
    - `factor` is 100 instead of 2, and the risk is exponential in the probability, since the detector's bound depends
      only on its logarithm.
    - SEED replaces ADWIN, and the metadata omit the length of the warning.
    - The pool is our own, since MDP has no classifier.

    Parameters
    ----------
    risk
        The confidence parameter δ of the SEED detector, which bounds its false alarm probability.
    factor
        The maximum factor by which `risk` is multiplied or divided.
    drifts
        The number of drifts to observe before the detector is adjusted.
    mode
        `"balanced"`; `"sensitive"`, which only raises the risk; or `"conservative"`, which only lowers it.
    steer
        Whether drift predictions adjust the detector.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    detector: Seed

    def __init__(
        self,
        setup: Setup,
        risk: float = 0.05,
        factor: float = 100.0,
        drifts: int = 5,
        mode: str = "balanced",
        steer: bool = True,
        scout: bool = True,
    ) -> None:
        self.base_delta = check_positive("risk", risk, exclusive_max=1)
        super().__init__(setup, Seed(self.base_delta), steer, scout, lag=2 * DEFAULT_BLOCK_SIZE)
        self.max_delta_multiplier = check_positive("factor", factor)
        self.min_drifts = check_integer("drifts", drifts, min_value=2, max_value=MAX_STORED_DRIFTS)
        self.mode = check_choice("mode", mode, MODE_PARAMETERS)
        self.feature_space = Space()
        self.reference_rows: Rows | None = None
        """The first rows of the current visit."""
        self.visit_row_count, self.visit_error_count = 0, 0.0
        self.metadata = np.zeros(4)
        self.drift_metadata_history: deque[np.ndarray] = deque(maxlen=MAX_STORED_DRIFTS)
        self.centroids, self.metadata_ranges = np.empty((0, 4)), np.ones(4)

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        """Update the metadata, set the detector's δ from the drift probability, and run the detector."""
        self.feature_space.update(new_rows.X)
        self.visit_row_count += len(new_rows)
        self.visit_error_count += float(errors.sum())
        if self.uses_drift_forecast and self.visit_row_count >= METADATA_WINDOW_ROWS:
            recent_rows = self.delay_buffer.get_recent_rows(METADATA_WINDOW_ROWS)
            self.reference_rows = self.reference_rows or recent_rows
            accuracy = 1 - self.visit_error_count / self.visit_row_count
            shifts = self.compute_distribution_shifts(self.reference_rows, recent_rows)
            self.metadata = np.log1p([accuracy, self.visit_row_count, *shifts])
            delta_multiplier = self.max_delta_multiplier ** (2 * self.estimate_drift_probability() - 1)
            self.detector.delta = min(self.base_delta * delta_multiplier, max(MAX_DELTA, self.base_delta))
        return super().detect_drift(new_rows, errors)

    def compute_distribution_shifts(self, reference_rows: Rows, recent_rows: Rows) -> tuple[float, float]:
        """Return the Hellinger distance between the two windows' class counts, and the distance between their means."""
        labels = [self.error_metric.discretize_targets(rows.y) for rows in (reference_rows, recent_rows)]
        class_counts = [np.bincount(window_labels, minlength=np.max(labels) + 1) for window_labels in labels]
        means = [self.feature_space(rows.X).mean(axis=0) for rows in (reference_rows, recent_rows)]
        return compute_hellinger_distance(*class_counts), float(np.linalg.norm(means[0] - means[1]))

    def estimate_drift_probability(self) -> float:
        """Return a sigmoid of the metadata's distance from the nearest cluster, or 0.5 if there is no cluster."""
        if not len(self.centroids):
            return 0.5
        min_probability, max_probability, radius_multiplier = MODE_PARAMETERS[self.mode]
        distance = np.linalg.norm((self.metadata - self.centroids) / self.metadata_ranges, axis=1).min()
        relative_distance = distance / (radius_multiplier * CLUSTER_RADIUS)
        slope = INSIDE_CLUSTER_SLOPE if relative_distance < 1 else OUTSIDE_CLUSTER_SLOPE
        return float(np.clip(expit(slope * (1 - relative_distance)), min_probability, max_probability))

    def on_concept_change(self, warning_window: Rows, interval_rows: int) -> None:
        """Store the metadata of this drift, and rebuild the clusters once there are `min_drifts`."""
        if self.reference_rows is not None:
            self.drift_metadata_history.append(self.metadata)
        self.reference_rows, self.visit_row_count, self.visit_error_count = None, 0, 0.0
        if len(self.drift_metadata_history) >= self.min_drifts:
            history = np.array(self.drift_metadata_history)
            self.metadata_ranges = np.where(np.ptp(history, axis=0) > 0, np.ptp(history, axis=0), 1)
            distances = np.linalg.norm((history[:, None] - history) / self.metadata_ranges, axis=-1)
            is_neighbour = distances <= CLUSTER_RADIUS
            neighbourhoods = is_neighbour[is_neighbour.sum(axis=1) > 1]  # an isolated drift forms no cluster
            self.centroids = neighbourhoods @ history / neighbourhoods.sum(axis=1, keepdims=True)
