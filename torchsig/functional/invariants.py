"""Rotation-invariant combinations of Hermite coefficients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.hermite import build_hermite_filters, compute_hermite_radius
from torchsig.functional.primitives.banks import FilterTerm, apply_filter_bank
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.options import check_integer, check_padding
from torchsig.functional.primitives.separable import Padding, PaddingMode, get_min_input_size, get_padding_width
from torchsig.functional.tensors import check_images, narrow_like
from torchsig.types import Array

# The maximum Hermite order of the jet.
_JET_ORDER = 2

# Sums of separable responses to the filters of `build_jet_filters`.
_MEAN_TERMS = (FilterTerm(0, 0),)
_DX_TERMS = (FilterTerm(1, 0),)
_DY_TERMS = (FilterTerm(0, 1),)
_LAPLACIAN_TERMS = (FilterTerm(2, 0), FilterTerm(0, 2))
_AXIAL_SHEAR_TERMS = (FilterTerm(2, 0), FilterTerm(0, 2, sign=-1))
_DIAGONAL_SHEAR_TERMS = (FilterTerm(1, 1),)

# Output maps for `apply_filter_bank`. A map with two sums is their Euclidean norm.
JET_MAPS = ((_DX_TERMS,), (_DY_TERMS,), (_LAPLACIAN_TERMS,), (_AXIAL_SHEAR_TERMS,), (_DIAGONAL_SHEAR_TERMS,))
_INVARIANT_MAPS = (
    (_MEAN_TERMS,),
    (_DX_TERMS, _DY_TERMS),
    (_LAPLACIAN_TERMS,),
    (_AXIAL_SHEAR_TERMS, _DIAGONAL_SHEAR_TERMS),
)


class Jet(NamedTuple):
    """The local jet: Hermite coefficients of orders 1 and 2, grouped by how they transform under a rotation by θ.

    The gradient ``(dx, dy)`` rotates by θ, and ``laplacian`` is invariant. The shear, with the components
    ``axial_shear = (L₂₀ - L₀₂)/√2`` and ``diagonal_shear = L₁₁``, rotates by 2θ.
    """

    dx: Tensor
    dy: Tensor
    laplacian: Tensor
    axial_shear: Tensor
    diagonal_shear: Tensor


def compute_jet(images: Tensor, filters: Tensor) -> Jet:
    """Compute the jet of ``images`` ``(..., H, W)`` with replicate padding. See ``build_jet_filters``."""
    padding_width = filters.shape[1] // 2
    responses = apply_filter_bank(images, [filters], JET_MAPS, 1, padding_width, "replicate")
    return Jet(*responses.squeeze(-4).unbind(-3))


def hermite_invariants(
    images: Tensor,
    sigmas: Sequence[float] | Tensor = (1.5, 3.0, 6.0),
    stride: int = 1,
    padding: Padding = "same",
    padding_mode: PaddingMode = "reflect",
    radii: Sequence[int] | None = None,
) -> Tensor:
    """Compute four maps for each channel and scale whose values are invariant to rotation and reflection.

    In terms of the coefficients L of ``hermite_transform``, the maps are::

        mean = L₀₀      gradient = √(L₁₀² + L₀₁²)      laplacian = (L₂₀ + L₀₂)/√2      shear = √((L₂₀ - L₀₂)²/2 + L₁₁²)

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point.
        sigmas: S window scales in pixels, each like ``sigma`` in ``hermite_transform``. Below about 1.2, the shear
            depends on the orientation.
        stride: The distance in pixels between adjacent windows.
        padding: The number of pixels added to each edge, ``"valid"`` or ``"same"``, as in a ``Conv2d`` whose kernel
            is the widest filter. ``"same"`` supports any stride.
        padding_mode: ``"zeros"``, ``"reflect"``, ``"replicate"`` or ``"circular"``, as in ``Conv2d``.
        radii: The S filter half-widths in pixels. They are derived from ``sigmas`` by default, and are required if
            ``sigmas`` is a tensor.

    Returns:
        ``(..., C * S * 4, H', W')``, ordered by channel, then by scale, then as mean, gradient, laplacian and shear.
    """
    if radii is None:
        if isinstance(sigmas, Tensor):
            raise InputError("radii is required when sigmas is a tensor, got radii=None.")
        radii = [compute_hermite_radius(_JET_ORDER, sigma) for sigma in sigmas]
    if len(sigmas) == 0:
        raise InputError(f"sigmas must have at least one element, got {sigmas!r}.")
    if len(radii) != len(sigmas):
        raise InputError(f"radii must have the same length as sigmas ({len(sigmas)}), got {radii}.")
    check_integer(1, stride=stride, radius=min(radii))
    check_padding(padding, padding_mode)
    kernel_size = 2 * max(radii) + 1
    padding_width = get_padding_width(padding, kernel_size)
    check_images(images, get_min_input_size(kernel_size, padding_width))
    filters = [build_jet_filters(sigmas[scale_index], radius, images) for scale_index, radius in enumerate(radii)]
    invariants = apply_filter_bank(images, filters, _INVARIANT_MAPS, stride, padding_width, padding_mode)
    return narrow_like(invariants.flatten(-5, -3), images)


def build_jet_filters(sigma: float | Tensor, radius: int, like: Tensor) -> Tensor:
    """Build the Hermite filters of orders 0 to 2 as ``(3, 2 radius + 1)``, with order 2 divided by √2."""
    hermite_filters = build_hermite_filters(_JET_ORDER, sigma, radius, like)
    return hermite_filters * get_constant_tensor(_build_order_weights, like=like)


def _build_order_weights() -> Array:
    """Return the factors ``(3, 1)`` of the filters of orders 0, 1 and 2."""
    return np.array([[1], [1], [0.5**0.5]])
