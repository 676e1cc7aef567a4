"""Average pooling of images in NumPy, as a product with one matrix for each axis."""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=64)
def get_pooling_matrix(size: int, max_pooled_size: int, shift: int = 0) -> np.ndarray:
    """Return the `size` × pooled size matrix that averages adjacent positions, after shifting them by `shift`.

    >>> get_pooling_matrix(4, 2).T.tolist()
    [[0.5, 0.5, 0.0, 0.0], [0.0, 0.0, 0.5, 0.5]]
    """
    pooled_size, positions = min(size, max_pooled_size), np.arange(size)
    matrix = np.zeros((size, pooled_size), np.float32)
    np.add.at(matrix, ((positions + shift).clip(0, size - 1), positions * pooled_size // size), 1)
    return matrix / matrix.sum(axis=0)


def pool_images(images: np.ndarray, max_side: int, shift_x: int = 0, shift_y: int = 0) -> np.ndarray:
    """Return `images` (rows × channels × height × width) pooled to at most `max_side` pixels a side."""
    height, width = images.shape[2:]
    columns = images.reshape(-1, width) @ get_pooling_matrix(width, max_side, shift_x)
    return get_pooling_matrix(height, max_side, shift_y).T @ columns.reshape(*images.shape[:3], -1)
