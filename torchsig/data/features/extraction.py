"""Running a module over images, one shard at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from torchsig.data.images.batches import RowBatch, concatenate_row_batches
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.loading.loader import BatchLoader
from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError
from torchsig.layers.base import Module, use_eval_mode
from torchsig.types import Array

# The rows of a shard are stored together, so an interruption loses at most this many images.
MAX_SHARD_SIZE = 512
# The number of leading region columns that identify an object or a tile in an error message.
_REPORTED_REGION_COLUMN_COUNT = 2


def split_into_shards(indices: Sequence[int], min_shard_count: int = 1) -> list[Sequence[int]]:
    """Split ``indices`` into consecutive shards, at least ``min_shard_count`` if ``indices`` is long enough."""
    shard_size = max(1, min(MAX_SHARD_SIZE, math.ceil(len(indices) / min_shard_count)))
    return [indices[start : start + shard_size] for start in range(0, len(indices), shard_size)]


def compute_rows(
    module: Module,
    column_names: Sequence[str],
    images: ImageDataset,
    shards: Sequence[Sequence[int]],
    loader: BatchLoader,
) -> Iterator[RowBatch[Array]]:
    """Yield the float32 output of ``module`` for each of the ``shards`` of ``images``.

    Raises:
        InputError: If a value is not finite. The message names the image and the entry of ``column_names``.
    """
    device = loader.processes.device
    batches_by_shard = [loader.split_into_batches(shard, images) for shard in shards]
    batches = [batch for shard_batches in batches_by_shard for batch in shard_batches]
    # Each worker would compile the module again.
    is_compiled = any(isinstance(submodule, Descriptor) and submodule.is_compiled for submodule in module.modules())
    computes_in_workers = device.type == "cpu" and not is_compiled
    computed_batches = loader.map_batches(type(module).__name__, module, images, batches, computes_in_workers)
    with use_eval_mode(module.to(device)), closing(computed_batches):
        for shard_batches in batches_by_shard:
            rows = concatenate_row_batches(list(islice(computed_batches, len(shard_batches))), len(column_names))
            _check_finite_rows(rows, column_names, images)
            if rows.dark_image_indices and (flag_index := getattr(module, "flag_column_index", None)) is not None:
                rows.values[np.isin(rows.image_indices, rows.dark_image_indices), flag_index] = 1
            if images.preprocess.regions:
                _note_zero_rows(rows, images)
            yield rows.replace_values(rows.values.astype(np.float32, copy=False))


def _check_finite_rows(rows: RowBatch[Array], column_names: Sequence[str], images: ImageDataset) -> None:
    invalid_cells = np.argwhere(~np.isfinite(rows.values))
    if not len(invalid_cells):
        return
    row_index, column_index = invalid_cells[0]
    invalid_value = rows.values[row_index, column_index]
    row_name = _format_row_name(rows, row_index, images)
    raise InputError(f"{column_names[column_index]} is {invalid_value} for the image {row_name}.")


def _note_zero_rows(rows: RowBatch[Array], images: ImageDataset) -> None:
    description = "Regions whose features are all 0, because the descriptor requires more pixels"
    for row_index in np.flatnonzero(~rows.values.any(axis=1)).tolist():
        rows.region_notes.append((description, _format_row_name(rows, row_index, images)))


def _format_row_name(rows: RowBatch[Array], row_index: int, images: ImageDataset) -> str:
    location = [images.get_name(rows.image_indices[row_index])]
    for region_column_name, region_values in islice(rows.region_columns.items(), _REPORTED_REGION_COLUMN_COUNT):
        location.append(f"{region_column_name} {region_values[row_index]}")
    return ", ".join(location)
