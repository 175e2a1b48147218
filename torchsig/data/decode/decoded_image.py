"""The stored samples of an image, with the metadata that converts them to pixel values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from torchsig.data.decode.headers import UnreadableImageError, check_size
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.option_names import format_option
from torchsig.types import Array

NO_VALID_PIXELS_CAUSE = "the image, or the region in its mask, contains only nodata pixels"
_MAX_SAMPLED_VALUES = 1 << 18
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TEXT_TOLERANCE = 1e-5
_VALID_ORIENTATIONS = range(1, 9)
# An EXIF orientation is a horizontal flip, for these values, followed by counterclockwise rotations of 90°.
_FLIPPED_ORIENTATIONS = (2, 4, 5, 7)
_ROTATION_COUNT_BY_ORIENTATION = {3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}


class Georeference(NamedTuple):
    """The position of an image on a map.

    Args:
        transform: The coefficients ``(a, b, c, d, e, f)`` in rasterio's order. A position in ``samples`` has the map
            coordinates ``x = a * column + b * row + c`` and ``y = d * column + e * row + f``.
        crs: The coordinate reference system as WKT, or ``None`` if the file declares none.
    """

    transform: tuple[float, ...]
    crs: str | None


@dataclass(frozen=True)
class DecodedImage:
    """The stored samples of an image and their interpretation.

    Args:
        samples: An ``(H, W, planes)`` array with the EXIF orientation applied.
        channel_names: The names of the channels, excluding alpha, or ``None`` if the source does not define them.
        has_alpha: Whether the last plane is an alpha channel.
        is_premultiplied: Whether the color planes are premultiplied by alpha.
        is_inverted: Whether the value 0 is white. An inverted image with four color planes is CMYK.
        bit_depth: The number of bits per integer sample, if it is less than the size of the dtype.
        has_unlabeled_pages: Whether the planes are TIFF pages that no metadata declares as channels.
        valid_mask: An ``(H, W)`` boolean array that is false at nodata pixels, or ``None`` if all pixels are valid.
        valid_planes: An ``(H, W, planes)`` boolean array that is false at nodata samples, or ``None`` if
            ``valid_mask`` applies to all planes.
        pixel_size: The height and width in meters of a pixel of ``samples``, if the file declares a measurement.
        georeference: The map position of ``samples``, if the file declares one.
        orientation: The EXIF orientation that was applied, or ``None`` if the file has no such tag.
        is_lossy: Whether the file's codec may have altered the samples.
        palette: The ``uint8`` RGB or RGBA color of each index in plane 0, as an ``(entries, 3 or 4)`` array.
        icc_profile: The color space of 8-bit RGB or CMYK samples.
        value_transform: The declared function from stored samples to measured values, such as a scale and an offset.

    ``decode_samples`` applies ``palette``, ``icc_profile`` and ``value_transform``, and resets them to ``None``.
    """

    samples: Array
    channel_names: list[str] | None = None
    has_alpha: bool = False
    is_premultiplied: bool = False
    is_inverted: bool = False
    bit_depth: int | None = None
    has_unlabeled_pages: bool = False
    valid_mask: Array | None = None
    valid_planes: Array | None = None
    pixel_size: tuple[float, float] | None = None
    georeference: Georeference | None = None
    orientation: int | None = None
    is_lossy: bool = False
    palette: Array | None = None
    icc_profile: bytes | None = None
    value_transform: Callable[[Array], Array] | None = None

    def __post_init__(self) -> None:
        check_size(*self.samples.shape)
        if self.samples.dtype.kind not in "uif":
            raise UnreadableImageError(f"the image must have an integer or float dtype, got {self.samples.dtype}")

    @classmethod
    def from_planes(cls, samples: Array, channel_names: list[str] | None = None, bit_depth: int | None = None) -> Self:
        """Create an image without alpha. Boolean ``samples`` become 0 and 1 with ``bit_depth=1``."""
        if samples.dtype.kind == "b":
            return cls(samples.astype(np.uint8), channel_names, bit_depth=1)
        return cls(samples, channel_names, bit_depth=bit_depth)

    @classmethod
    def from_gray_or_rgb(cls, samples: Array, bit_depth: int | None = None) -> Self:
        """Create an image from ``samples`` with 1 (gray), 2 (gray and alpha), 3 (RGB) or 4 (RGBA) planes."""
        samples = np.atleast_3d(samples)
        plane_count = samples.shape[2]
        channel_names = GRAY_CHANNEL_NAMES if plane_count < 3 else RGB_CHANNEL_NAMES
        return cls(samples, channel_names, has_alpha=plane_count in (2, 4), bit_depth=bit_depth)

    @property
    def has_high_bit_depth(self) -> bool:
        """Whether the dtype of ``samples`` is not ``uint8``."""
        return bool(self.samples.dtype != np.uint8)

    @property
    def is_floating_point(self) -> bool:
        """Whether ``samples`` has a float dtype."""
        return self.samples.dtype.kind == "f"

    @property
    def is_rgb(self) -> bool:
        """Whether the channels are red, green and blue. This includes CMYK, which is rendered as RGB."""
        return self.channel_names == RGB_CHANNEL_NAMES

    @property
    def is_cmyk(self) -> bool:
        """Whether the color planes are cyan, magenta, yellow and black."""
        return self.is_inverted and self.color_samples.shape[2] == 4

    @property
    def default_white_level(self) -> float:
        """The maximum value of the bit depth for integer samples, and 1 for floats."""
        if self.is_floating_point:
            return 1.0
        magnitude_bits = self.bit_depth or 8 * self.samples.itemsize
        if self.samples.dtype.kind == "i":
            magnitude_bits -= 1
        return 2.0**magnitude_bits - 1

    @property
    def color_samples(self) -> Array:
        """A view of ``samples`` without the alpha channel."""
        return self.samples[..., :-1] if self.has_alpha else self.samples

    @property
    def plane_count(self) -> int:
        """The number of stored planes, including alpha."""
        return int(self.samples.shape[2])

    @property
    def channel_count(self) -> int:
        """The number of channels that ``render_pixels`` returns."""
        return 3 if self.is_cmyk else int(self.color_samples.shape[2])

    def restrict_valid_mask(self, valid_mask: Array) -> Self:
        """Return a copy in which a pixel is also invalid if it is false in the ``(H, W)`` ``valid_mask``."""
        if valid_mask.all():
            return self
        return replace(self, valid_mask=valid_mask if self.valid_mask is None else valid_mask & self.valid_mask)

    def restrict_valid_planes(self, valid_planes: Array) -> Self:
        """Return a copy in which a pixel is also invalid if any of the ``(H, W, C)`` ``valid_planes`` is false."""
        if valid_planes.all():
            return self
        if self.valid_planes is not None:
            valid_planes = valid_planes & self.valid_planes
        elif self.valid_mask is not None:
            valid_planes = valid_planes & self.valid_mask[..., None]
        valid_mask = valid_planes.all(axis=2)
        has_separate_planes = not self.has_alpha and (valid_planes != valid_mask[..., None]).any()
        return replace(self, valid_mask=valid_mask, valid_planes=valid_planes if has_separate_planes else None)

    def mask_nodata(self, nodata: float | None) -> Self:
        """Return the image with the pixels that hold ``nodata`` or NaN marked as invalid. ``None`` marks no pixel.

        An 8-bit pixel is invalid if all its channels hold ``nodata``, because a dark or saturated channel of a valid
        pixel reaches 0 or 255 too. With any other dtype, one channel suffices.
        """
        if nodata is None:
            return self
        is_nodata = _compare_to_nodata(self.color_samples, nodata)
        if not self.has_high_bit_depth:
            is_nodata = np.asarray(is_nodata.all(axis=2, keepdims=True))
        return self.restrict_valid_planes(~is_nodata)

    def check_finite(self, mask: Array | None = None) -> None:
        """Raise ``UnreadableImageError`` for NaN or infinity in a valid pixel within the ``(H, W)`` ``mask``."""
        if not self.is_floating_point:
            return
        mask = self._intersect_valid_mask(mask)
        is_checked = True if mask is None else mask[..., None]
        if not _is_finite_in_float32(self.samples).all(where=is_checked):
            raise UnreadableImageError(
                "the image contains non-finite values (NaN or infinity); if they mark missing pixels, pass "
                f"{format_option('data.nodata', 'nan')}, or the infinite value"
            )

    def subsample_grid(self, step: int) -> Self:
        """Return every ``step``-th row and column, with NaN and infinity replaced by 0."""
        samples = self.samples[::step, ::step]
        if self.is_floating_point:
            samples = np.where(_is_finite_in_float32(samples), samples, 0)
        valid_mask = None if self.valid_mask is None else self.valid_mask[::step, ::step]
        return replace(self, samples=samples, valid_mask=valid_mask).scale_geometry(step, step)

    def scale_geometry(self, row_step: float, column_step: float) -> Self:
        """Return the image with ``pixel_size`` and ``georeference`` of pixels that are larger by these factors."""
        image = self
        if self.pixel_size is not None:
            height, width = self.pixel_size
            image = replace(image, pixel_size=(height * row_step, width * column_step))
        return image._transform_georeference(np.diag([column_step, row_step, 1]))

    def sample_pixels(self, mask: Array | None = None) -> Self:
        """Return a bounded number of evenly spaced valid pixels. An ``(H, W)`` ``mask`` selects the eligible pixels.

        The result has no ``valid_mask``, and keeps the ``pixel_size`` of the image.
        """
        self.check_finite(mask)
        mask = self._intersect_valid_mask(mask)
        # The step is odd, so that the sample includes every color of a Bayer mosaic.
        if mask is None or mask.all():
            step = math.ceil(math.sqrt(self.samples.size / _MAX_SAMPLED_VALUES)) | 1
            return replace(self, samples=self.samples[::step, ::step].copy(), valid_mask=None)
        flat_indices = np.flatnonzero(mask)
        if not len(flat_indices):
            raise UnreadableImageError(NO_VALID_PIXELS_CAUSE)
        step = math.ceil(len(flat_indices) * self.plane_count / _MAX_SAMPLED_VALUES) | 1
        rows, columns = np.divmod(flat_indices[None, ::step], mask.shape[1])
        return replace(self, samples=self.samples[rows, columns], valid_mask=None)

    def apply_orientation(self, orientation: int | None) -> Self:
        """Return the image flipped and rotated as the EXIF ``orientation`` specifies."""
        if orientation is None or orientation not in _VALID_ORIENTATIONS:
            return self
        swaps_axes = _ROTATION_COUNT_BY_ORIENTATION.get(orientation, 0) % 2 == 1
        image = replace(
            self,
            samples=orient_array(self.samples, orientation),
            valid_mask=None if self.valid_mask is None else orient_array(self.valid_mask, orientation),
            valid_planes=None if self.valid_planes is None else orient_array(self.valid_planes, orientation),
            pixel_size=self.pixel_size[::-1] if self.pixel_size and swaps_axes else self.pixel_size,
            orientation=int(orientation),
        )
        if self.georeference is None:
            return image
        # These are the stored (column, row) coordinates of the four corners, in the order of the oriented image.
        height, width = self.samples.shape[:2]
        corners = orient_array(np.array([[[0, 0], [width, 0]], [[0, height], [width, height]]]), orientation)
        origin = corners[0, 0]
        column_direction = np.sign(corners[0, 1] - origin)
        row_direction = np.sign(corners[1, 0] - origin)
        pixel_transform = np.eye(3)
        pixel_transform[:2] = np.column_stack([column_direction, row_direction, origin])
        return image._transform_georeference(pixel_transform)

    def render_pixels(self, white_level: float | None = None, ranges: Sequence[Sequence[float]] | None = None) -> Array:
        """Scale high-bit-depth samples, convert CMYK to RGB, and composite the alpha channel over white.

        Args:
            white_level: The sample value that maps to 1. The default is ``default_white_level``.
            ranges: For each channel, the sample values that map to 0 and 1. ``ranges`` overrides ``white_level``.

        Returns:
            A new ``(H, W, C)`` array. It is unscaled ``uint8`` for ``uint8`` samples, and float32 otherwise. Invalid
            pixels are 0.
        """
        if self.valid_mask is not None:
            # Invalid samples are replaced before scaling, since the lowest float would overflow.
            is_valid = self.valid_mask[..., None]
            filled_image = replace(self, samples=np.where(is_valid, self.samples, 0), valid_mask=None)
            return np.where(is_valid, filled_image.render_pixels(white_level, ranges), 0)
        if self.has_unlabeled_pages:
            raise UnreadableImageError(
                f"the file is a multi-page TIFF with {self.plane_count} pages; save one page per file, or name the "
                f"pages as channels with {format_option('data.channels')}"
            )
        if not self.has_high_bit_depth:
            return self._composite_uint8_over_white() if self.has_alpha else np.array(self.samples, order="C")
        self.check_finite()
        white_level = white_level or self.default_white_level
        pixels: Array
        if ranges:
            lower_bounds, upper_bounds = np.array(ranges, np.result_type(self.samples, np.float32)).T
            pixels = (self.color_samples - lower_bounds) / (upper_bounds - lower_bounds)
            pixels = pixels.astype(np.float32, order="C", copy=False)
        else:
            pixels = self.color_samples.astype(np.float32, order="C")
            pixels /= white_level
        if self.is_inverted:
            pixels = 1 - pixels
        if self.is_cmyk:
            inverted_cmy = pixels[..., :3]
            inverted_black = pixels[..., 3:]
            pixels = inverted_cmy * inverted_black
        if self.has_alpha:
            alpha = self.samples[..., -1:].astype(np.float32)
            # With 12-bit color planes, some programs write a 12-bit alpha channel and others a 16-bit one.
            alpha /= white_level if alpha.max() <= white_level else self.default_white_level
            if not self.is_premultiplied:
                pixels = pixels * alpha
            pixels = pixels + (1 - alpha)
        return pixels

    def _intersect_valid_mask(self, mask: Array | None) -> Array | None:
        if mask is None or self.valid_mask is None:
            return self.valid_mask if mask is None else mask
        return np.asarray(mask & self.valid_mask)

    def _transform_georeference(self, pixel_transform: Array) -> Self:
        """Compose ``georeference`` with the 3×3 ``pixel_transform`` from new to old (column, row) coordinates."""
        if self.georeference is None:
            return self
        transform = np.reshape(self.georeference.transform, (2, 3)) @ pixel_transform
        return replace(self, georeference=Georeference(tuple(transform.ravel().tolist()), self.georeference.crs))

    def _composite_uint8_over_white(self) -> Array:
        if self.is_premultiplied:
            alpha = self.samples[..., -1:]
            return np.ascontiguousarray(np.minimum(self.color_samples, alpha) + (255 - alpha))
        foreground_samples = self.color_samples.squeeze(axis=2) if self.channel_count == 1 else self.color_samples
        foreground = Image.fromarray(foreground_samples)
        background = Image.new(foreground.mode, foreground.size, "white")
        alpha_plane = self.samples[..., -1]
        alpha_mask = Image.fromarray(alpha_plane)
        return np.atleast_3d(np.array(Image.composite(foreground, background, alpha_mask)))


def orient_array(array: Array, orientation: int | None) -> Array:
    """Return a view of an ``(H, W, ...)`` array, flipped and rotated as the EXIF ``orientation`` specifies."""
    if orientation in _FLIPPED_ORIENTATIONS:
        array = np.fliplr(array)
    return np.rot90(array, _ROTATION_COUNT_BY_ORIENTATION.get(orientation or 1, 0))


def _compare_to_nodata(samples: Array, nodata: float) -> Array:
    """Return whether each sample is NaN, or equals ``nodata`` at the precision of its dtype."""
    if samples.dtype.kind != "f":
        return np.asarray(samples == nodata)
    # The limits of float32 are commonly written with as few as six digits, as in -3.40282e+38.
    if math.isclose(abs(nodata), _FLOAT32_MAX, rel_tol=_FLOAT32_TEXT_TOLERANCE):
        threshold = np.float32(_FLOAT32_MAX * (1 - _FLOAT32_TEXT_TOLERANCE))
        is_nodata = samples <= -threshold if nodata < 0 else samples >= threshold
    else:
        with np.errstate(over="ignore"):
            is_nodata = samples == samples.dtype.type(nodata)
    return np.asarray(is_nodata | np.isnan(samples))


def _is_finite_in_float32(samples: Array) -> Array:
    if samples.itemsize <= 4:
        return np.asarray(np.isfinite(samples))
    return np.asarray((samples >= -_FLOAT32_MAX) & (samples <= _FLOAT32_MAX))
