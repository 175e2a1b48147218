"""Selection of one split from a table that lists several: a column of folds, or one row for each image and split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from torchsig.data.notes import format_truncated_list
from torchsig.data.tables.columns import tokenize_name
from torchsig.data.tables.joining import JoinedTable, ValuesByFile
from torchsig.data.tables.label_table import resolve_column_option
from torchsig.data.tables.split_names import find_split_token
from torchsig.errors import InputError
from torchsig.option_names import format_option

# The value of split_column that disables a predefined split.
NO_SPLIT = "none"
# The name in a selector such as occurrence=2, which selects the second row of each image.
OCCURRENCE = "occurrence"
MAX_FOLD_COUNT = 100
_FOLD_WORDS = frozenset({"fold", "folds", "kfold", "split", "cv"})
_FOLD_QUALIFIERS = frozenset(
    {"k", "id", "idx", "index", "no", "nr", "num", "number", "strat", "stratified", "test", "val", "valid"}
)


class Selector(NamedTuple):
    """A term of ``split_column`` such as ``fold=2``."""

    column_name: str
    value: str


def parse_split_option(tables: Sequence[JoinedTable], split_column: str) -> tuple[str, list[Selector]]:
    """Separate ``split_column`` into its column names, joined by commas, and its selectors."""
    if any(split_column in joined_table.table.header for joined_table in tables):
        return split_column, []
    terms = [term.strip() for term in split_column.split(",")]
    selectors = [Selector(*map(str.strip, term.split("=", 1))) for term in terms if "=" in term]
    return ",".join(term for term in terms if "=" not in term), selectors


def is_fold_column(joined_table: JoinedTable, column: int) -> bool:
    """Return whether ``column`` has a name such as ``fold`` or ``split_id``, and a few distinct values."""
    words = {word for word in tokenize_name(joined_table.table.header[column]) if not word.isdecimal()}
    if words.isdisjoint(_FOLD_WORDS) or not words <= _FOLD_WORDS | _FOLD_QUALIFIERS:
        return False
    values = set(joined_table.get_matched_cells(column)) - {""}
    has_measurements = any("." in value.removesuffix(".0") for value in values)
    return 1 < len(values) <= MAX_FOLD_COUNT and not has_measurements


def select_rows(tables: Sequence[JoinedTable], selector: Selector) -> tuple[int, JoinedTable]:
    """Return the index of the table to which ``selector`` applies, and that table with only the selected rows."""
    if selector.column_name == OCCURRENCE:
        table_index = max(range(len(tables)), key=lambda index: len(tables[index].matched_rows))
        split_ids = _number_occurrences(tables[table_index])
    else:
        columns_by_table = resolve_column_option([joined.table for joined in tables], selector.column_name)
        table_index = next(index for index, columns in enumerate(columns_by_table) if columns)
        split_ids = _read_split_ids(tables[table_index], columns_by_table[table_index][0])
    joined_table = tables[table_index]
    rows_by_file = {}
    for file_index, rows in joined_table.rows_by_file.items():
        if selected_rows := [row for row in rows if split_ids[row] == selector.value]:
            rows_by_file[file_index] = selected_rows
    if not rows_by_file:
        raise InputError(
            f"No row of {joined_table.table.name} has {selector.column_name}={selector.value}. "
            f"The values are {format_truncated_list(_list_values(joined_table, split_ids))}."
        )
    return table_index, replace(joined_table, rows_by_file=rows_by_file)


def raise_unselected_fold(joined_table: JoinedTable, column: int) -> NoReturn:
    """Raise ``InputError`` with the value of ``split_column`` that holds out one fold of ``column``."""
    name = joined_table.table.header[column]
    values = _list_values(joined_table, _read_split_ids(joined_table, column))
    raise InputError(
        f"Column {name} of {joined_table.table.name} defines {len(values)} folds: {format_truncated_list(values)}. "
        f"Select the test fold, as in {format_option('data.split_column', f'{name}={values[0]}')}, "
        f"or draw new folds with {format_option('data.split_column', NO_SPLIT)}."
    )


def check_single_split(joined_table: JoinedTable, splits_by_file: ValuesByFile, excluded_columns: set[int]) -> None:
    """Raise ``InputError`` if most images have several rows, and those rows assign different splits.

    Args:
        joined_table: The table.
        splits_by_file: The distinct splits in the rows of each file.
        excluded_columns: The image and label columns, which cannot number the splits.
    """
    conflict_count = sum(len(splits) > 1 for splits in splits_by_file.values())
    repeated_count = sum(len(rows) > 1 for rows in joined_table.rows_by_file.values())
    if not conflict_count or 2 * repeated_count <= len(joined_table.rows_by_file):
        return
    name, values = _find_split_numbering(joined_table, excluded_columns)
    raise InputError(
        f"{joined_table.table.name} lists {len(values)} splits, so {conflict_count:,} images are in more than one of "
        f"train, val and test. Select one split, as in {format_option('data.split_column', f'{name}={values[0]}')}, "
        f"or draw new splits with {format_option('data.split_column', NO_SPLIT)}."
    )


def _find_split_numbering(joined_table: JoinedTable, excluded_columns: set[int]) -> tuple[str, list[str]]:
    """Return the name and values of a column that distinguishes the rows of each image, or else of ``OCCURRENCE``."""
    header = joined_table.table.header
    occurrences = _list_values(joined_table, _number_occurrences(joined_table))
    for column in sorted(range(len(header)), key=lambda column: not is_fold_column(joined_table, column)):
        if column in excluded_columns or not header[column]:
            continue
        split_ids = _read_split_ids(joined_table, column)
        values = _list_values(joined_table, split_ids)
        ids_by_file = joined_table.group_cells_by_file(split_ids)
        distinguishes_rows = all(
            len(ids_by_file[file_index]) == len(rows) for file_index, rows in joined_table.rows_by_file.items()
        )
        if distinguishes_rows and len(values) <= 2 * len(occurrences):
            return header[column], values
    return OCCURRENCE, occurrences


def _read_split_ids(joined_table: JoinedTable, column: int) -> list[str]:
    """Return the cells of ``column`` without their split names, so that ``train2`` and ``test2`` are both ``2``."""
    cells = joined_table.table.get_evaluated_column(column)
    distinct_cells = set(joined_table.select_matched_cells(cells))
    if len(distinct_cells) > MAX_FOLD_COUNT:
        return cells
    tokens = {cell: find_split_token(cell) for cell in distinct_cells}
    if not all(token.split for token in tokens.values()):
        return cells
    ids_by_cell = defaultdict(str, {cell: "_".join(token.remaining_words) for cell, token in tokens.items()})
    return [ids_by_cell[cell] for cell in cells]


def _number_occurrences(joined_table: JoinedTable) -> list[str]:
    """Return, for each row, its 1-based position among the rows of its image."""
    occurrences = [""] * len(joined_table.table)
    for rows in joined_table.rows_by_file.values():
        for position, row in enumerate(rows, start=1):
            occurrences[row] = str(position)
    return occurrences


def _list_values(joined_table: JoinedTable, cells: list[str]) -> list[str]:
    """Return the distinct non-empty ``cells`` of the matched rows, with numbers in ascending order."""
    return sorted(set(joined_table.select_matched_cells(cells)) - {""}, key=lambda value: (len(value), value))
