"""A bank of separable filters, in one horizontal and one vertical pass for each set of filters."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cuda.filtering import (
    BankPlan,
    filter_horizontally,
    filter_vertically,
    get_padding_indices,
    plan_bank,
)
from torchsig.kernels.cuda.launch import launch_kernel, locate_block, store_planes


class FilterSet(NamedTuple):
    """Contiguous ``taps`` ``(F, K)``, and the source indices of the padded rows and columns that their windows read."""

    taps: Tensor
    row_indices: Tensor
    column_indices: Tensor


def apply_filter_bank(
    planes: Tensor, filters: list[Tensor], terms: list[int], stride: int, padding: int, padding_mode: str
) -> Tensor:
    """Return the maps ``(..., S, M, H', W')`` of ``planes`` ``(..., H, W)``."""
    plan = plan_bank(tuple(terms))
    flat_planes = planes.reshape(-1, *planes.shape[-2:]).contiguous()
    kernel_size = max(taps.shape[1] for taps in filters)
    output_size = [(length + 2 * padding - kernel_size) // stride + 1 for length in planes.shape[-2:]]
    maps = filters[0].new_empty(*planes.shape[:-2], len(filters), len(plan.map_parts), *output_size)
    flat_maps = maps.view(len(flat_planes), *maps.shape[-4:])
    for set_index, filter_set in enumerate(prepare_filter_sets(planes, filters, padding, padding_mode)):
        write_maps(flat_maps[:, set_index], flat_planes, filter_set, plan, stride)
    return maps


def prepare_filter_sets(planes: Tensor, filters: list[Tensor], padding: int, padding_mode: str) -> list[FilterSet]:
    """Crop the padded plane for each of ``filters``, so that the windows of all sets have the same centers."""
    row_indices = get_padding_indices(planes.shape[-2], padding, padding_mode, planes.device)
    column_indices = get_padding_indices(planes.shape[-1], padding, padding_mode, planes.device)
    max_kernel_size = max(taps.shape[1] for taps in filters)
    filter_sets = []
    for taps in filters:
        margin = (max_kernel_size - taps.shape[1]) // 2
        cropped_range = slice(margin, -margin or None)
        filter_sets.append(FilterSet(taps.contiguous(), row_indices[cropped_range], column_indices[cropped_range]))
    return filter_sets


def write_maps(maps: Tensor, planes: Tensor, filter_set: FilterSet, plan: BankPlan, stride: int) -> None:
    """Filter ``planes`` ``(N, H, W)`` into ``maps`` ``(N, M, H', W')``, each of whose N items is contiguous."""
    taps, row_indices, column_indices = filter_set
    responses = filter_horizontally(planes, taps, plan, row_indices, column_indices, stride)
    plane_count, _, output_height, output_width = maps.shape
    launch_kernel(
        _filter_columns,
        maps,
        plane_count,
        output_height * output_width,
        responses,
        taps,
        maps.stride(0),
        responses.stride(1),
        output_width,
        stride,
        response_count=responses.shape[1],
        kernel_size=taps.shape[1],
        term_table=plan.vertical_terms,
        map_parts=plan.map_parts,
    )


@triton.jit
def _filter_columns(
    maps: tl.tensor,
    pixel_count: tl.tensor,
    responses: tl.tensor,
    taps: tl.tensor,
    item_stride: tl.tensor,
    response_size: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    response_count: tl.constexpr,
    kernel_size: tl.constexpr,
    term_table: tl.constexpr,
    map_parts: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    plane_index, pixel_indices, is_in_plane = locate_block(pixel_count, block_size)
    window_offsets = pixel_indices // width * stride * width + pixel_indices % width
    window_starts = responses + plane_index * response_count * response_size + window_offsets
    values = filter_vertically(
        window_starts,
        is_in_plane,
        taps,
        response_size,
        width,
        response_count,
        kernel_size,
        term_table,
        map_parts,
        block_size,
    )
    store_planes(maps + plane_index * item_stride + pixel_indices, values, is_in_plane, pixel_count)
