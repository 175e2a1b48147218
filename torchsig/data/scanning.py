"""The first pass over a table's images, which finds unreadable images and duplicates, and assigns the groups."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchsig.data.duplicates.completeness import format_overlap_question
from torchsig.data.duplicates.search import DuplicatePair, DuplicateSearchResult, find_duplicates
from torchsig.data.duplicates.summaries import summarize_images
from torchsig.data.files import ImageFile
from torchsig.data.grouping import apply_detection, compute_id_groups, detect_table_groups
from torchsig.data.groups.appearance import compute_appearance_features
from torchsig.data.hashing import compute_hash, compute_pixel_hash
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.notes import MAX_LISTED_NAMES, format_list_note
from torchsig.data.samples import SampleTable
from torchsig.data.splits import join_groups, label_connected_components
from torchsig.errors import InputError
from torchsig.functional.masks import fill_background_same_dtype
from torchsig.option_names import format_option
from torchsig.types import Array

MAX_LISTED_FAILURES = 100
_SURFACE_NOTE = (
    "Each class shows one surface, so the score measures the recognition of these surfaces, and images that overlap "
    "are not merged into groups."
)


class ScanResult(NamedTuple):
    """The readable ``samples``, the distinct sizes of their prepared images, and whether any image has a mask."""

    samples: SampleTable
    image_shapes: list[list[int]]
    has_masks: bool = False


def scan_images(
    samples: SampleTable,
    images: ImageDataset,
    loader: BatchLoader,
    skip_unreadable: bool,
    known_failures: Mapping[str, str],
) -> ScanResult:
    """Read each image once, and record the hash of its files, which every later read verifies.

    Args:
        samples: A row for each image.
        images: The image of each row of ``samples``.
        loader: The parallel reader of ``images``.
        skip_unreadable: Whether to exclude unreadable images, which otherwise raise ``InputError``.
        known_failures: The error message by name of images that count as unreadable, even if they can be read now.
    """
    processes = loader.processes
    processes.check_consistency(lambda: compute_hash(*samples.names, *samples.strata, *samples.group_ids), "images")
    summaries: dict[int, Array] = {}
    failures: dict[int, str] = {}
    content_hashes: dict[int, str | None] = {}
    summarize_stack = partial(
        _summarize_stack, dataset_size=len(samples), describes_appearance=samples.group_search.requires_pixels
    )
    for batch in loader.map_dataset("Reading", summarize_stack, images):
        summaries.update(zip(batch.image_indices, batch.values, strict=True))
        failures |= batch.failures
        content_hashes |= batch.content_hashes
    failures |= {index: known_failures[name] for index, name in enumerate(samples.names) if name in known_failures}
    readable_indices = sorted(summaries.keys() - failures.keys())
    notes = check_unreadable_images(failures, samples.files, skip_unreadable and bool(readable_indices))
    processes.print_lines(*notes)

    readable_rows = (summaries[index] for index in readable_indices)
    pixel_hashes, shapes, mask_flags, image_summaries, appearance_features = zip(*readable_rows, strict=True)
    samples = replace(
        samples.select_rows(readable_indices).append_notes(notes),
        files=[replace(samples.files[index], content_hash=content_hashes[index]) for index in readable_indices],
        image_hashes=list(pixel_hashes),
        sample_hashes=list(pixel_hashes),
    )
    note_count = len(samples.notes)
    search_overlaps = samples.group_search.mode != "none"
    duplicate_search = processes.run_on_rank_zero(
        partial(find_duplicates, image_summaries, samples.image_hashes, samples.strata, search_overlaps)
    )
    samples, duplicate_groups = _add_duplicates(samples, duplicate_search)
    if samples.group_search.requires_pixels:
        features, has_single_surfaces = np.stack(appearance_features), duplicate_search.has_single_surfaces
        detect_groups = partial(detect_table_groups, samples, features, duplicate_groups, has_single_surfaces)
        samples = apply_detection(samples, processes.run_on_rank_zero(detect_groups))
    if samples.group_search.mode == "auto" and not samples.group_question:
        question = format_overlap_question(duplicate_search, compute_id_groups(samples), samples.names, samples.strata)
        samples = replace(samples, group_question=question)
    processes.print_lines(*samples.notes[note_count:])
    samples = replace(samples, groups=join_groups(samples.group_ids, list(map(str, duplicate_groups.tolist()))))
    return ScanResult(samples, sorted(list(shape) for shape in set(shapes)), any(mask_flags))


def check_unreadable_images(
    errors_by_image_index: Mapping[int, str], files: Sequence[ImageFile], skip_unreadable: bool, output_note: str = ""
) -> list[str]:
    """Return ``report_unreadable_images`` for the errors of ``files``."""
    causes = [(files[index].name, cause) for index, cause in sorted(errors_by_image_index.items())]
    return report_unreadable_images(causes, len(files), skip_unreadable, output_note)


def report_unreadable_images(
    causes: Sequence[tuple[str, str]], image_count: int, skip_unreadable: bool, output_note: str = ""
) -> list[str]:
    """Return a note that lists the name and error of each image in ``causes``, or an empty list if there is none.

    Raises:
        InputError: If there are errors and ``skip_unreadable`` is false. The message includes ``output_note``,
            which states the output path of the readable images' rows.
    """
    if not causes:
        return []
    have_all_failed = len(causes) == image_count
    max_listed_count = MAX_LISTED_NAMES if have_all_failed else MAX_LISTED_FAILURES
    names_by_cause: defaultdict[str, list[str]] = defaultdict(list)
    for name, cause in causes[:max_listed_count]:
        names_by_cause[cause.rstrip(".")].append(name)
    lines = [f"{', '.join(names)} ({cause})" for cause, names in names_by_cause.items()]
    if len(causes) > max_listed_count:
        lines.append(f"and {len(causes) - max_listed_count:,} more")
    if skip_unreadable:
        return [f"Unreadable images, skipped ({len(causes):,}): {'; '.join(lines)}."]
    listing = "".join(f"  {line}\n" for line in lines)
    advice = "" if have_all_failed else f", or pass {format_option('data.skip_unreadable', True)}"
    raise InputError(f"Unreadable images ({len(causes):,}):\n{listing}{output_note}Repair or remove them{advice}.")


def _summarize_stack(
    images: Tensor, region_masks: Tensor | None = None, *, dataset_size: int, describes_appearance: bool
) -> Array:
    """Return for each image its pixel hash, its size, whether it has a mask, its summary and its appearance."""
    masks = [None] * len(images) if region_masks is None else list(region_masks)
    pixel_hashes = [compute_pixel_hash(image, mask) for image, mask in zip(images, masks, strict=True)]
    if region_masks is not None:
        images = fill_background_same_dtype(images, region_masks)
    appearance_features = compute_appearance_features(images) if describes_appearance else [None] * len(images)
    rows = [
        (pixel_hash, tuple(images.shape[2:]), region_masks is not None, summary, features)
        for pixel_hash, summary, features in zip(
            pixel_hashes, summarize_images(images, pixel_hashes, dataset_size), appearance_features, strict=True
        )
    ]
    return np.array(rows, dtype=object)


def _add_duplicates(samples: SampleTable, search: DuplicateSearchResult) -> tuple[SampleTable, Array]:
    """Return ``samples`` with its perceptual hashes and duplicates, and each row's group index under the duplicates."""
    names, strata = samples.names, samples.strata
    duplicates = []
    edges = []
    for pair_index, (original_index, duplicate_index) in enumerate(search.pairs.tolist()):
        pair_names = (names[original_index], names[duplicate_index])
        duplicates.append(DuplicatePair(pair_names, (strata[original_index], strata[duplicate_index])))
        edges += [(original_index, pair_index), (duplicate_index, pair_index)]
    conflicts = [pair for pair in duplicates if pair.has_label_conflict]
    notes = format_list_note(
        "Duplicate images, merged into one group", [" = ".join(pair.images) for pair in duplicates]
    )
    notes += format_list_note(
        "Duplicate images with conflicting labels", [" = ".join(pair.images) for pair in conflicts]
    )
    if search.has_single_surfaces and search.scene_pairs is None:
        notes.append(_SURFACE_NOTE)
    samples = replace(samples, perceptual_hashes=search.perceptual_hashes, duplicates=duplicates)
    return samples.append_notes(notes), label_connected_components(len(samples), edges)
