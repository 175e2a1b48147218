"""Detecting the mask files in a directory tree that contains both images and masks."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from torchsig.data.mask_content import has_mask_content

_MASK_KEYWORD = r"(?:cp_mask|mask|seg|segmentation|label|gt|ground[ _-]?truth|anno|annotation|superpixel|trimap)s?"
MASK_AFFIX_PATTERN = re.compile(
    rf"[ _.-]+{_MASK_KEYWORD}(?:[ _.-]*\d+)?$|^{_MASK_KEYWORD}(?:$|[ _.-]*(?=[\d _.-])[ _.-]*)"
)
_LAST_WORD_PATTERN = re.compile(r"(?P<prefix>.+)(?P<last_word>[ _.-][^\W\d_]+)")
_MASK_DIRECTORY_PATTERN = re.compile(rf"(?:^|[ _.-]){_MASK_KEYWORD}$")
_IMAGE_AFFIX_PATTERN = re.compile(r"(?:^|[ _.-]+)(?:image|img|raw|orig|original)s?$|^(?:image|img)[ _.-]*")

_MAX_SAMPLED_CONVENTIONS = 8
_MAX_SAMPLED_PAIRS = 3
# The convention of files that have a mask keyword in their path, and a matching image.
_PAIRED_CONVENTION = ""
# The convention of files that have a mask keyword in their path, but no matching image.
_UNPAIRED_CONVENTION = "/"

# The normalized stem of each file in one directory, by file name.
_Stems = dict[str, str]


class _MaskCandidate(NamedTuple):
    """A possible mask, its image, and the naming convention that relates them: an extension, suffix or directory."""

    mask_name: str
    image_name: str
    convention: str


class _MaskDirectory(NamedTuple):
    """The path prefix before a directory such as ``masks``, and the lowercase name of that directory."""

    parent_prefix: str
    name: str


class MaskSearchResult(NamedTuple):
    """The names of the masks, and of the files that are named as the mask of an image but contain an image."""

    mask_names: set[str]
    misnamed_images: set[str]


def find_masks(paths: Mapping[str, Path]) -> MaskSearchResult:
    """Find the files that have both the name and the content of a mask.

    A mask has the name of its image, apart from an affix such as ``_mask`` or a directory such as ``masks/``. Names
    can be ambiguous: ``mask/`` and ``no_mask/`` may be classes, and ``x.png`` and ``x.jpg`` may both be images. Such a
    naming convention applies only if a sample of its files are masks, and their images are not. The same holds for
    files that are named as masks but have no matching image.

    Args:
        paths: The path of each file, by its POSIX name relative to the root directory.
    """
    stems_by_directory: defaultdict[str, _Stems] = defaultdict(dict)
    for name in paths:
        directory, _, base_name = name.rpartition("/")
        stems_by_directory[directory][name] = get_normalized_stem(base_name)

    # For each convention, a mapping from mask name to image name.
    pairs_by_convention: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for candidate in _find_candidates(stems_by_directory):
        pairs_by_convention[candidate.convention][candidate.mask_name] = candidate.image_name
    paired_names = set(pairs_by_convention.pop(_PAIRED_CONVENTION, {}))

    keyword_names = _find_names_with_mask_keyword(stems_by_directory)
    image_names = [name for name in paths if name not in keyword_names]
    unpaired_names = sorted(keyword_names - paired_names)
    if unpaired_names and image_names:
        pairs_by_convention[_UNPAIRED_CONVENTION] = dict(zip(unpaired_names, cycle(image_names)))

    candidate_names = set(paired_names)
    for pairs in sorted(pairs_by_convention.values(), key=len, reverse=True)[:_MAX_SAMPLED_CONVENTIONS]:
        step = math.ceil(len(pairs) / _MAX_SAMPLED_PAIRS)
        if all(
            has_mask_content(paths[mask_name]) and not has_mask_content(paths[image_name])
            for mask_name, image_name in list(pairs.items())[::step]
        ):
            candidate_names.update(pairs)

    with ThreadPoolExecutor() as executor:
        results = executor.map(has_mask_content, [paths[name] for name in candidate_names], buffersize=64)
        # The name alone classifies a file that cannot be decoded, for which the result is None.
        mask_names = {name for name, result in zip(candidate_names, results, strict=True) if result is not False}
    return MaskSearchResult(mask_names, misnamed_images=candidate_names - mask_names)


def get_normalized_stem(file_name: str) -> str:
    """Return ``file_name`` in lowercase, without its extension and without the ``.ome`` of an OME-TIFF."""
    stem, _, _ = file_name.rpartition(".")
    return (stem or file_name).casefold().replace(".ome", "")


def strip_role_affixes(stem: str) -> str:
    """Remove affixes such as ``_mask`` and ``img_`` from ``stem``, to get the base name of an image and its mask."""
    return _IMAGE_AFFIX_PATTERN.sub("", MASK_AFFIX_PATTERN.sub("", stem))


def _get_extension(file_name: str) -> str:
    _, _, extension = file_name.rpartition(".")
    return extension


def _find_candidates(stems_by_directory: dict[str, _Stems]) -> Iterator[_MaskCandidate]:
    for stems in stems_by_directory.values():
        yield from _find_sibling_candidates(stems)
    yield from _find_mask_directory_candidates(stems_by_directory)


def _find_sibling_candidates(stems: _Stems) -> Iterator[_MaskCandidate]:
    """Yield the pairs in one directory whose names differ in the extension, a mask affix or a last word."""
    names_by_stem: dict[str, str] = {}
    for name, stem in stems.items():
        sibling_name = names_by_stem.setdefault(stem, name)
        if sibling_name != name:
            yield _MaskCandidate(name, sibling_name, convention=_get_extension(name))
            yield _MaskCandidate(sibling_name, name, convention=_get_extension(sibling_name))

    affixed_names = {name for name, stem in stems.items() if MASK_AFFIX_PATTERN.search(stem)}
    images_by_base_name = {}
    if affixed_names:
        images_by_base_name = {
            strip_role_affixes(stem): name for name, stem in stems.items() if name not in affixed_names
        }
    for name, stem in stems.items():
        if name in affixed_names:
            exact_image_name = names_by_stem.get(MASK_AFFIX_PATTERN.sub("", stem))
            image_name = exact_image_name or images_by_base_name.get(strip_role_affixes(stem))
            if image_name:
                yield _MaskCandidate(name, image_name, _PAIRED_CONVENTION)
                continue
        match = _LAST_WORD_PATTERN.fullmatch(stem)
        if match and match["prefix"] in names_by_stem:
            yield _MaskCandidate(name, names_by_stem[match["prefix"]], convention=match["last_word"])


def _find_mask_directory_candidates(stems_by_directory: dict[str, _Stems]) -> Iterator[_MaskCandidate]:
    """Yield the files below a directory such as ``masks/`` that match an image below the same parent directory."""
    mask_directories = {}
    for directory in stems_by_directory:
        mask_directory = _find_enclosing_mask_directory(directory)
        if mask_directory is not None:
            mask_directories[directory] = mask_directory
    if not mask_directories:
        return

    parent_prefixes = {mask_directory.parent_prefix for mask_directory in mask_directories.values()}
    image_names_by_key: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for directory in stems_by_directory.keys() - mask_directories.keys():
        for parent_prefix in parent_prefixes.intersection(_list_path_prefixes(directory)):
            for name, stem in stems_by_directory[directory].items():
                image_names_by_key[parent_prefix, strip_role_affixes(stem)].append(name)

    for directory, mask_directory in mask_directories.items():
        _, _, leaf_directory_name = directory.rpartition("/")
        for name, stem in stems_by_directory[directory].items():
            image_names = image_names_by_key.get((mask_directory.parent_prefix, strip_role_affixes(stem)))
            if image_names:
                # Prefer images/a/x.jpg to images/b/x.jpg for masks/a/x.png.
                preferred_names = [image for image in image_names if f"/{leaf_directory_name}/" in f"/{image}"]
                image_name = min(preferred_names or image_names)
                yield _MaskCandidate(name, image_name, _get_directory_convention(image_name, mask_directory))


def _find_enclosing_mask_directory(directory: str) -> _MaskDirectory | None:
    """Return the outermost component of the path ``directory`` that ends with a mask keyword."""
    parent_prefix = ""
    for component in directory.split("/"):
        if _MASK_DIRECTORY_PATTERN.search(component.casefold()):
            return _MaskDirectory(parent_prefix, component.casefold())
        parent_prefix += f"{component}/"
    return None


def _list_path_prefixes(directory: str) -> list[str]:
    """Return ``["", "a/", "a/b/"]`` for the directory ``"a/b"``."""
    prefixes = [""]
    for component in directory.split("/"):
        prefixes.append(f"{prefixes[-1]}{component}/")
    return prefixes


def _get_directory_convention(image_name: str, mask_directory: _MaskDirectory) -> str:
    """Return an ambiguous convention if the image is in a sibling of ``mask_directory`` that may be a class."""
    relative_directory, _, _ = image_name.removeprefix(mask_directory.parent_prefix).rpartition("/")
    sibling_name, _, _ = relative_directory.casefold().partition("/")
    if not sibling_name or _IMAGE_AFFIX_PATTERN.search(sibling_name):
        return _PAIRED_CONVENTION
    return f"{mask_directory.name}/"


def _find_names_with_mask_keyword(stems_by_directory: dict[str, _Stems]) -> set[str]:
    names: set[str] = set()
    for directory, stems in stems_by_directory.items():
        if _find_enclosing_mask_directory(directory) is not None:
            names.update(stems)
        else:
            names.update(name for name, stem in stems.items() if MASK_AFFIX_PATTERN.search(stem))
    return names
