"""Multiplication of planes by a banded matrix on the left and on the right, skipping the zeros outside the bands."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchsig.kernels.cpu.arrays import flatten_to_array
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.products import (
    LANE_COUNT,
    TILE_HEIGHT,
    crop_columns,
    multiply_row_block,
    multiply_tile,
    pad_columns,
)
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.types import Array


class BandedFactors(NamedTuple):
    """The contiguous factors of ``left @ plane @ right``.

    Attributes:
        left: The vertical matrix.
        right: The transpose of the horizontal matrix, after ``pad_columns``.
        max_band_overlap: The largest number of output rows to which one input row contributes.
    """

    left: Array
    right: Array
    max_band_overlap: int


def compute_banded_product(planes: Tensor, vertical_matrix: Tensor, horizontal_matrix: Tensor) -> Tensor:
    """Return ``vertical @ planes @ horizontal.T`` for floating-point ``planes`` of shape ``(..., H, W)``."""
    pixels = pad_columns(flatten_to_array(planes.contiguous()))
    plane_count, height, width = pixels.shape
    factors = prepare_factors(vertical_matrix, horizontal_matrix)
    left, right = factors.left, factors.right
    output_height, output_width = len(left), right.shape[1]
    output = np.empty((plane_count, output_height, output_width), pixels.dtype)

    def process_range(start: int, stop: int) -> None:
        row_bands = np.empty((output_height, 2), np.intp)
        column_bands = np.empty((output_width, 2), np.intp)
        left_product = np.empty((output_height, width), pixels.dtype)
        _multiply_planes(pixels[start:stop], left, right, row_bands, column_bands, left_product, output[start:stop])

    run_parallel_loop(process_range, plane_count, item_cost=(height + 2 * output_height) * width // 2)
    return crop_columns(output, len(horizontal_matrix)).view(*planes.shape[:-2], output_height, len(horizontal_matrix))


@lru_cache(maxsize=64)
def prepare_factors(vertical_matrix: Tensor, horizontal_matrix: Tensor) -> BandedFactors:
    """Convert two matrices to ``BandedFactors``. The cache key is their identity, so do not mutate them."""
    left = vertical_matrix.contiguous().numpy()
    right = pad_columns(np.ascontiguousarray(horizontal_matrix.numpy().T))
    return BandedFactors(left, right, max_band_overlap=int(np.count_nonzero(left, axis=0).max()))


@compile_kernel
def _multiply_planes(
    planes: Array, left: Array, right: Array, row_bands: Array, column_bands: Array, left_product: Array, output: Array
) -> None:
    output_width = right.shape[1]
    for row in range(0, len(left), TILE_HEIGHT):
        row_bands[row, 0], row_bands[row, 1] = find_band(left[row : row + TILE_HEIGHT])
    for column in range(0, output_width, LANE_COUNT):
        tile_columns = right.T[min(column, output_width - LANE_COUNT) : column + LANE_COUNT]
        column_bands[column, 0], column_bands[column, 1] = find_band(tile_columns)
    for plane_index in range(len(planes)):
        for row in range(0, len(left), TILE_HEIGHT):
            multiply_row_block(left, planes[plane_index], left_product, row, 0, row_bands[row, 0], row_bands[row, 1])
            for column in range(0, output_width, LANE_COUNT):
                band_start, band_stop = column_bands[column, 0], column_bands[column, 1]
                multiply_tile(left_product, right, output[plane_index], row, column, band_start, band_stop)


@compile_helper
def find_band(matrix: Array) -> tuple[int, int]:
    """Return the start and stop of the smallest range of columns outside which ``matrix`` is zero."""
    band_start, band_stop = matrix.shape[1], 0
    for row in range(len(matrix)):
        row_start, row_stop = 0, matrix.shape[1]
        while row_start < band_start and matrix[row, row_start] == 0:
            row_start += 1
        while row_stop > band_stop and matrix[row, row_stop - 1] == 0:
            row_stop -= 1
        band_start, band_stop = row_start, row_stop
    return band_start, band_stop
