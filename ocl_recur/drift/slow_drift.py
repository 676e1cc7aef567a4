"""Tests that separate an abrupt concept change from the slow drift of a covariate, such as the weather."""

import numpy as np

from ocl_recur.drift.gaussians import InputColumn

BATCH_ROWS = 16  # rows per batch mean
MIN_BATCH_COUNT = 4
DRIFT_Z_THRESHOLD = 2.5  # z-score by which the batch means must vary more than noise explains
STEP_SQUARED_Z_THRESHOLD = 16


def estimate_drift_variance(table: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the batch count of an `InputColumn` table, and each feature's drift variance between the batches.

    The variance is 0 for a feature without significant drift. The rows must be from one visit.
    """
    batch_count = len(table) // BATCH_ROWS
    feature_count = (table.shape[1] - InputColumn.FIRST_FEATURE) // 2
    if batch_count < MIN_BATCH_COUNT:
        return 0, np.zeros(feature_count)
    values = table[:, InputColumn.FIRST_FEATURE :: 2].copy()
    group_indices = table[:, InputColumn.GROUP_INDEX]
    # Centre each class, or runs of one class would look like drift.
    for group in np.unique(group_indices):
        values[group_indices == group] -= values[group_indices == group].mean(axis=0)
    values = values[-batch_count * BATCH_ROWS :].reshape(batch_count, BATCH_ROWS, feature_count)
    noise_variance = values.var(axis=1, ddof=1).mean(axis=0) / BATCH_ROWS
    batch_mean_variance = values.mean(axis=1).var(axis=0, ddof=1)
    time_axis = np.linspace(-1, 1, batch_count)
    trend_sum_of_squares = (time_axis @ values.mean(axis=1)) ** 2 / (time_axis @ time_axis)
    has_drifted = (batch_mean_variance > noise_variance * (1 + DRIFT_Z_THRESHOLD * np.sqrt(2 / (batch_count - 1)))) | (
        trend_sum_of_squares > DRIFT_Z_THRESHOLD**2 * noise_variance
    )
    return batch_count, np.where(
        has_drifted & (batch_mean_variance > 1e-9),
        np.maximum(batch_mean_variance - noise_variance, trend_sum_of_squares / batch_count),
        0,
    )


def has_step_change(residuals_before: np.ndarray, residuals_after: np.ndarray) -> bool:
    """Return whether the mean whitened residual increased significantly along the direction of the later mean."""
    if len(residuals_before) < BATCH_ROWS:
        return False
    direction = residuals_after.mean(axis=0)
    step = (direction - residuals_before.mean(axis=0)) @ direction / (np.linalg.norm(direction) + 1e-12)
    return bool(
        step > 0 and step**2 > STEP_SQUARED_Z_THRESHOLD * (1 / len(residuals_before) + 1 / len(residuals_after))
    )
