"""Validation that rejects label columns which are ambiguous or probably wrong."""

import re
import unicodedata
from collections import Counter

from torchsig.data.notes import format_truncated_list
from torchsig.data.tables.columns import is_attribute_column_name, is_group_column_name, tokenize_name
from torchsig.data.tables.joining import JoinedTable
from torchsig.data.tables.predefined_split import is_split_column
from torchsig.errors import InputError
from torchsig.option_names import format_option

PLACEHOLDER_LABEL = re.compile(
    r"#(?![\da-f]+$)[\w/¡¿]+[!?]?|n[/.][ad]\.?|k\. ?a\.|<na>|nan|nil|null|\\n|[-\u2013\u2014?.]+|tbd|todo|pending"
    r"|missing|undefined|unk(nown)?|unlabell?ed|unspecified|no[ _](label|data)"
    r"|not[ _](available|known|applicable|labell?ed|specified|recorded|reported|assessed|given|stated)"
    r"|unbekannt|keine angabe|inconnue?|desconocid[oa]|desconhecid[oa]|sconosciut[oa]|onbekend|неизвестно|未知|不明"
)
# These are as often classes (North America, no defect) as placeholders.
AMBIGUOUS_LABELS = frozenset({"na", "none"})
# The value of missing_labels that treats every placeholder as a class.
NO_MISSING_LABELS = "none"
MAX_ALTERNATIVE_CLASS_COUNT = 20
MIN_ROWS_PER_ALTERNATIVE_CLASS = 4
MAX_FRACTIONAL_CLASS_COUNT = 12
NUMBER = re.compile(r"[-+]?\d*(?:[.,](?P<decimals>\d+))?(?:e[-+]?\d+)?")


def check_one_hot_unambiguous(joined_table: JoinedTable, one_hot_columns: list[int], label_columns: list[int]) -> None:
    """Raise ``InputError`` if another column may be the labels and ``one_hot_columns`` an attribute such as sex.

    Args:
        joined_table: The label table, with its rows joined to the image files.
        one_hot_columns: The detected one-hot columns.
        label_columns: The other columns that have standard label names.
    """
    table = joined_table.table
    alternative_columns = label_columns or _find_categorical_alternatives(joined_table, one_hot_columns)
    if not alternative_columns:
        return
    one_hot_cells = [joined_table.get_matched_cells(column) for column in one_hot_columns]
    one_hot_rows = list(zip(*one_hot_cells, strict=True))
    for column in alternative_columns:
        cells = joined_table.get_matched_cells(column)
        pair_count = len(set(zip(cells, one_hot_rows, strict=True)))
        is_one_to_one = pair_count == len(set(cells)) == len(set(one_hot_rows))
        if not is_one_to_one:
            name = table.header[column]
            one_hot_names = ",".join(table.header[one_hot_column] for one_hot_column in one_hot_columns)
            raise InputError(
                f"The label column of {table.name} is ambiguous: column {name} or the one-hot columns. Pass "
                f"{format_option('data.label_column', name)} or {format_option('data.label_column', one_hot_names)}."
            )


def check_missing_labels(joined_table: JoinedTable, column: int, alternative_columns: list[int]) -> None:
    """Raise ``InputError`` if ``column`` has placeholders, or under half as many labels as an alternative column."""
    table = joined_table.table
    placeholders = _find_placeholders(joined_table, column)
    label_count = _count_valid_labels(joined_table, column)
    threshold = label_count if placeholders else 2 * label_count
    suggestion = ""
    for alternative_column in alternative_columns:
        if _count_valid_labels(joined_table, alternative_column) > threshold:
            name = table.header[alternative_column]
            suggestion = f" Column {name} has more labels: {format_option('data.label_column', name)}."
            break
    if placeholders:
        cells = table.get_column(column)
        row = next(row for row in joined_table.matched_rows if cells[row] in placeholders)
        raise InputError(
            f"{table.format_location(row)} has {cells[row]!r} in column {table.header[column]}, which may denote a "
            f"missing label.{suggestion} Exclude such images with "
            f"{format_option('data.missing_labels', ','.join(placeholders))}, "
            f"or treat the value as a class with {format_option('data.missing_labels', NO_MISSING_LABELS)}."
        )
    if suggestion:
        raise InputError(
            f"Column {table.header[column]} of {table.name} has labels in only {label_count:,} of "
            f"{len(joined_table.matched_rows):,} rows.{suggestion} To use column {table.header[column]}, "
            f"pass {format_option('data.label_column', table.header[column])}."
        )


def check_labels_discrete(joined_table: JoinedTable, column: int, row_labels: list[str]) -> None:
    """Raise ``InputError`` if ``row_labels`` are measurements: many numbers, some fractional and some unique."""
    label_counts = Counter(label for label in joined_table.select_matched_cells(row_labels) if label)
    if len(label_counts) <= MAX_FRACTIONAL_CLASS_COUNT or min(label_counts.values()) > 1:
        return
    has_fraction = False
    for label in label_counts:
        match = NUMBER.fullmatch(label.casefold())
        if match is None:
            return
        if match["decimals"] and match["decimals"].strip("0"):
            has_fraction = True
    if has_fraction:
        raise InputError(
            f"Column {joined_table.table.header[column]} of {joined_table.table.name} contains continuous values "
            f"({format_truncated_list(label_counts, limit=3)}), but a classifier requires discrete classes. Bin the "
            f"values, or select another column with {format_option('data.label_column')}. "
            "For regression, `extract` writes the features."
        )


def check_label_variants(joined_table: JoinedTable, row_labels: list[str]) -> None:
    """Raise ``InputError`` if two labels are probably variants of one class, or a label contains a line break."""
    first_row_by_label = {row_labels[row]: row for row in reversed(joined_table.matched_rows)}
    labels_by_key: dict[str, str] = {}
    for label, row in first_row_by_label.items():
        if "\n" in label:
            raise InputError(
                f"{joined_table.table.format_location(row)} has a label that contains a line break. "
                "Check for an unclosed quote."
            )
        variant = labels_by_key.setdefault(normalize_label(label), label)
        if variant != label:
            raise InputError(
                f"{joined_table.table.format_location(row)} has the label {label!r}, and another line has {variant!r}. "
                "Use identical labels for the same class, and distinct names for different classes."
            )


def normalize_label(label: str) -> str:
    """Remove differences in case, whitespace, trailing punctuation and trailing decimal zeros."""
    key = " ".join(unicodedata.normalize("NFKC", label).split()).rstrip(".,;")
    if len(key) <= 1:
        # Single letters are case-sensitive: a and A are different classes in a data set of characters.
        return key or label
    return re.sub(r"^(\d+)[.,]0+$", r"\1", key.casefold())


def _find_categorical_alternatives(joined_table: JoinedTable, one_hot_columns: list[int]) -> list[int]:
    """Find columns that may be the labels, if the one-hot columns are a pair or have attribute names."""
    header = joined_table.table.header
    are_attributes = all(is_attribute_column_name(header[column]) for column in one_hot_columns)
    if len(one_hot_columns) > 2 and not are_attributes:
        return []
    max_class_count = min(MAX_ALTERNATIVE_CLASS_COUNT, len(joined_table.matched_rows) / MIN_ROWS_PER_ALTERNATIVE_CLASS)
    alternative_columns = []
    for column, name in enumerate(header):
        if not name or column in one_hot_columns or column == joined_table.image_column or is_group_column_name(name):
            continue
        if not are_attributes and (is_attribute_column_name(name) or "date" in tokenize_name(name)):
            continue
        value_count = len(set(joined_table.get_matched_cells(column)))
        if 1 < value_count <= max_class_count and not is_split_column(joined_table, column):
            alternative_columns.append(column)
    return alternative_columns


def _find_placeholders(joined_table: JoinedTable, column: int) -> list[str]:
    """Return the distinct values of ``column`` that denote a missing label, such as ``unknown``."""
    values = dict.fromkeys(joined_table.get_matched_cells(column))
    placeholders = [value for value in values if PLACEHOLDER_LABEL.fullmatch(value.casefold())]
    if "+" in values:  # On a scale of + and -, a minus sign is a grade.
        return [value for value in placeholders if not value.startswith("-")]
    return placeholders


def _count_valid_labels(joined_table: JoinedTable, column: int) -> int:
    """Count the matched cells of ``column`` that are not empty, placeholders or in ``AMBIGUOUS_LABELS``."""
    invalid_values = {"", *_find_placeholders(joined_table, column)}
    cell_counts = Counter(joined_table.get_matched_cells(column))
    return sum(
        count
        for cell, count in cell_counts.items()
        if cell not in invalid_values and cell.casefold() not in AMBIGUOUS_LABELS
    )
