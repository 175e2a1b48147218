"""Collecting the images of several roots, and recording each file that is excluded."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchsig.data.decode import UnreadableImageError
from torchsig.data.mask_detection import MASK_AFFIX_PATTERN, find_masks, get_normalized_stem
from torchsig.data.storage import archives, walking
from torchsig.data.storage.manifests import read_manifest
from torchsig.data.storage.paths import create_path, get_display_path, get_stored_file
from torchsig.data.storage.references import Reference, get_reference_names, is_pattern, is_remote_directory
from torchsig.data.storage.suffixes import (
    ARCHIVE_SUFFIXES,
    CONTAINER_SUFFIXES,
    MANIFEST_SUFFIXES,
    READABLE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    has_suffix,
    split_suffix,
)
from torchsig.errors import InputError
from torchsig.outputs.urls import is_url, redact_urls


class Container(NamedTuple):
    """An archive or a Parquet file of images at ``path``. ``name_prefix`` precedes the name of each of its images."""

    path: Path
    name_prefix: str


class ImageFinder:
    """Collects images in order. Containers are only collected, so that a caller can list them one at a time.

    Attributes:
        named_paths: The name and the path of each image.
        containers: The containers, whose images follow those in ``named_paths``.
        names_by_note: The names of the files to which each note applies.
        order_ambiguity: The reason why a sequence cannot be matched to the images by position, or ``None``.
        tables: DataFrames of the labels and other columns of the sources, with image names in the column ``image``.
        failures: The reason why a container or one of its entries cannot be listed, by name.
    """

    def __init__(self, image_column: str | None) -> None:
        self.image_column = image_column
        self.named_paths: list[tuple[str, Path]] = []
        self.containers: list[Container] = []
        self.names_by_note: dict[str, list[str]] = {}
        self.order_ambiguity: str | None = None
        self.tables: list[Any] = []
        self.failures: dict[str, str] = {}

    def add_roots(self, roots: Sequence[Reference]) -> None:
        """Add each of ``roots``. With several roots, each name starts with its root."""
        is_only_root = len(roots) == 1
        for root, root_name in zip(roots, get_reference_names(roots), strict=True):
            directory_prefix = "" if is_only_root else f"{root_name.rstrip('/')}/"
            if is_pattern(root):
                self._add_pattern(str(root), is_only_root)
            elif is_remote_directory(root):
                paths = walking.list_remote_files(str(root), is_pattern=False)
                self._add_tree({directory_prefix + name: path for name, path in paths.items()}, root_name)
            elif (path := create_path(root)).is_dir():
                self._add_directory(path, directory_prefix)
            else:
                self._add_file(path.name if is_only_root else root_name, path, directory_prefix)

    def add_container(self, container: Container) -> None:
        """Add the images in ``container``."""
        from torchsig.data.storage.parquet_images import list_parquet_images

        path, name_prefix = container
        is_archive = has_suffix(path.name, ARCHIVE_SUFFIXES)
        try:
            file = get_stored_file(path)
            if is_archive:
                contents = archives.list_archive(file, path)
            else:
                contents = list_parquet_images(file, path, self.image_column)
        except UnreadableImageError as error:
            self.failures[name_prefix.rstrip("/") or path.name] = str(error)
            return
        paths = {name_prefix + name: member_path for name, member_path in contents.paths.items()}
        if is_archive:
            self._add_images(paths, f"the archive {get_display_path(path)}")
        else:
            self.named_paths += paths.items()
        if contents.table is not None:
            self.tables.append(contents.table.assign(image=name_prefix + contents.table["image"]))
        for name, cause in contents.failures.items():
            self.failures[(name_prefix + name).rstrip("/") or path.name] = cause

    def record_names(self, description: str, names: list[str]) -> None:
        """Add ``names`` to the note ``description``."""
        self.names_by_note.setdefault(description, []).extend(names)

    def _add_file(self, name: str, path: Path, container_prefix: str) -> None:
        if has_suffix(path.name, MANIFEST_SUFFIXES) and (manifest := read_manifest(path, self.image_column)):
            for entry_name, entry in zip(manifest.names, manifest.references, strict=True):
                self._add_manifest_entry(entry_name, create_path(entry))
            if manifest.table is not None:
                self.tables.append(manifest.table)
        elif has_suffix(path.name, CONTAINER_SUFFIXES):
            self.containers.append(Container(path, container_prefix))
        else:
            self.named_paths.append((name, path))

    def _add_manifest_entry(self, name: str, path: Path) -> None:
        """Add an entry of a manifest, including a missing file, which is reported when it is decoded."""
        if has_suffix(name, CONTAINER_SUFFIXES):
            self.containers.append(Container(path, f"{name}/"))
        elif not split_suffix(name).suffix and path.is_dir():
            self._add_directory(path, name_prefix=f"{name.rstrip('/')}/")
        else:
            self.named_paths.append((name, path))

    def _add_pattern(self, pattern: str, is_only_root: bool) -> None:
        paths: Mapping[str, Path]
        if references := walking.expand_number_range(pattern):
            paths = {name: create_path(reference) for name, reference in references.items()}
        elif is_url(pattern):
            paths = walking.list_remote_files(pattern, is_pattern=True)
        else:
            paths = walking.match_local_pattern(Path(pattern).expanduser().as_posix())
        if not paths:
            raise InputError(f"No such file or directory, and no image matches the pattern: {redact_urls(pattern)}")
        if not is_only_root:
            paths = {get_display_path(path): path for path in paths.values()}
        # The first match represents the others, since opening each Parquet file would delay a large job.
        if has_suffix(redact_urls(pattern), MANIFEST_SUFFIXES) and read_manifest(paths[min(paths)], self.image_column):
            for name in sorted(paths):
                self._add_file(name, paths[name], f"{name}/")
        else:
            self._add_tree(paths, redact_urls(pattern))

    def _add_directory(self, directory: Path, name_prefix: str) -> None:
        self._add_tree(dict(walking.walk_local_directory(directory, name_prefix)), f"the directory {directory}")

    def _add_tree(self, paths: Mapping[str, Path], description: str) -> None:
        """Add the images among ``paths``, or else the archives, or else the Parquet files."""
        container_names = sorted(name for name in paths if has_suffix(name, CONTAINER_SUFFIXES))
        archive_names = [name for name in container_names if has_suffix(name, ARCHIVE_SUFFIXES)]
        if len(container_names) < len(paths):
            self.record_names("Archives beside image files, excluded", archive_names)
            image_paths = {name: path for name, path in paths.items() if not has_suffix(name, CONTAINER_SUFFIXES)}
            self._add_images(image_paths, description)
        else:
            self.containers += [Container(paths[name], f"{name}/") for name in archive_names or container_names]

    def _add_images(self, paths: dict[str, Path], description: str) -> None:
        def exclude_files(note: str, names: set[str]) -> None:
            self.record_names(note, sorted(names))
            for name in names:
                del paths[name]

        exclude_files(
            "Unsupported files beside a readable image of the same name, excluded", _find_converted_files(paths)
        )
        exclude_files("Arrays beside images in other formats, excluded", _find_auxiliary_arrays(paths))
        mask_names, misnamed_images = find_masks(paths)
        exclude_files("Masks, excluded from the images", mask_names)
        self.record_names("Files with the name of a mask and the content of an image, read", sorted(misnamed_images))
        self.named_paths += [(name, paths[name]) for name in sorted(paths)]
        if len(paths) > 1:
            self.order_ambiguity = f"the files in {description} have no defined order"


def _find_converted_files(paths: dict[str, Path]) -> set[str]:
    """Return the names of unsupported files that were converted, such as ``x.cr2`` beside ``x.jpg``."""
    parts_by_name = {name: split_suffix(name) for name in paths}
    readable_stems = {stem for stem, suffix in parts_by_name.values() if suffix in READABLE_SUFFIXES}
    return {
        name
        for name, (stem, suffix) in parts_by_name.items()
        if suffix in UNSUPPORTED_SUFFIXES and stem in readable_stems
    }


def _find_auxiliary_arrays(paths: dict[str, Path]) -> set[str]:
    """Return the names of ``.npy`` files in or above a directory of other images: features, labels or masks."""
    array_names = {name for name in paths if name.lower().endswith(".npy")}
    if not array_names:
        return set()
    image_directories = set()
    for name, path in paths.items():
        is_image = name not in array_names and split_suffix(name).suffix in READABLE_SUFFIXES
        if is_image and not MASK_AFFIX_PATTERN.search(get_normalized_stem(path.name)):
            image_directories.add(path.parent)
    image_directories |= {parent for directory in image_directories for parent in directory.parents}
    return {name for name in array_names if paths[name].parent in image_directories}
