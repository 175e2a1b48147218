"""Joining of table rows to images, including detection of the column that names the images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

from torchsig.data.files import ImageFile, check_explicit_order
from torchsig.data.notes import format_list_note, format_truncated_list
from torchsig.data.tables.columns import FALLBACK_IMAGE_COLUMNS, IMAGE_COLUMNS
from torchsig.data.tables.corrupted_names import check_names_intact
from torchsig.data.tables.image_index import MAX_AMBIGUOUS_FILES, FilesByCell, ImageIndex
from torchsig.data.tables.label_table import LabelTable
from torchsig.errors import InputError
from torchsig.option_names import format_option

# The distinct values that each file has in some column, by file index.
type ValuesByFile = dict[int, list[str]]
type _CellMatcher = Callable[[Iterable[str]], FilesByCell]


@dataclass(frozen=True)
class JoinedTable:
    """A table with the assignment of its rows to files.

    Args:
        table: The table, including the rows that match no file.
        image_column: The index of the column that names the images, or ``None`` if the rows are joined by position.
        rows_by_file: The row indices of each matched file, by file index.
        unmatched_cells: The image cells that match no file, formatted for a note.
        ambiguous_cells: The image cells that match several files, formatted for a note.
        ambiguous_files: The indices of the files that ``ambiguous_cells`` match.
        row_splits: The split of each row, if the path of the table file contains a split name.
    """

    table: LabelTable
    image_column: int | None
    rows_by_file: dict[int, list[int]]
    unmatched_cells: list[str] = field(default_factory=list)
    ambiguous_cells: list[str] = field(default_factory=list)
    ambiguous_files: set[int] = field(default_factory=set)
    row_splits: list[str] | None = None

    @cached_property
    def matched_rows(self) -> list[int]:
        """The sorted indices of the rows that are joined to a file."""
        return sorted(row for rows in self.rows_by_file.values() for row in rows)

    def select_matched_cells[Cell](self, cells: Sequence[Cell]) -> list[Cell]:
        """Return the elements of the per-row sequence ``cells`` at the indices ``matched_rows``."""
        return [cells[row] for row in self.matched_rows]

    def get_matched_cells(self, column: int) -> list[str]:
        """Return the cells of ``column`` at ``matched_rows``."""
        return self.select_matched_cells(self.table.get_column(column))

    def group_cells_by_file(self, cells: Sequence[str]) -> ValuesByFile:
        """Return the distinct non-empty ``cells`` in the rows of each file."""
        return {
            file_index: list(dict.fromkeys(cells[row] for row in rows if cells[row]))
            for file_index, rows in self.rows_by_file.items()
        }

    def format_notes(self, image_names: Sequence[str]) -> list[str]:
        """Return notes on the image column, and on the rows and images that were not joined."""
        notes = []
        if self.image_column is not None:
            notes.append(f"Images are named in column {self.table.header[self.image_column]}.")
        names_without_row = [
            name
            for file_index, name in enumerate(image_names)
            if file_index not in self.rows_by_file and file_index not in self.ambiguous_files
        ]
        notes += format_list_note(f"Rows of {self.table.name} with no image", self.unmatched_cells)
        notes += format_list_note(f"Images with no row in {self.table.name}, excluded", names_without_row)
        notes += format_list_note(
            "Ids that match several files, excluded; use paths in the table", self.ambiguous_cells
        )
        return notes


class _ImageColumn(NamedTuple):
    column: int
    files_by_cell: FilesByCell


def join_rows_by_name(
    table: LabelTable,
    image_index: ImageIndex,
    image_column: str | None,
    rank_file: Callable[[ImageFile], tuple[bool, ...]] | None = None,
) -> JoinedTable:
    """Join each row of ``table`` to the image that matches the row's cell in the image column.

    Images with positional names are joined by position, unless an image column lists exactly the positional names.

    Args:
        table: The table whose rows are joined to the image files.
        image_index: The index of the image files by id, file name and path.
        image_column: The name of the image column. If ``table`` has no such column, the image column is detected.
        rank_file: A sort key for the files that one cell matches. Only the files with the highest key are joined.
    """
    requested_column = table.resolve_column(image_column) if image_column else None
    if requested_column is None and image_index.has_positional_names:
        requested_column = _find_position_column(table, image_index)
        if requested_column is None:
            return join_rows_by_position(table, image_index)
    column, files_by_cell = _select_image_column(table, image_index, requested_column)

    rows_by_file = defaultdict(list)
    unmatched_cells = []
    ambiguous_cells = []
    ambiguous_files: set[int] = set()
    for row, cell in enumerate(table.get_evaluated_column(column)):
        file_indices = files_by_cell.get(cell, [])
        if rank_file and 1 < len(file_indices) <= MAX_AMBIGUOUS_FILES:
            ranks = {file_index: rank_file(image_index.files[file_index]) for file_index in file_indices}
            file_indices = [file_index for file_index, rank in ranks.items() if rank == max(ranks.values())]
        if len(file_indices) == 1:
            rows_by_file[file_indices[0]].append(row)
        elif file_indices:
            names = [image_index.files[file_index].name for file_index in file_indices[:3]]
            ambiguous_cells.append(f"{cell} ({format_truncated_list(names)})")
            ambiguous_files.update(file_indices)
        else:
            unmatched_cells.append(cell or f"line {table.line_numbers[row]}")
    matched_files = rows_by_file.keys() | ambiguous_files
    unmatched_names = [file.name for index, file in enumerate(image_index.files) if index not in matched_files]
    check_names_intact(table.name, unmatched_cells, unmatched_names)
    return JoinedTable(table, column, dict(rows_by_file), unmatched_cells, ambiguous_cells, ambiguous_files)


def join_rows_by_position(table: LabelTable, image_index: ImageIndex) -> JoinedTable:
    """Join row ``i`` of ``table`` to image ``i``. The row count must equal the image count."""
    check_explicit_order(image_index.files, table.name)
    if len(table) != len(image_index.files):
        raise InputError(
            f"The row count of {table.name} must equal the image count {len(image_index.files):,}, got {len(table):,}."
        )
    return JoinedTable(table, None, {row: [row] for row in range(len(table))})


def _find_position_column(table: LabelTable, image_index: ImageIndex) -> int | None:
    """Find a standard image column with exactly the positional names. Any other integers could match by chance."""
    image_names = {file.name for file in image_index.files}
    for column in table.find_columns(IMAGE_COLUMNS):
        if set(table.get_column(column)) == image_names:
            return column
    return None


def _select_image_column(table: LabelTable, image_index: ImageIndex, requested_column: int | None) -> _ImageColumn:
    """Select the column that matches the most images from the first priority tier in which any column matches."""
    tiers = _list_candidate_tiers(table) if requested_column is None else [[requested_column]]
    # A spreadsheet removes leading zeros. Exact matches take precedence, since a row number could match too.
    for match_cells, tier in product((image_index.match_cells, image_index.match_cells_without_zeros), tiers):
        candidates = _find_best_columns(table, match_cells, tier)
        if not candidates:
            continue
        if requested_column is None and _is_numeric(candidates[0].files_by_cell):
            candidates = _add_numeric_alternatives(table, match_cells, candidates)
        _check_same_assignment(table, candidates)
        column, files_by_cell = candidates[0]
        if _is_numeric(files_by_cell):
            files_by_cell = image_index.match_cells_without_zeros(table.get_column(column))
        return _ImageColumn(column, files_by_cell)
    likely_column = next(tier[0] for tier in tiers if tier)
    cells = table.get_evaluated_column(likely_column)
    image_names = [file.name for file in image_index.files]
    check_names_intact(table.name, cells, image_names)
    raise InputError(
        f"No row of {table.format_description()} matches an image. Column {table.header[likely_column]} has "
        f"{format_truncated_list(cells, limit=3)}, but the files are {format_truncated_list(image_names, limit=3)}. "
        f"Check {format_option('data.root')} and {format_option('data.image_column')}."
    )


def _list_candidate_tiers(table: LabelTable) -> list[list[int]]:
    """Return three priority tiers: ``IMAGE_COLUMNS``, ``FALLBACK_IMAGE_COLUMNS`` and all eligible columns."""
    standard_columns = table.find_columns(IMAGE_COLUMNS)
    eligible_columns = list(range(len(table.header)))
    if standard_columns:
        # If a standard column matches nothing, a numeric column that matches does so by chance.
        eligible_columns = [column for column in eligible_columns if not _is_numeric(table.get_column(column))]
    fallback_columns = [column for column in table.find_columns(FALLBACK_IMAGE_COLUMNS) if column in eligible_columns]
    return [standard_columns, fallback_columns, eligible_columns]


def _find_best_columns(table: LabelTable, match_cells: _CellMatcher, columns: list[int]) -> list[_ImageColumn]:
    """Return the ``columns`` that match the most files, preferring non-numeric columns in a tie."""
    candidates = [_ImageColumn(column, match_cells(table.get_column(column))) for column in columns]
    file_counts = [_count_matched_files(candidate.files_by_cell) for candidate in candidates]
    max_file_count = max(file_counts, default=0)
    if max_file_count == 0:
        return []
    best_candidates = [
        candidate for candidate, count in zip(candidates, file_counts, strict=True) if count == max_file_count
    ]
    return [candidate for candidate in best_candidates if not _is_numeric(candidate.files_by_cell)] or best_candidates


def _add_numeric_alternatives(
    table: LabelTable, match_cells: _CellMatcher, candidates: list[_ImageColumn]
) -> list[_ImageColumn]:
    """Extend numeric ``candidates``, which can match by chance, with the other columns that may name the images.

    If the first candidate only numbers the rows, columns of file names replace the candidates.
    """
    numeric_column, numeric_matches = candidates[0]
    is_increasing = _is_increasing(table.get_column(numeric_column))
    is_row_counter = is_increasing and numeric_column not in table.find_columns(IMAGE_COLUMNS)
    min_file_count = max(_count_matched_files(numeric_matches), 3) / 2
    alternatives = []
    for column in range(len(table.header)):
        if column == numeric_column:
            continue
        cells = table.get_column(column)
        if _is_numeric(cells) and (not is_row_counter or _is_increasing(cells) or len(set(cells)) < len(cells)):
            continue
        matches = match_cells(cells)
        if _count_matched_files(matches) >= min_file_count and (is_row_counter or not _is_numeric(matches)):
            alternatives.append(_ImageColumn(column, matches))
    file_name_columns = [alternative for alternative in alternatives if not _is_numeric(alternative.files_by_cell)]
    if file_name_columns and is_increasing:
        return file_name_columns
    return candidates + [alternative for alternative in alternatives if alternative not in candidates]


def _check_same_assignment(table: LabelTable, candidates: list[_ImageColumn]) -> None:
    """Raise ``InputError`` if the ``candidates`` assign different files to some row."""
    if len(candidates) < 2:
        return
    assignments = [
        [files_by_cell.get(cell) for cell in table.get_column(column)] for column, files_by_cell in candidates
    ]
    if any(assignment != assignments[0] for assignment in assignments):
        names = table.format_column_names((candidate.column for candidate in candidates), limit=5)
        raise InputError(
            f"Several columns of {table.name} name images: {names}. "
            f"Select one with {format_option('data.image_column')}."
        )


def _count_matched_files(files_by_cell: FilesByCell) -> int:
    return len({file_indices[0] for file_indices in files_by_cell.values()})


def _is_numeric(cells: Iterable[str]) -> bool:
    return all(cell.isdecimal() for cell in cells if cell)


def _is_increasing(cells: list[str]) -> bool:
    """Return whether the integers in ``cells`` strictly increase, like row numbers with gaps."""
    numbers = (float(cell) for cell in cells if cell.isdecimal())
    return all(previous_number < current_number for previous_number, current_number in pairwise(numbers))
