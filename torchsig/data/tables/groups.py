"""Extraction of group ids from file names, and merging of the ids from all sources into groups."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchsig.data.files import ImageFile
from torchsig.data.groups.candidates import COLUMN_SOURCE_PREFIX, PATTERN_SOURCE_PREFIX
from torchsig.data.groups.patterns import extract_ids
from torchsig.data.notes import format_list_note
from torchsig.data.splits import label_connected_components
from torchsig.data.tables.columns import normalize_name
from torchsig.data.tables.joining import ValuesByFile
from torchsig.errors import InputError
from torchsig.option_names import format_option

PLACEHOLDER_IDS = frozenset({"", "na", "nan", "none", "null", "unknown"})
# Roboflow exports each augmented version of x.jpg as x_jpg.rf.HASH.jpg.
ROBOFLOW_FILE_NAME = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")

# Checkpoints store the names of id sources, so these strings cannot change.
ARGUMENT_SOURCE = "the given ids"
ROBOFLOW_SOURCE = "the originals' names"

# The ids of each file, by the name of their source, such as "column lesion_id".
type IdsBySource = dict[str, ValuesByFile]


@dataclass(frozen=True)
class ImageGroups:
    """The groups of the selected images.

    Args:
        names: The group of each image, or ``""`` for an image with no id.
        ids: The normalized ``(source, id)`` pairs of each image, which are comparable between tables.
        source: The sources that contributed an id, for messages, or ``None`` if no image has an id.
        notes: The number of groups, and the missing and placeholder ids.
    """

    names: list[str]
    ids: list[list[tuple[str, str]]]
    source: str | None
    notes: list[str]


class _IdOccurrence(NamedTuple):
    """One id of the image at ``position`` among the selected images."""

    position: int
    source: str
    value: str


def extract_roboflow_ids(files: Sequence[ImageFile], labels_by_file: dict[int, str]) -> IdsBySource:
    """Identify Roboflow exports by class and original name. The class is needed, since 1.jpg may be in every class."""
    ids_by_file = {}
    for file_index, label in labels_by_file.items():
        name = files[file_index].name
        match = ROBOFLOW_FILE_NAME.search(name) if ".rf." in name else None  # The substring test is much faster.
        if match:
            ids_by_file[file_index] = [f"{label}/{match[1]}"]
    return {ROBOFLOW_SOURCE: ids_by_file} if ids_by_file else {}


def extract_pattern_ids(image_names: Sequence[str], group_pattern: str) -> IdsBySource:
    """Return the ids that the option ``group_pattern`` extracts from ``image_names``."""
    option = format_option("data.group_pattern", group_pattern)
    try:
        ids_by_file = _match_pattern(group_pattern, image_names)
    except re.error as error:
        raise InputError(f"{option} is not a regular expression: {error}.") from error
    if not ids_by_file:
        raise InputError(f"{option} matches no file name, such as {image_names[0]}.")
    return {PATTERN_SOURCE_PREFIX + group_pattern: ids_by_file}


def extract_known_pattern_ids(image_names: Sequence[str], known_sources: Collection[str]) -> IdsBySource:
    """Return the ids under each pattern among a checkpoint's ``known_sources`` that matches any of ``image_names``."""
    ids_by_source = {
        source: _match_pattern(source.removeprefix(PATTERN_SOURCE_PREFIX), image_names)
        for source in sorted(known_sources)
        if source.startswith(PATTERN_SOURCE_PREFIX)
    }
    return {source: ids_by_file for source, ids_by_file in ids_by_source.items() if ids_by_file}


def divides_any_class(ids_by_file: ValuesByFile, labels_by_file: dict[int, str]) -> bool:
    """Return whether any class has several ids, and so the ids are more than class names or a constant prefix."""
    label_id_pairs = {(label, *ids_by_file[index]) for index, label in labels_by_file.items() if index in ids_by_file}
    return len(label_id_pairs) > len({pair[0] for pair in label_id_pairs})


def merge_ids(
    ids_by_source: IdsBySource,
    file_indices: Sequence[int],
    image_names: Sequence[str],
    *,
    unlisted_sources: Collection[str] = (),
    ungrouped_sources: Collection[str] = (),
) -> ImageGroups:
    """Group the files ``file_indices`` into the connected components of their shared ids.

    Args:
        ids_by_source: The ids. The name of a group is its first id, in the order of the sources.
        file_indices: The selected files.
        image_names: The names of all files, by file index.
        unlisted_sources: The sources that form groups, but are omitted from ``ImageGroups.ids``.
        ungrouped_sources: The sources that are in ``ImageGroups.ids``, but form no groups.
    """
    occurrences = []
    for source, ids_by_file in ids_by_source.items():
        for position, file_index in enumerate(file_indices):
            occurrences += [_IdOccurrence(position, source, value) for value in ids_by_file.get(file_index, [])]
    listed_occurrences = [occurrence for occurrence in occurrences if occurrence.source not in unlisted_sources]
    normalized_ids = _list_normalized_ids(listed_occurrences, len(file_indices))
    occurrences = [occurrence for occurrence in occurrences if occurrence.source not in ungrouped_sources]
    if not occurrences:
        notes = [f"No image has an id in {source}." for source in ids_by_source if source not in ungrouped_sources]
        return ImageGroups([""] * len(file_indices), normalized_ids, None, notes)

    edges = ((position, (source, normalize_id(value))) for position, source, value in occurrences)
    components = label_connected_components(len(file_indices), edges).tolist()
    names_by_component = _name_components(occurrences, components)
    group_names = [names_by_component.get(component, "") for component in components]

    used_sources = " and ".join(dict.fromkeys(occurrence.source for occurrence in occurrences))
    names_without_id = [
        image_names[file_index] for file_index, group in zip(file_indices, group_names, strict=True) if not group
    ]
    id_values = {occurrence.value for occurrence in occurrences}
    placeholders = sorted(value for value in id_values if normalize_name(value) in PLACEHOLDER_IDS)
    notes = [f"Groups come from {used_sources}: {len(names_by_component) + len(names_without_id):,} groups."]
    notes += format_list_note("Images with no group id, each a separate group", names_without_id)
    notes += format_list_note("Placeholders used as group ids; clear the cells if the id is missing", placeholders)
    return ImageGroups(group_names, normalized_ids, used_sources, notes)


def normalize_id(value: str) -> str:
    """Case-fold ``value``, and remove the ``.0`` that pandas writes in an integer column with missing values."""
    return value.casefold().removesuffix(".0")


def normalize_source(source: str) -> str:
    """Normalize the column name in ``source``, so that sources are comparable between tables."""
    if source.startswith(COLUMN_SOURCE_PREFIX):
        return COLUMN_SOURCE_PREFIX + normalize_name(source.removeprefix(COLUMN_SOURCE_PREFIX))
    return source


def _list_normalized_ids(occurrences: list[_IdOccurrence], image_count: int) -> list[list[tuple[str, str]]]:
    """Return the ``(source, id)`` pairs of each image. An id is also listed as spreadsheets rewrite numbers."""
    sources = {occurrence.source for occurrence in occurrences}
    normalized_sources = {source: normalize_source(source) for source in sources}
    ids: list[list[tuple[str, str]]] = [[] for _ in range(image_count)]
    for position, source, value in occurrences:
        normalized_id = normalize_id(value)
        unpadded_id = (normalized_id.lstrip("0") or "0") if normalized_id.isdecimal() else normalized_id
        for id_variant in dict.fromkeys([value.casefold(), normalized_id, unpadded_id]):
            ids[position].append((normalized_sources[source], id_variant))
    return ids


def _name_components(occurrences: list[_IdOccurrence], components: list[int]) -> dict[int, str]:
    """Name each connected component after its first id."""
    names_by_component = {}
    used_values = set()
    for position, source, value in occurrences:
        component = components[position]
        if component in names_by_component:
            continue
        # Patient 7 and lesion 7 are different groups, so the second is qualified with its column name.
        _, _, source_name = source.partition(" ")
        names_by_component[component] = f"{source_name} {value}" if value in used_values else value
        used_values.add(value)
    return names_by_component


def _match_pattern(pattern: str, image_names: Sequence[str]) -> ValuesByFile:
    return {file_index: [value] for file_index, value in enumerate(extract_ids(pattern, image_names)) if value}
