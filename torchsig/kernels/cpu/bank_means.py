"""A fused kernel for a filter bank, a pointwise program and pooling onto a grid. It stores no intermediate plane."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchsig.kernels.cpu.arrays import StridedArray, allocate_aligned_zeros
from torchsig.kernels.cpu.banded import BandedFactors, find_band, prepare_factors
from torchsig.kernels.cpu.bank import combine_lines, filter_row, load_strip
from torchsig.kernels.cpu.bank_layout import LANE_COUNT, STRIP_HEIGHT, BankTables, PreparedBank
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.pointwise import FIELDS_PER_INSTRUCTION, allocate_registers, run_program
from torchsig.kernels.cpu.products import crop_columns, multiply_matrices
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import add_scaled_vector, clear_buffer, copy_row, load_vector, store_vector
from torchsig.types import Array


class _ProgramArrays(NamedTuple):
    instructions: Array
    output_registers: Array


class _PoolingBuffers(NamedTuple):
    channel_strips: Array
    lines: Array
    registers: Array
    # A ring buffer with the vertical sums of the grid rows whose bands contain the current input row.
    row_sums: Array


def compute_bank_means(
    images: Tensor,
    weights: Tensor | None,
    vertical_matrix: Tensor,
    horizontal_matrix: Tensor,
    code: list[int],
    constants: list[float],
    output_registers: list[int],
    filters: Tensor,
    terms: list[int],
) -> Tensor:
    """Return ``vertical @ program(maps, weights) @ horizontal.T`` for the bank's maps of ``images`` ``(N, C, H, W)``.

    The bank has one set of ``filters`` ``(F, K)``, a stride of 1 and replicate padding. The program's inputs are the
    maps of each channel, followed by the optional ``weights`` ``(N or 1, 1, H, W)``. The start and the stop of the
    band of each row of ``vertical_matrix`` must not decrease from row to row.
    """
    bank = PreparedBank(images, [filters], terms, stride=1, padding=filters.shape[1] // 2, padding_mode="replicate")
    batch_size, channel_count, height, width = images.shape
    pixels = images.contiguous().numpy(force=True)
    weight_planes = None if weights is None else weights[:, 0].expand(batch_size, height, -1).numpy(force=True)
    factors = prepare_factors(vertical_matrix, horizontal_matrix)
    program = _convert_program(tuple(code), tuple(output_registers))
    grid_height = len(factors.left)
    output = np.empty((batch_size, grid_height, len(output_registers), factors.right.shape[1]), pixels.dtype)

    def process_range(start: int, stop: int) -> None:
        strip, lines = bank.allocate_buffers()
        channel_strips = allocate_aligned_zeros((channel_count, *strip.shape), pixels.dtype)
        registers = allocate_registers(program.instructions, constants, width, pixels.dtype)
        sums_shape = (factors.max_band_overlap, len(output_registers), registers.shape[1])
        buffers = _PoolingBuffers(channel_strips, lines, registers, allocate_aligned_zeros(sums_shape, pixels.dtype))
        _pool_grid_rows(pixels, weight_planes, bank.tables, program, factors, buffers, output, start, stop)

    image_cost = bank.plane_cost * channel_count + len(code) * height * width // LANE_COUNT
    run_parallel_loop(process_range, batch_size * grid_height, item_cost=image_cost // grid_height)
    return crop_columns(output.swapaxes(1, 2), len(horizontal_matrix))


@lru_cache(maxsize=64)
def _convert_program(code: tuple[int, ...], output_registers: tuple[int, ...]) -> _ProgramArrays:
    instructions = np.array(code).reshape(-1, FIELDS_PER_INSTRUCTION)
    return _ProgramArrays(instructions, np.array(output_registers))


@compile_kernel
def _pool_grid_rows(
    images: Array,
    weights: StridedArray,
    tables: BankTables,
    program: _ProgramArrays,
    factors: BandedFactors,
    buffers: _PoolingBuffers,
    output: Array,
    start: int,
    stop: int,
) -> None:
    """Compute the grid rows from ``start`` to ``stop``, which are numbered consecutively across the batch."""
    taps, plan, layout = tables
    channel_strips, lines, registers, row_sums = buffers
    vertical_matrix = factors.left
    grid_height = len(vertical_matrix)
    map_count = len(plan.map_table)
    for image_index in range(start // grid_height, (stop + grid_height - 1) // grid_height):
        # The grid rows from `active_start` to `active_stop` are being accumulated in `row_sums`.
        active_start = active_stop = max(0, start - image_index * grid_height)
        grid_stop = min(grid_height, stop - image_index * grid_height)
        y_start, y_stop = find_band(vertical_matrix[active_start:grid_stop])
        for y in range(y_start, y_stop):
            strip_row = (y - y_start) % STRIP_HEIGHT
            for channel_index in range(len(channel_strips)):
                if strip_row == 0:
                    row_indices = layout.row_indices[y : y_stop + taps.shape[2]]
                    load_strip(
                        images[image_index, channel_index], np.float32(1), row_indices, channel_strips[channel_index]
                    )
                filter_row(
                    channel_strips[channel_index], strip_row, taps[0], layout.kernel_sizes[0], plan, layout, lines
                )
                for map_index in range(map_count):
                    input_register = registers[channel_index * map_count + map_index, : layout.width]
                    combine_lines(lines, plan.map_table[map_index], 1, input_register)
            if weights is not None:
                copy_row(weights[image_index, y], registers[len(channel_strips) * map_count])
            run_program(program.instructions, registers)

            while active_stop < grid_stop and vertical_matrix[active_stop, y] != 0:
                clear_buffer(row_sums[active_stop % len(row_sums)])
                active_stop += 1
            for grid_row in range(active_start, active_stop):
                sums = row_sums[grid_row % len(row_sums)]
                _accumulate_outputs(registers, program.output_registers, vertical_matrix[grid_row, y], sums)
            while active_start < active_stop and (y + 1 == y_stop or vertical_matrix[active_start, y + 1] == 0):
                completed_sums = row_sums[active_start % len(row_sums), :, : layout.width]
                multiply_matrices(completed_sums, factors.right, output[image_index, active_start])
                active_start += 1


@compile_helper
def _accumulate_outputs(registers: Array, output_registers: Array, weight: float, sums: Array) -> None:
    """Add ``weight * registers[output_registers]`` to ``sums``."""
    pitch = registers.shape[1]
    for output_index in range(len(output_registers)):
        source_offset = output_registers[output_index] * pitch
        target_offset = output_index * pitch
        for x in range(0, pitch, LANE_COUNT):
            total = load_vector(sums, target_offset + x, LANE_COUNT)
            total = add_scaled_vector(total, load_vector(registers, source_offset + x, LANE_COUNT), weight)
            store_vector(sums, target_offset + x, total)
