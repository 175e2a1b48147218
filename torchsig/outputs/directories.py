"""One interface to an output directory on a local disk or at an fsspec URL."""

import hashlib
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from torchsig.errors import InputError
from torchsig.outputs.atomic import overwrite_file_atomically
from torchsig.outputs.files import has_content
from torchsig.outputs.paths import StrPath, parse_local_path
from torchsig.outputs.urls import LOCAL_URL_PREFIX, convert_storage_errors, is_url, redact_urls, resolve_url


class OutputDirectory(ABC):
    """A directory, which need not exist. Its string form contains no credentials."""

    @abstractmethod
    def get_subdirectory(self, name: str) -> OutputDirectory:
        """Return the subdirectory ``name``."""

    @abstractmethod
    def format_path(self, name: str) -> str:
        """Return the path of the file ``name`` for a message."""

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the sorted names of the entries."""

    @abstractmethod
    def has_content(self, name: str) -> bool:
        """Return whether ``name`` is a file of at least one byte."""

    @abstractmethod
    def open_file(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Open the file ``name`` for reading."""

    @abstractmethod
    def write_file(self, name: str, content: bytes) -> None:
        """Create or replace the file ``name`` atomically, without a backup."""

    @abstractmethod
    def delete_file(self, name: str) -> None:
        """Delete the file ``name`` if it exists."""

    @abstractmethod
    def delete_if_empty(self) -> None:
        """Delete the directory unless it has entries."""

    @abstractmethod
    def stage_file(self, name: str) -> AbstractContextManager[Path]:
        """Yield the local path to which the caller applies ``publish_file`` in order to publish the file ``name``."""


@dataclass(frozen=True)
class LocalDirectory(OutputDirectory):
    """The directory at ``path``."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def get_subdirectory(self, name: str) -> LocalDirectory:
        return LocalDirectory(self.path / name)

    def format_path(self, name: str) -> str:
        return str(self.path / name)

    def list_names(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir()) if self.path.is_dir() else []

    def has_content(self, name: str) -> bool:
        return has_content(self.path / name)

    def open_file(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def write_file(self, name: str, content: bytes) -> None:
        with overwrite_file_atomically(self.path / name) as temporary_path:
            temporary_path.write_bytes(content)

    def delete_file(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def delete_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def stage_file(self, name: str) -> AbstractContextManager[Path]:
        return nullcontext(self.path / name)


@dataclass(frozen=True, repr=False)
class RemoteDirectory(OutputDirectory):
    """The directory at ``url``."""

    url: str

    def __str__(self) -> str:
        return redact_urls(self.url)

    def get_subdirectory(self, name: str) -> RemoteDirectory:
        return RemoteDirectory(self._get_url(name))

    def format_path(self, name: str) -> str:
        return redact_urls(self._get_url(name))

    def list_names(self) -> list[str]:
        entry_paths = []
        # `exists` and `isfile` are unsuitable, because they return False for a network error too.
        with self._resolve_path("") as (file_system, path), suppress(FileNotFoundError):
            file_system.invalidate_cache()
            entry_paths = file_system.ls(path, detail=False)
        return sorted(entry_path.rstrip("/").rpartition("/")[2] for entry_path in entry_paths)

    def has_content(self, name: str) -> bool:
        with self._resolve_path(name) as (file_system, path), suppress(FileNotFoundError):
            file_system.invalidate_cache()
            status = file_system.info(path)
            return bool(status["type"] == "file" and status["size"])
        return False

    @contextmanager
    def open_file(self, name: str) -> Iterator[BinaryIO]:
        with self._resolve_path(name) as (file_system, path), file_system.open(path, "rb") as stream:
            yield stream

    def write_file(self, name: str, content: bytes) -> None:
        with self._replace_file(name) as (file_system, temporary_path):
            file_system.pipe_file(temporary_path, content)

    def delete_file(self, name: str) -> None:
        with self._resolve_path(name) as (file_system, path), suppress(FileNotFoundError):
            file_system.rm_file(path)

    def delete_if_empty(self) -> None:
        # An object store has no directories, and raises an error for an empty prefix.
        with suppress(InputError), self._resolve_path("") as (file_system, path):
            if not file_system.ls(path):
                file_system.rmdir(path)

    @contextmanager
    def stage_file(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as staging_directory:
            staged_path = Path(staging_directory, name)
            yield staged_path
            self._publish_files(staged_path)

    def _publish_files(self, staged_path: Path) -> None:
        """Upload ``staged_path`` and its sidecar files, in the order of ``replace_files`` and with the same backups."""
        name = staged_path.name
        sidecar_names = [path.name for path in staged_path.parent.iterdir() if path != staged_path]
        existing_names = [file_name for file_name in (name, *sidecar_names) if self.has_content(file_name)]
        if not all(self._has_same_bytes(staged_path.with_name(file_name)) for file_name in existing_names):
            self._back_up_files(existing_names, staged_path.stem)
            for file_name in set(existing_names) - {name}:
                self.delete_file(file_name)
        for file_name in (name, *sidecar_names):
            with self._replace_file(file_name) as (file_system, temporary_path):
                file_system.put_file(str(staged_path.with_name(file_name)), temporary_path)

    def _has_same_bytes(self, local_path: Path) -> bool:
        with self.open_file(local_path.name) as remote_stream, local_path.open("rb") as local_stream:
            streams: list[Any] = [remote_stream, local_stream]
            remote_digest, local_digest = [hashlib.file_digest(stream, "sha256").digest() for stream in streams]
        return remote_digest == local_digest

    def _back_up_files(self, names: list[str], stem: str) -> None:
        used_names = set(self.list_names())
        for number in count(1):
            backup_names = {name: f"{stem}.previous-{number}{name.removeprefix(stem)}" for name in names}
            if used_names.isdisjoint(backup_names.values()):
                break
        for name, backup_name in backup_names.items():
            with (
                self.open_file(name) as source,
                self._replace_file(backup_name) as (file_system, temporary_path),
                file_system.open(temporary_path, "wb") as destination,
            ):
                shutil.copyfileobj(source, destination)
        print(f"Backed up {self.format_path(names[0])} to {self.format_path(backup_names[names[0]])}")

    @contextmanager
    def _replace_file(self, name: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and a temporary path, which is renamed to ``name`` if the block succeeds."""
        with self._resolve_path(name) as (file_system, path):
            parent_path = path.rpartition("/")[0]
            temporary_path = f"{parent_path}/.torchsig-{uuid.uuid4().hex}.tmp"
            # A user of an object store may have no permission for the bucket, only for the prefix.
            with suppress(PermissionError):
                file_system.makedirs(parent_path, exist_ok=True)
            yield file_system, temporary_path
            file_system.mv(temporary_path, path)

    @contextmanager
    def _resolve_path(self, name: str) -> Iterator[tuple[Any, str]]:
        with convert_storage_errors(self.url, f"Cannot access {self.format_path(name)}: "):
            file_system, directory_path = resolve_url(self.url)
            yield file_system, f"{directory_path.rstrip('/')}/{name}" if name else directory_path

    def _get_url(self, name: str) -> str:
        base_url, separator, query = self.url.partition("?")
        return f"{base_url.removesuffix('/')}/{name}{separator}{query}"


def open_directory(location: StrPath, parameter_name: str = "output") -> OutputDirectory:
    """Return the directory at ``location``, which is a local path or a URL as a string."""
    if isinstance(location, str) and is_url(location):
        if not location.startswith(LOCAL_URL_PREFIX):
            return RemoteDirectory(location)
        _, location = resolve_url(location)
    return LocalDirectory(parse_local_path(location, parameter_name))


def split_location(location: StrPath, parameter_name: str = "output") -> tuple[OutputDirectory, str]:
    """Return the parent directory of ``location``, and the last component of ``location``."""
    match open_directory(location, parameter_name):
        case LocalDirectory(path):
            return LocalDirectory(path.parent), path.name
        case _:
            base_url, separator, query = str(location).partition("?")
            scheme, _, path_text = base_url.rpartition("://")
            parent_path, _, name = path_text.rstrip("/").rpartition("/")
            return RemoteDirectory(f"{scheme}://{parent_path}{separator}{query}"), name
