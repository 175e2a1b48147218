"""Assigning the groups of a scanned table, from its declared ids, its duplicates and the ids that the pixels reveal."""

from dataclasses import replace

import numpy as np

from torchsig.data.groups.candidates import RUNS_SOURCE, Candidate
from torchsig.data.groups.detection import Detection, ScannedImages, detect_groups
from torchsig.data.samples import SampleTable
from torchsig.data.splits import join_groups
from torchsig.data.tables.groups import merge_ids
from torchsig.types import Array


def compute_id_groups(samples: SampleTable) -> Array:
    """Return the group index of each row under ``samples.group_ids`` alone."""
    return join_groups(samples.group_ids, [""] * len(samples))


def detect_table_groups(
    samples: SampleTable, appearance_features: Array, duplicate_groups: Array, has_single_surfaces: bool = False
) -> Detection:
    """Test the candidates of ``samples``, whose rows have ``appearance_features`` and ``duplicate_groups``."""
    images = ScannedImages(
        names=samples.names,
        features=appearance_features,
        labels=np.unique_inverse(samples.strata).inverse_indices,
        id_groups=compute_id_groups(samples),
        duplicate_groups=duplicate_groups,
        is_training=np.array(samples.predefined_splits) == "train" if samples.predefined_splits else None,
        has_single_surfaces=has_single_surfaces,
    )
    return detect_groups(images, samples.group_search)


def apply_detection(samples: SampleTable, detection: Detection) -> SampleTable:
    """Return ``samples`` with the ids, the notes and the question of ``detection``."""
    samples = replace(
        samples.append_notes(detection.notes),
        group_search=replace(samples.group_search, candidates=()),
        group_question=detection.question,
    )
    return _add_ids(samples, detection.accepted) if detection.accepted else samples


def _add_ids(samples: SampleTable, candidates: list[Candidate]) -> SampleTable:
    # Each candidate is coarser than those before it, and the first source names the groups.
    ids_by_column = [(candidate.source, candidate.list_ids()) for candidate in reversed(candidates)]
    ids_by_column.append((samples.group_source or "", samples.group_ids))
    ids_by_source: dict[str, dict[int, list[str]]] = {}
    for source, ids in ids_by_column:
        for index, value in enumerate(ids):
            if value:
                ids_by_source.setdefault(source, {}).setdefault(index, []).append(value)
    # A run has no id that another set of images could share, and the declared ids are listed already.
    unlisted_sources = {RUNS_SOURCE, samples.group_source or ""}
    groups = merge_ids(ids_by_source, range(len(samples)), samples.names, unlisted_sources=unlisted_sources)
    identifiers = [declared + detected for declared, detected in zip(samples.identifiers, groups.ids, strict=True)]
    samples = replace(samples, group_ids=groups.names, identifiers=identifiers, group_source=groups.source)
    return samples.append_notes(groups.notes)
