"""Reading of the declared group columns of tables, and of the other columns as candidates for groups."""

from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchsig.data.groups.candidates import COLUMN_SOURCE_PREFIX, MISSING_CODE, NO_GROUPS, Candidate, create_candidate
from torchsig.data.groups.detection import MIN_GROUP_COUNT
from torchsig.data.groups.partitions import count_groups, merge_partitions
from torchsig.data.tables.columns import (
    FALLBACK_LABEL_COLUMNS,
    GROUP_COLUMNS,
    LABEL_COLUMNS,
    SUBJECT_COLUMNS,
    is_group_column_name,
    normalize_name,
)
from torchsig.data.tables.groups import PLACEHOLDER_IDS, IdsBySource, normalize_id, normalize_source
from torchsig.data.tables.joining import JoinedTable, ValuesByFile
from torchsig.data.tables.label_table import resolve_column_option
from torchsig.data.tables.predefined_split import is_split_column
from torchsig.errors import InputError
from torchsig.option_names import format_option

DITTO_MARKS = frozenset({'"', "''", "〃", "ditto"})


class TableColumn(NamedTuple):
    """The column at ``index`` in ``joined_table``."""

    joined_table: JoinedTable
    column_index: int

    @property
    def source(self) -> str:
        """The name of the column as a source of ids."""
        return COLUMN_SOURCE_PREFIX + (self.joined_table.table.header[self.column_index] or str(self.column_index + 1))


def list_requested_columns(tables: list[JoinedTable], group_column: str) -> list[TableColumn]:
    """Return the columns that ``group_column`` names, separated by commas."""
    columns_by_table = resolve_column_option([joined_table.table for joined_table in tables], group_column)
    return [
        TableColumn(joined_table, column)
        for joined_table, columns in zip(tables, columns_by_table, strict=True)
        for column in columns
    ]


def partition_columns(
    tables: list[JoinedTable], reserved_columns: list[set[int]], known_sources: Collection[str]
) -> tuple[list[TableColumn], list[TableColumn]]:
    """Return the columns that a standard name or ``known_sources`` declares as ids, and those that may be ids.

    ``reserved_columns`` has the image and label columns of each table, which are neither.
    """
    declared_columns: list[TableColumn] = []
    other_columns: list[TableColumn] = []
    for joined_table, excluded_columns in zip(tables, reserved_columns, strict=True):
        label_columns = joined_table.table.find_columns((*LABEL_COLUMNS, *FALLBACK_LABEL_COLUMNS, "object"))
        for column_index, name in enumerate(joined_table.table.header):
            column = TableColumn(joined_table, column_index)
            is_known = normalize_source(column.source) in known_sources
            if column_index in excluded_columns or (column_index in label_columns and not is_known):
                continue
            if is_known or not is_split_column(joined_table, column_index):
                (declared_columns if is_known or is_group_column_name(name) else other_columns).append(column)
    declared_columns.sort(key=lambda column: _get_name_priority(column.source))
    return declared_columns, other_columns


def read_column_ids(columns: list[TableColumn], labels_by_file: dict[int, str]) -> IdsBySource:
    """Read the ids of the labeled files, combining the ``columns`` that have the same normalized name."""
    ids_by_source: IdsBySource = {}
    source_by_name: dict[str, str] = {}
    for column in columns:
        cells = column.joined_table.table.get_evaluated_column(column.column_index)
        _check_ids_filled(column, cells, labels_by_file)
        source = source_by_name.setdefault(normalize_source(column.source), column.source)
        ids_by_file = ids_by_source.setdefault(source, {})
        for file_index, ids in column.joined_table.group_cells_by_file(cells).items():
            if file_index in labels_by_file:
                ids_by_file.setdefault(file_index, []).extend(ids)
    return ids_by_source


def read_column_candidates(columns: list[TableColumn], file_indices: list[int]) -> list[Candidate]:
    """Return the ``columns`` whose values repeat among the files ``file_indices``, with ids filled downward."""
    candidates = []
    for column in columns:
        joined_table = column.joined_table
        cells = joined_table.table.get_column(column.column_index)
        cells = _fill_ids_downward(cells) or cells
        rows = map(joined_table.rows_by_file.get, file_indices)
        candidate = _encode_ids(column.source, [cells[file_rows[0]] if file_rows else "" for file_rows in rows])
        if candidate.has_repeated_values:
            candidates.append(candidate)
    return candidates


def remove_counter_columns(
    column_ids: IdsBySource, external_ids: IdsBySource, file_indices: list[int]
) -> tuple[IdsBySource, list[str]]:
    """Remove the columns that would merge unrelated groups, as a lesion number that restarts for each patient does.

    Returns:
        The remaining ``column_ids``, and a note on each removed column.
    """
    if len(column_ids) + len(external_ids) < 2:
        return column_ids, []
    groups = np.arange(len(file_indices))
    has_group = np.zeros(len(file_indices), bool)
    retained_sources: list[str] = []
    notes = []
    for source, ids_by_file in (external_ids | column_ids).items():
        candidate = _encode_ids(source, _list_first_ids(ids_by_file, file_indices))
        merged_groups = merge_partitions(groups, candidate.codes)
        is_shared = has_group & (candidate.codes != MISSING_CODE)
        if source in column_ids and is_shared.any():
            value_count, merged_count = count_groups(candidate.codes[is_shared]), count_groups(merged_groups[is_shared])
            # Lesions may be nested in a few slides, but a few values that each span many persons are no ids.
            spans_persons = not is_subject_source(source) and (
                is_subject_source(retained_sources[0]) or retained_sources[0] in external_ids
            )
            is_counter = 2 * merged_count <= max(value_count, 2) or (spans_persons and value_count < MIN_GROUP_COUNT)
            if is_counter and 2 * merged_count <= count_groups(groups[is_shared]):
                notes.append(
                    f"The values of {source} are not used as groups, since they recur across {retained_sources[0]}."
                )
                continue
        retained_sources.append(source)
        groups = merged_groups
        has_group |= candidate.codes != MISSING_CODE
    return {source: ids for source, ids in column_ids.items() if source in retained_sources}, notes


def is_subject_source(source: str) -> bool:
    """Return whether ``source`` is a column with a standard name for the id of a person."""
    return normalize_source(source).removeprefix(COLUMN_SOURCE_PREFIX) in SUBJECT_COLUMNS


def _get_name_priority(source: str) -> int:
    """Return a sort key that is lowest for a column of a checkpoint, and then follows ``GROUP_COLUMNS``."""
    name = normalize_source(source).removeprefix(COLUMN_SOURCE_PREFIX)
    return GROUP_COLUMNS.index(name) if name in GROUP_COLUMNS else -1


def _list_first_ids(ids_by_file: ValuesByFile, file_indices: list[int]) -> list[str]:
    return [ids[0] if ids else "" for ids in map(ids_by_file.get, file_indices)]


def _encode_ids(source: str, ids: list[str]) -> Candidate:
    """Encode ``ids``, with one spelling for equal ids, and with placeholders as missing values."""
    spelling_by_id: dict[str, str] = {}
    spellings = {
        value: "" if normalize_name(value) in PLACEHOLDER_IDS else spelling_by_id.setdefault(normalize_id(value), value)
        for value in dict.fromkeys(ids)
    }
    return create_candidate(source, map(spellings.__getitem__, ids))


def _fill_ids_downward(cells: list[str]) -> list[str] | None:
    """Return ``cells`` with each gap filled from above if no id repeats and there are several gaps, or else None."""
    cells = ["" if cell in DITTO_MARKS else cell for cell in cells]
    ids = [cell for cell in cells if cell]
    if len(set(ids)) < len(ids) or _count_gaps(cells) < 2 or not cells[0]:
        return None
    for row in range(1, len(cells)):
        cells[row] = cells[row] or cells[row - 1]
    return cells


def _count_gaps(cells: list[str]) -> int:
    return sum(1 for previous_cell, cell in pairwise(cells) if previous_cell and not cell)


def _check_ids_filled(column: TableColumn, cells: list[str], labels_by_file: dict[int, str]) -> None:
    """Raise ``InputError`` if each id is only in the first row of its group, which would make every image a group."""
    filled_ids = _fill_ids_downward(cells)
    if filled_ids is None:
        return
    id_label_pairs = {
        (filled_ids[rows[0]], labels_by_file[file_index])
        for file_index, rows in column.joined_table.rows_by_file.items()
        if file_index in labels_by_file
    }
    unfilled_ids = [cell if cell == filled_id else "" for cell, filled_id in zip(cells, filled_ids, strict=True)]
    has_frequent_gaps = 2 * _count_gaps(unfilled_ids) > len(set(filled_ids))
    if has_frequent_gaps or len(id_label_pairs) == len(dict(id_label_pairs)):
        raise InputError(
            f"{column.joined_table.table.format_location(unfilled_ids.index(''))} has no id in {column.source}, and no "
            "id occurs twice, which suggests that each id is only in the first row of its group. Fill in the id of "
            f"every row, or pass another column or {format_option('data.group_column', NO_GROUPS)}."
        )
