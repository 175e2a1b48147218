"""The destinations of the rows of ``extract`` and ``predict``: memory, one file, or a Parquet dataset."""

import csv
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torchsig.data.extraction.parquet_store import BACKUP_DIRECTORY_NAME, ParquetStore, read_dataset_channels
from torchsig.data.extraction.partitions import Partition
from torchsig.data.extraction.parts import MemoryStore, PartStore, TemporaryStore
from torchsig.data.extraction.tracker import RowTracker
from torchsig.data.feature_files import SUFFIXES, OutputTable, escape_formula, get_metadata_path
from torchsig.data.notes import format_count
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.outputs.directories import LocalDirectory, OutputDirectory, open_directory, split_location
from torchsig.outputs.files import publish_file
from torchsig.outputs.locks import lock_directory_for_shard, lock_file_for_job
from torchsig.outputs.paths import StrPath, parse_output_file
from torchsig.outputs.urls import redact_urls

# Writes a table to a local path with `publish_file`.
WriteFunction = Callable[[Path, OutputTable], None]


class Destination:
    """A destination that retains the rows in memory. The subclasses write them to files.

    Attributes:
        local_paths: The local files that publishing replaces.
        is_persistent: Whether a later run can reuse the rows.
        row_location: The file or directory that contains the rows after ``publish_rows``, or None.
    """

    is_persistent = False

    def __init__(self) -> None:
        self.local_paths: list[Path] = []
        self.row_location: str | None = None

    def lock_output(self) -> AbstractContextManager[None]:
        """Return a lock that excludes other jobs from a local output."""
        return nullcontext()

    def open_store(self, schema: OutputTable, job_hash: str) -> PartStore:
        """Return the store for the parts of the job ``job_hash``."""
        return MemoryStore(schema)

    def read_channels(self) -> list[str] | None:
        """Return the channel names of the existing rows that this job updates, or None."""
        return None

    def discard_gray_rows(self) -> None:
        """Prepare for a restart with RGB columns."""

    def publish_rows(
        self, tracker: RowTracker, table: OutputTable, write_table: WriteFunction, has_failed: bool
    ) -> list[str]:
        """Complete the output with ``table``, which has all rows of ``tracker``. Return notes for the console."""
        return []

    def publish_failures(self, failures: Mapping[str, str]) -> list[str]:
        """Write the table of unreadable images. Return a note that names it."""
        return []


class FileDestination(Destination):
    """The file ``name`` in ``directory``. Until the file is complete, its rows are in ``NAME.parts``."""

    is_persistent = True

    def __init__(self, directory: OutputDirectory, name: str) -> None:
        super().__init__()
        self.directory = directory
        self.name = name
        if isinstance(directory, LocalDirectory):
            path = parse_output_file(directory.path / name)
            self.local_paths = [path, get_metadata_path(path)]

    def lock_output(self) -> AbstractContextManager[None]:
        return lock_file_for_job(self.local_paths[0]) if self.local_paths else nullcontext()

    def open_store(self, schema: OutputTable, job_hash: str) -> PartStore:
        self._store = TemporaryStore(schema, self.directory.get_subdirectory(f"{self.name}.parts"), job_hash)
        return self._store

    def publish_rows(
        self, tracker: RowTracker, table: OutputTable, write_table: WriteFunction, has_failed: bool
    ) -> list[str]:
        # The rows of a failed run never replace an earlier table.
        is_partial = has_failed and self.directory.has_content(self.name)
        name = f"{Path(self.name).stem}.partial{Path(self.name).suffix}" if is_partial else self.name
        with self.directory.stage_file(name) as path:
            write_table(path, table)
        self.row_location = self.directory.format_path(name)
        if is_partial:
            path_text = self.directory.format_path(self.name)
            return [f"{path_text} is unchanged, and a rerun resumes from {self._store.directory}."]
        # An interrupted run's parts remain reusable if the failure is transient, such as an unmounted disk.
        if not (has_failed and self._store.has_earlier_run):
            self._store.delete_files()
        return []

    def publish_failures(self, failures: Mapping[str, str]) -> list[str]:
        return _publish_failure_table(self.directory, f"{self.name}.skipped.csv", failures)


class DatasetDestination(Destination):
    """The rows of ``partition`` in the Parquet dataset ``directory``."""

    is_persistent = True

    def __init__(self, directory: OutputDirectory, partition: Partition) -> None:
        super().__init__()
        self.directory = directory
        self.partition = partition

    def lock_output(self) -> AbstractContextManager[None]:
        if not isinstance(self.directory, LocalDirectory):
            return nullcontext()
        return lock_directory_for_shard(self.directory.path, self.partition.shard_index, self.partition.shard_count)

    def open_store(self, schema: OutputTable, job_hash: str) -> PartStore:
        self._store = ParquetStore(schema, self.directory, job_hash, self.partition)
        return self._store

    def read_channels(self) -> list[str] | None:
        return read_dataset_channels(self.directory)

    def discard_gray_rows(self) -> None:
        self._store.back_up_gray_parts()

    def publish_rows(
        self, tracker: RowTracker, table: OutputTable, write_table: WriteFunction, has_failed: bool
    ) -> list[str]:
        # The images of an unmounted disk or an unreachable archive would appear to be removed.
        if tracker.has_all_images and not has_failed:
            tracker.remove_absent_images()
        if tracker.has_all_images:
            self._store.mark_finished()
        self.row_location = str(self.directory)
        if not tracker.removed_count:
            return []
        return [
            f"Moved the earlier rows of {format_count(tracker.removed_count, 'images')} that changed or are no longer "
            f"in the input to {self.directory.format_path(BACKUP_DIRECTORY_NAME)}."
        ]

    def publish_failures(self, failures: Mapping[str, str]) -> list[str]:
        shard_index, shard_count = self.partition.shard_index, self.partition.shard_count
        name = "_skipped.csv" if shard_count == 1 else f"_skipped-{shard_index}-of-{shard_count}.csv"
        return _publish_failure_table(self.directory, name, failures)


def parse_destination(output: StrPath | None, partition: Partition) -> Destination:
    """Return a file for a name with a table's suffix, and a dataset for a directory or a name without a suffix."""
    if output is None:
        return Destination()
    output_text = redact_urls(str(output))
    parent_directory, name = split_location(output)
    suffix = Path(name).suffix.lower()
    has_trailing_slash = output_text.endswith(("/", "\\"))
    if suffix in SUFFIXES and not has_trailing_slash:
        if partition.shard_count > 1:
            raise InputError(
                f"{format_option('num_shards')} requires a directory as {format_option('output')}, such as features/, "
                f"because each task would replace the file {output_text}."
            )
        return FileDestination(parent_directory, name)
    directory = open_directory(output)
    is_local_directory = isinstance(directory, LocalDirectory) and directory.path.is_dir()
    if suffix and not (has_trailing_slash or is_local_directory):
        raise InputError(
            f"output must be a file whose name ends in {', '.join(SUFFIXES)}, or a directory that ends in /, "
            f"got {output_text}."
        )
    if isinstance(directory, LocalDirectory) and directory.path.exists() and not is_local_directory:
        raise InputError(f"Cannot write a dataset to {output_text}: the path exists and is not a directory.")
    return DatasetDestination(directory, partition)


def _publish_failure_table(directory: OutputDirectory, name: str, failures: Mapping[str, str]) -> list[str]:
    """Write ``failures`` to the file ``name``. Without failures, only the table of an earlier run is replaced."""
    if not failures and not directory.has_content(name):
        return []
    with (
        directory.stage_file(name) as path,
        publish_file(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(["image", "cause"])
        writer.writerows(map(escape_formula, failure) for failure in failures.items())
    return [f"{directory.format_path(name)} lists the unreadable images."] if failures else []
