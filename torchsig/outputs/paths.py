"""Validation of output paths, and the names of the files that are derived from them."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from torchsig.errors import InputError
from torchsig.outputs.urls import is_url, redact_urls

type StrPath = str | os.PathLike[str]

_NAME_HASH_LENGTH = 32


def parse_local_path(path: StrPath, parameter_name: str = "output") -> Path:
    """Return ``path`` with ``~`` expanded. For a URL, raise an ``InputError`` that names ``parameter_name``."""
    if is_url(path):
        url = path if isinstance(path, str) else os.fspath(path).replace(":/", "://")
        raise InputError(f"{parameter_name} must be a local path, got the URL {redact_urls(url)}.")
    return Path(path).expanduser()


def parse_output_file(path: StrPath, suffixes: Sequence[str] = (), parameter_name: str = "output") -> Path:
    """Return ``path`` as a local path for a regular file. Its suffix must be in ``suffixes``, unless that is empty."""
    local_path = parse_local_path(path, parameter_name)
    if suffixes and local_path.suffix.lower() not in suffixes:
        raise InputError(f"{parameter_name} must be a file whose name ends in {', '.join(suffixes)}, got {local_path}.")
    if local_path.exists() and not local_path.is_file():
        raise InputError(f"Cannot write {local_path}: the path exists and is not a regular file.")
    return local_path


def check_not_inputs(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise an ``InputError`` if any of ``output_paths`` has the same device and inode as any of ``input_paths``."""
    existing_outputs = {}
    for output_path in output_paths:
        file_id = _get_file_id(output_path)
        if file_id is not None:
            existing_outputs[file_id] = output_path
    if not existing_outputs:
        return
    for input_path in input_paths:
        file_id = _get_file_id(input_path)
        if file_id in existing_outputs:
            raise InputError(
                f"The output {existing_outputs[file_id]} is an input of this command. Use a different output path."
            )


def _get_file_id(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def get_hidden_path(path: Path, suffix: str) -> Path:
    """Return the sibling of ``path`` that is reserved for its lock or its temporary data.

    The name is deterministic, so the next writer removes a killed writer's stale files without a directory scan.
    """
    name_hash = hashlib.sha256(os.fsencode(path.name.casefold())).hexdigest()[:_NAME_HASH_LENGTH]
    return path.with_name(f".torchsig-{name_hash}{suffix}")


def find_unused_number(directory: Path, prefix: str, suffixes: Sequence[str] = ("",)) -> int:
    """Return the lowest N from 1 for which ``directory`` has no entry ``{prefix}{N}{suffix}`` with any suffix."""
    number = 1
    while any(os.path.lexists(directory / f"{prefix}{number}{suffix}") for suffix in suffixes):
        number += 1
    return number
