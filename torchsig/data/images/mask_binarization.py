"""Deciding which pixels of a mask are inside its region."""

import numpy as np

from torchsig.data.decode import UnreadableImageError
from torchsig.data.images.mask_planes import UINT8_MAX, MaskPlane, get_border_lines
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.types import Array

# Cubic and Lanczos interpolation exceed the range of a mask by less than this fraction at each end.
_MAX_OVERSHOOT = 0.5
# The artifacts of a lossy codec rarely exceed this fraction of the range.
_CODEC_NOISE_FRACTION = 1 / 16
# In a mask with several classes, fewer zeros than this fraction are unlabeled pixels and not its background.
_MIN_BACKGROUND_FRACTION = 0.01
# A foreground above this fraction of the white level is thresholded as white.
_MAX_DARK_FOREGROUND_FRACTION = 0.75
_UINT16_MAX = 65535


def binarize_mask(plane: MaskPlane, preprocess: Preprocess) -> Array:
    """Return the ``(H, W)`` pixels that are inside, by the options in ``preprocess`` or else by the values.

    Raises:
        UnreadableImageError: If no option is set and the values have several possible meanings.
    """
    if preprocess.mask_threshold is not None:
        is_inside = plane.levels > preprocess.mask_threshold
    elif preprocess.mask_value is not None:
        values = plane.stored_values
        if plane.image.is_lossy:
            values = np.where(_threshold_levels(plane), plane.image.default_white_level, 0)
        is_inside = np.isin(values, preprocess.mask_value)
    else:
        is_inside = _infer_inside_pixels(plane)
    return np.asarray(is_inside if plane.is_valid is None else is_inside & plane.is_valid)


def _infer_inside_pixels(plane: MaskPlane) -> Array:
    if plane.image.palette is not None:
        if plane.is_opaque is None and not plane.is_continuous:
            _check_palette_background(plane, plane.image.palette)
        else:
            plane = plane.apply_palette()
    values = plane.values
    if plane.is_opaque is not None:
        # The alpha channel is the mask of black strokes on a transparent layer, and of a cutout of the image.
        is_cutout = plane.is_continuous and 2 * np.count_nonzero(values) > np.count_nonzero(plane.is_opaque)
        if is_cutout or not values.any():
            return plane.is_opaque
    if plane.is_continuous:
        return _threshold_levels(plane)
    background_fraction = np.count_nonzero(plane.stored_values <= 0) / values.size
    has_background = plane.is_opaque is not None or background_fraction >= _MIN_BACKGROUND_FRACTION
    if plane.is_binary or (has_background and not _has_low_boundary_values(plane)):
        return np.asarray(values > 0)
    if _has_two_probability_levels(plane):
        return _threshold_levels(plane)
    raise _build_ambiguity_error(plane)


def _threshold_levels(plane: MaskPlane) -> Array:
    """Return the pixels of a continuous ``plane`` that reach half of the range of its type."""
    levels = plane.levels
    if plane.image.value_transform is not None:
        levels = plane.image.value_transform(levels[..., None])[..., 0]
    max_level = float(levels.max())
    if levels.dtype.kind == "f" and max_level <= 1 + _MAX_OVERSHOOT:
        return np.asarray(levels >= 0.5)
    # Logits and signed distances change their sign at the boundary.
    is_signed = levels.min() < -_MAX_OVERSHOOT / 2 * max_level
    if is_signed or (plane.is_binary and not plane.image.is_lossy):
        return np.asarray(levels > 0)
    if plane.image.is_lossy or plane.is_color:
        return _threshold_annotation(plane, levels)
    # Arithmetic on an 8-bit or 16-bit mask often leaves its values in a wider dtype.
    if levels.dtype.kind == "f" or levels.itemsize > 2:
        white_levels = [level for level in (UINT8_MAX, _UINT16_MAX) if max_level <= (1 + _MAX_OVERSHOOT) * level]
    else:
        white_levels = [level for level in (UINT8_MAX, _UINT16_MAX) if max_level == level]
    white_level = min(white_levels, default=plane.image.default_white_level)
    if not white_level / 2 < max_level <= (1 + _MAX_OVERSHOOT) * white_level:
        raise _build_ambiguity_error(plane)
    return np.asarray(levels > white_level / 2)


def _threshold_annotation(plane: MaskPlane, levels: Array) -> Array:
    """Threshold a lossy or anti-aliased annotation on black, whose foreground may be a dark color such as maroon."""
    white_level = plane.image.default_white_level
    noise_level = _CODEC_NOISE_FRACTION * white_level
    if levels.max() <= noise_level:
        return np.zeros(levels.shape, bool)
    plateau_level = plane.plateau_level
    foreground_level = white_level
    if plateau_level is not None and plateau_level <= _MAX_DARK_FOREGROUND_FRACTION * white_level:
        foreground_level = plateau_level
    threshold = foreground_level / 2
    is_inside = levels > threshold
    # Codec noise would assign the pixels of a third class at the threshold to the region at random.
    margin = noise_level / 4
    near_threshold_count = np.count_nonzero((levels > threshold - margin) & (levels < threshold + margin))
    if 4 * near_threshold_count > np.count_nonzero(is_inside) or (plane.is_color and is_inside.all()):
        raise _build_ambiguity_error(plane)
    return np.asarray(is_inside)


def _check_palette_background(plane: MaskPlane, palette: Array) -> None:
    """Reject an indexed mask that displays index 0 as a region on a black background of another index."""
    is_black = ~palette[:, :3].any(axis=1)
    indices = plane.stored_values
    border_indices = np.concatenate(get_border_lines(indices))
    if not is_black[0] and is_black[border_indices].mean() > 0.5 and not indices.all():
        black_index = border_indices[is_black[border_indices]][0]
        raise UnreadableImageError(
            f"the palette index 0 is drawn on a black background with the index {black_index}; pass the index that is "
            f"inside, as in {format_option('data.mask_value', 0)}"
        )


def _has_low_boundary_values(plane: MaskPlane) -> bool:
    """Return whether the values adjacent to 0 are low, as in coarse 8-bit probabilities and unlike object ids."""
    values = plane.values
    max_value = values.max()
    if plane.is_color or not UINT8_MAX / 2 < max_value <= UINT8_MAX:
        return False
    is_zero = values == 0
    boundary_values = np.maximum(values[:, :-1], values[:, 1:])[is_zero[:, :-1] != is_zero[:, 1:]]
    return bool(len(boundary_values) and boundary_values.mean() < max_value / 4)


def _has_two_probability_levels(plane: MaskPlane) -> bool:
    """Return whether the plane has two gray values, in the lowest and the highest third of its type's range."""
    if plane.is_color or plane.image.palette is not None:
        return False
    distinct_values = np.unique(plane.values[plane.values > 0]) / plane.image.default_white_level
    return bool(len(distinct_values) == 2 and distinct_values[0] < 1 / 3 and distinct_values[1] > 2 / 3)


def _build_ambiguity_error(plane: MaskPlane) -> UnreadableImageError:
    return UnreadableImageError(
        f"cannot determine which pixels are inside, because the mask has {plane.format_values()}; pass the inside "
        f"values as {format_option('data.mask_value')}, or their lower bound as {format_option('data.mask_threshold')}"
    )
