"""Converting stored samples to measured values: palettes, low bit depths, ICC profiles and calibrations."""

import io
import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.functional.channels import RGB_CHANNEL_NAMES
from torchsig.types import Array

# A profile is sRGB if its transform changes no color on a grid with this step by more than the tolerance.
_SRGB_GRID_STEP = 51
_SRGB_TOLERANCE = 2
_MIN_COLORMAP_SIZE = 32
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_MEASURED_ROWS = 64
# Measured values change between rising and falling at least this often per sample. Gradients and colormaps do not.
_MIN_REVERSAL_RATE = 1 / 20


def interpret_samples(image: DecodedImage) -> DecodedImage:
    """Apply the value transform, palette and color space that ``image`` declares. This function is idempotent."""
    if image.has_alpha and not image.is_cmyk and _has_texture(image.samples[..., -1], image.default_white_level):
        image = replace(image, channel_names=[*(image.channel_names or ()), "alpha"], has_alpha=False)
    if image.value_transform is not None:
        return replace(
            image,
            samples=image.value_transform(image.color_samples),
            value_transform=None,
            palette=None,
            bit_depth=None,
            has_alpha=False,
            is_inverted=False,
        )
    if image.palette is not None:
        is_colormap = _is_display_colormap(image.palette)
        image = replace(image, palette=None) if is_colormap else expand_palette(image, image.palette)
    return convert_to_standard_colors(image)


def convert_to_standard_colors(image: DecodedImage) -> DecodedImage:
    """Convert samples of up to 8 bits to gray or sRGB, from 0 for black to 255 for white."""
    if image.has_high_bit_depth:
        return image
    if image.bit_depth is not None and image.bit_depth < 8:
        image = replace(image, samples=scale_to_uint8(image.samples, image.default_white_level), bit_depth=None)
    if image.is_cmyk or (image.is_rgb and image.icc_profile):
        return _convert_to_srgb(image)
    if image.is_inverted:
        return _replace_color_samples(image, 255 - image.color_samples)
    return image


def scale_to_uint8(samples: Array, max_value: float) -> Array:
    """Scale ``uint8`` ``samples`` from 0 to ``max_value`` to the range 0 to 255."""
    levels = (np.arange(256) / max_value * 255).round().clip(0, 255).astype(np.uint8)
    return np.asarray(levels[samples])


def is_continuous_palette(palette: Array) -> bool:
    """Return whether ``palette`` is a curve through color space, as a colormap is, and not a set of separate colors."""
    steps = np.diff(palette[:, :3].astype(np.int16).T)
    # Unused entries at either end of a palette repeat one color.
    used_steps = np.trim_zeros(steps, axis=1)
    return used_steps.shape[1] >= _MIN_COLORMAP_SIZE and _count_reversals(steps) < _MIN_REVERSAL_RATE * used_steps.size


def is_piecewise_constant(samples: Array) -> bool:
    """Return whether most nonzero ``(H, W, planes)`` ``samples`` equal their left neighbor, as in a label image."""
    rows = _sample_rows(samples)
    is_nonzero = rows[:, 1:] != 0
    is_repeated = rows[:, 1:] == rows[:, :-1]
    return bool(2 * np.count_nonzero(is_nonzero & is_repeated) >= np.count_nonzero(is_nonzero))


def _sample_rows(samples: Array) -> Array:
    """Return at most ``_MAX_MEASURED_ROWS`` evenly spaced rows of ``samples``."""
    return samples[:: math.ceil(len(samples) / _MAX_MEASURED_ROWS)]


def _has_texture(plane: Array, max_value: float) -> bool:
    """Return whether ``plane`` has the variation of a band. Transparency is mostly 0, ``max_value`` or a gradient."""
    rows = _sample_rows(plane)
    is_translucent = (rows > 0) & (rows < max_value)
    translucent_count = np.count_nonzero(is_translucent)
    if 2 * translucent_count <= np.count_nonzero(rows):
        return False
    steps = np.diff(rows.astype(np.int32)) * (is_translucent[:, 1:] & is_translucent[:, :-1])
    # A radial gradient has one reversal in each row.
    reversal_count = _count_reversals(steps) - np.count_nonzero(is_translucent.any(axis=1))
    return bool(reversal_count > _MIN_REVERSAL_RATE * translucent_count)


def _count_reversals(steps: Array) -> int:
    """Return the number of sign changes between the nonzero ``steps`` within each row."""
    row_indices, column_indices = np.nonzero(steps)
    is_rising = steps[row_indices, column_indices] > 0
    return int(np.count_nonzero((is_rising[1:] != is_rising[:-1]) & (row_indices[1:] == row_indices[:-1])))


def _is_display_colormap(palette: Array) -> bool:
    """Return whether ``palette`` displays one measured channel in false color, from dark to bright.

    The palette of a quantized image is continuous only if the image has a single hue, and its indices then follow
    the brightness only if it starts with the darkest color. The entries of a gray palette are the pixel values.
    """
    is_opaque_color = bool(np.ptp(palette[:, :3], axis=1).any() and (palette[:, 3:] == 255).all())
    first_luma, last_luma = palette[[0, -1], :3] @ _LUMA_WEIGHTS
    return is_opaque_color and first_luma <= last_luma and is_continuous_palette(palette)


def expand_palette(image: DecodedImage, palette: Array) -> DecodedImage:
    """Replace the indices of ``image`` with their colors in ``palette``."""
    # An inverted image is gray, and its palette only restates the inversion.
    if image.is_inverted:
        return replace(image, palette=None)
    colors = palette.take(image.samples[..., 0], axis=0)
    has_alpha = palette.shape[1] == 4
    return replace(
        image, samples=colors, channel_names=RGB_CHANNEL_NAMES, has_alpha=has_alpha, bit_depth=None, palette=None
    )


def _replace_color_samples(image: DecodedImage, color_samples: Array) -> DecodedImage:
    """Return ``image`` with gray or sRGB ``color_samples`` in which 0 is black, and with its own alpha channel."""
    samples = np.dstack([color_samples, image.samples[..., -1]]) if image.has_alpha else color_samples
    return replace(image, samples=samples, is_inverted=False, icc_profile=None)


def _convert_to_srgb(image: DecodedImage) -> DecodedImage:
    """Convert 8-bit RGB or CMYK samples from the color space of ``image.icc_profile`` to sRGB."""
    mode = "CMYK" if image.is_cmyk else "RGB"
    transform = _build_srgb_transform(image.icc_profile, mode) if image.icc_profile else None
    if transform is None and not image.is_cmyk:
        return replace(image, icc_profile=None)
    height, width = image.samples.shape[:2]
    pillow_image = Image.frombytes(mode, (width, height), image.color_samples.tobytes())
    srgb_image = pillow_image.convert("RGB") if transform is None else transform.apply(pillow_image)
    return _replace_color_samples(image, np.asarray(srgb_image))


@lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or ``None`` if ``icc_profile`` is sRGB or is invalid, which viewers ignore."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), image_mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if image_mode == "RGB":
        # sRGB profiles differ in name and content, so they are detected by their effect on a grid of colors.
        levels = slice(0, 256, _SRGB_GRID_STEP)
        grid_colors = np.mgrid[levels, levels, levels].reshape(3, 1, -1).T
        transformed_colors = np.asarray(transform.apply(Image.fromarray(grid_colors.astype(np.uint8))))
        if np.abs(transformed_colors - grid_colors).max() <= _SRGB_TOLERANCE:
            return None
    return transform
