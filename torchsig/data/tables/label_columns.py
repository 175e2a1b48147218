"""Selection of the label columns of a table, and reading of each row's label."""

from dataclasses import dataclass, field

from torchsig.data.notes import format_list_note
from torchsig.data.tables.columns import FALLBACK_LABEL_COLUMNS, LABEL_COLUMNS
from torchsig.data.tables.joining import JoinedTable
from torchsig.data.tables.label_checks import (
    AMBIGUOUS_LABELS,
    NO_MISSING_LABELS,
    check_label_variants,
    check_labels_discrete,
    check_missing_labels,
    check_one_hot_unambiguous,
)
from torchsig.data.tables.label_table import resolve_column_option
from torchsig.data.tables.one_hot import UNMARKED, decode_one_hot, find_one_hot_columns
from torchsig.errors import InputError
from torchsig.model.labels import LabelType
from torchsig.option_names import format_option


@dataclass(frozen=True)
class RowLabels:
    """The labels of a table's rows.

    Args:
        labels: The class of each row, or ``""`` for an unlabeled row.
        columns: The columns that contain the labels. More than one column means one-hot labels.
        notes: The selected columns and the alternative columns, for the user.
        declared_classes: The classes of one-hot labels in column order, or an empty list for a single column.
        label_type: The type that the labels had in the source.
    """

    labels: list[str]
    columns: list[int]
    notes: list[str]
    declared_classes: list[str] = field(default_factory=list)
    label_type: LabelType = "str"


def read_row_labels(
    joined_table: JoinedTable, label_column: str | None, missing_labels: str | None, unmarked_class: str | None
) -> RowLabels:
    """Select the label columns of a table, and read and validate its labels.

    Args:
        joined_table: The label table, with its rows joined to the image files.
        label_column: One column name, the names of one-hot columns separated by commas, or ``None`` to detect them.
        missing_labels: The values that denote a missing label, separated by commas, or ``none``.
        unmarked_class: The class of the one-hot rows that set no column.
    """
    if label_column:
        [columns] = resolve_column_option([joined_table.table], label_column)
        alternative_columns: list[int] = []
    else:
        columns, alternative_columns = _detect_label_columns(joined_table)
    if len(columns) == 1:
        return _read_single_column(joined_table, columns[0], alternative_columns, missing_labels)
    if not label_column:
        check_one_hot_unambiguous(joined_table, columns, alternative_columns)
    return _read_one_hot_columns(joined_table, columns, missing_labels, unmarked_class)


def parse_missing_labels(missing_labels: str | None) -> set[str]:
    """Parse the ``missing_labels`` option into a set of case-folded labels."""
    if missing_labels is None or missing_labels == NO_MISSING_LABELS:
        return set()
    return {label.strip().casefold() for label in missing_labels.split(",")}


def _detect_label_columns(joined_table: JoinedTable) -> tuple[list[int], list[int]]:
    """Return the label columns, and the unused columns that also have label names."""
    table = joined_table.table
    standard_columns = _find_non_empty_columns(joined_table, LABEL_COLUMNS)
    fallback_columns = _find_non_empty_columns(joined_table, FALLBACK_LABEL_COLUMNS)
    if table.find_columns(["x"]):  # Next to a column x, the column y is a coordinate.
        fallback_columns = [column for column in fallback_columns if column not in table.find_columns(["y"])]
    if table.header == ["1", "2"] and joined_table.image_column is not None:  # Two columns without a header row.
        columns = [1 - joined_table.image_column]
    else:
        columns = standard_columns[:1] or find_one_hot_columns(joined_table) or fallback_columns[:1]
    if not columns:
        raise InputError(
            f"Found no usable label column in {table.format_description()}. "
            f"Pass {format_option('data.label_column')} with a column name, or "
            "with the names of one-hot columns separated by commas."
        )
    return columns, [column for column in standard_columns + fallback_columns if column not in columns]


def _find_non_empty_columns(joined_table: JoinedTable, names: tuple[str, ...]) -> list[int]:
    columns = joined_table.table.find_columns(names)
    return [
        column
        for column in columns
        if column != joined_table.image_column and any(joined_table.table.get_column(column))
    ]


def _read_single_column(
    joined_table: JoinedTable, column: int, alternative_columns: list[int], missing_labels: str | None
) -> RowLabels:
    table = joined_table.table
    name = table.header[column]
    table.resolve_column(name)  # Raises if two different columns have this name.
    labels = _clear_missing_labels(table.get_evaluated_column(column), parse_missing_labels(missing_labels))
    if alternative_columns:
        alternatives = table.format_column_names(alternative_columns, limit=5)
        option = format_option("data.label_column")
        notes = [f"Labels come from column {name}, not {alternatives}; {option} selects another."]
    else:
        notes = [f"Labels come from column {name}."]
    if missing_labels is None:
        check_missing_labels(joined_table, column, alternative_columns)
        classes = set(joined_table.select_matched_cells(labels))
        ambiguous_labels = sorted(label for label in classes if label.casefold() in AMBIGUOUS_LABELS)
        description = f"Labels treated as classes; {format_option('data.missing_labels')} excludes them"
        notes += format_list_note(description, ambiguous_labels)
    check_label_variants(joined_table, labels)
    check_labels_discrete(joined_table, column, labels)
    return RowLabels(labels, [column], notes, label_type=table.get_value_type(column))


def _read_one_hot_columns(
    joined_table: JoinedTable, columns: list[int], missing_labels: str | None, unmarked_class: str | None
) -> RowLabels:
    missing_values = parse_missing_labels(missing_labels)
    class_names = [joined_table.table.header[column] for column in columns]
    if unmarked_class:
        class_names.append(unmarked_class)
    else:
        unmarked_class = "" if UNMARKED in missing_values else None
    labels = _clear_missing_labels(decode_one_hot(joined_table, columns, unmarked_class), missing_values)
    declared_classes = [name for name in dict.fromkeys(class_names) if name and name.casefold() not in missing_values]
    notes = [f"Labels come from the one-hot columns {joined_table.table.format_column_names(columns)}."]
    return RowLabels(labels, columns, notes, declared_classes)


def _clear_missing_labels(labels: list[str], missing_values: set[str]) -> list[str]:
    return ["" if label.casefold() in missing_values else label for label in labels]
