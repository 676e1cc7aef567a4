"""Cross-correlation of two series (eq. 5 of the paper that defines the error measure), with a permutation test."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ocl_recur.core.validation import check_integer, check_number
from ocl_recur.metrics.encoding import check_consistent_length, divide_or_nan
from ocl_recur.metrics.intervals import CONFIDENCE_LEVEL


@dataclass
class CrossCorrelation:
    """Arrays with one entry per lag. At a negative lag, `measure` leads `shift`."""

    lags: np.ndarray
    """The lags, in rows."""
    raw: np.ndarray
    """Eq. 5: the sum over `t` of `measure[t + lag] · shift[t]`. It is not centred, so it is rarely 0."""
    normalised: np.ndarray
    """That sum for the centred series, divided by their norms: from -1 to 1, and NaN if either series is constant."""
    low: np.ndarray
    """The 2.5% quantile of `normalised` under block permutations of `measure`."""
    high: np.ndarray
    """The 97.5% quantile of `normalised` under block permutations of `measure`."""


def cross_correlation(
    measure: ArrayLike,
    shift: ArrayLike,
    max_lag: int = 50,
    *,
    block: int | None = None,
    permutations: int = 200,
    seed: int = 0,
) -> CrossCorrelation:
    """Compute the cross-correlation of two series at every lag up to `max_lag`. NaN values contribute 0.

    The null distribution permutes whole blocks of rows. This preserves short-range autocorrelation, which produces
    spurious correlation between independent series.

    Parameters
    ----------
    measure
        The first series.
    shift
        The second series, of the same length.
    max_lag
        The largest absolute lag, in rows.
    block
        The number of rows in a permuted block. By default, the square root of the series' length.
    permutations
        The number of permutations. With 0, `low` and `high` are NaN.
    seed
        The random seed of the permutations.

    Examples
    --------
    >>> result = cross_correlation([0, 2, 0, 0], [0, 0, 3, 0], max_lag=1)
    >>> result.lags.tolist(), result.raw.round().astype(int).tolist()
    ([-1, 0, 1], [6, 0, 0])
    """
    a, b = np.asarray(measure, float), np.asarray(shift, float)
    check_consistent_length(a, b)
    if not len(a):
        raise ValueError("measure and shift must have at least one row; got 0")
    check_number("max_lag", max_lag)
    check_integer("permutations", permutations, 0, None)
    if block is not None:
        check_integer("block", block, 1, None)
    max_lag = min(max_lag, len(a) - 1)
    lags, fft_size = np.arange(-max_lag, max_lag + 1), 1 << (len(a) + max_lag).bit_length()

    def correlate_with_spectrum(series: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
        return np.fft.irfft(np.fft.rfft(series, fft_size) * spectrum.conj(), fft_size)[lags]

    raw = correlate_with_spectrum(np.nan_to_num(a), np.fft.rfft(np.nan_to_num(b), fft_size))
    a, spectrum = _center_and_normalize(a), np.fft.rfft(_center_and_normalize(b), fft_size)
    low = high = np.full(len(lags), np.nan)
    if permutations:
        block_size, rng = block or round(len(a) ** 0.5), np.random.default_rng(seed)
        blocks = np.split(a, range(block_size, len(a), block_size))
        permuted = (np.concatenate([blocks[i] for i in rng.permutation(len(blocks))]) for _ in range(permutations))
        null_correlations = [correlate_with_spectrum(series, spectrum) for series in permuted]
        low, high = np.quantile(null_correlations, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2], axis=0)
    return CrossCorrelation(lags, raw, correlate_with_spectrum(a, spectrum), low, high)


def _center_and_normalize(series: np.ndarray) -> np.ndarray:
    """Return `series` with mean 0 and norm 1, and NaN replaced by 0. A constant series gives all NaN."""
    observed = series[~np.isnan(series)]
    # The mean of a constant series has rounding error, which normalization would scale up to norm 1.
    centred = np.nan_to_num(series - observed.mean()) if len(observed) and np.ptp(observed) else np.zeros(len(series))
    return divide_or_nan(centred, np.linalg.norm(centred))
