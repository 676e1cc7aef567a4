"""A float32 matrix product for small matrices.

BLAS spends most of its time on these sizes repacking its operands. It also rounds differently for different numbers of
rows, whereas here each result is one sum in index order, so a row's outputs do not depend on the rest of its batch.
"""

import numpy as np

from ocl_recur.core.jit import row_kernel
from ocl_recur.core.simd import LANES, broadcast, load, maximum, multiply_add, store

TILE_ROWS, TILE_COLUMNS = 4, 2 * LANES  # eight independent sums, which fill a processor's multiply-add pipelines
SINGLE_ROW_COLUMNS = 6 * LANES  # the tile of a single row is wider for the same reason
PADDING = SINGLE_ROW_COLUMNS
"""The values past the end of a row that a tile may read or write."""
NO_MINIMUM = -1e30

type Matrix = tuple[np.ndarray, int, int]
"""A flat array, and the distances in it between consecutive rows and between consecutive columns."""


@row_kernel
def multiply_matrices(
    left: Matrix, right: Matrix, sizes: tuple[int, int, int], minimum: float, product: Matrix
) -> None:
    """Write `max(left @ right, minimum)` to `product`. `sizes` is (rows of `left`, its columns, columns of `right`).

    `right` and `product` must have adjacent columns. Whole tiles are processed, so `left` and `product` need rows up to
    a multiple of `TILE_ROWS`, and `right` and each row of `product` must be followed by `PADDING` values.
    """
    (values, row_stride, column_stride), (weights, weight_stride, _), (out, out_stride, _) = left, right, product
    row_count, inner_count, column_count = sizes
    for column in range(0, column_count if row_count == 1 else 0, SINGLE_ROW_COLUMNS):
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = broadcast(0)
        for index in range(inner_count):
            value, start = broadcast(values[np.uintp(index * column_stride)]), index * weight_stride + column
            sum0 = multiply_add(value, load(weights, start), sum0)
            sum1 = multiply_add(value, load(weights, start + LANES), sum1)
            sum2 = multiply_add(value, load(weights, start + 2 * LANES), sum2)
            sum3 = multiply_add(value, load(weights, start + 3 * LANES), sum3)
            sum4 = multiply_add(value, load(weights, start + 4 * LANES), sum4)
            sum5 = multiply_add(value, load(weights, start + 5 * LANES), sum5)
        for index, total in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
            store(out, column + index * LANES, maximum(total, minimum))
    for row in range(0, row_count if row_count > 1 else 0, TILE_ROWS):
        for column in range(0, column_count, TILE_COLUMNS):
            low0 = low1 = low2 = low3 = high0 = high1 = high2 = high3 = broadcast(0)
            for index in range(inner_count):
                position, start = row * row_stride + index * column_stride, index * weight_stride + column
                low, high = load(weights, start), load(weights, start + LANES)
                value = broadcast(values[np.uintp(position)])
                low0, high0 = multiply_add(value, low, low0), multiply_add(value, high, high0)
                value = broadcast(values[np.uintp(position + row_stride)])
                low1, high1 = multiply_add(value, low, low1), multiply_add(value, high, high1)
                value = broadcast(values[np.uintp(position + 2 * row_stride)])
                low2, high2 = multiply_add(value, low, low2), multiply_add(value, high, high2)
                value = broadcast(values[np.uintp(position + 3 * row_stride)])
                low3, high3 = multiply_add(value, low, low3), multiply_add(value, high, high3)
            for index, (low, high) in enumerate(((low0, high0), (low1, high1), (low2, high2), (low3, high3))):
                store(out, (row + index) * out_stride + column, maximum(low, minimum))
                store(out, (row + index) * out_stride + column + LANES, maximum(high, minimum))
