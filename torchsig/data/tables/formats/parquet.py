"""Reading of Parquet files with pandas, after a check of their uncompressed size."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from torchsig.data.tables.cells import format_cell, normalize_cell
from torchsig.data.tables.formats.rows import ParsedFile, enumerate_rows
from torchsig.data.tables.limits import check_table_shape
from torchsig.data.text import MAX_MEGABYTES, check_uncompressed_size
from torchsig.errors import InputError
from torchsig.model.labels import LabelType

CELLS_PER_BATCH = 1_000_000
DICTIONARY_ROWS_PER_BATCH = 65_536
# The size of one value in bytes. The default applies to INT64 and DOUBLE.
VALUE_SIZE_BY_PHYSICAL_TYPE = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
DEFAULT_VALUE_SIZE = 8


def read_parquet(path: Path) -> ParsedFile:
    """Read ``path`` as a header row followed by the data rows."""
    import pandas as pd
    import pyarrow as pa

    with path.open("rb") as stream:
        _check_file_size(path, stream)
        _check_unique_column_names(path, stream)
        # The pyarrow backend preserves integer columns with nulls. Without the metadata, an index is read as a column.
        frame = pd.read_parquet(
            stream, engine="pyarrow", dtype_backend="pyarrow", to_pandas_kwargs={"ignore_metadata": True}
        )
    arrays = [pa.array(series) for _, series in frame.items()]
    value_types = {column: _get_value_types(array) for column, array in enumerate(arrays)}
    return ParsedFile(enumerate_rows(path, _iterate_rows(list(frame.columns), arrays, len(frame))), value_types)


def _iterate_rows(header: list[str], arrays: list[Any], row_count: int) -> Iterator[Iterable[str]]:
    yield map(normalize_cell, header)
    batch_row_count = 1 + CELLS_PER_BATCH // max(len(arrays), 1)
    for start in range(0, row_count, batch_row_count):
        columns = [array.slice(start, batch_row_count).to_pylist() for array in arrays]
        for values in zip(*columns, strict=True):
            yield map(format_cell, values)


def _get_value_types(array: Any) -> set[LabelType]:
    """Return the type of the values of the Arrow ``array``, or an empty set if all are null."""
    from pyarrow import types

    if array.null_count == len(array):
        return set()
    arrow_type = array.type.value_type if types.is_dictionary(array.type) else array.type
    if types.is_boolean(arrow_type):
        return {"bool"}
    if types.is_integer(arrow_type):
        return {"int"}
    if types.is_floating(arrow_type):
        return {"float"}
    return {"str"}


def _check_unique_column_names(path: Path, stream: BinaryIO) -> None:
    """Raise ``InputError`` for a repeated column name, which pandas would report as an internal Arrow error."""
    from pyarrow.parquet import read_schema

    for name, count in Counter(read_schema(stream).names).items():
        if count > 1:
            raise InputError(f"{path.name} has {count} columns named {name}. Column names must be unique.")


def _check_file_size(path: Path, stream: BinaryIO) -> None:
    """Check the table limits from the file's metadata and string lengths, without materializing its rows."""
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(stream)
    check_table_shape(path, row_count=metadata.num_rows, column_count=metadata.num_columns)
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks_by_column = [[group.column(index) for group in row_groups] for index in range(metadata.num_columns)]
    # Each element of a list counts as a cell.
    value_counts = [sum(chunk.num_values for chunk in chunks) for chunks in chunks_by_column]
    check_table_shape(path, cell_count=sum(value_counts))
    byte_count = 0
    for schema, chunks, value_count in zip(metadata.schema, chunks_by_column, value_counts, strict=True):
        stored_size = sum(chunk.total_uncompressed_size for chunk in chunks)
        check_uncompressed_size(path, byte_count + stored_size)
        if schema.physical_type == "BYTE_ARRAY":
            for batch_size in _iterate_string_sizes(stream, metadata, schema.path, chunks):
                byte_count += batch_size
                check_uncompressed_size(path, byte_count)
        else:
            byte_count += max(stored_size, value_count * _get_value_size(schema))
    check_uncompressed_size(path, byte_count)


def _get_value_size(schema: Any) -> int:
    """Return the size in bytes of one value of a fixed-width column."""
    if schema.physical_type == "FIXED_LEN_BYTE_ARRAY":
        return int(schema.length)
    return VALUE_SIZE_BY_PHYSICAL_TYPE.get(schema.physical_type, DEFAULT_VALUE_SIZE)


def _iterate_string_sizes(stream: BinaryIO, metadata: Any, column_path: str, chunks: list[Any]) -> Iterator[int]:
    """Yield the decoded size in bytes of each batch of a string column, without decoding its dictionary."""
    from pyarrow.parquet import ParquetFile

    if any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings):
        # pyarrow cannot read delta encodings as a dictionary. No value is longer than its chunk, which bounds a batch.
        max_chunk_size = max(chunk.total_uncompressed_size for chunk in chunks)
        parquet_file = ParquetFile(stream, metadata=metadata)
        batch_row_count = int(MAX_MEGABYTES * 1e6 // max_chunk_size)
    else:
        parquet_file = ParquetFile(stream, metadata=metadata, read_dictionary=[column_path])
        batch_row_count = DICTIONARY_ROWS_PER_BATCH
    for batch in parquet_file.iter_batches(batch_row_count, columns=[column_path]):
        yield sum(map(_compute_decoded_size, batch.columns))


def _compute_decoded_size(array: Any) -> int:
    """Return the size in bytes that the Arrow ``array`` has once its dictionary-encoded strings are decoded."""
    import pyarrow as pa
    from pyarrow import compute

    if isinstance(array, pa.DictionaryArray):
        string_lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(string_lengths).as_py() or 0)
    if isinstance(array, pa.StructArray):
        return sum(map(_compute_decoded_size, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _compute_decoded_size(array.values)
    return int(array.nbytes)
