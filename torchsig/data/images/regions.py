"""Data sets whose items are the masked images, objects or tiles of image files."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchsig.data.disk_cache import DiskCache
from torchsig.data.files import ImageFile
from torchsig.data.images.batches import DescriptorInput, ImageStacks, RowBatch, StackFunction
from torchsig.data.images.boxes import format_region_name, get_region_column_types
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.preparation import get_min_decoded_size, is_too_dark
from torchsig.data.images.reading import prepare_whole_image
from torchsig.data.images.source_image import NO_INTERIOR_NOTE, SourceImage
from torchsig.data.notes import format_list_note
from torchsig.errors import InputError
from torchsig.model.preprocess import Preprocess
from torchsig.model.resizing import MAX_ASPECT_RATIO
from torchsig.model.small_regions import count_interior_pixels
from torchsig.types import Array

# The memory for decoded images during training, which reads regions in random order.
MAX_CACHED_BYTES = 1 << 28
# An overview subsamples a large image to no less than the area of a square of this size.
MIN_OVERVIEW_SIZE = 2048

# The notes of the batch of masked images that the current thread is reading.
_batch_notes: ContextVar[list[tuple[str, str]]] = ContextVar("batch_notes")


@dataclass(frozen=True, slots=True)
class Region:
    """One object or tile.

    Attributes:
        image_index: The index of the source image, which is equal for all regions of that image.
        box_index: The index of the region in the ``Boxes`` of the source image.
        columns: The values that identify the region in a table, such as ``object`` or ``x`` and ``y``.
    """

    image_index: int
    box_index: int
    columns: dict[str, float]

    def format_name(self, image_name: str) -> str:
        """Return a name such as ``a.tif (object 3)`` or ``a.tif (x 0, y 224)``."""
        return format_region_name(image_name, self.columns)


def open_image_dataset(
    files: Sequence[ImageFile], preprocess: Preprocess, cache: DiskCache | None = None, check_range: bool = False
) -> ImageDataset:
    """Return a data set with an item for each file, which includes any mask, objects or tiles of ``preprocess``."""
    if preprocess.cuts_frames:
        return MultiRegionDataset(files, preprocess, cache, check_range)
    if preprocess.regions:
        return MaskedImageDataset(files, preprocess, cache, check_range)
    return ImageDataset(files, preprocess, cache, check_range)


def format_region_notes(region_notes: Iterable[tuple[str, str]]) -> list[str]:
    """Return one note for each description in ``RowBatch.region_notes``, with the count and names of its regions."""
    names_by_description = defaultdict(list)
    for description, name in region_notes:
        names_by_description[description].append(name)
    notes = []
    for description, names in names_by_description.items():
        notes += format_list_note(description, sorted(names))
    return notes


class OverviewDataset(ImageDataset):
    """Small versions of the entire images, for duplicate detection. Their value range is not checked."""

    def _decode_and_prepare_image(self, file: ImageFile) -> DescriptorInput:
        decoded_image = self._decode_file(file, get_min_decoded_size(self.preprocess))
        height, width = decoded_image.samples.shape[:2]
        overview = decoded_image.subsample_grid(max(1, math.isqrt(height * width) // MIN_OVERVIEW_SIZE))
        max_length = MAX_ASPECT_RATIO * min(overview.samples.shape[:2])
        cropped_samples = overview.samples[:max_length, :max_length]
        valid_mask = None if overview.valid_mask is None else overview.valid_mask[:max_length, :max_length]
        return prepare_whole_image(replace(overview, samples=cropped_samples, valid_mask=valid_mask), self.preprocess)


class MaskedImageDataset(ImageDataset):
    """Images with one mask each."""

    def read_batch(self, indices: Sequence[int], stack_tensors: StackFunction) -> RowBatch[ImageStacks]:
        notes: list[tuple[str, str]] = []
        with _batch_notes.set(notes):
            return replace(super().read_batch(indices, stack_tensors), region_notes=notes)

    def _read_input(self, index: int, file: ImageFile) -> DescriptorInput:
        source_image = SourceImage.read_file(file, self.preprocess, self.check_range)
        notes = _batch_notes.get([])
        notes += [(note, file.name) for note in source_image.label_notes]
        if not np.all(source_image.labels):
            region = source_image.crop_region(0)
            if not count_interior_pixels(cast(Tensor, region.region_mask)):
                notes.append((f"Masks {NO_INTERIOR_NOTE}", file.name))
            return region
        # An all-true mask must produce the same pixels as no mask, including the reduced decode of a large JPEG.
        image = super()._read_input(index, file).image
        return DescriptorInput(image, torch.ones_like(image[:1], dtype=torch.bool))


class MultiRegionDataset(ImageDataset):
    """Images that are read one per batch, with a row for each object or tile."""

    @property
    def has_unbounded_size(self) -> bool:
        return True

    def read_batch(self, indices: Sequence[int], stack_tensors: StackFunction) -> RowBatch[ImageStacks]:
        (index,) = indices
        try:
            source_image = SourceImage.read_file(self._open_file(self.files[index]), self.preprocess, self.check_range)
        except (InputError, OSError) as error:
            column_types = get_region_column_types(self.preprocess)
            empty_columns: dict[str, Array] = {
                name: np.empty(0, column_type) for name, column_type in column_types.items()
            }
            return RowBatch([], ImageStacks([], []), {index: str(error)}, empty_columns)
        boxes = source_image.boxes
        has_checked_range = self.check_range and len(boxes) > 0
        is_dark = has_checked_range and is_too_dark(source_image.decoded_image, self.preprocess, source_image.labels)
        return RowBatch(
            [index] * len(boxes),
            source_image.crop_all_regions(),
            region_columns=boxes.columns,
            region_notes=source_image.list_region_notes(self.files[index].name),
            dark_image_indices=[index] if is_dark else [],
        )


class RegionDataset(ImageDataset):
    """Objects or tiles as separate items. ``files`` has the image of each of the ``regions``."""

    def __init__(self, files: Sequence[ImageFile], regions: Sequence[Region], preprocess: Preprocess) -> None:
        super().__init__(files, preprocess)
        self.regions = regions

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread_state"}

    @property
    def has_unbounded_size(self) -> bool:
        return False

    def get_name(self, index: int) -> str:
        return self.regions[index].format_name(self.files[index].name)

    def read_batch(self, indices: Sequence[int], stack_tensors: StackFunction) -> RowBatch[ImageStacks]:
        batch = super().read_batch(indices, stack_tensors)
        # Batches read the images in order, so only the most recent image is read again.
        self._evict_images(max_bytes=0)
        return batch

    @cached_property
    def _thread_state(self) -> threading.local:
        return threading.local()

    @property
    def _cached_images(self) -> dict[int, SourceImage]:
        """The calling thread's decoded images, least recently used first. A shared cache would thrash."""
        return cast(dict[int, SourceImage], vars(self._thread_state).setdefault("images", {}))

    def _open_file(self, file: ImageFile) -> ImageFile:
        # `_read_input` creates a snapshot only if the image is not cached.
        return file

    def _read_input(self, index: int, file: ImageFile) -> DescriptorInput:
        region = self.regions[index]
        source_image = self._cached_images.pop(region.image_index, None)
        if source_image is None:
            source_image = SourceImage.read_file(super()._open_file(file), self.preprocess, self.check_range)
        self._cached_images[region.image_index] = source_image
        self._evict_images(MAX_CACHED_BYTES)
        return source_image.crop_region(region.box_index)

    def _evict_images(self, max_bytes: int) -> None:
        """Evict the least recently used images beyond ``max_bytes``, estimated from the newest, which is retained."""
        cached_images = self._cached_images
        if not cached_images:
            return
        newest_image = next(reversed(cached_images.values()))
        max_count = max(1, max_bytes // newest_image.byte_count)
        for image_index in list(cached_images)[:-max_count]:
            del cached_images[image_index]
