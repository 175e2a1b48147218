"""The steps that read the label, the group and any predefined split of each image into a ``SampleTable``."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torchsig.data.files import ImageFile, get_declared_table
from torchsig.data.groups.candidates import NO_GROUPS, GroupSearch
from torchsig.data.notes import format_list_note
from torchsig.data.samples import SampleTable
from torchsig.data.tables.columns import is_group_column_name
from torchsig.data.tables.group_sources import IdRequest, read_declared_groups
from torchsig.data.tables.groups import ImageGroups
from torchsig.data.tables.image_index import ImageIndex
from torchsig.data.tables.image_labels import (
    ImageLabels,
    assign_directory_labels,
    assign_table_labels,
    select_unique_values,
)
from torchsig.data.tables.joining import JoinedTable
from torchsig.data.tables.label_columns import read_row_labels
from torchsig.data.tables.label_table import resolve_column_option
from torchsig.data.tables.layout import DirectoryLayout, parse_directory_layout
from torchsig.data.tables.predefined_split import NO_SPLIT, find_predefined_split, is_split_column
from torchsig.data.tables.sources import is_table, join_table, join_values
from torchsig.data.tables.table_files import find_training_table
from torchsig.errors import InputError
from torchsig.option_names import format_option


@dataclass(frozen=True)
class _Options:
    """The options of ``read_sample_table``, with column names and labels in their command-line form."""

    image_column: str | None
    label_column: str | None
    group_column: str | None
    group_pattern: str | None
    split_column: str | None
    class_level: int | None
    missing_labels: str | None
    unmarked_class: str | None
    known_groups: Collection[str]
    unit: str


@dataclass(frozen=True)
class _Sources:
    """The images, their directory layout, and the tables that are joined to the images.

    Args:
        files: The image files, in index order.
        image_names: The name of each image.
        layout: The class and split directories of each image.
        label_table: The joined ``labels`` argument, if any.
        metadata_table: The joined ``metadata`` argument, if any.
        group_table: The joined ``groups`` argument, if any.
        has_label_values: Whether ``labels`` is one value for each image, as opposed to a table.
    """

    files: Sequence[ImageFile]
    image_names: list[str]
    layout: DirectoryLayout
    label_table: JoinedTable | None
    metadata_table: JoinedTable | None
    group_table: JoinedTable | None
    has_label_values: bool

    @property
    def tables(self) -> list[JoinedTable]:
        """The tables that are searched for label, split and group columns."""
        return [joined_table for joined_table in (self.label_table, self.metadata_table) if joined_table is not None]


class _Selection(NamedTuple):
    """The sorted indices of the files that have a label and any required split, their splits, and notes."""

    file_indices: list[int]
    splits: list[str] | None
    notes: list[str]


def read_sample_table(
    files: Sequence[ImageFile],
    labels: Any = None,
    *,
    metadata: Any = None,
    groups: Any = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    split_column: str | None = None,
    class_level: int | None = None,
    missing_labels: str | None = None,
    unmarked_class: str | None = None,
    known_groups: Collection[str] = (),
    unit: str = "images",
) -> SampleTable:
    """Assign a label, a group and any predefined split to each image, without reading pixels.

    Args:
        files: The images. The result has the same order.
        labels: A table's path, a DataFrame, or one label for each image. With ``None``, each directory is a class.
        metadata: A second table, joined on the image, that contains groups or a split.
        groups: One group id for each image.
        image_column: The column that names the images. It is detected by default, like the other columns.
        label_column: The label column, or one-hot columns separated by commas.
        group_column: The group columns separated by commas, or ``none``.
        group_pattern: A regular expression that extracts a group id from each file name, or ``runs``.
        split_column: The column of the predefined split, or ``none``.
        class_level: The 1-based depth of the class directories.
        missing_labels: The values that denote a missing label, separated by commas, or ``none``.
        unmarked_class: The class of the one-hot rows that set no column.
        known_groups: The id sources of a trained model. Its columns and patterns count as declared.
        unit: ``images``, ``objects`` or ``tiles``. With ``objects``, a table may have one row for each object.

    Returns:
        One row for each labeled image, with notes on the detected columns and the excluded images.

    Raises:
        InputError: If the input is ambiguous, or no image has a label.
    """
    if labels is None and (declared_table := get_declared_table(files)) is not None:
        # `image_column` has selected the images in the source, and the declared table names them in the column image.
        labels, image_column = declared_table, "image" if metadata is None else None
    options = _Options(
        image_column=_join_option_values(image_column),
        label_column=_join_option_values(label_column),
        group_column=_join_option_values(group_column),
        group_pattern=group_pattern,
        split_column=_join_option_values(split_column),
        class_level=class_level,
        missing_labels=_join_option_values(missing_labels),
        unmarked_class=_join_option_values(unmarked_class),
        known_groups=known_groups,
        unit=unit,
    )
    sources = _join_tables(files, labels, metadata, groups, options)
    image_labels = _read_labels(sources, options)
    selection = _read_predefined_split(sources, image_labels, options)
    if not selection.file_indices:
        raise InputError(" ".join(["No labeled image remains.", *_list_notes(sources, image_labels, selection)]))
    image_groups, group_search = _read_groups(sources, image_labels, selection.file_indices, options)
    return replace(_assemble_table(sources, image_labels, selection, image_groups), group_search=group_search)


def _join_option_values(value: object) -> str | None:
    """Convert ``value``, which may be a number or a list, to its command-line form."""
    if value is None or isinstance(value, str):
        return value
    return ",".join(map(str, value)) if isinstance(value, Iterable) else str(value)


def _join_tables(files: Sequence[ImageFile], labels: Any, metadata: Any, groups: Any, options: _Options) -> _Sources:
    """Parse the directory layout, and join ``labels``, ``metadata`` and ``groups`` to the images."""
    image_names = [file.name for file in files]
    layout = parse_directory_layout(image_names)
    class_directories = {path[0] for path in layout.class_paths if path}
    if labels is None and len(class_directories) < 2:
        labels = find_training_table(files, layout.splits)

    image_index = ImageIndex(files)

    def join_optional_table(source: Any, table_name: str) -> JoinedTable | None:
        if source is None:
            return None
        include_other_splits = options.split_column != NO_SPLIT
        return join_table(
            source, table_name, image_index, options.image_column, include_other_splits=include_other_splits
        )

    has_label_values = labels is not None and not is_table(labels)
    sources = _Sources(
        files=files,
        image_names=image_names,
        layout=layout,
        label_table=(
            join_values(labels, "label", image_index) if has_label_values else join_optional_table(labels, "the labels")
        ),
        metadata_table=join_optional_table(metadata, "the metadata"),
        group_table=None if groups is None else join_values(groups, "group", image_index),
        has_label_values=has_label_values,
    )
    _check_column_options(sources.tables, options)
    return sources


def _check_column_options(tables: list[JoinedTable], options: _Options) -> None:
    """Raise ``InputError`` if a column option has no table, or if no table has ``image_column``."""
    requested_columns = {
        "image_column": options.image_column,
        "label_column": options.label_column,
        "unmarked_class": options.unmarked_class,
        "group_column": None if options.group_column == NO_GROUPS else options.group_column,
        "split_column": None if options.split_column == NO_SPLIT else options.split_column,
    }
    for option_name, option_value in requested_columns.items():
        if option_value and not tables:
            raise InputError(
                f"{format_option(f'data.{option_name}', option_value)} requires a table: pass "
                f"{format_option('data.labels')} or {format_option('data.metadata')}."
            )
    if options.image_column:
        resolve_column_option([joined_table.table for joined_table in tables], options.image_column)


def _read_labels(sources: _Sources, options: _Options) -> ImageLabels:
    """Read the labels from a table, or from the class directories if no table contains labels."""
    joined_table = _select_label_table(sources, options.label_column)
    if joined_table is None:
        directory_classes = sources.layout.list_classes(options.class_level)
        return assign_directory_labels(sources.files, directory_classes, sources.label_table, options.missing_labels)
    row_labels = read_row_labels(joined_table, options.label_column, options.missing_labels, options.unmarked_class)
    if sources.has_label_values:
        row_labels = replace(row_labels, notes=[])  # The notes would name a column that the user did not create.
    if options.class_level is not None:
        note = f"{format_option('data.class_level')} has no effect, since the labels do not come from directories."
        row_labels = replace(row_labels, notes=[*row_labels.notes, note])
    return assign_table_labels(joined_table, row_labels, sources.image_names, options.unit)


def _select_label_table(sources: _Sources, label_column: str | None) -> JoinedTable | None:
    """Return the table that contains the labels, or ``None`` for labels from directories."""
    if label_column:
        matches = (
            joined_table
            for joined_table in sources.tables
            if joined_table.table.resolve_column(label_column) is not None
        )
        return next(matches, sources.tables[0])
    if sources.label_table is None or (any(sources.layout.class_paths) and _is_image_list(sources.label_table)):
        return None
    return sources.label_table


def _is_image_list(joined_table: JoinedTable) -> bool:
    """Return whether a table has only image, group and split columns."""
    return all(
        column == joined_table.image_column or is_group_column_name(name) or is_split_column(joined_table, column)
        for column, name in enumerate(joined_table.table.header)
    )


def _list_reserved_columns(sources: _Sources, image_labels: ImageLabels) -> list[set[int]]:
    """Return the image and label columns of each table, which cannot also contain the split or the groups."""
    reserved_columns = []
    for joined_table in sources.tables:
        columns = set(image_labels.columns) if joined_table is image_labels.table else set()
        if joined_table.image_column is not None:
            columns.add(joined_table.image_column)
        reserved_columns.append(columns)
    return reserved_columns


def _read_predefined_split(sources: _Sources, image_labels: ImageLabels, options: _Options) -> _Selection:
    """Read the split of each labeled image. Exclude the images with a missing or conflicting split."""
    reserved_columns = _list_reserved_columns(sources, image_labels)
    if options.group_column and options.group_column != NO_GROUPS:
        group_columns = resolve_column_option([joined.table for joined in sources.tables], options.group_column)
        for table_columns, columns in zip(reserved_columns, group_columns, strict=True):
            table_columns.update(columns)
    split, notes = find_predefined_split(sources.tables, options.split_column, reserved_columns, sources.layout.splits)
    labeled_files = sorted(image_labels.labels_by_file)
    splits_by_file = {file_index: split.splits_by_file.get(file_index, []) for file_index in labeled_files}
    present_splits = {name for names in splits_by_file.values() for name in names}
    if present_splits <= {"train"} or (len(present_splits) == 1 and all(splits_by_file.values())):
        return _Selection(labeled_files, None, notes)

    if "train" not in present_splits:  # Only the held-out images are marked, so the rest are training images.
        splits_by_file = {file_index: names or ["train"] for file_index, names in splits_by_file.items()}
    unique_splits, exclusion_notes = select_unique_values(splits_by_file, sources.image_names, "split")
    notes += [f"The split comes from {split.source}.", *exclusion_notes]
    splits = list(unique_splits.values())
    return _Selection(list(unique_splits), splits if len(set(splits)) > 1 else None, notes)


def _read_groups(
    sources: _Sources, image_labels: ImageLabels, file_indices: list[int], options: _Options
) -> tuple[ImageGroups, GroupSearch]:
    """Merge the declared ids of the files ``file_indices`` into groups, and list the columns that may be ids."""
    labels_by_file = {file_index: image_labels.labels_by_file[file_index] for file_index in file_indices}
    id_request = IdRequest(
        options.group_column, options.group_pattern, sources.group_table, known_sources=options.known_groups
    )
    reserved_columns = _list_reserved_columns(sources, image_labels)
    image_groups, group_search = read_declared_groups(
        sources.files, labels_by_file, sources.tables, reserved_columns, id_request
    )
    notes = list(image_groups.notes)
    metadata = sources.metadata_table
    if metadata is not None and len(metadata.table.header) > 1:
        missing_names = [sources.image_names[index] for index in file_indices if index not in metadata.rows_by_file]
        notes += format_list_note(f"Images with no row in {metadata.table.name}", missing_names)
    return replace(image_groups, notes=notes), group_search


def _list_notes(sources: _Sources, image_labels: ImageLabels, selection: _Selection) -> list[str]:
    table_notes = [note for joined_table in sources.tables for note in joined_table.table.notes]
    return table_notes + image_labels.notes + selection.notes


def _assemble_table(
    sources: _Sources, image_labels: ImageLabels, selection: _Selection, image_groups: ImageGroups
) -> SampleTable:
    """Order the classes, and construct the table of the selected files."""
    labels = [image_labels.labels_by_file[file_index] for file_index in selection.file_indices]
    present_classes = set(labels)
    object_labels = []
    if image_labels.object_labels_by_file:
        object_labels = [image_labels.object_labels_by_file[file_index] for file_index in selection.file_indices]
        for labels_by_id in object_labels:
            present_classes.update(labels_by_id.values())
    classes = image_labels.declared_classes or sorted(present_classes)
    if sources.has_label_values and all(name.removeprefix("-").isdecimal() for name in classes):
        classes = sorted(classes, key=int)

    notes = _list_notes(sources, image_labels, selection) + image_groups.notes
    empty_classes = [name for name in classes if name not in present_classes]
    notes += format_list_note("Classes with no images, dropped", empty_classes)
    return SampleTable(
        files=[sources.files[file_index] for file_index in selection.file_indices],
        targets=labels,
        group_ids=image_groups.names,
        identifiers=image_groups.ids,
        group_source=image_groups.source,
        predefined_splits=selection.splits or [],
        declared_classes=classes,
        notes=notes,
        object_targets=object_labels,
        label_type=image_labels.label_type,
    )
