"""Atomic replacement of a file, and of a group of files that belong together. The caller excludes other writers."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchsig.outputs.paths import get_hidden_path


@contextmanager
def overwrite_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path``, without a backup, if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_hidden_path(path, ".tmp")
    temporary_path.unlink(missing_ok=True)
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory beside ``path`` in which to write its replacement, and remove it on exit."""
    staging_directory = get_hidden_path(path, ".staging")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def replace_files(
    directory: Path, file_names: Sequence[str], staging_directory: Path, backup_paths: Mapping[str, Path]
) -> None:
    """Replace the files ``file_names`` in ``directory`` from ``staging_directory``, and roll back on an exception.

    The first name is the primary file, which is never absent. Secondary files are removed before the primary file is
    replaced and added afterwards, so a killed process never leaves old and new files together. The backups are
    complete before any file is removed.

    Args:
        backup_paths: An unused path for each existing file that must be backed up.
    """
    with ExitStack() as rollback:
        # In this order, the rollback restores the primary file first.
        for file_name in reversed(file_names):
            if file_name in backup_paths:
                link_or_copy_file(directory / file_name, backup_paths[file_name])
                rollback.callback(_restore_backup, backup_paths[file_name], directory / file_name)
        for index, file_name in enumerate(file_names[1:]):
            path = directory / file_name
            if path.exists() and not have_same_bytes(path, staging_directory / file_name):
                path.rename(staging_directory / f".removed-{index}")
        for file_name in file_names:
            if (staging_directory / file_name).exists():
                (staging_directory / file_name).replace(directory / file_name)
                if file_name != file_names[0] or file_name not in backup_paths:
                    rollback.callback((directory / file_name).unlink)
        rollback.pop_all()


def _restore_backup(backup_path: Path, path: Path) -> None:
    if have_same_bytes(backup_path, path):
        backup_path.unlink()
    else:
        backup_path.replace(path)


def link_or_copy_file(source: Path, destination: Path) -> None:
    """Create ``destination`` as a hard link to ``source``, or as a copy where the file system has no hard links."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except FileExistsError:
        raise
    except OSError:
        with overwrite_file_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)


def sync_file(path: Path) -> None:
    """Flush ``path`` to the disk, so that a power failure after a rename cannot leave it truncated."""
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())


def have_same_bytes(first_path: Path, second_path: Path) -> bool:
    """Return whether both paths are regular files with equal contents."""
    if not (first_path.is_file() and second_path.is_file()) or first_path.stat().st_size != second_path.stat().st_size:
        return False
    # filecmp is unsuitable, because it caches results by modification time.
    with first_path.open("rb") as first_file, second_path.open("rb") as second_file:
        first_hash = hashlib.file_digest(first_file, "sha256")
        second_hash = hashlib.file_digest(second_file, "sha256")
    return first_hash.digest() == second_hash.digest()
