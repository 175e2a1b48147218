"""The surrogate gradient of a histogram of stencil sign patterns, which relaxes one sign at a time to a sigmoid."""

import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cuda.launch import launch_kernel, locate_block
from torchsig.kernels.cuda.stencils import load_tap, sum_stencil


def compute_flip_gradient(
    grad_bins: Tensor,
    planes: Tensor,
    stencils: Tensor,
    scales: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    margin: int,
) -> Tensor:
    """Return the gradient of ``planes`` if each stencil's sign flips with probability ``sigmoid(-scale * |sum|)``."""
    plane_count, height, width = planes.shape
    stencil_count, tap_count, _ = stencils.shape
    grad_sums = planes.new_empty(plane_count, stencil_count, height, width)
    launch_kernel(
        _backpropagate_sigmoids,
        grad_sums,
        plane_count,
        height * width,
        grad_bins.contiguous(),
        planes.contiguous(),
        stencils,
        scales.contiguous(),
        labels.contiguous(),
        None if weights is None else weights.contiguous(),
        labels[0].numel(),
        margin,
        width,
        *labels.shape[2:],
        grad_bins.shape[-1],
        stencil_count=stencil_count,
        tap_count=tap_count,
    )
    grad_planes = planes.new_empty(planes.shape)
    launch_kernel(
        _apply_transposed_stencils,
        grad_planes,
        plane_count,
        height * width,
        grad_sums,
        stencils,
        stencil_count=stencil_count,
        tap_count=tap_count,
    )
    return grad_planes


@triton.jit
def _backpropagate_sigmoids(
    grad_sums: tl.tensor,
    pixel_count: tl.tensor,
    grad_bins: tl.tensor,
    planes: tl.tensor,
    stencils: tl.tensor,
    scales: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    pattern_count: tl.tensor,
    margin: tl.tensor,
    width: tl.tensor,
    cell_row_count: tl.tensor,
    cell_column_count: tl.tensor,
    cell_height: tl.tensor,
    cell_width: tl.tensor,
    bin_count: tl.tensor,
    stencil_count: tl.constexpr,
    tap_count: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Write the gradient of each stencil's sum at every pixel. It is 0 at a pixel that is in no cell."""
    plane_index, pixel_indices, is_in_plane = locate_block(pixel_count, block_size)
    rows = (pixel_indices - margin) // width
    columns = (pixel_indices - margin) % width
    is_counted = (pixel_indices >= margin) & (rows < cell_row_count * cell_height)
    is_counted &= columns < cell_column_count * cell_width
    cell_indices = (plane_index * cell_row_count + rows // cell_height) * cell_column_count + columns // cell_width
    pattern_indices = (cell_indices * cell_height + rows % cell_height) * cell_width + columns % cell_width
    grad_cells = grad_bins + cell_indices * bin_count
    label_pointers = labels + pattern_indices
    grad_unflipped = tl.load(grad_cells + tl.load(label_pointers, is_counted, other=0), is_counted, other=0.0)
    centers = planes + plane_index * pixel_count + pixel_indices
    for stencil_index in range(stencil_count):
        label_pointers += pattern_count
        grad_flipped = tl.load(grad_cells + tl.load(label_pointers, is_counted, other=0), is_counted, other=0.0)
        scale = tl.load(scales + stencil_index)
        logits = scale * sum_stencil(centers, is_counted, stencils, stencil_index, tap_count)
        odds = tl.exp(-tl.abs(logits))
        slopes = tl.where(logits >= 0, -scale, scale) * odds / ((1 + odds) * (1 + odds))
        if weights is not None:
            slopes *= tl.load(weights + pattern_indices, is_counted, other=0)
        output_start = (plane_index * stencil_count + stencil_index) * pixel_count
        tl.store(grad_sums + output_start + pixel_indices, slopes * (grad_flipped - grad_unflipped), is_in_plane)


@triton.jit
def _apply_transposed_stencils(
    grad_planes: tl.tensor,
    pixel_count: tl.tensor,
    grad_sums: tl.tensor,
    stencils: tl.tensor,
    stencil_count: tl.constexpr,
    tap_count: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    plane_index, pixel_indices, is_in_plane = locate_block(pixel_count, block_size)
    total = tl.zeros([block_size], tl.float32)
    for stencil_index in range(stencil_count):
        grad_plane = grad_sums + (plane_index * stencil_count + stencil_index) * pixel_count
        grad_as_center = tl.load(grad_plane + pixel_indices, is_in_plane, other=0.0)
        for tap_index in tl.static_range(tap_count):
            offset, weight = load_tap(stencils, stencil_index * tap_count + tap_index)
            center_indices = pixel_indices - offset
            is_valid = (center_indices >= 0) & (center_indices < pixel_count)
            total += weight * (tl.load(grad_plane + center_indices, is_valid, other=0.0) - grad_as_center)
    tl.store(grad_planes + plane_index * pixel_count + pixel_indices, total, is_in_plane)
