"""Reading of delimited text, such as CSV and TSV, with pandas."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from torchsig.data.tables.cells import normalize_cell
from torchsig.data.tables.formats.rows import (
    CELLS_PER_CHUNK,
    SAMPLE_ROW_COUNT,
    KeyPredicate,
    ParsedFile,
    enumerate_rows,
    iterate_lines,
)
from torchsig.data.tables.limits import check_table_shape
from torchsig.data.text import decode_text_file
from torchsig.errors import InputError

# In order of priority, for ties.
DELIMITERS = ("\t", ";", ",", "|")
QUOTED_TEXT = re.compile(r'"[^"]*"')
# pandas has a fixed cost for each column of each chunk, which would dominate with fewer rows.
MIN_ROWS_PER_CHUNK = 100


def read_delimited_text(path: Path, is_key: KeyPredicate) -> ParsedFile:
    """Read the rows of the delimited text file ``path``. Every cell is a string, including ``007`` and ``NA``."""
    text, notes = decode_text_file(path)
    delimiter = _detect_delimiter(path, text, is_key)
    column_count = _count_columns(path, text, delimiter)
    check_table_shape(path, row_count=text.count("\n") - 1, column_count=column_count)
    return ParsedFile(enumerate_rows(path, _parse_rows(path, text.encode(), delimiter, column_count)), notes=notes)


def _parse_rows(path: Path, content: bytes, delimiter: str, column_count: int) -> Iterator[Iterator[str]]:
    """Yield the normalized cells of each row. Blank rows are included, so that positions equal line numbers."""
    import pandas as pd

    try:
        with pd.read_csv(
            io.BytesIO(content),
            sep=delimiter,
            header=None,
            names=range(column_count),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            chunksize=max(CELLS_PER_CHUNK // column_count, MIN_ROWS_PER_CHUNK),
        ) as chunks:
            for chunk in chunks:
                for cells in chunk.to_numpy().tolist():
                    yield map(normalize_cell, cells)
    except pd.errors.ParserError as error:
        # pandas reports this error with a 0-based row index, and the others with a line number.
        match = re.search(r"EOF inside string starting at row (\d+)", str(error))
        if match is None:
            raise
        raise InputError(f"Line {int(match[1]) + 1} of {path.name} has an unclosed quote.") from error


def _count_columns(path: Path, text: str, delimiter: str) -> int:
    """Return the maximum field count of a line in ``text``. pandas counts only line 1, which may be a title."""
    column_count = max(map(len, _parse_sample(path, text, delimiter)), default=0)
    for line in iterate_lines(path, text):
        if line.count(delimiter) >= column_count:
            column_count = max(column_count, QUOTED_TEXT.sub("", line).count(delimiter) + 1)
    return max(column_count, 1)


def _detect_delimiter(path: Path, text: str, is_key: KeyPredicate) -> str:
    """Detect the delimiter from the leading rows. pandas' ``sep=None`` uses only row 1, which may be a title."""
    row_counts = {delimiter: _count_equal_width_rows(path, text, delimiter) for delimiter in DELIMITERS}
    if any(row_counts.values()):
        return max(row_counts, key=row_counts.__getitem__)
    # The file is either space-delimited, or one column of names that may contain spaces.
    return max((" ", "\t"), key=lambda delimiter: _count_key_rows(path, text, delimiter, is_key))


def _count_equal_width_rows(path: Path, text: str, delimiter: str) -> int:
    """Return the maximum number of leading rows that ``delimiter`` splits into the same number of fields, above 1."""
    try:
        sample_rows = _parse_sample(path, text, delimiter)
    except csv.Error:  # With the wrong delimiter, a wide row exceeds the field size limit.
        return 0
    width_counts = Counter(len(cells) for cells in sample_rows if len(cells) > 1)
    return max(width_counts.values(), default=0)


def _count_key_rows(path: Path, text: str, delimiter: str, is_key: KeyPredicate) -> int:
    """Split the leading rows of ``text`` at ``delimiter``, and count the rows that contain a key."""
    row_count = 0
    for cells in _parse_sample(path, text, delimiter):
        # If the first cell starts a path, a key in a later cell is only the end of a path that contains a space.
        candidates = cells[:1] if cells and "/" in cells[0] else cells
        if any(is_key(normalize_cell(cell)) for cell in candidates):
            row_count += 1
    return row_count


def _parse_sample(path: Path, text: str, delimiter: str) -> list[list[str]]:
    """Return the leading rows without the padding that pandas adds, which would hide their field counts."""
    reader = csv.reader(iterate_lines(path, text), delimiter=delimiter, skipinitialspace=True)
    return list(islice(reader, SAMPLE_ROW_COUNT))
