"""Medians computed with sorts and comparisons, which ``torch.compile`` and ONNX export support."""

import torch
from torch import Tensor

from torchsig.functional.tensors import (
    as_float,
    check_images,
    compute_indicator,
    in_blocks,
    narrow_like,
    requires_gradient,
)

# The comparisons retain several block-sized intermediates, which must all fit in the CPU cache.
_BLOCK_BYTES = 1 << 18
# The (row, column) offsets of the other pixels of a 3×3 window from its top-left pixel.
_WINDOW_OFFSETS = ((0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (2, 2))


def median_filter(images: Tensor) -> Tensor:
    """Replace each pixel with the median of its 3×3 neighborhood, which removes salt-and-pepper noise.

    The result is ``median{f[y + i, x + j] : -1 ≤ i, j ≤ 1}`` with replicate padding. The gradient propagates to the
    pixel that is selected as the median.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point. ``uint8`` is scaled to [0, 1].

    Returns:
        Floating-point images ``(..., C, H, W)``.
    """
    check_images(images)

    def filter_block(planes: Tensor) -> Tensor:
        return as_float(compute_median_3x3(_replicate_edges(_replicate_edges(planes, -2), -1)))

    block_element_count = _BLOCK_BYTES // images.element_size()
    return narrow_like(in_blocks(filter_block, images, item_dims=2, block_element_count=block_element_count), images)


def compute_median_3x3(planes: Tensor) -> Tensor:
    """Compute the 3×3 median of ``planes`` ``(..., H, W)`` without padding, as ``(..., H - 2, W - 2)``."""
    if not requires_gradient(planes):
        return _apply_median_network(planes)
    # Gathering each median by its index has a much cheaper backward pass than 18 comparisons.
    height, width = planes.shape[-2:]
    values = as_float(planes.detach())
    medians = _apply_median_network(values)
    # The flat offset of each median from the top-left pixel of its window, which is the default.
    median_offsets = torch.zeros_like(medians)
    for row, column in _WINDOW_OFFSETS:
        candidates = values[..., row : height - 2 + row, column : width - 2 + column]
        is_median = compute_indicator(torch.eq, candidates, medians)
        candidate_offset = median_offsets.new_full((), row * width + column)
        median_offsets = torch.lerp(median_offsets, candidate_offset, is_median.to(median_offsets.dtype))
    pixel_indices = torch.arange(height * width, device=planes.device).view(height, width)
    window_origins = pixel_indices[:-2, :-2]
    median_indices = (window_origins + median_offsets.long()).flatten(-2)
    return planes.flatten(-2).gather(-1, median_indices).view_as(medians)


def border_median(planes: Tensor) -> Tensor:
    """Compute the median of the pixels in the first and last rows and columns of each plane.

    Args:
        planes: ``(..., H, W)`` with H, W ≥ 2.

    Returns:
        ``(..., 1, 1)``: the upper of the two middle values, in the dtype of ``planes``.
    """
    edge_columns = torch.stack([planes[..., 1:-1, 0], planes[..., 1:-1, -1]], dim=-1)
    border = torch.cat([planes[..., 0, :], edge_columns.flatten(-2), planes[..., -1, :]], dim=-1)
    # Among equal pixels, a stable sort selects the same gradient target on every device. ONNX has no stable sort.
    sorted_border = border.sort(stable=True) if requires_gradient(border) else border.sort()
    median_index = border.shape[-1] // 2
    return sorted_border.values[..., median_index, None, None]


def _apply_median_network(planes: Tensor) -> Tensor:
    """Compute the 3×3 median with a network of 18 minimum and maximum operations."""
    # Sort each column of three pixels once, for the three windows that contain it.
    top = planes[..., :-2, :]
    center = planes[..., 1:-1, :]
    bottom = planes[..., 2:, :]
    low = torch.minimum(top, center)
    high = torch.maximum(top, center)
    middle = torch.maximum(low, torch.minimum(high, bottom))
    low = torch.minimum(low, bottom)
    high = torch.maximum(high, bottom)
    # Reduce the three columns of a window to the maximum of `low`, the minimum of `high` and the median of `middle`.
    low = _compute_maximum_of_three(*_get_window_columns(low))
    high = _compute_minimum_of_three(*_get_window_columns(high))
    middle = _compute_median_of_three(*_get_window_columns(middle))
    return _compute_median_of_three(low, middle, high)


def _get_window_columns(planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of ``planes`` at the left, center and right column of each window."""
    left = planes[..., :-2]
    center = planes[..., 1:-1]
    right = planes[..., 2:]
    return left, center, right


def _compute_maximum_of_three(left: Tensor, center: Tensor, right: Tensor) -> Tensor:
    return torch.maximum(torch.maximum(left, center), right)


def _compute_minimum_of_three(left: Tensor, center: Tensor, right: Tensor) -> Tensor:
    return torch.minimum(torch.minimum(left, center), right)


def _compute_median_of_three(left: Tensor, center: Tensor, right: Tensor) -> Tensor:
    return torch.maximum(torch.minimum(left, center), torch.minimum(torch.maximum(left, center), right))


def _replicate_edges(planes: Tensor, dim: int) -> Tensor:
    """Pad both ends of ``dim`` with one replicated element."""
    return torch.cat([planes.narrow(dim, 0, 1), planes, planes.narrow(dim, planes.shape[dim] - 1, 1)], dim)
