"""Resampling images to the physical pixel size of a model."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from torchsig.data.decode import MAX_PIXELS, UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.errors import InputError
from torchsig.model.preprocess import Preprocess
from torchsig.model.preprocess_options import format_length
from torchsig.option_names import format_option

# Sizes within this relative tolerance are equal, as those of two scanners at one magnification are.
_SIZE_TOLERANCE = 0.1
# A larger ratio of pixel sizes suggests a wrong unit.
_MAX_RESAMPLING_FACTOR = 16


class ImageExtent(NamedTuple):
    """An image's ``edge_length``, that of a square with its area, and its declared ``pixel_size`` in meters."""

    edge_length: float
    pixel_size: float | None


class _ResamplingPreprocess(Preprocess):
    """Resizes by ``scale_factor`` at native resolution. The factor is per image, so ``replace`` omits it."""

    scale_factor: float

    def replace(self, **options: Any) -> Preprocess:
        return Preprocess(**self.options | options)

    def shape_for(self, height: int, width: int) -> tuple[int, int]:
        return max(1, round(height * self.scale_factor)), max(1, round(width * self.scale_factor))

    def _resize_batch(self, images: Tensor) -> Tensor:
        shape = self.shape_for(images.shape[-2], images.shape[-1])
        resized_images: Tensor = F.interpolate(images, shape, mode="bilinear", antialias=True)
        return resized_images


def measure_extent(image: DecodedImage) -> ImageExtent:
    """Return the extent of ``image``. A rectangular pixel counts as the square of the same area."""
    height, width = image.samples.shape[:2]
    pixel_size = None if image.pixel_size is None else math.sqrt(math.prod(image.pixel_size))
    return ImageExtent(math.sqrt(height * width), pixel_size)


def fit_pixel_size(preprocess: Preprocess, extents: Sequence[ImageExtent]) -> Preprocess:
    """Return ``preprocess`` with the ``pixel_size`` and ``field_size`` of training images with these ``extents``."""
    declared_sizes = [extent.pixel_size for extent in extents if extent.pixel_size]
    pixel_size = preprocess.pixel_size
    if pixel_size == "none" or not (pixel_size or declared_sizes):
        return preprocess
    if pixel_size is None:
        # With the largest pixel size as the target, no image is upsampled.
        pixel_size = max(declared_sizes) if preprocess.resize == "native" else median_low(declared_sizes)
    elif not all(_is_same_size(size, pixel_size) for size in declared_sizes):
        return preprocess.replace(resize="native")
    edge_lengths = [
        extent.edge_length for extent in extents if _is_same_size(extent.pixel_size or pixel_size, pixel_size)
    ]
    return preprocess.replace(pixel_size=pixel_size, field_size=median_low(edge_lengths) * pixel_size)


def match_pixel_size(image: DecodedImage, preprocess: Preprocess) -> Preprocess:
    """Return the ``Preprocess`` that resamples ``image`` to the pixel size of ``preprocess``.

    Raises:
        UnreadableImageError: If the resizing would change the physical scale, or resampling would not restore it.
    """
    model_pixel_size = preprocess.pixel_size
    if model_pixel_size is None or model_pixel_size == "none":
        return preprocess
    edge_length, declared_size = measure_extent(image)
    file_pixel_size = preprocess.source_pixel_size or declared_size
    if file_pixel_size is None or _is_same_size(file_pixel_size, model_pixel_size):
        return preprocess
    mismatch = (
        f"the pixel size is {format_length(file_pixel_size)}, but the model's is {format_length(model_pixel_size)}"
    )
    ignore_advice = f"pass {format_option('data.pixel_size', 'none')} to ignore pixel sizes"
    if preprocess.resize != "native" and not preprocess.cuts_frames:
        if preprocess.field_size and _is_same_size(edge_length * file_pixel_size, preprocess.field_size):
            return preprocess
        raise UnreadableImageError(
            f"{mismatch}, and the field of view differs too; fit with {format_option('data.resize', 'native')} or "
            f"{format_option('data.tile')}, which resample images to one pixel size, or {ignore_advice}"
        )
    scale_factor = file_pixel_size / model_pixel_size
    is_too_large = scale_factor > 1 and (edge_length * scale_factor) ** 2 > MAX_PIXELS and not preprocess.cuts_frames
    if is_too_large or max(scale_factor, 1 / scale_factor) > _MAX_RESAMPLING_FACTOR:
        raise UnreadableImageError(f"{mismatch}, which is too different to resample the image; {ignore_advice}")
    if scale_factor > 1 and not preprocess.allows_upsampling:
        rounded_pixel_size = float(f"{file_pixel_size:.6g}")
        raise UnreadableImageError(
            f"{mismatch}, and upsampling cannot restore the detail; pass "
            f"{format_option('data.pixel_size', rounded_pixel_size)} to upsample anyway, or {ignore_advice}"
        )
    tile_size = round(preprocess.tile / scale_factor) if preprocess.tile else None
    options: dict[str, Any] = preprocess.options | {"tile": tile_size}
    try:
        if preprocess.resize != "native":
            return Preprocess(**options)
        resampling_preprocess = _ResamplingPreprocess(**options)
    except InputError as error:
        raise UnreadableImageError(f"{mismatch}, and at that size {error} Otherwise, {ignore_advice}") from error
    resampling_preprocess.scale_factor = scale_factor
    return resampling_preprocess


def override_pixel_size(trained_preprocess: Preprocess, pixel_size: float | str | None) -> Preprocess:
    """Apply the option ``pixel_size``, which is the size in the new images, to a trained model's preprocessing."""
    # The model's own value comes from the config of its training run, where it was the target of the resampling.
    if pixel_size in (None, trained_preprocess.pixel_size):
        return trained_preprocess
    if pixel_size == "none":
        return trained_preprocess.replace(pixel_size="none")
    if trained_preprocess.pixel_size in (None, "none"):
        raise InputError(f"{format_option('data.pixel_size')} has no effect, because the model has no pixel size.")
    return trained_preprocess.replace(source_pixel_size=pixel_size, allows_upsampling=True)


def _is_same_size(first_size: float, second_size: float) -> bool:
    return math.isclose(first_size, second_size, rel_tol=_SIZE_TOLERANCE)
