"""The Hermite transform, which projects local windows on Gaussian derivatives, and its synthesis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.primitives.banks import FilterTerm, apply_filter_bank
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.options import check_integer, check_padding, check_positive, is_integer
from torchsig.functional.primitives.separable import (
    Padding,
    PaddingMode,
    filter_columns,
    get_min_input_size,
    get_padding_width,
)
from torchsig.functional.tensors import (
    as_float,
    check_images,
    disable_autocast,
    get_float_dtype,
    get_widest_dtype,
    in_blocks,
    narrow_like,
)

Order = int | tuple[int, int] | Sequence[tuple[int, int]]

MAX_ORDER = 64
MIN_SIGMA = 0.25
MAX_SIGMA = 512.0

# The exponent of the Gaussian window in the filters.
_ANALYSIS_WINDOW_POWER = 2
_SYNTHESIS_WINDOW_POWER = 1
# The half-width of the order-0 filter, in units of sigma.
_BASE_RADIUS_FACTOR = 3


class _FilterOptions(NamedTuple):
    """The ``(m, k)`` pairs of a transform, the maximum order along either axis, and the filter half-width."""

    order_pairs: list[tuple[int, int]]
    max_order: int
    radius: int


def hermite_orders(order: Order) -> list[tuple[int, int]]:
    """Expand ``order`` into the list of Hermite coefficients that it selects.

    For example, an ``order`` of 2 expands to (0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2).

    Args:
        order: An integer, which selects all pairs with ``m + k <= order``; one pair ``(m, k)``; or a list of pairs.
            Every order must be from 0 to 64.

    Returns:
        K pairs ``(m, k)``, where m is the order along x and k the order along y, in the order of the coefficients.
    """
    if not isinstance(order, Sequence):
        check_integer(0, MAX_ORDER, order=order)
        return [(total_order - k, k) for total_order in range(order + 1) for k in range(total_order + 1)]
    is_single_pair = len(order) > 0 and is_integer(order[0])
    order_pairs: Sequence[Any] = [order] if is_single_pair else order
    if not order_pairs or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in order_pairs):
        raise InputError(f"order must be an integer, a pair (m, k) or a non-empty list of pairs, got {order!r}.")
    for m, k in order_pairs:
        check_integer(0, MAX_ORDER, m=m, k=k)
    return [(m, k) for m, k in order_pairs]


def compute_hermite_radius(order: int, sigma: float) -> int:
    """Return the half-width at which the filters up to ``order`` are accurate to about four digits."""
    check_positive(sigma=sigma)
    if not MIN_SIGMA <= sigma <= MAX_SIGMA:
        raise InputError(f"sigma must be from {MIN_SIGMA} to {MAX_SIGMA:g} pixels, got {sigma}.")
    support_radius = math.ceil(sigma * (_BASE_RADIUS_FACTOR + math.sqrt(order) / 2))
    # A filter of order n requires n + 1 taps.
    min_radius = (order + 1) // 2
    return max(support_radius, min_radius)


def build_hermite_filters(order: int, sigma: float | Tensor, radius: int, like: Tensor) -> Tensor:
    """Build the analysis filters ``D_n(x) = H_n(x/σ) exp(-x²/σ²) / (σ √π √(2ⁿ n!))`` as ``(order + 1, 2 radius + 1)``.

    The polynomials are orthonormalized under the sampled window, so filters above order 0 sum to zero at any σ. The
    filters are differentiable with respect to ``sigma``, and have the device and precision of ``like``.
    """
    return _build_filters(order, sigma, radius, _ANALYSIS_WINDOW_POWER, like)


def hermite_transform(
    images: Tensor,
    order: Order = 2,
    sigma: float | Tensor = 2.0,
    stride: int = 1,
    padding: Padding = "same",
    padding_mode: PaddingMode = "reflect",
    radius: int | None = None,
) -> Tensor:
    """Compute the Hermite coefficients ``L_{m,k}`` of each channel.

    ``L_{m,k}`` is the cross-correlation of the channel with ``D_m(x) D_k(y)``, where x is the column, y is the row and
    ``H_n`` is the Hermite polynomial of order n::

        D_n(x) = H_n(x/σ) exp(-x²/σ²) / (σ √π √(2ⁿ n!))

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point.
        order: A maximum total order, one pair ``(m, k)`` or a list of pairs. See ``hermite_orders``.
        sigma: The window scale σ in pixels. The filters are derivatives of a Gaussian with standard deviation
            ``sigma / √2``. The result is differentiable with respect to a tensor ``sigma``.
        stride: The distance in pixels between adjacent windows.
        padding: The number of pixels added to each edge, ``"valid"`` or ``"same"``, as in ``Conv2d``. ``"same"``
            supports any stride.
        padding_mode: ``"zeros"``, ``"reflect"``, ``"replicate"`` or ``"circular"``, as in ``Conv2d``.
        radius: The filter half-width in pixels. It is derived from ``sigma`` by default, and is required if ``sigma``
            is a tensor.

    Returns:
        ``(..., C * K, H', W')``, ordered by channel and then by the K pairs of ``hermite_orders(order)``.
    """
    order_pairs, max_order, radius = _resolve_filter_options(order, sigma, stride, radius)
    check_padding(padding, padding_mode)
    kernel_size = 2 * radius + 1
    padding_width = get_padding_width(padding, kernel_size)
    check_images(images, get_min_input_size(kernel_size, padding_width))
    filters = build_hermite_filters(max_order, sigma, radius, images)
    # Each output map is one sum with a single term.
    map_definitions = [((FilterTerm(m, k),),) for m, k in order_pairs]
    coefficients = apply_filter_bank(images, [filters], map_definitions, stride, padding_width, padding_mode)
    return narrow_like(coefficients.flatten(-5, -3), images)


def hermite_synthesis(
    coefficients: Tensor,
    size: tuple[int, int],
    order: Order = 2,
    sigma: float | Tensor = 2.0,
    stride: int = 1,
    padding: Padding = "same",
    radius: int | None = None,
) -> Tensor:
    """Reconstruct images from their Hermite coefficients.

    With G the orthonormal polynomials, v the window and the sums taken over the window positions p, the image is::

        f(x) = Σ_p Σ_{m,k} L_{m,k}(p) G_{m,k}(x - p) v(x - p) / Σ_p v(x - p)

    Args:
        coefficients: ``(..., C * K, H', W')``, as ``hermite_transform`` returns them.
        size: The height and width ``(H, W)`` of the original images.
        order: The ``order`` that was passed to ``hermite_transform``.
        sigma: The ``sigma`` that was passed to ``hermite_transform``.
        stride: The ``stride`` that was passed to ``hermite_transform``.
        padding: The ``padding`` that was passed to ``hermite_transform``.
        radius: The ``radius`` that was passed to ``hermite_transform``. It is required if ``sigma`` is a tensor.

    Returns:
        ``(..., C, H, W)``. Pixels that no window covers are zero.
    """
    order_pairs, max_order, radius = _resolve_filter_options(order, sigma, stride, radius)
    kernel_size = 2 * radius + 1
    padding_width = get_padding_width(padding, kernel_size)
    height, width = size
    row_steps, row_remainder = divmod(height + 2 * padding_width - kernel_size, stride)
    column_steps, column_remainder = divmod(width + 2 * padding_width - kernel_size, stride)
    _check_coefficient_shape(coefficients, len(order_pairs), row_steps + 1, column_steps + 1)
    filters = _build_filters(max_order, sigma, radius, _SYNTHESIS_WINDOW_POWER, coefficients)
    leading_padding = 2 * radius - padding_width

    def apply_transposed_filter(planes: Tensor, m: int, k: int) -> Tensor:
        # Each iteration filters along the columns and then transposes the planes.
        for taps, remainder in ((filters[k], row_remainder), (filters[m], column_remainder)):
            # A transposed correlation inserts zeros between the samples and correlates with the reversed filter.
            upsampled_planes = F.pad(planes.unsqueeze(-2), (0, 0, 0, stride - 1)).flatten(-3, -2)
            trailing_padding = leading_padding + remainder - stride + 1
            planes = filter_columns(F.pad(upsampled_planes, (0, 0, leading_padding, trailing_padding)), taps.flip(0)).mT
        return planes

    def synthesize_block(block: Tensor) -> Tensor:
        terms = []
        for planes, (m, k) in zip(as_float(block).unbind(1), order_pairs, strict=True):
            terms.append(apply_transposed_filter(planes, m, k))
        return sum(terms[1:], start=terms[0])

    with disable_autocast(coefficients):
        unit_coefficients = filters.new_ones(1, *coefficients.shape[-2:])
        window_sum = apply_transposed_filter(unit_coefficients, m=0, k=0)[0]
    channel_count = coefficients.shape[-3] // len(order_pairs)
    images = in_blocks(synthesize_block, coefficients.unflatten(-3, (channel_count, len(order_pairs))))
    return narrow_like(images / torch.where(window_sum > 0, window_sum, 1.0), coefficients)


def _check_coefficient_shape(coefficients: Tensor, pair_count: int, row_count: int, column_count: int) -> None:
    shape = coefficients.shape
    if len(shape) < 3 or shape[-3] % pair_count != 0 or shape[-2:] != (row_count, column_count):
        expected_shape = f"(..., C * {pair_count}, {row_count}, {column_count})"
        raise InputError(f"coefficients must have shape {expected_shape}, got {tuple(shape)}.")


def _resolve_filter_options(order: Order, sigma: float | Tensor, stride: int, radius: int | None) -> _FilterOptions:
    """Validate ``order``, ``sigma``, ``stride`` and ``radius``. A ``radius`` of None is derived from ``sigma``."""
    check_integer(1, stride=stride)
    check_positive(sigma=sigma)
    order_pairs = hermite_orders(order)
    max_order = max([max(m, k) for m, k in order_pairs])
    if radius is None:
        if isinstance(sigma, Tensor):
            raise InputError("radius is required when sigma is a tensor, got radius=None.")
        radius = compute_hermite_radius(max_order, sigma)
    # A filter of order n needs n + 1 taps.
    check_integer((max_order + 1) // 2, radius=radius)
    return _FilterOptions(order_pairs, max_order, radius)


def _build_filters(order: int, sigma: float | Tensor, radius: int, window_power: int, like: Tensor) -> Tensor:
    """Return cached filters if ``sigma`` is a number, and differentiable filters if it is a tensor."""
    if not isinstance(sigma, Tensor):
        return get_constant_tensor(_compute_windowed_polynomials, order, sigma, radius, window_power, like=like)
    dtype = torch.promote_types(get_widest_dtype(like.device), get_float_dtype(like))
    filters: Tensor = _compute_windowed_polynomials(
        order, sigma, radius, window_power, torch, dtype=dtype, device=like.device
    )
    return filters.to(get_float_dtype(like))


def _compute_windowed_polynomials(
    order: int, sigma: Any, radius: int, window_power: int, array_module: Any = np, **arange_options: Any
) -> Any:
    """Return ``G_n v^window_power`` for n up to ``order`` with NumPy or torch. At power 1 the rows are orthonormal."""
    positions = array_module.arange(-radius, radius + 1, **arange_options)
    window = array_module.exp(-0.5 * (positions / sigma) ** 2)
    basis = (window / array_module.linalg.norm(window))[None]
    for _ in range(order):
        vector = positions * basis[-1]
        # Gram–Schmidt runs twice to keep high orders orthogonal.
        for _ in range(2):
            projections = (basis * vector).sum(1)
            vector = vector - (basis * projections[:, None]).sum(0)
        unit_vector = vector / array_module.linalg.norm(vector)
        basis = array_module.concatenate([basis, unit_vector[None]])
    if window_power == _SYNTHESIS_WINDOW_POWER:
        return basis
    normalized_window = basis[0]
    return basis * normalized_window
