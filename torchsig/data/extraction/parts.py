"""Parts, which are the stored rows of some images, and the stores of parts for a table that is written at the end."""

import io
import json
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from torchsig.data.feature_files import OutputTable, TableChunk
from torchsig.data.hashing import compute_hash
from torchsig.outputs.directories import OutputDirectory

# A part or its temporary file.
_GENERATED_NAME = re.compile(r"torchsig-[0-9a-f]{32,}\.npz|\.torchsig-[0-9a-f]{32}\.tmp")


class ImageRecord(NamedTuple):
    """The metadata of one image in a part.

    Attributes:
        name: The name of the image.
        version: The hash of the sizes and timestamps of its files, or ``""`` if they are unknown.
        content_hash: The hash of the bytes from which its rows were computed.
        row_count: The number of its rows.
        notes: The description and the name of each region that cannot be measured.
    """

    name: str
    version: str
    content_hash: str | None
    row_count: int
    notes: list[tuple[str, str]]


class Part(NamedTuple):
    """The ``records`` of some images, and their ``rows`` in the same order."""

    records: list[ImageRecord]
    rows: TableChunk

    def split_images(self, image_names: Collection[str]) -> tuple[Part, Part]:
        """Return a part with the images in ``image_names``, and a part with the other images."""
        selected_records = [record for record in self.records if record.name in image_names]
        other_records = [record for record in self.records if record.name not in image_names]
        is_selected_image = np.array([record.name in image_names for record in self.records], bool)
        is_selected_row = is_selected_image.repeat([record.row_count for record in self.records])
        return (
            Part(selected_records, self.rows.select_rows(is_selected_row)),
            Part(other_records, self.rows.select_rows(~is_selected_row)),
        )

    def compute_content_hash(self) -> str:
        """Hash the name and the content of each image."""
        return compute_hash(*(f"{record.name} {record.content_hash}" for record in self.records))


def parse_records(text: str | bytes) -> list[ImageRecord]:
    """Parse the JSON form of a list of records."""
    return [ImageRecord(*fields) for fields in json.loads(text)]


class PartStore(ABC):
    """The parts of one job. ``schema`` is a table with the columns and the metadata of the job, and no rows."""

    def __init__(self, schema: OutputTable) -> None:
        self.schema = schema

    def iterate_records(self) -> Iterable[tuple[str, list[ImageRecord]]]:
        """Return the name and the records of each part that an earlier run of the same job stored."""
        return []

    @abstractmethod
    def write_part(self, part: Part) -> str:
        """Store ``part`` atomically, and return its name."""

    @abstractmethod
    def read_part(self, part_name: str) -> Part:
        """Return the part ``part_name``."""

    @abstractmethod
    def remove_images(self, part_name: str, image_names: Collection[str]) -> None:
        """Remove the records and the rows of ``image_names`` from the part ``part_name``."""


class MemoryStore(PartStore):
    """Parts in memory."""

    def __init__(self, schema: OutputTable) -> None:
        super().__init__(schema)
        self._parts: dict[str, Part] = {}

    def write_part(self, part: Part) -> str:
        part_name = str(len(self._parts))
        self._parts[part_name] = part
        return part_name

    def read_part(self, part_name: str) -> Part:
        return self._parts[part_name]

    def remove_images(self, part_name: str, image_names: Collection[str]) -> None:
        _, self._parts[part_name] = self._parts[part_name].split_images(image_names)


class TemporaryStore(PartStore):
    """Parts as NPZ files in ``directory``, from which an interrupted job with the same ``job_hash`` resumes."""

    def __init__(self, schema: OutputTable, directory: OutputDirectory, job_hash: str) -> None:
        super().__init__(schema)
        self.directory = directory
        self._prefix = f"torchsig-{job_hash}"
        self._initial_file_names = directory.list_names()

    @property
    def has_earlier_run(self) -> bool:
        """Whether ``directory`` had entries when this store was opened."""
        return bool(self._initial_file_names)

    def iterate_records(self) -> Iterator[tuple[str, list[ImageRecord]]]:
        for part_name in self._initial_file_names:
            if part_name.startswith(self._prefix):
                # Reading all arrays verifies their checksums. The images of a corrupt part are computed again.
                with suppress(ValueError, EOFError, KeyError, zipfile.BadZipFile):
                    yield part_name, self.read_part(part_name).records

    def write_part(self, part: Part) -> str:
        part_name = f"{self._prefix}{part.compute_content_hash()}.npz"
        self._write_file(part_name, part)
        return part_name

    def read_part(self, part_name: str) -> Part:
        with self.directory.open_file(part_name) as stream:
            content = stream.read()
        with np.load(io.BytesIO(content)) as arrays:
            columns = {
                name: arrays[f"column_{index}"].astype(object if column_type is str else column_type)
                for index, (name, column_type) in enumerate(self.schema.named_columns.items())
            }
            return Part(parse_records(arrays["records"].tobytes()), TableChunk(columns, arrays["values"]))

    def remove_images(self, part_name: str, image_names: Collection[str]) -> None:
        _, remaining_part = self.read_part(part_name).split_images(image_names)
        self._write_file(part_name, remaining_part)

    def delete_files(self) -> None:
        """Delete the parts of every job. Unrelated files in ``directory`` are preserved."""
        for name in self.directory.list_names():
            if _GENERATED_NAME.fullmatch(name):
                self.directory.delete_file(name)
        self.directory.delete_if_empty()

    def _write_file(self, part_name: str, part: Part) -> None:
        arrays: dict[str, Any] = {
            f"column_{index}": np.asarray(part.rows.columns[name], column_type)
            for index, (name, column_type) in enumerate(self.schema.named_columns.items())
        }
        stream = io.BytesIO()
        records = np.frombuffer(json.dumps(part.records).encode(), np.uint8)
        np.savez(stream, values=part.rows.values, records=records, **arrays)
        self.directory.write_file(part_name, stream.getvalue())
