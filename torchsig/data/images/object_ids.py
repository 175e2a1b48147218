"""Deciding which pixels of a label image form one object."""

from typing import NamedTuple

import numpy as np

from torchsig.data.decode import UnreadableImageError
from torchsig.data.images.label_runs import LabelRuns
from torchsig.data.images.mask_binarization import binarize_mask
from torchsig.data.images.mask_planes import UINT8_MAX, MaskPlane, get_border_lines
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.types import Array

_COMPONENTS_NOTE = "Masks without object ids, split into connected components"
# The maximum ids of 8 and 16 bits, after which a counter wraps around to 0.
_OVERFLOW_IDS = (255, 65535)
# Filtering, as of objects at the border, may have deleted up to this many of the ids before an overflow.
_MAX_DELETED_ID_COUNT = 16
# A component with less than this fraction of the area of its id's largest component is not a separate object.
_MIN_COMPONENT_AREA_FRACTION = 0.1
# Occlusion may separate the components of an object. More distant components per id than this are separate objects.
_MAX_DISTANT_COMPONENTS_PER_ID = 0.1
# If a label image has zeros, another id is a possible background only if it covers this fraction of the border.
_MIN_BACKGROUND_BORDER_FRACTION = 0.9
# The pixels of a soft mask's interior reach this fraction of its maximum, unlike the ids of a label image.
_PLATEAU_FRACTION = 0.9


class ObjectLabels(NamedTuple):
    """The ``(H, W)`` id ``values``, in which 0 is the background, and a ``note`` if they are not the stored values."""

    values: Array
    note: str | None = None


def read_object_ids(plane: MaskPlane, preprocess: Preprocess) -> ObjectLabels:
    """Return the stored ids of ``plane``, or the connected components of a mask that has no ids.

    Raises:
        UnreadableImageError: If the ids are invalid, or if no option is set and an id may denote several objects.
    """
    values = plane.values
    if preprocess.mask_value is not None or preprocess.mask_threshold is not None:
        is_inside = binarize_mask(plane, preprocess)
        if preprocess.object_ids == "stored":
            return ObjectLabels(_validate_ids(np.where(is_inside, values, 0)))
        return ObjectLabels(_label_components(is_inside))
    if plane.image.is_lossy and preprocess.object_ids != "connected":
        raise UnreadableImageError(
            "lossy compression alters object ids; save label images as PNG or TIFF, or pass "
            f"{format_option('data.object_ids', 'connected')} for a binary mask"
        )
    if preprocess.object_ids == "stored":
        return ObjectLabels(_validate_ids(values))
    if plane.is_continuous:
        if preprocess.object_ids is None:
            _check_soft_mask(plane)
        return ObjectLabels(_label_components(binarize_mask(plane, preprocess)), _COMPONENTS_NOTE)
    if plane.is_opaque is not None and not values.any():
        values = plane.is_opaque
    _validate_ids(values)
    if preprocess.object_ids == "connected":
        return ObjectLabels(_label_components(values))

    _check_background_id(values)
    max_id = values.max()
    if plane.is_binary and (max_id == 1 or max_id > UINT8_MAX / 2):
        component_ids = _label_components(values)
        return ObjectLabels(component_ids, _COMPONENTS_NOTE) if component_ids.max() > 1 else ObjectLabels(values)
    _check_unique_ids(LabelRuns.from_label_image(values))
    return ObjectLabels(values)


def _validate_ids(ids: Array) -> Array:
    min_id = ids.min()
    max_id = ids.max()
    if not (min_id >= 0 and float(max_id) < 2**63):
        raise UnreadableImageError(
            f"object ids must be in [0, 2**63), got values from {min_id} to {max_id}; save them in a wider dtype, or "
            f"pass {format_option('data.mask_threshold', 0)} and {format_option('data.object_ids', 'stored')} if "
            "negative values are the background"
        )
    if ids.dtype.kind == "f" and (ids % 1).any():
        raise UnreadableImageError(f"object ids must be integers, got fractional {ids.dtype} values")
    return ids


def _label_components(values: Array) -> Array:
    """Number the 8-connected components of equal nonzero ``values`` from 1, in row-major order."""
    runs = LabelRuns.from_label_image(values)
    component_ids = np.zeros(values.shape, np.int32)
    component_ids[values != 0] = np.repeat(runs.label_components() + 1, runs.lengths)
    return component_ids


def _check_soft_mask(plane: MaskPlane) -> None:
    """Reject continuous values without a common plateau, which may be ids that were interpolated."""
    levels = plane.levels
    max_level = levels.max()
    if levels.dtype.kind == "f" and max_level <= 1:
        return
    has_plateau = plane.plateau_level is not None and plane.plateau_level >= _PLATEAU_FRACTION * max_level
    if not has_plateau or plane.is_color or max_level <= UINT8_MAX / 2:
        raise UnreadableImageError(
            f"expected object ids, got {plane.format_values()} that change gradually; resize label images with "
            f"nearest-neighbor interpolation, pass {format_option('data.mask_threshold')} for a row per connected "
            f"component, or pass {format_option('data.object_ids', 'stored')} for a row per value"
        )


def _check_background_id(ids: Array) -> None:
    """Reject a nonzero id that surrounds the other values, as the background of a watershed or of an inverted mask."""
    border_lines = get_border_lines(ids)
    border_ids, counts = np.unique(np.concatenate(border_lines), return_counts=True)
    border_id = border_ids[counts.argmax()]
    if border_id == 0 or not all(border_id in line for line in border_lines) or (ids == border_id).all():
        return
    if ids.all() or counts.max() > _MIN_BACKGROUND_BORDER_FRACTION * counts.sum():
        raise UnreadableImageError(
            f"the id {int(border_id)} surrounds the other values, as a background does; set it to 0, select the "
            f"objects' values with {format_option('data.mask_value')} or {format_option('data.mask_threshold')}, or "
            f"pass {format_option('data.object_ids', 'stored')} for a row per id"
        )


def _check_unique_ids(runs: LabelRuns) -> None:
    """Reject ids that denote several distant objects, as after an integer overflow or in a map of classes."""
    if not len(runs.ids):
        return
    component_indices = runs.label_components()
    if component_indices.max() + 1 == len(np.unique(runs.ids)):
        return
    runs = runs.select_runs(np.argsort(component_indices, kind="stable"))
    run_counts = np.bincount(component_indices)
    offsets = np.cumsum(run_counts) - run_counts
    component_ids = runs.ids[offsets]
    areas = np.add.reduceat(runs.lengths, offsets)
    min_corners = np.minimum.reduceat(np.stack([runs.rows, runs.start_columns], axis=1), offsets)
    max_corners = np.maximum.reduceat(np.stack([runs.rows, runs.end_columns], axis=1), offsets)

    area_order = np.argsort(-areas, kind="stable")
    ids, first_positions = np.unique(component_ids[area_order], return_index=True)
    largest_indices = area_order[first_positions][np.searchsorted(ids, component_ids)]
    gaps = np.maximum(min_corners - max_corners[largest_indices], min_corners[largest_indices] - max_corners).max(1)
    sizes = (max_corners - min_corners + 1).max(1)
    is_distant = (gaps > sizes[largest_indices]) & (areas >= _MIN_COMPONENT_AREA_FRACTION * areas[largest_indices])

    overflow_id = next((limit for limit in _OVERFLOW_IDS if 0 <= limit - ids[-1] < _MAX_DELETED_ID_COUNT), None)
    max_distant_count = 0 if overflow_id else max(1, _MAX_DISTANT_COMPONENTS_PER_ID * len(ids))
    if is_distant.sum() > max_distant_count:
        shared_id = component_ids[is_distant].min()
        cause = f"the ids wrapped around after {overflow_id}" if overflow_id else "the values are classes"
        dtype_advice = "save the ids in a wider dtype, " if overflow_id else ""
        raise UnreadableImageError(
            f"distant objects share an id, such as {shared_id}, as if {cause}; {dtype_advice}pass "
            f"{format_option('data.object_ids', 'connected')} for a row per connected component, or pass "
            f"{format_option('data.object_ids', 'stored')} for a row per id"
        )
