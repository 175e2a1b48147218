"""The in-memory form of a label or metadata table: named columns of text cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torchsig.data.notes import format_truncated_list
from torchsig.data.tables.cells import UNEVALUATED_FORMULA
from torchsig.data.tables.columns import normalize_name
from torchsig.errors import InputError
from torchsig.model.labels import LabelType

CELL_SEPARATOR = "\0"
MAX_DISPLAYED_NAME_LENGTH = 40


@dataclass(frozen=True)
class LabelTable:
    """A table whose cells are all strings.

    Args:
        name: The file name, or a description of the in-memory source, for messages.
        header: The column names. A table without a header has ``1``, ``2`` and so on.
        packed_columns: The cells of each column, joined by ``CELL_SEPARATOR``. This uses about a tenth of the memory
            of one string per cell.
        line_numbers: The 1-based line number of each row in its file.
        value_types: For each column, the types that its non-missing values had in the source.
        notes: The assumptions made while reading the table.
        file_names_by_start_row: For a concatenation of several files, the name of each by the index of its first row.
    """

    name: str
    header: list[str]
    packed_columns: list[str]
    line_numbers: Sequence[int]
    value_types: list[set[LabelType]]
    notes: list[str] = field(default_factory=list)
    file_names_by_start_row: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.line_numbers)

    def get_column(self, column: int) -> list[str]:
        """Return the cells of the column with the index ``column``."""
        return self.packed_columns[column].split(CELL_SEPARATOR) if self.line_numbers else []

    def get_evaluated_column(self, column: int, alternative_fix: str = "") -> list[str]:
        """Return the cells of ``column``, or raise ``InputError`` if a cell is a formula with no stored value.

        ``alternative_fix`` is a clause to append to the error message.
        """
        cells = self.get_column(column)
        if UNEVALUATED_FORMULA in cells:
            location = self.format_location(cells.index(UNEVALUATED_FORMULA))
            raise InputError(
                f"{location} has a formula with no stored value in column {self.header[column]}. "
                f"Open the file in a spreadsheet program and save it{alternative_fix}."
            )
        return cells

    def get_value_type(self, column: int) -> LabelType:
        """Return the type that all values of ``column`` had in the source, or ``str`` if their types differ."""
        value_types = self.value_types[column]
        return next(iter(value_types)) if len(value_types) == 1 else "str"

    def find_columns(self, names: Iterable[str]) -> list[int]:
        """Return the indices of the columns that match ``names`` after normalization, in the order of ``names``."""
        normalized_header = [normalize_name(name) for name in self.header]
        columns = []
        for name in map(normalize_name, names):
            if name:
                columns += [column for column, column_name in enumerate(normalized_header) if column_name == name]
        return columns

    def resolve_column(self, name: str) -> int | None:
        """Return the index of the column ``name``, preferring an exact match, or ``None`` if there is no match."""
        exact_matches = [column for column, column_name in enumerate(self.header) if column_name == name]
        columns = exact_matches or self.find_columns([name])
        if len({self.packed_columns[column] for column in columns}) > 1:
            raise InputError(
                f"{self.name} has {len(columns)} different columns named {name}. Column names must be unique."
            )
        return columns[0] if columns else None

    def format_column_names(self, columns: Iterable[int], limit: int = 20) -> str:
        """Format the names of at most ``limit`` of ``columns`` for a message."""
        return format_truncated_list([self.header[column] for column in columns], limit)

    def format_description(self) -> str:
        """Format the table name and the column names for a message."""
        column_names = [name[:MAX_DISPLAYED_NAME_LENGTH] for name in self.header if name]
        return f"{self.name} (columns: {format_truncated_list(column_names, limit=20)})"

    def format_location(self, row: int) -> str:
        """Format the line number and file name of ``row``, such as ``Line 3 of labels.csv``."""
        start_row = max((start for start in self.file_names_by_start_row if start <= row), default=0)
        return f"Line {self.line_numbers[row]} of {self.file_names_by_start_row.get(start_row, self.name)}"


def resolve_column_option(tables: Sequence[LabelTable], option_value: str) -> list[list[int]]:
    """Return, for each table, the columns named by ``option_value``: one name, or several separated by commas.

    Raises:
        InputError: If a name is in none of ``tables``.
    """
    if any(option_value in table.header for table in tables):
        names = [option_value]
    else:
        names = [name.strip() for name in option_value.split(",")]
    columns_by_table: list[list[int]] = [[] for _ in tables]
    for name in names:
        matches = [table.resolve_column(name) for table in tables]
        if all(column is None for column in matches):
            descriptions = " or ".join(table.format_description() for table in tables)
            raise InputError(f"Found no column {name} in {descriptions}.")
        for columns, column in zip(columns_by_table, matches, strict=True):
            if column is not None:
                columns.append(column)
    return columns_by_table
