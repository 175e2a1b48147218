"""Publishing one output file. A replaced file with different content is backed up as ``NAME.previous-N.SUFFIX``."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torchsig.outputs.atomic import create_staging_directory, have_same_bytes, replace_files, sync_file
from torchsig.outputs.locks import lock_file_for_write
from torchsig.outputs.paths import find_unused_number, parse_output_file


@contextmanager
def publish_file(path: Path, sidecar_suffixes: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a temporary path with the name of ``path``, which becomes ``path`` if the block succeeds.

    An existing file is backed up unless it is empty or byte-identical to the new file.

    Args:
        sidecar_suffixes: The suffixes appended to ``path.name`` to form sidecar file names. The block may write
            sidecar files beside the temporary path. Existing sidecar files are backed up together with ``path``.
    """
    directory = parse_output_file(path).parent
    file_names = [path.name, *(path.name + suffix for suffix in sidecar_suffixes)]
    with lock_file_for_write(path), create_staging_directory(path) as staging_directory:
        yield staging_directory / path.name
        for staged_path in staging_directory.iterdir():
            sync_file(staged_path)
        # An empty file at ``path`` is a placeholder, such as one from tempfile.
        existing_names = [path.name] if has_content(path) else []
        existing_names += [name for name in file_names[1:] if parse_output_file(directory / name).exists()]
        backup_paths = {}
        if all(have_same_bytes(directory / name, staging_directory / name) for name in existing_names):
            # Identical files are not replaced.
            file_names = [name for name in file_names if name not in existing_names]
        else:
            prefix = f"{path.stem}.previous-"
            suffixes = {name: name.removeprefix(path.stem) for name in file_names}
            backup_number = find_unused_number(directory, prefix, list(suffixes.values()))
            backup_paths = {name: directory / f"{prefix}{backup_number}{suffixes[name]}" for name in existing_names}
        replace_files(directory, file_names, staging_directory, backup_paths)
    if backup_paths:
        replaced_name = existing_names[0]
        print(f"Backed up {directory / replaced_name} to {backup_paths[replaced_name]}")


def has_content(path: Path) -> bool:
    """Return whether ``path`` is a file of at least one byte."""
    return path.is_file() and path.stat().st_size > 0
