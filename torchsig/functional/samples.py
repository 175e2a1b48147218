"""Deterministic samples of the images, and of the points of their feature maps, on which layers are fitted."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.masks import check_mask, zero_background
from torchsig.functional.pooling import compute_point_weights, flatten_to_points
from torchsig.functional.tensors import check_images

Images = Tensor | Sequence[Tensor]

_AREA_SAMPLE_SIZE = 64
_POINT_SAMPLE_SIZE = 30_000
# The maximum number of samples from a feature map, as a multiple of its point count.
_MAX_OVERSAMPLING_FACTOR = 4


class MaskedBatch(NamedTuple):
    """Images or feature maps ``(N, C, H, W)``, and optionally the boolean or weight ``mask`` ``(N or 1, 1, H, W)``."""

    images: Tensor
    mask: Tensor | None


def count_channels(images: Images) -> int:
    """Return the channel count of a batch or a list of images. A mix of gray and RGB images counts as RGB."""
    batches = [images] if isinstance(images, Tensor) else images
    for batch in batches:
        check_images(batch)
        if batch.shape[-3] > 1:
            return batch.shape[-3]
    return 1


def has_identical_channels(images: Images, masks: Images | None) -> bool:
    """Return whether all channels are equal in each of ``images``, at the pixels inside ``masks``."""
    for batch in iterate_shuffled_images(images, masks):
        reference_channel = batch.images[:, :1]
        if not (batch.images == reference_channel).all():
            return False
    return True


def estimate_median_area(images: Images, masks: Images | None) -> float:
    """Return the median pixel count of a sample of ``images``, or of their ``masks``."""
    areas: list[float] = []
    for image, mask in islice(iterate_shuffled_images(images, masks), _AREA_SAMPLE_SIZE):
        if mask is None:
            height, width = image.shape[-2:]
            areas.append(height * width)
        else:
            image_mask = mask[0]
            areas.append(float(image_mask.float().sum()))
    _check_image_count(len(areas))
    return median(areas)


def iterate_shuffled_images(images: Images, masks: Images | None) -> Iterator[MaskedBatch]:
    """Yield each image as ``(1, C, H, W)``, zeroed outside its validated mask, in a fixed pseudorandom order."""
    if isinstance(images, Tensor):
        check_images(images)
        if isinstance(masks, Tensor):
            masks = masks.expand(*images.shape[:-3], 1, *masks.shape[-2:]).reshape(-1, 1, *masks.shape[-2:])
        images = images.reshape(-1, *images.shape[-3:])
    if masks is not None and len(masks) != len(images):
        raise InputError(f"masks must contain one mask for each of the {len(images)} images, got {len(masks)}.")
    for index in torch.randperm(len(images), generator=torch.Generator().manual_seed(0), device="cpu").tolist():
        image = images[index]
        check_images(image)
        image = image.reshape(-1, *image.shape[-3:])
        mask = None if masks is None else check_mask(masks[index], image)
        yield MaskedBatch(zero_background(image, mask), mask)


def sample_points(weighted_maps: Iterable[MaskedBatch], map_count: int) -> Tensor:
    """Draw a deterministic sample ``(P, C)`` on the CPU, equally from each of the ``map_count`` feature maps."""
    _check_image_count(map_count)
    generator = torch.Generator().manual_seed(0)
    points_per_map = math.ceil(_POINT_SAMPLE_SIZE / map_count)
    samples = []
    for maps, mask in weighted_maps:
        points = flatten_to_points(maps.detach()).flatten(0, -2)
        if not points.isfinite().all():
            raise InputError(
                f"The inputs of fit() must be finite, got a feature map of shape {tuple(maps.shape[-3:])} with "
                f"{int((~points.isfinite()).sum())} NaN or infinite values."
            )
        cumulative_weights = compute_point_weights(maps, mask).flatten().cpu().double().cumsum(0)
        sample_count = min(points_per_map, _MAX_OVERSAMPLING_FACTOR * len(points))
        quantiles = torch.rand(sample_count, generator=generator, dtype=torch.float64, device="cpu")
        total_weight = cumulative_weights[-1]
        point_indices = torch.searchsorted(cumulative_weights, quantiles * total_weight)
        samples.append(points[point_indices].cpu())
    return torch.cat(samples)


def _check_image_count(image_count: int) -> None:
    if image_count == 0:
        raise InputError("fit() requires at least one image, got 0.")
