"""Validation of the options of ``Preprocess``, and their formatting for logs and reports."""

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Literal, Protocol, get_args

from torchsig.errors import InputError
from torchsig.functional.channels import MAX_CHANNELS, RGB_CHANNEL_NAMES
from torchsig.model.resizing import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, ResizeMode, compute_enlargement_limit
from torchsig.option_names import format_option

MaskOrientation = Literal["displayed", "stored"]
ObjectIds = Literal["stored", "connected"]

# Above the limit from `compute_enlargement_limit`, images may be enlarged by this factor along each axis.
_MAX_ENLARGEMENT_FACTOR = 2


class PreprocessOptions(Protocol):
    """The attributes of ``Preprocess`` that this module reads."""

    image_size: int
    resize: ResizeMode
    white_level: float | None
    channels: list[str] | None
    ranges: Sequence[Sequence[float]] | None
    regions: Literal["masks", "objects"] | None
    tile: int | None
    has_dtype_range: bool
    pixel_size: float | Literal["none"] | None
    mask_value: Sequence[int] | None
    mask_threshold: float | None
    mask_orientation: MaskOrientation | None
    object_ids: ObjectIds | None

    @property
    def cuts_frames(self) -> bool: ...


def check_options(preprocess: PreprocessOptions) -> None:
    """Raise ``InputError`` if a constructor argument of ``preprocess`` is invalid."""
    _check_edge_length("image_size", preprocess.image_size)
    _check_choice("resize", preprocess.resize, get_args(ResizeMode))
    if preprocess.mask_orientation is not None:
        _check_choice("mask_orientation", preprocess.mask_orientation, get_args(MaskOrientation))
    if preprocess.object_ids is not None:
        _check_choice("object_ids", preprocess.object_ids, get_args(ObjectIds))
    if preprocess.mask_value is not None and preprocess.mask_threshold is not None:
        raise InputError("mask_value and mask_threshold are mutually exclusive.")
    if preprocess.white_level is not None and not 0 < preprocess.white_level < math.inf:
        raise InputError(f"white_level must be positive and finite, got {preprocess.white_level}.")
    pixel_size = preprocess.pixel_size
    if pixel_size is not None and pixel_size != "none" and not 0 < pixel_size < math.inf:
        raise InputError(f"pixel_size must be positive and finite, got {pixel_size}.")
    if preprocess.channels is not None and not 1 <= len(preprocess.channels) <= MAX_CHANNELS:
        raise InputError(
            f"A model supports 1 to {MAX_CHANNELS} channels, got {len(preprocess.channels)} channels. "
            f"Select a subset with {format_option('data.channels')}."
        )
    if preprocess.ranges is not None:
        if preprocess.white_level is None:
            raise InputError("ranges requires a white_level, got white_level=None.")
        for index, (low, high) in enumerate(preprocess.ranges):
            if not low < high:
                raise InputError(f"ranges[{index}] must be [low, high] with low < high, got [{low}, {high}].")
    if preprocess.tile is not None:
        if preprocess.regions == "objects":
            raise InputError(f"tile cannot be combined with objects, got tile={preprocess.tile}.")
        _check_edge_length("tile", preprocess.tile)


def check_enlargement(preprocess: PreprocessOptions, pixel_counts: Iterable[int]) -> None:
    """Raise ``InputError`` if ``image_size`` exceeds the upsampling limit for the median of ``pixel_counts``.

    ``pixel_counts`` yields the stored area of each sampled image, and is consumed only if ``image_size`` is large.
    """
    channel_count = len(preprocess.channels or RGB_CHANNEL_NAMES)
    size_limit = compute_enlargement_limit(channel_count)
    if preprocess.resize == "native" or preprocess.image_size <= size_limit:
        return
    pixel_counts = list(pixel_counts)
    if not pixel_counts:
        return
    stored_size = round(math.sqrt(median(pixel_counts)))
    size_limit = max(size_limit, _MAX_ENLARGEMENT_FACTOR * stored_size)
    if preprocess.image_size > size_limit:
        raise InputError(
            f"image_size={preprocess.image_size} is over the limit of {size_limit} for {channel_count}-channel images "
            f"of about {stored_size}×{stored_size} pixels. Upsampling adds no detail. Reduce image_size."
        )


def format_value_range(preprocess: PreprocessOptions) -> str:
    """Return a clause that describes the raw value range, such as ``range is 0 to 4095``."""
    if preprocess.has_dtype_range and preprocess.white_level is None:
        return "range is that of each image's dtype"
    if preprocess.ranges is None:
        return "range is 8 bits" if preprocess.white_level is None else f"range is 0 to {preprocess.white_level:.10g}"
    intervals = [f"{low:.10g} to {high:.10g}" for low, high in preprocess.ranges]
    if len(intervals) == 1 or not preprocess.channels:
        return f"range is {', '.join(intervals)}"
    channel_intervals = [f"{interval} in {name}" for interval, name in zip(intervals, preprocess.channels, strict=True)]
    return f"ranges are {', '.join(channel_intervals)}"


def format_geometry(preprocess: PreprocessOptions) -> str:
    """Return sentences that describe the tiling, resizing and masking, without the final period."""
    dimensions = f"{preprocess.image_size}×{preprocess.image_size}"
    resize_descriptions = {
        "whole": f"The full image is resized to the area of {dimensions} pixels",
        "crop": f"The central square is resized to {dimensions} pixels",
        "pad": f"The image is resized and zero-padded to {dimensions} pixels",
        "native": "The regions are not resized" if preprocess.cuts_frames else "Images are not resized",
    }
    sentences = []
    if preprocess.tile is not None:
        sentences.append(f"Images are split into tiles of {preprocess.tile}×{preprocess.tile} pixels")
    elif preprocess.regions == "objects":
        sentences.append("Each object is cropped")
    pixel_size = preprocess.pixel_size
    if pixel_size is None or pixel_size == "none":
        sentences.append(resize_descriptions[preprocess.resize])
    elif preprocess.resize == "native":
        sentences.append(f"Images are resampled to a pixel size of {format_length(pixel_size)}")
    else:
        sentences += [resize_descriptions[preprocess.resize], f"The stored pixel size is {format_length(pixel_size)}"]
    if preprocess.regions == "masks":
        sentences.append("Pixels outside each mask are ignored")
    return ". ".join(sentences)


def format_length(meters: float) -> str:
    """Return a length such as ``0.25 µm`` or ``30 m``."""
    if meters < 1e-4:
        return f"{meters * 1e6:.4g} µm"
    return f"{meters * 1e3:.4g} mm" if meters < 0.1 else f"{meters:.4g} m"


def parse_number_option(option_name: str, value: float | str | None) -> float | Literal["none"] | None:
    """Convert the ``value`` of an option that takes a number or ``none`` to a type that a checkpoint can store."""
    if value is None:
        return None
    if isinstance(value, str) and value == "none":
        return "none"
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{format_option(f'data.{option_name}')} must be a number or 'none', got {value!r}."
        ) from error


def parse_nodata(value: float | str | None) -> float | str | None:
    """Apply ``parse_number_option``, and convert NaN and infinity to strings, because JSON cannot store them."""
    nodata = parse_number_option("nodata", value)
    return str(nodata) if isinstance(nodata, float) and not math.isfinite(nodata) else nodata


def _check_choice(parameter_name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{parameter_name} must be one of {', '.join(choices)}, got {value!r}.")


def _check_edge_length(parameter_name: str, edge_length: int) -> None:
    if not MIN_IMAGE_SIZE <= edge_length <= MAX_IMAGE_SIZE:
        raise InputError(f"{parameter_name} must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}, got {edge_length}.")
