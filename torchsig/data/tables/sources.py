"""Conversion of the ``labels``, ``metadata`` and ``groups`` arguments to tables that are joined to the images."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torchsig.data.storage.paths import create_path, open_local_copy
from torchsig.data.tables.cells import format_cell
from torchsig.data.tables.image_index import ImageIndex
from torchsig.data.tables.joining import JoinedTable, join_rows_by_name, join_rows_by_position
from torchsig.data.tables.reading import convert_dataframe
from torchsig.data.tables.table_files import join_table_file
from torchsig.errors import InputError


def is_table(source: Any) -> bool:
    """Return whether ``source`` is the path of a table or a DataFrame, as opposed to one value for each image."""
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def join_table(
    source: Any, table_name: str, image_index: ImageIndex, image_column: str | None, *, include_other_splits: bool
) -> JoinedTable:
    """Join a table to the images.

    Args:
        source: The path or URL of a table file, or a DataFrame.
        table_name: The name of a DataFrame in messages.
        image_index: The index of the image files by id, file name and path.
        image_column: The name of the column that names the images, or ``None`` to detect it.
        include_other_splits: Whether the file of a training split is read with the files of the other splits.
    """
    if not hasattr(source, "columns"):
        with open_local_copy(create_path(source)) as path:
            return join_table_file(path, image_index, image_column, include_other_splits=include_other_splits)
    if _is_indexed_by_integer_keys(source, image_index):
        source = source.reset_index(allow_duplicates=True)
    return join_rows_by_name(convert_dataframe(source, table_name), image_index, image_column)


def join_values(values: Any, column_name: str, image_index: ImageIndex) -> JoinedTable:
    """Join one value for each image, as a table with the column ``column_name``.

    A mapping or Series whose keys are image names is joined by name. Any other iterable is joined by position.
    """
    import pandas as pd

    table_name = f"the {column_name}s"
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(
            f"{column_name}s must have one value for each image, got {values!r:.80}. "
            f"To select a table column, use {column_name}_column."
        )
    raw_values = values.values() if isinstance(values, Mapping) else values
    python_values = [value.tolist() if hasattr(value, "tolist") else value for value in raw_values]
    if isinstance(values, Mapping | pd.Series) and _is_keyed_by_image_name(values, column_name, image_index):
        frame = pd.DataFrame({"image": list(values.keys()), column_name: python_values}, dtype=object)
        return join_rows_by_name(convert_dataframe(frame, table_name), image_index, "image")
    for value in python_values:
        if isinstance(value, list | tuple | dict):
            raise InputError(
                f"{column_name}s must have one scalar for each image, got the element {value!r:.80}. "
                "Pass a table as a DataFrame."
            )
    frame = pd.DataFrame({column_name: python_values}, dtype=object)
    return join_rows_by_position(convert_dataframe(frame, table_name), image_index)


def _is_keyed_by_image_name(values: Any, column_name: str, image_index: ImageIndex) -> bool:
    """Return whether the keys of the mapping or Series ``values`` are image names."""
    keys = list(values.keys())
    if any(isinstance(key, str) and image_index.is_image_name(key) for key in keys):
        return True
    if not image_index.is_in_memory:
        return False

    key_names = [format_cell(key) for key in keys]
    image_names = {file.name for file in image_index.files}
    has_all_names = image_names <= set(key_names)
    if image_index.has_positional_names:
        # The integer index of a shuffled Series is unrelated to the positions in a sequence of images.
        return has_all_names and (isinstance(values, Mapping) or isinstance(keys[0], str))

    is_sequence = not isinstance(values, Mapping) and not values.index.name and keys == list(range(len(image_names)))
    if not is_sequence:
        return not image_names.isdisjoint(key_names)
    if has_all_names:
        raise InputError(
            f"{column_name}s is a Series with the index 0 to {len(keys) - 1}, and the images have those keys in "
            "another order. Pass a dict to match by key, or a list to match by position."
        )
    return False


def _is_indexed_by_integer_keys(frame: Any, image_index: ImageIndex) -> bool:
    """Return whether ``frame`` has an unnamed integer index, other than row numbers, with every in-memory image."""
    if not image_index.is_in_memory or image_index.has_positional_names:
        return False
    if any(frame.index.names) or frame.index.dtype.kind not in "iu" or list(frame.index) == list(range(len(frame))):
        return False
    return {file.name for file in image_index.files} <= set(map(str, frame.index))
