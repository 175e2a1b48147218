"""Parquet files with a column of encoded images: binary values, or Hugging Face's struct of bytes and path."""

import json
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from torchsig.data.decode import UnreadableImageError
from torchsig.data.notes import format_truncated_list
from torchsig.data.storage.blocks import MAX_BLOCK_BYTES, get_block
from torchsig.data.storage.paths import (
    ContainerContents,
    Location,
    StoredFile,
    StoredPath,
    check_size,
    get_display_path,
)
from torchsig.data.storage.suffixes import split_suffix
from torchsig.data.text import MAX_ROWS
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.outputs.urls import redact_urls

_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


@dataclass(frozen=True, slots=True)
class _ParquetCell(Location):
    """The value of the leaf column ``column_path`` at ``row_index`` of a row group."""

    file: StoredFile
    column_path: str
    row_group_index: int
    row_index: int

    def read_bytes(self) -> bytes:
        cache_key = (self.file, self.column_path, self.row_group_index)
        cells = get_block(cache_key, self._read_row_group, attrgetter("nbytes"))
        content: bytes | None = cells[self.row_index].as_py()
        if content is None:
            raise UnreadableImageError(f"the column {self.column_path} is null in this row")
        return content

    def get_version(self) -> str:
        file_version = self.file.get_version()
        return file_version and f"{file_version} {self.column_path}"

    def _read_row_group(self) -> Any:
        with self.file.open_stream() as stream:
            parquet_file = pyarrow.parquet.ParquetFile(stream)
            byte_count = parquet_file.metadata.row_group(self.row_group_index).total_byte_size
            check_size(byte_count, MAX_BLOCK_BYTES, "the Parquet row group")
            table = parquet_file.read_row_group(self.row_group_index, [self.column_path], use_threads=False)
        return table.flatten().column(0)


def list_parquet_images(file: StoredFile, path: Path, image_column: str | None) -> ContainerContents:
    """List the images of the Parquet ``file`` at ``path`` in row order. Its scalar columns are their labels."""
    with file.open_stream() as stream:
        parquet_file = pyarrow.parquet.ParquetFile(stream)
        field = _select_image_field(parquet_file.schema_arrow, path, image_column)
        if field is None:
            return ContainerContents(paths={}, table=None, failures={})
        table = _read_scalar_columns(parquet_file, path)
        name_columns = [table[column_name].tolist() for column_name in table]
        column_path = field.name
        if pa.types.is_struct(field.type):
            column_path = f"{field.name}.bytes"
            if "path" in field.type.names:
                name_columns.insert(0, parquet_file.read([f"{field.name}.path"]).flatten().column(0).to_pylist())
    metadata = parquet_file.metadata
    names = _select_names(name_columns, metadata.num_rows)
    cells = (
        _ParquetCell(file, column_path, row_group_index, row_index)
        for row_group_index in range(metadata.num_row_groups)
        for row_index in range(metadata.row_group(row_group_index).num_rows)
    )
    no_siblings: dict[str, Location] = {}
    display_path = get_display_path(path)
    paths: dict[str, Path] = {
        name: StoredPath(f"{display_path}/{name}", cell, no_siblings) for name, cell in zip(names, cells, strict=True)
    }
    table = table.drop(columns=[name for name in table if name == "image" or table[name].tolist() == names])
    has_labels = bool(names) and not table.columns.empty
    return ContainerContents(paths, table.assign(image=names) if has_labels else None, failures={})


def read_parquet_manifest(file: StoredFile, path: Path, image_column: str | None) -> Any:
    """Return the scalar columns of the Parquet ``file`` as a DataFrame, or None if it has a column of images."""
    with file.open_stream() as stream:
        parquet_file = pyarrow.parquet.ParquetFile(stream)
        if _select_image_field(parquet_file.schema_arrow, path, image_column) is not None:
            return None
        return _read_scalar_columns(parquet_file, path)


def _select_image_field(schema: Any, path: Path, image_column: str | None) -> Any:
    fields = [field for field in schema if _contains_bytes(field.type)]
    if image_column in schema.names:
        return next((field for field in fields if field.name == image_column), None)
    if len(fields) > 1:
        column_list = format_truncated_list([field.name for field in fields])
        raise InputError(
            f"{get_display_path(path)} has several columns of bytes: {column_list}. "
            f"Set {format_option('data.image_column')} to the column of the images."
        )
    return fields[0] if fields else None


def _contains_bytes(column_type: Any) -> bool:
    if pa.types.is_struct(column_type):
        return "bytes" in column_type.names and column_type.field("bytes").type in _BINARY_TYPES
    return column_type in _BINARY_TYPES


def _read_scalar_columns(parquet_file: Any, path: Path) -> Any:
    """Return a DataFrame in which the class indices of a Hugging Face dataset are replaced by their names."""
    import pandas as pd

    row_count = parquet_file.metadata.num_rows
    if row_count > MAX_ROWS:
        raise InputError(f"{get_display_path(path)} has {row_count:,} rows, and the limit is {MAX_ROWS:,}.")
    schema = parquet_file.schema_arrow
    column_names = [
        field.name for field in schema if not (pa.types.is_nested(field.type) or _contains_bytes(field.type))
    ]
    table = parquet_file.read(column_names).to_pandas(ignore_metadata=True, types_mapper=pd.ArrowDtype)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column_name, feature in features.items():
        if column_name in table and feature.get("_type") == "ClassLabel":
            table[column_name] = table[column_name].map(dict(enumerate(feature["names"])))
    return table


def _select_names(columns: list[list[Any]], row_count: int) -> list[str]:
    """Return the first of ``columns`` that has a distinct image file name in each row, or else the row numbers."""
    for column in columns:
        if all(isinstance(cell, str) for cell in column):
            names = [redact_urls(cell) for cell in column]
            if len(set(names)) == row_count and all(split_suffix(name).suffix for name in names):
                return names
    return [str(row_index) for row_index in range(row_count)]
