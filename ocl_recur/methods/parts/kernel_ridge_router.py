"""Prediction for rows that may belong to any concept, such as a test set, from all replay buffers together."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg
from scipy.special import expit, softmax

from ocl_recur.concepts.buffers import ReplayBuffer
from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.preprocessing.sketch import hash_features
from ocl_recur.rows import concatenate_padded, pad_columns

MAX_TRAINING_ROWS = 16_384  # divided equally among the buffers
MAX_TABULAR_FEATURES = 64  # wider rows are treated as pixels or an embedding, whose features share one unit
HIGH_DIMENSIONAL_LANDMARK_COUNT = 2048
TABULAR_LANDMARK_COUNT = 384
HIGH_DIMENSIONAL_GAMMAS = (2.5,)  # candidate RBF coefficients, for a mean squared distance of 1 between rows
TABULAR_GAMMAS = (2.0, 8.0, 32.0)
GAMMA_SELECTION_ROWS = 2048  # with over twice as many rows, the candidates are compared on a sample of this size
RIDGE_PENALTY = 0.03
VALIDATION_ROW_DIVISOR = 8  # one row in this many is held out for model selection and calibration
INVERSE_TEMPERATURE_GRID = 2.0 ** np.arange(1, 5.1, 0.25)
FEATURE_CLIP_LIMIT = 3.0  # in units of the feature's scale
SAME_INPUTS_AUC_THRESHOLD = 0.56  # two concepts that are separated with a lower AUC have the same inputs
# Among concepts with the same inputs, the active one breaks a tie, and two others that agree outvote it.
ACTIVE_CONCEPT_WEIGHT = 1.6
MAX_RIDGE_WEIGHT = 0.6  # maximum weight of the ridge regression's own class probabilities
ACCURACY_GAP_SCALE = 0.03  # accuracy deficit over which that weight falls


class KernelRidgeRouter:
    """Kernel ridge regression (Nyström approximation) from the inputs to the one-hot concept and class.

    The concept outputs weight the stored states for each row. The class outputs are trained on all concepts, and are
    blended with the result. It is fitted from the replay buffers alone, so it is not saved with the model.
    """

    predicts_classes = True
    """Whether the class outputs are blended in. With a user's module, they count as an expert."""

    gamma: float

    def __init__(
        self,
        buffers: Sequence[ReplayBuffer],
        active_index: int,
        class_count: int,
        feature_count: int,
        excluded_columns: tuple[int, ...] = (),
        transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
        landmark_fraction: float = 1.0,
    ) -> None:
        """Fit the router on `buffers`, one for each concept.

        Parameters
        ----------
        active_index
            The index of the active concept's buffer.
        class_count
            0 in regression.
        feature_count
            The number of features that `predict` will receive.
        excluded_columns
            Columns to ignore, such as timestamps.
        transform
            Maps buffer rows to the features that `predict` will receive.
        landmark_fraction
            Scales the number of landmarks for high-dimensional rows. A lower value fits faster.
        """
        self.max_landmarks = int(landmark_fraction * HIGH_DIMENSIONAL_LANDMARK_COUNT)
        rng = np.random.default_rng(0)
        self.class_count = class_count
        self.feature_count = feature_count
        buffer_rows = [buffer.get_rows() for buffer in buffers]
        buffer_rows = [
            rows.take(rng.permutation(len(rows))[: MAX_TRAINING_ROWS // len(buffer_rows)]) for rows in buffer_rows
        ]
        concept_indices = np.repeat(np.arange(len(buffer_rows)), [len(rows) for rows in buffer_rows])
        self.active_index = active_index
        self.concept_count = len(buffer_rows)
        self.is_fitted = len(concept_indices) >= 2 * VALIDATION_ROW_DIVISOR and (
            class_count > 1 or self.concept_count > 1
        )
        if not self.is_fitted:
            return
        order = rng.permutation(len(concept_indices))
        X = concatenate_padded([self._prepare_features(transform(rows.X)) for rows in buffer_rows if len(rows)])[order]
        y = np.concatenate([rows.y for rows in buffer_rows if len(rows)])[order]
        concept_indices = concept_indices[order]
        targets = np.hstack(
            [
                concept_indices[:, None] == np.arange(self.concept_count),
                y[:, None] == np.arange(class_count) if class_count else np.empty((len(y), 0)),
            ]
        ).astype(np.float32)
        self._fit_scaler(
            X[:HIGH_DIMENSIONAL_LANDMARK_COUNT], [column for column in excluded_columns if column < X.shape[1]]
        )
        with limit_blas_threads():
            self._fit(self._scale_features(X), targets, len(concept_indices) // VALIDATION_ROW_DIVISOR)

    def predict(
        self,
        X: np.ndarray,
        concept_predictions: np.ndarray,
        accuracies: np.ndarray,
        log_priors: np.ndarray | None = None,
    ) -> np.ndarray:
        """Combine `concept_predictions` (rows × concepts × outputs) into rows × outputs.

        `accuracies` holds each concept's mean accuracy. `log_priors` (rows × concepts, in nats) adds other evidence.
        """
        if not self.is_fitted:
            return concept_predictions[:, self.active_index]
        with limit_blas_threads():
            points = self._scale_features(self._prepare_features(X))
            outputs = self._compute_rbf_kernel(points, self.gamma) @ self.coefficients + self.intercept
        group_outputs = outputs[:, : self.concept_count] @ self.group_membership.T
        group_logits = self.inverse_temperatures[0] * group_outputs.astype(float)
        if log_priors is not None:
            group_logits += log_priors @ self.group_membership.T / self.group_membership.sum(axis=1)
        group_probabilities = softmax(group_logits, axis=1)
        # A blend of two concepts' targets is correct for neither, so the most likely concept predicts.
        if not self.class_count:
            group_representatives = (self.group_membership * self.within_group_weights).argmax(axis=1)
            return concept_predictions[np.arange(len(X)), group_representatives[group_probabilities.argmax(axis=1)]]
        concept_weights = (
            self.group_membership
            * self.within_group_weights
            / (self.group_membership @ self.within_group_weights)[:, None]
        )
        routed_predictions = np.einsum("ik,ikc->ic", group_probabilities @ concept_weights, concept_predictions)
        if not self.predicts_classes:
            return routed_predictions
        ridge_predictions = softmax(
            self.inverse_temperatures[1] * outputs[:, self.concept_count :].astype(float), axis=1
        )
        # Concepts with the same inputs differ in their labels, of which the regression learns only the mixture.
        singleton_probability = group_probabilities @ (self.group_membership.sum(axis=1) == 1)
        accuracy_gap = self.class_accuracy - self.routing_accuracy * accuracies.mean()
        ridge_weight = MAX_RIDGE_WEIGHT * expit(accuracy_gap / ACCURACY_GAP_SCALE + 1) * singleton_probability[:, None]
        return routed_predictions + ridge_weight * (ridge_predictions - routed_predictions)

    def _prepare_features(self, X: np.ndarray) -> np.ndarray:
        return hash_features(pad_columns(X, self.feature_count) if X.ndim == 2 else X)

    def _fit_scaler(self, X: np.ndarray, excluded_columns: list[int]) -> None:
        """Fit a robust centre and scale per column, normalized so that the mean squared distance of two rows is 1."""
        is_finite = np.isfinite(X)
        median = np.take_along_axis(np.sort(X, axis=0), (is_finite.sum(axis=0) - 1).clip(0)[None] // 2, axis=0)[0]
        self.center = np.nan_to_num(median)
        deviations = np.where(is_finite, abs(X - self.center), 0)
        # A quantile, so that no outlier sets the scale.
        max_deviation = np.quantile(deviations, 0.995, axis=0, method="higher")
        scale = (
            np.minimum(deviations / np.where(max_deviation > 0, max_deviation, 1), 1).std(
                axis=0, mean=np.zeros((1, X.shape[1]))
            )
            * max_deviation
        )
        # A constant column with missing values is informative only as a presence indicator.
        is_indicator = (scale == 0) & is_finite.any(axis=0) & ~is_finite.all(axis=0)
        scale += np.median(scale[scale > 0]) / 2 if X.shape[1] > MAX_TABULAR_FEATURES and scale.any() else 0
        self.center = self.center - is_indicator
        scale = np.where(is_indicator, 1, scale)
        self.inverse_scale = 1 / np.where(scale > 0, scale, np.inf)
        self.inverse_scale[excluded_columns] = 0
        self.distance_normalizer = 1.0
        self.distance_normalizer = 1 / np.sqrt(2 * self._scale_features(X).var(axis=0).sum() + 1e-12)

    def _scale_features(self, X: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            points = (
                ((X - self.center) * self.inverse_scale)
                .clip(-FEATURE_CLIP_LIMIT, FEATURE_CLIP_LIMIT)
                .astype(np.float32)
            )
        return np.where(points == points, points, 0) * np.float32(self.distance_normalizer)

    def _compute_rbf_kernel(self, points: np.ndarray, gamma: float) -> np.ndarray:
        """Return the RBF kernel matrix of `points` × landmarks."""
        exponents = points @ (2 * self.landmarks.T)
        exponents -= np.square(points).sum(axis=1)[:, None]
        exponents -= np.square(self.landmarks).sum(axis=1)
        exponents *= np.float32(gamma)
        return np.exp(exponents.clip(-40, 0, out=exponents), out=exponents)

    def _fit(self, points: np.ndarray, targets: np.ndarray, validation_row_count: int) -> None:
        """Select gamma and calibrate on the first `validation_row_count` rows, and fit the coefficients on all rows."""
        is_high_dimensional = points.shape[1] > MAX_TABULAR_FEATURES
        gammas: tuple[float, ...] = HIGH_DIMENSIONAL_GAMMAS if is_high_dimensional else TABULAR_GAMMAS
        if len(gammas) > 1 and len(points) > 2 * GAMMA_SELECTION_ROWS:
            self._fit(points[:GAMMA_SELECTION_ROWS], targets[:GAMMA_SELECTION_ROWS], GAMMA_SELECTION_ROWS // 4)
            gammas = (self.gamma,)
        self.landmarks = points[validation_row_count:][
            : self.max_landmarks if is_high_dimensional else TABULAR_LANDMARK_COUNT
        ]
        self.intercept, best_error = targets.mean(axis=0), np.inf
        centered_targets = targets - self.intercept
        for gamma in gammas:
            kernel_matrix = self._compute_rbf_kernel(points, gamma)
            kernel_means = kernel_matrix.mean(axis=0)
            kernel_matrix -= kernel_means
            validation_kernel = kernel_matrix[:validation_row_count]
            training_kernel = kernel_matrix[validation_row_count:]
            gram_matrix = (training_kernel.T @ training_kernel).astype(
                float
            ) + RIDGE_PENALTY * self._compute_rbf_kernel(self.landmarks, gamma)
            # Jitter, which covers float32 rounding.
            gram_matrix[np.diag_indices_from(gram_matrix)] += 1e-3 + 5e-7 * gram_matrix.trace()
            cross_products = (training_kernel.T @ centered_targets[validation_row_count:]).astype(float)
            predictions = validation_kernel @ _solve_normal_equations(gram_matrix, cross_products)
            if (error := np.square(predictions - centered_targets[:validation_row_count]).sum()) < best_error:
                best_error = error
                self.gamma = gamma
                best_predictions = predictions + self.intercept
                best_gram_matrix = gram_matrix + validation_kernel.T @ validation_kernel
                best_cross_products = cross_products + validation_kernel.T @ centered_targets[:validation_row_count]
                best_kernel_means = kernel_means
        self.coefficients = _solve_normal_equations(best_gram_matrix, best_cross_products)
        self.intercept = self.intercept - best_kernel_means @ self.coefficients
        self._calibrate_scores(best_predictions, targets[:validation_row_count])

    def _calibrate_scores(self, predictions: np.ndarray, targets: np.ndarray) -> None:
        """Group the concepts whose inputs are indistinguishable, and fit the temperatures on validation rows."""
        concept_count = self.concept_count
        concept_indices = targets[:, :concept_count].argmax(axis=1)
        group_indices = np.arange(concept_count)
        for concept in range(concept_count):
            for other in range(concept):
                if group_indices[other] == other and _are_indistinguishable(
                    predictions[:, concept] - predictions[:, other],
                    concept_indices == concept,
                    concept_indices == other,
                ):
                    group_indices[concept] = other
                    break
        self.group_membership = (np.unique(group_indices)[:, None] == group_indices).astype(float)
        """Groups × concepts: 1 for the members of each group of concepts with the same input distribution."""
        self.within_group_weights = np.where(np.arange(concept_count) == self.active_index, ACTIVE_CONCEPT_WEIGHT, 1.0)
        heads = [
            (
                predictions[:, :concept_count] @ self.group_membership.T,
                self.group_membership[:, concept_indices].argmax(axis=0),
            )
        ]
        heads += (
            [(predictions[:, concept_count:], targets[:, concept_count:].argmax(axis=1))] if self.class_count else []
        )
        self.inverse_temperatures = [_fit_inverse_temperature(*head) for head in heads]
        self.routing_accuracy, self.class_accuracy = (
            float(np.mean(scores.argmax(axis=1) == y_true)) for scores, y_true in (heads[0], heads[-1])
        )


def _solve_normal_equations(gram_matrix: np.ndarray, cross_products: np.ndarray) -> np.ndarray:
    return linalg.cho_solve(linalg.cho_factor(gram_matrix, check_finite=False), cross_products).astype(np.float32)


def _are_indistinguishable(scores: np.ndarray, first_mask: np.ndarray, second_mask: np.ndarray) -> bool:
    """Return whether the AUC of `scores` between two sets of rows is within two standard errors of the threshold."""
    row_counts = int(first_mask.sum()), int(second_mask.sum())
    if not min(row_counts):
        return False
    auc = np.searchsorted(np.sort(scores[second_mask]), scores[first_mask]).mean() / row_counts[1]
    standard_error = np.sqrt((sum(row_counts) + 1) / (12 * row_counts[0] * row_counts[1]))
    return bool(auc < min(SAME_INPUTS_AUC_THRESHOLD + 2 * standard_error, 0.8))


def _fit_inverse_temperature(scores: np.ndarray, y_true: np.ndarray) -> float:
    """Return the value in `INVERSE_TEMPERATURE_GRID` that minimizes the log loss of the scaled `scores`."""
    losses = [
        -np.log(softmax(inverse_temperature * scores, axis=1)[np.arange(len(y_true)), y_true] + 1e-4).sum()
        for inverse_temperature in INVERSE_TEMPERATURE_GRID
    ]
    return float(INVERSE_TEMPERATURE_GRID[np.argmin(losses)])
