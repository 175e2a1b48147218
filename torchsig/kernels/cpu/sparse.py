"""The product of a sparse matrix, or its transpose, with many flattened planes.

The pixels of ``_LANE_COUNT`` planes are interleaved, one tile at a time, so that each tap is one vector operation.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import (
    StridedArray,
    allocate_aligned_zeros,
    count_blocks,
    flatten_to_array,
    get_output_dtype,
    get_pixel_scale,
)
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import add_scaled_vector, clear_buffer, load_vector, prefetch_element, store_vector
from torchsig.types import Array

_LANE_COUNT = 4
_TAPS_PER_BLOCK = 4
_TILE_SIZE = 8192
# The number of loop iterations between the prefetch of a gathered pixel and its load.
_PREFETCH_DISTANCE = 128


class BlockedMatrix(NamedTuple):
    """A sparse matrix as fixed-size blocks of taps, so that the loops do not branch.

    All taps of a block belong to one tile and one output.

    Attributes:
        pixel_indices: The sorted indices of the pixels that any tap reads. A tile has ``_TILE_SIZE`` such pixels.
        tile_starts: The index of the first block of each tile, followed by the number of blocks.
        output_indices: The output of each block.
        tap_offsets: The flat offset of each tap in the interleaved tile. Padding taps read a zero after the tile.
        weights: The weight of each tap.
    """

    pixel_indices: Array
    tile_starts: Array
    output_indices: Array
    tap_offsets: Array
    weights: Array


def build_blocked_matrix(output_indices: Array, pixel_indices: Array, weights: Array) -> BlockedMatrix:
    """Convert the entries of a sparse matrix, which must be sorted by ``output_indices``, to the blocked layout."""
    is_used = np.bincount(pixel_indices) > 0
    compact_indices = (np.cumsum(is_used) - 1)[pixel_indices]
    tile_indices, tile_positions = np.divmod(compact_indices, _TILE_SIZE)
    tap_order = np.argsort(tile_indices, kind="stable")
    tile_indices = tile_indices[tap_order]
    output_indices = output_indices[tap_order]

    # A segment is a maximal sequence of taps with the same tile and output. Each segment is split into blocks.
    is_segment_start = (np.diff(tile_indices, prepend=-1) != 0) | (np.diff(output_indices, prepend=-1) != 0)
    segment_starts = np.flatnonzero(is_segment_start)[np.cumsum(is_segment_start) - 1]
    block_ranks, slots = np.divmod(np.arange(len(tap_order)) - segment_starts, _TAPS_PER_BLOCK)
    is_block_start = slots == 0
    block_tiles = tile_indices[is_block_start]

    # Sorting by rank interleaves the outputs, so that a block does not depend on the sum of the preceding block.
    block_order = np.lexsort((block_ranks[is_block_start], block_tiles))
    block_indices = np.argsort(block_order)[np.cumsum(is_block_start) - 1]
    table_shape = (len(block_order), _TAPS_PER_BLOCK)
    tap_offsets = np.full(table_shape, _TILE_SIZE * _LANE_COUNT, np.uint16)
    tap_offsets[block_indices, slots] = tile_positions[tap_order] * _LANE_COUNT
    tap_weights = np.zeros(table_shape)
    tap_weights[block_indices, slots] = weights[tap_order]

    tile_count = tile_indices.max(initial=-1) + 1
    return BlockedMatrix(
        pixel_indices=np.flatnonzero(is_used).astype(np.int32),
        tile_starts=np.searchsorted(block_tiles, np.arange(tile_count + 1)),
        output_indices=output_indices[is_block_start][block_order].astype(np.int32),
        tap_offsets=tap_offsets.view(np.int16),
        weights=tap_weights,
    )


def compute_sparse_product(
    vectors: Tensor, output_length: int, matrix_fields: list[Tensor], is_transposed: bool
) -> Tensor:
    """Multiply each of ``vectors`` ``(..., L)`` by a matrix or its transpose, and return ``(..., output_length)``.

    ``matrix_fields`` contains the fields of a ``BlockedMatrix``.
    """
    # With the shape (N, C, L), a channels-last batch needs no copy.
    inputs = flatten_to_array(vectors if vectors.ndim > 1 else vectors[None])
    batch_size, channel_count, input_length = inputs.shape
    pixel_indices, tile_starts, output_indices, tap_offsets, weights = [field.numpy() for field in matrix_fields]
    # Unsigned indices avoid Numba's check for negative indices.
    matrix = BlockedMatrix(
        pixel_indices.view(np.uint32), tile_starts, output_indices.view(np.uint32), tap_offsets.view(np.uint16), weights
    )
    # The transposed product writes only the pixels that some tap reads.
    allocate_output = np.zeros if is_transposed else np.empty
    output = allocate_output((batch_size, channel_count, output_length), get_output_dtype(vectors))
    matrix_height = input_length if is_transposed else output_length

    def process_range(start: int, stop: int) -> None:
        tile = allocate_aligned_zeros((_TILE_SIZE + 1, _LANE_COUNT), output.dtype)
        row_buffer = allocate_aligned_zeros((matrix_height, _LANE_COUNT), output.dtype)
        if is_transposed:
            _scatter_taps(inputs, matrix, tile, row_buffer, output, start, stop)
        else:
            _gather_taps(inputs, get_pixel_scale(vectors), matrix, tile, row_buffer, output, start, stop)

    group_count = count_blocks(batch_size * channel_count, _LANE_COUNT)
    run_parallel_loop(process_range, group_count, item_cost=3 * weights.size + output_length)
    return torch.from_numpy(output.reshape(*vectors.shape[:-1], output_length))


@compile_kernel
def _gather_taps(
    inputs: StridedArray,
    scale: float,
    matrix: BlockedMatrix,
    tile: Array,
    sums: Array,
    output: Array,
    start: int,
    stop: int,
) -> None:
    for group_index in range(start, stop):
        input_planes = _get_plane_group(inputs, group_index)
        output_rows = _get_plane_group(output, group_index)
        for tile_index in range(len(matrix.tile_starts) - 1):
            pixel_indices = matrix.pixel_indices[tile_index * _TILE_SIZE :]
            for position in range(min(_TILE_SIZE, len(pixel_indices))):
                pixel_index = pixel_indices[position]
                prefetch_index = pixel_indices[uintp(min(position + _PREFETCH_DISTANCE, len(pixel_indices) - 1))]
                for lane_index in range(_LANE_COUNT):
                    prefetch_element(input_planes[lane_index], prefetch_index)
                    tile[position, lane_index] = input_planes[lane_index][pixel_index]
            for block_index in range(uintp(matrix.tile_starts[tile_index]), uintp(matrix.tile_starts[tile_index + 1])):
                sum_offset = matrix.output_indices[block_index] * _LANE_COUNT
                total = load_vector(sums, sum_offset, _LANE_COUNT)
                for slot_index in range(_TAPS_PER_BLOCK):
                    pixels = load_vector(tile, matrix.tap_offsets[block_index, slot_index], _LANE_COUNT)
                    total = add_scaled_vector(total, pixels, matrix.weights[block_index, slot_index])
                store_vector(sums, sum_offset, total)
        for output_index in range(len(sums)):
            for lane_index in range(_LANE_COUNT):
                output_rows[lane_index][output_index] = sums[output_index, lane_index] * scale
        clear_buffer(sums)


@compile_kernel
def _scatter_taps(
    inputs: StridedArray,
    matrix: BlockedMatrix,
    tile: Array,
    interleaved_inputs: Array,
    output: Array,
    start: int,
    stop: int,
) -> None:
    for group_index in range(start, stop):
        input_rows = _get_plane_group(inputs, group_index)
        output_planes = _get_plane_group(output, group_index)
        for input_index in range(len(interleaved_inputs)):
            for lane_index in range(_LANE_COUNT):
                interleaved_inputs[input_index, lane_index] = input_rows[lane_index][input_index]
        for tile_index in range(len(matrix.tile_starts) - 1):
            pixel_indices = matrix.pixel_indices[tile_index * _TILE_SIZE : (tile_index + 1) * _TILE_SIZE]
            clear_buffer(tile[: len(pixel_indices)])
            for block_index in range(uintp(matrix.tile_starts[tile_index]), uintp(matrix.tile_starts[tile_index + 1])):
                values = load_vector(interleaved_inputs, matrix.output_indices[block_index] * _LANE_COUNT, _LANE_COUNT)
                for slot_index in range(_TAPS_PER_BLOCK):
                    tap_offset = matrix.tap_offsets[block_index, slot_index]
                    total = load_vector(tile, tap_offset, _LANE_COUNT)
                    store_vector(
                        tile, tap_offset, add_scaled_vector(total, values, matrix.weights[block_index, slot_index])
                    )
            for position in range(len(pixel_indices)):
                for lane_index in range(_LANE_COUNT):
                    output_planes[lane_index][pixel_indices[position]] = tile[position, lane_index]


@compile_helper
def _get_plane_group(planes: Array, group_index: int) -> tuple[Array, Array, Array, Array]:
    """Return four consecutive planes of ``(N, C, L)``. An incomplete group repeats the last plane."""
    channel_count = planes.shape[1]
    start = _LANE_COUNT * group_index
    last_index = planes.shape[0] * channel_count - 1
    return (
        planes[divmod(start, channel_count)],
        planes[divmod(min(start + 1, last_index), channel_count)],
        planes[divmod(min(start + 2, last_index), channel_count)],
        planes[divmod(min(start + 3, last_index), channel_count)],
    )
