"""Publishing the files of a run. The files of the previous run are backed up in ``previous-N``."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from torchsig.errors import InputError
from torchsig.outputs.atomic import (
    create_staging_directory,
    have_same_bytes,
    link_or_copy_file,
    replace_files,
    sync_file,
)
from torchsig.outputs.locks import check_directory_unlocked, lock_directory_for_job, lock_file_for_write
from torchsig.outputs.paths import find_unused_number

# The subdirectories in which other commands store scores beside a model.
SCORE_SUBDIRECTORIES = ("test", "val", "evaluate")
FAST_DEV_RUN_SUBDIRECTORY = "fast_dev_run"


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Lock ``directory``, and raise an ``InputError`` if a subdirectory or parent of the same run is locked."""
    subdirectory_names = (*SCORE_SUBDIRECTORIES, FAST_DEV_RUN_SUBDIRECTORY)
    with lock_directory_for_job(directory):
        # Each job checks after acquiring its lock, so at least one of two overlapping jobs detects the other.
        for name in subdirectory_names:
            check_directory_unlocked(directory / name)
        if directory.resolve().name in subdirectory_names:
            check_directory_unlocked(directory.resolve().parent)
        yield


class RunPublisher:
    """Replaces the run in ``directory``, which the caller has locked."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def _backup_number(self) -> int:
        return find_unused_number(self.directory, "previous-")

    @property
    def _backup_directory(self) -> Path:
        return self.directory / f"previous-{self._backup_number}"

    def back_up_file(self, path: Path, *, keep_original: bool) -> None:
        """Move ``path`` to the backup directory before the new run is complete, or copy it if ``keep_original``."""
        backup_path = self._backup_directory / path.name
        if keep_original:
            link_or_copy_file(path, backup_path)
        else:
            backup_path.parent.mkdir(exist_ok=True)
            path.rename(backup_path)
            print(f"Backed up {path} to {backup_path}")

    @contextmanager
    def publish_files(self, names: Sequence[str]) -> Iterator[Path]:
        """Yield an empty directory whose files replace ``names`` if the block succeeds. See ``replace_files``."""
        primary_path = self.directory / names[0]
        with lock_file_for_write(primary_path), create_staging_directory(primary_path) as staging_directory:
            yield staging_directory
            for staged_path in staging_directory.iterdir():
                sync_file(staged_path)
            # Storing the complete run in new-N until installation prevents data loss on a kill or an error.
            new_directory = self.directory / f"new-{find_unused_number(self.directory, 'new-')}"
            staging_directory.rename(new_directory)
            try:
                self._install_run(new_directory, names, staging_directory)
            except (OSError, InputError) as error:
                raise OSError(
                    f"Cannot replace the run in {self.directory}: {error}. The file may be open in another program. "
                    f"The new run is saved in {new_directory}."
                ) from error
            new_directory.rename(staging_directory / ".published")
            self._finish_backup(staging_directory)

    def _install_run(self, new_directory: Path, names: Sequence[str], staging_directory: Path) -> None:
        with ExitStack() as locks:
            for name in names[1:]:
                locks.enter_context(lock_file_for_write(self.directory / name))
            for path in new_directory.iterdir():
                link_or_copy_file(path, staging_directory / path.name)
            backup_paths = {name: self._backup_directory / name for name in names if (self.directory / name).exists()}
            try:
                replace_files(self.directory, names, staging_directory, backup_paths)
            finally:
                # A rollback leaves the backup directory empty.
                with suppress(OSError):
                    self._backup_directory.rmdir()

    def _finish_backup(self, staging_directory: Path) -> None:
        """Discard the backup if it duplicates the preceding backup, so that identical reruns use no more disk space."""
        backup_directory = self._backup_directory
        if not backup_directory.exists():
            return
        preceding_directory = self.directory / f"previous-{self._backup_number - 1}"
        if all(
            path.is_dir() or have_same_bytes(path, preceding_directory / path.relative_to(backup_directory))
            for path in backup_directory.rglob("*")
        ):
            backup_directory.rename(staging_directory / ".duplicate")
            backup_directory = preceding_directory
        print(f"Backed up the previous files of {self.directory} to {backup_directory}")
