"""Listing the files below a directory, or the matches of a pattern, on a local disk or at a URL."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchsig.data.storage.paths import Location, RemoteFile, StoredPath
from torchsig.data.storage.suffixes import (
    COMPANION_SUFFIXES,
    CONTAINER_SUFFIXES,
    MANIFEST_SUFFIXES,
    has_suffix,
    split_suffix,
)
from torchsig.outputs.urls import convert_storage_errors, redact_urls, resolve_url

_WILDCARD = re.compile(r"[*?\[]")
# WebDataset's notation for numbered shards, as in shard-{000..099}.tar.
_NUMBER_RANGE = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}")
_SYSTEM_DIRECTORY_NAMES = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)


def has_wildcard(text: str) -> bool:
    """Return whether ``text`` has the syntax of a glob pattern."""
    return _WILDCARD.search(text) is not None


def expand_number_range(pattern: str) -> dict[str, str]:
    """Return each path that ``{first..last}`` in ``pattern`` denotes, by its name below their common directory."""
    match = _NUMBER_RANGE.search(pattern)
    if match is None:
        return {}
    first_text, last_text = match.groups()
    prefix, suffix = pattern[: match.start()], pattern[match.end() :]
    paths = [f"{prefix}{number:0{len(first_text)}}{suffix}" for number in range(int(first_text), int(last_text) + 1)]
    name_start = redact_urls(prefix).rfind("/") + 1
    return {redact_urls(path)[name_start:]: path for path in paths}


def is_visible(name: str) -> bool:
    """Return whether no component of the relative path ``name`` is hidden or a system directory."""
    return not any(
        (component.startswith(".") and component != "..") or component in _SYSTEM_DIRECTORY_NAMES
        for component in name.split("/")
    )


def walk_local_directory(
    directory: Path, name_prefix: str = "", ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, Path]]:
    """Yield the name and the path of each image and container, skipping hidden entries and system directories.

    Args:
        directory: The directory to search recursively. Symbolic links are followed.
        name_prefix: The string that is prepended to each relative path to form the name.
        ancestors: The resolved directories of the enclosing calls, which detect symbolic link cycles.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    file_names = []
    subdirectory_names = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not _is_directory(entry):
                file_names.append(entry.name)
            elif entry.name not in _SYSTEM_DIRECTORY_NAMES:
                subdirectory_names.append(entry.name)
    for file_name in file_names:
        if _is_image_or_container(file_name):
            yield escape_invalid_utf8(name_prefix + file_name), directory / file_name
    for subdirectory_name in subdirectory_names:
        yield from walk_local_directory(
            directory / subdirectory_name, f"{name_prefix}{subdirectory_name}/", ancestors | {resolved_directory}
        )


def match_local_pattern(pattern: str) -> dict[str, Path]:
    """Return the files that match ``pattern`` or are below a match, by their names below its first wildcard."""
    base_directory = _get_base_directory(pattern)
    paths: dict[str, Path] = {}
    for name in glob.iglob(pattern.removeprefix(base_directory), root_dir=base_directory or None, recursive=True):  # noqa: PTH207
        path = Path(base_directory, name)
        name = Path(name).as_posix()
        if not is_visible(name):
            continue
        if path.is_dir():
            paths.update(walk_local_directory(path, f"{name}/"))
        elif _is_selected_by_pattern(name, pattern):
            paths[escape_invalid_utf8(name)] = path
    return paths


def list_remote_files(url: str, is_pattern: bool) -> dict[str, Path]:
    """Return the files below the directory ``url``, or those that match it, with the names of their local forms."""
    with convert_storage_errors(url, f"Cannot list {redact_urls(url)}: "):
        file_system, root_path = resolve_url(url)
        file_system.invalidate_cache()
        statuses: dict[str, dict[str, Any]] = {}
        if is_pattern:
            base_path = _get_base_directory(root_path)
            for path, status in file_system.glob(root_path, detail=True).items():
                statuses |= file_system.find(path, detail=True) if status["type"] == "directory" else {path: status}
        else:
            base_path = root_path
            # `find` omits a directory that it cannot list, such as one for which the credentials are invalid.
            file_system.ls(root_path)
            statuses = file_system.find(root_path, detail=True)
    paths: dict[str, Path] = {}
    siblings: dict[str, Location] = {}
    for path, status in statuses.items():
        name = path.removeprefix(base_path).lstrip("/")
        text = redact_urls(file_system.unstrip_protocol(path))
        file = RemoteFile.from_status(url, path, status)
        if has_suffix(name, COMPANION_SUFFIXES):
            siblings[text] = file
        if is_visible(name) and _is_selected_by_pattern(name, root_path):
            # The matches of a pattern omit the sidecar files.
            paths[name] = StoredPath(text, file, None if is_pattern else siblings)
    return paths


def _get_base_directory(pattern: str) -> str:
    """Return the prefix of ``pattern`` up to the last slash before its first wildcard."""
    literal_prefix = _WILDCARD.split(pattern, maxsplit=1)[0]
    return literal_prefix[: literal_prefix.rfind("/") + 1]


def _is_selected_by_pattern(file_name: str, pattern: str) -> bool:
    """Return whether ``file_name`` is an image or a container, or a manifest whose suffix ``pattern`` states."""
    return _is_image_or_container(file_name) or has_suffix(pattern, MANIFEST_SUFFIXES)


def _is_image_or_container(file_name: str) -> bool:
    return bool(split_suffix(file_name).suffix) or has_suffix(file_name, CONTAINER_SUFFIXES)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    # `Path.is_dir` costs a system call, but unlike `DirEntry.is_dir` it does not raise for a self-referential link.
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def escape_invalid_utf8(name: str) -> str:
    """Replace bytes that are not valid UTF-8 with backslash escapes, so that ``name`` can be written to a table."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
