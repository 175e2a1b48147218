"""The dense color and texture features that the default descriptor pools."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES, Channels, resolve_channel_names
from torchsig.functional.grid import (
    DEFAULT_GRID_LIMITS,
    DEFAULT_STEP,
    GridCoordinates,
    compute_grid_coordinates,
    compute_grid_shape,
)
from torchsig.functional.local import (
    DEFAULT_SIGMA,
    apply_transform_in_strips,
    average_region_onto_grid,
    compute_texture_maps,
)
from torchsig.functional.masks import check_mask, zero_background
from torchsig.functional.measures import (
    COLOR_MEASURES,
    MEASURES,
    OPPONENT_COLOR_NAMES,
    POSITION_MEASURES,
    get_measure_kinds,
)
from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.options import check_integer
from torchsig.functional.samples import MaskedBatch
from torchsig.functional.scene import (
    compute_foreground_centroid,
    compute_log_color,
    compute_visible_coverage,
    estimate_background_color,
    magnify_images,
)
from torchsig.functional.tensors import as_float, check_images, get_float_dtype, in_blocks, narrow_like
from torchsig.layers.base import Module
from torchsig.layers.bounded import BoundedParameter

_MAX_OCTAVE_COUNT = 8
_MAX_GRID_SIZE = 1024
_MAX_STEP = 1024
_MIN_IMAGE_SIZE = 3
# The bounds of a learnable filter scale, in pixels of its octave.
_MIN_SIGMA = 0.7
_MAX_SIGMA = 1.8
# Avoids division by zero outside the magnified mask.
_MIN_MASK_WEIGHT = 1e-6

_COMMON_MEASURES = ("gradient", "laplacian", "orientation", "coherence", "spot")
_FINE_MEASURES = (*_COMMON_MEASURES, "spot_peak", "line_peak", "isophote")
_COARSE_MEASURES = (*_COMMON_MEASURES, "shear", "colour_gradient", "colour_laplacian", "outward")
# The finest octave has no color measures, because cameras interpolate chroma and JPEG subsamples it.
DEFAULT_MEASURES = (
    (*_FINE_MEASURES, "shear"),
    (*_FINE_MEASURES, "skew", "tint", "colour_gradient", "colour_laplacian"),
    (*_COARSE_MEASURES, "spot_peak", "tint", "skew", "alignment"),
    _COARSE_MEASURES,
)


class LocalMaps(NamedTuple):
    """Feature ``maps`` ``(N, D, H, W)``, their grid ``coordinates``, and the grid's coverage without the vignette."""

    maps: Tensor
    coordinates: GridCoordinates
    visible_coverage: Tensor


def concatenate_local_maps(batches: Sequence[LocalMaps]) -> LocalMaps:
    """Concatenate ``batches``, which have the same grid shape, along the batch dimension."""
    coordinates = GridCoordinates(
        x=torch.cat([batch.coordinates.x for batch in batches]),
        y=torch.cat([batch.coordinates.y for batch in batches]),
        radius=torch.cat([batch.coordinates.radius for batch in batches]),
        coverage=torch.cat([batch.coordinates.coverage for batch in batches]),
    )
    maps = torch.cat([batch.maps for batch in batches])
    return LocalMaps(maps, coordinates, torch.cat([batch.visible_coverage for batch in batches]))


class LocalFeatures(Module):
    """Color and texture features on a coarse grid: ``(..., C, H, W)`` to ``(..., out_channels, H / step, W / step)``.

    The layer computes Hermite invariants of the image's logarithm on the octaves of a pyramid, four by default.
    Rotating or mirroring the image moves the feature vectors and preserves their values. RGB is converted to luminance
    and two chroma channels, and any other channels are processed independently.

    Args:
        channels: The number of input channels, or their names. By default any number is accepted, and
            ``feature_names`` assumes RGB.
        measures: The names of the measures of each octave. ``torchsig.functional.measures`` lists names and formulas.
        centred: Whether to add position-dependent features: a point's radius, its color relative to the color near the
            border, and the radial component of its gradients.
        vignette: Whether to exclude a black vignette from the border color, and from a descriptor's centered pools.
        zoom: If above 1, the image is first magnified by this factor about the area that differs from the border color.
        clamp: Whether to clamp negative pixel values to 0.
        step: The distance between grid points, in pixels.
        grid: The minimum and the maximum number of grid points along the shorter edge.
        learnable: Whether the filter scale of each octave is trainable, between 0.7 and 1.8 pixels of that octave.
    """

    def __init__(
        self,
        channels: Channels | None = None,
        measures: Sequence[Sequence[str]] = DEFAULT_MEASURES,
        centred: bool = False,
        vignette: bool = False,
        zoom: float = 1.0,
        clamp: bool = False,
        step: int = DEFAULT_STEP,
        grid: Sequence[int] = DEFAULT_GRID_LIMITS,
        learnable: bool = False,
    ) -> None:
        super().__init__(
            channels=channels,
            measures=measures,
            centred=centred,
            vignette=vignette,
            zoom=zoom,
            clamp=clamp,
            step=step,
            grid=grid,
            learnable=learnable,
        )
        _check_measures(measures)
        if not zoom >= 1:
            raise InputError(f"zoom must be at least 1, got {zoom!r}.")
        if len(grid) != 2:
            raise InputError(f"grid must contain a minimum and a maximum point count, got {grid!r}.")
        check_integer(1, _MAX_STEP, step=step)
        min_grid_size, max_grid_size = grid
        check_integer(1, _MAX_GRID_SIZE, grid=min_grid_size)
        check_integer(min_grid_size, _MAX_GRID_SIZE, grid=max_grid_size)
        self.channels = None if channels is None else resolve_channel_names(channels)
        self.centred = centred
        self.vignette = vignette
        self.zoom = zoom
        self.clamp = clamp
        self.grid = tuple(grid)
        self.measures = _exclude_measures(measures, () if centred else POSITION_MEASURES)
        self._rgb_map_count = len(self._get_map_kinds(OPPONENT_COLOR_NAMES))
        self._channel_map_count = len(self._get_map_kinds(_get_color_names(GRAY_CHANNEL_NAMES)))
        initial_sigmas = [DEFAULT_SIGMA] * len(measures)
        self.scales = BoundedParameter("sigma", initial_sigmas, _MIN_SIGMA, _MAX_SIGMA) if learnable else None

    @property
    def step(self) -> int:
        """The distance between grid points, in pixels. The setter updates ``options``, which checkpoints store."""
        step: int = self.options["step"]
        return step

    @step.setter
    def step(self, step: int) -> None:
        check_integer(1, _MAX_STEP, step=step)
        self.options["step"] = step

    @property
    def feature_names(self) -> list[str]:
        """The name of each map, such as ``dark_spot_1``, where 1 is the octave.

        Unless the input is gray or RGB, each name has its channel as a prefix, as in ``DAPI/dark_spot_1``.
        """
        return self.names_of(None)

    def names_of(self, kind: str | None, channel: str | None = None) -> list[str]:
        """Select from ``feature_names`` by kind and by input channel.

        Args:
            kind: ``colour``, ``place``, ``texture``, ``colour_texture``, ``orientation`` or ``overall``. None selects
                every kind.
            channel: The name of an input channel. None selects every channel. Ignored for gray and RGB input.

        Returns:
            The matching names, in the order of the maps.
        """
        channel_names = self.channels or RGB_CHANNEL_NAMES
        kinds = self._get_map_kinds(_get_color_names(channel_names))
        map_names = [name for name, map_kind in kinds.items() if kind is None or kind == map_kind]
        if channel_names in (RGB_CHANNEL_NAMES, GRAY_CHANNEL_NAMES):
            return map_names
        prefixes = [channel] if channel else channel_names
        return [f"{prefix}/{name}" for prefix in prefixes for name in map_names]

    @property
    def out_channels(self) -> int:
        """The number of output maps."""
        return len(self.feature_names)

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the feature maps.

        Args:
            images: ``(..., C, H, W)``, ``uint8`` or floating point.
            mask: Boolean or non-negative pixel weights ``(..., 1, H, W)``. The maps depend only on the pixels inside
                ``mask``, and are not meaningful far outside the region.

        Returns:
            Maps ``(..., out_channels, H / step, W / step)``.
        """
        check_images(images, _MIN_IMAGE_SIZE, channels=None if self.channels is None else (len(self.channels),))
        mask = check_mask(mask, images)
        grid_shape = compute_grid_shape(images.shape[-2], images.shape[-1], self.step, self.grid)
        output_shape = (*images.shape[:-3], self._count_maps(images.shape[-3]), *grid_shape)
        maps = run_size_specific(LocalFeatures._compute_batch_maps, output_shape, images, mask=mask, module=self)
        return narrow_like(maps, images)

    def analyse(self, images: Tensor, mask: Tensor | None = None) -> LocalMaps:
        """Compute the feature maps of a validated batch, together with the grid geometry that pooling requires.

        Args:
            images: ``(N, C, H, W)``, zero outside ``mask``.
            mask: Boolean or non-negative pixel weights ``(N, 1, H, W)``.

        Returns:
            A named tuple of the ``maps``, their grid ``coordinates``, and the ``visible_coverage`` of each grid point.
        """
        mask = None if mask is None else mask.to(get_float_dtype(images))
        if self.zoom != 1:
            images, mask = self._magnify_foreground(images, mask)
        channel_count = images.shape[1]
        if channel_count == 1 or self._is_rgb(channel_count):
            return self._compute_maps(images, mask)

        def compute_channel_maps(planes: Tensor, plane_mask: Tensor | None = None) -> Tensor:
            return self._compute_maps(planes, plane_mask).maps

        channel_mask = None if mask is None else mask[:, None]
        single_channel_images = images[:, :, None]
        maps = in_blocks(compute_channel_maps, single_channel_images, mask=channel_mask).flatten(1, 2)
        coordinates = compute_grid_coordinates(maps, mask)
        return LocalMaps(maps, coordinates, coordinates.coverage)

    def _compute_batch_maps(self, images: Tensor, mask: Tensor | None) -> Tensor:
        def compute_block_maps(block: Tensor, block_mask: Tensor | None = None) -> Tensor:
            return self.analyse(block, block_mask).maps

        return in_blocks(compute_block_maps, zero_background(images, mask), mask=mask)

    def _is_rgb(self, channel_count: int) -> bool:
        return channel_count == 3 and self.channels in (None, RGB_CHANNEL_NAMES)

    def _count_maps(self, channel_count: int) -> int:
        return self._rgb_map_count if self._is_rgb(channel_count) else channel_count * self._channel_map_count

    def _get_map_kinds(self, color_names: Sequence[str]) -> dict[str, str]:
        kinds = dict.fromkeys(color_names, "colour")
        if self.centred:
            kinds |= {f"relative_{color}": "place" for color in color_names}
            kinds["radius"] = "place"
        return kinds | get_measure_kinds(self._select_measures(len(color_names)), color_names)

    def _select_measures(self, color_count: int) -> list[list[str]]:
        return _exclude_measures(self.measures, () if color_count > 1 else COLOR_MEASURES)

    def _compute_log_images(self, images: Tensor) -> Tensor:
        return apply_transform_in_strips(compute_log_color, images.clamp(min=0) if self.clamp else images)

    def _compute_color_maps(self, log_images: Tensor, mask: Tensor | None) -> LocalMaps:
        grid_shape = compute_grid_shape(log_images.shape[-2], log_images.shape[-1], self.step, self.grid)
        color_maps = average_region_onto_grid(log_images, mask, grid_shape)
        coordinates = compute_grid_coordinates(color_maps, mask)
        visible_coverage = compute_visible_coverage(color_maps, coordinates) if self.vignette else coordinates.coverage
        return LocalMaps(color_maps, coordinates, visible_coverage)

    def _compute_maps(self, images: Tensor, mask: Tensor | None) -> LocalMaps:
        """Compute the maps of single-channel or RGB ``images``."""
        log_images = self._compute_log_images(images)
        color_maps, coordinates, visible_coverage = self._compute_color_maps(log_images, mask)
        maps = [color_maps]
        if self.centred:
            maps.append(color_maps - estimate_background_color(color_maps, visible_coverage, coordinates))
            luminance_map = color_maps[:, :1]
            maps.append(coordinates.radius.expand_as(luminance_map))
        sigmas = None if self.scales is None else self.scales()
        maps += compute_texture_maps(log_images, mask, self._select_measures(log_images.shape[1]), sigmas, coordinates)
        return LocalMaps(torch.cat(maps, dim=1), coordinates, visible_coverage)

    def _magnify_foreground(self, images: Tensor, mask: Tensor | None) -> MaskedBatch:
        color_maps, coordinates, visible_coverage = self._compute_color_maps(self._compute_log_images(images), mask)
        image_coordinates = compute_grid_coordinates(color_maps)
        x, y = compute_foreground_centroid(color_maps, visible_coverage, coordinates, image_coordinates)
        if mask is None:
            return MaskedBatch(magnify_images(as_float(images), x, y, self.zoom), None)
        magnified_planes = magnify_images(torch.cat([as_float(images) * mask, mask], dim=1), x, y, self.zoom)
        magnified_mask = magnified_planes[:, -1:]
        weighted_images = magnified_planes[:, :-1]
        return MaskedBatch(weighted_images / magnified_mask.clamp(min=_MIN_MASK_WEIGHT), magnified_mask)


def _check_measures(octave_measures: Sequence[Sequence[str]]) -> None:
    if not 1 <= len(octave_measures) <= _MAX_OCTAVE_COUNT:
        raise InputError(f"measures must contain 1 to {_MAX_OCTAVE_COUNT} lists of names, got {len(octave_measures)}.")
    for octave, measures in enumerate(octave_measures):
        if any(measure not in MEASURES for measure in measures):
            raise InputError(f"measures[{octave}] must be a list of {', '.join(MEASURES)}, got {measures!r}.")


def _exclude_measures(octave_measures: Sequence[Sequence[str]], excluded_names: Sequence[str]) -> list[list[str]]:
    return [[name for name in measures if name not in excluded_names] for measures in octave_measures]


def _get_color_names(channel_names: list[str]) -> Sequence[str]:
    if channel_names == RGB_CHANNEL_NAMES:
        return OPPONENT_COLOR_NAMES
    return ("luminance",) if channel_names == GRAY_CHANNEL_NAMES else ("intensity",)
