"""Limits on the shape of a table, which bound the time and memory needed to read it."""

from pathlib import Path

from torchsig.data.text import MAX_ROWS
from torchsig.errors import InputError

MAX_COLUMNS = 100_000
MAX_CELLS = 100_000_000


def check_table_shape(source: str | Path, *, row_count: int = 0, column_count: int = 0, cell_count: int = 0) -> None:
    """Raise ``InputError`` if a count of the table ``source`` exceeds its limit.

    The cell count that is checked is the maximum of ``cell_count`` and ``row_count * column_count``.
    """
    for unit, count, limit in (
        ("rows", row_count, MAX_ROWS),
        ("columns", column_count, MAX_COLUMNS),
        ("cells", max(cell_count, row_count * column_count), MAX_CELLS),
    ):
        if count > limit:
            raise InputError(
                f"Found at least {count:,} {unit} in {source}; the limit is {limit:,}. "
                "Reduce the table to the rows of the input images, and the image, label, group and split columns."
            )
