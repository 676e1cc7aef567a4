"""Continuous domain transforms, which can be interpolated during an incremental transition."""

from typing import NamedTuple

import numpy as np


class DomainTransform(NamedTuple):
    """The strengths of the transforms, which are applied in the order of the fields. The defaults are the identity."""

    rotate: float = 0.0
    blur: float = 0.0
    contrast: float = 1.0
    shift: float = 0.0
    noise: float = 0.0

    def scale_strength(self, strength: float) -> "DomainTransform":
        """Return a partial transform. Partial transforms whose strengths sum to 1 compose to the full transform.

        Blur and noise scale with the square root of `strength`, since their variances add.
        """
        std_scale = strength**0.5
        return DomainTransform(
            rotate=self.rotate * strength,
            blur=self.blur * std_scale,
            contrast=self.contrast**strength,
            shift=self.shift * strength,
            noise=self.noise * std_scale,
        )


def _rotate_images(images: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate `images` anticlockwise by `degrees`, with bilinear interpolation and zero padding.

    This is vectorized over all images, whereas SciPy's `rotate` loops over them.
    """
    height, width = images.shape[-2:]
    centre = complex(width + 1, height + 1) / 2  # in the coordinates of the padded image
    grid = np.arange(1, width + 1) + 1j * np.arange(1, height + 1)[:, None]
    source_points = np.round((grid - centre) * np.exp(1j * np.radians(degrees)) + centre, 9)
    x, y = source_points.real.clip(0, width + 1), source_points.imag.clip(0, height + 1)
    left, top = np.minimum(x.astype(int), width), np.minimum(y.astype(int), height)
    padded = np.pad(images, [(0, 0)] * (images.ndim - 2) + [(1, 1)] * 2).reshape(*images.shape[:-2], -1)
    rotated = np.zeros_like(images)
    for row, column in ((top, left), (top, left + 1), (top + 1, left), (top + 1, left + 1)):
        weight = ((1 - abs(y - row)) * (1 - abs(x - column))).astype(images.dtype)
        rotated += weight * padded.take(row * (width + 2) + column, axis=-1)
    return rotated


def _rotate_column_pairs(X: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate the column pairs (0, 1), (2, 3), ... of `X` in place by `degrees`. An unpaired column is unchanged."""
    end = X.shape[1] // 2 * 2
    points = (X[:, 0:end:2] + 1j * X[:, 1:end:2]) * np.exp(1j * np.radians(degrees))
    X[:, 0:end:2], X[:, 1:end:2] = points.real, points.imag
    return X


def apply_transform(X: np.ndarray, transform: DomainTransform, rng: np.random.Generator) -> np.ndarray:
    """Apply `transform` to unflattened images or to a standardized table. `X` may be modified in place."""
    is_image = X.ndim > 2
    axes = (-2, -1) if is_image else (-1,)
    if transform.rotate:
        X = (_rotate_images if is_image else _rotate_column_pairs)(X, transform.rotate)
    if transform.blur:
        from scipy.ndimage import gaussian_filter  # slow to import, and rarely needed

        X = gaussian_filter(X, transform.blur, axes=axes)
    if transform.contrast != 1:
        mean = X.mean(axis=axes, keepdims=True) if is_image else 0
        X = mean + (X - mean) * transform.contrast
    if transform.noise:
        X += transform.noise * rng.standard_normal(X.shape, X.dtype)
    return X + transform.shift
