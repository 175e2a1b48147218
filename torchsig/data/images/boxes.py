"""Bounding boxes of the regions in an image: the objects of a label image, or the tiles of a grid."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from torchsig.data.images.label_runs import LabelRuns
from torchsig.model.preprocess import Preprocess
from torchsig.model.resizing import MIN_IMAGE_SIZE
from torchsig.types import Array

# The minimum difference in pixels between the size of a box and the diameter of its object.
OBJECT_MARGIN = 2
# Box sizes have `2**_SIZE_MANTISSA_BITS` values per octave, which are at least `_MIN_SIZE_STEP` pixels apart.
_SIZE_MANTISSA_BITS = 2
_MIN_SIZE_STEP = 8


@dataclass(frozen=True)
class Boxes:
    """The bounding boxes of N regions. A box may extend beyond the image.

    Args:
        corners: The ``(N, 2)`` top and left coordinates.
        sizes: The ``(N, 2)`` heights and widths.
        ids: The ``(N,)`` value of each region's pixels in the label image or mask.
        columns: The ``(N,)`` table columns that identify the regions, by column name.
    """

    corners: Array
    sizes: Array
    ids: Array
    columns: dict[str, Array]

    def __len__(self) -> int:
        return len(self.ids)

    def get_window(self, index: int) -> tuple[slice, slice]:
        """Return the rows and columns of the box at ``index``, which must lie within the image."""
        top, left = self.corners[index]
        height, width = self.sizes[index]
        return np.s_[top : top + height, left : left + width]

    def get_columns(self, index: int) -> dict[str, float]:
        """Return the values of ``columns`` for the box at ``index``."""
        return {name: values[index].item() for name, values in self.columns.items()}

    def find_missing_indices(self, subset: Boxes) -> list[int]:
        """Return the indices of the regions that are not in ``subset``."""

        subset_keys = set(subset._list_keys())
        return [index for index, key in enumerate(self._list_keys()) if key not in subset_keys]

    def _list_keys(self) -> list[tuple[int, ...]]:
        """Return the identifier of each region, which is the id of an object or the corner of a tile."""
        keys = self.ids[:, None] if "object" in self.columns else self.corners
        return [tuple(key) for key in keys.tolist()]

    @classmethod
    def from_tile_grid(cls, height: int, width: int, tile_size: int, mask: Array | None) -> Self:
        """Create the tiles of a ``height`` × ``width`` image in row-major order, omitting those outside ``mask``.

        The last tile of each row and column is shifted inward, so that the tile lies entirely within the image.
        """
        left_offsets = _compute_tile_offsets(width, tile_size)
        selected_corners = []
        for top in _compute_tile_offsets(height, tile_size):
            for left in left_offsets:
                tile_window = np.s_[top : top + tile_size, left : left + tile_size]
                if mask is None or mask[tile_window].any():
                    selected_corners.append((top, left))
        corners = np.array(selected_corners, np.int64).reshape(-1, 2)
        tops = corners[:, 0]
        lefts = corners[:, 1]
        return cls(
            corners=corners,
            sizes=np.broadcast_to(np.minimum([height, width], tile_size), corners.shape),
            ids=np.ones(len(corners), bool),
            columns={"x": lefts, "y": tops},
        )

    @classmethod
    def from_label_image(cls, labels: Array) -> Self:
        """Create a centered square for each object in ``labels``, sorted by id, whose inscribed disk covers the object.

        A box depends only on the shape of its object. Sizes are rounded up to a few values, so that boxes can be
        batched.
        """
        runs = LabelRuns.from_label_image(labels).sort_by_id()
        is_first_run = np.diff(runs.ids, prepend=0) != 0
        offsets = np.flatnonzero(is_first_run)
        ids = runs.ids[offsets]
        object_indices = is_first_run.cumsum() - 1
        end_columns = runs.end_columns

        areas = np.add.reduceat(runs.lengths, offsets)
        centroid_y = np.add.reduceat(runs.rows * runs.lengths, offsets) / areas
        centroid_x = np.add.reduceat((runs.start_columns + end_columns) / 2 * runs.lengths, offsets) / areas

        center_y = (np.minimum.reduceat(runs.rows, offsets) + np.maximum.reduceat(runs.rows, offsets)) / 2
        center_x = (np.minimum.reduceat(runs.start_columns, offsets) + np.maximum.reduceat(end_columns, offsets)) / 2
        vertical_distances = runs.rows - center_y[object_indices]
        horizontal_distances = np.maximum(
            center_x[object_indices] - runs.start_columns, end_columns - center_x[object_indices]
        )
        radii = np.sqrt(np.maximum.reduceat(vertical_distances**2 + horizontal_distances**2, offsets))

        diameters = np.maximum(2 * radii + OBJECT_MARGIN, MIN_IMAGE_SIZE)
        size_steps = np.maximum(_MIN_SIZE_STEP, 2 ** (np.floor(np.log2(diameters)) - _SIZE_MANTISSA_BITS))
        box_sizes = (np.ceil(diameters / size_steps) * size_steps).astype(np.int64)[:, None]
        centers = np.ceil(np.stack([center_y, center_x], axis=1)).astype(np.int64)
        return cls(
            corners=centers - box_sizes // 2,
            sizes=box_sizes.repeat(2, axis=1),
            ids=ids,
            columns={"object": ids, "centroid_x": centroid_x, "centroid_y": centroid_y, "area": areas},
        )


def get_region_column_types(preprocess: Preprocess) -> dict[str, type]:
    """Return the type of each column in ``Boxes.columns`` for ``preprocess``, or ``{}`` for entire images."""
    if preprocess.regions == "objects":
        return {"object": int, "centroid_x": float, "centroid_y": float, "area": int}
    return {"x": int, "y": int} if preprocess.tile else {}


def format_region_name(image_name: str, columns: dict[str, float]) -> str:
    """Return a name such as ``a.tif (object 3)`` or ``a.tif (x 0, y 224)`` for a row of ``Boxes.columns``."""
    if "object" in columns:
        return f"{image_name} (object {columns['object']})"
    return f"{image_name} (x {columns['x']}, y {columns['y']})"


def _compute_tile_offsets(axis_length: int, tile_size: int) -> Array:
    max_offset = max(axis_length - tile_size, 0)
    return np.minimum(np.arange(0, axis_length, tile_size), max_offset)
