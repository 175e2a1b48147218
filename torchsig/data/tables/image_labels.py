"""Assignment of one label to each image, from a table or from class directories."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torchsig.data.files import ImageFile
from torchsig.data.notes import format_list_note
from torchsig.data.tables.joining import JoinedTable, ValuesByFile
from torchsig.data.tables.label_columns import RowLabels, parse_missing_labels
from torchsig.data.tables.objects import find_object_column, read_object_labels
from torchsig.errors import InputError
from torchsig.model.labels import LabelType
from torchsig.option_names import format_option


@dataclass(frozen=True)
class ImageLabels:
    """The labels of the labeled images.

    Args:
        labels_by_file: The class of each labeled image, by file index.
        notes: The source of the labels, and the images that were excluded.
        table: The table that contains the labels, or ``None`` for labels from directories.
        columns: The columns of ``table`` that contain the labels and any object ids.
        declared_classes: The classes of one-hot labels in column order, or an empty list.
        label_type: The type that the labels had in the source.
        object_labels_by_file: The labels by file index and object id, if the table has one row for each object.
    """

    labels_by_file: dict[int, str]
    notes: list[str]
    table: JoinedTable | None = None
    columns: list[int] = field(default_factory=list)
    declared_classes: list[str] = field(default_factory=list)
    label_type: LabelType = "str"
    object_labels_by_file: dict[int, dict[int, str]] = field(default_factory=dict)


def assign_table_labels(
    joined_table: JoinedTable, row_labels: RowLabels, image_names: Sequence[str], unit: str
) -> ImageLabels:
    """Reduce the labels of the rows to one label for each image.

    If ``unit`` is ``objects`` and the table has object ids, each object is labeled, and an image is assigned the
    alphabetically first label of its objects. Otherwise an image whose rows have different labels is excluded,
    and ``InputError`` is raised if that applies to most images.
    """
    notes = row_labels.notes + joined_table.format_notes(image_names)
    columns = list(row_labels.columns)
    object_column = find_object_column(joined_table.table) if unit == "objects" else None
    object_labels_by_file = {}
    if object_column is not None:
        columns.append(object_column)
        object_labels_by_file = read_object_labels(joined_table, object_column, row_labels.labels)
        labels_by_file = {file_index: min(labels.values()) for file_index, labels in object_labels_by_file.items()}
    else:
        row_labels_by_file = joined_table.group_cells_by_file(row_labels.labels)
        _check_most_labels_unique(joined_table, row_labels_by_file, unit)
        labels_by_file, exclusion_notes = select_unique_values(row_labels_by_file, image_names, "label")
        notes += exclusion_notes
    return ImageLabels(
        labels_by_file=labels_by_file,
        notes=notes,
        table=joined_table,
        columns=columns,
        declared_classes=row_labels.declared_classes,
        label_type=row_labels.label_type,
        object_labels_by_file=object_labels_by_file,
    )


def assign_directory_labels(
    files: Sequence[ImageFile],
    directory_classes: Sequence[str],
    image_list: JoinedTable | None,
    missing_labels: str | None,
) -> ImageLabels:
    """Label each image with its class directory.

    Args:
        files: The image files, in index order.
        directory_classes: The class directory of each image, or ``""``.
        image_list: A table without labels that selects the images, or ``None`` for all images.
        missing_labels: The directory names that denote a missing label, separated by commas.
    """
    missing_values = parse_missing_labels(missing_labels)
    selected_files = range(len(files)) if image_list is None else image_list.rows_by_file
    labels_by_file = {}
    unlabeled_names = []
    for file_index in selected_files:
        label = directory_classes[file_index]
        if label and label.casefold() not in missing_values:
            labels_by_file[file_index] = label
        else:
            unlabeled_names.append(files[file_index].name)
    if not labels_by_file:
        example = files[0].path if files[0].array is None else files[0].name
        raise InputError(
            f"The images, such as {example}, are not in one directory per class. "
            f"Pass a label table with {format_option('data.labels')}."
        )
    notes = []
    if image_list is not None:
        notes.append("Labels come from the directories.")
        notes += image_list.format_notes([file.name for file in files])
    notes += format_list_note("Images outside any class directory, excluded", unlabeled_names)
    return ImageLabels(labels_by_file, notes)


def select_unique_values(
    values_by_file: ValuesByFile, image_names: Sequence[str], value_name: str
) -> tuple[dict[int, str], list[str]]:
    """Return the entries of ``values_by_file`` with exactly one value, and notes on the excluded files."""
    unique_values = {}
    names_without_value = []
    conflicts = []
    for file_index, values in values_by_file.items():
        if len(values) == 1:
            unique_values[file_index] = values[0]
        elif values:
            conflicts.append(f"{image_names[file_index]} ({' or '.join(values)})")
        else:
            names_without_value.append(image_names[file_index])
    notes = format_list_note(f"Images with no {value_name}, excluded", names_without_value)
    notes += format_list_note(f"Images with conflicting {value_name}s, excluded", conflicts)
    return unique_values, notes


def _check_most_labels_unique(joined_table: JoinedTable, labels_by_file: ValuesByFile, unit: str) -> None:
    """Raise ``InputError`` if more images have several labels than have one label."""
    conflict_count = sum(len(labels) > 1 for labels in labels_by_file.values())
    if conflict_count <= sum(len(labels) == 1 for labels in labels_by_file.values()):
        return
    if unit == "objects":
        hint = f"Found no column such as object or ObjectNumber in {joined_table.table.format_description()}."
    elif unit == "tiles":
        hint = "Tiles inherit the class of their image, so each image must have one label."
    else:
        hint = f"Each image must have one label. If each row is an object, pass {format_option('data.objects')}."
    raise InputError(
        f"{conflict_count:,} of the {len(labels_by_file):,} images in {joined_table.table.name} have conflicting "
        f"labels. {hint}"
    )
