"""The base class of methods that accumulate a Gram matrix and solve a linear system for their weights."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from ocl_recur.core.tasks import compute_softmax
from ocl_recur.core.threads import limit_blas_threads
from ocl_recur.learners.base import get_sample_weights
from ocl_recur.methods.base import Method, Setup
from ocl_recur.methods.parts.setup_validation import check_default_learner_and_network
from ocl_recur.methods.parts.standard_scaler import FixedStandardScaler
from ocl_recur.rows import Rows, joined

MAX_FEATURES = 2048  # wider rows are hashed to this width with random signs, since the Gram matrix is quadratic in it
REFIT_INTERVAL_DIVISOR = 8  # the weights are refitted when the row count has grown by 1 / this
INVERSE_TEMPERATURES = 2.0 ** np.arange(-6, 7, 0.5)  # the candidate multipliers from scores to logits
CALIBRATION_WINDOW_ROWS = 300  # the decay time of the log-likelihoods that select among them
PROBABILITY_FLOOR = 1e-2  # keeps a mislabelled row from dominating those log-likelihoods


class ClosedFormMethod(Method, tag="closed-form-base"):
    """A linear model fitted from sufficient statistics. Rows are stored only until the next refit.

    Subclasses implement `solve_weights`, and may override `apply_feature_map` and `compute_forgetting_factor`. The
    weights are refitted after at most `batch` rows, and sooner early in the stream or when a class is new. Class scores
    become probabilities by temperature scaling, at the temperature with the highest recent likelihood.
    """

    has_concepts = False

    def __init__(self, setup: Setup, method_name: str, batch: int) -> None:
        check_default_learner_and_network(setup, method_name)
        super().__init__(setup)
        self.max_pending_rows = batch
        self.scaler = FixedStandardScaler()
        self.unfitted_blocks: list[Rows] = []
        self.row_count = 0
        self.gram_matrix = self.cross_products = self.weights = np.zeros((0, 0))
        """Σ h hᵀ and Σ h tᵀ, where h is a mapped row with a leading 1, and t is its one-hot label or its targets."""
        self.target_sum_of_squares = 0.0
        """Σ |t|²."""
        self.target_offset: np.ndarray | float = 0.0
        """The first regression target, which is subtracted from all, so that a large mean causes no loss of precision.
        """
        self.temperature_log_likelihoods = np.zeros(len(INVERSE_TEMPERATURES))

    def solve_weights(self) -> np.ndarray:
        """Return the weights, as (1 + mapped features) × outputs. The first row holds the intercepts."""
        raise NotImplementedError

    def apply_feature_map(self, points: np.ndarray) -> np.ndarray:
        """Map standardized `points` to the inputs of the linear model. The default is the identity."""
        return points

    def compute_forgetting_factor(self, points: np.ndarray, rows: Rows) -> float:
        """Return the factor that multiplies the sufficient statistics before `rows` are added."""
        return 1.0

    def predict_known(self, X: np.ndarray) -> np.ndarray:
        with limit_blas_threads():
            scores = self._compute_scores(self._build_design_matrix(self._preprocess_features(X)))
        if not self.task.is_classification:
            return scores + self.target_offset
        log_likelihoods = self.temperature_log_likelihoods
        inverse_temperature = INVERSE_TEMPERATURES[log_likelihoods.argmax()] if log_likelihoods.any() else 1.0
        return compute_softmax(scores * inverse_temperature)

    def train(self, block: Rows) -> None:
        if not len(new_rows := block[block.labelled]):
            return
        if calibration_rows := self.scaler.update(new_rows, self.setup.indicator_columns):
            # The scaling has changed, so the statistics are rebuilt from all rows so far.
            self.unfitted_blocks, self.row_count, self.target_sum_of_squares = [], 0, 0.0
            self.gram_matrix = self.cross_products = np.zeros((0, 0))
            self.target_offset = 0.0 if self.task.is_classification else calibration_rows.y[0]
        self.unfitted_blocks.append(calibration_rows or new_rows)
        pending_row_count = sum(map(len, self.unfitted_blocks))
        if (
            pending_row_count >= min(self.row_count / REFIT_INTERVAL_DIVISOR, self.max_pending_rows)
            or self.outputs > self.weights.shape[1]
        ):
            rows, self.unfitted_blocks = joined(self.unfitted_blocks), []
            with limit_blas_threads():
                self._update_sufficient_statistics(rows)
                self.weights = self.solve_weights()

    def _update_sufficient_statistics(self, rows: Rows) -> None:
        """Calibrate the temperature on `rows`, then decay the statistics and add the weighted `rows` to them."""
        points = self._preprocess_features(rows.X)
        design_matrix = self._build_design_matrix(points)
        forgetting_factor = self.compute_forgetting_factor(points, rows)
        if self.task.is_classification and self.row_count:
            self._update_temperature_likelihoods(self._compute_scores(design_matrix), rows.y)
        targets = (
            rows.y[:, None] == np.arange(self.outputs) if self.task.is_classification else rows.y - self.target_offset
        )
        root_weights = np.sqrt(get_sample_weights(rows))[:, None]
        design_matrix, targets = design_matrix * root_weights, targets * root_weights
        self.gram_matrix = _add_decayed_sums(design_matrix.T @ design_matrix, self.gram_matrix, forgetting_factor)
        self.cross_products = _add_decayed_sums(design_matrix.T @ targets, self.cross_products, forgetting_factor)
        self.target_sum_of_squares = forgetting_factor * self.target_sum_of_squares + float(np.square(targets).sum())
        self.row_count += len(rows)

    def _preprocess_features(self, X: np.ndarray) -> np.ndarray:
        """Standardize `X`, and hash it to `MAX_FEATURES` columns if it is wider."""
        points = self.scaler(X)
        if (width := points.shape[1]) <= MAX_FEATURES:
            return points
        points[:, MAX_FEATURES:] *= np.sign(np.random.default_rng(0).random(width - MAX_FEATURES) - 0.5)
        return np.pad(points, ((0, 0), (0, -width % MAX_FEATURES))).reshape(len(X), -1, MAX_FEATURES).sum(axis=1)

    def _build_design_matrix(self, points: np.ndarray) -> np.ndarray:
        return np.hstack([np.ones((len(points), 1)), self.apply_feature_map(points)])

    def _compute_scores(self, design_matrix: np.ndarray) -> np.ndarray:
        return design_matrix[:, : len(self.weights)] @ self.weights

    def _update_temperature_likelihoods(self, scores: np.ndarray, y: np.ndarray) -> None:
        """Add the log-likelihood of `y` under each of `INVERSE_TEMPERATURES` to its exponentially decayed sum."""
        is_known_class = y < scores.shape[1]
        scores, y = scores[is_known_class], y[is_known_class]
        if len(y) and scores.shape[1] > 1:
            likelihoods = [compute_softmax(scale * scores)[np.arange(len(y)), y] for scale in INVERSE_TEMPERATURES]
            log_likelihoods = np.log(np.add(likelihoods, PROBABILITY_FLOOR)).sum(axis=1)
            decay_factor = np.exp(-len(y) / CALIBRATION_WINDOW_ROWS)
            self.temperature_log_likelihoods = self.temperature_log_likelihoods * decay_factor + log_likelihoods


def solve_regularized_system(
    matrix: np.ndarray, diagonal_penalty: np.ndarray | float, right_hand_side: np.ndarray
) -> tuple[np.ndarray, float]:
    """Solve A x = `right_hand_side`, where A is the symmetric `matrix` plus `diagonal_penalty` on its diagonal.

    Returns x and the log-determinant of A.
    """
    system = matrix.copy()
    system[np.diag_indices_from(system)] += diagonal_penalty
    cholesky = cho_factor(system.T, overwrite_a=True, check_finite=False)
    return cho_solve(cholesky, right_hand_side, check_finite=False), 2 * float(np.log(cholesky[0].diagonal()).sum())


def _add_decayed_sums(batch_sums: np.ndarray, previous_sums: np.ndarray, decay_factor: float) -> np.ndarray:
    """Add `decay_factor` · `previous_sums` to `batch_sums` in place. `previous_sums` may be smaller on either axis."""
    batch_sums[: previous_sums.shape[0], : previous_sums.shape[1]] += (
        previous_sums if decay_factor == 1 else decay_factor * previous_sums
    )
    return batch_sums
