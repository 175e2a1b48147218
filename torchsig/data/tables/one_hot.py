"""Detection and decoding of one-hot labels: one boolean column for each class."""

import math
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from torchsig.data.notes import format_truncated_list
from torchsig.data.tables.cells import parse_boolean
from torchsig.data.tables.columns import normalize_name
from torchsig.data.tables.joining import JoinedTable
from torchsig.data.tables.label_table import LabelTable
from torchsig.data.tables.split_names import parse_split_name
from torchsig.errors import InputError
from torchsig.option_names import format_option

# The search for a one-hot range among other boolean columns is quadratic in the column count.
MAX_SEARCHED_COLUMNS = 200
# The value of missing_labels that excludes the rows that set no class.
UNMARKED = "unmarked"
# In a table of check marks, up to this fraction of empty rows are unlabeled images. More may be an implicit class.
MAX_EMPTY_FRACTION = 0.1
# A boolean column may have one non-boolean cell in this many cells.
CELLS_PER_INVALID_CELL = 20

# The 0/1 value of each matched row, by column index.
type FlagsByColumn = dict[int, NDArray[np.int32]]


def find_one_hot_columns(joined_table: JoinedTable) -> list[int]:
    """Return the indices of the one-hot columns of ``joined_table``, or an empty list.

    If no row sets two boolean columns, all boolean columns are returned. Otherwise the result is the unique range of
    consecutive boolean columns in which each row sets exactly one column.

    Raises:
        InputError: If some row sets several boolean columns and there is no unique such range.
    """
    table = joined_table.table
    flags_by_column, has_value = _read_boolean_columns(joined_table)
    class_columns = [column for column in flags_by_column if not parse_split_name(table.header[column])]
    if len(flags_by_column) < 2 or not class_columns:
        return []
    # A column named "train" is a class only if it is mutually exclusive with the other columns.
    if _count_set_flags(flags_by_column, list(flags_by_column)).max() == 1:
        return list(flags_by_column)
    if len(class_columns) < 2:
        return []
    set_counts = _count_set_flags(flags_by_column, class_columns)
    if set_counts.max() == 1:
        return class_columns
    if len(class_columns) <= MAX_SEARCHED_COLUMNS:
        ranges = _find_one_hot_ranges({column: flags_by_column[column][has_value] for column in class_columns})
        if len(ranges) == 1:
            return ranges[0]
    location = table.format_location(joined_table.matched_rows[int(set_counts.argmax())])
    raise InputError(
        f"{location} sets {set_counts.max()} of the 0/1 columns {table.format_column_names(class_columns)}, which "
        f"are not one-hot. Correct the row, or name the class columns with {format_option('data.label_column')}, "
        "separated by commas."
    )


def decode_one_hot(joined_table: JoinedTable, columns: list[int], unmarked_class: str | None) -> list[str]:
    """Return the class of each row, or ``""`` for an unlabeled row.

    Args:
        joined_table: The label table, with its rows joined to the image files.
        columns: The one-hot columns.
        unmarked_class: The class of the rows that set no column. With ``None``, such rows raise ``InputError``.
            In a table with explicit zeros, a row whose cells are all empty is unlabeled instead.
    """
    table = joined_table.table
    row_labels = [""] * len(table)
    rows_with_zeros = set()
    for column in columns:
        cells = table.get_evaluated_column(column)
        for row in joined_table.matched_rows:
            flag = parse_boolean(cells[row])
            if flag is None or (flag and row_labels[row]):
                _raise_invalid_row(table, columns, row)
            if flag:
                row_labels[row] = table.header[column]
            elif cells[row]:
                rows_with_zeros.add(row)

    unmarked_rows = [row for row in joined_table.matched_rows if not row_labels[row]]
    max_unmarked_count = MAX_EMPTY_FRACTION * len(joined_table.matched_rows)
    if rows_with_zeros:
        unmarked_rows = [row for row in unmarked_rows if row in rows_with_zeros]
        max_unmarked_count = 0
    if unmarked_class is None and len(unmarked_rows) > max_unmarked_count:
        raise InputError(
            f"{table.format_location(unmarked_rows[0])} sets none of the columns "
            f"{table.format_column_names(columns, limit=5)} (rows that set none: {len(unmarked_rows):,}). "
            f"Pass {format_option('data.unmarked_class', 'NAME')} to assign a class to such rows, "
            f"or {format_option('data.missing_labels', UNMARKED)} to exclude the rows."
        )
    for row in unmarked_rows:
        row_labels[row] = unmarked_class or ""
    return row_labels


def _raise_invalid_row(table: LabelTable, columns: list[int], row: int) -> NoReturn:
    nonzero_cells = []
    for column in columns:
        cell = table.get_column(column)[row]
        if parse_boolean(cell) is not False:
            nonzero_cells.append(f"{table.header[column]}={cell}")
    raise InputError(
        f"{table.format_location(row)} must set one class to 1, but has {format_truncated_list(nonzero_cells)}."
    )


def _read_boolean_columns(joined_table: JoinedTable) -> tuple[FlagsByColumn, NDArray[np.bool_]]:
    """Return the boolean columns, and a mask of the matched rows that have a non-empty boolean cell."""
    flags_by_column = {}
    has_value = np.zeros(len(joined_table.matched_rows), dtype=bool)
    for column, name in enumerate(joined_table.table.header):
        if not name or column == joined_table.image_column or normalize_name(name).endswith("weight"):
            continue
        cells = joined_table.get_matched_cells(column)
        if _is_boolean_column(cells):
            flags_by_column[column] = np.array([bool(parse_boolean(cell)) for cell in cells], dtype=np.int32)
            has_value |= np.array([bool(cell) for cell in cells])
    return flags_by_column, has_value


def _is_boolean_column(cells: list[str]) -> bool:
    """Return whether ``cells`` are boolean, except for rare invalid words. Other numbers indicate a count column."""
    invalid_cells = [cell for cell in cells if parse_boolean(cell) is None]
    if any(cell.replace(".", "").isdecimal() for cell in invalid_cells):
        return False
    non_empty_count = sum(map(bool, cells))
    max_invalid_count = math.ceil(len(cells) / CELLS_PER_INVALID_CELL)
    return len(invalid_cells) <= max_invalid_count and non_empty_count > 2 * len(invalid_cells)


def _count_set_flags(flags_by_column: FlagsByColumn, columns: list[int]) -> NDArray[np.int32]:
    """Return the number of ``columns`` that each matched row sets."""
    set_counts = np.zeros_like(flags_by_column[columns[0]])
    for column in columns:
        set_counts += flags_by_column[column]
    return set_counts


def _find_one_hot_ranges(flags_by_column: FlagsByColumn) -> list[list[int]]:
    """Find the ranges of consecutive columns in which each row sets exactly one column."""
    columns = list(flags_by_column)
    # Among ranges that differ only in all-zero columns, select the longest.
    ranges_by_nonzero_columns: dict[frozenset[int], list[int]] = {}
    for start in range(len(columns)):
        set_counts = np.zeros_like(flags_by_column[columns[start]])
        for end_column in range(start, len(columns)):
            set_counts += flags_by_column[columns[end_column]]
            if set_counts.max() > 1:
                break
            column_range = columns[start : end_column + 1]
            nonzero_columns = frozenset(column for column in column_range if flags_by_column[column].any())
            is_longest = len(column_range) > len(ranges_by_nonzero_columns.get(nonzero_columns, []))
            if set_counts.min() == 1 and len(nonzero_columns) > 1 and is_longest:
                ranges_by_nonzero_columns[nonzero_columns] = column_range
    return list(ranges_by_nonzero_columns.values())
