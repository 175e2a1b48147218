"""A directory of Parquet files as the store of a job, which a rerun updates and several array tasks share."""

import io
import json
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from torchsig.data.extraction.partitions import Partition
from torchsig.data.extraction.parts import ImageRecord, Part, PartStore, parse_records
from torchsig.data.feature_files import METADATA_KEY, OutputTable, TableChunk, write_parquet
from torchsig.data.hashing import compute_hash
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.outputs.directories import LocalDirectory, OutputDirectory
from torchsig.outputs.locks import lock_file_for_write
from torchsig.outputs.part_names import HASH_LENGTH, PartName, format_marker_name, parse_marker_names, parse_part_names

# Readers of a Parquet dataset ignore either names that start with an underscore, or names with another suffix.
BACKUP_DIRECTORY_NAME = "_previous"
_GRAY_BACKUP_DIRECTORY_NAME = "_previous_gray"
_BACKUP_SUFFIX = ".backup"
_RECORDS_KEY = b"torchsig.images"


class ParquetStore(PartStore):
    """The parts of ``partition`` in the dataset ``directory``. Each file has its records in its footer.

    Rows that are removed from a part are first copied to the subdirectory ``_previous``. From the first
    modification until ``mark_finished``, the dataset has no marker for ``partition``.
    """

    def __init__(self, schema: OutputTable, directory: OutputDirectory, job_hash: str, partition: Partition) -> None:
        super().__init__(schema)
        self.directory = directory
        self._backup_directory = directory.get_subdirectory(BACKUP_DIRECTORY_NAME)
        self._job_hash = job_hash[:HASH_LENGTH]
        self._partition = partition
        self._marker_name = format_marker_name(partition.shard_index, partition.shard_count)
        self._initial_part_names = self._check_files(directory.list_names())
        self._part_numbers = count()
        self._is_modified = False

    def mark_finished(self) -> None:
        """Record that every readable image of this task has its rows."""
        self._check_files(self.directory.list_names())
        self.directory.write_file(self._marker_name, b"")

    def back_up_gray_parts(self) -> None:
        """Move all parts to a subdirectory, so that a job with RGB columns can replace them."""
        self._begin_modification()
        backup_directory = self.directory.get_subdirectory(_GRAY_BACKUP_DIRECTORY_NAME)
        for part_name in map(str, self._check_files(self.directory.list_names())):
            _write_backup(backup_directory, self._read_file(part_name))
            self.directory.delete_file(part_name)

    def _begin_modification(self) -> None:
        """Delete the marker of this task, and those of job arrays of another size, whose shards overlap it."""
        if self._is_modified:
            return
        self._is_modified = True
        file_names = self.directory.list_names()
        # A task with other options may have written its first part in the meantime.
        self._check_files(file_names)
        for marker_name, shard_count in parse_marker_names(file_names).items():
            if marker_name == self._marker_name or shard_count != self._partition.shard_count:
                self.directory.delete_file(marker_name)

    def _check_files(self, file_names: list[str]) -> list[PartName]:
        """Return the parts of all tasks. Raise ``InputError`` if ``file_names`` contains any other dataset."""
        part_names = parse_part_names(file_names)
        for part_name in part_names:
            if part_name.job_hash != self._job_hash:
                raise InputError(
                    f"{self.directory} contains rows that were computed with {self._describe_difference(part_name)}. "
                    "Use a different output directory, or delete this one."
                )
        parquet_names = [name for name in file_names if name.endswith(".parquet") and not name.startswith((".", "_"))]
        if parquet_names and not part_names:
            raise InputError(
                f"{self.directory} contains {parquet_names[0]}, which would be read as a part of the output. "
                "Use a different output directory."
            )
        return part_names

    def iterate_records(self) -> Iterator[tuple[str, list[ImageRecord]]]:
        for part_name in self._initial_part_names:
            if part_name.shard_count == self._partition.shard_count and not self._is_exclusive(part_name):
                continue
            # Another task deletes a shared part once no rows remain in it.
            with suppress(FileNotFoundError):
                records = self._read_valid_records(part_name)
                yield str(part_name), [record for record in records if record.name in self._partition]

    def write_part(self, part: Part) -> str:
        self._begin_modification()
        shard_index, shard_count = self._partition.shard_index, self._partition.shard_count
        content_hash = part.compute_content_hash()[:HASH_LENGTH]
        part_name = str(PartName(shard_index, shard_count, next(self._part_numbers), self._job_hash, content_hash))
        self.directory.write_file(part_name, self._encode_part(part))
        return part_name

    def read_part(self, part_name: str) -> Part:
        parquet_file = pyarrow.parquet.ParquetFile(
            pa.BufferReader(self._read_file(part_name)), page_checksum_verification=True
        )
        try:
            table = parquet_file.read()
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.directory.format_path(part_name)} is corrupt. Delete it, and a rerun computes its rows again."
            ) from error
        columns = {name: table[name].to_numpy() for name in self.schema.named_columns}
        values = np.stack([table[name].to_numpy() for name in self.schema.value_columns], axis=1)
        return Part(parse_records(parquet_file.metadata.metadata[_RECORDS_KEY]), TableChunk(columns, values))

    def remove_images(self, part_name: str, image_names: Collection[str]) -> None:
        with self._lock_part(part_name):
            self._begin_modification()
            removed_part, remaining_part = self.read_part(part_name).split_images(image_names)
            _write_backup(self._backup_directory, self._encode_part(removed_part))
            if remaining_part.records:
                self.directory.write_file(part_name, self._encode_part(remaining_part))
            else:
                self.directory.delete_file(part_name)

    def _is_exclusive(self, part_name: PartName) -> bool:
        """Return whether no concurrent task has images in the part ``part_name``."""
        shard_index, shard_count = self._partition.shard_index, self._partition.shard_count
        # A name's hash modulo the part's shard count determines that hash modulo each divisor of the count.
        return part_name.shard_count % shard_count == 0 and part_name.shard_index % shard_count == shard_index

    def _lock_part(self, file_name: str) -> AbstractContextManager[None]:
        (part_name,) = parse_part_names([file_name])
        if self._is_exclusive(part_name):
            return nullcontext()
        if isinstance(self.directory, LocalDirectory):
            return lock_file_for_write(self.directory.path / file_name)
        raise InputError(
            f"Images in {self.directory.format_path(file_name)} were changed or removed, and a URL has no locks with "
            "which several tasks could update that file. "
            f"Run with {format_option('num_shards', part_name.shard_count)}."
        )

    def _read_valid_records(self, part_name: PartName) -> list[ImageRecord]:
        """Return the records of a part. A truncated or edited file is moved to the backups, and has no records."""
        with self.directory.open_file(str(part_name)) as stream, suppress(pa.ArrowInvalid, KeyError):
            footer = pyarrow.parquet.read_metadata(stream)
            records = parse_records((footer.metadata or {})[_RECORDS_KEY])
            column_count = len(self.schema.named_columns) + len(self.schema.value_columns)
            row_count = sum(record.row_count for record in records)
            if footer.num_rows == row_count and footer.num_columns == column_count:
                return records
        with self._lock_part(str(part_name)):
            self._begin_modification()
            _write_backup(self._backup_directory, self._read_file(str(part_name)))
            self.directory.delete_file(str(part_name))
        return []

    def _read_file(self, file_name: str) -> bytes:
        with self.directory.open_file(file_name) as stream:
            return stream.read()

    def _encode_part(self, part: Part) -> bytes:
        stream = io.BytesIO()
        write_parquet(stream, self.schema.replace_rows(part.rows), {_RECORDS_KEY: json.dumps(part.records)})
        return stream.getvalue()

    def _describe_difference(self, part_name: PartName) -> str:
        """Name an option in which the job of ``part_name`` differs from this job, if its metadata shows one."""
        stored_metadata = _read_job_metadata(self.directory, part_name)
        metadata = json.loads(json.dumps(self.schema.metadata))
        for key in ("preprocess", "descriptor"):
            if key not in stored_metadata or key not in metadata:
                continue
            if stored_metadata[key]["class"] != metadata[key]["class"]:
                return f"{stored_metadata[key]['class']}, not {metadata[key]['class']}"
            for option_name, value in metadata[key]["options"].items():
                if (stored_value := stored_metadata[key]["options"].get(option_name)) != value:
                    return f"{option_name}={stored_value!r:.80}, not {value!r:.80}"
        return "another model, other options, or another version of torchsig or of a custom descriptor's source file"


def read_dataset_channels(directory: OutputDirectory) -> list[str] | None:
    """Return the channel names of the features in the dataset ``directory``, or None if it has no features."""
    for part_name in parse_part_names(directory.list_names()):
        if preprocess_config := _read_job_metadata(directory, part_name).get("preprocess"):
            channel_names: list[str] | None = preprocess_config["options"].get("channels")
            return channel_names
    return None


def _read_job_metadata(directory: OutputDirectory, part_name: PartName) -> dict[str, Any]:
    """Return an empty dict for a part that is corrupt, or that a concurrent task has deleted."""
    metadata: dict[str, Any] = {}
    with (
        suppress(FileNotFoundError),
        directory.open_file(str(part_name)) as stream,
        suppress(pa.ArrowInvalid, KeyError),
    ):
        metadata = json.loads((pyarrow.parquet.read_schema(stream).metadata or {})[METADATA_KEY])
    return metadata


def _write_backup(backup_directory: OutputDirectory, content: bytes) -> None:
    backup_directory.write_file(compute_hash(content) + _BACKUP_SUFFIX, content)
