"""Lossless storage of float images as bytes."""

import numpy as np

PIXEL_DIVISORS = (255, 1)  # the pixels are bytes scaled to [0, 1], or unscaled
IMAGE_BATCH_NDIM = 4


def find_pixel_divisor(X: np.ndarray) -> int | None:
    """Return a divisor with which `X` is a batch of float32 images that bytes hold exactly, or None.

    >>> find_pixel_divisor(np.float32([[[[3, 200]]]]) / 255), find_pixel_divisor(np.float32([[[[0.123]]]]))
    (255, None)
    """
    is_image_batch = X.ndim == IMAGE_BATCH_NDIM and X.dtype == np.float32
    return next(
        (divisor for divisor in PIXEL_DIVISORS if is_image_batch and encode_pixels(X, divisor) is not None), None
    )


def encode_pixels(X: np.ndarray, divisor: int) -> np.ndarray | None:
    """Return the bytes that `decode_pixels` turns into exactly `X`, or None if there are none."""
    with np.errstate(invalid="ignore", over="ignore"):
        pixels = np.rint(X * divisor).astype(np.uint8)
    return pixels if np.array_equal(decode_pixels(pixels, divisor), X) else None


def decode_pixels(pixels: np.ndarray, divisor: int) -> np.ndarray:
    return np.divide(pixels, np.float32(divisor), dtype=np.float32)
