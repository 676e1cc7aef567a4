"""SUN (Wu, Li and Hu, 2012), with a single leaf and any learner."""

import numpy as np

from ocl_recur.methods.base import Setup
from ocl_recur.methods.clustering.redlla import REDLLA
from ocl_recur.methods.parts.partitions import KModes
from ocl_recur.methods.parts.space import Space, flatten_rows
from ocl_recur.rows import concatenate_padded, pad_columns

MAX_COLUMNS = 128  # wider rows are subsampled to at most this many evenly spaced columns
CALIBRATION_ROWS = 64  # the initial rows that determine each column's type and bin edges
MAX_CATEGORIES = 16  # an integer column with at most this many distinct values in those rows is categorical
BIN_COUNT = 3
MISSING_CODE = -0.5  # differs from every category code and bin index


class CategoricalSpace(Space, tag="codes"):
    """Maps rows to category codes. Integer columns with few values are kept, and others are binned into terciles."""

    def __init__(self) -> None:
        super().__init__()
        self.calibration_sample = np.empty((0, 0))
        self.column_indices = np.empty(0, np.intp)
        self.bin_edges = np.empty((BIN_COUNT - 1, 0))
        """The bin edges of each selected column, or NaN if it is categorical."""

    def update(self, X: np.ndarray) -> None:
        """During calibration, select the non-constant columns and compute their bin edges."""
        if len(self.calibration_sample) < CALIBRATION_ROWS or not len(self.column_indices):
            self.calibration_sample = concatenate_padded([self.calibration_sample[-CALIBRATION_ROWS:], flatten_rows(X)])
            columns = [column[~np.isnan(column)] for column in self.calibration_sample.T]
            varying_indices = [j for j, column in enumerate(columns) if len(column) and column.min() < column.max()]
            stride = len(varying_indices) // (MAX_COLUMNS + 1) + 1
            self.column_indices = np.array(varying_indices[::stride], np.intp)
            edges = [_compute_bin_edges(columns[j]) for j in self.column_indices]
            self.bin_edges = np.array(edges).reshape(-1, BIN_COUNT - 1).T

    def __call__(self, X: np.ndarray) -> np.ndarray:
        values = pad_columns(flatten_rows(X), self.calibration_sample.shape[1])[:, self.column_indices]
        codes = np.where(np.isnan(self.bin_edges[0]), values, (values[:, None] > self.bin_edges).sum(axis=1))
        return np.nan_to_num(pad_columns(np.where(np.isnan(values), np.nan, codes), MAX_COLUMNS), nan=MISSING_CODE)


def _compute_bin_edges(values: np.ndarray) -> np.ndarray:
    """Return the inner quantiles of `values`, or NaNs if the values are category codes."""
    if (values % 1 == 0).all() and len(np.unique(values)) <= MAX_CATEGORIES:
        return np.full(BIN_COUNT - 1, np.nan)
    return np.quantile(values, np.arange(1, BIN_COUNT) / BIN_COUNT, method="lower")


class SUN(REDLLA, tag="sun"):
    """`REDLLA` with k-modes, for categorical features. Its clusters do not depend on how categories are numbered.

    Based on the paper's abstract, with the same differences as `REDLLA`. The encoding is our own: numeric features are
    binned into terciles, and only the columns that vary in the first 64 rows are used.

    Parameters
    ----------
    period
        The detection period: the number of rows that are clustered together.
    reach
        The fraction of a cluster's radius that the drift test uses.
    propagate
        Whether the model trains on unlabelled rows, with their cluster's label as a pseudo-label.
    scout
        Whether an auxiliary model is fine-tuned on every block and mixed into the prediction.
    """

    clustering_class = KModes

    def __init__(
        self, setup: Setup, period: int = 64, reach: float = 0.65, propagate: bool = True, scout: bool = True
    ) -> None:
        super().__init__(setup, period, reach, propagate, scout)
        self.feature_space = CategoricalSpace()
