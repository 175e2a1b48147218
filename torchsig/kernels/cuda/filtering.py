"""The two passes of a bank of separable filters. A pass is a table of terms, which Triton unrolls."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cpu.arrays import build_padding_indices, get_pixel_scale
from torchsig.kernels.cuda.launch import create_zero_blocks, launch_kernel, load_planes, locate_block, store_planes

_FIELDS_PER_TERM = 5


class Term(NamedTuple):
    """The signed response of one input of a pass to one filter."""

    input_index: int
    filter_index: int
    sign: int


# For each output of a pass, the terms that it sums.
TermTable = tuple[tuple[Term, ...], ...]


class BankPlan(NamedTuple):
    """The passes of a bank.

    Attributes:
        horizontal_terms: The pass from a plane to its responses to the distinct horizontal filters.
        vertical_terms: The pass from those responses to the parts of all maps.
        map_parts: The indices of each map's parts. A map with two parts is their modulus.
    """

    horizontal_terms: TermTable
    vertical_terms: TermTable
    map_parts: tuple[tuple[int, ...], ...]


@lru_cache(maxsize=64)
def plan_bank(term_fields: tuple[int, ...]) -> BankPlan:
    """Convert the flat list of map index, part index, horizontal filter, vertical filter and sign of each term."""
    response_indices: dict[int, int] = {}
    terms_by_part: dict[tuple[int, int], list[Term]] = {}
    for start in range(0, len(term_fields), _FIELDS_PER_TERM):
        map_index, part_index, horizontal_filter, vertical_filter, sign = term_fields[start : start + _FIELDS_PER_TERM]
        response_index = response_indices.setdefault(horizontal_filter, len(response_indices))
        terms_by_part.setdefault((map_index, part_index), []).append(Term(response_index, vertical_filter, sign))
    parts_by_map: dict[int, list[int]] = {}
    for flat_part_index, (map_index, _) in enumerate(terms_by_part):
        parts_by_map.setdefault(map_index, []).append(flat_part_index)
    return BankPlan(
        horizontal_terms=tuple((Term(0, horizontal_filter, 1),) for horizontal_filter in response_indices),
        vertical_terms=tuple(tuple(terms) for terms in terms_by_part.values()),
        map_parts=tuple(tuple(parts) for parts in parts_by_map.values()),
    )


@lru_cache(maxsize=1024)
def get_padding_indices(length: int, padding: int, padding_mode: str, device: torch.device) -> Tensor:
    """Return ``build_padding_indices`` as int32 on ``device``."""
    return torch.tensor(build_padding_indices(length, padding, padding_mode), dtype=torch.int32, device=device)


def filter_horizontally(
    planes: Tensor, taps: Tensor, plan: BankPlan, row_indices: Tensor, column_indices: Tensor, stride: int
) -> Tensor:
    """Return the responses ``(N, responses, len(row_indices), W')`` of contiguous ``planes`` ``(N, H, W)``.

    ``row_indices`` and ``column_indices`` are the source indices of the padded plane, with -1 for a zero.
    """
    plane_count, height, width = planes.shape
    kernel_size = taps.shape[1]
    output_width = (len(column_indices) - kernel_size) // stride + 1
    responses = taps.new_empty(plane_count, len(plan.horizontal_terms), len(row_indices), output_width)
    launch_kernel(
        _filter_rows,
        responses,
        plane_count,
        len(row_indices) * output_width,
        planes,
        taps,
        row_indices,
        column_indices,
        float(get_pixel_scale(planes)),
        height,
        width,
        output_width,
        stride,
        kernel_size=kernel_size,
        term_table=plan.horizontal_terms,
    )
    return responses


@triton.jit
def _filter_rows(
    responses: tl.tensor,
    pixel_count: tl.tensor,
    planes: tl.tensor,
    taps: tl.tensor,
    row_indices: tl.tensor,
    column_indices: tl.tensor,
    pixel_scale: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    output_width: tl.tensor,
    stride: tl.tensor,
    kernel_size: tl.constexpr,
    term_table: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    plane_index, pixel_indices, is_in_plane = locate_block(pixel_count, block_size)
    source_rows = tl.load(row_indices + pixel_indices // output_width, is_in_plane, other=-1)
    row_starts = planes + (plane_index * height + source_rows) * width
    window_starts = column_indices + pixel_indices % output_width * stride
    sums = create_zero_blocks(len(term_table), block_size)
    for tap_index in range(kernel_size):
        source_columns = tl.load(window_starts + tap_index)
        pixels = tl.load(row_starts + source_columns, (source_rows >= 0) & (source_columns >= 0), other=0)
        sums = accumulate_terms(sums, (pixels * pixel_scale,), taps + tap_index, kernel_size, term_table)
    store_planes(responses + plane_index * len(sums) * pixel_count + pixel_indices, sums, is_in_plane, pixel_count)


@triton.jit
def filter_vertically(
    window_starts: tl.tensor,
    is_in_plane: tl.tensor,
    taps: tl.tensor,
    response_size: tl.tensor,
    width: tl.tensor,
    response_count: tl.constexpr,
    kernel_size: tl.constexpr,
    term_table: tl.constexpr,
    map_parts: tl.constexpr,
    block_size: tl.constexpr,
) -> tl.tuple:
    """Return a tuple of all maps. ``window_starts`` points to the top of each pixel's window in response 0."""
    parts = create_zero_blocks(len(term_table), block_size)
    for tap_index in range(kernel_size):
        inputs = load_planes(window_starts + tap_index * width, is_in_plane, response_size, response_count)
        parts = accumulate_terms(parts, inputs, taps + tap_index, kernel_size, term_table)
    maps = ()
    for map_index in tl.static_range(len(map_parts)):
        values = parts[map_parts[map_index][0]]
        if len(map_parts[map_index]) == 2:
            imaginary = parts[map_parts[map_index][1]]
            values = tl.sqrt_rn(values * values + imaginary * imaginary)
        maps = maps + (values,)
    return maps


@triton.jit
def accumulate_terms(
    sums: tl.tuple, inputs: tl.tuple, taps: tl.tensor, kernel_size: tl.constexpr, term_table: tl.constexpr
) -> tl.tuple:
    """Add one tap of every term to ``sums``. ``taps`` points to that tap of filter 0."""
    updated_sums = ()
    for output_index in tl.static_range(len(term_table)):
        total = sums[output_index]
        for term_index in tl.static_range(len(term_table[output_index])):
            total += _evaluate_term(inputs, taps, kernel_size, term_table[output_index][term_index])
        updated_sums = updated_sums + (total,)
    return updated_sums


@triton.jit
def _evaluate_term(inputs: tl.tuple, taps: tl.tensor, kernel_size: tl.constexpr, term: tl.constexpr) -> tl.tensor:
    return inputs[term.input_index] * (term.sign * tl.load(taps + term.filter_index * kernel_size))
