"""Paths of files that are at a URL or inside another file. They hold no connection, so they are fork-safe."""

import io
import os
import posixpath
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.companions import AUXILIARY_METADATA_SUFFIX, get_sidecar_names
from torchsig.data.storage.blocks import get_block
from torchsig.data.storage.suffixes import TIFF_SUFFIXES, has_suffix
from torchsig.errors import InputError
from torchsig.outputs.urls import LOCAL_URL_PREFIX, convert_storage_errors, is_url, redact_urls, resolve_url

MAX_REMOTE_FILE_BYTES = 2 * 10**9
# A block of this size, which is one request, contains several consecutive members of an archive.
_REMOTE_BLOCK_BYTES = 1 << 20
_READAHEAD_BYTES = 1 << 23
# The fields of an fsspec status that change with the content, for S3, GCS, Azure, HTTP and file servers.
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")


class Location(ABC):
    """The source of the bytes of a file."""

    __slots__ = ()

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Return the content, or raise ``UnreadableImageError``."""

    @abstractmethod
    def get_version(self) -> str:
        """Return text that changes whenever the content does, or ``""`` if there is none."""


class StoredPath(Path):
    """A path that only identifies a file, whose content is read from ``location``.

    Args:
        text: The path or the URL for names and messages, without credentials.
        location: The source of the content.
        siblings: The listed files that a TIFF file may refer to, by their ``text``. If None, ``location`` is a
            ``RemoteFile`` whose directory was not listed.
    """

    __slots__ = ("location", "siblings", "text")

    def __init__(self, text: str, location: Location, siblings: Mapping[str, Location] | None = None) -> None:
        super().__init__(text)
        self.text = text
        self.location = location
        self.siblings = siblings

    def __reduce__(self) -> tuple[Any, ...]:
        # An OME file may refer to any sibling.
        if not self.siblings or ".ome." in self.name.lower():
            return StoredPath, (self.text, self.location, self.siblings)
        # The table of all siblings would make each task of an executor as large as the entire listing.
        texts = [self._get_sibling_text(name) for name in get_sidecar_names(self.name).values()]
        sidecars = {text: self.siblings[text] for text in texts if text in self.siblings}
        return StoredPath, (self.text, self.location, sidecars)

    def with_segments(self, *segments: Any) -> Any:
        return Path(*segments)

    def with_name(self, name: str) -> Any:
        text = self._get_sibling_text(name)
        if self.siblings is None and isinstance(self.location, RemoteFile):
            return StoredPath(text, self.location.get_sibling(name))
        return StoredPath(text, (self.siblings or {}).get(text, _MissingFile()), self.siblings)

    def read_bytes(self) -> bytes:
        return self.location.read_bytes()

    def open(self, *arguments: Any, **options: Any) -> Any:
        return io.BytesIO(self.read_bytes())

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return not isinstance(self.location, _MissingFile)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self.siblings is None and isinstance(self.location, RemoteFile):
            return self.location.exists()
        return self.exists()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return False

    def _get_sibling_text(self, name: str) -> str:
        return f"{self.text.rpartition('/')[0]}/{name}"


class _MissingFile(Location):
    def read_bytes(self) -> bytes:
        raise UnreadableImageError("no such file or directory")

    def get_version(self) -> str:
        return ""


class ContainerContents(NamedTuple):
    """The images in an archive or a Parquet file.

    Attributes:
        paths: The path of each image, by its name within the container.
        table: A DataFrame with those names in the column ``image`` and their labels in other columns, or None.
        failures: The reason why an entry cannot be read, by name. The name of the container itself is ``""``.
    """

    paths: dict[str, Path]
    table: Any
    failures: dict[str, str]


class StoredFile(Location):
    """A file with random access, such as a container."""

    __slots__ = ()

    @abstractmethod
    def open_stream(self) -> AbstractContextManager[BinaryIO]:
        """Open the file. Any error in the context raises ``UnreadableImageError``."""

    @abstractmethod
    def read_range(self, offset: int, size: int) -> bytes:
        """Return ``size`` bytes from ``offset``, or fewer at the end of the file."""

    def read_bytes(self) -> bytes:
        with self.open_stream() as stream:
            return stream.read()


@dataclass(frozen=True, slots=True)
class LocalFile(StoredFile):
    """The file at the absolute ``path``, which had ``status_fields`` when it was listed."""

    path: Path
    status_fields: tuple[int, int]
    version: str

    @contextmanager
    def open_stream(self) -> Iterator[BinaryIO]:
        with convert_storage_errors("", error_type=UnreadableImageError), self.path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            # The offsets of the listing would select other bytes.
            if (status.st_size, status.st_mtime_ns) != self.status_fields:
                raise UnreadableImageError(f"{self.path.name} changed during the run")
            yield stream

    def read_range(self, offset: int, size: int) -> bytes:
        with self.open_stream() as stream:
            stream.seek(offset)
            return stream.read(size)

    def get_version(self) -> str:
        return self.version


@dataclass(frozen=True, slots=True)
class RemoteFile(StoredFile):
    """A file in the file system of ``url``.

    Attributes:
        url: A URL, with any credentials.
        path: The path within the file system, or None for the file at ``url``.
        size: The size in bytes, if it is known.
        version: The result of ``get_version``.
        cache_id: Distinguishes the cached blocks of two listings of a file that has no version.
    """

    url: str = field(repr=False)
    path: str | None = field(default=None, repr=False)
    size: int | None = None
    version: str = field(default="", repr=False)
    cache_id: str = ""

    @classmethod
    def from_status(cls, url: str, path: str, status: Mapping[str, Any]) -> Self:
        """Return the file ``path`` with the size and the version in the fsspec ``status``."""
        size = status.get("size")
        version = next((f"{path} {size} {status[name]}" for name in _VERSION_FIELDS if status.get(name)), "")
        return cls(url, path, size, version)

    def fetch_status(self) -> RemoteFile:
        """Return this file with its current size and version."""
        with self._resolve_path() as (file_system, path):
            file_system.invalidate_cache()
            file = RemoteFile.from_status(self.url, path, file_system.info(path))
        return file if file.version else replace(file, cache_id=uuid.uuid4().hex)

    def exists(self) -> bool:
        """Return whether this file exists, which requires a request."""
        with self._resolve_path() as (file_system, path):
            return bool(file_system.exists(path))

    def get_sibling(self, name: str) -> RemoteFile:
        """Return the file at the path ``name``, relative to the directory of this file."""
        with self._resolve_path() as (_, path):
            scheme, separator, scheme_path = path.partition("?")[0].rpartition("://")
        sibling_path = posixpath.normpath(posixpath.join(posixpath.dirname(scheme_path), name))
        return RemoteFile(self.url, scheme + separator + sibling_path)

    @contextmanager
    def open_stream(self) -> Iterator[BinaryIO]:
        with (
            self._resolve_path() as (file_system, path),
            file_system.open(path, "rb", block_size=_READAHEAD_BYTES) as stream,
        ):
            yield stream

    def read_bytes(self) -> bytes:
        check_size(self.size or 0, MAX_REMOTE_FILE_BYTES, "the file")
        with self._resolve_path() as (file_system, path):
            return bytes(file_system.cat_file(path))

    def read_range(self, offset: int, size: int) -> bytes:
        if size >= _REMOTE_BLOCK_BYTES:
            return self._fetch_range(offset, size)
        first_offset = offset - offset % _REMOTE_BLOCK_BYTES
        start = offset - first_offset
        stop = start + size
        slices = []
        for block_start in range(0, stop, _REMOTE_BLOCK_BYTES):
            fetch_block = partial(self._fetch_range, first_offset + block_start, _REMOTE_BLOCK_BYTES)
            block = get_block((self, first_offset + block_start), fetch_block, len)
            slices.append(block[max(start - block_start, 0) : stop - block_start])
        return b"".join(slices)

    def get_version(self) -> str:
        return self.version

    def _fetch_range(self, offset: int, size: int) -> bytes:
        stop = offset + size if self.size is None else min(offset + size, self.size)
        if stop <= offset:
            return b""
        with self._resolve_path() as (file_system, path):
            content = bytes(file_system.cat_file(path, start=offset, end=stop))
        # An HTTP server without range requests returns the entire file.
        return content[offset:stop] if len(content) > stop - offset else content

    @contextmanager
    def _resolve_path(self) -> Iterator[tuple[Any, str]]:
        with convert_storage_errors(self.url, error_type=UnreadableImageError):
            file_system, url_path = resolve_url(self.url)
            yield file_system, self.path or url_path


def create_path(reference: str | os.PathLike[str]) -> Path:
    """Return the path of the local file or the URL ``reference``, without accessing it."""
    if isinstance(reference, StoredPath):
        return reference
    if not is_url(reference):
        return Path(reference).expanduser()
    if str(reference).startswith(LOCAL_URL_PREFIX):
        _, local_path = resolve_url(str(reference))
        return Path(local_path)
    if not isinstance(reference, str):
        url = redact_urls(os.fspath(reference).replace(":/", "://"))
        raise InputError(f"A URL must be a string, got a {type(reference).__name__} for {url}.")
    return StoredPath(redact_urls(reference), RemoteFile(reference))


def get_stored_file(path: Path) -> StoredFile:
    """Return the current version of the container at ``path``, or raise ``UnreadableImageError``."""
    if isinstance(path, StoredPath) and isinstance(path.location, RemoteFile):
        return path.location.fetch_status()
    with convert_storage_errors("", error_type=UnreadableImageError):
        status = path.stat()
    return LocalFile(path.absolute(), (status.st_size, status.st_mtime_ns), _format_local_version(status))


def get_display_path(path: Path) -> str:
    """Return ``path`` for a name or a message. A URL keeps its double slash."""
    return path.text if isinstance(path, StoredPath) else path.as_posix()


def make_absolute(path: Path) -> Path:
    """Return a path to the same file that does not depend on the working directory."""
    return path if isinstance(path, StoredPath) else path.absolute()


def get_path_version(path: Path) -> str:
    """Return text that changes whenever the file at ``path`` does, or ``""`` if there is none."""
    is_unlisted_url = isinstance(path, StoredPath) and path.siblings is None
    sidecar_names = []
    if has_suffix(path.name, TIFF_SUFFIXES):
        sidecar_names = list(get_sidecar_names(path.name).values())
    elif has_suffix(path.name, (".png", ".jp2")) and not is_unlisted_url:
        # The sidecar of an unlisted URL has no version, so including it would download the image in every rerun.
        sidecar_names = [path.name + AUXILIARY_METADATA_SUFFIX]
    sidecar_paths = [sidecar_path for sidecar_path in map(path.with_name, sidecar_names) if sidecar_path.exists()]
    versions = [_get_file_version(file_path) for file_path in (path, *sidecar_paths)]
    return " ".join(versions) if all(versions) else ""


@contextmanager
def open_local_copy(path: Path) -> Iterator[Path]:
    """Yield ``path``, or for a ``StoredPath`` a temporary file with the same name and content."""
    if not isinstance(path, StoredPath):
        yield path
        return
    try:
        content = path.read_bytes()
    except UnreadableImageError as error:
        raise InputError(f"Cannot read {path.text}: {error}") from None
    with tempfile.TemporaryDirectory() as directory:
        local_path = Path(directory, path.name)
        local_path.write_bytes(content)
        yield local_path


def check_size(byte_count: int, max_bytes: int, subject: str) -> None:
    """Raise ``UnreadableImageError`` if ``byte_count``, the size of ``subject``, exceeds ``max_bytes``."""
    if byte_count > max_bytes:
        raise UnreadableImageError(f"{subject} exceeds the limit of {max_bytes // 10**6:,} MB")


def _get_file_version(path: Path) -> str:
    return path.location.get_version() if isinstance(path, StoredPath) else _format_local_version(path.stat())


def _format_local_version(status: os.stat_result) -> str:
    # Two files that are written within one clock tick may differ only in their inode.
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
