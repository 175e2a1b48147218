"""Conversion of a table file or a DataFrame to a ``LabelTable``."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

from torchsig.data.tables.cells import collect_value_types, format_cell
from torchsig.data.tables.columns import normalize_name
from torchsig.data.tables.formats.delimited import read_delimited_text
from torchsig.data.tables.formats.json_lines import read_json_lines
from torchsig.data.tables.formats.parquet import read_parquet
from torchsig.data.tables.formats.rows import CELLS_PER_CHUNK, SAMPLE_ROW_COUNT, KeyPredicate, ParsedFile, Row
from torchsig.data.tables.formats.workbook import read_workbook
from torchsig.data.tables.label_table import CELL_SEPARATOR, LabelTable
from torchsig.data.tables.limits import check_table_shape
from torchsig.errors import InputError

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet", ".jsonl", ".ndjson"})
UNSUPPORTED_SUFFIXES = frozenset({".xls", ".ods", ".numbers", ".json"})


def read_table(path: Path, key_columns: Sequence[str], is_key: KeyPredicate) -> LabelTable:
    """Read a table file, skipping blank rows, rows above the header and repeated headers.

    Args:
        path: The file. Its suffix selects the format, and an unknown suffix means delimited text.
        key_columns: The possible names of the key column, which identify the header row.
        is_key: Whether a cell is a key, such as an image name. Keys identify the data rows and the worksheet.
    """
    if path.is_dir():
        raise InputError(f"Expected a table file, but {path} is a directory.")
    if not path.is_file():
        raise InputError(f"No such table: {path}")
    try:
        parsed_file = _parse_file(path, is_key)
        header, data_rows = _extract_header(parsed_file.rows, key_columns, is_key)
        packed_columns, line_numbers = _pack_rows(path.name, len(header), data_rows, is_key)
    except InputError, MemoryError:
        raise
    except Exception as error:  # Each parser raises different exception types for a damaged file.
        is_system_error = isinstance(error, OSError) and error.filename
        cause = str(error) if is_system_error else f"it is truncated, damaged or in another format ({error})"
        raise InputError(f"Cannot read the table {path}: {cause}") from error
    value_types = [parsed_file.value_types.get(column, {"str"}) for column in range(len(header))]
    return LabelTable(path.name, header, packed_columns, line_numbers, value_types, parsed_file.notes)


def convert_dataframe(frame: Any, table_name: str) -> LabelTable:
    """Convert the pandas DataFrame ``frame``. Any index but an unnamed integer index becomes a column."""
    if len(frame) == 0:
        raise InputError(f"Found no rows in {table_name}.")
    check_table_shape(table_name, row_count=len(frame), column_count=len(frame.columns))
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    packed_columns = []
    value_types = []
    for _, series in frame.items():
        values = series.astype(object).where(series.notna(), None).tolist()
        packed_columns.append(CELL_SEPARATOR.join(map(format_cell, values)))
        value_types.append(collect_value_types(values))
    header = [format_cell(name) for name in frame.columns]
    return LabelTable(table_name, header, packed_columns, range(1, len(frame) + 1), value_types)


def _parse_file(path: Path, is_key: KeyPredicate) -> ParsedFile:
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} has the unsupported table format {suffix}. Save it as .csv or .xlsx.")
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, is_key)
    if suffix == ".parquet":
        return read_parquet(path)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(path)
    return read_delimited_text(path, is_key)


def _extract_header(
    rows: Iterator[Row], key_columns: Sequence[str], is_key: KeyPredicate
) -> tuple[list[str], Iterator[Row]]:
    """Return the header and the data rows below it. Without a header row, the columns are numbered from 1."""
    sample_rows = list(islice(rows, SAMPLE_ROW_COUNT))
    if not sample_rows:
        return [], rows
    header_index = _find_header_index([row.cells for row in sample_rows], key_columns, is_key)
    if header_index is None:
        column_count = max(len(row.cells) for row in sample_rows)
        return [str(column + 1) for column in range(column_count)], chain(sample_rows, rows)
    header = sample_rows[header_index].cells
    return header, (row for row in chain(sample_rows[header_index + 1 :], rows) if row.cells != header)


def _find_header_index(rows: list[list[str]], key_columns: Sequence[str], is_key: KeyPredicate) -> int | None:
    """Return the index of the header among the leading ``rows``, or ``None`` if the table has no header."""
    width_counts = Counter(map(len, rows))
    modal_width = max(width_counts, key=width_counts.__getitem__)
    data_indices = (index for index, cells in enumerate(rows) if len(cells) >= modal_width and any(map(is_key, cells)))
    data_start = next(data_indices, len(rows))

    key_names = {normalize_name(name) for name in key_columns}
    candidates = [index for index in range(data_start) if _has_column_name(rows[index], key_names)]
    if not candidates and data_start < len(rows) and _has_column_name(rows[data_start], key_names):
        # A header can contain keys, as the class columns 0, 1 and 2 do if there is an image 0.jpg.
        return data_start
    if not candidates:
        candidates = [index for index in range(data_start) if len(rows[index]) >= modal_width]

    def rank_candidate(index: int) -> tuple[int, bool]:
        # A title or a data row can also contain a column name, but is unlikely to be wider than the header.
        precedes_data = index + 1 == data_start < len(rows)
        return len(rows[index]), precedes_data and not _has_common_value(rows[index], rows[data_start:])

    return max(candidates, key=rank_candidate, default=None)


def _has_column_name(cells: list[str], normalized_names: set[str]) -> bool:
    return any(normalize_name(cell) in normalized_names for cell in cells)


def _has_common_value(cells: list[str], data_rows: list[list[str]]) -> bool:
    """Return whether a non-empty cell recurs in its column of ``data_rows``, which indicates a data row."""
    for data_cells in data_rows:
        if data_cells == cells:  # A repeated header.
            continue
        if any(cell and cell == data_cell for cell, data_cell in zip(cells, data_cells, strict=False)):
            return True
    return False


def _pack_rows(
    table_name: str, column_count: int, rows: Iterator[Row], is_key: KeyPredicate
) -> tuple[list[str], Sequence[int]]:
    """Pad or truncate ``rows`` to ``column_count`` cells, and return the packed columns and the line numbers."""
    line_numbers = array("q")
    packed_chunks = []
    for chunk in batched(rows, 1 + CELLS_PER_CHUNK // max(column_count, 1), strict=False):
        check_table_shape(table_name, row_count=len(line_numbers) + len(chunk), column_count=column_count)
        aligned_rows = []
        for line_number, cells in chunk:
            if len(cells) > column_count and any(map(is_key, cells)):
                raise InputError(
                    f"Line {line_number} of {table_name} has {len(cells)} values, but the header has {column_count} "
                    "names. Name every column, and quote values that contain the delimiter."
                )
            if len(cells) != column_count:
                cells = (cells + [""] * column_count)[:column_count]
            aligned_rows.append(cells)
            line_numbers.append(line_number)
        packed_chunks.append(_pack_columns(aligned_rows))
    if not line_numbers:
        raise InputError(f"{table_name} has no rows of data.")
    return _pack_columns(packed_chunks), line_numbers


def _pack_columns(rows: list[list[str]]) -> list[str]:
    return [CELL_SEPARATOR.join(column_cells) for column_cells in zip(*rows, strict=True)]
