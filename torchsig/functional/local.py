"""Rotation-invariant texture measures at each point of a coarse grid, computed on an image pyramid."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from torchsig.functional.grid import GridCoordinates, average_onto_grid, downsample_images, get_averaging_matrices
from torchsig.functional.hermite import build_hermite_filters
from torchsig.functional.invariants import JET_MAPS, Jet, build_jet_filters, compute_jet
from torchsig.functional.measures import COLOR_MEASURES, OctaveMeasures, compute_measure_maps, compute_pixel_products
from torchsig.functional.primitives.banks import FilterTerm, apply_filter_bank, compute_bank_means
from torchsig.functional.primitives.bases import specialize_value
from torchsig.functional.primitives.operators import dispatch_kernel
from torchsig.functional.primitives.pointwise import Program, record_program
from torchsig.functional.primitives.separable import resample_planes
from torchsig.functional.tensors import is_eager
from torchsig.internals import assume_constant_result

# About the smallest scale at which the shear is isotropic. Its filters are negligible beyond `_FILTER_RADIUS`.
DEFAULT_SIGMA = 1.15
_FILTER_RADIUS = 4
# A larger plane is processed in horizontal strips, because each pixel has about 40 intermediate values.
_MAX_STRIP_PIXELS = 1 << 19
# Bounds the overhead of the rows that adjacent strips both filter.
_MIN_STRIP_HEIGHT = 8 * _FILTER_RADIUS
# The scale in pixels of the window that extrapolates a masked region.
_EXTRAPOLATION_SIGMA = 2.0
# On a CPU, concatenating larger planes costs more than resampling each of them separately.
_MAX_CONCATENATED_PIXELS = 1 << 16
# The lower bound of a sum of mask weights that is used as a divisor.
_MIN_WEIGHT_SUM = 1e-6
# The measures that read the chroma planes of an RGB image.
_CHROMA_MEASURES = (*COLOR_MEASURES, "skew", "outward")

# The name of each pixel product with its number of planes.
_PlaneCounts = tuple[tuple[str, int], ...]


def compute_texture_maps(
    log_images: Tensor,
    mask: Tensor | None,
    octave_measures: OctaveMeasures,
    sigmas: Tensor | None,
    coordinates: GridCoordinates,
) -> list[Tensor]:
    """Compute the measures of each octave on the grid of ``coordinates``.

    Args:
        log_images: The result of ``compute_log_color``, ``(N, 1 or 3, H, W)``.
        mask: Pixel weights ``(N, 1, H, W)`` for the averages. The region is extrapolated before it is filtered.
        octave_measures: The names of the measures of each octave.
        sigmas: The filter scale of each octave. None selects ``DEFAULT_SIGMA``.
        coordinates: The positions of the output grid points, whose shape sets ``(rows, columns)``.

    Returns:
        Maps ``(N, k, rows, columns)``, in the order of ``get_measure_kinds``.
    """
    if sigmas is None:
        filters = [build_jet_filters(DEFAULT_SIGMA, _FILTER_RADIUS, log_images)] * len(octave_measures)
    else:
        filters = [build_jet_filters(sigma, _FILTER_RADIUS, log_images) for sigma in sigmas.unbind()]
    grid_shape = coordinates.x.shape[-2:]
    pyramid_level = log_images if mask is None else log_images * mask
    octave_means: list[dict[str, Tensor]] = []
    for octave, measures in enumerate(octave_measures):
        if octave > 0:
            pyramid_level = downsample_images(pyramid_level)
            mask = None if mask is None else downsample_images(mask)
        if not measures:
            octave_means.append({})
            continue
        needs_chroma = any([measure in _CHROMA_MEASURES for measure in measures])
        planes = pyramid_level if needs_chroma else _select_luminance(pyramid_level)
        if mask is not None:
            planes = _extrapolate_region(planes, mask)
        octave_means.append(_average_pixel_products(planes, mask, measures, filters[octave], grid_shape))
    return compute_measure_maps(octave_means, octave_measures, coordinates)


def average_region_onto_grid(planes: Tensor, mask: Tensor | None, grid_shape: Sequence[int]) -> Tensor:
    """Apply ``average_onto_grid`` to ``planes`` ``(N, C, H, W)``, weighting the pixels by ``mask``."""

    def select_strip(rows: slice) -> list[Tensor]:
        return [planes[:, :, rows]]

    sums = _sum_strips_onto_grid(select_strip, planes, mask, grid_shape)
    return _divide_by_coverage(sums, mask)


def apply_transform_in_strips(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a pointwise ``transform`` to horizontal strips of ``images`` ``(N, C, H, W)``, to limit peak memory."""
    strips = [images[:, :, rows] for rows in _split_into_strips(images)]
    return _concatenate_tensors([transform(strip) for strip in strips], dim=2)


def _select_luminance(log_images: Tensor) -> Tensor:
    return log_images[:, :1]


def _average_pixel_products(
    planes: Tensor, mask: Tensor | None, measures: Sequence[str], filters: Tensor, grid_shape: Sequence[int]
) -> dict[str, Tensor]:
    # Both the torch and the kernel implementation populate `plane_counts`.
    plane_counts: dict[str, int] = {}

    def compute_strip_products(rows: slice) -> list[Tensor]:
        top = max(0, rows.start - _FILTER_RADIUS)
        strip_with_halo = planes[:, :, top : rows.stop + _FILTER_RADIUS]
        jet = compute_jet(strip_with_halo, filters)
        products = compute_pixel_products(jet, measures)
        plane_counts.update({name: product.shape[1] for name, product in products.items()})
        rows_without_halo = slice(rows.start - top, rows.stop - top)
        return [product[:, :, rows_without_halo] for product in products.values()]

    def sum_products_with_torch(planes: Tensor) -> Tensor:
        return _sum_strips_onto_grid(compute_strip_products, planes, mask, grid_shape)

    def sum_products_with_kernel(planes: Tensor) -> Tensor:
        channel_count = specialize_value(planes.shape[1])
        program, program_plane_counts = _get_product_program(tuple(measures), channel_count, mask is not None)
        plane_counts.update(program_plane_counts)
        return compute_bank_means(planes, filters, JET_MAPS, program, mask, get_averaging_matrices(planes, grid_shape))

    sums = dispatch_kernel(
        planes, sum_products_with_torch, sum_products_with_kernel, constants=(filters, mask), has_triton_kernel=True
    )
    means = _divide_by_coverage(sums, mask).split(list(plane_counts.values()), dim=1)
    return dict(zip(plane_counts, means, strict=True))


@assume_constant_result
def _get_product_program(measures: tuple[str, ...], channel_count: int, has_mask: bool) -> tuple[Program, _PlaneCounts]:
    """Call ``_record_product_program`` outside the compiler's trace."""
    return _record_product_program(measures, channel_count, has_mask)


@lru_cache(maxsize=64)
def _record_product_program(
    measures: tuple[str, ...], channel_count: int, has_mask: bool
) -> tuple[Program, _PlaneCounts]:
    """Record ``compute_pixel_products`` as a program whose inputs are each channel's jet and then the mask."""
    plane_counts: dict[str, int] = {}

    def compute_products(inputs: Tensor) -> Tensor:
        jet_planes = inputs[:, :-1]
        jet = Jet(*jet_planes.unflatten(1, (channel_count, -1)).unbind(2))
        products = compute_pixel_products(jet, measures)
        plane_counts.update({name: product.shape[1] for name, product in products.items()})
        planes = torch.cat(list(products.values()), dim=1)
        if not has_mask:
            return planes
        mask_plane = inputs[:, -1:]
        return planes * mask_plane

    program = record_program(compute_products, channel_count * len(JET_MAPS) + 1)
    return program, tuple(plane_counts.items())


def _divide_by_coverage(sums: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return sums
    return sums / average_onto_grid(mask, sums.shape[-2:]).clamp(min=_MIN_WEIGHT_SUM)


def _sum_strips_onto_grid(
    compute_planes: Callable[[slice], list[Tensor]], images: Tensor, mask: Tensor | None, grid_shape: Sequence[int]
) -> Tensor:
    """Resample ``compute_planes(rows) * mask`` onto the grid for each strip of ``images``, and sum the results."""
    vertical_matrix, horizontal_matrix = get_averaging_matrices(images, grid_shape)
    strips = _split_into_strips(images)
    is_large = images.is_cpu and is_eager(images) and images[:, 0].numel() > _MAX_CONCATENATED_PIXELS
    total = None
    for rows in strips:
        plane_groups = compute_planes(rows)
        if not is_large:
            plane_groups = [_concatenate_tensors(plane_groups)]
        if mask is not None:
            strip_mask = mask[:, :, rows]
            plane_groups = [planes * strip_mask for planes in plane_groups]
        # The kernel caches its conversion of the full matrix, but would convert a slice on every call.
        strip_matrix = vertical_matrix[:, rows] if len(strips) > 1 else vertical_matrix
        sums = _concatenate_tensors(
            [resample_planes(planes, strip_matrix, horizontal_matrix) for planes in plane_groups]
        )
        total = sums if total is None else total + sums
    assert total is not None
    return total


def _concatenate_tensors(tensors: list[Tensor], dim: int = 1) -> Tensor:
    """Call ``torch.cat``, but do not copy a single tensor."""
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _split_into_strips(images: Tensor) -> list[slice]:
    height, width = images.shape[-2:]
    strip_height = max(_MIN_STRIP_HEIGHT, _MAX_STRIP_PIXELS // width) if is_eager(images) else height
    return [slice(top, min(top + strip_height, height)) for top in range(0, height, strip_height)]


def _extrapolate_region(masked_planes: Tensor, mask: Tensor) -> Tensor:
    """Fill the background of ``planes * mask`` from nearby pixels, by normalized convolution."""
    window = build_hermite_filters(0, _EXTRAPOLATION_SIGMA, _FILTER_RADIUS, mask)

    def blur_planes(planes: Tensor) -> Tensor:
        low_pass = ((FilterTerm(horizontal=0, vertical=0),),)
        responses = apply_filter_bank(planes, [window], [low_pass], 1, _FILTER_RADIUS, "zeros")
        # The bank has one filter scale and one output map.
        return responses[:, :, 0, 0]

    value_sums = blur_planes(masked_planes)
    weight_sums = blur_planes(mask).clamp(min=_MIN_WEIGHT_SUM)
    return torch.addcmul(masked_planes, value_sums, (1 - mask) / weight_sums)
