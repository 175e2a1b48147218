"""Inference of each image's class and predefined split from its parent directories."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchsig.data.notes import format_truncated_list
from torchsig.data.storage.suffixes import CONTAINER_SUFFIXES, has_suffix
from torchsig.data.tables.split_names import find_split_token, parse_split_name
from torchsig.errors import InputError
from torchsig.option_names import format_option

IMAGE_DIRECTORY_NAMES = frozenset({"image", "images", "img", "imgs"})
# Enumerated directories with these stems may be classes. Others, such as sample_a and sample_b, subdivide a class.
ENUMERATED_CLASS_STEM = re.compile(r"|c|cls|class|label|cat|category|type|grade|stage|level|score")
ENUMERATION = re.compile(r"[\W_]*\d+|(^|[\W_]+)[a-z]$")
# The numbering of WebDataset, as in train-000, and of Hugging Face, as in train-000-of-008 with an optional hash.
SHARD_NUMBER = re.compile(r"(?:^|[\W_])\d+(?:-of-\d+(?:-[0-9a-f]+)?)?$")

type Components = tuple[str, ...]
# The path components that remain of each directory, by its original path.
type ComponentsByDirectory = dict[str, Components]


class _ClassDirectory(NamedTuple):
    split: str
    name: str


@dataclass(frozen=True)
class DirectoryLayout:
    """The split and the class directories of each image.

    Args:
        splits: The predefined split of each image, or ``""``.
        class_paths: The parent directories of each image, without split directories and wrapper directories.
    """

    splits: list[str]
    class_paths: list[Components]

    def list_classes(self, class_level: int | None = None) -> list[str]:
        """Return the class of each image, or ``""``: its directory at the 1-based ``class_level``.

        If ``class_level`` is ``None``, level 1 is used, and ``InputError`` is raised if level 2 is also plausible.
        """
        if class_level is None:
            _check_class_level_unambiguous(set(self.class_paths))
        depth = (class_level or 1) - 1
        names = [path[depth] if len(path) > depth else "" for path in self.class_paths]
        directories = {_ClassDirectory(split, name) for split, name in set(zip(self.splits, names, strict=True))}
        canonical_names = _map_to_canonical_names(directories)
        return [canonical_names[name] for name in names]


def parse_directory_layout(image_names: Sequence[str]) -> DirectoryLayout:
    """Parse ``class/…``, ``split/class/…`` or ``class/split/…``, skipping wrappers of all images or of one split."""
    image_directories = [_get_parent_directory(name) for name in image_names]
    paths = {directory: _split_directory(directory) for directory in set(image_directories)}
    paths = _remove_wrapper_directories(_remove_image_directories(paths), class_names=set())
    splits = dict.fromkeys(paths, "")
    for depth in (0, 1):
        splits_by_name = _find_split_directories([path[depth:] for path in paths.values()])
        if splits_by_name:
            for directory, path in paths.items():
                if len(path) > depth:
                    splits[directory] = splits_by_name.get(path[depth], "")
            paths = _remove_split_directories(paths, splits, depth)
            break
    return DirectoryLayout(
        splits=[splits[directory] for directory in image_directories],
        class_paths=[paths[directory] for directory in image_directories],
    )


def _get_parent_directory(image_name: str) -> str:
    directory, _, _ = image_name.rpartition("/")
    return directory


def _split_directory(directory: str) -> Components:
    components = unicodedata.normalize("NFC", directory).split("/") if directory else []
    names = []
    for depth, component in enumerate(components, start=1):
        if not has_suffix(component, CONTAINER_SUFFIXES):
            names.append(component)
        elif name := _get_container_name(component, has_subdirectories=depth < len(components)):
            names.append(name)
    return tuple(names)


def _get_container_name(file_name: str, has_subdirectories: bool) -> str:
    """Remove the suffix and the shard number, so that train-000.tar and train-001.tar are the one directory train."""
    suffix_length = next(len(suffix) for suffix in CONTAINER_SUFFIXES if has_suffix(file_name, suffix))
    stem = SHARD_NUMBER.sub("", file_name[:-suffix_length])
    # Other digits may be part of a class name, as in ImageNet's n01440764.tar.
    return stem.rstrip(string.digits) if has_subdirectories or find_split_token(stem).split else stem


def _list_top_level_names(paths: ComponentsByDirectory) -> set[str]:
    return {path[0] for path in paths.values() if path}


def _list_subdirectories(paths: Iterable[Components]) -> dict[str, set[str]]:
    """Return the names of the direct subdirectories of each top-level directory."""
    subdirectories: defaultdict[str, set[str]] = defaultdict(set)
    for path in paths:
        if path:
            subdirectories[path[0]].update(path[1:2])
    return dict(subdirectories)


def _remove_image_directories(paths: ComponentsByDirectory) -> ComponentsByDirectory:
    """Remove each component in ``IMAGE_DIRECTORY_NAMES`` that has no sibling directory, and so is not a class."""
    children_by_parent = defaultdict(set)
    for path in paths.values():
        for depth, component in enumerate(path):
            children_by_parent[path[:depth]].add(component)

    def is_removable(path: Components, depth: int) -> bool:
        return path[depth].lower() in IMAGE_DIRECTORY_NAMES and len(children_by_parent[path[:depth]]) == 1

    return {
        directory: tuple(component for depth, component in enumerate(path) if not is_removable(path, depth))
        for directory, path in paths.items()
    }


def _remove_wrapper_directories(paths: ComponentsByDirectory, class_names: set[str]) -> ComponentsByDirectory:
    """Remove each sole top-level directory that contains only directories, unless it is in ``class_names``."""
    while True:
        top_level_names = _list_top_level_names(paths)
        contains_images = any(len(path) == 1 for path in paths.values())
        if len(top_level_names) != 1 or top_level_names & class_names or contains_images:
            return paths
        paths = {directory: path[1:] for directory, path in paths.items()}


def _remove_split_directories(
    paths: ComponentsByDirectory, splits: dict[str, str], depth: int
) -> ComponentsByDirectory:
    """Remove the split component at ``depth``, and any wrapper directories inside a top-level split directory."""
    # The key is the name of the split directory, or "" for the directories outside any.
    subtrees: defaultdict[str, ComponentsByDirectory] = defaultdict(dict)
    for directory, path in paths.items():
        if splits[directory]:
            subtrees[path[depth]][directory] = path[:depth] + path[depth + 1 :]
        else:
            subtrees[""][directory] = path

    class_names: set[str] = set()
    for subtree in subtrees.values():
        top_level_names = _list_top_level_names(subtree)
        if len(top_level_names) > 1:
            class_names |= top_level_names

    class_paths: ComponentsByDirectory = {}
    for split_directory, subtree in subtrees.items():
        is_top_level_split = bool(split_directory) and depth == 0
        class_paths |= _remove_wrapper_directories(subtree, class_names) if is_top_level_split else subtree
    return class_paths


def _find_split_directories(paths: list[Components]) -> dict[str, str]:
    """Return the split of each top-level directory that is a split directory, by name."""
    subdirectories = _list_subdirectories(paths)
    all_tokens = {name: find_split_token(name) for name in subdirectories}
    tokens = {name: token for name, token in all_tokens.items() if token.split}
    are_most_names_splits = len(tokens) >= len(subdirectories) - 1

    def has_counterpart(name: str) -> bool:
        """Return whether a directory of another split has the same remaining words or a common subdirectory."""
        for sibling_name, sibling_token in tokens.items():
            if sibling_token.split == tokens[name].split:
                continue
            if sibling_token.remaining_words == tokens[name].remaining_words:
                return True
            if are_most_names_splits and subdirectories[name] & subdirectories[sibling_name]:
                return True
        return False

    splits_by_name = {
        name: token.split for name, token in tokens.items() if parse_split_name(name) or has_counterpart(name)
    }
    splits = set(splits_by_name.values())
    non_split_count = len(subdirectories) - len(splits_by_name)
    if len(splits) > 1 or non_split_count == 0:
        return splits_by_name
    # "test" next to only "control" is a class, and so is "train" next to "bus" and "car".
    is_class = non_split_count == 1 or splits == {"train"}
    return {} if is_class else splits_by_name


def _check_class_level_unambiguous(paths: set[Components]) -> None:
    """Raise ``InputError`` if the top-level directories have common subdirectories, which may be the classes."""
    subdirectories = _list_subdirectories(paths)
    inner_names_by_outer = {
        outer_name: {name.casefold() for name in names} for outer_name, names in subdirectories.items() if names
    }
    if len(inner_names_by_outer) < max(2, len(subdirectories) - 1):
        return
    inner_names = set.union(*inner_names_by_outer.values())
    common_names = set.intersection(*inner_names_by_outer.values())
    if len(inner_names) < 2 or not common_names:
        return
    has_split_directory = any(find_split_token(name).split for name in inner_names_by_outer)
    if not has_split_directory and (2 * len(common_names) < len(inner_names) or _is_class_subdivision(inner_names)):
        return
    raise InputError(
        f"The directories {format_truncated_list(sorted(inner_names_by_outer))} each contain subdirectories named "
        f"{format_truncated_list(sorted(inner_names))}. Select the class directories with "
        f"{format_option('data.class_level')}: 1 for the outer level, or 2 for the inner. If the outer directories "
        "are splits, rename them to train and test."
    )


def _is_class_subdivision(names: Collection[str]) -> bool:
    """Return whether ``names`` enumerate dates or samples, such as ``2024`` or ``sample_a``, and not classes."""
    stems = {ENUMERATION.sub("", name) for name in names}
    if len(stems) != 1:
        return False
    are_dates = all(re.search(r"\d{4}", name) for name in names)
    return are_dates or not ENUMERATED_CLASS_STEM.fullmatch(stems.pop())


def _map_to_canonical_names(directories: set[_ClassDirectory]) -> dict[str, str]:
    """Map variants such as ``Cat`` and ``test_cats`` to the training split's name, unless one split has both."""
    variants_by_key = defaultdict(list)
    for directory in sorted(directories, key=lambda directory: (directory.split not in ("train", ""), directory)):
        variants_by_key[_make_class_key(directory)].append(directory)
    canonical_names = {}
    for variants in variants_by_key.values():
        has_unique_splits = len({variant.split for variant in variants}) == len(variants)
        for variant in variants:
            canonical_names[variant.name] = variants[0].name if has_unique_splits else variant.name
    return canonical_names


def _make_class_key(directory: _ClassDirectory) -> str:
    """Normalize a class name by removing its case, its split's name, word separators and a plural ``s``."""
    token = find_split_token(directory.name)
    if directory.split and token.split == directory.split and token.remaining_words:
        name = " ".join(token.remaining_words)
    else:
        name = directory.name.casefold()
    return re.sub(r"(?<=\w)[ _-]+(?=\w)|(?<=\w{3})s$", "", name)
