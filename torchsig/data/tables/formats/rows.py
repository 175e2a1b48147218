"""The row representation that the format readers return, and their shared helpers."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchsig.data.tables.limits import MAX_COLUMNS, check_table_shape
from torchsig.errors import InputError
from torchsig.model.labels import LabelType

MAX_LINE_LENGTH = 10_000_000
# The number of leading rows from which the delimiter and the header are detected.
SAMPLE_ROW_COUNT = 100
# Rows are converted in chunks of about this many cells, which bounds the memory of the intermediate strings.
CELLS_PER_CHUNK = 100_000

# Returns whether a cell is a key of the table, such as an image name.
type KeyPredicate = Callable[[str], bool]


class Row(NamedTuple):
    """A non-blank row of a file, without trailing empty cells."""

    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class ParsedFile:
    """The contents of a table file before header detection.

    Args:
        rows: All non-blank rows, including titles and the header.
        value_types: For a typed format, the types of the values in each column, by column index.
        notes: The assumptions made while reading the file.
    """

    rows: Iterator[Row]
    value_types: dict[int, set[LabelType]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def enumerate_rows(path: Path, raw_rows: Iterable[Iterable[str]], start: int = 1) -> Iterator[Row]:
    """Number ``raw_rows`` from ``start``, remove trailing empty cells, and skip blank rows."""
    for line_number, raw_row in enumerate(raw_rows, start):
        cells = list(raw_row)
        while cells and not cells[-1]:
            cells.pop()
        if len(cells) > MAX_COLUMNS:
            check_table_shape(path, column_count=len(cells))
        if cells:
            yield Row(line_number, cells)


def iterate_lines(path: Path, text: str) -> Iterator[str]:
    """Yield the lines of ``text`` with their line feeds, without copying ``text`` as ``splitlines`` would."""
    for match in re.finditer(r".*\n|.+", text):
        line = match[0]
        length = len(line) - line.count("\n")
        if length > MAX_LINE_LENGTH:
            raise InputError(f"{path} has a line of {length:,} characters; the limit is {MAX_LINE_LENGTH:,}.")
        yield line
