"""Tracking which images of a job have stored rows, in a temporary database so that memory does not grow with them."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np

from torchsig.data.extraction.parts import ImageRecord, Part, PartStore
from torchsig.data.extraction.shards import ImageResult
from torchsig.data.feature_files import TableChunk
from torchsig.data.features import extraction
from torchsig.data.files import ImageFile
from torchsig.data.hashing import compute_hash
from torchsig.data.storage.paths import get_path_version

# The buffered rows are written as a part at any of these limits. A part has a fixed cost for each column.
# The fraction is the ratio of the buffered images to those that this run has written.
MAX_UNSAVED_FRACTION = 0.25
MAX_PART_SHARDS = 8
MAX_PART_BYTES = 1 << 25
MAX_PART_SECONDS = 60
# In the order of the input, rows alternate between the parts of earlier runs and of other tasks.
_MAX_OPEN_PARTS = 32
_TABLES = """
CREATE TABLE stored (name TEXT PRIMARY KEY, part TEXT, version TEXT, content_hash TEXT, row_count INTEGER, notes TEXT);
CREATE TABLE listed (position INTEGER PRIMARY KEY, name TEXT);
CREATE INDEX listed_names ON listed (name);
"""


class _Request(NamedTuple):
    """An image that is being read: its ``file``, its ``version`` before the read, and any stored rows."""

    file: ImageFile
    version: str
    stored_hash: str | None
    stored_part_name: str | None


class _ListedImage(NamedTuple):
    position: int
    part_name: str
    name: str


class _IndexedRows(NamedTuple):
    """The ``rows`` of a part, and the range of each image's rows by its name."""

    rows: TableChunk
    row_ranges: dict[str, range]


class ImageSummary(NamedTuple):
    """The totals of the readable images, the names of those without rows, and the notes on their regions."""

    image_count: int
    row_count: int
    empty_names: list[str]
    region_notes: list[tuple[str, str]]


class RowTracker:
    """Decides which images to read, and writes their rows to ``store``.

    Attributes:
        store: The parts of earlier runs and of this run.
        has_all_images: Whether this run lists every image of the job, as opposed to the first few.
        failures: The reason why each unreadable image failed, by its name.
        reused_count: The number of images whose stored rows are valid.
        removed_count: The number of images whose stored rows this run removed.
    """

    def __init__(self, store: PartStore, tracks_versions: bool, has_all_images: bool) -> None:
        self.store = store
        self.has_all_images = has_all_images
        self.failures: dict[str, str] = {}
        self.reused_count = 0
        self.removed_count = 0
        self._written_image_count = 0
        self._tracks_versions = tracks_versions
        self._requests: dict[str, _Request] = {}
        self._buffered_parts: list[Part] = []
        self._buffered_image_count = 0
        self._buffered_bytes = 0
        self._outdated_names: defaultdict[str, set[str]] = defaultdict(set)
        self._flush_time = time.monotonic()
        # With an empty file name, SQLite moves pages beyond its cache to a temporary file.
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)

    def close(self) -> None:
        """Delete the database."""
        self._database.close()

    def load_records(self) -> None:
        """Read the records of earlier runs."""
        for part_name, records in self.store.iterate_records():
            # Concurrent runs of one job on an object store may each have stored an image.
            repeated_names = {record.name for record in records if self._find_stored_image(record.name)}
            if repeated_names:
                self.store.remove_images(part_name, repeated_names)
            self._insert_records(part_name, [record for record in records if record.name not in repeated_names])

    def request_images(self, files: Sequence[ImageFile]) -> dict[int, str | None]:
        """Append ``files`` to the job. Return the stored content hash, by index, of each file that must be read."""
        stored_hashes = {}
        for index, file in enumerate(files):
            is_repeated = self._database.execute("SELECT 1 FROM listed WHERE name = ?", [file.name]).fetchone()
            self._database.execute("INSERT INTO listed (name) VALUES (?)", [file.name])
            if is_repeated:
                continue
            part_name, stored_version, stored_hash = self._find_stored_image(file.name) or (None, None, None)
            version = self._get_version(file)
            if version and version == stored_version:
                self.reused_count += 1
            else:
                self._requests[file.name] = _Request(file, version, stored_hash, part_name)
                stored_hashes[index] = stored_hash
        return stored_hashes

    def get_requested_file(self, name: str) -> ImageFile:
        """Return the file of the image ``name``, whose result has not been added."""
        return self._requests[name].file

    def add_results(self, results: Sequence[ImageResult], rows: TableChunk) -> None:
        """Record the ``results`` of requested images, and store their ``rows`` once enough have accumulated."""
        records = []
        for result in results:
            request = self._requests.pop(result.name)
            # The stored rows of an unreadable image remain until `remove_absent_images`.
            if result.failure is not None:
                self.failures[result.name] = result.failure
                continue
            if request.stored_part_name:
                if result.content_hash == request.stored_hash:
                    self.reused_count += 1
                    continue
                self._outdated_names[request.stored_part_name].add(result.name)
            # If the file was replaced in the meantime, neither version is known to describe the bytes that were read.
            version = request.version if self._get_version(request.file) == request.version else ""
            records.append(ImageRecord(result.name, version, result.content_hash, result.row_count, result.notes))
        if records:
            self._buffered_parts.append(Part(records, rows))
        self._buffered_image_count += len(records)
        self._buffered_bytes += rows.values.nbytes
        max_image_count = min(
            MAX_PART_SHARDS * extraction.MAX_SHARD_SIZE, MAX_UNSAVED_FRACTION * self._written_image_count
        )
        if (
            self._buffered_image_count >= max_image_count
            or self._buffered_bytes >= MAX_PART_BYTES
            or time.monotonic() - self._flush_time >= MAX_PART_SECONDS
        ):
            self.flush_rows()

    def flush_rows(self) -> None:
        """Write the accumulated rows. Outdated rows are removed first, so that no image is ever stored twice."""
        parts, self._buffered_parts = self._buffered_parts, []
        self._written_image_count += self._buffered_image_count
        self._buffered_image_count = self._buffered_bytes = 0
        self._flush_time = time.monotonic()
        while self._outdated_names:
            self._remove_images(*self._outdated_names.popitem())
        if records := [record for part in parts for record in part.records]:
            rows = self.store.schema.concatenate_chunks([part.rows for part in parts])
            self._insert_records(self.store.write_part(Part(records, rows)), records)

    def remove_absent_images(self) -> None:
        """Remove the stored rows of the images that this run did not list or could not read."""
        query = "SELECT part, name, name IN (SELECT name FROM listed) FROM stored"
        for part_name, name, is_listed in self._database.execute(query):
            if not is_listed or name in self.failures:
                self._outdated_names[part_name].add(name)
        self.flush_rows()

    def summarize_images(self) -> ImageSummary:
        """Count the readable images of this run and their rows, whether reused or computed."""
        image_count = total_row_count = 0
        empty_names = []
        region_notes = []
        query = "SELECT name, row_count, notes FROM listed CROSS JOIN stored USING (name) ORDER BY position"
        for name, row_count, notes_text in self._database.execute(query):
            if name in self.failures:
                continue
            image_count += 1
            total_row_count += row_count
            if row_count == 0:
                empty_names.append(name)
            if notes_text:
                region_notes += [(description, region_name) for description, region_name in json.loads(notes_text)]
        return ImageSummary(image_count, total_row_count, empty_names, region_notes)

    def iterate_chunks(self, one_chunk_per_image: bool) -> Iterator[TableChunk]:
        """Yield all rows in input order. With ``one_chunk_per_image``, an unreadable image yields an empty chunk."""
        query = "SELECT position, part, name FROM listed LEFT JOIN stored USING (name)"
        last_positions = dict(self._database.execute(f"SELECT part, MAX(position) FROM ({query}) GROUP BY part"))
        open_parts: dict[str, _IndexedRows] = {}

        def get_chunk_key(image: _ListedImage) -> tuple[str, int | None]:
            return image.part_name, (image.position if one_chunk_per_image else None)

        images = starmap(_ListedImage, self._database.execute(f"{query} ORDER BY position"))
        for (part_name, _), image_group in groupby(images, get_chunk_key):
            chunk_images = [image for image in image_group if image.name not in self.failures]
            if not chunk_images:
                if one_chunk_per_image:
                    yield self.store.schema.concatenate_chunks([])
                continue
            part = open_parts.pop(part_name, None) or self._read_indexed_rows(part_name)
            if chunk_images[-1].position < last_positions[part_name]:
                open_parts[part_name] = part
                if len(open_parts) > _MAX_OPEN_PARTS:
                    del open_parts[next(iter(open_parts))]
            row_indices = [index for image in chunk_images for index in part.row_ranges[image.name]]
            is_entire_part = row_indices == list(range(len(part.rows.values)))
            yield part.rows if is_entire_part else part.rows.select_rows(np.array(row_indices, int))

    def _read_indexed_rows(self, part_name: str) -> _IndexedRows:
        records, rows = self.store.read_part(part_name)
        row_bounds = pairwise(accumulate((record.row_count for record in records), initial=0))
        row_ranges = {record.name: range(*bounds) for record, bounds in zip(records, row_bounds, strict=True)}
        return _IndexedRows(rows, row_ranges)

    def _find_stored_image(self, name: str) -> tuple[str, str, str] | None:
        """Return the part name, the version and the content hash of the image ``name``."""
        query = "SELECT part, version, content_hash FROM stored WHERE name = ?"
        stored_image: tuple[str, str, str] | None = self._database.execute(query, [name]).fetchone()
        return stored_image

    def _insert_records(self, part_name: str, records: Iterable[ImageRecord]) -> None:
        self._database.executemany(
            "INSERT INTO stored VALUES (?, ?, ?, ?, ?, ?)",
            (
                (name, part_name, version, content_hash, row_count, json.dumps(notes) if notes else None)
                for name, version, content_hash, row_count, notes in records
            ),
        )

    def _remove_images(self, part_name: str, image_names: set[str]) -> None:
        self.store.remove_images(part_name, image_names)
        self._database.executemany("DELETE FROM stored WHERE name = ?", ([name] for name in image_names))
        self.removed_count += len(image_names)

    def _get_version(self, file: ImageFile) -> str:
        """Return text that changes whenever a file of the image or its mask does, or ``""`` if there is none."""
        has_array = file.array is not None or (file.mask is not None and file.mask.array is not None)
        if self._tracks_versions and not has_array:
            with suppress(OSError):
                versions = [get_path_version(path) for path in file.paths_with_mask]
                return compute_hash(*versions) if all(versions) else ""
        return ""
