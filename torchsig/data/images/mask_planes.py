"""Reducing a decoded mask or label image to one plane of stored values, and measuring whether they are continuous."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.notes import format_truncated_list
from torchsig.types import Array

UINT8_MAX = 255
# A plane that spans half of 8 bits is a gradient if this fraction of its value changes is gradual or a step of 1.
_MIN_GRADIENT_FRACTION = 0.9
_MAX_SAMPLED_ROWS = 64
_MAX_SAMPLED_CHANGES = 512
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# The values on a plateau differ by at most this fraction of its level.
_PLATEAU_TOLERANCE = 0.1


@dataclass(frozen=True)
class MaskPlane:
    """The stored value of each pixel of a mask or label image.

    Args:
        image: The decoded file.
        stored_values: The ``(H, W)`` gray values, bits, palette indices, or colors as the integers ``0xRRGGBB``.
        is_color: Whether ``stored_values`` are colors.
        is_opaque: An ``(H, W)`` array that is false at transparent pixels, or ``None`` if there are none.
    """

    image: DecodedImage
    stored_values: Array
    is_color: bool
    is_opaque: Array | None

    @classmethod
    def from_decoded_image(cls, image: DecodedImage) -> Self:
        """Create the plane of ``image``, which must be gray, indexed or RGB."""
        samples = image.color_samples
        plane_count = samples.shape[2]
        if plane_count not in (1, 3) or image.has_unlabeled_pages:
            raise UnreadableImageError(f"expected one gray or RGB image, got {plane_count} planes; save a single plane")
        is_color = plane_count == 3 and bool((samples != samples[..., :1]).any())
        return cls(image, _pack_colors(samples) if is_color else samples[..., 0], is_color, _find_opaque_pixels(image))

    @cached_property
    def is_valid(self) -> Array | None:
        """An ``(H, W)`` array that is false at transparent, nodata and NaN pixels, or ``None`` if there are none."""
        masks = [mask for mask in (self.is_opaque, self.image.valid_mask) if mask is not None]
        if self.stored_values.dtype.kind == "f":
            masks.append(~np.isnan(self.stored_values))
        return np.logical_and.reduce(masks) if masks else None

    @cached_property
    def values(self) -> Array:
        """``stored_values``, with 0 at invalid pixels."""
        return self._zero_invalid_pixels(self.stored_values)

    @property
    def levels(self) -> Array:
        """``values``, or for colors the maximum of red, green and blue."""
        return self._zero_invalid_pixels(self.image.color_samples.max(axis=2)) if self.is_color else self.values

    @cached_property
    def is_binary(self) -> bool:
        """Whether ``values`` has at most one value other than 0."""
        return _is_binary(self.values)

    @cached_property
    def is_continuous(self) -> bool:
        """Whether the values are degrees of membership, such as probabilities or anti-aliased edges, and not ids."""
        if self.image.is_lossy:
            return True
        if self.values.dtype.kind == "f" and (self.values != np.rint(self.values)).any():
            return True
        return not self.is_binary and _has_gradual_edges(self.values)

    @cached_property
    def plateau_level(self) -> float | None:
        """The level that most pixels above half of the maximum share, as in an annotation, or ``None`` if they vary."""
        levels = self.levels
        high_levels = levels[levels >= levels.max() / 2]
        median_level = float(np.median(high_levels))
        is_on_plateau = np.abs(high_levels - median_level) <= _PLATEAU_TOLERANCE * median_level
        return median_level if is_on_plateau.mean() > 0.5 else None

    def apply_palette(self) -> Self:
        """Return the plane of the displayed colors of an indexed image."""
        assert self.image.palette is not None
        colors = self.image.palette[self.stored_values, :3]
        color_image = replace(self.image, samples=colors, palette=None, has_alpha=False, bit_depth=None)
        return replace(self.from_decoded_image(color_image), is_opaque=self.is_opaque)

    def format_values(self) -> str:
        """Return the distinct valid values for a message, such as ``the values 1, 2``."""
        values = self.stored_values if self.is_valid is None else self.stored_values[self.is_valid]
        distinct_values = np.unique(values).tolist()
        if self.is_color:
            return f"the colors {format_truncated_list([f'{value} (#{value:06x})' for value in distinct_values])}"
        if self.is_continuous and len(distinct_values) > 2:
            return f"values from {distinct_values[0]:g} to {distinct_values[-1]:g}"
        return f"the values {format_truncated_list([f'{value:.10g}' for value in distinct_values]) or 'nodata'}"

    def _zero_invalid_pixels(self, values: Array) -> Array:
        return values if self.is_valid is None else np.where(self.is_valid, values, 0)


def get_border_lines(values: Array) -> list[Array]:
    """Return the top and bottom row and the left and right column of the ``(H, W)`` ``values``."""
    return [values[0], values[-1], values[:, 0], values[:, -1]]


def _pack_colors(samples: Array) -> Array:
    """Return ``0xRRGGBB`` for each pixel, with 16 bits for each component of a 16-bit image."""
    if samples.dtype.kind == "f":
        scale = UINT8_MAX if np.nanmax(samples) <= 1 else 1
        samples = np.rint(np.nan_to_num(samples) * scale).astype(np.int64)
    has_16_bits = samples.dtype == np.uint16 or samples.max() > UINT8_MAX
    if samples.min() < 0 or samples.max() >= 1 << 16:
        raise UnreadableImageError(f"colors must be in [0, 65535], got values from {samples.min()} to {samples.max()}")
    bit_count = 16 if has_16_bits else 8
    red, green, blue = np.moveaxis(samples, 2, 0).astype(np.int64 if has_16_bits else np.int32)
    return np.asarray((red << (2 * bit_count)) | (green << bit_count) | blue)


def _find_opaque_pixels(image: DecodedImage) -> Array | None:
    if image.has_alpha:
        alpha = image.samples[..., -1]
    elif image.palette is not None and image.palette.shape[1] == 4:
        alpha = image.palette[image.samples[..., 0], 3]
    else:
        return None
    is_anti_aliased = not _is_binary(alpha) and _has_gradual_edges(alpha)
    is_opaque = alpha > (alpha.max() / 2 if is_anti_aliased else 0)
    return None if is_opaque.all() else np.asarray(is_opaque)


def _is_binary(values: Array) -> bool:
    max_value = values.max()
    # A sample of the rows is checked first, because it contains several ids in most label images.
    for rows in (values[::_MAX_SAMPLED_ROWS], values):
        if np.count_nonzero(rows) != (np.count_nonzero(rows == max_value) if max_value else 0):
            return False
    return True


def _has_gradual_edges(values: Array) -> bool:
    """Return whether most value changes between adjacent pixels involve a transitional pixel, or form a gradient."""
    first_positions, second_positions = _sample_value_changes(values)
    if not first_positions.size:
        return False
    max_value = values.max()
    is_transitional = _is_transitional(values, np.hstack([first_positions, second_positions]), max_value)
    is_gradual = is_transitional.reshape(2, -1).any(axis=0)
    if is_gradual.mean() > 0.5:
        return True
    steps = np.abs(values[*first_positions].astype(np.float64) - values[*second_positions])
    is_gradient = bool((is_gradual | (steps == 1)).mean() > _MIN_GRADIENT_FRACTION)
    return is_gradient and float(max_value) - float(values.min()) > UINT8_MAX / 2


def _sample_value_changes(values: Array) -> tuple[Array, Array]:
    """Return the ``(2, N)`` rows and columns of both pixels in a sample of the pairs of adjacent, unequal pixels."""
    left_positions = _sample_horizontal_changes(values)
    top_positions = _sample_horizontal_changes(values.T)[::-1]
    neighbor_positions = [left_positions + np.array([[0], [1]]), top_positions + np.array([[1], [0]])]
    return np.hstack([left_positions, top_positions]), np.hstack(neighbor_positions)


def _sample_horizontal_changes(values: Array) -> Array:
    """Return the ``(2, N)`` positions of a sample of the pixels that differ from their right neighbor."""
    rows = _subsample_evenly(np.flatnonzero(values.max(axis=1) > 0), _MAX_SAMPLED_ROWS)
    sampled_values = values[rows]
    is_change = sampled_values[:, :-1] != sampled_values[:, 1:]
    row_indices, columns = np.unravel_index(
        _subsample_evenly(np.flatnonzero(is_change), _MAX_SAMPLED_CHANGES), is_change.shape
    )
    return np.stack([rows[row_indices], columns])


def _subsample_evenly(indices: Array, max_count: int) -> Array:
    # The golden ratio spaces the samples evenly, without the aliasing of a fixed step with a regular grid of objects.
    if len(indices) <= max_count:
        return indices
    fractions = np.sort((np.arange(max_count) * _GOLDEN_RATIO) % 1)
    return np.asarray(indices[(fractions * len(indices)).astype(np.intp)])


def _is_transitional(values: Array, positions: Array, max_value: float) -> Array:
    """Return whether the pixel at each of the ``(2, N)`` ``positions`` is part of a transition between two areas.

    Such a pixel is neither 0 nor ``max_value``, touches another nonzero value, and lies in no constant 2×2 block. The
    ids of a label image form constant areas, so that few of its pixels are transitional.
    """
    height, width = values.shape
    rows, columns = positions[:, None] + np.arange(-1, 2)[:, None]
    neighborhoods = values[rows.clip(0, height - 1)[:, None], columns.clip(0, width - 1)]
    center_values = neighborhoods[1, 1]
    is_equal = neighborhoods == center_values
    is_in_block = (is_equal[:-1, :-1] & is_equal[:-1, 1:] & is_equal[1:, :-1] & is_equal[1:, 1:]).any(axis=(0, 1))
    is_other_value = ~is_equal & (neighborhoods != 0)
    touches_other_value = is_other_value[1].any(axis=0) | is_other_value[:, 1].any(axis=0)
    return np.asarray((center_values != 0) & (center_values != max_value) & touches_other_value & ~is_in_block)
