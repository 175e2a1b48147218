"""Output tables, which are streamed to Parquet, CSV or NPZ files, and their readers."""

import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from torchsig.data.notes import format_truncated_list
from torchsig.errors import InputError
from torchsig.model.checkpoint import check_format_version
from torchsig.outputs.directories import OutputDirectory, open_directory, split_location
from torchsig.outputs.files import publish_file
from torchsig.outputs.part_names import find_unfinished_shards, parse_part_names
from torchsig.types import Array

FORMAT_VERSION = 1
SUFFIXES = (".parquet", ".csv", ".npz")
METADATA_KEY = b"torchsig"

_METADATA_SUFFIX = ".json"
_ROW_GROUP_BYTES = 1 << 25
# An estimate of the memory of one row's named columns.
_NAMED_COLUMN_BYTES = 256
# Matches text that a spreadsheet evaluates as a formula, with any escaping quotes. Signed numbers do not match.
_FORMULA = re.compile(r"'*(?![+-]\d+(\.\d+)?$)[=+\-@\t\r]")
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


class TableChunk(NamedTuple):
    """Consecutive rows of a table: its named ``columns``, and the float32 matrix ``values`` of all other columns."""

    columns: Mapping[str, Sequence[Any] | Array]
    values: Array

    def select_rows(self, rows: Array) -> TableChunk:
        """Return the ``rows``, which are indices or a boolean mask."""
        return TableChunk({name: np.asarray(column)[rows] for name, column in self.columns.items()}, self.values[rows])


@dataclass(frozen=True)
class OutputTable:
    """A table of float32 value columns between leading and trailing typed columns, which is iterated in chunks.

    Attributes:
        leading_columns: The names and Python types of the first columns.
        value_columns: The names of the float32 columns.
        iterate_chunks: A function that returns a new iterator over the chunks.
        trailing_columns: The names and Python types of the last columns.
        metadata: JSON data that describes what produced the table.
    """

    leading_columns: dict[str, type]
    value_columns: list[str]
    iterate_chunks: Callable[[], Iterator[TableChunk]]
    trailing_columns: dict[str, type] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def named_columns(self) -> dict[str, type]:
        """The names and Python types of the leading and the trailing columns."""
        return self.leading_columns | self.trailing_columns

    def replace_rows(self, chunk: TableChunk) -> OutputTable:
        """Return a table with the same columns and metadata whose rows are ``chunk``."""
        return replace(self, iterate_chunks=partial(iter, [chunk]))

    def build_frame(self) -> pd.DataFrame:
        """Return the entire table in memory, with its metadata in ``attrs``."""
        columns, values = self.concatenate_chunks(list(self.iterate_chunks()))
        frame = pd.DataFrame(values, columns=self.value_columns, copy=False)
        for position, column_name in enumerate(self.leading_columns):
            frame.insert(position, column_name, np.asarray(columns[column_name]))
        for column_name in self.trailing_columns:
            frame.insert(frame.shape[1], column_name, np.asarray(columns[column_name]))
        frame.attrs.update(self.metadata)
        return frame

    def concatenate_chunks(self, chunks: Sequence[TableChunk]) -> TableChunk:
        """Concatenate ``chunks`` into one chunk whose columns are arrays. Text has the dtype ``object``."""
        columns = {}
        for column_name, column_type in self.named_columns.items():
            dtype = object if column_type is str else column_type
            arrays: list[Array] = [np.asarray(chunk.columns[column_name], dtype) for chunk in chunks]
            columns[column_name] = np.concatenate(arrays or [np.empty(0, dtype)])
        empty_values = np.empty((0, len(self.value_columns)), np.float32)
        return TableChunk(columns, np.concatenate([chunk.values for chunk in chunks] or [empty_values]))


def create_table(leading_columns: dict[str, type], value_columns: list[str], chunk: TableChunk) -> OutputTable:
    """Return a picklable table whose rows are ``chunk``."""
    return OutputTable(leading_columns, value_columns, partial(iter, [chunk]))


def escape_formula(cell: str) -> str:
    """Prefix ``cell`` with a quote if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def publish_table_file(path: Path) -> AbstractContextManager[Path]:
    """Return ``publish_file`` for a table. A CSV file and its metadata file are replaced and backed up together."""
    return publish_file(path, [_METADATA_SUFFIX] if path.suffix.lower() == ".csv" else [])


def write_table(path: Path, table: OutputTable) -> None:
    """Write ``table`` to ``path`` atomically. The suffix of ``path`` selects the file format."""
    metadata_text = _format_metadata(table)
    suffix = path.suffix.lower()
    # A stream is passed because Arrow parses a path that contains a colon as a URL.
    with publish_table_file(path) as temporary_path, temporary_path.open("wb") as stream:
        if suffix == ".npz":
            _write_npz(stream, table, metadata_text)
        elif suffix == ".parquet":
            write_parquet(stream, table)
        else:
            _write_csv(stream, table)
            if table.metadata:
                get_metadata_path(temporary_path).write_text(metadata_text, encoding="utf-8")


def read_features(path: str | PathLike[str], *, allow_incomplete: bool = False) -> pd.DataFrame:
    """Read a file or a dataset directory that ``extract`` wrote.

    Args:
        path: A .parquet, .npz or .csv file, or a directory, as a local path or an fsspec URL. A CSV file requires its
            .csv.json file in the same directory.
        allow_incomplete: Whether to read a directory whose job is running, was interrupted or has unfinished tasks.

    Returns:
        A row for each image, object or tile, indexed by image name. The rows of a directory are sorted by that name.
        ``attrs`` contains the format version and the options of the extraction.
    """
    directory, name = split_location(path, "path")
    suffix = Path(name).suffix.lower()
    if suffix not in SUFFIXES or not directory.has_content(name):
        return _read_dataset(open_directory(path, "path"), allow_incomplete)
    metadata = _read_metadata(directory, name)
    region_columns = metadata.get("region_columns", [])
    with directory.open_file(name) as stream:
        if suffix == ".npz":
            with np.load(stream) as arrays:
                index = pd.Index(arrays["image"], name="image")
                frame = pd.DataFrame(arrays["features"], index, arrays["feature_names"])
                for position, column_name in enumerate(region_columns):
                    frame.insert(position, column_name, arrays[column_name])
        elif suffix == ".parquet":
            frame = pd.read_parquet(stream).set_index("image")
        else:
            frame = read_output_csv(stream).set_index("image")
            frame = frame.astype(dict.fromkeys(frame.columns[len(region_columns) :], np.float32)).copy()
    frame.attrs = metadata
    return frame


def _read_dataset(directory: OutputDirectory, allow_incomplete: bool) -> pd.DataFrame:
    file_names = directory.list_names()
    part_names = parse_part_names(file_names)
    if not part_names:
        raise FileNotFoundError(f"{directory} is neither a feature file nor a directory of features.")
    if len({part_name.job_hash for part_name in part_names}) > 1:
        raise InputError(f"{directory} contains the rows of several models or options. Extract to a new directory.")
    if not allow_incomplete and (shard_indices := find_unfinished_shards(file_names)):
        raise InputError(
            f"{directory} is incomplete, because extract has not finished for shard_index "
            f"{format_truncated_list([str(index) for index in shard_indices])}. Run it again, or pass "
            "allow_incomplete=True to read the existing rows."
        )
    metadata = _read_metadata(directory, str(part_names[0]))
    tables = []
    for part_name in part_names:
        with directory.open_file(str(part_name)) as stream:
            tables.append(pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True).read())
    frame: pd.DataFrame = pa.concat_tables(tables).to_pandas().set_index("image")
    if sum(len(table["image"].unique()) for table in tables) > frame.index.nunique():
        raise InputError(
            f"{directory} contains an image in several files, as after two concurrent jobs at a URL. Run extract "
            "again, which removes the duplicate rows."
        )
    # The names of arrays are their positions, which sort as numbers.
    are_positions = frame.index.str.isdecimal().all()
    frame = frame.sort_index(kind="stable", key=lambda names: names.map(int) if are_positions else names)
    frame.attrs = metadata
    return frame


def read_output_csv(source: Path | BinaryIO) -> pd.DataFrame:
    """Read a CSV file that ``write_table`` wrote, with the original names of its images and columns."""
    frame = pd.read_csv(source, converters={"image": _unescape_formula}, keep_default_na=False)
    return frame.rename(columns=_unescape_formula)


def get_metadata_path(csv_path: Path) -> Path:
    """Return the path of the metadata file of ``csv_path``."""
    return csv_path.with_name(csv_path.name + _METADATA_SUFFIX)


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _read_metadata(directory: OutputDirectory, name: str) -> dict[Any, Any]:
    suffix = Path(name).suffix.lower()
    metadata_name = name + _METADATA_SUFFIX if suffix == ".csv" else name
    metadata_text: str | bytes = ""
    if directory.has_content(metadata_name):
        with directory.open_file(metadata_name) as stream:
            if suffix == ".npz":
                metadata_text = str(np.load(stream)["torchsig"])
            elif suffix == ".parquet":
                metadata_text = (pyarrow.parquet.read_schema(stream).metadata or {}).get(METADATA_KEY, "")
            else:
                metadata_text = stream.read()
    if not metadata_text:
        raise InputError(
            f"{directory.format_path(name)} has no torchsig metadata. "
            f"A CSV file requires {name}{_METADATA_SUFFIX} in the same directory."
        )
    metadata: dict[str, Any] = json.loads(metadata_text)
    check_format_version(metadata["format_version"], FORMAT_VERSION, Path(directory.format_path(name)))
    return metadata


def _build_schema(table: OutputTable, escape_text: Callable[[str], str]) -> Any:
    arrow_types = {column_name: _ARROW_TYPES[column_type] for column_name, column_type in table.named_columns.items()}
    column_names = [*table.leading_columns, *table.value_columns, *table.trailing_columns]
    return pa.schema(
        (escape_text(column_name), arrow_types.get(column_name, pa.float32())) for column_name in column_names
    )


def _iterate_row_groups(table: OutputTable, schema: Any, escape_text: Callable[[str], str]) -> Iterator[Any]:
    """Yield Arrow tables of about ``_ROW_GROUP_BYTES``, since a row group has a fixed overhead per column."""

    def build_row_group(chunks: list[TableChunk]) -> Any:
        columns, values = table.concatenate_chunks(chunks)
        named_arrays = [
            [escape_text(cell) for cell in column] if np.asarray(column).dtype == object else column
            for column in columns.values()
        ]
        leading_count = len(table.leading_columns)
        arrays = [*named_arrays[:leading_count], *np.ascontiguousarray(values.T), *named_arrays[leading_count:]]
        return pa.Table.from_arrays(arrays, schema=schema)

    pending_chunks: list[TableChunk] = []
    pending_bytes = 0
    for chunk in table.iterate_chunks():
        pending_chunks.append(chunk)
        pending_bytes += chunk.values.nbytes + _NAMED_COLUMN_BYTES * len(chunk.values)
        if pending_bytes >= _ROW_GROUP_BYTES:
            yield build_row_group(pending_chunks)
            pending_chunks, pending_bytes = [], 0
    if pending_chunks:
        yield build_row_group(pending_chunks)


def write_parquet(stream: BinaryIO, table: OutputTable, footer: Mapping[bytes, str] | None = None) -> None:
    """Write ``table`` to ``stream``. The entries of ``footer`` are stored in the file's metadata, not the schema's."""
    schema = _build_schema(table, escape_text=str).with_metadata({METADATA_KEY: _format_metadata(table)})
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with pyarrow.parquet.ParquetWriter(stream, schema, **options) as writer:
        for row_group in _iterate_row_groups(table, schema, escape_text=str):
            writer.write_table(row_group)
        if footer:
            writer.add_key_value_metadata(footer)


def _format_metadata(table: OutputTable) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **table.metadata})


def _write_csv(stream: BinaryIO, table: OutputTable) -> None:
    schema = _build_schema(table, escape_formula)
    with pyarrow.csv.CSVWriter(stream, schema) as writer:
        for row_group in _iterate_row_groups(table, schema, escape_formula):
            writer.write_table(row_group)


def _write_npz(stream: BinaryIO, table: OutputTable, metadata_text: str) -> None:
    # The first pass collects only the named columns, and the second pass streams the values.
    named_chunks = [TableChunk(chunk.columns, chunk.values[:0].copy()) for chunk in table.iterate_chunks()]
    named_columns = table.concatenate_chunks(named_chunks).columns
    arrays = {column_name: np.asarray(column) for column_name, column in named_columns.items()}
    arrays = {
        column_name: array.astype(str) if array.dtype == object else array for column_name, array in arrays.items()
    }
    arrays |= {"feature_names": np.asarray(table.value_columns), "torchsig": np.asarray(metadata_text)}
    shape = (len(arrays["image"]), len(table.value_columns))
    with zipfile.ZipFile(stream, "w") as archive:
        for column_name, array in arrays.items():
            with archive.open(f"{column_name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
        with archive.open("features.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_2_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for chunk in table.iterate_chunks():
                member.write(chunk.values.astype("<f4").tobytes())
