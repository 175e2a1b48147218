"""Cropping regions from one image. A mask, an object and a tile are all a box with an optional mask of its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import NO_VALID_PIXELS_CAUSE, DecodedImage
from torchsig.data.files import ImageFile
from torchsig.data.images.batches import DescriptorInput, ImageStacks
from torchsig.data.images.boxes import OBJECT_MARGIN, Boxes, format_region_name
from torchsig.data.images.decoding import decode_input
from torchsig.data.images.masks import read_region_labels
from torchsig.data.images.preparation import check_pixels, prepare_image, resolve_image_settings
from torchsig.functional.masks import fill_background_same_dtype, zero_background
from torchsig.model.preprocess import Preprocess
from torchsig.model.resizing import MAX_IMAGE_SIZE
from torchsig.model.small_regions import count_interior_pixels, resize_regions
from torchsig.option_names import format_option
from torchsig.types import Array

# The maximum number of pixels in one stack of regions.
MAX_STACK_PIXELS = 1 << 21
NO_INTERIOR_NOTE = "too small or thin to measure texture, which requires 3×3 pixels"
_NEIGHBORHOOD_SIZE = 3


class _StoredRegions(NamedTuple):
    """The stored ``samples`` ``(N, H, W, planes)`` of boxes of one size, and their ``masks`` ``(N, H, W)``."""

    samples: Array
    masks: Array | None


@dataclass(frozen=True)
class SourceImage:
    """A decoded image with its mask or label image, and the boxes of its regions.

    Only the regions are converted to the model's channels and range, so a large image is in memory once.

    Args:
        decoded_image: The stored samples.
        labels: The ``(H, W)`` object ids or booleans, which are 0 at invalid pixels. ``None`` selects every pixel.
        boxes: The regions that contain a valid pixel.
        preprocess: The channels, range and size of the crops.
        label_notes: The notes on how the mask or label image was interpreted.
    """

    decoded_image: DecodedImage
    labels: Array | None
    boxes: Boxes
    preprocess: Preprocess
    label_notes: Sequence[str] = ()
    _invalid_region_columns: Sequence[dict[str, float]] = ()

    @classmethod
    def read_file(cls, file: ImageFile, preprocess: Preprocess, check_range: bool) -> Self:
        """Decode ``file``, and raise ``UnreadableImageError`` if its regions are incompatible with ``preprocess``."""
        decoded_image = decode_input(file, preprocess)
        if not preprocess.regions:
            decoded_image, preprocess = resolve_image_settings(decoded_image, preprocess)
            return cls.from_decoded_image(decoded_image, None, preprocess, check_range)
        labels, label_notes = read_region_labels(file, decoded_image, preprocess)
        # The background must not affect the image's own white level.
        foreground_image, preprocess = resolve_image_settings(
            decoded_image.restrict_valid_mask(labels != 0), preprocess
        )
        decoded_image = replace(foreground_image, valid_mask=decoded_image.valid_mask)
        return replace(cls.from_decoded_image(decoded_image, labels, preprocess, check_range), label_notes=label_notes)

    @classmethod
    def from_decoded_image(
        cls, decoded_image: DecodedImage, labels: Array | None, preprocess: Preprocess, check_range: bool
    ) -> Self:
        """Find the regions of ``labels`` within the valid pixels of ``decoded_image``."""
        shape = decoded_image.samples.shape[:2]
        boxes = _find_boxes(shape, labels, preprocess)
        invalid_region_columns = []
        valid_mask = decoded_image.valid_mask
        if valid_mask is not None:
            labels = valid_mask if labels is None else labels * valid_mask
            all_boxes, boxes = boxes, _find_boxes(shape, labels, preprocess)
            if not (len(boxes) or preprocess.cuts_frames):
                raise UnreadableImageError(NO_VALID_PIXELS_CAUSE)
            invalid_region_columns = [all_boxes.get_columns(index) for index in all_boxes.find_missing_indices(boxes)]
        if labels is not None and preprocess.regions == "objects":
            decoded_image = replace(decoded_image, samples=np.ascontiguousarray(decoded_image.samples))
            labels = np.ascontiguousarray(labels)
        source_image = cls(decoded_image, labels, boxes, preprocess, _invalid_region_columns=invalid_region_columns)
        if len(boxes):
            check_pixels(decoded_image, preprocess, None if labels is None else labels != 0, check_range)
        return source_image

    @property
    def shape(self) -> tuple[int, ...]:
        """The image's height and width."""
        return self.decoded_image.samples.shape[:2]

    @property
    def byte_count(self) -> int:
        """The memory of the samples and the labels."""
        return self.decoded_image.samples.nbytes + (0 if self.labels is None else self.labels.nbytes)

    def list_region_notes(self, image_name: str) -> list[tuple[str, str]]:
        """Return the description and the name of each object or tile that is invalid or too small to measure."""
        unit = self.preprocess.unit.capitalize()
        small_region_columns = [self.boxes.get_columns(index) for index in self._find_boxes_without_interior()]
        columns_by_description = {
            f"{unit} that contain only nodata pixels, excluded": self._invalid_region_columns,
            f"{unit} {NO_INTERIOR_NOTE}": small_region_columns,
        }
        return [(note, image_name) for note in self.label_notes] + [
            (description, format_region_name(image_name, columns))
            for description, region_columns in columns_by_description.items()
            for columns in region_columns
        ]

    def prepare_overview(self, step: int) -> Tensor:
        """Return every ``step``-th row and column in the model's channels and range, as ``(C, H, W)``."""
        return prepare_image(self.decoded_image.subsample_grid(step), self._native_preprocess)

    def crop_region(self, box_index: int) -> DescriptorInput:
        """Return the region in box ``box_index``, with no batch dimension."""
        return self.crop_regions([box_index]).map_tensors(lambda stack: stack[0])

    def crop_regions(self, box_indices: Sequence[int] | Array) -> DescriptorInput:
        """Return a stack of the regions at ``box_indices``, whose boxes have one size, resized for the model."""
        samples, stored_masks = self._gather_regions(box_indices)
        if stored_masks is not None and self.decoded_image.has_high_bit_depth:
            samples = np.where(stored_masks[..., None], samples, 0)
        # Concatenated vertically, the regions are converted as one image.
        concatenated_samples = samples.reshape(-1, *samples.shape[2:])
        concatenated_image = replace(self.decoded_image, samples=concatenated_samples, valid_mask=None)
        images = (
            prepare_image(concatenated_image, self._native_preprocess).unflatten(1, samples.shape[:2]).transpose(0, 1)
        )
        if stored_masks is None:
            return DescriptorInput(self.preprocess.scale(images))
        masks = torch.from_numpy(stored_masks)[:, None]
        if self.preprocess.shape_for(*masks.shape[-2:]) != masks.shape[-2:]:
            filled_images = fill_background_same_dtype(images, masks)
            images, masks = resize_regions(filled_images, masks, self.preprocess, self.preprocess.scale)
            if not masks.flatten(1).any(1).all():
                raise UnreadableImageError(
                    f"the mask lies outside the central square that {format_option('data.resize', 'crop')} retains"
                )
        return DescriptorInput(zero_background(images.contiguous(), masks), masks)

    def crop_all_regions(self) -> ImageStacks:
        """Return all regions in stacks that are cropped on demand, so that memory stays bounded."""
        stack_keys = self.boxes.sizes[:, 0]
        if self.labels is not None and not self.preprocess.regions:
            # Tiles without invalid pixels have no mask, so they form separate stacks.
            stack_keys = np.array([self.labels[self.boxes.get_window(index)].all() for index in range(len(self.boxes))])
        stacks = self._split_into_stacks(np.arange(len(self.boxes)), stack_keys)
        return ImageStacks(map(self.crop_regions, stacks), np.argsort(stack_keys, kind="stable"))

    @cached_property
    def _native_preprocess(self) -> Preprocess:
        return self.preprocess.replace(resize="native")

    def _find_boxes_without_interior(self) -> list[int]:
        """Return the indices of the regions that contain no 3×3 square of pixels."""
        if self.labels is None:
            return []
        # Most regions contain the square at the center of their box, so only the others are searched.
        center_corners = self.boxes.corners + self.boxes.sizes // 2 - _NEIGHBORHOOD_SIZE // 2
        _, center_masks = self._gather_id_masks(self.boxes.ids, center_corners, _NEIGHBORHOOD_SIZE)
        areas = self.boxes.columns.get("area", self.boxes.sizes.prod(axis=1))
        is_small = areas < _NEIGHBORHOOD_SIZE**2
        candidate_indices = np.flatnonzero(~(center_masks.all(axis=(1, 2)) | is_small))
        box_indices: list[int] = np.flatnonzero(is_small).tolist()
        for stack_indices in self._split_into_stacks(candidate_indices, self.boxes.sizes[candidate_indices, 0]):
            masks = self._gather_regions(stack_indices).masks
            if masks is not None:
                interior_counts = count_interior_pixels(torch.from_numpy(masks)[:, None])
                box_indices += stack_indices[interior_counts.numpy() == 0].tolist()
        return box_indices

    def _split_into_stacks(self, box_indices: Array, stack_keys: Array) -> list[Array]:
        """Split ``box_indices`` into groups with equal ``stack_keys`` and at most ``MAX_STACK_PIXELS`` pixels."""
        stacks = []
        for stack_key in np.unique(stack_keys):
            group_indices = box_indices[stack_keys == stack_key]
            box_size = self.boxes.sizes[group_indices[0]]
            pixel_count = max(box_size.prod(), np.prod(self.preprocess.shape_for(*box_size)))
            stack_size = max(1, MAX_STACK_PIXELS // pixel_count)
            stacks += np.split(group_indices, range(stack_size, len(group_indices), stack_size))
        return stacks

    def _gather_regions(self, box_indices: Sequence[int] | Array) -> _StoredRegions:
        samples = self.decoded_image.samples
        if self.labels is None or self.preprocess.regions != "objects":
            windows = [self.boxes.get_window(index) for index in box_indices]
            tile_masks = None if self.labels is None else np.stack([self.labels[window] for window in windows])
            if tile_masks is not None and not self.preprocess.regions and tile_masks.all():
                tile_masks = None
            return _StoredRegions(np.stack([samples[window] for window in windows]), tile_masks)
        # Objects are many and small, and their boxes may extend beyond the image, so one lookup gathers them all.
        size = self.boxes.sizes[box_indices[0], 0]
        pixel_indices, masks = self._gather_id_masks(self.boxes.ids[box_indices], self.boxes.corners[box_indices], size)
        return _StoredRegions(samples.reshape(self.labels.size, -1).take(pixel_indices, 0, mode="clip"), masks)

    def _gather_id_masks(self, ids: Array, corners: Array, size: int) -> tuple[Array, Array]:
        """Return the ``(N, size, size)`` flat indices of the squares at ``corners``, and where they hold ``ids``."""
        assert self.labels is not None
        height, width = self.shape
        offsets = np.arange(size)
        pixel_offsets = (offsets[:, None] * width + offsets).ravel()
        pixel_indices = (corners @ (width, 1))[:, None] + pixel_offsets
        masks = self.labels.take(pixel_indices, mode="clip") == ids[:, None].astype(self.labels.dtype)
        masks = masks.reshape(-1, size, size)
        border_indices = np.flatnonzero(((corners < 0) | (corners + size > (height, width))).any(axis=1))
        rows, columns = corners[border_indices].T[..., None] + offsets
        is_row_in_bounds = (rows >= 0) & (rows < height)
        is_column_in_bounds = (columns >= 0) & (columns < width)
        masks[border_indices] &= is_row_in_bounds[:, :, None] & is_column_in_bounds[:, None]
        return pixel_indices.reshape(masks.shape), masks


def _find_boxes(shape: tuple[int, ...], labels: Array | None, preprocess: Preprocess) -> Boxes:
    height, width = shape
    if labels is None or preprocess.regions != "objects":
        return Boxes.from_tile_grid(height, width, preprocess.tile or max(height, width), labels)
    boxes = Boxes.from_label_image(labels)
    oversized_ids = boxes.ids[boxes.sizes[:, 0] > MAX_IMAGE_SIZE]
    if len(oversized_ids):
        max_diameter = MAX_IMAGE_SIZE - OBJECT_MARGIN
        raise UnreadableImageError(
            f"the diameter of object {oversized_ids[0]} is over the limit of {max_diameter:,} pixels"
        )
    return boxes
