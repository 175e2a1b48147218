"""Computing a shard, which is a pure function of the model, the reading options and a list of images."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from torchsig.data.feature_files import TableChunk
from torchsig.data.features.extraction import compute_rows
from torchsig.data.files import ImageFile
from torchsig.data.images.batches import ImageStacks, RowBatch, StackFunction
from torchsig.data.images.boxes import get_region_column_types
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.regions import open_image_dataset
from torchsig.data.images.snapshots import take_snapshot
from torchsig.data.loading.loader import BatchLoader
from torchsig.errors import InputError
from torchsig.layers.base import Module
from torchsig.model.preprocess import Preprocess
from torchsig.types import Array


@dataclass(frozen=True)
class ShardOptions:
    """The options that, together with the images, determine the rows of a shard.

    Attributes:
        module: Maps prepared images to rows of float values.
        column_names: The name of each output column of ``module``.
        preprocess: The channels, value range, size and regions of the prepared images.
        check_range: Whether to reject an image far outside the range of ``preprocess``.
        hashes_content: Whether to hash the files, so that a later run can reuse their rows.
    """

    module: Module
    column_names: list[str]
    preprocess: Preprocess
    check_range: bool
    hashes_content: bool


class PendingImage(NamedTuple):
    """An image ``file`` to read. It is not decoded if its hash equals ``stored_hash``, the hash of its stored rows."""

    file: ImageFile
    stored_hash: str | None = None


class ImageResult(NamedTuple):
    """The outcome for one image.

    Attributes:
        name: The name of the image.
        content_hash: The hash of the bytes that were read, or None.
        row_count: The number of rows that were computed.
        failure: The reason why the image is unreadable, or None.
        notes: The description and the name of each region that cannot be measured.
    """

    name: str
    content_hash: str | None
    row_count: int
    failure: str | None
    notes: list[tuple[str, str]]


class ShardResult(NamedTuple):
    """A result for each of the ``images`` of a shard, and their ``rows`` in the same order."""

    images: list[ImageResult]
    rows: TableChunk


Shard = Sequence[PendingImage]


def compute_shards(options: ShardOptions, shards: Sequence[Shard], loader: BatchLoader) -> Iterator[ShardResult]:
    """Yield the result of each of ``shards``. The workers of ``loader`` are started once for all of them."""
    pending_images = [image for shard in shards for image in shard]
    if not pending_images:
        return
    files = [image.file for image in pending_images]
    images = open_image_dataset(files, options.preprocess, check_range=options.check_range)
    if options.hashes_content:
        images = _HashingDataset(images, [image.stored_hash for image in pending_images])
    index_ranges = [range(*bounds) for bounds in pairwise(accumulate(map(len, shards), initial=0))]
    batches = compute_rows(options.module, options.column_names, images, index_ranges, loader)
    for batch, indices in zip(batches, index_ranges, strict=True):
        yield _build_result(batch, indices, images)


def _build_result(batch: RowBatch[Array], indices: range, images: ImageDataset) -> ShardResult:
    row_counts = Counter(batch.image_indices)
    notes_by_name = defaultdict(list)
    for description, region_name in batch.region_notes:
        # A shard of objects or tiles has one image. Any other region has the name of its image.
        image_name = images.files[indices[0]].name if images.preprocess.cuts_frames else region_name
        notes_by_name[image_name].append((description, region_name))
    results = []
    for index in indices:
        name = images.files[index].name
        content_hash = batch.content_hashes.get(index)
        results.append(
            ImageResult(name, content_hash, row_counts[index], batch.failures.get(index), notes_by_name[name])
        )
    columns = {"image": np.array([images.files[index].name for index in batch.image_indices], object)}
    for column_name, column_type in get_region_column_types(images.preprocess).items():
        columns[column_name] = batch.region_columns[column_name] if batch.image_indices else np.empty(0, column_type)
    return ShardResult(results, TableChunk(columns, batch.values))


class _HashingDataset(ImageDataset):
    """Reads ``images`` from snapshots, and omits each image whose hash is its entry in ``stored_hashes``."""

    def __init__(self, images: ImageDataset, stored_hashes: Sequence[str | None]) -> None:
        super().__init__(images.files, images.preprocess)
        self._images = images
        self._stored_hashes = stored_hashes

    @property
    def has_unbounded_size(self) -> bool:
        return self._images.has_unbounded_size

    def read_batch(self, indices: Sequence[int], stack_tensors: StackFunction) -> RowBatch[ImageStacks]:
        snapshots: Any = {}
        content_hashes = {}
        failures = {}
        for index in indices:
            try:
                snapshot = take_snapshot(self.files[index])
            except InputError as error:
                failures[index] = str(error)
                continue
            content_hashes[index] = snapshot.content_hash
            if snapshot.content_hash != self._stored_hashes[index]:
                # A dataset reads a file with a `content_hash` again, in order to verify it.
                snapshots[index] = replace(snapshot, content_hash=None)
        if not snapshots:
            return RowBatch([], ImageStacks([], []), failures, content_hashes=content_hashes)
        images = copy.copy(self._images)
        images.files = snapshots
        batch = images.read_batch(list(snapshots), stack_tensors)
        return replace(batch, failures=batch.failures | failures, content_hashes=content_hashes)
