"""Small summaries of images, from which the channels, the range and the pixel size of a data set are calibrated."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.arrays import restore_uint8
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.files import ImageFile
from torchsig.data.images.channels import has_color
from torchsig.data.images.decoding import decode_input
from torchsig.data.images.intensity import has_byte_values, summarize_values
from torchsig.data.images.masks import read_region_labels
from torchsig.data.images.nodata import check_undeclared_nodata
from torchsig.data.images.pixel_size import ImageExtent, measure_extent
from torchsig.data.images.preparation import get_min_decoded_size
from torchsig.data.images.snapshots import decode_file
from torchsig.model.preprocess import Preprocess
from torchsig.types import Array

_MAX_SAMPLED_IMAGES = 96
_PLANE_SAMPLE_SIZE = 1 << 12
# The minimum edge length at which a sampled JPEG file is decoded.
_MIN_SAMPLE_EDGE_LENGTH = 32
# Sampling stops after this many consecutive 8-bit color images, since only an unusual file could change the result.
_SUFFICIENT_COLOR_IMAGE_COUNT = 3


@dataclass(frozen=True)
class ImageProfile:
    """The properties of one image that calibration uses.

    Attributes:
        summary: The image's metadata, with the result of ``summarize_values`` as its samples.
        extent: The image's size.
        has_color: Whether the image is RGB with unequal components, or CMYK.
        has_byte_values: Whether the image holds 8-bit values in a wider dtype.
    """

    summary: DecodedImage
    extent: ImageExtent
    has_color: bool
    has_byte_values: bool


def build_profile(file: ImageFile, image: DecodedImage, preprocess: Preprocess) -> ImageProfile:
    """Summarize the valid pixels of ``image``, which was decoded from ``file``, within its mask if it has one."""
    extent = measure_extent(image)
    if not image.has_high_bit_depth:
        summary = replace(image, samples=image.samples[:1, :1].copy(), valid_mask=None, valid_planes=None)
        return ImageProfile(summary, extent, has_color(image), has_byte_values=False)
    region_mask = None if file.mask is None else read_region_labels(file, image, preprocess).values != 0
    check_undeclared_nodata(image, preprocess, region_mask)
    pixels = _sample_planes(image, region_mask)
    is_float_array = file.array is not None and image.is_floating_point
    holds_bytes = restore_uint8(pixels.samples).dtype == np.uint8 if is_float_array else has_byte_values(image)
    return ImageProfile(summarize_values(pixels), extent, has_color(pixels), holds_bytes)


def iterate_sample_profiles(files: Sequence[ImageFile], preprocess: Preprocess) -> Iterator[ImageProfile]:
    """Yield the profiles of the readable images among a bounded number of evenly spaced ``files``."""
    min_edge_length = _MIN_SAMPLE_EDGE_LENGTH if get_min_decoded_size(preprocess) else None
    color_image_count = 0
    for file in _select_evenly_spaced(files, _MAX_SAMPLED_IMAGES):
        if profile := _read_profile(file, preprocess, min_edge_length):
            yield profile
            color_image_count = color_image_count + 1 if is_uint8_color(profile) else 0
        if color_image_count == _SUFFICIENT_COLOR_IMAGE_COUNT:
            return


def read_all_profiles(files: Sequence[ImageFile], preprocess: Preprocess) -> list[ImageProfile]:
    """Return the profiles of all readable ``files``."""
    min_edge_length = get_min_decoded_size(preprocess)
    # At full resolution, each thread would hold an image of unbounded size.
    thread_count = torch.get_num_threads() if min_edge_length else 1
    with ThreadPoolExecutor(thread_count) as executor:
        profiles = executor.map(
            lambda file: _read_profile(file, preprocess, min_edge_length), files, buffersize=2 * thread_count
        )
        return [profile for profile in profiles if profile]


def is_uint8_color(profile: ImageProfile) -> bool:
    """Return whether ``profile`` describes an 8-bit color image that declares no pixel size."""
    return profile.has_color and not profile.summary.has_high_bit_depth and profile.extent.pixel_size is None


def iterate_pixel_counts(files: Sequence[ImageFile], max_count: int) -> Iterator[int]:
    """Yield the stored area of each readable image among ``max_count`` evenly spaced ``files``."""
    for file in _select_evenly_spaced(files, max_count):
        with suppress(UnreadableImageError):
            height, width = decode_file(file).samples.shape[:2]
            yield height * width


def _sample_planes(image: DecodedImage, region_mask: Array | None) -> DecodedImage:
    """Apply ``sample_pixels``, separately to planes that differ in their valid pixels, since any may be selected."""
    if image.valid_planes is None:
        return image.sample_pixels(region_mask)
    is_sampled = image.valid_planes if region_mask is None else image.valid_planes & region_mask[..., None]
    samples = np.zeros((1, _PLANE_SAMPLE_SIZE, image.plane_count), image.samples.dtype)
    for index in np.flatnonzero(is_sampled.any(axis=(0, 1))):
        values = image.samples[..., index][is_sampled[..., index]]
        samples[0, :, index] = values[np.linspace(0, len(values) - 1, _PLANE_SAMPLE_SIZE, dtype=int)]
    return replace(image, samples=samples, valid_mask=None, valid_planes=None).sample_pixels()


def _select_evenly_spaced(files: Sequence[ImageFile], max_count: int) -> list[ImageFile]:
    """Return at most ``max_count`` of ``files``, including the first and the last."""
    indices = np.linspace(0, len(files) - 1, min(max_count, len(files)), dtype=int)
    return [files[index] for index in indices.tolist()]


def _read_profile(file: ImageFile, preprocess: Preprocess, min_edge_length: int | None) -> ImageProfile | None:
    """Return None for an unreadable image, which is reported when its pixels are read."""
    try:
        return build_profile(file, decode_input(file, preprocess, min_edge_length), preprocess)
    except UnreadableImageError:
        return None
