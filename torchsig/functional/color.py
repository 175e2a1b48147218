"""Grayscale conversion, and scaling to the 8-bit range that preserves ties between pixels."""

import torch
from torch import Tensor

from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.tensors import as_float, check_images, compute_indicator, requires_gradient

# The luma weights of red, green and blue, multiplied by `LUMA_SCALE`.
INTEGER_LUMA_WEIGHTS = (299, 587, 114)
LUMA_SCALE = 1000
# The relative error of two or three roundings in float32.
_ROUNDING_TOLERANCE = 3e-7
_UINT8_MAX = 255


def compute_scaled_luma(red: Tensor, green: Tensor, blue: Tensor) -> Tensor:
    """Return ``299 red + 587 green + 114 blue``, which is 1000 times the luma and exact for integer values."""
    red_weight, green_weight, blue_weight = INTEGER_LUMA_WEIGHTS
    return (red * red_weight).add_(green, alpha=green_weight).add_(blue, alpha=blue_weight)


def gray(images: Tensor) -> Tensor:
    """Convert RGB images to grayscale as ``0.299 R + 0.587 G + 0.114 B``, without rounding.

    Args:
        images: ``(..., C, H, W)`` with C = 1 or 3, ``uint8`` or floating point. ``uint8`` is scaled to [0, 1].

    Returns:
        ``(..., 1, H, W)`` in float32, or float64 for float64 input. For C = 1 the result is a copy of the input.
    """
    check_images(images, channels=(1, 3))
    if images.shape[-3] == 1:
        return as_float(images).clone()
    red, green, blue = as_float(images).split(1, dim=-3)
    return compute_scaled_luma(red, green, blue) / LUMA_SCALE


def scale_to_8bit_range(images: Tensor) -> Tensor:
    """Scale ``images`` to the range 0 to 255. ``uint8`` input is returned unchanged.

    A scaled value within rounding error of an integer is snapped to it, so an image has the same values, and the same
    ties, as ``uint8``, float32 and float64.
    """
    if images.dtype == torch.uint8:
        return images
    return dispatch_kernel(
        as_float(images),
        _scale_and_snap_with_torch,
        lambda values: _scale_and_snap_values(values, _UINT8_MAX, _ROUNDING_TOLERANCE),
        lambda grad_output, _: grad_output * _UINT8_MAX,
    )


def _scale_and_snap_with_torch(images: Tensor) -> Tensor:
    scaled_images = images * _UINT8_MAX
    detached_images = scaled_images.detach()
    rounded_images = detached_images.round()
    rounding_error = rounded_images - detached_images
    tolerance = rounded_images.abs_().mul_(_ROUNDING_TOLERANCE)
    # Multiplying by an indicator is much faster than `where` on a CPU.
    snapped_images = torch.addcmul(
        detached_images, rounding_error, compute_indicator(torch.ge, tolerance, rounding_error.abs(), inplace=True)
    )
    if requires_gradient(images):
        # Straight-through estimator: the value is `snapped`, and the gradient is that of `scaled`.
        return snapped_images + (scaled_images - detached_images)
    return snapped_images


@register_operator("rounding", "scale_and_snap_values")
def _scale_and_snap_values(values: Tensor, scale: float, tolerance: float) -> Tensor:
    return values.new_empty(values.shape)
