"""Checking that the object coordinates in a label table agree with its object ids."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchsig.data.tables.label_table import LabelTable
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.types import Array

# Programs differ in the origin and the rounding of coordinates by at most this many pixels.
_POSITION_TOLERANCE = 2.5
# Fewer points may match objects by chance, or fit any scale and offset.
_MIN_POINT_COUNT = 2
_MIN_FITTED_POINT_COUNT = 4
_MIN_SORTED_POINT_COUNT = 8
# The spellings of the horizontal and the vertical axis in the names of two columns. Numbers follow scikit-image's
# `centroid-1` and `centroid-0`, and ilastik's `Center of the object_0` and `Center of the object_1`.
_AXIS_PATTERNS = {"x": "y", "col(umn)?": "row", r"(?<=centroid[\W_])1": "0", r"(?<=object_)0": "1"}
_CENTER_PATTERN = re.compile("centroid|center|centre", re.IGNORECASE)


class Positions(NamedTuple):
    """Two columns that may hold coordinates, with their ``(row_count, 2)`` ``values``. An empty cell is NaN."""

    column_names: tuple[str, str]
    values: Array


class LocatedLabels(dict[int, str]):
    """The labels of one image by object id, with the table's ``positions`` and the row of each id in them."""

    def __init__(self, positions: list[Positions]) -> None:
        super().__init__()
        self.positions = positions
        self.rows_by_id: dict[int, int] = {}


def read_positions(table: LabelTable) -> list[Positions]:
    """Return each pair of columns whose names differ only in an axis, such as ``Center_X`` and ``Center_Y``."""
    # Importing pandas would slow down the command line's help.
    import pandas as pd

    positions = []
    for first_column, second_column in _find_coordinate_columns(table.header):
        values = [pd.to_numeric(table.get_column(column), errors="coerce") for column in (first_column, second_column)]
        positions.append(Positions((table.header[first_column], table.header[second_column]), np.stack(values, 1)))
    return positions


def check_centroids(labels: Mapping[int, Any], object_columns: dict[str, Array], image_name: str) -> None:
    """Raise ``InputError`` if the table's coordinates show that its ids refer to other objects.

    Args:
        labels: The labels of one image, as ``read_object_labels`` returns them.
        object_columns: The ``Boxes.columns`` of that image.
        image_name: The name of the image, for the message.
    """
    ids = object_columns["object"]
    if not (isinstance(labels, LocatedLabels) and labels.positions and len(ids)):
        return
    centroids = np.stack([object_columns["centroid_x"], object_columns["centroid_y"]], axis=1)
    object_radius = np.sqrt(np.median(object_columns["area"]) / np.pi)
    table_ids = np.array(list(labels.rows_by_id))
    rows = list(labels.rows_by_id.values())
    for positions in labels.positions:
        is_comparable = np.isin(table_ids, ids) & np.isfinite(positions.values[rows]).all(1)
        points = positions.values[rows][is_comparable]
        object_indices = np.searchsorted(ids, table_ids[is_comparable])
        is_center = bool(_CENTER_PATTERN.search(positions.column_names[0]))
        is_mismatched = _find_mismatched_points(points, centroids, object_indices, object_radius, is_center)
        if is_mismatched.any():
            point_index = int(is_mismatched.argmax())
            centroid_x, centroid_y = centroids[object_indices[point_index]]
            raise InputError(
                f"The columns {' and '.join(positions.column_names)} contradict the object ids in "
                f"{is_mismatched.sum():,} of {len(points):,} rows for {image_name}. "
                f"Object {ids[object_indices[point_index]]} is at "
                f"({points[point_index, 0]:g}, {points[point_index, 1]:g}) in the table, but has the centroid "
                f"({centroid_x:.1f}, {centroid_y:.1f}) in the label image. Pass the label images that the table "
                f"describes as {format_option('data.objects')}, or delete these columns to match by id alone."
            )


def _find_coordinate_columns(header: list[str]) -> Iterator[tuple[int, int]]:
    columns_by_name = {name.casefold(): column for column, name in enumerate(header)}
    for name, column in columns_by_name.items():
        for first_axis, second_axis in _AXIS_PATTERNS.items():
            for match in re.finditer(first_axis, name):
                second_name = name[: match.start()] + second_axis + name[match.end() :]
                if second_name in columns_by_name:
                    yield column, columns_by_name[second_name]


def _find_mismatched_points(
    points: Array, centroids: Array, object_indices: Array, object_radius: float, is_center: bool
) -> Array:
    """Return whether each of ``points`` contradicts the centroid at its element of ``object_indices``.

    The axes are swapped if that locates more objects. Unless ``is_center``, columns that locate no objects are ignored.
    """
    from scipy.spatial import KDTree

    is_mismatched = np.zeros(len(points), bool)
    if len(points) < _MIN_POINT_COUNT:
        return is_mismatched
    tree = KDTree(centroids)
    tolerance = max(_POSITION_TOLERANCE, object_radius / 2)

    def count_points_near_objects(candidate_points: Array) -> int:
        distances, _ = tree.query(candidate_points)
        return int(np.count_nonzero(distances <= tolerance))

    points = max(points, points[:, ::-1], key=count_points_near_objects)
    nearest_distances, _ = tree.query(points)
    expected_centroids = centroids[object_indices]
    is_near_object = nearest_distances <= tolerance
    if is_near_object.mean() > 0.5:
        expected_distances = np.linalg.norm(points - expected_centroids, axis=1)
        return np.asarray(is_near_object & (expected_distances > nearest_distances + 2 * _POSITION_TOLERANCE))
    if len(points) < _MIN_FITTED_POINT_COUNT:
        return is_mismatched
    # Coordinates in another unit equal the centroids up to a scale and an offset once each axis is sorted.
    sorted_residuals = _compute_affine_residuals(np.sort(points, axis=0), np.sort(expected_centroids, axis=0))
    if not is_center and (len(points) < _MIN_SORTED_POINT_COUNT or sorted_residuals.max() > 1):
        return is_mismatched
    is_mismatched = _compute_affine_residuals(points, expected_centroids) > max(_POSITION_TOLERANCE, object_radius)
    return np.asarray(is_mismatched & (is_mismatched.mean() > 0.5))


def _compute_affine_residuals(points: Array, targets: Array) -> Array:
    """Return the distance of each of ``targets`` from the least-squares affine function of ``points``."""
    design_matrix = np.column_stack([points - points.mean(0), np.ones(len(points))])
    coefficients, *_ = np.linalg.lstsq(design_matrix, targets)
    return np.asarray(np.linalg.norm(design_matrix @ coefficients - targets, axis=1))
