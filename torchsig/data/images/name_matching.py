"""Matching the file names of images and masks by the part that identifies each file."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile
from typing import NamedTuple

from torchsig.data.mask_detection import MASK_AFFIX_PATTERN, strip_role_affixes

# The words and the numbers of a stem, without separators or leading zeros.
type _Tokens = tuple[str, ...]

_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d_]+")


class FileName[Key: Hashable](NamedTuple):
    """The normalized ``stem`` of the file ``key``. Only names with equal ``directory_names`` can match."""

    key: Key
    stem: str
    directory_names: frozenset[str]


class NameMatch[ImageKey: Hashable, MaskKey: Hashable](NamedTuple):
    """A possible pair of an image and a mask. A higher ``score`` means more similar names."""

    image_key: ImageKey
    mask_key: MaskKey
    score: int


class _Overlap(NamedTuple):
    """A sequence of ``length`` tokens that the names at two indices have in common, with its offset in each."""

    image_index: int
    mask_index: int
    image_offset: int
    mask_offset: int
    length: int


class _Affixes(NamedTuple):
    """The tokens of a mask's name before and after its overlap with an image's name."""

    prefix: _Tokens
    suffix: _Tokens


def match_names[ImageKey: Hashable, MaskKey: Hashable](
    images: Sequence[FileName[ImageKey]], masks: Sequence[FileName[MaskKey]]
) -> list[NameMatch[ImageKey, MaskKey]]:
    """Return the possible pairs of ``images`` and ``masks``.

    Names that declare a mask, such as ``x`` and ``x_mask``, take precedence, because the other files in the directory
    are then not masks. Otherwise names match by identifier, as in ``E34_imc`` and ``E34_Simple Segmentation``.
    """
    return _match_declared_names(images, masks) or _match_identifiers(images, masks)


def _match_declared_names[ImageKey: Hashable, MaskKey: Hashable](
    images: Sequence[FileName[ImageKey]], masks: Sequence[FileName[MaskKey]]
) -> list[NameMatch[ImageKey, MaskKey]]:
    masks_by_base_name = defaultdict(list)
    for mask in masks:
        masks_by_base_name[strip_role_affixes(mask.stem), mask.directory_names].append(mask)
    return [
        NameMatch(image.key, mask.key, score=int(image.stem in (mask.stem, MASK_AFFIX_PATTERN.sub("", mask.stem))))
        for image in images
        for mask in masks_by_base_name.get((strip_role_affixes(image.stem), image.directory_names), ())
    ]


def _match_identifiers[ImageKey: Hashable, MaskKey: Hashable](
    images: Sequence[FileName[ImageKey]], masks: Sequence[FileName[MaskKey]]
) -> list[NameMatch[ImageKey, MaskKey]]:
    if not (images and masks):
        return []
    image_tokens = [_split_tokens(image.stem) for image in images]
    mask_tokens = [_split_tokens(mask.stem) for mask in masks]
    image_directories = [image.directory_names for image in images]
    mask_directories = [mask.directory_names for mask in masks]
    if len(set(image_tokens)) == len(set(mask_tokens)) == 1:
        # If the names are constant, as in case1/scan.tif and case1/roi.tif, the directory is the identifier.
        index_pairs = set(_find_equal_directories(image_directories, mask_directories))
    else:
        index_pairs = set(_find_containing_names(image_tokens, image_directories, mask_tokens, mask_directories))
        reversed_pairs = _find_containing_names(mask_tokens, mask_directories, image_tokens, image_directories)
        index_pairs.update((image_index, mask_index) for mask_index, image_index in reversed_pairs)
        if len(images) == 1 and not index_pairs:
            # A single name has no varying part, so its numbers are the identifier.
            numbers = {token for token in image_tokens[0] if token.isdecimal()}
            index_pairs = {
                (0, mask_index)
                for _, mask_index in _find_equal_directories(image_directories, mask_directories)
                if numbers.intersection(mask_tokens[mask_index])
            }

    affixes_by_overlap = {}
    for image_index, mask_index in sorted(index_pairs):
        image_name, mask_name = image_tokens[image_index], mask_tokens[mask_index]
        overlap = _Overlap(image_index, mask_index, *SequenceMatcher(None, image_name, mask_name).find_longest_match())
        has_common_identifier = overlap.length > 0 or bool(image_directories[image_index])
        if has_common_identifier and not _has_conflicting_ids(overlap, image_name, mask_name):
            suffix_offset = overlap.mask_offset + overlap.length
            affixes_by_overlap[overlap] = _Affixes(mask_name[: overlap.mask_offset], mask_name[suffix_offset:])
    mask_affixes = _select_mask_affixes(Counter(affixes_by_overlap.values()))
    return [
        NameMatch(images[overlap.image_index].key, masks[overlap.mask_index].key, score=overlap.length)
        for overlap, affixes in affixes_by_overlap.items()
        if affixes in mask_affixes
    ]


def _select_mask_affixes(affix_counts: Counter[_Affixes]) -> set[_Affixes]:
    """Return the most frequent affixes, and those of one final word. Others may be part of another image's name."""
    max_count = max(affix_counts.values(), default=0)
    mask_affixes = {affixes for affixes, count in affix_counts.items() if count == max_count}
    if max_count == 1:
        # No affix repeats, so the shortest are the most plausible.
        min_token_count = min(len(prefix + suffix) for prefix, suffix in mask_affixes)
        mask_affixes = {affixes for affixes in mask_affixes if len(affixes.prefix + affixes.suffix) == min_token_count}
    return mask_affixes | {
        affixes
        for affixes in affix_counts
        if not affixes.prefix and len(affixes.suffix) == 1 and affixes.suffix[0].isalpha()
    }


def _find_equal_directories(
    directories: list[frozenset[str]], other_directories: list[frozenset[str]]
) -> Iterator[tuple[int, int]]:
    indices_by_directory = defaultdict(list)
    for index, directory_names in enumerate(directories):
        indices_by_directory[directory_names].append(index)
    for other_index, directory_names in enumerate(other_directories):
        for index in indices_by_directory[directory_names]:
            yield index, other_index


def _count_common_leading_tokens(names: list[_Tokens]) -> int:
    token_columns = zip(*names, strict=False)
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, token_columns)))


def _split_tokens(stem: str) -> _Tokens:
    return tuple(token.lstrip("0") or "0" for token in _TOKEN_PATTERN.findall(stem))


def _find_containing_names(
    names: list[_Tokens],
    directories: list[frozenset[str]],
    other_names: list[_Tokens],
    other_directories: list[frozenset[str]],
) -> Iterator[tuple[int, int]]:
    """Yield the indices of a name and of each of ``other_names`` that contains its identifier.

    The identifier is the name without the prefix and the suffix that all ``names`` have in common.
    """
    prefix_length = _count_common_leading_tokens(names)
    suffix_length = _count_common_leading_tokens([name[prefix_length:][::-1] for name in names])
    indices_by_identifier = defaultdict(list)
    for index, (name, directory_names) in enumerate(zip(names, directories, strict=True)):
        identifier = name[prefix_length : len(name) - suffix_length] or name
        indices_by_identifier[identifier, directory_names].append(index)
    identifier_lengths = {len(identifier) for identifier, _ in indices_by_identifier if identifier}
    for other_index, (name, directory_names) in enumerate(zip(other_names, other_directories, strict=True)):
        for length in identifier_lengths:
            for offset in range(len(name) - length + 1):
                for index in indices_by_identifier.get((name[offset : offset + length], directory_names), ()):
                    yield index, other_index


def _has_conflicting_ids(overlap: _Overlap, image_name: _Tokens, mask_name: _Tokens) -> bool:
    """Return whether the names differ in a number or a letter next to ``overlap``, as ``A_1`` and ``B_1_mask`` do."""
    for relative_offset in (-1, overlap.length):
        image_offset = overlap.image_offset + relative_offset
        mask_offset = overlap.mask_offset + relative_offset
        if 0 <= image_offset < len(image_name) and 0 <= mask_offset < len(mask_name):
            tokens = (image_name[image_offset], mask_name[mask_offset])
            if all(token.isdecimal() for token in tokens) or all(len(token) == 1 for token in tokens):
                return True
    return False
