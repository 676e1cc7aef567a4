"""UClust (Namitha and Santhosh Kumar, 2020), with a learner for each concept."""

import numpy as np

from ocl_recur.concepts.store import Concept
from ocl_recur.core.validation import check_positive
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.clusters import ClusterPool, MicroClusters
from ocl_recur.methods.parts.detectors import Alarm, PageHinkley
from ocl_recur.rows import Rows

PAGE_HINKLEY_SLACK = 0.4  # the persistent increase in the distance z-score that is tolerated
Z_SCORE_CLIP_LIMIT = 3.0  # keeps a few outliers from causing a drift


class UClust(ClusterPool, tag="uclust"):
    """An unsupervised method that represents each concept by micro-clusters, and treats distant rows as a drift.

    After a drift, it reuses the concept for which the new rows' mean distance z-score is within `tolerance` of 0.
    Labels only train each concept's model, so a change in the labels alone is not detected.

    Checked against the survey's description and the paper's abstract; no code was found. They give CluStream's
    micro-clusters, and their use to detect drift and to retrieve a stored model. The two tests, Page-Hinkley on the
    distance to the nearest cluster and the match above, are our own. So are the learners, since UClust only clusters.

    Parameters
    ----------
    threshold
        The threshold of the Page-Hinkley test on the distance to the nearest cluster.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    tolerance
        The maximum absolute mean z-score of the distances at which a stored concept matches.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self, setup: Setup, threshold: float = 16.0, zone: int = 48, tolerance: float = 0.6, scout: bool = True
    ) -> None:
        super().__init__(
            setup, PageHinkley(PAGE_HINKLEY_SLACK, check_positive("threshold", threshold)), zone, tolerance, scout
        )

    def detect_drift(self, new_rows: Rows, errors: np.ndarray) -> Alarm:
        if not self.is_profile_ready(self.active_concept):
            return Alarm(False, 0)
        z_scores = _compute_clipped_z_scores(self.active_concept.profile, self.feature_space(new_rows.X))
        return self.detector.update(z_scores)

    def compute_dissimilarity(self, concept: Concept[MicroClusters], points: np.ndarray, y: np.ndarray | None) -> float:
        return abs(float(_compute_clipped_z_scores(concept.profile, points).mean()))


def _compute_clipped_z_scores(clusters: MicroClusters, points: np.ndarray) -> np.ndarray:
    """Return the clipped z-score of each point's log distance to its nearest cluster."""
    _, log_distances = clusters.find_nearest_clusters(points)
    return clusters.compute_z_scores(log_distances).clip(-Z_SCORE_CLIP_LIMIT, Z_SCORE_CLIP_LIMIT)
