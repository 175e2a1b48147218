"""Resizing masked images so that a small region keeps enough pixels to measure its texture.

A crop is a map of pixel indices with the shape of the resized image. No shape depends on the values of a mask, so
eager calls, ``torch.compile`` and export select the same pixels.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.tensors import is_eager
from torchsig.model.preprocess import Preprocess
from torchsig.model.resizing import MIN_IMAGE_SIZE

# A resized region is small if it has fewer interior pixels than the smallest supported image. The limit is also at
# most a fraction of the resized image, so that a small `image_size` does not make every region small.
_MIN_INTERIOR_PIXEL_COUNT = (MIN_IMAGE_SIZE - 2) ** 2
_MIN_INTERIOR_FRACTION = 1 / 256
# The maximum number of consecutive empty rows or columns that a crop retains between the parts of a region.
_MAX_GAP_LENGTH = 16
# The edge length of the blocks into which a long, thin region is cut, and the offset between the packed blocks.
_BLOCK_SIZE = 16
_BLOCK_STRIDE = 18
# Sampling steps are integer multiples of the inverse of this value, so that every backend rounds identically.
_STEP_DENOMINATOR = 256


class RegionCrop(NamedTuple):
    """A selection of pixels from each image, in the resized shape.

    Attributes:
        pixel_indices: ``(..., 1, H', W')``, the row-major index of each selected pixel in its image.
        masks: ``(..., 1, H', W')``, the mask at those pixels, which is zero in the padding.
    """

    pixel_indices: Tensor
    masks: Tensor


class _SampledAxis(NamedTuple):
    """The ``(..., length)`` ``positions`` that an output axis reads, and whether each ``is_valid`` or is padding."""

    positions: Tensor
    is_valid: Tensor


def count_interior_pixels(masks: Tensor) -> Tensor:
    """Count the pixels whose 3×3 neighborhood lies within the boolean ``masks`` ``(..., 1, H, W)``, as ``(...)``."""
    eroded_masks = masks[..., :-2] & masks[..., 1:-1] & masks[..., 2:]
    eroded_masks = eroded_masks[..., :-2, :] & eroded_masks[..., 1:-1, :] & eroded_masks[..., 2:, :]
    return eroded_masks.sum((-3, -2, -1))


def resize_regions(
    images: Tensor, masks: Tensor, preprocess: Preprocess, resize_images: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Resize ``images`` and their ``masks`` to the shape that ``preprocess`` produces, or crop them if they are small.

    Args:
        images: ``(..., C, H, W)``, with the background filled by ``fill_background_same_dtype``.
        masks: ``(..., 1, H, W)`` booleans, or weights with a maximum of 1.
        preprocess: The target size.
        resize_images: ``preprocess.scale`` or ``preprocess.prepare``.
    """
    resized_images = resize_images(images)
    resized_masks = preprocess.scale_mask(masks)
    crop = crop_small_regions(masks, resized_masks, preprocess)
    if crop is None:
        return resized_images, resized_masks
    is_cropped = (crop.masks > 0).flatten(-3).any(-1)[..., None, None, None]
    cropped_images = resize_images(_gather_pixels(images, crop.pixel_indices))
    selected_images = torch.where(is_cropped, cropped_images, resized_images)
    return selected_images, _select_masks(is_cropped, crop.masks, resized_masks)


def crop_small_regions(masks: Tensor, resized_masks: Tensor, preprocess: Preprocess) -> RegionCrop | None:
    """Crop each region that is small in ``resized_masks`` at its stored resolution, or subsample it until it fits.

    Returns:
        The crop, whose mask is empty for each region that is not cropped, or ``None`` if none needs cropping.
    """
    height, width = resized_masks.shape[-2:]
    if not preprocess.crops_small_regions or (masks.shape[-2] <= height and masks.shape[-1] <= width):
        return None
    min_interior_count = min(_MIN_INTERIOR_PIXEL_COUNT, _MIN_INTERIOR_FRACTION * height * width)

    def is_small_region(region_masks: Tensor) -> Tensor:
        return (count_interior_pixels(region_masks > 0.5) < min_interior_count)[..., None, None, None]

    if masks.is_cpu and is_eager(masks) and not is_small_region(resized_masks).any():
        return None
    box_crop = _crop_to_bounding_box(masks, height, width)
    block_crop = _pack_occupied_blocks(masks, height, width)
    uses_blocks = is_small_region(box_crop.masks) & _has_more_pixels(block_crop.masks, box_crop.masks)
    crop_masks = _select_masks(uses_blocks, block_crop.masks, box_crop.masks)
    is_cropped = is_small_region(resized_masks) & _has_more_pixels(crop_masks, resized_masks)
    pixel_indices = torch.where(uses_blocks, block_crop.pixel_indices, box_crop.pixel_indices)
    return RegionCrop(pixel_indices, _clear_masks(crop_masks, is_cropped))


def _has_more_pixels(masks: Tensor, other_masks: Tensor) -> Tensor:
    """Return whether each mask has more interior pixels than the other, or as many and a greater area."""
    is_inside = masks > 0.5
    is_inside_other = other_masks > 0.5
    interior_difference = count_interior_pixels(is_inside) - count_interior_pixels(is_inside_other)
    area_difference = is_inside.sum((-3, -2, -1)) - is_inside_other.sum((-3, -2, -1))
    return (torch.where(interior_difference == 0, area_difference, interior_difference) > 0)[..., None, None, None]


def _crop_to_bounding_box(masks: Tensor, height: int, width: int) -> RegionCrop:
    """Crop to each region, without the empty rows and columns between its distant parts."""
    is_inside = masks > 0
    row_indices, row_count = _list_true_indices(_fill_short_gaps(is_inside.any(-1)))
    column_indices, column_count = _list_true_indices(_fill_short_gaps(is_inside.any(-2)))
    rows, columns = _sample_grid(row_count, column_count, height, width)
    return _create_crop(
        masks,
        row_indices.gather(-1, rows.positions)[..., None],
        column_indices.gather(-1, columns.positions)[..., None, :],
        rows.is_valid[..., None] & columns.is_valid[..., None, :],
    )


def _pack_occupied_blocks(masks: Tensor, height: int, width: int) -> RegionCrop:
    """Arrange the blocks that a long, thin region occupies in a grid, with background between them."""
    is_inside = F.pad(masks > 0, (0, -masks.shape[-1] % _BLOCK_SIZE, 0, -masks.shape[-2] % _BLOCK_SIZE))
    is_occupied = is_inside.unflatten(-2, (-1, _BLOCK_SIZE)).any(-2).unflatten(-1, (-1, _BLOCK_SIZE)).any(-1)
    block_indices, block_count = _list_true_indices(is_occupied.flatten(-2))
    # The grid has the fewest columns with which it is no taller than the output's aspect ratio.
    column_counts = torch.arange(is_occupied.shape[-2] * is_occupied.shape[-1], device=masks.device) + 1
    column_count = (column_counts * column_counts * height < block_count * width).sum(-1, keepdim=True) + 1
    row_count = _divide_rounding_up(block_count, column_count)
    rows, columns = _sample_grid(row_count * _BLOCK_STRIDE, column_count * _BLOCK_STRIDE, height, width)

    row_positions = rows.positions[..., None]
    column_positions = columns.positions[..., None, :]
    row_offsets = row_positions % _BLOCK_STRIDE
    column_offsets = column_positions % _BLOCK_STRIDE
    grid_indices = row_positions // _BLOCK_STRIDE * column_count[..., None] + column_positions // _BLOCK_STRIDE
    is_valid = rows.is_valid[..., None] & columns.is_valid[..., None, :] & (grid_indices < block_count[..., None])
    source_blocks = _gather_pixels(block_indices[..., None, :], grid_indices * is_valid)
    source_rows = source_blocks // is_occupied.shape[-1] * _BLOCK_SIZE + row_offsets
    source_columns = source_blocks % is_occupied.shape[-1] * _BLOCK_SIZE + column_offsets
    is_valid = is_valid & (row_offsets < _BLOCK_SIZE) & (column_offsets < _BLOCK_SIZE)
    return _create_crop(masks, source_rows, source_columns, is_valid)


def _sample_grid(row_count: Tensor, column_count: Tensor, height: int, width: int) -> tuple[_SampledAxis, _SampledAxis]:
    """Center a grid in ``height`` × ``width`` pixels, with the smallest step of at least 1 at which it fits."""
    vertical_step = _divide_rounding_up(row_count * _STEP_DENOMINATOR, height)
    horizontal_step = _divide_rounding_up(column_count * _STEP_DENOMINATOR, width)
    step = torch.maximum(vertical_step, horizontal_step).clamp(min=_STEP_DENOMINATOR)

    def sample_axis(input_length: Tensor, output_length: int) -> _SampledAxis:
        doubled_offsets = 2 * torch.arange(output_length, device=step.device) + 1 - output_length
        numerators = doubled_offsets * step + input_length * _STEP_DENOMINATOR
        is_valid = (numerators >= 0) & (numerators < 2 * _STEP_DENOMINATOR * input_length)
        return _SampledAxis(numerators * is_valid // (2 * _STEP_DENOMINATOR), is_valid)

    return sample_axis(row_count, height), sample_axis(column_count, width)


def _create_crop(masks: Tensor, rows: Tensor, columns: Tensor, is_valid: Tensor) -> RegionCrop:
    is_valid = is_valid & (rows < masks.shape[-2]) & (columns < masks.shape[-1])
    pixel_indices = (rows * masks.shape[-1] + columns) * is_valid
    return RegionCrop(pixel_indices, _clear_masks(_gather_pixels(masks, pixel_indices), is_valid))


def _fill_short_gaps(is_occupied: Tensor) -> Tensor:
    """Extend each run of true values along the last axis by ``_MAX_GAP_LENGTH``, except for the last run."""
    counts = is_occupied.long().cumsum(-1)
    earlier_counts = F.pad(counts, (_MAX_GAP_LENGTH + 1, 0))[..., : counts.shape[-1]]
    return is_occupied | ((counts > earlier_counts) & (counts < counts[..., -1:]))


def _list_true_indices(is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices along the last axis, with those of true values first, and their ``(..., 1)`` count."""
    ranks = is_selected.long().cumsum(-1)
    count = ranks[..., -1:]
    indices = torch.arange(ranks.shape[-1], device=ranks.device).expand_as(ranks)
    destinations = torch.where(is_selected, ranks - 1, count + indices - ranks)
    return ranks.scatter(-1, destinations, indices), count


def _gather_pixels(images: Tensor, pixel_indices: Tensor) -> Tensor:
    flat_indices = pixel_indices.flatten(-2).expand(*images.shape[:-2], -1)
    pixels: Tensor = images.flatten(-2).gather(-1, flat_indices).unflatten(-1, pixel_indices.shape[-2:])
    return pixels


def _select_masks(condition: Tensor, masks: Tensor, other_masks: Tensor) -> Tensor:
    """Return ``torch.where`` of the arguments, which onnxruntime does not implement for booleans."""
    if masks.dtype == torch.bool:
        return (condition & masks) | (~condition & other_masks)
    return torch.where(condition, masks, other_masks)


def _clear_masks(masks: Tensor, is_retained: Tensor) -> Tensor:
    return _select_masks(is_retained, masks, torch.zeros_like(masks))


def _divide_rounding_up(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return (dividend + divisor - 1) // divisor
