"""The series that the paper's Algorithm 1 compares: the measure, the model shift and KSWIN's alarms."""

import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from river import drift, tree
from scipy import stats

from ocl_recur import measure
from ocl_recur.streams.chunks import Stream

TEST_ROWS = 200  # the whole test set is predicted again after each training row
MIN_STUDY_ROWS = 1000  # so that most rows remain after the test set and the warm-up are removed
MAX_STUDY_FEATURES = 1000  # each feature requires a separate KSWIN test


class StudyData(NamedTuple):
    """The training stream, and the test set on which the model shift is computed. Classes are integer codes."""

    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray
    is_regression: bool = False

    def select_features(self, features: Sequence[str]) -> "StudyData":
        return self._replace(X=self.X[list(features)], X_test=self.X_test[list(features)])


class ModelSeries(NamedTuple):
    errors: np.ndarray
    """The measure (eq. 6) of each row, before training on it."""
    shifts: np.ndarray
    """The model shift (eq. 8) caused by training on each row."""
    split_rows: np.ndarray
    """The rows at which a tree split a leaf."""


def split_train_test(stream: Stream, row_count: int, seed: int) -> StudyData:
    """Split the first labelled rows of `stream` into up to `row_count` training rows and a random test set.

    The test set is sampled from the same range of rows, so it has the same concepts.
    """
    labels: list[Any] = []
    frames = []
    requested_count = max(row_count, 0) + TEST_ROWS
    for chunk in stream.chunks():
        labelled_indices = np.flatnonzero(pd.notna(chunk.y))[: requested_count - len(labels)]
        frames.append(chunk.X.iloc[labelled_indices])
        labels += chunk.y[labelled_indices].tolist()
        if len(labels) == requested_count:
            break
    if len(labels) - TEST_ROWS < MIN_STUDY_ROWS:
        raise ValueError(
            f"the study requires {MIN_STUDY_ROWS:,} labelled rows plus {TEST_ROWS} test rows;"
            f" got {len(labels):,} in total"
        )
    X = pd.concat(frames, ignore_index=True)
    y = np.array(labels, float) if stream.regression else pd.factorize(pd.Series(labels))[0]
    if X.shape[1] > MAX_STUDY_FEATURES:
        raise ValueError(f"{stream.name} must have at most {MAX_STUDY_FEATURES:,} features; got {X.shape[1]:,}")
    is_test = np.isin(np.arange(len(y)), np.random.default_rng(seed).choice(len(y), TEST_ROWS, replace=False))
    return StudyData(X[~is_test], y[~is_test], X[is_test], y[is_test], stream.regression)


def _to_river_records(X: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert `X` to dicts, omitting the keys of missing values as River expects."""
    return [{name: value for name, value in row.items() if pd.notna(value)} for row in X.to_dict("records")]


def _compute_error_measure(model: Any, x: dict[str, Any], y: Any, is_regression: bool) -> float:
    """Compute eq. 6, confidence times error, for one row.

    A classifier without a prediction has confidence 0, so its measure is 0. A regressor has confidence 1.
    """
    if is_regression:
        return abs(y - model.predict_one(x))
    probabilities = model.predict_proba_one(x)
    prediction = max(probabilities, key=probabilities.__getitem__, default=None)
    return probabilities.get(prediction, 0.0) * (prediction != y)


def compute_model_series(model: Any, data: StudyData, compute_test_errors: Callable[[], np.ndarray]) -> ModelSeries:
    """Train `model` row by row, recording the measure and the model shift (lines 2 to 8 of Algorithm 1).

    No window is applied, so that `measure.weighted_window` can apply one of any size afterwards.
    """
    errors, shifts, leaf_counts = [], [], []
    test_errors_before = compute_test_errors() if data.is_regression else np.zeros(len(data.y_test))
    for x, y in zip(_to_river_records(data.X), data.y.tolist(), strict=True):
        errors.append(_compute_error_measure(model, x, y, data.is_regression))
        model.learn_one(x, y)
        test_errors_after = compute_test_errors()
        shifts.append(measure.model_shift(test_errors_before, test_errors_after))
        leaf_counts.append(getattr(model, "n_leaves", 1))
        test_errors_before = test_errors_after
    return ModelSeries(np.array(errors), np.array(shifts), np.flatnonzero(np.diff(leaf_counts)) + 1)


def _compute_tree_series(data: StudyData, seed: int) -> ModelSeries:
    """Compute the series of a Hoeffding tree."""
    # A regression tree's default leaves are linear models, which diverge on features that are not scaled.
    model = (
        tree.HoeffdingTreeRegressor(leaf_prediction="mean") if data.is_regression else tree.HoeffdingTreeClassifier()
    )
    test_rows = list(zip(_to_river_records(data.X_test), data.y_test.tolist(), strict=True))
    return compute_model_series(
        model, data, lambda: np.array([_compute_error_measure(model, x, y, data.is_regression) for x, y in test_rows])
    )


def _compute_network_series(data: StudyData, seed: int) -> ModelSeries:
    """Compute the series of the built-in network with the `finetune` method."""
    from ocl_recur import PoolClassifier, PoolRegressor  # imports numba, which the tree does not need

    model: Any = (PoolRegressor if data.is_regression else PoolClassifier)(seed, method="finetune")

    def compute_test_errors() -> np.ndarray:
        if data.is_regression:
            return measure.absolute(data.y_test, model.predict_many(data.X_test).to_numpy())
        probabilities = model.predict_proba_many(data.X_test)
        classes = probabilities.columns.to_numpy()
        values = probabilities.to_numpy()
        return measure.err(values.max(axis=1), measure.zero_one(data.y_test, classes[values.argmax(axis=1)]))

    series = compute_model_series(model, data, compute_test_errors)
    return series._replace(shifts=distribute_block_shifts(series.shifts))


def distribute_block_shifts(shift: np.ndarray) -> np.ndarray:
    """Divide each nonzero shift equally among the rows of its block. A network is updated on a block's last row only.

    >>> distribute_block_shifts(np.array([0, 0, 6, 0, -1, 0])).tolist()
    [2.0, 2.0, 2.0, -0.5, -0.5, 0.0]
    """
    block_ends = np.union1d(np.flatnonzero(shift), [len(shift) - 1])
    block_lengths = np.diff(block_ends, prepend=-1)
    return np.repeat(shift[block_ends] / block_lengths, block_lengths)


STUDY_MODELS = {"tree": _compute_tree_series, "network": _compute_network_series}


@cache
def _compute_kswin_parameters(window_size: int) -> tuple[int, int]:
    """Return KSWIN's sample size for `window_size`, in River's default proportion, and its critical rank difference."""
    defaults = drift.KSWIN()
    ranks = np.arange(round(window_size * defaults.stat_size / defaults.window_size))
    return len(ranks), 1 + next(
        gap for gap in ranks[::-1] if stats.ks_2samp(ranks, ranks + gap).pvalue > defaults.alpha
    )


def compute_kswin_alarms(values: np.ndarray, seed: int, window_size: int) -> np.ndarray:
    """Return a mask of the rows at which River's KSWIN with `window_size` detects drift.

    River computes a p-value with SciPy for every row. This compares the statistic with a cached critical value instead.
    """
    sample_size, critical_value = _compute_kswin_parameters(window_size)
    alarms = np.zeros(len(values), bool)
    rng = random.Random(seed)
    end = window_size
    while end <= len(values):
        window = values[end - window_size : end]
        old_sample = np.sort(window[rng.sample(range(window_size - sample_size), sample_size)])
        recent_sample = np.sort(window[-sample_size:])
        if (
            abs(old_sample.searchsorted(window, "right") - recent_sample.searchsorted(window, "right")).max()
            >= critical_value
        ):
            alarms[end - 1] = True
            rng, end = random.Random(seed), end + window_size  # River resets the detector after an alarm
        else:
            end += 1
    return alarms


def compute_combined_kswin_alarms(data: StudyData, seed: int, window_size: int) -> np.ndarray:
    """Return the logical OR of the KSWIN alarms on the label and on each feature. Text is tested as integer codes."""
    alarms = compute_kswin_alarms(data.y, seed, window_size)
    for _, column in data.X.items():
        is_present = column.notna().to_numpy()
        values = (
            column[is_present].to_numpy(float) if column.dtype.kind in "biuf" else pd.factorize(column[is_present])[0]
        )
        alarms[is_present] |= compute_kswin_alarms(values, seed, window_size)
    return alarms
