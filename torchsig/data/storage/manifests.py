"""Manifests: text, CSV and Parquet files that list the paths or URLs of images."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchsig.data.decode import UnreadableImageError
from torchsig.data.notes import format_truncated_list
from torchsig.data.storage.paths import RemoteFile, StoredPath, get_display_path, get_stored_file, open_local_copy
from torchsig.data.storage.references import Reference, get_reference_names
from torchsig.data.storage.suffixes import CONTAINER_SUFFIXES, has_suffix, split_suffix
from torchsig.data.text import read_text
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.outputs.urls import is_url, redact_urls

_SAMPLE_ROW_COUNT = 100
_DELIMITERS = ",\t;|"


class Manifest(NamedTuple):
    """The ``names`` and ``references`` of the entries, and a DataFrame of any other columns beside ``image``."""

    names: list[str]
    references: list[Reference]
    table: Any = None


def read_manifest(path: Path, image_column: str | None) -> Manifest | None:
    """Read the manifest ``path``. Return None for a Parquet file that contains the images themselves."""
    table = None
    if has_suffix(path.name, ".txt"):
        entries = [line.strip().strip('"') for line in _read_text(path).splitlines()]
        entries = [entry for entry in entries if entry]
    else:
        table = _read_table(path, image_column)
        if table is None:
            return None
        column_name = _select_path_column(path, table, image_column)
        cells = table[column_name].fillna("").astype(str).str.strip()
        entries = cells[cells != ""].tolist()
        table = table[cells != ""].drop(columns=[column_name, "image"], errors="ignore")
    entries = [entry if "://" in entry else entry.replace("\\", "/") for entry in entries]
    url_names = iter(get_reference_names([entry for entry in entries if is_url(entry)]))
    names = [next(url_names) if is_url(entry) else entry for entry in entries]
    resolve_entry = _build_resolver(path, [entry for entry in entries if not is_url(entry)])
    references = [entry if is_url(entry) else resolve_entry(entry) for entry in entries]
    if table is None or table.columns.empty:
        return Manifest(names, references)
    return Manifest(names, references, table.assign(image=names))


def _read_text(path: Path) -> str:
    with open_local_copy(path) as local_path:
        return read_text(local_path)


def _read_table(path: Path, image_column: str | None) -> Any:
    import pandas as pd

    from torchsig.data.storage.parquet_images import read_parquet_manifest

    if has_suffix(path.name, ".parquet"):
        try:
            return read_parquet_manifest(get_stored_file(path), path, image_column)
        except UnreadableImageError as error:
            raise InputError(f"Cannot read {get_display_path(path)}: {error}") from None
    text = _read_text(path)
    first_line, _, _ = text.partition("\n")
    delimiter = max(_DELIMITERS, key=Counter(first_line).__getitem__)
    has_header = not any(_is_image_path(cell.strip('" ')) for cell in first_line.split(delimiter))
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            header=0 if has_header else None,
            dtype=str,
            na_filter=False,
            index_col=False,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(f"Cannot read {get_display_path(path)} as a table: {error}") from error
    return table if has_header else table.rename(columns=lambda index: f"column {index + 1}")


def _select_path_column(path: Path, table: Any, image_column: str | None) -> str:
    if image_column is not None and image_column in table:
        return image_column
    sample = table.head(_SAMPLE_ROW_COUNT)
    candidates = _find_matching_columns(sample, _is_image_path) or _find_matching_columns(sample, is_url)
    if len(candidates) == 1:
        return str(candidates[0])
    problem = "several columns of image paths" if candidates else "no column of image paths"
    raise InputError(
        f"{get_display_path(path)} has {problem}: {format_truncated_list(candidates or list(table))}. "
        f"Set {format_option('data.image_column')}, or pass the directory of the images as "
        f"{format_option('data.root')}."
    )


def _find_matching_columns(table: Any, predicate: Callable[[str], bool]) -> list[Any]:
    """Return the names of the columns of ``table`` in which most cells satisfy ``predicate``."""
    return [name for name in table if sum(predicate(str(cell)) for cell in table[name]) > len(table) / 2]


def _is_image_path(text: str) -> bool:
    text = redact_urls(text)
    return bool(split_suffix(text).suffix) or has_suffix(text, CONTAINER_SUFFIXES)


def _build_resolver(manifest_path: Path, names: Sequence[str]) -> Callable[[str], Reference]:
    """Return a function that locates each of the ``names``, which are relative to the manifest unless absolute."""
    if isinstance(manifest_path, StoredPath) and isinstance(remote_file := manifest_path.location, RemoteFile):
        directory_path = get_display_path(manifest_path).rpartition("/")[0]
        return lambda name: StoredPath(f"{directory_path}/{name}", remote_file.get_sibling(name))
    base_directory = _find_base_directory(manifest_path, names) if names else Path()
    return base_directory.joinpath


def _find_base_directory(manifest_path: Path, names: Sequence[str]) -> Path:
    """Return the parent of ``manifest_path`` or the working directory, whichever contains any of ``names``."""
    for directory in (manifest_path.parent, Path()):
        if any((directory / name).exists() for name in names):
            return directory
    raise InputError(
        f"None of the paths in {manifest_path} exists: {format_truncated_list(names)}. For paths relative to another "
        f"directory, pass that directory as {format_option('data.root')} and the list file as "
        f"{format_option('data.labels')}."
    )
