"""The values that the search for duplicates retains of each image. Only the perceptual hash is ever stored."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.data.duplicates.perceptual_hashes import compute_gray_images, compute_perceptual_hashes
from torchsig.types import Array

ICON_SIZE = 32
THUMBNAIL_SIZE = 64
# Of a larger data set only a sample is searched for overlaps, which bounds the time and the memory.
MAX_FULLY_SEARCHED_COUNT = 20_000
SAMPLE_SIZE = 5_000
# A thumbnail shows the center of a more elongated image.
_MAX_ASPECT_RATIO = 2
# The mean color is measured on a grid of about this size.
_COLOR_GRID_SIZE = 16


class ImageSummary(NamedTuple):
    """The summaries of one image. Images are ``float16``, which retains faint detail beside a bright caption.

    Args:
        perceptual_hash: The ``(HASH_SIZE,)`` ``uint8`` hash.
        icon: The gray image, stretched to ``(ICON_SIZE, ICON_SIZE)``.
        thumbnail: The gray image with its own aspect ratio, padded with 0 to ``(THUMBNAIL_SIZE, THUMBNAIL_SIZE)``, or
            None if the image is not in the sample that is searched for overlaps.
        statistics: The gray image's mean, log standard deviation and log mean gradient, and two color differences.
    """

    perceptual_hash: Array
    icon: Array
    thumbnail: Array | None
    statistics: Array


def summarize_images(images: Tensor, pixel_hashes: Sequence[str], dataset_size: int) -> list[ImageSummary]:
    """Return the summary of each of the ``(N, C, H, W)`` ``images``, which are part of ``dataset_size`` images.

    ``pixel_hashes`` select the images that get a thumbnail, so the sample is independent of names and order.
    """
    gray_images = compute_gray_images(images)
    hashes = compute_perceptual_hashes(gray_images)
    resized_images = _resize_images(gray_images, ICON_SIZE, ICON_SIZE)
    icons = _normalize_ranges(resized_images).numpy()
    statistics = _compute_statistics(images.cpu(), resized_images)
    sampled_indices = [
        index
        for index, pixel_hash in enumerate(pixel_hashes)
        if dataset_size <= MAX_FULLY_SEARCHED_COUNT or zlib.crc32(pixel_hash.encode()) % dataset_size < SAMPLE_SIZE
    ]
    thumbnails = {}
    if sampled_indices:
        thumbnails = dict(zip(sampled_indices, _compute_thumbnails(gray_images[sampled_indices]), strict=True))
    return [
        ImageSummary(hashes[index], icons[index], thumbnails.get(index), statistics[index])
        for index in range(len(images))
    ]


def stack_images(images: Sequence[Array], indices: Iterable[int]) -> Tensor:
    """Return the icons or thumbnails at ``indices`` as one ``float32`` tensor."""
    return torch.from_numpy(np.stack([images[index] for index in indices])).float()


def iterate_image_batches(images: Sequence[Array], batch_size: int) -> Iterator[Tensor]:
    """Yield ``float32`` stacks of at most ``batch_size`` consecutive ``images``."""
    for indices in batched(range(len(images)), batch_size, strict=False):
        yield stack_images(images, indices)


def _compute_thumbnails(gray_images: Tensor) -> Array:
    height, width = gray_images.shape[1:]
    crop_height, crop_width = min(height, _MAX_ASPECT_RATIO * width), min(width, _MAX_ASPECT_RATIO * height)
    top, left = (height - crop_height) // 2, (width - crop_width) // 2
    crops = gray_images[:, top : top + crop_height, left : left + crop_width]
    scale = THUMBNAIL_SIZE / max(crop_height, crop_width)
    height, width = round(crop_height * scale), round(crop_width * scale)
    thumbnails = _normalize_ranges(_resize_images(crops, height, width))
    return F.pad(thumbnails, (0, THUMBNAIL_SIZE - width, 0, THUMBNAIL_SIZE - height)).numpy()


def _compute_statistics(images: Tensor, gray_images: Tensor) -> Array:
    means = gray_images.mean((1, 2), keepdim=True)
    deviations = (gray_images - means).square().mean((1, 2)).sqrt()
    gradients = gray_images.diff(dim=1).abs().mean((1, 2)) + gray_images.diff(dim=2).abs().mean((1, 2))
    contrasts = torch.stack([deviations, gradients], 1).clamp(min=torch.finfo(torch.float32).tiny).log()
    step = 1 + min(images.shape[2:]) // _COLOR_GRID_SIZE
    channel_means = images[:, :, ::step, ::step].float().nan_to_num(0, 0, 0).mean((2, 3))
    colors = channel_means[:, [0, -1]] - channel_means[:, [images.shape[1] // 2]]
    return torch.cat([means[:, 0], contrasts, colors], 1).numpy()


def _resize_images(gray_images: Tensor, height: int, width: int) -> Tensor:
    resized = _build_resize_matrix(gray_images.shape[1], height) @ gray_images
    return resized @ _build_resize_matrix(gray_images.shape[2], width).T


def _normalize_ranges(gray_images: Tensor) -> Tensor:
    """Map the range of each of the ``(N, H, W)`` images to 0 to 255."""
    minima, maxima = gray_images.amin((1, 2), keepdim=True), gray_images.amax((1, 2), keepdim=True)
    return (255 * (gray_images - minima) / (maxima - minima)).nan_to_num(0).half()


@lru_cache(maxsize=16)
def _build_resize_matrix(input_size: int, output_size: int) -> Tensor:
    """Return the ``(output_size, input_size)`` weights of antialiased linear interpolation."""
    scale = input_size / output_size
    offsets = (torch.arange(output_size)[:, None] + 0.5) * scale - (torch.arange(input_size) + 0.5)
    weights = (1 - offsets.float().abs() / max(scale, 1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)
