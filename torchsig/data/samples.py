"""The table of samples, which is the input of splitting, fitting, scoring and writing."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from torchsig.data.duplicates.search import EMPTY_PERCEPTUAL_HASHES, DuplicatePair, PerceptualHashes
from torchsig.data.files import ImageFile
from torchsig.data.groups.candidates import GroupSearch
from torchsig.data.images.regions import Region
from torchsig.data.notes import format_count
from torchsig.model.labels import LabelType
from torchsig.types import Array

NO_INDICES: Array = np.empty(0, np.int64)
_COLUMN = {"is_column": True}


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleTable:
    """A row for each labeled image, object or tile. A column is empty until a loading stage fills it.

    The label reader adds the columns up to ``object_targets``, the task adds ``strata``, and the scan of the pixels
    adds the columns up to ``regions``. The remaining attributes describe the entire table.

    Attributes:
        files: The source of each row's pixels.
        targets: The target of each row, as parsed by the task.
        group_ids: The declared or detected group id of each row, such as a lesion id, or ``""`` if it is unknown.
        identifiers: The source and the value of each id that links a row to its group.
        predefined_splits: ``train``, ``val`` or ``test``, if the data has a predefined split.
        object_targets: The target of each of the image's objects by id, if the label table has a row for each object.
        strata: The value by which splits are stratified.
        groups: The integer group index of each row. Duplicates have the same index.
        image_hashes: The pixel hash of each row's entire image.
        sample_hashes: The image hash, followed for a region or a view by a slash and the region hash or view index.
        perceptual_hashes: The perceptual hash of each row's image, for duplicate detection.
        regions: The object or tile of each row.
        group_source: The origin of ``group_ids``, such as ``column lesion_id``, or None if no groups are known.
        group_search: The candidates for groups that the scan of the pixels tests.
        group_question: The error message if the groups are ambiguous. Only splitting raises it, so ``test`` does not.
        declared_classes: The class columns of a one-hot table in their order, or else the sorted labels.
        label_type: The Python type in which the labels were passed.
        unit: The row type: ``images``, ``objects`` or ``tiles``.
        duplicates: The pairs of images that are duplicates.
        notes: Sentences that name the columns that were used, and the samples that were excluded.
    """

    files: list[ImageFile] = field(metadata=_COLUMN)
    targets: list[Any] = field(metadata=_COLUMN)
    group_ids: list[str] = field(metadata=_COLUMN)
    identifiers: list[list[tuple[str, str]]] = field(metadata=_COLUMN)
    predefined_splits: list[str] = field(default_factory=list, metadata=_COLUMN)
    object_targets: list[dict[int, Any]] = field(default_factory=list, metadata=_COLUMN)
    strata: list[str] = field(default_factory=list, metadata=_COLUMN)
    groups: Array = field(default_factory=NO_INDICES.copy, metadata=_COLUMN)
    image_hashes: list[str] = field(default_factory=list, metadata=_COLUMN)
    sample_hashes: list[str] = field(default_factory=list, metadata=_COLUMN)
    perceptual_hashes: PerceptualHashes = field(default=EMPTY_PERCEPTUAL_HASHES, metadata=_COLUMN)
    regions: list[Region] = field(default_factory=list, metadata=_COLUMN)

    group_source: str | None = None
    group_search: GroupSearch = field(default_factory=GroupSearch)
    group_question: str | None = None
    declared_classes: list[str] = field(default_factory=list)
    label_type: LabelType = "str"
    unit: str = "images"
    duplicates: list[DuplicatePair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def names(self) -> list[str]:
        """The name of each row, which for an object or a tile includes its id or position."""
        if not self.regions:
            return [file.name for file in self.files]
        return [region.format_name(file.name) for file, region in zip(self.files, self.regions, strict=True)]

    @property
    def classes(self) -> list[str]:
        """The declared classes that have a row."""
        present_classes = set(self.targets)
        return [name for name in self.declared_classes if name in present_classes]

    @property
    def image_indices(self) -> list[int]:
        """The image index of each row, which is equal for the objects or tiles of one image."""
        return [region.image_index for region in self.regions] if self.regions else list(range(len(self)))

    def select_rows(self, indices: Iterable[int] | Array) -> SampleTable:
        """Return a table of the rows at ``indices``, in that order. An index may repeat."""
        row_indices = np.fromiter(indices, np.int64)
        columns: dict[str, Any] = {}
        for table_field in fields(self):
            column = getattr(self, table_field.name)
            if not table_field.metadata or not len(column):
                continue
            is_list = isinstance(column, list)
            columns[table_field.name] = (
                [column[index] for index in row_indices.tolist()] if is_list else column[row_indices]
            )
        return replace(self, **columns, group_search=self.group_search.select_rows(row_indices))

    def append_notes(self, notes: Iterable[str]) -> SampleTable:
        """Return a copy of the table with ``notes`` appended to ``self.notes``."""
        return replace(self, notes=[*self.notes, *notes])

    def format_size(self) -> str:
        """Return a phrase such as ``27 images`` or ``152 objects in 4 images``."""
        image_phrase = format_count(len(set(self.image_indices)), "images")
        return f"{format_count(len(self), self.unit)} in {image_phrase}" if self.regions else image_phrase

    def format_grouping(self) -> str:
        """Return sentences that state how the rows are grouped."""
        rule = "Duplicates of an image share a group."
        if self.regions:
            rule = f"An image's {self.unit} and duplicates belong to the group of that image."
        if self.group_source is None:
            return (
                f"No groups are known, so each image is a group. {rule} If several images show one patient or "
                "lesion, that inflates the score: set the option group_column or group_pattern."
            )
        return f"The {len(np.unique(self.groups)):,} groups come from {self.group_source}. {rule}"

    def get_group_names(self) -> list[str]:
        """Return each row's group id, or else the group id of a duplicate, or else the group's first image name."""
        groups = self.groups.tolist()
        name_by_group: dict[int, str] = {}
        for group, file in zip(groups, self.files, strict=True):
            name_by_group.setdefault(group, file.name)
        name_by_group |= {group: group_id for group, group_id in zip(groups, self.group_ids, strict=True) if group_id}
        return [group_id or name_by_group[group] for group, group_id in zip(groups, self.group_ids, strict=True)]
