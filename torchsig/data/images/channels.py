"""Naming the planes of decoded images, and selecting the planes that are a model's input channels."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.notes import format_count, format_truncated_list
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option

# Channel names or indices, as a sequence or as a comma-separated string.
ChannelSpec = int | str | Sequence[int | str]

_MAX_LISTED_CHANNELS = 16
_ALPHA_NAME = "alpha"
# Images of these two color modes are converted to each other.
_COLOR_MODES = (GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES)


class _ChannelSelection(NamedTuple):
    """The result of resolving the option ``channels`` against a reference image.

    Args:
        names: The names of the selected channels.
        plane_indices: The index of each selected channel in the reference image.
        requires_indices: Whether ``plane_indices`` is needed to select the same channels in other files.
        are_new_names: Whether the option assigns ``names`` to the planes.
    """

    names: list[str]
    plane_indices: list[int]
    requires_indices: bool
    are_new_names: bool = False


def infer_channel_names(images: Sequence[DecodedImage], has_color: bool) -> list[str]:
    """Return the most common channel names. Grayscale and RGB count together, as RGB if ``has_color``."""
    color_mode = RGB_CHANNEL_NAMES if has_color else GRAY_CHANNEL_NAMES
    layouts = [_get_channel_names(image) for image in images]
    if all(len(names) == 1 for names in layouts) and len({_normalize_name(names[0]) for names in layouts}) > 1:
        return list(GRAY_CHANNEL_NAMES)
    name_counts: Counter[tuple[str, ...]] = Counter()
    measured_alpha_layouts = {tuple(names) for names in layouts if names[-1] == _ALPHA_NAME}
    for image, names in zip(images, layouts, strict=True):
        if image.has_alpha and (*names, _ALPHA_NAME) in measured_alpha_layouts:
            name_counts[(*names, _ALPHA_NAME)] += 1
        else:
            name_counts[tuple(color_mode if names in _COLOR_MODES else names)] += 1
    [(most_common_names, _)] = name_counts.most_common(1)
    return list(most_common_names)


def has_color(image: DecodedImage) -> bool:
    """Return whether ``image`` is CMYK, or RGB with components that are not all equal."""
    if not image.is_rgb:
        return False
    red, green, blue = (image.samples[..., index] for index in range(3))
    is_valid = True if image.valid_mask is None else image.valid_mask
    return image.is_cmyk or bool(((red != green) | (red != blue)).any(where=is_valid))


def has_unused_channels(image: DecodedImage, preprocess: Preprocess) -> bool:
    """Return whether ``image`` has more channels than ``preprocess``, other than as a color mode."""
    names = _get_channel_names(image)
    return names not in _COLOR_MODES and len(names) > len(preprocess.channels or ())


def is_matched_by_position(image: DecodedImage, preprocess: Preprocess) -> bool:
    """Return whether ``preprocess`` has named channels, and ``image`` has no names to match them by."""
    expected_names = preprocess.channels or []
    has_same_names = set(expected_names) <= set(_get_plane_names(image))
    return not (has_same_names or _are_index_names(expected_names) or _get_declared_names(image))


def fit_channels(preprocess: Preprocess, images: Sequence[DecodedImage], channels: ChannelSpec) -> Preprocess:
    """Return ``preprocess`` with the channels that the option ``channels`` selects or names in ``images``."""
    reference_image = _select_reference_image(images)
    selection = _choose_channels(channels, reference_image)
    # Channel files are selected by name, because an index would select the next channel if a file is missing.
    are_declared_names = set(selection.names) <= set(reference_image.channel_names or ())
    if not selection.requires_indices or (preprocess.channel_pattern and are_declared_names):
        return preprocess.replace(channels=selection.names)
    source_names = _get_selected_names(reference_image, selection.plane_indices)
    if source_names is None and selection.are_new_names:
        source_names = selection.names
    if any(_get_selected_names(image, selection.plane_indices) not in (None, source_names) for image in images):
        # The files disagree on the names, so only the indices identify the channels.
        source_names = None
    return preprocess.replace(channels=selection.names, planes=selection.plane_indices, source_channels=source_names)


def adapt_channels(trained_preprocess: Preprocess, images: Sequence[DecodedImage], channels: ChannelSpec) -> Preprocess:
    """Return ``trained_preprocess`` for ``images``, in which the option ``channels`` locates the model's channels."""
    reference_image = _select_reference_image(images)
    selection = _choose_channels(channels, reference_image)
    model_names = trained_preprocess.channels or []
    if selection.names == model_names and not selection.requires_indices:
        return trained_preprocess.replace(planes=None, source_channels=None)
    selects_by_index = selection.names != _parse_channel_spec(channels)
    selects_by_name = selection.are_new_names or (
        not selects_by_index and _get_declared_names(reference_image) is not None
    )
    plane_indices = selection.plane_indices
    valid_channel_counts = [len(model_names)] if model_names else [len(names) for names in _COLOR_MODES]
    if selects_by_name and (positions := _find_name_indices(model_names, selection.names)):
        plane_indices = [plane_indices[position] for position in positions]
    elif len(selection.names) not in valid_channel_counts:
        raise InputError(
            f"{format_option('data.channels')} selects {len(selection.names)} channels, "
            f"but the model expects {trained_preprocess.channel_text}."
        )
    elif selects_by_name and _is_ambiguous_mapping(selection, model_names):
        raise InputError(
            f"{format_option('data.channels')} is {','.join(selection.names)}, but the model expects "
            f"{trained_preprocess.channel_text}. Use the model's names, or list the index of each of its channels."
        )
    source_names = None if selects_by_index else _get_selected_names(reference_image, plane_indices)
    return trained_preprocess.replace(planes=plane_indices, source_channels=source_names)


def select_channels(image: DecodedImage, preprocess: Preprocess) -> DecodedImage:
    """Return the planes of ``image`` that ``preprocess`` specifies, in its order.

    Declared names are matched regardless of letter case, and undeclared channels by position. ``Preprocess`` converts
    between grayscale and RGB, so this function does not.

    Raises:
        UnreadableImageError: If a required channel is missing from ``image``.
    """
    expected_names = list(preprocess.channels or [])
    if preprocess.planes is not None:
        return _select_planes(image, preprocess, preprocess.planes)
    if not expected_names or expected_names == image.channel_names or image.has_unlabeled_pages:
        return image
    if expected_names in _COLOR_MODES and _is_gray_or_rgb(image):
        return image
    if expected_names in _COLOR_MODES and _has_alpha_channel(image) and not image.has_high_bit_depth:
        # For a gray or RGB model, a textured alpha plane can only be transparency.
        return replace(image, has_alpha=True, channel_names=_get_channel_names(image)[:-1])
    if image.has_alpha and image.plane_count == len(expected_names) and expected_names not in _COLOR_MODES:
        image = replace(image, has_alpha=False, is_premultiplied=False, channel_names=_get_plane_names(image))
    declared_names = _get_declared_names(image)
    actual_names = image.channel_names or []
    if (declared_names or set(expected_names) <= set(actual_names)) and not image.is_cmyk:
        plane_indices = _find_name_indices(expected_names, actual_names)
        if plane_indices:
            if image.has_alpha:
                plane_indices.append(image.plane_count - 1)
            return replace(image, samples=image.samples[..., plane_indices], channel_names=expected_names)
    has_conflicting_names = declared_names is not None and not _are_index_names(expected_names)
    if image.channel_count != len(expected_names) or has_conflicting_names:
        raise _build_mismatch_error(image, expected_names)
    return image


def _select_planes(image: DecodedImage, preprocess: Preprocess, plane_indices: Sequence[int]) -> DecodedImage:
    """Select ``plane_indices``, unless the names that ``image`` declares locate the channels."""
    expected_names = list(preprocess.channels or [])
    if preprocess.source_channels and (declared_names := _get_declared_names(image)):
        matched_indices = _find_name_indices(preprocess.source_channels, declared_names)
        plane_indices = matched_indices or _find_name_indices(expected_names, declared_names)
        if not plane_indices:
            raise _build_mismatch_error(image, preprocess.source_channels)
    if max(plane_indices) >= image.plane_count:
        raise UnreadableImageError(
            f"the image has {format_count(image.plane_count, 'channels')}, but the model expects the planes at "
            f"indices {plane_indices}"
        )
    return replace(
        image,
        samples=image.samples[..., plane_indices],
        channel_names=expected_names or None,
        has_alpha=False,
        is_premultiplied=False,
        is_inverted=False,
        has_unlabeled_pages=False,
    )


def _choose_channels(channels: ChannelSpec, reference_image: DecodedImage) -> _ChannelSelection:
    """Resolve the option ``channels`` against the planes of ``reference_image``.

    In order of precedence, ``channels`` is read as existing names, as a color mode, as the plane count, as plane
    indices from 0, or as new names for all planes.

    Raises:
        InputError: If ``channels`` has none of these forms.
    """
    entries = _parse_channel_spec(channels)
    plane_count = reference_image.plane_count
    plane_names = _get_plane_names(reference_image)
    declared_names = _get_declared_names(reference_image)
    overrides_interpretation = (
        reference_image.has_alpha or reference_image.has_unlabeled_pages or reference_image.is_cmyk
    )
    if declared_names and (plane_indices := _find_name_indices(entries, declared_names)):
        return _ChannelSelection(entries, plane_indices, requires_indices=False)
    if set(entries) <= set(plane_names):
        are_channel_names = set(entries) <= set(reference_image.channel_names or ())
        requires_indices = not are_channel_names or _has_alpha_channel(reference_image)
        plane_indices = [plane_names.index(name) for name in entries]
        return _ChannelSelection(entries, plane_indices, requires_indices)
    if entries in _COLOR_MODES and _is_gray_or_rgb(reference_image):
        return _ChannelSelection(entries, list(range(reference_image.channel_count)), requires_indices=False)
    if entries == [str(plane_count)]:
        return _ChannelSelection(plane_names, list(range(plane_count)), requires_indices=overrides_interpretation)
    if all(entry.isdecimal() and int(entry) < plane_count for entry in entries):
        plane_indices = [int(entry) for entry in entries]
        return _ChannelSelection([plane_names[index] for index in plane_indices], plane_indices, requires_indices=True)
    # Integers up to `plane_count` are erroneous 1-based indices, not new names such as wavelengths.
    are_one_based_indices = all(entry.isdecimal() and int(entry) <= plane_count for entry in entries)
    if len(entries) in (plane_count, reference_image.channel_count) and not are_one_based_indices:
        replaces_names = declared_names is not None or not set(entries).isdisjoint(plane_names)
        return _ChannelSelection(
            entries, list(range(len(entries))), overrides_interpretation or replaces_names, are_new_names=True
        )
    raise InputError(
        f"{format_option('data.channels')} is {','.join(entries)}, but the images have "
        f"{format_count(plane_count, 'channels')}: {format_truncated_list(plane_names, limit=_MAX_LISTED_CHANNELS)}. "
        f"Select channels by name or by index from 0, or pass {plane_count} new names."
    )


def _is_ambiguous_mapping(selection: _ChannelSelection, model_names: list[str]) -> bool:
    """Return whether ``selection``, which lacks some of ``model_names``, may not be in the model's order."""
    if _are_index_names(model_names) or model_names in _COLOR_MODES:
        return False
    # Existing names are listed in the model's order, but new names in the order of the planes.
    positions = [_find_name_indices([name], selection.names) for name in model_names]
    has_different_order = any(position not in ([], [index]) for index, position in enumerate(positions))
    return has_different_order or selection.are_new_names


def _build_mismatch_error(image: DecodedImage, expected_names: Sequence[str]) -> UnreadableImageError:
    return UnreadableImageError(
        f"the image has {format_count(image.channel_count, 'channels')} "
        f"[{format_truncated_list(_get_channel_names(image))}], but the model expects {len(expected_names)} "
        f"[{format_truncated_list(list(expected_names))}]; {format_option('data.channels')} selects channels in the "
        f"model's order, and {format_option('data.channel_pattern')} joins files"
    )


def _find_name_indices(names: Sequence[str], available_names: Sequence[str]) -> list[int]:
    """Return the index of each of ``names`` in ``available_names``, or an empty list if one is missing."""
    if set(names) <= set(available_names):
        return [available_names.index(name) for name in names]
    available_keys = [_normalize_name(name) for name in available_names]
    keys = [_normalize_name(name) for name in names]
    if len(set(keys)) < len(keys) or any(available_keys.count(key) != 1 for key in keys):
        return []
    return [available_keys.index(key) for key in keys]


def _normalize_name(name: str) -> str:
    return name.strip().casefold()


def _parse_channel_spec(channels: ChannelSpec) -> list[str]:
    raw_entries = str(channels).split(",") if isinstance(channels, int | str) else channels
    entries = [str(entry).strip() for entry in raw_entries]
    if not entries or not all(entries) or len(set(entries)) < len(entries):
        raise InputError(
            f"{format_option('data.channels')} must be a list of unique, non-empty names or indices, got {channels!r}."
        )
    return entries


def _select_reference_image(images: Sequence[DecodedImage]) -> DecodedImage:
    """Return an image with the most common combination of channel names and plane count."""
    layouts = [(tuple(image.channel_names or ()), image.plane_count) for image in images]
    [(most_common_layout, _)] = Counter(layouts).most_common(1)
    return images[layouts.index(most_common_layout)]


def _are_index_names(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"channel_\d+", name) for name in names)


def _is_gray_or_rgb(image: DecodedImage) -> bool:
    return image.is_rgb or image.channel_count == 1


def _has_alpha_channel(image: DecodedImage) -> bool:
    """Return whether ``image`` is gray or RGB with an alpha plane that the decoder classified as a channel."""
    *color_names, last_name = _get_channel_names(image)
    return last_name == _ALPHA_NAME and color_names in _COLOR_MODES


def _get_declared_names(image: DecodedImage) -> list[str] | None:
    """Return the channel names of ``image``, or None if they only follow from the number of its planes."""
    names = image.channel_names
    if not names or _are_index_names(names) or names in _COLOR_MODES or _has_alpha_channel(image):
        return None
    return names


def _get_selected_names(image: DecodedImage, plane_indices: Sequence[int]) -> list[str] | None:
    """Return the declared names of the planes at ``plane_indices``, if they are unique."""
    declared_names = _get_declared_names(image)
    if declared_names is None or max(plane_indices) >= len(declared_names):
        return None
    names = [declared_names[index] for index in plane_indices]
    return names if all(declared_names.count(name) == 1 for name in names) else None


def _get_channel_names(image: DecodedImage) -> list[str]:
    return image.channel_names or [f"channel_{index}" for index in range(image.channel_count)]


def _get_plane_names(image: DecodedImage) -> list[str]:
    if image.is_cmyk:
        return ["cyan", "magenta", "yellow", "black"]
    return [*_get_channel_names(image), _ALPHA_NAME][: image.plane_count]
