"""Products of matrices that fit in the CPU cache, for which torch's BLAS reaches half of some processors' speed."""

from collections.abc import Callable

import numpy as np
import torch
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import StridedArray, make_items_contiguous
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel, has_avx512
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import add_scaled_vector, load_vector, make_zero_vector, store_vector
from torchsig.types import Array

TILE_HEIGHT = 8
# AVX-512 has enough registers for two vectors in each row of a tile. Other instruction sets have enough for one.
_USE_WIDE_TILES = has_avx512()
LANE_COUNT = 16 if _USE_WIDE_TILES else 8
_WIDE_TILE_WIDTH = 2 * LANE_COUNT


def compute_small_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right`` for ``left`` of shape ``(R, K)`` and ``right`` of shape ``(N, K, C)``."""
    left_matrix = left.numpy(force=True)
    right_matrices = pad_columns(make_items_contiguous(right))
    batch_size, _, padded_width = right_matrices.shape
    output = np.empty((batch_size, len(left_matrix), padded_width), right_matrices.dtype)

    def process_range(start: int, stop: int) -> None:
        _multiply_batch(left_matrix, right_matrices[start:stop], output[start:stop])

    run_parallel_loop(process_range, batch_size, item_cost=left_matrix.size * padded_width // LANE_COUNT)
    return crop_columns(output, right.shape[2])


def pad_columns(matrices: Array) -> Array:
    """Append columns of zeros to ``matrices`` up to a minimum width of ``LANE_COUNT``."""
    missing_count = LANE_COUNT - matrices.shape[-1]
    if missing_count <= 0:
        return matrices
    leading_padding = [(0, 0)] * (matrices.ndim - 1)
    return np.pad(matrices, [*leading_padding, (0, missing_count)])


def crop_columns(matrices: Array, column_count: int) -> Tensor:
    """Return the first ``column_count`` columns of ``matrices`` as a contiguous tensor."""
    return torch.from_numpy(np.ascontiguousarray(matrices[..., :column_count]))


@compile_kernel
def _multiply_batch(left: StridedArray, right_matrices: StridedArray, output: Array) -> None:
    for batch_index in range(len(output)):
        multiply_matrices(left, right_matrices[batch_index], output[batch_index])


@compile_helper
def multiply_matrices(left: Array, right: Array, output: Array) -> None:
    """Write ``left @ right`` to the first rows of ``output``. ``right`` and ``output`` must be contiguous."""
    for row in range(0, len(left), TILE_HEIGHT):
        multiply_row_block(left, right, output, row, 0, 0, left.shape[1])


@compile_helper
def multiply_row_block(left: Array, right: Array, output: Array, row: int, column: int, start: int, stop: int) -> None:
    """Compute ``output[row : row + TILE_HEIGHT, column:]`` of ``left[:, start:stop] @ right[start:stop]``."""
    while _USE_WIDE_TILES and column + _WIDE_TILE_WIDTH <= output.shape[1]:
        _multiply_wide_tile(left, right, output, row, column, start, stop)
        column += _WIDE_TILE_WIDTH
    while column < output.shape[1]:
        multiply_tile(left, right, output, row, column, start, stop)
        column += LANE_COUNT


def _build_tile_multiplier(tile_width: int) -> Callable[..., None]:
    """Return a helper that accumulates one tile of ``TILE_HEIGHT`` by ``tile_width`` outputs in registers."""

    @compile_helper
    def compute_tile(left: Array, right: Array, output: Array, row: int, column: int, start: int, stop: int) -> None:
        # A tile that would cross the last row or column is clamped, and computes some outputs twice.
        last_row = len(left) - 1
        width = output.shape[1]
        column = min(column, width - tile_width)
        row_0 = row
        row_1 = min(row + 1, last_row)
        row_2 = min(row + 2, last_row)
        row_3 = min(row + 3, last_row)
        row_4 = min(row + 4, last_row)
        row_5 = min(row + 5, last_row)
        row_6 = min(row + 6, last_row)
        row_7 = min(row + 7, last_row)
        sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = sum_5 = sum_6 = sum_7 = make_zero_vector(output, tile_width)
        for inner_index in range(start, stop):
            right_vector = load_vector(right, inner_index * right.shape[1] + column, tile_width)
            left_column = left[:, uintp(inner_index)]
            sum_0 = add_scaled_vector(sum_0, right_vector, left_column[uintp(row_0)])
            sum_1 = add_scaled_vector(sum_1, right_vector, left_column[uintp(row_1)])
            sum_2 = add_scaled_vector(sum_2, right_vector, left_column[uintp(row_2)])
            sum_3 = add_scaled_vector(sum_3, right_vector, left_column[uintp(row_3)])
            sum_4 = add_scaled_vector(sum_4, right_vector, left_column[uintp(row_4)])
            sum_5 = add_scaled_vector(sum_5, right_vector, left_column[uintp(row_5)])
            sum_6 = add_scaled_vector(sum_6, right_vector, left_column[uintp(row_6)])
            sum_7 = add_scaled_vector(sum_7, right_vector, left_column[uintp(row_7)])
        store_vector(output, row_0 * width + column, sum_0)
        store_vector(output, row_1 * width + column, sum_1)
        store_vector(output, row_2 * width + column, sum_2)
        store_vector(output, row_3 * width + column, sum_3)
        store_vector(output, row_4 * width + column, sum_4)
        store_vector(output, row_5 * width + column, sum_5)
        store_vector(output, row_6 * width + column, sum_6)
        store_vector(output, row_7 * width + column, sum_7)

    return compute_tile


multiply_tile = _build_tile_multiplier(LANE_COUNT)
_multiply_wide_tile = _build_tile_multiplier(_WIDE_TILE_WIDTH)
