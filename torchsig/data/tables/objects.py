"""Reading of labels from a table that has one row for each object in an image."""

import re
from collections.abc import Sequence

from torchsig.data.tables.centroids import LocatedLabels, read_positions
from torchsig.data.tables.columns import OBJECT_COLUMNS
from torchsig.data.tables.joining import JoinedTable
from torchsig.data.tables.label_table import LabelTable
from torchsig.errors import InputError


def find_object_column(table: LabelTable) -> int | None:
    """Return the index of the column of object ids, or ``None`` if ``table`` has none."""
    for name in OBJECT_COLUMNS:
        column = table.resolve_column(name)
        if column is not None:
            return column
    return None


def read_object_labels(
    joined_table: JoinedTable, object_column: int, row_labels: Sequence[str]
) -> dict[int, dict[int, str]]:
    """Return the labels by file index and object id. Rows whose element of ``row_labels`` is empty are skipped.

    The labels of each file carry the table's coordinates of their objects, for ``check_centroids``.
    """
    table = joined_table.table
    id_cells = table.get_column(object_column)
    labels_by_file: dict[int, dict[int, str]] = {}
    positions = read_positions(table)
    for file_index, rows in joined_table.rows_by_file.items():
        labels_by_id = LocatedLabels(positions)
        for row in rows:
            label = row_labels[row]
            if not label:
                continue
            match = re.fullmatch(r"(\d+)(\.0*)?", id_cells[row])
            if match is None:
                raise InputError(
                    f"{table.format_location(row)} has {id_cells[row]!r} in column {table.header[object_column]}, "
                    "but an object id must be a non-negative integer."
                )
            object_id = int(match[1])
            labels_by_id.rows_by_id[object_id] = row
            previous_label = labels_by_id.setdefault(object_id, label)
            if previous_label != label:
                raise InputError(
                    f"{table.format_location(row)} has the label {label!r} for object {object_id}, "
                    f"but an earlier line has {previous_label!r}."
                )
        if labels_by_id:
            labels_by_file[file_index] = labels_by_id
    return labels_by_file
