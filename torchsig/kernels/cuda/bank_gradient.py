"""The backward pass of the filter bank: the transpose of each forward pass, in reverse order."""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cuda.bank import FilterSet, prepare_filter_sets, write_maps
from torchsig.kernels.cuda.filtering import BankPlan, Term, TermTable, accumulate_terms, plan_bank
from torchsig.kernels.cuda.launch import create_zero_blocks, launch_kernel, load_planes, locate_block, store_planes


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
    """Return the gradient of ``apply_filter_bank``. That of a modulus is 0 where its square is below ``threshold``."""
    plan = plan_bank(tuple(terms))
    height, width = planes.shape[-2:]
    flat_planes = planes.reshape(-1, height, width).contiguous()
    grad_maps = grad_output.reshape(len(flat_planes), *grad_output.shape[-4:])
    # Row 0 and column 0 receive the gradient of the zero padding, whose index is -1.
    grad_planes = grad_output.new_zeros(len(flat_planes), 1 + height, 1 + width)
    for set_index, filter_set in enumerate(prepare_filter_sets(planes, filters, padding, padding_mode)):
        taps, row_indices, column_indices = filter_set
        grad_parts = _backpropagate_moduli(grad_maps[:, set_index], threshold, flat_planes, filter_set, plan, stride)
        grad_responses = _apply_transposed_pass(grad_parts, taps, plan.vertical_terms, stride, len(row_indices), dim=2)
        grad_padded_planes = _apply_transposed_pass(
            grad_responses, taps, plan.horizontal_terms, stride, len(column_indices), dim=3
        )
        grad_rows = grad_output.new_zeros(len(flat_planes), len(row_indices), 1 + width)
        grad_rows.index_add_(2, 1 + column_indices, grad_padded_planes[:, 0])
        grad_planes.index_add_(1, 1 + row_indices, grad_rows)
    return grad_planes[:, 1:, 1:].reshape(planes.shape).contiguous()


def _backpropagate_moduli(
    grad_maps: Tensor, threshold: float, planes: Tensor, filter_set: FilterSet, plan: BankPlan, stride: int
) -> Tensor:
    """Return the contiguous gradient of the parts of all maps. The parts are recomputed instead of saved."""
    grad_maps = grad_maps.contiguous()
    part_count = len(plan.vertical_terms)
    if part_count == len(plan.map_parts):
        return grad_maps
    plane_count, _, height, width = grad_maps.shape
    parts = grad_maps.new_empty(plane_count, part_count, height, width)
    linear_plan = plan._replace(map_parts=tuple((part_index,) for part_index in range(part_count)))
    write_maps(parts, planes, filter_set, linear_plan, stride)
    launch_kernel(
        _replace_parts_with_gradients,
        parts,
        plane_count,
        height * width,
        grad_maps,
        threshold,
        part_count=part_count,
        map_parts=plan.map_parts,
    )
    return parts


@triton.jit
def _replace_parts_with_gradients(
    parts: tl.tensor,
    pixel_count: tl.tensor,
    grad_maps: tl.tensor,
    threshold: tl.tensor,
    part_count: tl.constexpr,
    map_parts: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    plane_index, pixel_indices, is_in_plane = locate_block(pixel_count, block_size)
    for map_index in tl.static_range(len(map_parts)):
        map_start = (plane_index * len(map_parts) + map_index) * pixel_count
        gradient = tl.load(grad_maps + map_start + pixel_indices, is_in_plane, other=0.0)
        real_pointers = parts + (plane_index * part_count + map_parts[map_index][0]) * pixel_count + pixel_indices
        if len(map_parts[map_index]) == 2:
            real, imaginary = load_planes(real_pointers, is_in_plane, pixel_count, 2)
            square = real * real + imaginary * imaginary
            factor = tl.where(square < threshold, 0.0, gradient / tl.sqrt_rn(tl.maximum(square, threshold)))
            tl.store(real_pointers + pixel_count, factor * imaginary, is_in_plane)
            gradient = factor * real
        tl.store(real_pointers, gradient, is_in_plane)


def _apply_transposed_pass(
    grad_outputs: Tensor, taps: Tensor, term_table: TermTable, stride: int, input_length: int, dim: int
) -> Tensor:
    """Return the gradient of the inputs of a pass along ``dim``, given ``grad_outputs`` ``(N, outputs, H, W)``."""
    transposed_table = _transpose_terms(term_table)
    plane_count, output_count, height, width = grad_outputs.shape
    input_height, input_width = (input_length, width) if dim == 2 else (height, input_length)
    grad_inputs = taps.new_empty(plane_count, len(transposed_table), input_height, input_width)
    launch_kernel(
        _filter_transposed,
        grad_inputs,
        plane_count,
        input_height * input_width,
        grad_outputs,
        taps,
        height * width,
        input_length,
        grad_outputs.shape[dim],
        width if dim == 2 else 1,
        stride,
        output_count=output_count,
        kernel_size=taps.shape[1],
        term_table=transposed_table,
    )
    return grad_inputs


@lru_cache(maxsize=64)
def _transpose_terms(term_table: TermTable) -> TermTable:
    terms_by_input: dict[int, list[Term]] = {}
    for output_index, terms in enumerate(term_table):
        for input_index, filter_index, sign in terms:
            terms_by_input.setdefault(input_index, []).append(Term(output_index, filter_index, sign))
    return tuple(tuple(terms_by_input[input_index]) for input_index in sorted(terms_by_input))


@triton.jit
def _filter_transposed(
    grad_inputs: tl.tensor,
    pixel_count: tl.tensor,
    grad_outputs: tl.tensor,
    taps: tl.tensor,
    output_size: tl.tensor,
    input_length: tl.tensor,
    output_length: tl.tensor,
    axis_step: tl.tensor,
    stride: tl.tensor,
    output_count: tl.constexpr,
    kernel_size: tl.constexpr,
    term_table: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Treat a plane as ``(outer, length, axis_step)``, and gather from each window that contains a pixel."""
    plane_index, pixel_indices, is_in_plane = locate_block(pixel_count, block_size)
    input_indices = pixel_indices // axis_step % input_length
    line_offsets = pixel_indices // (axis_step * input_length) * output_length * axis_step + pixel_indices % axis_step
    line_starts = grad_outputs + plane_index * output_count * output_size + line_offsets
    sums = create_zero_blocks(len(term_table), block_size)
    for tap_index in range(kernel_size):
        window_starts = input_indices - tap_index
        window_indices = window_starts // stride
        has_window = is_in_plane & (window_starts >= 0) & (window_starts % stride == 0)
        has_window &= window_indices < output_length
        gradients = load_planes(line_starts + window_indices * axis_step, has_window, output_size, output_count)
        sums = accumulate_terms(sums, gradients, taps + tap_index, kernel_size, term_table)
    store_planes(grad_inputs + plane_index * len(sums) * pixel_count + pixel_indices, sums, is_in_plane, pixel_count)
