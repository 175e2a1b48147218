"""Pairing each image with its mask or label image."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from torchsig.data.decode.pillow_formats import convert_pillow_image
from torchsig.data.files import (
    READABLE_SUFFIXES,
    ImageFile,
    Listing,
    check_explicit_order,
    is_walkable,
    split_suffix,
    walk_directory,
)
from torchsig.data.images.name_matching import FileName, NameMatch, match_names
from torchsig.data.images.sources import is_text_indexed_series, stringify_keys
from torchsig.data.mask_content import has_mask_content
from torchsig.data.mask_detection import MASK_AFFIX_PATTERN, get_normalized_stem
from torchsig.data.notes import format_list_note, format_truncated_list
from torchsig.data.storage.paths import create_path, get_display_path
from torchsig.errors import InputError
from torchsig.option_names import format_option


class _ImageIdentifiers(NamedTuple):
    """The normalized stems of an image and of its channel files, and the names of their parent directories."""

    stems: set[str]
    directory_names: set[str]


# A possible pair of an image index and a mask path.
type _Match = NameMatch[int, Path]


def pair_masks(files: Sequence[ImageFile], masks: Any, option_name: str) -> list[ImageFile]:
    """Return ``files`` with ``ImageFile.mask`` set, or ``None`` for an image without a mask.

    Args:
        files: The image files, in index order.
        masks: A directory, a mapping, or a pandas Series indexed by the image names, which are paired by name. Any
            other sequence is paired by position. Each mask is a path, an array, a tensor or a PIL image.
        option_name: The name of the option in error messages, ``"masks"`` or ``"objects"``.
    """
    option = format_option(f"data.{option_name}")
    if isinstance(masks, str | PathLike):
        if is_walkable(masks):
            return _pair_files_with_directory(files, masks, option)
        if not create_path(masks).exists():
            raise InputError(f"{option}: no such file or directory: {create_path(masks)}")
    is_indexed_by_name = is_text_indexed_series(masks) and set(masks.index) >= {file.name for file in files}
    if isinstance(masks, Mapping) or is_indexed_by_name:
        masks_by_name = stringify_keys(masks, option)
        masks_by_posix_path = {Path(name).as_posix(): mask for name, mask in masks_by_name.items()}
        ordered_masks = [masks_by_name.get(file.name, masks_by_posix_path.get(file.name)) for file in files]
    elif _is_single_mask(masks):
        ordered_masks = [masks]
    else:
        ordered_masks = list(masks)
        has_implicit_order = any(file.listing and file.listing.order_ambiguity for file in files)
        if has_implicit_order and not _are_named_after_images(ordered_masks, files):
            check_explicit_order(files, option)
    if len(ordered_masks) != len(files):
        raise InputError(
            f"{option} must have one entry for each image, got {len(ordered_masks):,} for {len(files):,} images."
        )
    return [replace(file, mask=_create_mask_file(mask)) for file, mask in zip(files, ordered_masks, strict=True)]


def _is_single_mask(masks: Any) -> bool:
    return isinstance(masks, str | PathLike | Image.Image) or getattr(masks, "ndim", 0) == 2 or not np.iterable(masks)


def _create_mask_file(mask: Any) -> ImageFile | None:
    if isinstance(mask, str | PathLike):
        path = create_path(mask)
        return ImageFile(f"mask {get_display_path(path)}", path)
    if isinstance(mask, Image.Image):
        return ImageFile("mask", array=convert_pillow_image(mask))
    # `asanyarray` preserves the mask of a `MaskedArray`.
    values = mask.numpy(force=True) if isinstance(mask, Tensor) else np.asanyarray(mask)
    # A scalar, such as None or the NaN of an empty table cell, means that the image has no mask.
    if values.ndim == 0:
        return None
    return ImageFile("mask", array=values.squeeze() if values.ndim > 3 else values)


def _are_named_after_images(masks: Sequence[Any], files: Sequence[ImageFile]) -> bool:
    """Return whether ``masks`` are paths whose names confirm that they are in the order of ``files``."""
    if not all(isinstance(mask, str | PathLike) for mask in masks):
        return False
    paths = [Path(mask) for mask in masks]
    identifiers = {index: _get_image_identifiers(file, set()) for index, file in enumerate(files)}
    matches = _find_matches(identifiers, {path: ImageFile(path.as_posix(), path) for path in paths})
    return _select_best_matches(matches) == {index: [path] for index, path in enumerate(paths)}


def _pair_files_with_directory(
    files: Sequence[ImageFile], location: str | PathLike[str], option: str
) -> list[ImageFile]:
    """Pair ``files`` by name with the masks in ``location``, and omit any of ``files`` that is itself such a mask."""
    directory = create_path(location)
    resolve_directory: Callable[[Path], Path] = cache(Path.resolve)

    def resolve_parent(path: Path) -> Path:
        return resolve_directory(path.parent) / path.name

    directory_files = {
        resolve_parent(file.path): file
        for file in walk_directory(location)
        if split_suffix(file.name).suffix in READABLE_SUFFIXES
    }
    resolved_paths = [[resolve_parent(path) for path in file.paths] for file in files]
    primary_paths = [paths[0] for paths in resolved_paths]
    image_indices = _select_image_indices(primary_paths, directory_files)
    image_paths = {path for index in image_indices for path in resolved_paths[index]}
    candidates = {path: file for path, file in directory_files.items() if path not in image_paths}
    excluded_directories = {directory.absolute(), *directory.absolute().parents}
    identifiers = {index: _get_image_identifiers(files[index], excluded_directories) for index in image_indices}

    matches = _find_matches(identifiers, candidates)
    if not matches:
        raise InputError(
            f"{option}: no file in {directory} matches the name of an image, such as {files[0].name}. Each "
            "mask's name must contain the part that identifies its image."
            f"{_format_channel_pattern_hint(files)}"
        )
    best_mask_paths = _select_best_matches(matches)
    _check_one_to_one(best_mask_paths, files, candidates, option)

    mask_paths = {index: paths[0] for index, paths in best_mask_paths.items()}
    paired_mask_paths = set(mask_paths.values())
    paired_files = []
    excluded_names = []
    for index, file in enumerate(files):
        if primary_paths[index] in paired_mask_paths:
            excluded_names.append(file.name)
        else:
            mask = _create_mask_file(candidates[mask_paths[index]].path) if index in mask_paths else None
            paired_files.append(replace(file, mask=mask))
    return _append_listing_notes(paired_files, format_list_note("Masks, excluded from the images", excluded_names))


def _append_listing_notes(files: list[ImageFile], notes: list[str]) -> list[ImageFile]:
    if not (notes and files):
        return files
    listing = files[0].listing or Listing()
    listing = replace(listing, notes=(*listing.notes, *notes))
    return [replace(file, listing=listing) for file in files]


def _select_image_indices(paths: list[Path], directory_files: Mapping[Path, ImageFile]) -> list[int]:
    """Return the indices of the ``paths`` that cannot be masks: by their location, name or content."""
    indices = [index for index, path in enumerate(paths) if path not in directory_files and path.exists()]
    if indices:
        return indices
    stems = [get_normalized_stem(path.name) for path in paths]
    indices = [index for index, stem in enumerate(stems) if not MASK_AFFIX_PATTERN.search(stem)]
    if len(indices) == len(directory_files):
        # Neither location nor name identifies any mask, so the content is inspected.
        indices = [index for index in indices if not has_mask_content(paths[index])]
    return indices or list(range(len(paths)))


def _get_image_identifiers(file: ImageFile, excluded_directories: set[Path]) -> _ImageIdentifiers:
    stems = {get_normalized_stem(path.name) for path in (Path(file.name), *file.paths)}
    parent_directories = {parent for path in file.paths for parent in path.absolute().parents}
    return _ImageIdentifiers(stems, {directory.name for directory in parent_directories - excluded_directories})


def _find_matches(
    identifiers_by_image_index: dict[int, _ImageIdentifiers], mask_files_by_path: dict[Path, ImageFile]
) -> list[_Match]:
    """Match images and masks by stem, and by the directory names that occur both among images and among masks."""
    mask_directory_names = {path: frozenset(file.name.split("/")[:-1]) for path, file in mask_files_by_path.items()}
    all_image_directory_names = {
        name for image in identifiers_by_image_index.values() for name in image.directory_names
    }
    common_directory_names = frozenset().union(*mask_directory_names.values()) & all_image_directory_names
    image_names = [
        FileName(image_index, stem, common_directory_names & image.directory_names)
        for image_index, image in identifiers_by_image_index.items()
        for stem in image.stems
    ]
    mask_names = [
        FileName(path, get_normalized_stem(path.name), common_directory_names & directory_names)
        for path, directory_names in mask_directory_names.items()
    ]
    return match_names(image_names, mask_names)


def _get_priority(match: _Match) -> tuple[int, bool]:
    """Return the sort key. Cellpose writes a pickled ``x_seg.npy`` next to its label image, so ``.npy`` ranks lower."""
    return match.score, match.mask_key.suffix != ".npy"


def _select_best_matches(matches: list[_Match]) -> dict[int, list[Path]]:
    """Return the mask paths by image index, for matches with the highest priority of both their image and mask."""
    ascending_matches = sorted(matches, key=_get_priority)
    max_image_priorities = {match.image_key: _get_priority(match) for match in ascending_matches}
    max_mask_priorities = {match.mask_key: _get_priority(match) for match in ascending_matches}
    mask_paths = defaultdict(list)
    for match in dict.fromkeys(matches):
        if _get_priority(match) == max_image_priorities[match.image_key] == max_mask_priorities[match.mask_key]:
            mask_paths[match.image_key].append(match.mask_key)
    return mask_paths


def _check_one_to_one(
    mask_paths: dict[int, list[Path]],
    files: Sequence[ImageFile],
    mask_files_by_path: dict[Path, ImageFile],
    option: str,
) -> None:
    image_names_by_mask: defaultdict[Path, set[str]] = defaultdict(set)
    for image_index, paths in mask_paths.items():
        image_name = files[image_index].name
        if len(paths) > 1:
            mask_names = sorted(str(mask_files_by_path[path].path) for path in paths)
            raise InputError(
                f"{option}: {format_truncated_list(mask_names)} all match {image_name}. "
                "Pass a directory that contains only one of them."
            )
        image_names_by_mask[paths[0]].add(image_name)
    for path, image_names in image_names_by_mask.items():
        if len(image_names) > 1:
            raise InputError(
                f"{option}: {mask_files_by_path[path].path} matches several images: "
                f"{format_truncated_list(sorted(image_names))}. Use the same subdirectories as for the images."
                f"{_format_channel_pattern_hint(files)}"
            )


def _format_channel_pattern_hint(files: Sequence[ImageFile]) -> str:
    if any(file.channel_files for file in files):
        return ""
    return f" If each channel is a separate file, set {format_option('data.channel_pattern')}."
