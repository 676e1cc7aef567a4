"""Standardization with fixed parameters, so that accumulated sums and frozen weights remain valid."""

from collections.abc import Sequence

import numpy as np

from ocl_recur.preprocessing import scaling
from ocl_recur.rows import Rows, joined, pad_columns
from ocl_recur.state import Stateful

CALIBRATION_ROWS = 100  # the initial rows from which the offsets and scales are estimated
# Beyond this many standard deviations the transform is logarithmic, which damps outliers but keeps a trend monotonic.
LINEAR_RANGE_STDS = 3.0
ARCSINH_CLIP_LIMIT = 3.0  # the maximum absolute output, in multiples of the linear range
MIN_HOMOGENEOUS_FEATURES = 100  # this many varying features are assumed to share a unit, as pixels or embeddings do
MIN_RELATIVE_SCALE = 1.0  # floor on their scales, relative to the median, so that a faint pixel is not amplified
MAX_HOMOGENEOUS_SCALE_RATIO = 1000.0  # a scale this many times below the floor is assumed to have another unit


class FixedStandardScaler(Stateful, tag="standardiser"):
    """A standard scaler that is fixed after `CALIBRATION_ROWS` rows, followed by an arcsinh compression.

    A feature that appears or first varies later is calibrated on that block. Indicator columns are not centred or
    scaled.

    >>> scaler, X = FixedStandardScaler(), np.array([[1e9, np.nan], [2e9, 5e-9], [3e9, 7e-9]])
    >>> _ = scaler.update(Rows(X, np.zeros(3, int), np.arange(3)))
    >>> scaler(X).round().tolist()
    [[-1.0, 0.0], [0.0, -1.0], [1.0, 1.0]]
    """

    def __init__(self, linear_range: float = LINEAR_RANGE_STDS) -> None:
        self.linear_range = linear_range
        self.calibration_rows: list[Rows] | None = []
        """All rows so far, or None once calibration has finished."""
        self.scaler_state = scaling.create_scaler_state(0)
        self.min_scale = 0.0
        self.offset = self.inverse_scale = np.zeros(0)

    def update(self, new_rows: Rows, indicator_columns: Sequence[int] = ()) -> Rows | None:
        """Update the scaler with `new_rows`. Each row must be passed only once.

        During calibration every offset and scale changes, so all rows so far are returned for the caller to refit on.
        After calibration, returns None.
        """
        rows = new_rows if self.calibration_rows is None else joined([*self.calibration_rows, new_rows])
        X = _flatten_rows(rows.X)
        is_calibrating = self.calibration_rows is not None
        if not is_calibrating and X.shape[1] <= len(self.inverse_scale) and self.inverse_scale.all():
            return None
        initial_state = scaling.create_scaler_state(0) if is_calibrating else self.scaler_state
        self.scaler_state = scaling.resize_scaler_state(initial_state, X.shape[1])
        scaling.update_scaler_state(self.scaler_state, X, False, 1)
        scale = self.scaler_state[scaling.SCALE]  # a view, which the second pass updates
        if is_calibrating:
            # A second pass estimates the scale around the centre that the first pass found.
            self.scaler_state[scaling.VARYING_BLOCK_COUNT] = 0
            scaling.update_scaler_state(self.scaler_state, X, False, 1)
            is_homogeneous = (scale > 0).sum() >= MIN_HOMOGENEOUS_FEATURES
            self.min_scale = MIN_RELATIVE_SCALE * float(np.median(scale[scale > 0])) if is_homogeneous else 0.0
        scale = np.where(scale * MAX_HOMOGENEOUS_SCALE_RATIO > self.min_scale, np.maximum(scale, self.min_scale), scale)
        self.offset = self.scaler_state[scaling.CENTER].copy()
        self.inverse_scale = 1 / np.where(scale > 0, scale, np.inf)
        unscaled_columns = [column for column in indicator_columns if column < len(scale)]
        self.offset[unscaled_columns], self.inverse_scale[unscaled_columns] = 0, 1
        if not is_calibrating:
            return None
        self.calibration_rows = [rows] if len(rows) < CALIBRATION_ROWS else None
        return rows

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Return `X` standardized and compressed, as rows × known features, with 0 for missing values."""
        with np.errstate(over="ignore", invalid="ignore"):
            centred = pad_columns(_flatten_rows(X), len(self.inverse_scale)) - self.offset
            compressed = np.arcsinh(centred * (self.inverse_scale / self.linear_range))
        clipped = np.where(np.isnan(compressed), 0, compressed).clip(-ARCSINH_CLIP_LIMIT, ARCSINH_CLIP_LIMIT)
        return self.linear_range * clipped

    def inverse_transform(self, points: np.ndarray) -> np.ndarray:
        """Map standardized `points` back to the original units, as rows × features."""
        compressed = pad_columns(points, len(self.inverse_scale)) / self.linear_range
        z_scores = self.linear_range * np.sinh(compressed.clip(-ARCSINH_CLIP_LIMIT, ARCSINH_CLIP_LIMIT))
        return self.offset + z_scores / np.where(self.inverse_scale > 0, self.inverse_scale, np.inf)


def _flatten_rows(X: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(X.reshape(len(X), X[:1].size), float)
