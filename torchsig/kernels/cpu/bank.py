"""A bank of separable filters, applied in one pass over each plane.

For each output row, vertical filters fill line buffers, horizontal filters fill further line buffers from that
output, and the lines are combined into the output maps. All intermediate values fit in the CPU cache.
"""

from typing import NamedTuple

import numpy as np
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import Real, count_blocks, flatten_to_array, get_pixel_scale, unflatten_to_tensor
from torchsig.kernels.cpu.bank_layout import (
    FILTER_COUNT,
    FILTER_INDICES,
    IMAGINARY_LINES,
    IMAGINARY_SIGN,
    LANE_COUNT,
    REAL_LINES,
    REAL_SIGN,
    SOURCE_LINE,
    STRIP_HEIGHT,
    TARGET_LINE,
    ZERO_LINE,
    BankBuffers,
    BankTables,
    FilterPlan,
    PaddingLayout,
    PreparedBank,
)
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import add_scaled_vector, load_vector, make_zero_vector, store_vector
from torchsig.types import Array


class MapPart(NamedTuple):
    """The real or imaginary part of an output map, ``line + sign * signed_line``."""

    line: Array
    signed_line: Array
    sign: Real


def apply_filter_bank(
    planes: Tensor, filters: list[Tensor], terms: list[int], stride: int, padding: int, padding_mode: str
) -> Tensor:
    """Return the maps ``(..., S, M, H', W')`` of ``planes`` ``(..., H, W)``. See ``PreparedBank`` for ``terms``."""
    bank = PreparedBank(planes, filters, terms, stride, padding, padding_mode)
    pixels = flatten_to_array(planes.contiguous())
    scale = get_pixel_scale(planes)
    maps = np.empty((len(pixels), *bank.output_shape), bank.dtype)
    strips_per_plane = count_blocks(maps.shape[3], STRIP_HEIGHT)

    def process_range(start: int, stop: int) -> None:
        _filter_strips(pixels, scale, bank.tables, bank.allocate_buffers(), maps, start, stop)

    run_parallel_loop(process_range, len(pixels) * strips_per_plane, item_cost=bank.plane_cost // strips_per_plane)
    return unflatten_to_tensor(maps, planes.shape[:-2])


@compile_kernel
def _filter_strips(
    planes: Array, scale: float, tables: BankTables, buffers: BankBuffers, maps: Array, start: int, stop: int
) -> None:
    taps, plan, layout = tables
    strip, lines = buffers
    output_height = maps.shape[3]
    strips_per_plane = (output_height + STRIP_HEIGHT - 1) // STRIP_HEIGHT
    for strip_index in range(start, stop):
        plane_index = strip_index // strips_per_plane
        start_row = strip_index % strips_per_plane * STRIP_HEIGHT
        load_strip(planes[plane_index], scale, layout.row_indices[start_row * layout.stride :], strip)
        for set_index in range(len(taps)):
            for y in range(start_row, min(start_row + STRIP_HEIGHT, output_height)):
                filter_row(strip, y - start_row, taps[set_index], layout.kernel_sizes[set_index], plan, layout, lines)
                for map_index in range(len(plan.map_table)):
                    output_row = maps[plane_index, set_index, map_index, y]
                    if layout.stride == 1:
                        # With a constant stride, the compiler emits contiguous vector loads.
                        combine_lines(lines, plan.map_table[map_index], 1, output_row)
                    else:
                        combine_lines(lines, plan.map_table[map_index], layout.stride, output_row)


@compile_helper
def load_strip(plane: Array, scale: Real, row_indices: Array, strip: Array) -> None:
    """Fill ``strip`` with ``plane[row_indices] * scale``, and with zeros where an index is negative."""
    # This zero has the dtype of `scale`. A literal would promote the loop to float64.
    zero = scale - scale
    for y in range(min(len(strip), len(row_indices))):
        source, target = plane[row_indices[y]], strip[y]
        for x in range(len(source)):
            target[x] = source[x] * scale if row_indices[y] >= 0 else zero


@compile_helper
def filter_row(
    strip: Array, y: int, taps: Array, kernel_size: int, plan: FilterPlan, layout: PaddingLayout, lines: Array
) -> None:
    """Fill ``lines`` with the filter responses for output row ``y`` of ``strip``, at a horizontal stride of 1."""
    strip_pitch = strip.shape[1]
    padded_width = len(layout.column_indices)
    # The windows of all filter sets have the same centers, so a shorter filter has a larger offset.
    window_offset = (taps.shape[1] - kernel_size) // 2
    for pass_index in range(len(plan.vertical_passes)):
        filter_pass = plan.vertical_passes[pass_index]
        source_offset = (y * layout.stride + window_offset) * strip_pitch
        _correlate_taps(
            strip, source_offset, strip_pitch, layout.width, taps, kernel_size, filter_pass, lines, layout.margin
        )
        for line_index in range(filter_pass[TARGET_LINE], filter_pass[TARGET_LINE] + filter_pass[FILTER_COUNT]):
            _pad_line(lines[line_index], layout, window_offset, layout.padding)
            _pad_line(lines[line_index], layout, layout.padding + layout.width, padded_width - window_offset)
    window_count = padded_width - taps.shape[1] + 1
    for pass_index in range(len(plan.horizontal_passes)):
        filter_pass = plan.horizontal_passes[pass_index]
        source_offset = filter_pass[SOURCE_LINE] * lines.shape[1] + layout.margin - layout.padding + window_offset
        _correlate_taps(lines, source_offset, 1, window_count, taps, kernel_size, filter_pass, lines, 0)


@compile_helper
def get_pass_taps(taps: Array, filter_pass: Array) -> tuple[Array, Array, Array]:
    """Return the taps of the three filter slots of ``filter_pass``."""
    filter_indices = filter_pass[FILTER_INDICES:]
    return taps[filter_indices[0]], taps[filter_indices[1]], taps[filter_indices[2]]


@compile_helper
def _correlate_taps(
    source: Array,
    source_offset: int,
    tap_stride: int,
    length: int,
    taps: Array,
    kernel_size: int,
    filter_pass: Array,
    lines: Array,
    start_column: int,
) -> None:
    """Write ``Σ_j taps[j] * source.flat[source_offset + x + j * tap_stride]`` for each filter of ``filter_pass``."""
    filter_count = filter_pass[FILTER_COUNT]
    pitch = lines.shape[1]
    taps_0, taps_1, taps_2 = get_pass_taps(taps, filter_pass)
    target_offset = filter_pass[TARGET_LINE] * pitch + start_column
    for x in range(0, length, LANE_COUNT):
        sum_0 = sum_1 = sum_2 = make_zero_vector(lines, LANE_COUNT)
        for tap_index in range(kernel_size):
            values = load_vector(source, source_offset + x + tap_index * tap_stride, LANE_COUNT)
            sum_0 = add_scaled_vector(sum_0, values, taps_0[tap_index])
            if filter_count > 1:
                sum_1 = add_scaled_vector(sum_1, values, taps_1[tap_index])
            if filter_count > 2:
                sum_2 = add_scaled_vector(sum_2, values, taps_2[tap_index])
        store_vector(lines, target_offset + x, sum_0)
        if filter_count > 1:
            store_vector(lines, target_offset + x + pitch, sum_1)
        if filter_count > 2:
            store_vector(lines, target_offset + x + 2 * pitch, sum_2)


@compile_helper
def _pad_line(line: Array, layout: PaddingLayout, start: int, stop: int) -> None:
    """Fill the padded columns from ``start`` to ``stop`` of ``line`` from their source columns."""
    for padded_column in range(start, stop):
        source_column = layout.column_indices[uintp(padded_column)]
        target_index = uintp(layout.margin - layout.padding + padded_column)
        line[target_index] = line[uintp(layout.margin + source_column)] if source_column >= 0 else 0


@compile_helper
def combine_lines(lines: Array, map_entry: Array, stride: int, output_row: Array) -> None:
    """Compute ``output_row`` of the map that ``map_entry``, a row of the map table, defines."""
    real_part, imaginary_part = get_map_parts(lines, map_entry)
    is_modulus = is_modulus_map(map_entry)
    for x in range(len(output_row)):
        real = evaluate_part(real_part, uintp(x * stride))
        imaginary = evaluate_part(imaginary_part, uintp(x * stride))
        output_row[x] = np.sqrt(real * real + imaginary * imaginary) if is_modulus else real


@compile_helper
def is_modulus_map(map_entry: Array) -> bool:
    """Return whether the map that ``map_entry`` defines has an imaginary part."""
    return bool(map_entry[IMAGINARY_LINES] > ZERO_LINE)


@compile_helper
def get_map_parts(lines: Array, map_entry: Array) -> tuple[MapPart, MapPart]:
    """Return the real and imaginary parts of ``map_entry``. Calling this inside a loop prevents vectorization."""
    real_sign, imaginary_sign = np.float32(map_entry[REAL_SIGN]), np.float32(map_entry[IMAGINARY_SIGN])
    return (
        MapPart(lines[map_entry[REAL_LINES]], lines[map_entry[REAL_LINES + 1]], real_sign),
        MapPart(lines[map_entry[IMAGINARY_LINES]], lines[map_entry[IMAGINARY_LINES + 1]], imaginary_sign),
    )


@compile_helper
def evaluate_part(part: MapPart, x: int) -> Real:
    """Return the value of ``part`` in column ``x``."""
    value: Real = part.line[x] + part.sign * part.signed_line[x]
    return value
