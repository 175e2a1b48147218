"""The feature store, which computes a frozen descriptor once for each distinct sample."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.data.disk_cache import DiskCache
from torchsig.data.features.extraction import split_into_shards
from torchsig.data.hashing import compute_hash, compute_module_hash
from torchsig.data.loading.processes import ProcessGroup
from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import get_descriptor_parts
from torchsig.functional.primitives.statistics import LazyRows, Rows
from torchsig.model.serialization import is_library_class
from torchsig.types import Array

# Larger matrices are stored in a temporary file, so that memory does not grow with the number of samples.
MAX_BYTES_IN_MEMORY = 1 << 28
_BYTES_PER_VALUE = 4


class FeatureRows(NamedTuple):
    """The features ``values`` ``(N, F)`` of the samples at ``positions`` in a request."""

    positions: Sequence[int]
    values: Array


# Computes one part of a descriptor for the samples at some positions in a request.
ComputeFunction = Callable[[Descriptor, list[int]], Iterable[FeatureRows]]


class _RowFile:
    """Float32 rows by key, in memory up to ``MAX_BYTES_IN_MEMORY`` and in a temporary file beyond."""

    def __init__(self, column_count: int) -> None:
        self.column_count = column_count
        self.offsets: dict[str, int] = {}
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def append_rows(self, keys: Sequence[str], rows: Array) -> None:
        end_offset = self._file.seek(0, os.SEEK_END)
        self._file.write(rows.astype(np.float32, copy=False).tobytes())
        row_bytes = _BYTES_PER_VALUE * self.column_count
        self.offsets |= {key: end_offset + row_index * row_bytes for row_index, key in enumerate(keys)}

    def read_rows(self, keys: Sequence[str], destination: Array) -> None:
        for key, row in zip(keys, destination, strict=True):
            self._file.seek(self.offsets[key])
            self._file.readinto(row.data)

    def truncate_rows(self, max_row_count: int) -> None:
        while len(self.offsets) > max_row_count:
            _, offset = self.offsets.popitem()
            self._file.truncate(offset)


class FeatureStore:
    """The features of one state of a descriptor, by the hash of each sample's pixels.

    A requested row is looked up in this store, then in ``disk_cache``, and is computed only if both lookups miss.

    Args:
        descriptor: The descriptor, whose state must not change while the store is in use.
        processes: The processes among which the missing rows are partitioned. Each process stores all rows.
        disk_cache: The cache of rows that persists between runs.
        previous_store: A store whose rows are reused for the unchanged parts of a ``Concat``, so that a part that
            requires no fitting is computed once for all folds.
    """

    def __init__(
        self,
        descriptor: Descriptor,
        processes: ProcessGroup,
        disk_cache: DiskCache | None = None,
        previous_store: FeatureStore | None = None,
    ) -> None:
        self._processes = processes
        self._disk_cache = disk_cache
        self._parts = get_descriptor_parts(descriptor)
        self._part_hashes = [
            # Two instances of a user's class may differ in attributes that the hash of a module does not cover.
            compute_module_hash(part) if is_library_class(type(part)) else f"{compute_module_hash(part)}/{part_index}"
            for part_index, part in enumerate(self._parts)
        ]
        reusable_files = previous_store._row_files if previous_store else {}
        self._row_files: dict[str, _RowFile] = {
            part_hash: reusable_files.get(part_hash) or _RowFile(part.out_features)
            for part, part_hash in zip(self._parts, self._part_hashes, strict=True)
        }

    def get_features(self, keys: Sequence[str], compute_features: ComputeFunction) -> Rows:
        """Return the features of the sample hashes ``keys``, calling ``compute_features`` for missing rows.

        Returns:
            ``(len(keys), out_features)`` on the CPU. Beyond ``MAX_BYTES_IN_MEMORY``, rows are read on demand.
        """
        for part, part_hash in zip(self._parts, self._part_hashes, strict=True):
            self._add_missing_rows(part, part_hash, keys, compute_features)
        row_files = [self._row_files[part_hash] for part_hash in self._part_hashes]
        column_count = sum(row_file.column_count for row_file in row_files)
        features = LazyRows(partial(_read_features, row_files, keys), (len(keys), column_count))
        return features if _BYTES_PER_VALUE * len(keys) * column_count > MAX_BYTES_IN_MEMORY else features[:]

    def limit_size(self, max_bytes: int) -> None:
        """Discard the newest rows that exceed ``max_bytes``."""
        row_bytes = _BYTES_PER_VALUE * sum(row_file.column_count for row_file in self._row_files.values())
        for row_file in self._row_files.values():
            row_file.truncate_rows(max_bytes // row_bytes)

    def _add_missing_rows(
        self, part: Descriptor, part_hash: str, keys: Sequence[str], compute_features: ComputeFunction
    ) -> None:
        row_file = self._row_files[part_hash]
        missing_positions: dict[str, int] = {}
        for position, key in enumerate(keys):
            if key not in row_file.offsets:
                missing_positions.setdefault(key, position)
        local_positions = list(self._processes.select_local_items(list(missing_positions.values())))
        local_shards = self._load_or_compute_rows(part, part_hash, keys, local_positions, compute_features)
        # The processes exchange one shard each at a time, which bounds the memory.
        while shards := self._processes.gather_items(partial(islice, local_shards, 1)):
            for positions, values in shards:
                row_file.append_rows([keys[position] for position in positions], values)

    def _load_or_compute_rows(
        self,
        part: Descriptor,
        part_hash: str,
        keys: Sequence[str],
        positions: list[int],
        compute_features: ComputeFunction,
    ) -> Iterator[FeatureRows]:
        # The hash of a module does not cover the source of a user's class, so a cached row could be stale.
        if self._disk_cache is None or not is_library_class(type(part)):
            yield from compute_features(part, positions)
            return
        uncached_positions = []
        for shard in split_into_shards(positions):
            cached_rows = {}
            for position in shard:
                row = self._disk_cache.read_array(compute_hash(part_hash, keys[position]))
                if row is None:
                    uncached_positions.append(position)
                else:
                    cached_rows[position] = row
            if cached_rows:
                yield FeatureRows(list(cached_rows), np.stack(list(cached_rows.values())))
        for computed_rows in compute_features(part, uncached_positions):
            for position, row in zip(computed_rows.positions, computed_rows.values, strict=True):
                self._disk_cache.write_array(compute_hash(part_hash, keys[position]), row)
            yield computed_rows


def _read_features(row_files: Sequence[_RowFile], keys: Sequence[str], positions: Array) -> Tensor:
    """Concatenate the columns of ``row_files`` for the ``keys`` at ``positions``."""
    selected_keys = [keys[position] for position in positions.tolist()]
    features = np.empty((len(positions), sum(row_file.column_count for row_file in row_files)), np.float32)
    column_offset = 0
    for row_file in row_files:
        part_features = features[:, column_offset : column_offset + row_file.column_count]
        row_file.read_rows(selected_keys, part_features)
        column_offset += row_file.column_count
    return torch.from_numpy(features)
