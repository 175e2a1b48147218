"""Reading of Excel workbooks with openpyxl. ``pandas.read_excel`` loses merged cells and number formats."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from torchsig.data.notes import format_truncated_list
from torchsig.data.tables.cells import UNEVALUATED_FORMULA, format_cell
from torchsig.data.tables.formats.rows import KeyPredicate, ParsedFile, Row, enumerate_rows
from torchsig.data.tables.limits import check_table_shape
from torchsig.data.text import check_uncompressed_size
from torchsig.errors import InputError


class _MergedRange(NamedTuple):
    """A range of merged cells: the 0-based index of its first column, and its last line number."""

    column: int
    last_line_number: int


class _Fill(NamedTuple):
    """The value of a merged range, and the last line number to which it is copied."""

    value: str
    last_line_number: int


def read_workbook(path: Path, is_key: KeyPredicate) -> ParsedFile:
    """Read the sheet of the workbook ``path`` that contains the most distinct keys."""
    rows_by_sheet = _read_sheets(path)
    key_counts = {title: _count_distinct_keys(rows, is_key) for title, rows in rows_by_sheet.items()}
    selected_title = max(key_counts, key=key_counts.__getitem__)
    ignored_titles = [title for title, key_count in key_counts.items() if key_count and title != selected_title]
    for title in ignored_titles:
        if _has_additional_rows(rows_by_sheet[title], rows_by_sheet[selected_title], is_key):
            raise InputError(
                f"The sheets {selected_title} and {title} of {path.name} have the same columns and different rows. "
                "Merge them into one sheet, or save the sheet with the labels as a separate file."
            )
    notes = []
    if ignored_titles:
        notes.append(
            f"Sheet {selected_title} of {path.name} was read, and not {format_truncated_list(ignored_titles)}."
        )
    return ParsedFile(iter(rows_by_sheet[selected_title]), notes=notes)


def _has_additional_rows(rows: list[Row], selected_rows: list[Row], is_key: KeyPredicate) -> bool:
    """Return whether ``rows`` have the header of ``selected_rows``, and a data row that ``selected_rows`` lack."""
    header = _find_header(rows, is_key)
    if header is None or header != _find_header(selected_rows, is_key):
        return False
    selected_cells = {tuple(row.cells) for row in selected_rows}
    return any(tuple(row.cells) not in selected_cells and any(map(is_key, row.cells)) for row in rows)


def _find_header(rows: list[Row], is_key: KeyPredicate) -> list[str] | None:
    """Return the widest row above the first row with a key."""
    leading_rows = takewhile(lambda row: not any(map(is_key, row.cells)), rows)
    return max((row.cells for row in leading_rows), key=len, default=None)


def _count_distinct_keys(rows: list[Row], is_key: KeyPredicate) -> int:
    return len({cell for row in rows for cell in row.cells if is_key(cell)})


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    import openpyxl

    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        xml_size = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        check_uncompressed_size(path, xml_size)
        # Read-only mode uses a fiftieth of the memory, but omits merged ranges, which are parsed from the XML.
        value_sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
        formula_sheets = openpyxl.load_workbook(stream, read_only=True, data_only=False).worksheets
        rows_by_sheet = {}
        for value_sheet, formula_sheet in zip(value_sheets, formula_sheets, strict=True):
            xml = archive.read(value_sheet._worksheet_path)
            _check_sheet_shape(path, xml)
            raw_rows = _fill_merged_cells(path, _iterate_displayed_rows(value_sheet, formula_sheet, xml), xml)
            rows_by_sheet[value_sheet.title] = list(enumerate_rows(path, raw_rows))
    return rows_by_sheet


def _check_sheet_shape(path: Path, xml: bytes) -> None:
    """Check the table limits from the cell references, since openpyxl also allocates the empty cells."""
    from openpyxl.utils import column_index_from_string

    references = re.finditer(rb" r=[\"'](?P<column>[A-Z]*)(?P<row>\d+)", xml)
    last_column_by_row = {int(reference["row"]): reference["column"].decode() for reference in references}
    cell_count = sum(column_index_from_string(letters) for letters in last_column_by_row.values() if letters)
    check_table_shape(path, row_count=max(last_column_by_row, default=0), cell_count=cell_count)


def _iterate_displayed_rows(value_sheet: Any, formula_sheet: Any, xml: bytes) -> Iterator[list[str]]:
    """Yield each row as it is displayed, with ``UNEVALUATED_FORMULA`` for formulas that have no stored value."""
    # Some writers record wrong dimensions, which would hide rows.
    value_sheet.reset_dimensions()
    formula_sheet.reset_dimensions()
    has_formulas = re.search(rb"<(\w+:)?f[ >]", xml) is not None
    formula_rows = formula_sheet.iter_rows() if has_formulas else iter(())
    for value_row in value_sheet.iter_rows():
        cells = [_format_displayed_value(cell) for cell in value_row]
        for column, formula_cell in enumerate(next(formula_rows, ())):
            value_cell = value_row[column]
            if formula_cell.data_type == "f" and value_cell.value is None and value_cell.data_type != "str":
                cells[column] = UNEVALUATED_FORMULA
        yield cells


def _format_displayed_value(cell: Any) -> str:
    """Format ``cell`` as it is displayed: 7 with the number format ``000`` becomes ``007``."""
    text = format_cell(cell.value)
    is_zero_padded = text.isdigit() and not isinstance(cell.value, str) and set(cell.number_format) == {"0"}
    return text.zfill(len(cell.number_format)) if is_zero_padded else text


def _fill_merged_cells(path: Path, raw_rows: Iterator[list[str]], xml: bytes) -> Iterator[list[str]]:
    """Copy the value of each merged range to its first column in all of its rows."""
    ranges_by_first_line = _parse_merged_ranges(xml)
    fills_by_column: dict[int, _Fill] = {}
    cell_count = 0
    character_count = 0
    for line_number, cells in enumerate(raw_rows, start=1):
        for column, last_line_number in ranges_by_first_line.get(line_number, []):
            if column < len(cells):
                fills_by_column[column] = _Fill(cells[column], last_line_number)
        fills_by_column = {
            column: fill for column, fill in fills_by_column.items() if line_number <= fill.last_line_number
        }
        for column, fill in fills_by_column.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = fill.value
        # Shared strings and merged cells are stored once, so the file size does not bound these counts.
        cell_count += len(cells)
        character_count += sum(map(len, cells))
        check_table_shape(path, cell_count=cell_count)
        check_uncompressed_size(path, character_count)
        yield cells


def _parse_merged_ranges(xml: bytes) -> dict[int, list[_MergedRange]]:
    """Return the merged ranges of a sheet by their first line number."""
    from openpyxl.utils import range_boundaries

    ranges_by_first_line = defaultdict(list)
    for reference in re.findall(rb"mergeCell\s+ref=[\"']([A-Z]+\d+:[A-Z]+\d+)", xml):
        min_column, min_row, _, max_row = range_boundaries(reference.decode())
        ranges_by_first_line[min_row].append(_MergedRange(min_column - 1, max_row))
    return ranges_by_first_line
