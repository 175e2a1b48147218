"""Exclusive locks on outputs, among processes and threads.

The operating system releases a lock when its process exits, and filelock closes the lock in forked child processes.
A lock file is in the directory of its output, so all equivalent paths resolve to the same lock.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from torchsig.errors import InputError
from torchsig.outputs.paths import get_hidden_path

# A job lock lasts for the entire job, so a second job fails fast. A write lock is short-lived, so writers wait.
JOB_TIMEOUT_SECONDS = 0.25
WRITE_TIMEOUT_SECONDS = 120
_DIRECTORY_LOCK_NAME = ".torchsig-directory.lock"
_SHARD_LOCK_PREFIX = ".torchsig-shard-"


def lock_file_for_job(path: Path) -> AbstractContextManager[None]:
    """Lock the output file ``path``, so that a concurrent job with the same output raises ``InputError``."""
    return _acquire_lock(get_hidden_path(path, ".job.lock"), path, JOB_TIMEOUT_SECONDS)


def lock_directory_for_job(directory: Path) -> AbstractContextManager[None]:
    """Lock the output ``directory``, so that a concurrent job with the same output raises ``InputError``."""
    return _acquire_lock(directory / _DIRECTORY_LOCK_NAME, directory, JOB_TIMEOUT_SECONDS)


@contextmanager
def lock_directory_for_shard(directory: Path, shard_index: int, shard_count: int) -> Iterator[None]:
    """Lock one shard of ``directory``. Only jobs for other shards of the same ``shard_count`` may run concurrently."""
    prefix = f"{_SHARD_LOCK_PREFIX}{shard_count}-"
    with _acquire_lock(directory / f"{prefix}{shard_index}.lock", directory, JOB_TIMEOUT_SECONDS):
        for lock_path in directory.glob(f"{_SHARD_LOCK_PREFIX}*.lock"):
            if not lock_path.name.startswith(prefix):
                with _acquire_lock(lock_path, directory, JOB_TIMEOUT_SECONDS):
                    pass
        yield


def check_directory_unlocked(directory: Path) -> None:
    """Raise an ``InputError`` if a job has locked ``directory``."""
    if (directory / _DIRECTORY_LOCK_NAME).exists():
        with lock_directory_for_job(directory):
            pass


def lock_file_for_write(path: Path) -> AbstractContextManager[None]:
    """Serialize the writers of ``path``."""
    return _acquire_lock(get_hidden_path(path, ".write.lock"), path, WRITE_TIMEOUT_SECONDS)


@contextmanager
def _acquire_lock(lock_path: Path, output_path: Path, timeout: float) -> Iterator[None]:
    """Lock ``lock_path`` for the block. On exit, remove the lock file and any empty parent directory created here."""
    # The working directory may change while the lock is held.
    lock_path = lock_path.absolute()
    created_directories = list(takewhile(lambda directory: not directory.exists(), lock_path.parents))
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    # Other users of a shared directory must be able to open a lock file that a killed job left.
    lock = FileLock(lock_path, timeout=timeout, mode=0o666)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"Another job is writing {output_path}: the lock timed out after {timeout:g} s. "
            "Retry later, or use a different output path."
        ) from error
    try:
        yield
    finally:
        # A forked child process does not hold the lock.
        if lock.is_locked:
            # Unlinking before the release is safe, since filelock rejects an unlinked file. On Windows the unlink
            # fails, and the release deletes the file.
            with suppress(OSError):
                lock_path.unlink()
            lock.release()
            with suppress(OSError):
                for directory in created_directories:
                    directory.rmdir()
