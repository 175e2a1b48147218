"""The size and shape of a region, named and defined as in scikit-image's ``regionprops``."""

import math
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.masks import check_mask
from torchsig.functional.primitives.bases import get_constant_tensor
from torchsig.functional.primitives.counting import compute_histogram
from torchsig.functional.region_hull import compute_feret_diameter, compute_hull_spans, compute_row_spans
from torchsig.functional.region_masks import binarize_mask, find_edge_pixels
from torchsig.functional.tensors import (
    compute_exact_matmul,
    compute_safe_ratio,
    compute_safe_sqrt,
    get_float_dtype,
    get_widest_dtype,
    in_blocks,
    modulus,
    narrow_like,
)
from torchsig.types import Array

_HU_MOMENT_NAMES = tuple(f"moments_hu-{index}" for index in range(7))
SHAPE_PROPERTY_NAMES = (
    "area",
    "perimeter",
    "perimeter_crofton",
    "eccentricity",
    "axis_major_length",
    "axis_minor_length",
    "orientation",
    "equivalent_diameter_area",
    "extent",
    "bbox_height",
    "bbox_width",
    "area_bbox",
    "area_convex",
    "solidity",
    "feret_diameter_max",
    "euler_number",
    "form_factor",
    *_HU_MOMENT_NAMES,
)
SHAPE_BLOCK_ELEMENT_COUNT = 1 << 18
# An edge pixel has 0 to 4 edge pixels among its 4-neighbors, and 0 to 4 among its diagonal neighbors.
_NEIGHBOR_COUNT_BASE = 5
_QUAD_PATTERN_COUNT = 16


def compute_shape_properties(mask: Tensor) -> Tensor:
    """Compute 24 properties of a region, in pixels. An empty region produces zeros.

    The properties, in order, are::

        area, perimeter, perimeter_crofton, eccentricity, axis_major_length, axis_minor_length, orientation,
        equivalent_diameter_area, extent, bbox_height, bbox_width, area_bbox, area_convex, solidity,
        feret_diameter_max, euler_number, form_factor, moments_hu-0 to moments_hu-6

    They equal those of scikit-image's ``regionprops``, which lacks three: ``bbox_height`` and ``bbox_width`` are the
    size of the bounding box, and ``form_factor`` is CellProfiler's ``4π area / perimeter²``, or 0 for a zero perimeter.

    Args:
        mask: ``(..., 1, H, W)`` booleans or weights. The area, the ellipse and Hu's moments are weighted, and are
            differentiable. The other properties are those of the pixels with at least half of the maximum weight.

    Returns:
        ``(..., 24)``.
    """
    if mask.ndim < 3 or mask.shape[-3] != 1:
        raise InputError(f"mask must have the shape (..., 1, H, W), got {tuple(mask.shape)}.")
    checked_mask = cast(Tensor, check_mask(mask, mask))
    compute_block = partial(compute_batch_properties, dtype=get_float_dtype(mask))
    return narrow_like(in_blocks(compute_block, checked_mask, block_element_count=SHAPE_BLOCK_ELEMENT_COUNT), mask)


def compute_batch_properties(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute the properties of a normalized ``mask`` ``(N, 1, H, W)``, and return them as ``dtype``."""
    foreground = binarize_mask(mask[:, 0])
    weights = (mask[:, 0] if mask.is_floating_point() else foreground).to(get_widest_dtype(mask.device))
    properties = _compute_moment_properties(weights, dtype) | _compute_outline_properties(foreground, weights.dtype)
    return torch.stack([properties[name].to(dtype) for name in SHAPE_PROPERTY_NAMES], dim=-1)


def _compute_moment_properties(weights: Tensor, angle_dtype: torch.dtype) -> dict[str, Tensor]:
    row_sums = weights.sum(2)
    area = row_sums.sum(1)
    # The maximum of a normalized mask is 1, so this changes only the area of an empty region.
    divisor = torch.where(area > 0, area, 1)
    row_powers = _compute_coordinate_powers(row_sums, divisor)
    column_powers = _compute_coordinate_powers(weights.sum(1), divisor)
    # `raw[p, q]` is the sum of rowᵖ columnᵠ. The coordinates are integers, so a symmetric region has exact ties.
    raw = compute_exact_matmul(compute_exact_matmul(row_powers, weights), column_powers.mT).permute(1, 2, 0)
    row_variance = (raw[2, 0] * area - raw[1, 0].square()) / divisor.square()
    column_variance = (raw[0, 2] * area - raw[0, 1].square()) / divisor.square()
    covariance = (raw[1, 1] * area - raw[1, 0] * raw[0, 1]) / divisor.square()

    variance_sum = row_variance + column_variance
    variance_difference = row_variance - column_variance
    eigenvalue_gap = modulus(variance_difference, 2 * covariance)
    major_variance = (variance_sum + eigenvalue_gap) / 2
    minor_variance = (variance_sum - eigenvalue_gap) / 2
    # ONNX Runtime has no arctangent in float64.
    orientation = _compute_orientation(variance_difference.to(angle_dtype), covariance.to(angle_dtype))
    hu_moments = _compute_hu_moments(
        variance_sum / divisor,
        variance_difference / divisor,
        covariance / divisor,
        _compute_third_moments(raw, divisor),
    )
    return {
        "area": area,
        "eccentricity": compute_safe_sqrt(compute_safe_ratio(eigenvalue_gap, major_variance)),
        "axis_major_length": 4 * compute_safe_sqrt(major_variance.relu()),
        "axis_minor_length": 4 * compute_safe_sqrt(minor_variance.relu()),
        "orientation": torch.where(area > 0, orientation, 0),
        "equivalent_diameter_area": compute_safe_sqrt(4 / math.pi * area),
        **dict(zip(_HU_MOMENT_NAMES, hu_moments, strict=True)),
    }


def _compute_coordinate_powers(projections: Tensor, area: Tensor) -> Tensor:
    """Return the powers 0 to 3 ``(N, 4, L)`` of the coordinates relative to the pixel nearest to the centroid."""
    coordinates = torch.arange(projections.shape[1], dtype=projections.dtype, device=projections.device)
    origins = ((projections * coordinates).sum(1) / area).detach().round()
    offsets = coordinates - origins[:, None]
    squares = offsets.square()
    return torch.stack([torch.ones_like(offsets), offsets, squares, squares * offsets], dim=1)


def _compute_orientation(variance_difference: Tensor, covariance: Tensor) -> Tensor:
    """Return the angle from the row axis to the major axis, with scikit-image's value if the variances are equal."""
    is_tie = variance_difference == 0
    angles = (2 * covariance / torch.where(is_tie, 1, variance_difference)).atan() / 2
    # Unlike `atan2`, this gives π/2 for a horizontal axis whatever the sign of a zero covariance.
    covariance_signs = 1 - 2 * (covariance < 0).to(angles.dtype)
    quarter_turns = (variance_difference < 0) * covariance_signs
    tie_signs = 2 * (covariance > 0).to(angles.dtype) - 1
    return torch.where(is_tie, tie_signs * (math.pi / 4), angles + quarter_turns * (math.pi / 2))


def _compute_third_moments(raw: Tensor, area: Tensor) -> list[Tensor]:
    """Return the normalized central moments η₃₀, η₂₁, η₁₂ and η₀₃."""
    # The centroid, relative to the origin of the moments in `raw`.
    row, column = raw[1, 0] / area, raw[0, 1] / area
    central_moments = [
        raw[3, 0] - 3 * row * raw[2, 0] + 2 * row.square() * raw[1, 0],
        raw[2, 1] - 2 * row * raw[1, 1] - column * raw[2, 0] + 2 * row.square() * raw[0, 1],
        raw[1, 2] - 2 * column * raw[1, 1] - row * raw[0, 2] + 2 * column.square() * raw[1, 0],
        raw[0, 3] - 3 * column * raw[0, 2] + 2 * column.square() * raw[0, 1],
    ]
    normalization = area**2.5
    return [moment / normalization for moment in central_moments]


def _compute_hu_moments(trace: Tensor, difference: Tensor, eta_11: Tensor, third_moments: list[Tensor]) -> list[Tensor]:
    """Return the invariants of Hu (1962), where ``trace`` is η₂₀ + η₀₂ and ``difference`` is η₂₀ - η₀₂."""
    eta_30, eta_21, eta_12, eta_03 = third_moments
    # These are the real and imaginary parts of the complex moments c₃₀ and c₂₁, and of the square and cube of c₂₁.
    c30_real, c30_imaginary = eta_30 - 3 * eta_12, 3 * eta_21 - eta_03
    c21_real, c21_imaginary = eta_30 + eta_12, eta_21 + eta_03
    square_real = c21_real.square() - c21_imaginary.square()
    square_imaginary = 2 * c21_real * c21_imaginary
    cube_real = square_real * c21_real - square_imaginary * c21_imaginary
    cube_imaginary = square_real * c21_imaginary + square_imaginary * c21_real
    return [
        trace,
        difference.square() + 4 * eta_11.square(),
        c30_real.square() + c30_imaginary.square(),
        c21_real.square() + c21_imaginary.square(),
        c30_real * cube_real + c30_imaginary * cube_imaginary,
        difference * square_real + 2 * eta_11 * square_imaginary,
        c30_imaginary * cube_real - c30_real * cube_imaginary,
    ]


def _compute_outline_properties(foreground: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    spans = compute_row_spans(foreground.float())
    hull_spans = compute_hull_spans(spans)
    convex_area = hull_spans.compute_lengths().to(dtype).sum(1)
    is_row_occupied = spans.last >= 0
    rows = torch.arange(foreground.shape[1], device=foreground.device)
    row_end = torch.where(is_row_occupied, rows + 1, 0).amax(1)
    row_start = torch.where(is_row_occupied, rows, foreground.shape[1]).amin(1)
    box_height = (row_end - row_start).clamp_min(0).to(dtype)
    box_width = (spans.last.amax(1) - spans.first.amin(1) + 1).clamp_min(0).to(dtype)
    box_area = box_height * box_width

    quad_counts = _count_quad_patterns(foreground).to(dtype)
    quad_weights = get_constant_tensor(_build_quad_weights, like=quad_counts)
    pixel_count, crofton_perimeter, euler_number = (quad_counts[:, None] * quad_weights).sum(-1).unbind(1)
    edge_counts = _count_edge_patterns(foreground).to(dtype)
    perimeter = (edge_counts * get_constant_tensor(_build_perimeter_weights, like=edge_counts)).sum(-1)
    return {
        "perimeter": perimeter,
        "perimeter_crofton": crofton_perimeter,
        "extent": compute_safe_ratio(pixel_count, box_area),
        "bbox_height": box_height,
        "bbox_width": box_width,
        "area_bbox": box_area,
        "area_convex": convex_area,
        "solidity": compute_safe_ratio(pixel_count, convex_area),
        "feret_diameter_max": compute_feret_diameter(hull_spans).to(dtype),
        "euler_number": euler_number,
        "form_factor": compute_safe_ratio(4 * math.pi * pixel_count, perimeter.square()),
    }


def _count_quad_patterns(foreground: Tensor) -> Tensor:
    """Count the 2×2 patterns ``(N, 16)``, whose bits 0 to 3 are the top left, top right, bottom left, bottom right."""
    pitch = foreground.shape[2] + 1
    # In the flattened plane, one column of zeros is the margin of both adjacent rows.
    pixels = F.pad(foreground, (1, 0, 1, 2)).flatten(1)
    pairs = pixels[:, :-1] + 2 * pixels[:, 1:]
    patterns = pairs[:, :-pitch] + 4 * pairs[:, pitch:]
    return compute_histogram(patterns[:, None], _QUAD_PATTERN_COUNT)


def _build_quad_weights() -> Array:
    """Return each 2×2 pattern's contribution ``(3, 16)`` to the area, Crofton's perimeter and the Euler number."""
    top_left, top_right, bottom_left, bottom_right = (np.arange(_QUAD_PATTERN_COUNT) >> np.arange(4)[:, None]) & 1
    pixel_counts = top_left + top_right + bottom_left + bottom_right
    # Crofton's formula averages the boundary crossings of lines in four directions. Diagonal lines are 1/√2 apart.
    axial_crossings = (top_left ^ top_right) + (top_left ^ bottom_left)
    diagonal_crossings = (top_left ^ bottom_right) + (top_right ^ bottom_left)
    crofton_lengths = math.pi / 8 * (axial_crossings + diagonal_crossings / math.sqrt(2))
    # Gray's formula for 8-connected regions.
    is_diagonal_pair = (pixel_counts == 2) & (top_left == bottom_right)
    euler_increments = (pixel_counts == 1) / 4 - (pixel_counts == 3) / 4 - is_diagonal_pair / 2
    return np.stack([pixel_counts / 4, crofton_lengths, euler_increments])


def _count_edge_patterns(foreground: Tensor) -> Tensor:
    """Count the edge pixels ``(N, 25)`` by their numbers of diagonal and of 4-connected edge neighbors."""
    height, width = foreground.shape[1:]
    pitch = width + 1
    edge = F.pad(find_edge_pixels(foreground), (1, 0, 1, 2)).flatten(1)
    centers = edge[:, 1:-1]
    horizontal_counts = edge[:, :-2] + edge[:, 2:]
    above, middle, below = [slice(start, start + height * pitch) for start in (0, pitch, 2 * pitch)]
    axial_counts = horizontal_counts[:, middle] + centers[:, above] + centers[:, below]
    diagonal_counts = horizontal_counts[:, above] + horizontal_counts[:, below]
    # A pixel that is not on the edge gets the pattern of an isolated pixel, which has no length.
    patterns = (diagonal_counts * _NEIGHBOR_COUNT_BASE + axial_counts) * centers[:, middle]
    return compute_histogram(patterns[:, None], _NEIGHBOR_COUNT_BASE**2)


def _build_perimeter_weights() -> Array:
    """Return the boundary length of each pattern of ``_count_edge_patterns``, after Benkrid and Crookes."""
    lengths = np.zeros((_NEIGHBOR_COUNT_BASE, _NEIGHBOR_COUNT_BASE))
    lengths[:3, 2:4] = 1
    lengths[2, 0] = lengths[3, 1] = math.sqrt(2)
    lengths[1:3, 1] = (1 + math.sqrt(2)) / 2
    return lengths.ravel()
