"""ContexTrac (Gomes, Sousa and Menasalvas, 2012)."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np

from ocl_recur.core.validation import check_fraction, check_parameter
from ocl_recur.methods.base import Setup
from ocl_recur.methods.parts.equivalence import MergingPool
from ocl_recur.methods.parts.space import flatten_rows
from ocl_recur.rows import Rows, concatenate_padded

CONTEXT_WINDOW_ROWS = 1000  # rows in the running mean of a concept's context


class ContexTrac(MergingPool[np.ndarray], tag="contextrac"):
    """Stores the mean context of each model's rows, and selects a model after a drift by context and accuracy.

    A model's score is `weight` · similarity + (1 − `weight`) · (1 − drop). The similarity is that of its context to the
    warning window's, and the drop is the amount by which its accuracy on the window is below its running accuracy. The
    best model is reused if its score reaches `threshold`. Equivalent models merge, and a full pool evicts the model
    with the lowest score.

    Based on the survey's description, which notes that the paper does not say how the context is obtained. All details
    are our own. The similarity is 1 minus the root-mean-square difference between the column means, each divided by its
    column's range.

    Parameters
    ----------
    context
        The names of the context features, which the learner also receives. By default, the date features if there are
        any, and otherwise all features.
    weight
        The weight of the context similarity in a model's score.
    threshold
        The minimum score for a model to be reused.
    detector
        The drift detector: `"page-hinkley"`, `"ddm"`, `"seed"`, or a River drift detector.
    zone
        The size of the warning window: the number of rows collected after a change before a concept is chosen.
    similarity
        The fraction of rows on which two models must agree to be merged.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    regresses = True

    def __init__(
        self,
        setup: Setup,
        context: Sequence[Hashable] | None = None,
        weight: float = 0.3,
        threshold: float = 0.87,
        detector: object = "page-hinkley",
        zone: int = 24,
        similarity: float = 0.9,
        scout: bool = True,
    ) -> None:
        super().__init__(setup, detector, zone, similarity, scout)
        check_parameter("context", context, isinstance(context, list | tuple | None), "a list of feature names")
        self.context_features = list(context or ())
        self.context_weight = check_fraction("weight", weight)
        self.reuse_threshold = check_fraction("threshold", threshold)
        self.column_bounds = np.empty((2, 0))
        """The minimum and the maximum of each column, as 2 × columns."""

    def create_profile(self) -> np.ndarray:
        """Return an empty array for the column means, with shape 1 × columns."""
        return np.empty((1, 0))

    def compute_column_means(self, rows: Rows) -> np.ndarray:
        """Return the mean of each column's finite values, as 1 × columns, with NaN for a column that has none."""
        table = flatten_rows(self.match_feature_count(rows.X))
        is_finite = np.isfinite(table)
        with np.errstate(invalid="ignore"):
            return (np.where(is_finite, table, 0) / is_finite.sum(axis=0)).sum(axis=0, keepdims=True)

    def observe_and_select_rows(self, block: Rows) -> Rows:
        bounds_and_rows = concatenate_padded([self.column_bounds, flatten_rows(block.X)])
        self.column_bounds = np.array([np.fmin.reduce(bounds_and_rows), np.fmax.reduce(bounds_and_rows)])
        return super().observe_and_select_rows(block)

    def train_active_concept(self, rows: Rows) -> None:
        super().train_active_concept(rows)
        concept = self.active_concept
        old_means, new_means = concatenate_padded([concept.profile, self.compute_column_means(rows)])
        step_size = len(rows) / max(min(concept.model.row_count, CONTEXT_WINDOW_ROWS), len(rows))
        updated_means = old_means + step_size * (new_means - old_means)
        # Where only one of the two means is defined, `fmax` selects it.
        concept.profile = np.where(np.isnan(old_means + new_means), np.fmax(old_means, new_means), updated_means)[None]

    def compute_context_similarities(self, recent_rows: Rows) -> np.ndarray:
        """Return the similarity, in [0, 1], of each concept's context to that of `recent_rows`."""
        means = concatenate_padded(
            [self.compute_column_means(recent_rows), *(concept.profile for concept in self.pool)]
        )
        all_columns = range(means.shape[1])
        if self.context_features:
            columns = [j for j in all_columns if self.setup.get_feature_name(j) in self.context_features]
            if not columns:
                warnings.warn(f"no feature in context={self.context_features} has occurred in the stream", stacklevel=1)
        else:
            columns = [j for j in all_columns if not self.setup.date_columns or j in self.setup.date_columns]
        lower, upper = self.column_bounds[:, columns]
        # A category that a concept has not seen has the mean 0. Any other missing mean adds nothing to the distance.
        means = np.where(np.isin(all_columns, self.setup.indicator_columns), np.nan_to_num(means), means)[:, columns]
        differences = np.nan_to_num((means[1:] - means[0]) / np.where(upper > lower, upper - lower, 1))
        return 1 - np.sqrt((differences**2).sum(axis=1) / max(len(columns), 1))

    def choose(self, zone: Rows) -> None:
        similarities = self.compute_context_similarities(zone[-self.warning_window_size :])
        running_accuracies = np.array([concept.accuracy for concept in self.pool])
        accuracy_scores = 1 + np.minimum(self.evaluate_concepts(zone) - running_accuracies, 0)
        scores = self.context_weight * similarities + (1 - self.context_weight) * accuracy_scores
        best_concept, worst_concept = self.pool[scores.argmax()], self.pool[scores.argmin()]
        if scores.max() >= self.reuse_threshold:
            self.return_to(best_concept, zone.row[0], score=scores.max())
        else:
            if len(self.pool) == self.setup.max_concepts and worst_concept is not self.active_concept:
                self.evict(worst_concept, score=scores.min())
            self.open_concept(zone.row[0], score=scores.max())
        self.merge_equivalent_concepts(keep_best_model=False)
