"""Region masks. A mask weights the pixels, and pixels of weight zero, the background, have no effect even if NaN."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.tensors import as_float, compute_safe_ratio, get_float_dtype

_SPATIAL_DIMS = (-2, -1)


def check_mask(mask: Tensor | None, images: Tensor) -> Tensor | None:
    """Validate and normalize ``mask``, and expand it to ``(..., 1, H, W)`` with the leading dimensions of ``images``.

    An integer mask becomes boolean, and is true where it is nonzero. Floating-point weights are clamped at zero, and
    scaled to a maximum of 1 in each image. The other functions of this module require a normalized mask.
    """
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a torch.Tensor of shape (..., 1, H, W), got {type(mask).__name__}.")
    expected_shape = (*images.shape[:-3], 1, *images.shape[-2:])
    if mask.shape[-2:] != expected_shape[-2:] or not _is_expandable(mask.shape, expected_shape):
        raise InputError(
            f"Expected a mask of shape {expected_shape} for images of shape {tuple(images.shape)}, "
            f"got {tuple(mask.shape)}."
        )
    if not mask.is_floating_point():
        return mask.bool().expand(expected_shape)
    weights = torch.where(mask > 0, mask, 0).to(get_float_dtype(images))
    return compute_safe_ratio(weights, weights.amax(_SPATIAL_DIMS, keepdim=True)).expand(expected_shape)


def convert_mask_to_weights(mask: Tensor) -> Tensor:
    """Convert a boolean ``mask`` to ``uint8`` zeros and ones. A floating-point ``mask`` is returned unchanged."""
    return mask if mask.is_floating_point() else mask.to(torch.uint8)


def zero_background(images: Tensor, mask: Tensor | None) -> Tensor:
    """Set ``images`` to zero where ``mask`` is zero, preserving their dtype."""
    if mask is None:
        return images
    is_foreground = mask > 0 if mask.is_floating_point() else mask
    if images.is_floating_point():
        # Multiplication is much faster than `where` on a CPU, but it would propagate NaN.
        return torch.where(is_foreground, images, 0)
    return images * is_foreground.to(images.dtype)


def fill_background(images: Tensor, mask: Tensor | None, use_boundary_color: bool = False) -> Tensor:
    """Blend ``images`` by ``mask`` onto the mean color of the foreground, or onto black if ``mask`` is empty.

    With ``use_boundary_color``, only the foreground's boundary pixels are averaged, so that a uniform area along the
    boundary continues into the background.
    """
    if mask is None:
        return images
    pixels = as_float(zero_background(images, mask))
    opacity = mask.to(get_float_dtype(images))
    weights = _compute_boundary_weights(opacity) if use_boundary_color else opacity
    weights = compute_safe_ratio(weights, weights.sum(_SPATIAL_DIMS, keepdim=True))
    mean_color = (pixels * weights).sum(_SPATIAL_DIMS, keepdim=True)
    # A second pass makes the mean of a constant region exact, so that rounding leaves no edge at its boundary.
    mean_color = mean_color + ((pixels - mean_color) * weights).sum(_SPATIAL_DIMS, keepdim=True)
    return torch.lerp(mean_color, pixels, opacity)


def fill_background_same_dtype(images: Tensor, mask: Tensor) -> Tensor:
    """Apply ``fill_background`` with ``mask > 0`` in the dtype of ``images``, so that a resize reads no background."""
    if images.is_floating_point():
        return fill_background(images, mask > 0).to(images.dtype)
    if images.dtype != torch.uint8:
        return fill_background(images.float(), mask > 0).round().to(images.dtype)
    # Photographs are large, and uint8 arithmetic needs a quarter of the memory.
    weights = convert_mask_to_weights(mask > 0)
    foreground = images * weights
    color_sum = foreground.sum(_SPATIAL_DIMS, keepdim=True, dtype=torch.float32)
    pixel_count = weights.sum(_SPATIAL_DIMS, keepdim=True, dtype=torch.float32)
    mean_color = compute_safe_ratio(color_sum, pixel_count).round().byte()
    return foreground + mean_color * (1 - weights)


def pad_background(images: Tensor, mask: Tensor, min_size: int) -> tuple[Tensor, Tensor]:
    """Pad ``images`` and ``mask`` equally at all edges with zeros, until H and W are at least ``min_size``."""
    height, width = images.shape[-2:]
    if height >= min_size and width >= min_size:
        return images, mask
    margin = (min_size - min(height, width) + 1) // 2
    padding = [margin, margin, margin, margin]
    return F.pad(images, padding), F.pad(mask, padding)


def _is_expandable(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    if len(shape) > len(target_shape):
        return False
    trailing_shape = target_shape[len(target_shape) - len(shape) :]
    return all([size == target_size or size == 1 for size, target_size in zip(shape, trailing_shape, strict=True)])


def _compute_boundary_weights(weights: Tensor) -> Tensor:
    """Return the amount by which each weight exceeds the minimum of its four neighbors."""
    padded_weights = F.pad(weights, (1, 1, 1, 1))
    left_neighbors = padded_weights[..., 1:-1, :-2]
    right_neighbors = padded_weights[..., 1:-1, 2:]
    horizontal_min = torch.minimum(left_neighbors, right_neighbors)
    top_neighbors = padded_weights[..., :-2, 1:-1]
    bottom_neighbors = padded_weights[..., 2:, 1:-1]
    vertical_min = torch.minimum(top_neighbors, bottom_neighbors)
    return (weights - torch.minimum(horizontal_min, vertical_min)).relu()
