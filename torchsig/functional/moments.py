"""Quaternion moments of a color image on its inscribed disc, and reconstruction of the image from them."""

import math
from collections.abc import Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.fourier import build_circular_dft_matrix
from torchsig.functional.masks import check_mask, fill_background
from torchsig.functional.primitives.bases import get_constant_tensor, specialize_value
from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.options import check_integer
from torchsig.functional.primitives.sampling import Taps, apply_taps, build_bilinear_taps
from torchsig.functional.primitives.separable import resample_planes
from torchsig.functional.radial import RadialBasis, evaluate_radial_basis
from torchsig.functional.tensors import (
    BLOCK_ELEMENT_COUNT,
    as_float,
    check_images,
    compute_exact_matmul,
    compute_safe_sqrt,
    in_blocks,
    narrow_like,
)
from torchsig.types import Array

MAX_MOMENT_ORDER = 400
MAX_RECONSTRUCTION_SIZE = 4096

# The sampling kernel processes four planes at a time, so a block of four images uses every SIMD lane.
_SIMD_LANE_COUNT = 4
_MAX_BLOCK_ELEMENT_COUNT = 8 * BLOCK_ELEMENT_COUNT
# The polar grid of a reconstruction is dense enough for linear interpolation to resolve the maximum orders.
_BASE_SYNTHESIS_NODE_COUNT = 256
_SYNTHESIS_RADII_PER_ORDER = 3
_SYNTHESIS_ANGLES_PER_ORDER = 8
# The target diameter of the resampled disc, and the limits of the resampling.
_PIXELS_PER_ORDER = 3
_MAX_UPSAMPLING_FACTOR = 3
_MIN_DOWNSAMPLED_SIZE = 256
_LANCZOS_LOBE_COUNT = 3


def check_moment_options(radial_order: int, angular_order: int, basis: str) -> None:
    """Raise ``InputError`` if ``basis`` is unknown or an order is not an integer from 0 to ``MAX_MOMENT_ORDER``."""
    if basis not in get_args(RadialBasis):
        raise InputError(f"basis must be one of {', '.join(get_args(RadialBasis))}, got {basis!r}.")
    check_integer(0, MAX_MOMENT_ORDER, radial_order=radial_order, angular_order=angular_order)


def quaternion_moments(
    images: Tensor, radial_order: int, angular_order: int, basis: RadialBasis = "legendre", mask: Tensor | None = None
) -> Tensor:
    """Compute the quaternion moments of color images on the inscribed unit disc.

    With ``f = R i + G j + B k``, ``μ = (i + j + k)/√3`` and θ measured from the column axis toward the row axis::

        Q[n, m] = (1/2π) ∬ f(r, θ) S_n(r) exp(-μmθ) r dr dθ

    A grayscale image is treated as R = G = B. The modulus ``|Q|`` is invariant to rotation.

    Args:
        images: ``(..., C, H, W)`` with C = 1 or 3, ``uint8`` or floating point.
        radial_order: The maximum n, written p below. From 0 to 400.
        angular_order: The maximum ``|m|``, written q below. From 0 to 400.
        basis: The radial functions S: ``legendre``, ``fourier_mellin``, ``zernike`` or ``shifted_legendre``.
            Zernike moments are zero unless ``n - |m|`` is even and non-negative.
        mask: ``(..., 1, H, W)`` booleans or weights. Pixels outside the region are filled with its mean color.

    Returns:
        ``(..., p + 1, 2q + 1, 4)``: n from 0 to p, m from -q to q, and the real, i, j and k components.
    """
    check_moment_options(radial_order, angular_order, basis)
    check_images(images, min_side=2, channels=(1, 3))
    output_shape = (*images.shape[:-3], radial_order + 1, 2 * angular_order + 1, 4)
    moments = run_size_specific(
        _compute_moments,
        output_shape,
        images,
        mask=check_mask(mask, images),
        radial_order=radial_order,
        angular_order=angular_order,
        basis=basis,
    )
    return narrow_like(moments, images)


def _compute_moments(
    images: Tensor, mask: Tensor | None, radial_order: int, angular_order: int, basis: RadialBasis
) -> Tensor:
    def compute_block_moments(block: Tensor, block_mask: Tensor | None = None) -> Tensor:
        resampled_block = _resample_for_order(fill_background(block, block_mask), max(radial_order, angular_order))
        height, width = resampled_block.shape[-2:]
        radius_count, angle_count = _count_quadrature_nodes(min(height, width), radial_order, angular_order)
        polar_samples = apply_taps(resampled_block, _build_quadrature_taps, height, width, radius_count, angle_count)
        return _integrate_moments(polar_samples, radial_order, angular_order, basis)

    values_per_image = images.shape[-3] * images.shape[-2] * images.shape[-1]
    block_element_count = max(BLOCK_ELEMENT_COUNT, min(_SIMD_LANE_COUNT * values_per_image, _MAX_BLOCK_ELEMENT_COUNT))
    return in_blocks(compute_block_moments, images, block_element_count=block_element_count, mask=mask)


def quaternion_modulus(quaternions: Tensor) -> Tensor:
    """Compute the modulus ``|Q| = √(a² + b² + c² + d²)`` of quaternions ``Q = a + b i + c j + d k``.

    Args:
        quaternions: ``(..., 4)``, such as the result of ``quaternion_moments``.

    Returns:
        The moduli ``(...)``. The gradient is zero where the modulus is zero.
    """
    return narrow_like(compute_safe_sqrt(as_float(quaternions).square().sum(-1)), quaternions)


def reconstruct_from_moments(moments: Tensor, size: int | tuple[int, int], basis: RadialBasis = "legendre") -> Tensor:
    """Reconstruct images on the inscribed disc as ``f(r, θ) ≈ Σ Q[n, m] S_n(r) exp(+μmθ)``.

    The Legendre functions are unbounded at the center, so r is clamped to at least half a pixel.

    Args:
        moments: ``(..., p + 1, 2q + 1, 4)``, as ``quaternion_moments`` returns them.
        size: The output size ``(H, W)``, or one integer for a square. Each dimension is from 2 to 4096.
        basis: The ``basis`` that was passed to ``quaternion_moments``.

    Returns:
        RGB images ``(..., 3, H, W)``, not clipped to [0, 1]. Pixels outside the disc are zero.
    """
    if moments.ndim < 3 or moments.shape[-1] != 4 or moments.shape[-2] % 2 == 0:
        raise InputError(f"moments must have shape (..., p + 1, 2q + 1, 4), got {tuple(moments.shape)}.")
    radial_order = specialize_value(moments.shape[-3] - 1)
    angular_order = specialize_value(moments.shape[-2] // 2)
    check_moment_options(radial_order, angular_order, basis)
    height, width = size if isinstance(size, Sequence) else (size, size)
    check_integer(2, MAX_RECONSTRUCTION_SIZE, height=height, width=width)
    diameter = min(height, width)
    radius_count = _BASE_SYNTHESIS_NODE_COUNT + _SYNTHESIS_RADII_PER_ORDER * radial_order
    angle_count = _BASE_SYNTHESIS_NODE_COUNT + _SYNTHESIS_ANGLES_PER_ORDER * angular_order

    def reconstruct_block(block: Tensor) -> Tensor:
        block = as_float(block)
        coefficients = _convert_to_real_coefficients(block, angular_order)
        radial_matrices = get_constant_tensor(
            _build_synthesis_matrices, basis, radial_order, angular_order, radius_count, diameter, like=block
        )
        harmonics = _apply_radial_matrices(basis, radial_matrices, coefficients)
        angular_dft = get_constant_tensor(build_circular_dft_matrix, angular_order, angle_count, like=block)
        polar_samples = compute_exact_matmul(angular_dft.T, harmonics.movedim(0, 2).flatten(0, 1).flatten(1))
        polar_images = polar_samples.unflatten(1, (radius_count, -1, 3)).permute(2, 3, 0, 1)
        images = apply_taps(polar_images, _build_cartesian_taps, height, width, radius_count, angle_count)
        return images * get_constant_tensor(inscribed_disc, height, width, like=block)

    return narrow_like(in_blocks(reconstruct_block, moments), moments)


def inscribed_disc(height: int, width: int) -> Array:
    """Return the mask of the disc on which the moments are computed.

    Args:
        height: The image height in pixels.
        width: The image width in pixels.

    Returns:
        A boolean NumPy array ``(height, width)`` that is true where the pixel center is on the inscribed disc.
    """
    radii, _angle_fractions = _compute_polar_coordinates(height, width)
    return radii <= 1


def _integrate_moments(polar_samples: Tensor, radial_order: int, angular_order: int, basis: RadialBasis) -> Tensor:
    """Integrate quadrature samples ``(N, C, angles, radii)`` into moments ``(N, p + 1, 2q + 1, 4)``."""
    angle_count, radius_count = polar_samples.shape[-2:]
    angular_dft = get_constant_tensor(build_circular_dft_matrix, angular_order, angle_count, like=polar_samples)
    harmonics = compute_exact_matmul(angular_dft, polar_samples.flatten(0, 1)).movedim(0, -1)
    radial_matrices = get_constant_tensor(
        _build_analysis_matrices, basis, radial_order, angular_order, radius_count, angle_count, like=polar_samples
    )
    harmonics = harmonics.reshape(2, angular_order + 1, radius_count, -1).movedim(2, 0)
    coefficients = _apply_radial_matrices(basis, radial_matrices, harmonics)
    rgb_coefficients = coefficients.unflatten(-1, polar_samples.shape[:2]).expand(-1, -1, -1, -1, 3)
    cosine_terms, sine_terms = rgb_coefficients.movedim(3, 0).unbind(2)
    # A color is a pure quaternion, so its real component is zero.
    cosine_terms = F.pad(cosine_terms, (1, 0))
    sine_terms = _multiply_by_mu(F.pad(sine_terms, (1, 0)))
    nonpositive_orders = cosine_terms + sine_terms
    negative_orders = nonpositive_orders[:, :, 1:].flip(2)
    nonnegative_orders = cosine_terms - sine_terms
    return torch.cat([negative_orders, nonnegative_orders], dim=2)


def _convert_to_real_coefficients(moments: Tensor, angular_order: int) -> Tensor:
    """Convert ``moments`` ``(N, p + 1, 2q + 1, 4)`` to RGB cosine and sine coefficients ``(p + 1, 2, q + 1, 3 N)``."""
    positive_orders = moments[:, :, angular_order:]
    # `positive_orders` includes m = 0, so the corresponding element of `negative_orders` is zero.
    zero_order_padding = torch.zeros_like(moments[:, :, :1])
    mirrored_orders = moments[:, :, :angular_order].flip(2)
    negative_orders = torch.cat([zero_order_padding, mirrored_orders], dim=2)
    cosine_terms = positive_orders + negative_orders
    sine_terms = _multiply_by_mu(positive_orders - negative_orders)
    quaternion_coefficients = torch.stack([cosine_terms, sine_terms], dim=2)
    rgb_coefficients = quaternion_coefficients[..., 1:]
    return rgb_coefficients.movedim(0, -2).flatten(-2)


def _count_quadrature_nodes(diameter: int, radial_order: int, angular_order: int) -> tuple[int, int]:
    """Return the numbers of radii and angles that integrate the basis times frequencies up to √½ cycles per pixel."""
    # 9/16 is an upper bound of π √½ / 4, the node count per pixel of diameter for that frequency.
    image_node_count = diameter * 9 // 16
    guard_node_count = 2
    radius_count = image_node_count + radial_order + guard_node_count
    # With a multiple of four, the grid is symmetric under reflections and rotations by 90°.
    angle_count = 4 * (image_node_count + angular_order // 2 + guard_node_count)
    return radius_count, angle_count


def _resample_for_order(images: Tensor, order: int) -> Tensor:
    """Resample the inscribed square of ``images`` if its resolution is too low or needlessly high for ``order``."""
    height, width = images.shape[-2:]
    diameter = specialize_value(min(height, width))
    required_size = _PIXELS_PER_ORDER * order
    if diameter < required_size:
        # Upsampling preserves detail that bilinear sampling would blur.
        output_size = min(required_size, _MAX_UPSAMPLING_FACTOR * diameter)
    else:
        # Downsampling bounds the size of the polar grid. A factor of up to 3/2 is skipped.
        output_size = max(_MIN_DOWNSAMPLED_SIZE, required_size)
        if 2 * diameter <= 3 * output_size:
            return images
    images = as_float(images)
    vertical_matrix = get_constant_tensor(_build_lanczos_matrix, height, diameter, output_size, like=images)
    horizontal_matrix = get_constant_tensor(_build_lanczos_matrix, width, diameter, output_size, like=images)
    return resample_planes(images, vertical_matrix, horizontal_matrix)


def _build_lanczos_matrix(input_size: int, crop_size: int, output_size: int) -> Array:
    """Build the matrix that resamples the central ``crop_size`` of ``input_size`` pixels to ``output_size`` pixels."""
    centers = (np.arange(output_size) - (output_size - 1) / 2) * crop_size / output_size + (input_size - 1) / 2
    distance = (np.arange(input_size) - centers[:, None]) * min(1, output_size / crop_size)
    weights: Array = (
        np.sinc(distance) * np.sinc(distance / _LANCZOS_LOBE_COUNT) * (np.abs(distance) < _LANCZOS_LOBE_COUNT)
    )
    weights /= weights.sum(1, keepdims=True)
    return weights


def _apply_radial_matrices(basis: RadialBasis, matrices: Tensor, values: Tensor) -> Tensor:
    """Multiply ``matrices`` ``(1 or q + 1, outputs, inputs)`` by ``values`` ``(inputs, 2, q + 1, planes)``."""
    if basis != "zernike":
        shared_matrix = matrices[0]
        return compute_exact_matmul(shared_matrix, values.flatten(1)).view(-1, *values.shape[1:])
    products = compute_exact_matmul(matrices, values.movedim(2, 0).flatten(2))
    return torch.unflatten(products, 2, (2, -1)).movedim(0, 2)


def _multiply_by_mu(quaternions: Tensor) -> Tensor:
    """Right-multiply ``quaternions`` ``(..., 4)`` by ``μ = (i + j + k)/√3``."""
    real, i, j, k = quaternions.unbind(-1)
    return torch.stack([-(i + j + k), real + j - k, real + k - i, real + i - j], dim=-1) / math.sqrt(3)


def _compute_gauss_legendre_rule(node_count: int) -> tuple[Array, Array]:
    """Return the nodes and weights of Gauss–Legendre quadrature on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return (nodes + 1) / 2, weights / 2


def _build_analysis_matrices(
    basis: RadialBasis, radial_order: int, angular_order: int, radius_count: int, angle_count: int
) -> Array:
    """Evaluate the radial basis at the quadrature radii, multiplied by the quadrature weights."""
    radii, weights = _compute_gauss_legendre_rule(radius_count)
    matrices = evaluate_radial_basis(basis, radial_order, angular_order, radii)
    matrices *= radii * weights / angle_count
    return matrices


def _build_quadrature_taps(height: int, width: int, radius_count: int, angle_count: int) -> Taps:
    """Build taps that sample the disc at equally spaced angles and Gauss–Legendre radii, as ``(angles, radii)``."""
    radii, _weights = _compute_gauss_legendre_rule(radius_count)
    angles = np.arange(angle_count) * (2 * np.pi / angle_count)
    diameter = min(height, width)
    rows = np.outer(np.sin(angles), radii) * diameter / 2 + (height - 1) / 2
    columns = np.outer(np.cos(angles), radii) * diameter / 2 + (width - 1) / 2
    return build_bilinear_taps(np.clip(rows, 0, height - 1), np.clip(columns, 0, width - 1), height, width)


def _compute_polar_coordinates(height: int, width: int) -> tuple[Array, Array]:
    """Return each pixel's radius on the unit disc, and its angle as a fraction of 2π."""
    rows = np.arange(height)[:, None] - (height - 1) / 2
    columns = np.arange(width) - (width - 1) / 2
    radii = np.hypot(rows, columns) * 2 / min(height, width)
    angle_fractions = np.arctan2(rows, columns) / (2 * np.pi) % 1
    return radii, angle_fractions


def _build_synthesis_matrices(
    basis: RadialBasis, radial_order: int, angular_order: int, radius_count: int, diameter: int
) -> Array:
    """Evaluate the radial basis from half a pixel to r = 1, on nodes clustered at both ends like polynomial zeros."""
    radii = (1 + (diameter - 1) * np.sin(np.linspace(0, np.pi / 2, radius_count)) ** 2) / diameter
    return evaluate_radial_basis(basis, radial_order, angular_order, radii).swapaxes(1, 2)


def _build_cartesian_taps(height: int, width: int, radius_count: int, angle_count: int) -> Taps:
    """Build taps that interpolate the polar grid of ``_build_synthesis_matrices`` at each pixel."""
    radii, angle_fractions = _compute_polar_coordinates(height, width)
    diameter = min(height, width)
    squared_sines = np.clip((radii * diameter - 1) / (diameter - 1), 0, 1)
    radius_positions = np.arcsin(np.sqrt(squared_sines)) * 2 / np.pi * (radius_count - 1)
    return build_bilinear_taps(
        angle_fractions * angle_count, radius_positions, angle_count, radius_count, is_periodic=True
    )
