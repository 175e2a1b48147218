"""Detection of a predefined split in table columns, in one table file per split, or in directory names."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from torchsig.data.notes import format_truncated_list
from torchsig.data.tables.cells import parse_boolean
from torchsig.data.tables.columns import SPLIT_COLUMNS, normalize_name
from torchsig.data.tables.joining import JoinedTable, ValuesByFile
from torchsig.data.tables.label_table import resolve_column_option
from torchsig.data.tables.split_names import find_split_token, is_split_indicator, parse_split_name
from torchsig.data.tables.split_selection import (
    MAX_FOLD_COUNT,
    NO_SPLIT,
    check_single_split,
    is_fold_column,
    parse_split_option,
    raise_unselected_fold,
    select_rows,
)
from torchsig.errors import InputError
from torchsig.option_names import format_option

__all__ = ["NO_SPLIT", "PredefinedSplit", "find_predefined_split", "is_split_column"]

MAX_DISTINCT_SPLIT_VALUES = 12
# In a column with a non-standard name, a single split name in a smaller fraction of the rows is a comment.
MIN_MARKED_FRACTION = 0.05


@dataclass(frozen=True)
class PredefinedSplit:
    """The splits that one source assigns to each file, and a description of that source for messages."""

    splits_by_file: ValuesByFile
    source: str


class _SplitColumns(NamedTuple):
    """One column of split names, or all boolean indicator columns, of a table."""

    joined: JoinedTable
    columns: list[int]
    reserved_columns: set[int]


class _Indicator(NamedTuple):
    """A split, and for each row whether a boolean column assigns it to that split."""

    split: str
    flags: list[bool | None]


def is_split_column(joined_table: JoinedTable, column: int) -> bool:
    """Return whether ``column`` assigns images to splits or to folds."""
    return _has_split_names(joined_table, column) or is_fold_column(joined_table, column)


def _has_split_names(joined_table: JoinedTable, column: int) -> bool:
    """Return whether ``column`` contains split names, or is a boolean indicator such as ``is_valid``."""
    cells = joined_table.get_matched_cells(column)
    values = set(cells)
    if is_split_indicator(joined_table.table.header[column], values):
        return True
    if len(values) > MAX_FOLD_COUNT:
        return False
    parsed_values = set(_map_values_to_splits(values).values())
    if len(values) > MAX_DISTINCT_SPLIT_VALUES and "" in parsed_values:
        return False
    split_count = len(parsed_values - {""})
    if split_count != 1:
        return split_count > 1
    if column in joined_table.table.find_columns(SPLIT_COLUMNS):
        return True
    return "" not in parsed_values and sum(map(bool, cells)) >= MIN_MARKED_FRACTION * len(cells)


def find_predefined_split(
    tables: list[JoinedTable], split_column: str | None, reserved_columns: list[set[int]], directory_splits: list[str]
) -> tuple[PredefinedSplit, list[str]]:
    """Find the predefined split, in order of priority, in columns, table file names or directories.

    Args:
        tables: The joined tables.
        split_column: ``NO_SPLIT``, ``None`` to detect the split, or column names and selectors separated by commas. A
            selector such as ``fold=2`` selects the rows of one split, or else the images of the test fold.
        reserved_columns: For each table, the columns that contain images or labels.
        directory_splits: The split that the directories assign to each file, or ``""``.

    Returns:
        The split, which is empty if there is none, and notes on the columns that were ignored.

    Raises:
        InputError: If the tables list several splits or folds, and ``split_column`` does not select one.
    """
    if split_column == NO_SPLIT:
        return PredefinedSplit({}, ""), []
    column_names, selectors = parse_split_option(tables, split_column or "")
    selected_tables = list(tables)
    for selector in selectors:
        table_index, selected_table = select_rows(selected_tables, selector)
        selected_tables[table_index] = selected_table

    split, notes = _find_column_split(selected_tables, column_names, reserved_columns)
    if selectors:
        source = f"the rows with {split_column}"
        return PredefinedSplit(_apply_selection(tables[table_index], selected_table, split), source), []

    split = split or _find_file_split(tables, directory_splits)
    if len({name for names in split.splits_by_file.values() for name in names}) < 2:
        for joined_table, table_reserved_columns in zip(tables, reserved_columns, strict=True):
            for column in range(len(joined_table.table.header)):
                if column not in table_reserved_columns and _has_fold_ids(joined_table, column):
                    raise_unselected_fold(joined_table, column)
    return split, notes


def _apply_selection(
    joined_table: JoinedTable, selected_table: JoinedTable, split: PredefinedSplit | None
) -> ValuesByFile:
    """Return ``split``, which the rows of ``selected_table`` define, or else hold out the images of those rows."""
    has_repeated_images = len(joined_table.matched_rows) > len(joined_table.rows_by_file)
    if split and has_repeated_images and any("train" in names for names in split.splits_by_file.values()):
        return split.splits_by_file
    if len(selected_table.rows_by_file) == len(joined_table.rows_by_file):
        raise InputError(f"{format_option('data.split_column')} selects every image, so none is left for training.")
    return {file_index: ["test"] for file_index in selected_table.rows_by_file}


def _has_fold_ids(joined_table: JoinedTable, column: int) -> bool:
    return is_fold_column(joined_table, column) and not _has_split_names(joined_table, column)


def _find_column_split(
    tables: list[JoinedTable], column_names: str, reserved_columns: list[set[int]]
) -> tuple[PredefinedSplit | None, list[str]]:
    """Read the split from the columns ``column_names``, or from the detected columns if that is empty."""
    notes = []
    if column_names:
        columns_by_table = resolve_column_option([joined_table.table for joined_table in tables], column_names)
    else:
        columns_by_table = []
        for joined_table, table_reserved_columns in zip(tables, reserved_columns, strict=True):
            columns_by_table.append(_detect_split_columns(joined_table, table_reserved_columns))
            notes += _build_invalid_split_column_notes(joined_table, columns_by_table[-1])

    splits = []
    for candidate in _select_candidates(tables, columns_by_table, reserved_columns):
        split = _read_split_columns(candidate.joined, candidate.columns, is_requested=bool(column_names))
        check_single_split(candidate.joined, split.splits_by_file, candidate.reserved_columns)
        if split.splits_by_file:
            splits.append(split)
        else:
            notes.append(f"No split is read from {split.source}; see {format_option('data.split_column')}.")
    _check_splits_equal(splits)
    return splits[0] if splits else None, notes


def _find_file_split(tables: list[JoinedTable], directory_splits: list[str]) -> PredefinedSplit:
    """Return the split that the names of the table files define, or else that of the directories."""
    for joined_table in tables:
        if joined_table.row_splits:
            return PredefinedSplit(joined_table.group_cells_by_file(joined_table.row_splits), joined_table.table.name)
    splits_by_file = {file_index: [split] for file_index, split in enumerate(directory_splits) if split}
    return PredefinedSplit(splits_by_file, "the directories")


def _detect_split_columns(joined_table: JoinedTable, reserved_columns: set[int]) -> list[int]:
    """Return the split columns of a table, with the standard names first."""
    columns = dict.fromkeys([*joined_table.table.find_columns(SPLIT_COLUMNS), *range(len(joined_table.table.header))])
    return [column for column in columns if column not in reserved_columns and _has_split_names(joined_table, column)]


def _build_invalid_split_column_notes(joined_table: JoinedTable, split_columns: list[int]) -> list[str]:
    """Return a note for each column that is named ``split`` but is not in ``split_columns``."""
    notes = []
    for column, name in enumerate(joined_table.table.header):
        if normalize_name(name) == "split" and column not in split_columns:
            joined_table.table.get_evaluated_column(column)  # Raises if the cause is a formula with no stored value.
            notes.append(f"Column {name} is ignored: a split column must contain train, val or test.")
    return notes


def _select_candidates(
    tables: list[JoinedTable], columns_by_table: list[list[int]], reserved_columns: list[set[int]]
) -> list[_SplitColumns]:
    """Return the first column named in ``SPLIT_COLUMNS`` and its numbered variants, or else all candidates."""
    candidates = []
    for joined_table, columns, reserved in zip(tables, columns_by_table, reserved_columns, strict=True):
        standard_columns = joined_table.table.find_columns(SPLIT_COLUMNS)
        base_names = {
            column: re.sub(r"\d", "", normalize_name(joined_table.table.header[column])) for column in columns
        }
        indicator_columns = []
        for column in columns:
            if column in standard_columns:
                variants = [variant for variant in columns if base_names[variant] == base_names[column]]
                return [_SplitColumns(joined_table, [variant], reserved) for variant in variants]
            if _is_indicator_column(joined_table, column):
                indicator_columns.append(column)
            else:
                candidates.append(_SplitColumns(joined_table, [column], reserved))
        if indicator_columns:
            candidates.append(_SplitColumns(joined_table, indicator_columns, reserved))
    return candidates


def _check_splits_equal(splits: list[PredefinedSplit]) -> None:
    if any(split.splits_by_file != splits[0].splits_by_file for split in splits):
        sources = format_truncated_list([split.source for split in splits])
        raise InputError(
            f"Found different splits in {sources}. Select a column with {format_option('data.split_column')}, "
            f"or ignore the columns with {format_option('data.split_column', NO_SPLIT)}."
        )


def _is_indicator_column(joined_table: JoinedTable, column: int) -> bool:
    return is_split_indicator(joined_table.table.header[column], set(joined_table.get_matched_cells(column)))


def _map_values_to_splits(values: set[str]) -> dict[str, str]:
    """Map each non-empty value to its split, or to ``""``."""
    # Values such as PublicTest count only if every value contains a split, one is "train", and none is a file name.
    token_splits = {value: find_split_token(value).split for value in values if value}
    has_file_name = any("." in value for value in values)
    if all(token_splits.values()) and "train" in token_splits.values() and not has_file_name:
        return token_splits
    return {value: parse_split_name(value) for value in token_splits}


def _read_split_columns(joined_table: JoinedTable, columns: list[int], *, is_requested: bool) -> PredefinedSplit:
    source = f"column {joined_table.table.format_column_names(columns, limit=5)}"
    if _is_indicator_column(joined_table, columns[0]):
        return PredefinedSplit(_read_indicator_columns(joined_table, columns, is_requested=is_requested), source)
    if _has_fold_ids(joined_table, columns[0]):
        raise_unselected_fold(joined_table, columns[0])
    cells = joined_table.table.get_evaluated_column(columns[0])
    splits_by_value = _map_values_to_splits(set(joined_table.select_matched_cells(cells)))
    row_splits = [splits_by_value.get(cell, "") for cell in cells]
    is_valid = [not cell or bool(split) for cell, split in zip(cells, row_splits, strict=True)]
    _check_cells_valid(joined_table, columns[0], is_valid, "train, val or test")
    return PredefinedSplit(joined_table.group_cells_by_file(row_splits), source)


def _read_indicator_columns(joined_table: JoinedTable, columns: list[int], *, is_requested: bool) -> ValuesByFile:
    """Return the splits that boolean ``columns`` such as ``is_test`` assign. Constant columns are ignored."""
    indicators = []
    for column in columns:
        flags = [parse_boolean(cell) for cell in joined_table.table.get_evaluated_column(column)]
        _check_cells_valid(joined_table, column, [flag is not None for flag in flags], "true or false")
        if len(set(joined_table.select_matched_cells(flags))) > 1:
            indicators.append(_Indicator(parse_split_name(joined_table.table.header[column]), flags))
    if not indicators:
        return {}
    marked_splits = [indicator.split for indicator in indicators]
    if marked_splits == ["val"] and not is_requested:
        # If most rows are marked "valid", the column is a quality flag and not a validation split.
        [validation_indicator] = indicators
        marked_count = joined_table.select_matched_cells(validation_indicator.flags).count(True)
        if 2 * marked_count > len(joined_table.matched_rows):
            return {}

    # Unmarked rows belong to the first of "train" and "test" that has no indicator.
    default_splits = [split for split in ("train", "test") if split not in marked_splits][:1]
    splits_by_file = {}
    for file_index, rows in joined_table.rows_by_file.items():
        splits = []
        for row in rows:
            splits += [split for split, flags in indicators if flags[row]] or default_splits
        splits_by_file[file_index] = list(dict.fromkeys(splits))
    return splits_by_file


def _check_cells_valid(joined_table: JoinedTable, column: int, is_valid: list[bool], expected_values: str) -> None:
    """Raise ``InputError`` for the first matched row at which ``is_valid`` is false."""
    table = joined_table.table
    for row in joined_table.matched_rows:
        if not is_valid[row]:
            raise InputError(
                f"{table.format_location(row)} has {table.get_column(column)[row]!r} in column {table.header[column]}. "
                f"Use {expected_values}, or ignore the column with {format_option('data.split_column', NO_SPLIT)}."
            )
