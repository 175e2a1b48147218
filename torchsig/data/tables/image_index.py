"""Lookup of images by the ids, file names, paths and URLs that tables use for them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

from torchsig.data.files import ImageFile, split_suffix
from torchsig.data.tables.cells import normalize_cell

# If more files than this match one cell, they differ by directory, which case and suffix cannot disambiguate.
MAX_AMBIGUOUS_FILES = 8
UPLOAD_HASH_PREFIX = re.compile(r"^(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,64})[-_]")
_ZERO_PADDED_NUMBER = re.compile(r"0\d+")

# The indices of the files that each cell matches.
type FilesByCell = dict[str, list[int]]


class _PathMatch(NamedTuple):
    """The files that a path matches, and whether the path and the files have the same directory."""

    file_indices: list[int]
    directory: Literal["same", "different", "unknown"]


class _ImagePath(NamedTuple):
    """An absolute path with forward slashes, and the index of the image that it belongs to."""

    file_index: int
    path: str


class ImageIndex:
    """An index of images by id, file name and path, in any letter case, with either slash and any image suffix.

    An in-memory image has no path, so its name is indexed instead. The lookup tables are built on first use.
    """

    def __init__(self, files: Sequence[ImageFile]) -> None:
        self.files = files
        self._files_by_path_suffix: dict[int, dict[str, list[int]]] = {}

    @cached_property
    def is_in_memory(self) -> bool:
        """Whether all images are arrays, and not files."""
        return all(file.array is not None for file in self.files)

    @cached_property
    def has_positional_names(self) -> bool:
        """Whether the names are ``0``, ``1`` and so on, as for a sequence of in-memory images."""
        return all(file.name == str(file_index) for file_index, file in enumerate(self.files))

    def is_image_name(self, cell: str) -> bool:
        """Return whether ``cell`` matches an image. Positional names are excluded: any integer could match."""
        if self.is_in_memory and self.has_positional_names:
            return False
        return bool(self._match_path(cell).file_indices or self._match_upload_name(cell) or self._match_number(cell))

    def match_cells(self, cells: Iterable[str]) -> FilesByCell:
        """Return the indices of the files that each of ``cells`` matches, omitting unmatched cells."""
        unique_cells = dict.fromkeys(cells)
        path_matches = ((cell, self._match_path(cell)) for cell in unique_cells)
        matches = {cell: match for cell, match in path_matches if match.file_indices}
        if not matches:
            upload_matches = ((cell, self._match_upload_name(cell)) for cell in unique_cells)
            return {cell: file_indices for cell, file_indices in upload_matches if file_indices}
        # If some paths contain the root directory, a path with a different directory is a different file: test/1.jpg
        # is not train/1.jpg. Otherwise all paths may be stale, because the images were moved.
        if any(match.directory == "same" for match in matches.values()):
            matches = {cell: match for cell, match in matches.items() if match.directory != "different"}
        return {cell: match.file_indices for cell, match in matches.items()}

    def match_cells_without_zeros(self, cells: Iterable[str]) -> FilesByCell:
        """Extend ``match_cells`` so that ``7`` matches ``007.jpg``, unless some cell has leading zeros itself."""
        unique_cells = dict.fromkeys(cells)
        matches = self.match_cells(unique_cells)
        if any(_ZERO_PADDED_NUMBER.fullmatch(cell) for cell in unique_cells):
            return matches
        number_matches = ((cell, self._match_number(cell)) for cell in unique_cells if cell not in matches)
        return matches | {cell: file_indices for cell, file_indices in number_matches if file_indices}

    @cached_property
    def _names(self) -> list[str]:
        return [_normalize_path(file.name) for file in self.files]

    @cached_property
    def _paths(self) -> list[_ImagePath]:
        """The path of each image, in the order of ``files``, followed by the paths of all channel files."""
        working_directory = Path.cwd().as_posix()

        def make_absolute(path: str) -> str:
            path = _normalize_path(path)
            return path if path.startswith("/") else f"{working_directory}/{path}"

        image_paths = []
        channel_paths = []
        for file_index, file in enumerate(self.files):
            is_pathless = file.array is not None and file.path == Path()
            path = file.name if is_pathless else file.path.as_posix()
            image_paths.append(_ImagePath(file_index, make_absolute(path)))
            for channel_path in (file.channel_files or {}).values():
                channel_paths.append(_ImagePath(file_index, make_absolute(channel_path.as_posix())))
        return image_paths + channel_paths

    @cached_property
    def _arrays_by_exact_name(self) -> dict[str, list[int]]:
        return _group_files_by_key(
            (normalize_cell(file.name), file_index)
            for file_index, file in enumerate(self.files)
            if file.array is not None
        )

    @cached_property
    def _files_by_name(self) -> dict[str, list[int]]:
        return _group_files_by_key((_make_path_key(name), file_index) for file_index, name in enumerate(self._names))

    @cached_property
    def _files_by_upload_name(self) -> dict[str, list[int]]:
        """The files by sanitized name. In the keys, a slash replaces any hash prefix."""
        return _group_files_by_key(
            (UPLOAD_HASH_PREFIX.sub("/", _sanitize_file_name(name)), file_index)
            for file_index, name in enumerate(self._names)
        )

    @cached_property
    def _files_by_unpadded_number(self) -> dict[str, list[int]]:
        stems = (split_suffix(name.rpartition("/")[2]).stem for name in self._names)
        return _group_files_by_key(
            (stem.lstrip("0") or "0", file_index)
            for file_index, stem in enumerate(stems)
            if _ZERO_PADDED_NUMBER.fullmatch(stem)
        )

    def _match_number(self, cell: str) -> list[int]:
        """Match a cell such as ``7`` to the files with a name such as ``007.jpg``."""
        return self._files_by_unpadded_number.get(cell, []) if cell.isdecimal() else []

    def _match_path(self, cell: str) -> _PathMatch:
        """Match ``cell`` as an id, a file name or a path."""
        if cell in self._arrays_by_exact_name:
            return _PathMatch(self._arrays_by_exact_name[cell], "unknown")
        parts = _normalize_path(cell).split("/")
        file_indices = self._match_path_suffix(parts[-1:])
        if not file_indices or len(parts) == 1:
            return _PathMatch(file_indices, "unknown")
        file_indices = self._match_path_suffix(parts)
        if file_indices:
            return _PathMatch(file_indices, "same")
        for start in range(1, len(parts)):
            name = "/".join(parts[start:])
            file_indices = self._files_by_name.get(_make_path_key(name), [])
            if file_indices:
                has_same_parent = bool(self._match_path_suffix(parts[start - 1 :]))
                return _PathMatch(
                    self._filter_by_case_and_suffix(name, file_indices), "same" if has_same_parent else "different"
                )
        return _PathMatch([], "unknown")

    def _match_path_suffix(self, parts: list[str]) -> list[int]:
        """Return the files whose absolute path ends with the components ``parts``."""
        depth = len(parts)
        if depth not in self._files_by_path_suffix:
            self._files_by_path_suffix[depth] = _group_files_by_key(
                (_make_path_key("/".join(path.split("/")[-depth:])), file_index) for file_index, path in self._paths
            )
        path_suffix = "/".join(parts)
        file_indices = self._files_by_path_suffix[depth].get(_make_path_key(path_suffix), [])
        if len(self._paths) > len(self.files):  # Several channel files of one image may match.
            file_indices = list(dict.fromkeys(file_indices))
        return self._filter_by_case_and_suffix(path_suffix, file_indices)

    def _filter_by_case_and_suffix(self, cell: str, file_indices: list[int]) -> list[int]:
        """Filter ``file_indices`` to the files with the case and suffix of ``cell``, in any directory, if any exist."""
        if not 1 < len(file_indices) <= MAX_AMBIGUOUS_FILES:
            return file_indices
        suffix_matches = []
        for file_index in file_indices:
            path = f"/{self._paths[file_index].path}"
            stem_path, _ = split_suffix(path)
            if path.endswith(f"/{cell}") or stem_path.endswith(f"/{cell}"):
                suffix_matches.append(file_index)
        exact_matches = [file_index for file_index in suffix_matches if self._names[file_index] == cell]
        return exact_matches or suffix_matches or file_indices

    def _match_upload_name(self, cell: str) -> list[int]:
        """Match ``cell`` as a URL, or with an annotation tool's hash prefix on ``cell`` or on the file name."""
        if not any(character.isalpha() or character == "-" for character in cell):
            return []
        path = _normalize_path(unquote(re.sub(r"^.*\?d=|\?.*", "", cell)))
        if path != _normalize_path(cell):
            file_indices = self._match_path(path).file_indices
            if file_indices:
                return file_indices
        name = _sanitize_file_name(path)
        original_name = UPLOAD_HASH_PREFIX.sub("", name)
        if original_name != name and original_name in self._files_by_upload_name:
            return self._files_by_upload_name[original_name]
        return self._files_by_upload_name.get(f"/{name}", [])


def _group_files_by_key(entries: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    files_by_key = defaultdict(list)
    for key, file_index in entries:
        files_by_key[key].append(file_index)
    return dict(files_by_key)


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")


def _make_path_key(path: str) -> str:
    stem_path, _ = split_suffix(path)
    return stem_path.casefold()


def _sanitize_file_name(path: str) -> str:
    """Return the key of the file name in ``path`` without the characters that web upload forms remove."""
    _, _, file_name = path.rpartition("/")
    return re.sub(r"[^\w.-]", "", _make_path_key(file_name).replace(" ", "_"))
