"""The backward pass of the filter bank: the transpose of each forward step, in reverse order.

The filter responses that the gradient of a modulus needs are recomputed instead of saved.
"""

from typing import NamedTuple

import numpy as np
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import allocate_aligned_zeros, flatten_to_array, unflatten_to_tensor
from torchsig.kernels.cpu.bank import (
    evaluate_part,
    filter_row,
    get_map_parts,
    get_pass_taps,
    is_modulus_map,
    load_strip,
)
from torchsig.kernels.cpu.bank_layout import (
    FILTER_COUNT,
    LANE_COUNT,
    REAL_SIGN,
    SOURCE_LINE,
    STRIP_HEIGHT,
    TARGET_LINE,
    ZERO_LINE,
    BankTables,
    FilterPlan,
    PaddingLayout,
    PreparedBank,
)
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.moduli import compute_modulus_gradient_factor
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import (
    add_scaled_vector,
    add_vectors,
    clear_buffer,
    copy_row,
    load_vector,
    make_zero_vector,
    store_vector,
)
from torchsig.types import Array

# The rows of `_GradientBuffers.grad_parts`: the gradients of a map, of its real part and of its imaginary part.
_MAP_ROW, _REAL_ROW, _IMAGINARY_ROW = range(3)


class _GradientBuffers(NamedTuple):
    strip: Array
    lines: Array
    grad_strip: Array
    grad_lines: Array
    grad_parts: Array


def compute_bank_gradient(
    grad_output: Tensor,
    threshold: float,
    planes: Tensor,
    filters: list[Tensor],
    terms: list[int],
    stride: int,
    padding: int,
    padding_mode: str,
) -> Tensor:
    """Return the gradient of ``apply_filter_bank`` with respect to ``planes``.

    A modulus whose square is below ``threshold`` has a zero gradient.
    """
    bank = PreparedBank(planes, filters, terms, stride, padding, padding_mode)
    pixels = flatten_to_array(planes.contiguous())
    grad_maps = flatten_to_array(grad_output, item_dims=4)
    grad_planes = np.zeros(pixels.shape, pixels.dtype)

    def process_range(start: int, stop: int) -> None:
        strip, lines = bank.allocate_buffers()
        grad_strip, grad_lines = bank.allocate_buffers()
        grad_parts = allocate_aligned_zeros((3, lines.shape[1]), pixels.dtype)
        buffers = _GradientBuffers(strip, lines, grad_strip, grad_lines, grad_parts)
        for index in range(start, stop):
            contiguous_grad = np.ascontiguousarray(grad_maps[index])
            _backpropagate_plane(pixels[index], bank.tables, buffers, contiguous_grad, threshold, grad_planes[index])

    run_parallel_loop(process_range, len(pixels), item_cost=2 * bank.plane_cost)
    return unflatten_to_tensor(grad_planes, planes.shape[:-2])


@compile_kernel
def _backpropagate_plane(
    plane: Array, tables: BankTables, buffers: _GradientBuffers, grad_maps: Array, threshold: float, grad_plane: Array
) -> None:
    taps, plan, layout = tables
    strip, lines, grad_strip, grad_lines, grad_parts = buffers
    output_height = grad_maps.shape[2]
    has_modulus = False
    for map_index in range(len(plan.map_table)):
        has_modulus |= is_modulus_map(plan.map_table[map_index])
    for start_row in range(0, output_height, STRIP_HEIGHT):
        row_indices = layout.row_indices[start_row * layout.stride :]
        if has_modulus:
            load_strip(plane, np.float32(1), row_indices, strip)
        clear_buffer(grad_strip)
        for set_index in range(len(taps)):
            kernel_size = layout.kernel_sizes[set_index]
            for y in range(start_row, min(start_row + STRIP_HEIGHT, output_height)):
                if has_modulus:
                    filter_row(strip, y - start_row, taps[set_index], kernel_size, plan, layout, lines)
                clear_buffer(grad_lines)
                for map_index in range(len(plan.map_table)):
                    grad_row = grad_maps[set_index, map_index, y]
                    map_entry = plan.map_table[map_index]
                    _backpropagate_map(grad_row, lines, map_entry, layout, threshold, grad_parts, grad_lines)
                _backpropagate_filters(
                    grad_lines, y - start_row, taps[set_index], kernel_size, plan, layout, grad_strip
                )
        for y in range(min(len(strip), len(row_indices))):
            if row_indices[y] >= 0:
                source, target = grad_strip[y], grad_plane[row_indices[y]]
                for x in range(len(target)):
                    target[x] += source[x]


@compile_helper
def _backpropagate_map(
    grad_row: Array,
    lines: Array,
    map_entry: Array,
    layout: PaddingLayout,
    threshold: float,
    grad_parts: Array,
    grad_lines: Array,
) -> None:
    """Backpropagate ``grad_row`` to ``grad_lines`` for the terms of ``map_entry``. The adjoint of ``combine_lines``."""
    grad_map, grad_real, grad_imaginary = grad_parts[_MAP_ROW], grad_parts[_REAL_ROW], grad_parts[_IMAGINARY_ROW]
    length = (len(grad_row) - 1) * layout.stride + 1
    if layout.stride == 1:
        copy_row(grad_row, grad_map)
    else:
        # The columns that the stride skips are never written and remain zero.
        copy_row(grad_row, grad_map[:: layout.stride])

    is_modulus = is_modulus_map(map_entry)
    if is_modulus:
        real_part, imaginary_part = get_map_parts(lines, map_entry)
        for x in range(length):
            real = evaluate_part(real_part, x)
            imaginary = evaluate_part(imaginary_part, x)
            factor = compute_modulus_gradient_factor(grad_map[x], real, imaginary, threshold)
            grad_real[x] = factor * real
            grad_imaginary[x] = factor * imaginary

    for term_index in range(4):
        if map_entry[term_index] == ZERO_LINE:
            continue
        part_index = term_index // 2
        sign = map_entry[REAL_SIGN + part_index] if term_index % 2 == 1 else 1
        source_row = _REAL_ROW + part_index if is_modulus else _MAP_ROW
        source_offset = source_row * grad_parts.shape[1]
        target_offset = map_entry[term_index] * grad_lines.shape[1] + layout.margin
        for x in range(0, length, LANE_COUNT):
            total = load_vector(grad_lines, target_offset + x, LANE_COUNT)
            total = add_scaled_vector(total, load_vector(grad_parts, source_offset + x, LANE_COUNT), sign)
            store_vector(grad_lines, target_offset + x, total)


@compile_helper
def _backpropagate_filters(
    grad_lines: Array, y: int, taps: Array, kernel_size: int, plan: FilterPlan, layout: PaddingLayout, grad_strip: Array
) -> None:
    """Add the gradient of output row ``y`` to ``grad_strip``. This transposes ``filter_row``."""
    pitch = grad_lines.shape[1]
    padded_width = len(layout.column_indices)
    window_offset = (taps.shape[1] - kernel_size) // 2
    length = padded_width - 2 * window_offset
    for pass_index in range(len(plan.horizontal_passes)):
        filter_pass = plan.horizontal_passes[pass_index]
        source_offset = filter_pass[TARGET_LINE] * pitch + layout.margin
        target_offset = filter_pass[SOURCE_LINE] * pitch + layout.margin - layout.padding + window_offset
        _backpropagate_horizontal_pass(grad_lines, source_offset, length, taps, kernel_size, filter_pass, target_offset)
    strip_offset = (y * layout.stride + window_offset) * grad_strip.shape[1]
    for pass_index in range(len(plan.vertical_passes)):
        filter_pass = plan.vertical_passes[pass_index]
        for line_index in range(filter_pass[TARGET_LINE], filter_pass[TARGET_LINE] + filter_pass[FILTER_COUNT]):
            _backpropagate_padding(grad_lines[line_index], layout, window_offset, layout.padding)
            _backpropagate_padding(
                grad_lines[line_index], layout, layout.padding + layout.width, padded_width - window_offset
            )
        _backpropagate_vertical_pass(grad_lines, taps, kernel_size, filter_pass, layout, grad_strip, strip_offset)


@compile_helper
def _backpropagate_horizontal_pass(
    grad_lines: Array,
    source_offset: int,
    length: int,
    taps: Array,
    kernel_size: int,
    filter_pass: Array,
    target_offset: int,
) -> None:
    filter_count = filter_pass[FILTER_COUNT]
    pitch = grad_lines.shape[1]
    taps_0, taps_1, taps_2 = get_pass_taps(taps, filter_pass)
    for x in range(0, length, LANE_COUNT):
        sum_0 = load_vector(grad_lines, target_offset + x, LANE_COUNT)
        sum_1 = sum_2 = make_zero_vector(grad_lines, LANE_COUNT)
        for tap_index in range(kernel_size):
            offset = source_offset + x - tap_index
            sum_0 = add_scaled_vector(sum_0, load_vector(grad_lines, offset, LANE_COUNT), taps_0[tap_index])
            if filter_count > 1:
                sum_1 = add_scaled_vector(sum_1, load_vector(grad_lines, offset + pitch, LANE_COUNT), taps_1[tap_index])
            if filter_count > 2:
                sum_2 = add_scaled_vector(
                    sum_2, load_vector(grad_lines, offset + 2 * pitch, LANE_COUNT), taps_2[tap_index]
                )
        store_vector(grad_lines, target_offset + x, add_vectors(add_vectors(sum_0, sum_1), sum_2))


@compile_helper
def _backpropagate_padding(grad_line: Array, layout: PaddingLayout, start: int, stop: int) -> None:
    for padded_column in range(start, stop):
        source_column = layout.column_indices[uintp(padded_column)]
        if source_column >= 0:
            padded_index = uintp(layout.margin - layout.padding + padded_column)
            grad_line[uintp(layout.margin + source_column)] += grad_line[padded_index]


@compile_helper
def _backpropagate_vertical_pass(
    grad_lines: Array,
    taps: Array,
    kernel_size: int,
    filter_pass: Array,
    layout: PaddingLayout,
    grad_strip: Array,
    strip_offset: int,
) -> None:
    filter_count = filter_pass[FILTER_COUNT]
    pitch = grad_lines.shape[1]
    taps_0, taps_1, taps_2 = get_pass_taps(taps, filter_pass)
    for x in range(0, layout.width, LANE_COUNT):
        source_offset = filter_pass[TARGET_LINE] * pitch + layout.margin + x
        # An unused filter slot reads the last valid line, so that the load is in bounds.
        grad_0 = load_vector(grad_lines, source_offset, LANE_COUNT)
        grad_1 = load_vector(grad_lines, source_offset + min(1, filter_count - 1) * pitch, LANE_COUNT)
        grad_2 = load_vector(grad_lines, source_offset + (filter_count - 1) * pitch, LANE_COUNT)
        for tap_index in range(kernel_size):
            target_offset = strip_offset + x + tap_index * grad_strip.shape[1]
            total = add_scaled_vector(load_vector(grad_strip, target_offset, LANE_COUNT), grad_0, taps_0[tap_index])
            if filter_count > 1:
                total = add_scaled_vector(total, grad_1, taps_1[tap_index])
            if filter_count > 2:
                total = add_scaled_vector(total, grad_2, taps_2[tap_index])
            store_vector(grad_strip, target_offset, total)
