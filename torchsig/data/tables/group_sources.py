"""The precedence among the sources of group ids: options, a checkpoint, standard column names, and then detection."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchsig.data.files import ImageFile
from torchsig.data.groups.candidates import NO_GROUPS, RUNS_PATTERN, GroupSearch
from torchsig.data.groups.patterns import are_positions
from torchsig.data.tables.group_columns import (
    TableColumn,
    is_subject_source,
    list_requested_columns,
    partition_columns,
    read_column_candidates,
    read_column_ids,
    remove_counter_columns,
)
from torchsig.data.tables.groups import (
    ARGUMENT_SOURCE,
    IdsBySource,
    ImageGroups,
    divides_any_class,
    extract_known_pattern_ids,
    extract_pattern_ids,
    extract_roboflow_ids,
    merge_ids,
)
from torchsig.data.tables.joining import JoinedTable


class IdRequest(NamedTuple):
    """The options ``group_column`` and ``group_pattern``, the joined ``groups``, and a checkpoint's id sources."""

    group_column: str | None
    group_pattern: str | None
    group_table: JoinedTable | None
    known_sources: Collection[str]


def read_declared_groups(
    files: Sequence[ImageFile],
    labels_by_file: dict[int, str],
    tables: list[JoinedTable],
    reserved_columns: list[set[int]],
    request: IdRequest,
) -> tuple[ImageGroups, GroupSearch]:
    """Return the groups of the files in ``labels_by_file`` under the declared ids, and what remains to be tested.

    ``reserved_columns`` has the image and label columns of each of ``tables``.
    """
    file_indices = list(labels_by_file)
    image_names = [file.name for file in files]
    option_ids = _read_option_ids(image_names, request)
    is_disabled = request.group_column == NO_GROUPS
    columns: list[TableColumn] = []
    other_columns: list[TableColumn] = []
    if not request.group_column:
        columns, other_columns = partition_columns(tables, reserved_columns, request.known_sources)
    elif not is_disabled:
        columns = list_requested_columns(tables, request.group_column)
    column_ids = read_column_ids(columns, labels_by_file)

    known_ids = {}
    if not is_disabled and not request.group_pattern and not are_positions(image_names):
        known_ids = extract_known_pattern_ids(image_names, request.known_sources)
    # In another directory layout, a checkpoint's pattern may extract the class. It then only identifies seen groups.
    ungrouped_sources = {source for source, ids in known_ids.items() if not divides_any_class(ids, labels_by_file)}
    notes: list[str] = []
    if not request.group_column:
        pattern_ids = {source: ids for source, ids in known_ids.items() if source not in ungrouped_sources}
        column_ids, notes = remove_counter_columns(column_ids, option_ids | pattern_ids, file_indices)
    ids_by_source = column_ids | option_ids | known_ids
    if not is_disabled:
        ids_by_source |= extract_roboflow_ids(files, labels_by_file)
    groups = merge_ids(ids_by_source, file_indices, image_names, ungrouped_sources=ungrouped_sources)

    declared_sources = [source for source in ids_by_source if source not in ungrouped_sources]
    if request.group_pattern == RUNS_PATTERN:
        search = GroupSearch("runs", declared_sources)
    elif request.group_column or option_ids or _has_subject_ids(column_ids, file_indices):
        search = GroupSearch("none" if is_disabled else "declared", declared_sources)
    else:
        search = GroupSearch("auto", declared_sources, read_column_candidates(other_columns, file_indices))
    return replace(groups, notes=notes + groups.notes), search


def _read_option_ids(image_names: Sequence[str], request: IdRequest) -> IdsBySource:
    """Return the ids of ``group_pattern`` and of ``groups``."""
    ids_by_source = {}
    if request.group_pattern and request.group_pattern != RUNS_PATTERN:
        ids_by_source = extract_pattern_ids(image_names, request.group_pattern)
    if request.group_table is not None:
        group_cells = request.group_table.table.get_column(-1)  # The ids follow any image column.
        ids_by_source[ARGUMENT_SOURCE] = request.group_table.group_cells_by_file(group_cells)
    return ids_by_source


def _has_subject_ids(column_ids: IdsBySource, file_indices: list[int]) -> bool:
    """Return whether a column names the person of every image. What persons share is then an attribute."""
    return any(
        is_subject_source(source) and all(map(ids_by_file.get, file_indices))
        for source, ids_by_file in column_ids.items()
    )
