"""Finding image files and assigning a stable name to each."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torchsig.data.decode import ImageSource, UnreadableImageError
from torchsig.data.notes import format_list_note, format_truncated_list
from torchsig.data.storage.archives import list_archive
from torchsig.data.storage.finder import Container, ImageFinder
from torchsig.data.storage.paths import create_path, get_display_path, get_stored_file
from torchsig.data.storage.references import Reference, get_reference_names, is_pattern, is_remote_directory
from torchsig.data.storage.suffixes import (
    ARCHIVE_SUFFIXES,
    IMAGE_SUFFIXES,
    READABLE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    has_suffix,
    split_suffix,
)
from torchsig.data.storage.walking import list_remote_files, walk_local_directory
from torchsig.errors import InputError

__all__ = [
    "IMAGE_SUFFIXES",
    "READABLE_SUFFIXES",
    "FileGroup",
    "ImageFile",
    "Listing",
    "check_explicit_order",
    "check_no_failures",
    "check_readable_formats",
    "find_images",
    "get_declared_table",
    "get_listing_notes",
    "is_walkable",
    "list_container",
    "search_roots",
    "split_suffix",
    "walk_directory",
]


@dataclass(frozen=True, slots=True)
class Listing:
    """The properties of one result of ``find_images``, which all of its files share.

    Args:
        notes: The count and the names of the files that were excluded, for each cause.
        order_ambiguity: The reason why a sequence cannot be matched to the images by position, or ``None``.
        tables: The DataFrames of ``get_declared_table``, one for each source.
    """

    notes: tuple[str, ...] = ()
    order_ambiguity: str | None = None
    tables: tuple[Any, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image in a file or in memory.

    Args:
        name: The identifier in outputs: the POSIX path relative to the root, the path as it was listed, or the key or
            index in a collection.
        path: The path of the file. At a URL or inside another file, it is a ``StoredPath``.
        array: The pixels of an in-memory image.
        channel_files: The path of each channel by name, if channels are stored in separate files. ``path`` is then
            derived from ``name`` and does not exist.
        mask: The mask or label image.
        content_hash: The hash of the image and mask files when the run initially read them.
        content: In a snapshot, the bytes of the file, or of each channel file.
        listing: The search that found the file, or ``None`` if the caller passed the image directly.
    """

    name: str
    path: Path = Path()
    array: ImageSource | None = field(default=None, compare=False, repr=False)
    channel_files: dict[str, Path] | None = field(default=None, compare=False, repr=False)
    mask: ImageFile | None = field(default=None, compare=False, repr=False)
    content_hash: str | None = field(default=None, compare=False, repr=False)
    content: ImageSource | None = field(default=None, compare=False, repr=False)
    listing: Listing | None = field(default=None, compare=False, repr=False)

    @property
    def source(self) -> ImageSource:
        """The decoder input: ``content``, ``array``, ``channel_files`` or ``path``, in order of precedence."""
        if self.content is not None:
            return self.content
        if self.array is not None:
            return self.array
        return self.channel_files or self.path

    @property
    def paths(self) -> list[Path]:
        """The paths of the channel files, or ``[path]`` if there are none."""
        return list(self.channel_files.values()) if self.channel_files else [self.path]

    @property
    def paths_with_mask(self) -> list[Path]:
        """``paths``, followed by the paths of the mask or label image."""
        return self.paths + self.mask.paths if self.mask else self.paths


class FileGroup(NamedTuple):
    """The ``files`` of one search, and the reason for each of its ``failures``, by the name of an archive or member."""

    files: list[ImageFile]
    failures: dict[str, str]


def find_images(root: Reference | Sequence[Reference], image_column: str | None = None) -> list[ImageFile]:
    """List the images in ``root``.

    Hidden files, system directories and files with other suffixes are ignored. ``get_listing_notes`` names the other
    excluded files: masks, ``.npy`` files in or above a directory of other images, and files in an unsupported format
    whose directory has a readable file with the same stem. Any other unsupported file is listed, so that decoding
    reports it.

    Args:
        root: A directory, an image file, a glob pattern, a tar, zip or Parquet file of images, a ``.txt``, CSV or
            Parquet file that lists paths, or a sequence of these. Each is a local path or an fsspec URL. Directories
            are searched recursively, following symbolic links.
        image_column: The column of images or paths, if a table in ``root`` has several.

    Returns:
        The images in the order of the paths and rows, followed by those in archives and Parquet files. The images of a
        directory or an archive are sorted by name.

    Raises:
        InputError: If a path in ``root`` does not exist or cannot be read, or no image has a supported format.
    """
    finder = _add_roots(root, image_column)
    for container in finder.containers:
        finder.add_container(container)
    files, failures = _build_group(finder)
    check_no_failures(failures)
    check_readable_formats(root, files)
    return files


def search_roots(
    root: Reference | Sequence[Reference], image_column: str | None
) -> tuple[list[ImageFile], list[Container]]:
    """Return the result of ``find_images`` without the images in containers, and those containers."""
    finder = _add_roots(root, image_column)
    return _build_group(finder).files, list(dict.fromkeys(finder.containers))


def list_container(container: Container, image_column: str | None) -> FileGroup:
    """List the images in one container that ``search_roots`` returned."""
    finder = ImageFinder(image_column)
    finder.add_container(container)
    return _build_group(finder)


def check_no_failures(failures: Mapping[str, str]) -> None:
    """Raise ``InputError`` if the ``failures`` of a ``FileGroup`` are not empty."""
    if failures:
        causes = [f"{name} ({cause})" for name, cause in failures.items()]
        raise InputError(f"Cannot read {format_truncated_list(causes)}.")


def check_readable_formats(root: Reference | Sequence[Reference], files: Sequence[ImageFile]) -> None:
    """Raise ``InputError`` unless one of the ``files`` that were found in ``root`` may have a supported format."""
    if not all(split_suffix(file.name).suffix in UNSUPPORTED_SUFFIXES for file in files):
        return
    root_description = format_truncated_list(get_reference_names(_list_roots(root))) or "root=[]"
    if not files:
        raise InputError(f"{root_description} contains no images.")
    raise InputError(
        f"{root_description} contains no images in a supported format. Convert these files to PNG or TIFF: "
        f"{format_truncated_list([file.name for file in files])}"
    )


def get_declared_table(files: Sequence[ImageFile]) -> Any:
    """Return a DataFrame of the labels and other columns that the sources of ``files`` contain, or ``None``.

    Its column ``image`` has the names of the files.
    """
    tables = [table for listing in _get_listings(files) for table in listing.tables]
    if not tables:
        return None
    import pandas as pd

    table = pd.concat(tables, ignore_index=True)
    return table[["image", *table.columns.drop("image")]]


def get_listing_notes(files: Sequence[ImageFile]) -> list[str]:
    """Return the notes on the files that were excluded when ``files`` were listed."""
    return [note for listing in _get_listings(files) for note in listing.notes]


def check_explicit_order(files: Sequence[ImageFile], argument_name: str) -> None:
    """Raise ``InputError`` unless the user chose the order of ``files``, which a match by position requires.

    Args:
        files: The images.
        argument_name: The argument that has one value for each image, as the message spells it.
    """
    for listing in _get_listings(files):
        if listing.order_ambiguity and len(files) > 1:
            raise InputError(
                f"Cannot match {argument_name} to the images by position, because {listing.order_ambiguity}. "
                f"Pass the images as a list of file paths in the order of {argument_name}."
            )


def walk_directory(directory: Reference) -> Iterator[ImageFile]:
    """Yield all visible image files, masks included, below a local or remote directory or in an archive."""
    path = create_path(directory)
    named_paths: Iterable[tuple[str, Path]]
    if is_remote_directory(directory):
        named_paths = list_remote_files(str(directory), is_pattern=False).items()
    elif path.is_dir():
        named_paths = walk_local_directory(path)
    else:
        try:
            named_paths = list_archive(get_stored_file(path), path).paths.items()
        except UnreadableImageError as error:
            raise InputError(f"Cannot read {get_display_path(path)}: {error}") from None
    for name, file_path in named_paths:
        if split_suffix(name).suffix:
            yield ImageFile(name, file_path)


def is_walkable(reference: Reference) -> bool:
    """Return whether ``walk_directory`` accepts ``reference``."""
    path = create_path(reference)
    return is_remote_directory(reference) or path.is_dir() or has_suffix(path.name, ARCHIVE_SUFFIXES)


def _list_roots(root: Reference | Sequence[Reference]) -> Sequence[Reference]:
    return [root] if isinstance(root, str | PathLike) else root


def _add_roots(root: Reference | Sequence[Reference], image_column: str | None) -> ImageFinder:
    roots = _list_roots(root)
    missing_paths = [str(path) for path in roots if not create_path(path).exists() and not is_pattern(path)]
    if missing_paths:
        raise InputError(f"No such file or directory: {format_truncated_list(missing_paths)}")
    finder = ImageFinder(image_column)
    try:
        finder.add_roots(roots)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}") from error
    if finder.containers and finder.named_paths:
        finder.order_ambiguity = "the images in archives and Parquet files follow all other images"
    return finder


def _build_group(finder: ImageFinder) -> FileGroup:
    """Return one file for each distinct name in ``finder``, at the position of its first occurrence."""
    paths_by_name = dict(finder.named_paths)
    order_ambiguity = finder.order_ambiguity
    if len(paths_by_name) < len(finder.named_paths):
        name_counts = Counter(name for name, _ in finder.named_paths)
        repeated_names = [name for name, count in name_counts.items() if count > 1]
        finder.record_names("Images that are listed more than once, read once", repeated_names)
        order_ambiguity = order_ambiguity or f"{repeated_names[0]} is listed more than once"
    notes = [note for text, names in finder.names_by_note.items() for note in format_list_note(text, names)]
    listing = Listing(tuple(notes), order_ambiguity, tuple(finder.tables))
    return FileGroup([ImageFile(name, path, listing=listing) for name, path in paths_by_name.items()], finder.failures)


def _get_listings(files: Sequence[ImageFile]) -> list[Listing]:
    return list({id(file.listing): file.listing for file in files if file.listing}.values())
