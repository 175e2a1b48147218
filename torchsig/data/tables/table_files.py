"""Joining of table files to images, including data sets that have one file for each split."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchsig.data.files import ImageFile
from torchsig.data.tables.columns import FALLBACK_IMAGE_COLUMNS, IMAGE_COLUMNS, normalize_name
from torchsig.data.tables.image_index import ImageIndex
from torchsig.data.tables.joining import JoinedTable, join_rows_by_name
from torchsig.data.tables.label_table import CELL_SEPARATOR, LabelTable
from torchsig.data.tables.reading import TABLE_SUFFIXES, read_table
from torchsig.data.tables.split_names import find_split_token
from torchsig.errors import InputError
from torchsig.model.labels import LabelType

# The number of trailing path components that can name a table's split: the file, its parent and its grandparent.
SPLIT_COMPONENT_COUNT = 3


class _SplitPath(NamedTuple):
    """A path, and the split name in the path, or ``""``."""

    path: Path
    split: str


class _SplitTable(NamedTuple):
    path: Path
    split: str
    joined: JoinedTable


def join_table_file(
    path: Path, image_index: ImageIndex, image_column: str | None, *, include_other_splits: bool
) -> JoinedTable:
    """Read the table file ``path``, and join its rows to the images in ``image_index``.

    If ``include_other_splits`` is set and ``path`` names the training split, the files whose paths differ only in the
    split are appended, and each row is assigned the split of its file.
    """
    split = _find_path_split(path)
    joined_table = _read_and_join_table(path, split, image_index, image_column)
    if not include_other_splits or not split:
        return joined_table

    split_tables = [_SplitTable(path, split, joined_table)]
    notes = []
    for sibling_path, sibling_split in _find_sibling_files(path) if split == "train" else []:
        try:
            sibling = _read_and_join_table(sibling_path, sibling_split, image_index, image_column)
        except InputError as error:
            notes.append(f"{sibling_path} is not used. {error}")
            continue
        # A table that mostly repeats the training names refers to different images, outside the root directory.
        new_files = sibling.rows_by_file.keys() - joined_table.rows_by_file.keys()
        if 2 * len(new_files) > len(sibling.rows_by_file):
            split_tables.append(_SplitTable(sibling_path, sibling_split, sibling))

    if len(split_tables) > 1:
        joined_table = _concatenate_joined_tables(split_tables)
    elif len(joined_table.table.header) == 1:
        joined_table = replace(joined_table, row_splits=[split] * len(joined_table.table))
    return replace(joined_table, table=replace(joined_table.table, notes=joined_table.table.notes + notes))


def find_training_table(files: Sequence[ImageFile], directory_splits: Sequence[str]) -> Path | None:
    """Return the only table file in the directory of the training split, or ``None`` unless exactly one exists."""
    if "train" not in directory_splits:
        return None
    file = files[directory_splits.index("train")]
    suffixes = TABLE_SUFFIXES - {".txt"}
    for directory in file.path.parents[: file.name.count("/")]:
        table_paths = [path for path in directory.glob("[!.~]*") if path.suffix.lower() in suffixes]
        if len(table_paths) == 1:
            return table_paths[0]
    return None


def _read_and_join_table(path: Path, split: str, image_index: ImageIndex, image_column: str | None) -> JoinedTable:
    def rank_file(file: ImageFile) -> tuple[bool, bool]:
        """Prefer images below the table's directory, and then images in a directory of the table's split."""
        is_below_table = file.path.parent.resolve().is_relative_to(path.parent.resolve())
        directory_splits = {find_split_token(directory).split for directory in file.name.split("/")[:-1]}
        return is_below_table, bool(split) and split in directory_splits

    key_columns = [*IMAGE_COLUMNS, *FALLBACK_IMAGE_COLUMNS]
    if image_column:
        key_columns.append(image_column)
    table = read_table(path, key_columns, image_index.is_image_name)
    return join_rows_by_name(table, image_index, image_column, rank_file)


def _find_path_split(path: Path) -> str:
    """Return the split that the innermost of the trailing components of ``path`` names, or ``""``."""
    for component in reversed(path.parts[-SPLIT_COMPONENT_COUNT:]):
        split = find_split_token(component).split
        if split:
            return split
    return ""


def _find_sibling_files(path: Path) -> list[_SplitPath]:
    """Find the files whose path equals ``path`` with ``train`` replaced by another split."""
    prefixes = [_SplitPath(Path(*path.parts[:-SPLIT_COMPONENT_COUNT]), "")]
    for component in path.parts[-SPLIT_COMPONENT_COUNT:]:
        prefixes = [extended_paths for prefix in prefixes for extended_paths in _extend_prefix(prefix, component)]
    return [candidate for candidate in prefixes if candidate.split and candidate.path.is_file()]


def _extend_prefix(prefix: _SplitPath, component: str) -> list[_SplitPath]:
    """Append ``component`` to ``prefix``. For a training component, also append its existing counterparts."""
    token = find_split_token(component)
    same_split_path = _SplitPath(prefix.path / component, prefix.split)
    if token.split != "train":
        return [same_split_path]
    extended_paths = [] if prefix.split else [same_split_path]
    for entry in sorted(prefix.path.glob("*")):
        entry_token = find_split_token(entry.name)
        is_counterpart = entry_token.split in ("val", "test") and entry_token.remaining_words == token.remaining_words
        if is_counterpart and prefix.split in ("", entry_token.split):
            extended_paths.append(_SplitPath(entry, entry_token.split))
    return extended_paths


def _concatenate_joined_tables(split_tables: list[_SplitTable]) -> JoinedTable:
    """Concatenate the rows of ``split_tables``, and record the split and the file name of each row."""
    common_directory = os.path.commonpath([split_table.path.absolute() for split_table in split_tables])
    file_names_by_start_row = {}
    rows_by_file: defaultdict[int, list[int]] = defaultdict(list)
    row_splits: list[str] = []
    for path, split, joined_table in split_tables:
        start_row = len(row_splits)
        file_names_by_start_row[start_row] = Path(os.path.relpath(path, common_directory)).as_posix()
        for file_index, rows in joined_table.rows_by_file.items():
            rows_by_file[file_index] += [start_row + row for row in rows]
        row_splits += [split] * len(joined_table.table)
    joined_tables = [split_table.joined for split_table in split_tables]
    return JoinedTable(
        table=_concatenate_tables(joined_tables, file_names_by_start_row),
        image_column=joined_tables[0].image_column,
        rows_by_file=dict(rows_by_file),
        unmatched_cells=[cell for joined_table in joined_tables for cell in joined_table.unmatched_cells],
        ambiguous_cells=[cell for joined_table in joined_tables for cell in joined_table.ambiguous_cells],
        ambiguous_files={file_index for joined_table in joined_tables for file_index in joined_table.ambiguous_files},
        row_splits=row_splits,
    )


def _concatenate_tables(joined_tables: list[JoinedTable], file_names_by_start_row: dict[int, str]) -> LabelTable:
    """Concatenate the tables with their columns aligned by name. Missing columns are filled with empty cells."""
    tables = [joined_table.table for joined_table in joined_tables]
    header, column_maps = _align_columns(joined_tables)
    packed_columns = []
    value_types = []
    for column in range(len(header)):
        packed_parts = []
        column_types: set[LabelType] = set()
        for table, column_map in zip(tables, column_maps, strict=True):
            if column in column_map:
                packed_parts.append(table.packed_columns[column_map[column]])
                column_types |= table.value_types[column_map[column]]
            else:
                packed_parts.append(CELL_SEPARATOR * (len(table) - 1))
        packed_columns.append(CELL_SEPARATOR.join(packed_parts))
        value_types.append(column_types)
    return LabelTable(
        name=" and ".join(file_names_by_start_row.values()),
        header=header,
        packed_columns=packed_columns,
        line_numbers=[line_number for table in tables for line_number in table.line_numbers],
        value_types=value_types,
        notes=[note for table in tables for note in table.notes],
        file_names_by_start_row=file_names_by_start_row,
    )


def _align_columns(joined_tables: list[JoinedTable]) -> tuple[list[str], list[dict[int, int]]]:
    """Return the union of the headers and, for each table, a map from a column of the union to the table's column."""
    training_table = joined_tables[0]
    header = list(training_table.table.header)
    normalized_header = [normalize_name(name) for name in header]
    column_maps = [{column: column for column in range(len(header))}]
    for joined_table in joined_tables[1:]:
        column_map = {}
        for column, name in enumerate(joined_table.table.header):
            if column == joined_table.image_column and training_table.image_column is not None:
                column_map[training_table.image_column] = column
                continue
            if normalize_name(name) not in normalized_header:
                header.append(name)
                normalized_header.append(normalize_name(name))
            column_map[normalized_header.index(normalize_name(name))] = column
        column_maps.append(column_map)
    return header, column_maps
