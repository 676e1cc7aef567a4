"""A density model of each concept's inputs, to detect covariate shift and to identify unlabelled rows."""

from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from ocl_recur.drift import covariances, gaussians, slow_drift
from ocl_recur.drift.covariances import VARIANCE_FLOOR
from ocl_recur.drift.gaussians import InputColumn, InputStatistics
from ocl_recur.drift.sliding_window import MAX_WINDOW_ROWS, SlidingWindow
from ocl_recur.preprocessing.sketch import SCALER_FREEZE_BLOCKS, SKETCH_WIDTH, CountSketch
from ocl_recur.rows import concatenate_padded, pad_columns
from ocl_recur.state import Stateful

WARMUP_ROWS = 64  # rows from which the sketch's scale is estimated
DIAGONAL_PRIOR_ROWS_PER_COLUMN = 0.5  # pseudo-count that shrinks the pooled covariance towards its diagonal
# Times columns / rows: how far a small sample underestimates the variance in some direction.
SMALL_SAMPLE_CORRECTION = 0.5
EXCLUDED_COLUMN_VARIANCE = 1e3  # added to a column that is excluded from drift detection
REFIT_GROWTH_FACTOR = 1.2  # covariances are refitted when the row count has grown by this factor
MAX_REFIT_INTERVAL_ROWS = 2048  # and at the latest after this many rows
# Autocorrelation time that is not corrected, since an undetected change causes as much.
AUTOCORRELATION_ALLOWANCE_ROWS = 2.0
# A column with a longer autocorrelation time is time-like, and is left out of the median.
MAX_AUTOCORRELATION_ROWS = 500.0
MIN_SLOW_DRIFT_COLUMNS = 3  # slowly drifting columns from which the whole stream counts as slowly drifting
MIN_RUN_FRACTION = 0.85  # fraction of labels equal to their predecessor that makes a single-class run
MAX_RUN_CLASS_FREQUENCY = 0.6  # runs of a more frequent class are expected, and do not count
REJECTION_NATS_PER_ROW = 0.3  # mean log-likelihood deficit at which the inputs reject a concept
MIN_MISMATCH_NATS = 12.0  # significance at which rows do not belong to a concept
MISMATCH_VARIANCE_RATIO = 2.0  # tolerated ratio of the rows' spread to the concept's, since no model is exact
MISMATCH_SQUARED_DISTANCE = 2.0  # tolerated squared Mahalanobis distance of the rows' mean
UNLABELLED_RUN_ROWS = 64  # after this many rows without a class, the models ignore the classes
MIN_IDENTIFICATION_NATS = 3.0  # log-likelihood ratio by which unlabelled rows must favour a stored concept


class InputLikelihoods(NamedTuple):
    """The sketched inputs of some rows, and their log-likelihoods under each concept's input model."""

    sketched_inputs: np.ndarray
    log_likelihoods: np.ndarray
    """Rows × concepts, relative to the active concept."""


class InputDensityModels(Stateful, tag="signatures"):
    """One Gaussian mixture over the sketched inputs for each concept.

    The components, called groups, are the classes. Group 0 holds the rows that arrived without a class.
    """

    def __init__(self, sketch: CountSketch, input_statistics: list[InputStatistics], active_index: int) -> None:
        self.sketch = sketch
        self.group_count = max(len(statistics.group_counts) for statistics in input_statistics)
        self.feature_count = max(len(statistics.squared_difference_sums) for statistics in input_statistics)
        self.warmup_batches: list[tuple[np.ndarray, ...]] | None = None if self.feature_count else []
        """The first rows, buffered until there are enough to estimate the sketch's scale; then None."""
        self.row_count = int(sum(statistics.row_count for statistics in input_statistics))
        self.reset_recent_state()
        self.set_concepts(input_statistics, active_index)

    def set_concepts(self, input_statistics: list[InputStatistics], active_index: int) -> None:
        """Replace the list of concepts' statistics, and refit all models."""
        for statistics in input_statistics:
            statistics.resize(self.group_count, self.feature_count)
        self.input_statistics = input_statistics
        self.active_index = active_index
        self.active_fitted_row_count = input_statistics[active_index].row_count
        self.refit()

    @property
    def ignores_classes(self) -> bool:
        """Whether the labels have stopped. Each model is then a single Gaussian.

        Otherwise a concept with classes would have a tighter model than one without, and the two would not compare.
        """
        if self.group_count == 1 or len(table := self.recent_window.rows) < UNLABELLED_RUN_ROWS:
            return False
        column = InputColumn.GROUP_INDEX.value
        return not (table.item(-1, column) or table[-UNLABELLED_RUN_ROWS:, column].any())

    def compute_likelihoods(self, X: np.ndarray) -> InputLikelihoods:
        sketched_inputs = self.sketch(X)
        return InputLikelihoods(sketched_inputs, self._compute_log_likelihoods(sketched_inputs))

    def update(
        self, X: np.ndarray, sketched_inputs: np.ndarray, row_indices: np.ndarray, group_indices: np.ndarray
    ) -> None:
        """Add new rows to the active concept's model, and refit when the row count has grown enough."""
        previous_feature_count, ignored_classes = self.feature_count, self.ignores_classes
        active_index = self.active_index
        if self.warmup_batches is None:
            if self.feature_count < X.shape[1] <= SKETCH_WIDTH:
                # A new column, such as a new category's, has no scale yet, and estimating one looks like a shift.
                self.sketch.drift_excluded_mask[self.feature_count : X.shape[1]] = True
            if self.sketch.update_statistics(X, has_stored_concepts=len(self.input_statistics) > 1):
                self.refit()
            row_count = min(len(X), MAX_WINDOW_ROWS)
            residuals = self.residual_window.reserve(row_count)
            self._compute_residuals(sketched_inputs[-row_count:], group_indices[-row_count:], residuals)
            self.residual_window.extend(row_count)
            self._add_rows(
                sketched_inputs if X.shape[1] == sketched_inputs.shape[1] else self.sketch(X),
                row_indices,
                group_indices,
                active_index,
            )
        else:
            self._add_warmup_batch(self.warmup_batches, (X.copy(), row_indices.copy(), group_indices), active_index)
        refit_row_count = min(
            self.fitted_row_count * REFIT_GROWTH_FACTOR, self.fitted_row_count + MAX_REFIT_INTERVAL_ROWS
        )
        if ignored_classes != self.ignores_classes:
            self.refit()
            if not ignored_classes:
                self._recompute_residuals()
        elif previous_feature_count != self.feature_count or self.row_count > refit_row_count:
            self.refit()
        elif (
            active_row_count := self.input_statistics[active_index].row_count
        ) > self.active_fitted_row_count * REFIT_GROWTH_FACTOR:
            self.active_fitted_row_count = active_row_count
            self._fit_concept(active_index)
            self._update_distinct_mask()
        elif self.warmup_batches is None:
            self._update_group_means(active_index, group_indices)

    def compute_mean_shift(self, by_class: bool) -> tuple[float, int, int]:
        """Return the nats, start row and row count of the most significant shift of the input mean.

        With `by_class`, test instead for classes that have swapped their inputs.
        """
        if not len(self.residual_window):
            return 0.0, 0, 0
        table = self.recent_window.rows
        chi2, row_count = gaussians.find_max_mean_shift(self.residual_window.rows, table, by_class)
        chi2 /= 1 + SMALL_SAMPLE_CORRECTION * self.feature_count / max(
            self.input_statistics[self.active_index].row_count, 1
        )
        return (
            gaussians.compute_chi2_surprisal(chi2, self.feature_count),
            int(table.item(-row_count, InputColumn.ROW_INDEX)),
            row_count,
        )

    def update_slow_drift(self, start_row: int, end_row: int) -> None:
        """Record which columns drifted slowly in [`start_row`, `end_row`), a range without a detected change."""
        table = self.recent_window.rows
        table = table[(table[:, InputColumn.ROW_INDEX] >= start_row) & (table[:, InputColumn.ROW_INDEX] < end_row)]
        if self.sketch.update_slow_drift(slow_drift.estimate_drift_variance(table)):
            self.refit()

    def has_step_change(self, start_row: int, change_row: int) -> bool:
        """Return whether the rows from `change_row` differ from those in [`start_row`, `change_row`).

        Rows that differ only from the concept's mean may have drifted there slowly.
        """
        table = self.recent_window.rows
        after_mask = table[:, InputColumn.ROW_INDEX] >= change_row
        group_indices = table[:, InputColumn.GROUP_INDEX].astype(np.int64)
        residuals = np.empty((len(table), self.feature_count))
        self._compute_residuals(table[:, InputColumn.FIRST_FEATURE :: 2].copy(), group_indices, residuals)
        return slow_drift.has_step_change(
            residuals[~after_mask & (table[:, InputColumn.ROW_INDEX] >= start_row)], residuals[after_mask]
        )

    def has_single_step_column(self, start_row: int, change_row: int) -> bool:
        """Return whether any column changes exactly once around `change_row`, as a daily weather forecast does."""
        first_row = max(start_row, change_row - slow_drift.BATCH_ROWS * slow_drift.MIN_BATCH_COUNT)
        table = self.recent_window.rows[self.recent_window.rows[:, InputColumn.ROW_INDEX] >= first_row]
        change_counts = np.count_nonzero(np.diff(table[:, InputColumn.FIRST_FEATURE :: 2], axis=0), axis=0)
        return bool(np.any(change_counts == 1))

    def is_single_class_run(self, start_row: int) -> bool:
        """Return whether the rows from `start_row` are single-class runs whose inputs differ from the other rows'."""
        table = self.recent_window.rows[self.recent_window.rows[:, InputColumn.GROUP_INDEX] > 0]
        group_indices = table[table[:, InputColumn.ROW_INDEX] >= start_row, InputColumn.GROUP_INDEX]
        class_counts = np.sum([statistics.group_counts[1:] for statistics in self.input_statistics], axis=0)
        if len(group_indices) < 2 or np.mean(group_indices[1:] == group_indices[:-1]) < MIN_RUN_FRACTION:
            return False
        if (
            not 0
            < class_counts[int(group_indices[-1]) - 1] - np.sum(group_indices == group_indices[-1])
            < MAX_RUN_CLASS_FREQUENCY * class_counts.sum()
        ):
            return False
        run_mask = (table[:, InputColumn.GROUP_INDEX] == group_indices[-1]) & (
            table[:, InputColumn.ROW_INDEX] >= start_row
        )
        run_inputs = table[run_mask, InputColumn.FIRST_FEATURE :: 2]
        other_inputs = table[~run_mask, InputColumn.FIRST_FEATURE :: 2]
        return bool(len(other_inputs)) and bool(
            ((run_inputs.mean(axis=0) - other_inputs.mean(axis=0)) ** 2 > run_inputs.var(axis=0) + VARIANCE_FLOOR).any()
        )

    def identify_concept(self, X: np.ndarray) -> int:
        """Return the index of the most likely concept of `X`, or the active index if the evidence is weak."""
        log_likelihoods = self.compute_likelihoods(X).log_likelihoods.sum(axis=0)
        return (
            int(log_likelihoods.argmax())
            if log_likelihoods.max() > log_likelihoods[self.active_index] + MIN_IDENTIFICATION_NATS
            else self.active_index
        )

    def matches_any_concept(self, X: np.ndarray) -> bool:
        """Return False if, under every concept, the rows' residuals have too large a spread or too large a mean."""
        if not self.feature_count:
            return True
        sketched_inputs = pad_columns(self.sketch(X), self.feature_count)
        row_count, feature_count = sketched_inputs.shape
        for matrix, means, weights in zip(
            self.whitening_matrices, self.whitened_means, self.group_weights, strict=True
        ):
            whitened_rows, means = sketched_inputs @ matrix.T, means[weights > 0]
            residuals = whitened_rows - means[cdist(whitened_rows, means).argmin(axis=1)]
            spread = np.median(np.square(residuals).sum(axis=1)) / MISMATCH_VARIANCE_RATIO
            offset = (np.square(residuals.mean(axis=0)).sum() - MISMATCH_SQUARED_DISTANCE) / MISMATCH_VARIANCE_RATIO
            spread_nats = gaussians.compute_chi2_surprisal(row_count * spread, row_count * feature_count)
            if (
                max(spread_nats, gaussians.compute_chi2_surprisal(row_count * offset, feature_count))
                < MIN_MISMATCH_NATS
            ):
                return True
        return False

    def rejects_concept(self, concept_index: int, start_row: int) -> bool:
        """Return whether the rows from `start_row` are much less likely under this concept than the active one."""
        sketched_inputs = self.recent_window.rows[
            self.recent_window.rows[:, InputColumn.ROW_INDEX] >= start_row, InputColumn.FIRST_FEATURE :: 2
        ].copy()
        return bool(
            len(sketched_inputs)
            and self._compute_log_likelihoods(sketched_inputs)[:, concept_index].mean() < -REJECTION_NATS_PER_ROW
        )

    def reset_recent_state(self) -> None:
        """Clear the windows. `residual_window` covers the rows of `recent_window` since the last decision."""
        self.recent_window = SlidingWindow(InputColumn.FIRST_FEATURE + 2 * self.feature_count)
        self.residual_window = SlidingWindow(self.feature_count)

    def transfer_rows(
        self, source: InputStatistics, rollback_row: int, target: InputStatistics, start_row: int, has_same_inputs: bool
    ) -> None:
        """Subtract the rows from `rollback_row` on from `source`, and add those from `start_row` on to `target`.

        With `has_same_inputs`, all remaining statistics of `source` are added to `target` too.
        """
        table = self.recent_window.rows
        source.add(table[table[:, InputColumn.ROW_INDEX] >= rollback_row], -1.0)
        target.resize(self.group_count, self.feature_count)
        target.add(table[table[:, InputColumn.ROW_INDEX] >= start_row])
        for name, sums in vars(target).items() if has_same_inputs else ():
            sums += getattr(source, name)
        self.residual_window.clear()

    def refit(self) -> None:
        """Refit all concepts, since likelihoods are comparable only under the same pooled covariance."""
        concept_count, feature_count = len(self.input_statistics), self.feature_count
        self.whitening_matrices = np.zeros((concept_count, feature_count, feature_count))
        self.whitened_means = np.zeros((concept_count, self.group_count, feature_count))
        self.log_normalizers = np.zeros(concept_count)
        self.group_weights = np.zeros((concept_count, self.group_count))
        self.covariances, self.precisions = np.zeros((2, concept_count, feature_count, feature_count))
        self.fitted_row_count = self.row_count
        scatters = np.zeros((2, feature_count, feature_count))
        row_count = max(sum(covariances.add_scatters(*self._get_sums(k), scatters) for k in range(concept_count)), 1)
        within_covariance, total_covariance = scatters / row_count
        prior_rows = DIAGONAL_PRIOR_ROWS_PER_COLUMN * feature_count
        self.pooled_within_covariance = (
            row_count * within_covariance + prior_rows * np.diag(within_covariance.diagonal())
        ) / (row_count + prior_rows)
        variance = total_covariance.diagonal()
        self.pooled_total_covariance = (row_count * total_covariance + prior_rows * np.diag(variance)) / (
            row_count + prior_rows
        )
        mean_squared_differences = (
            sum(statistics.squared_difference_sums for statistics in self.input_statistics) / row_count
        )
        # The autocorrelation time (1 + ρ) / (1 - ρ) is the number of rows per independent sample. It underestimates
        # the dependence in real series, so it is squared. Noise of that size removes the column's weight.
        autocorrelation_times = np.maximum(4 * variance / (mean_squared_differences + 1e-12) - 1, 1)
        self.noise_variance = (
            variance * np.maximum(autocorrelation_times**2 - AUTOCORRELATION_ALLOWANCE_ROWS**2, 0)
            + EXCLUDED_COLUMN_VARIANCE * self.sketch.drift_excluded_mask[:feature_count]
        )
        self.noise_variance += self.sketch.slow_drift_noise[:feature_count]
        self.has_slow_drift = self.sketch.confirmed_slow_drift_count >= MIN_SLOW_DRIFT_COLUMNS
        stationary_times = autocorrelation_times[autocorrelation_times < MAX_AUTOCORRELATION_ROWS]
        self.autocorrelation_time = median(stationary_times.tolist()) if len(stationary_times) else 1.0
        for concept_index in range(concept_count):
            self._fit_concept(concept_index)
        self._update_distinct_mask()

    def _compute_log_likelihoods(self, sketched_inputs: np.ndarray) -> np.ndarray:
        return gaussians.compute_log_likelihood_ratios(
            sketched_inputs,
            self.whitening_matrices,
            self.whitened_means,
            self.log_normalizers,
            self.group_weights,
            self.distinct_mask,
            self.active_index,
        )

    def _compute_residuals(self, sketched_inputs: np.ndarray, group_indices: np.ndarray, residuals: np.ndarray) -> None:
        """Write the whitened residuals of the rows from the active concept's group means to `residuals`."""
        index = self.active_index
        gaussians.compute_residuals(
            sketched_inputs,
            group_indices,
            self.whitening_matrices[index],
            self.whitened_means[index],
            self.input_statistics[index].group_counts,
            residuals,
        )

    def _recompute_residuals(self) -> None:
        """Replace the residuals by those from group 0, to show a change that came as the labels stopped."""
        table = self.recent_window.rows[len(self.recent_window) - len(self.residual_window) :]
        sketched_inputs = table[:, InputColumn.FIRST_FEATURE :: 2].copy()
        self._compute_residuals(sketched_inputs, np.zeros(len(table), np.int64), self.residual_window.rows)

    def _add_warmup_batch(
        self, warmup_batches: list[tuple[np.ndarray, ...]], batch: tuple[np.ndarray, ...], active_index: int
    ) -> None:
        """Buffer a batch. At `WARMUP_ROWS` rows, fit the sketch's scale and add all buffered rows."""
        warmup_batches.append(batch)
        if sum(len(part[0]) for part in warmup_batches) >= WARMUP_ROWS:
            X, row_indices, group_indices = (concatenate_padded(parts) for parts in zip(*warmup_batches, strict=True))
            for part in np.array_split(X, SCALER_FREEZE_BLOCKS):
                self.sketch.update_statistics(part)
            self._add_rows(self.sketch(X), row_indices, group_indices, active_index)
            self.warmup_batches = None

    def _add_rows(
        self, sketched_inputs: np.ndarray, row_indices: np.ndarray, group_indices: np.ndarray, active_index: int
    ) -> None:
        """Append rows to the recent window and to the active concept's statistics, which grow as needed."""
        feature_count = sketched_inputs.shape[1]
        size = max(self.group_count, max(group_indices.tolist()) + 1), feature_count
        if size != (self.group_count, self.feature_count):
            for statistics in self.input_statistics:
                statistics.resize(*size)
            if feature_count != self.feature_count:  # then `update` refits
                self.recent_window.pad_columns(InputColumn.FIRST_FEATURE + 2 * feature_count)
                self.residual_window.pad_columns(feature_count)
            else:
                self.whitened_means = np.pad(self.whitened_means, ((0, 0), (0, size[0] - self.group_count), (0, 0)))
                self.group_weights = np.pad(self.group_weights, ((0, 0), (0, size[0] - self.group_count)))
            self.group_count, self.feature_count = size
        statistics, window = self.input_statistics[active_index], self.recent_window
        for start in range(0, len(row_indices), MAX_WINDOW_ROWS):
            part = slice(start, start + MAX_WINDOW_ROWS)
            table = window.reserve(min(len(row_indices) - start, MAX_WINDOW_ROWS))
            gaussians.add_rows(
                sketched_inputs[part],
                row_indices[part],
                group_indices[part],
                window.rows,
                table,
                statistics.get_sums(),
                statistics.squared_difference_sums,
            )
            window.extend(len(table))
        self.row_count += len(row_indices)

    def _get_sums(self, concept_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `InputStatistics.get_sums` of a concept, with all rows in group 0 if the classes are ignored."""
        counts, sums, outer_product_sum = self.input_statistics[concept_index].get_sums()
        if self.ignores_classes:
            is_first_group = np.arange(len(counts)) == 0
            counts, sums = is_first_group * counts.sum(), np.outer(is_first_group, sums.sum(axis=0))
        return counts, sums, outer_product_sum

    def _fit_concept(self, concept_index: int) -> None:
        """Fit one concept's shrunk covariance, whitening matrix, log normalizer and group means."""
        self.log_normalizers[concept_index] = covariances.fit_covariances(
            self._get_sums(concept_index),
            (self.pooled_within_covariance, self.pooled_total_covariance),
            self.noise_variance,
            (self.whitening_matrices[concept_index], self.covariances[concept_index], self.precisions[concept_index]),
        )
        self._update_group_means(concept_index, np.arange(self.group_count))

    def _update_group_means(self, concept_index: int, changed_groups: np.ndarray) -> None:
        gaussians.compute_group_means(
            *self._get_sums(concept_index)[:2],
            self.whitening_matrices[concept_index],
            self.whitened_means[concept_index],
            self.group_weights[concept_index],
            changed_groups,
        )

    def _update_distinct_mask(self) -> None:
        """Mark the concepts whose input distribution differs significantly from the active concept's.

        Of two models of the same distribution, the one fitted on more rows has a slightly higher likelihood, which
        would accumulate into false evidence. Unmarked concepts therefore get the active concept's likelihood.
        """
        self.mean_difference_nats, self.distinct_mask = covariances.compare_with_active_concept(
            np.array([max(statistics.row_count, 1.0) for statistics in self.input_statistics]),
            np.array([np.add.reduce(statistics.group_sums) for statistics in self.input_statistics]),
            self.covariances,
            self.precisions,
            self.active_index,
        )
        self.has_distinct_concepts = any(self.distinct_mask.tolist())
