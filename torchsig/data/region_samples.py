"""Replacing each image of a table by its masked region, its objects or its tiles."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from torchsig.data.hashing import compute_pixel_hash
from torchsig.data.images.batches import RowBatch, concatenate_row_batches
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.regions import Region, format_region_notes
from torchsig.data.images.snapshots import CONTENT_CHANGED_CAUSE, StaleImagesError
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.notes import format_list_note
from torchsig.data.samples import SampleTable
from torchsig.data.scanning import ScanResult, check_unreadable_images
from torchsig.data.tables.centroids import check_centroids
from torchsig.errors import InputError
from torchsig.types import Array

# The columns that `_summarize_regions` returns: pixel hash, height and width.
_SUMMARY_COLUMN_COUNT = 3


def scan_regions(
    image_samples: SampleTable, images: ImageDataset, loader: BatchLoader, skip_unreadable: bool
) -> ScanResult:
    """Return a row for each region of the scanned ``image_samples``, whose regions ``images`` reads.

    A region inherits the group of its image, and also the target unless ``image_samples.object_targets`` is set.
    """
    rows = concatenate_row_batches(loader.map_dataset("Regions", _summarize_regions, images), _SUMMARY_COLUMN_COUNT)
    image_names = image_samples.names
    changed_images = {
        image_names[index]: cause for index, cause in rows.failures.items() if cause == CONTENT_CHANGED_CAUSE
    }
    if changed_images:
        raise StaleImagesError(changed_images)
    notes = check_unreadable_images(rows.failures, image_samples.files, skip_unreadable and bool(rows.image_indices))
    empty_indices = np.setdiff1d(range(len(image_samples)), [*rows.image_indices, *rows.failures])
    unit = images.preprocess.unit
    notes += format_list_note(f"Images with no {unit}", [image_names[index] for index in empty_indices])
    notes += format_region_notes(rows.region_notes)

    rows = _sort_rows_by_image(rows)
    region_hashes, heights, widths = rows.values.T
    samples = image_samples.select_rows(rows.image_indices)
    sample_hashes = [
        f"{image_hash}/{region_hash}"
        for image_hash, region_hash in zip(samples.image_hashes, region_hashes, strict=True)
    ]
    samples = replace(samples, sample_hashes=sample_hashes, regions=_list_regions(rows), unit=unit)
    labeled_indices = list(range(len(samples)))
    if image_samples.object_targets:
        _check_object_centroids(image_samples, rows)
        samples = _assign_object_targets(samples)
        labeled_indices = [index for index, target in enumerate(samples.targets) if target is not None]
        notes += _format_object_notes(image_samples, samples)
    if not labeled_indices:
        raise InputError(" ".join([f"The images contain no labeled {unit}.", *notes]))
    loader.processes.print_lines(*notes)

    samples = samples.select_rows(labeled_indices).append_notes(notes)
    remaining_names = {file.name for file in samples.files}
    duplicates = [pair for pair in samples.duplicates if remaining_names.issuperset(pair.images)]
    shapes = {(int(heights[index]), int(widths[index])) for index in labeled_indices}
    return ScanResult(replace(samples, duplicates=duplicates), sorted(list(shape) for shape in shapes))


def _summarize_regions(images: Tensor, region_masks: Tensor | None = None) -> Array:
    """Return a row of text for each region with its pixel hash, its height and its width."""
    masks = [None] * len(images) if region_masks is None else list(region_masks)
    height, width = images.shape[-2:]
    return np.array(
        [(compute_pixel_hash(image, mask), height, width) for image, mask in zip(images, masks, strict=True)]
    )


def _sort_rows_by_image(rows: RowBatch[Array]) -> RowBatch[Array]:
    """Sort the rows that several processes returned by image index, preserving the order of each image's regions."""
    order = np.argsort(rows.image_indices, kind="stable")
    region_columns = {name: values[order] for name, values in rows.region_columns.items()}
    return RowBatch(sorted(rows.image_indices), rows.values[order], rows.failures, region_columns)


def _list_regions(rows: RowBatch[Array]) -> list[Region]:
    """Return the object or tile of each row, or an empty list for masked images."""
    if not rows.region_columns:
        return []
    columns = {name: values.tolist() for name, values in rows.region_columns.items()}
    first_row_by_image: dict[int, int] = {}
    regions = []
    for row_index, image_index in enumerate(rows.image_indices):
        box_index = row_index - first_row_by_image.setdefault(image_index, row_index)
        regions.append(Region(image_index, box_index, {name: values[row_index] for name, values in columns.items()}))
    return regions


def _check_object_centroids(image_samples: SampleTable, rows: RowBatch[Array]) -> None:
    """Compare the positions in the label table with the objects in ``rows``, which are sorted by image."""
    row_offsets = np.searchsorted(rows.image_indices, np.arange(len(image_samples) + 1))
    for image_index, targets in enumerate(image_samples.object_targets):
        start, stop = row_offsets[image_index : image_index + 2]
        columns = {name: values[start:stop] for name, values in rows.region_columns.items()}
        check_centroids(targets, columns, image_samples.files[image_index].name)


def _assign_object_targets(samples: SampleTable) -> SampleTable:
    """Replace each row's target with the target of its object, or None if the label table omits the object."""
    targets = [
        target_by_id.get(int(region.columns["object"]))
        for target_by_id, region in zip(samples.object_targets, samples.regions, strict=True)
    ]
    return replace(samples, targets=targets, object_targets=[])


def _format_object_notes(image_samples: SampleTable, object_samples: SampleTable) -> list[str]:
    """Return notes on the objects without a target, and on the targets without an object."""
    unlabeled_names = [
        name for name, target in zip(object_samples.names, object_samples.targets, strict=True) if target is None
    ]
    existing_objects = {(region.image_index, region.columns["object"]) for region in object_samples.regions}
    missing_names = [
        f"{image_samples.files[image_index].name} (object {object_id})"
        for image_index, target_by_id in enumerate(image_samples.object_targets)
        for object_id in target_by_id
        if (image_index, object_id) not in existing_objects
    ]
    return [
        *format_list_note("Unlabeled objects, excluded", unlabeled_names),
        *format_list_note("Label rows without a matching object", missing_names),
    ]
