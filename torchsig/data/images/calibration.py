"""Calibrating a ``Preprocess`` on a dataset: its channels, its intensity range and its pixel size."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from torchsig.data.decode import UnreadableImageError, may_have_high_bit_depth
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.files import ImageFile
from torchsig.data.images.channels import (
    ChannelSpec,
    adapt_channels,
    fit_channels,
    infer_channel_names,
    select_channels,
)
from torchsig.data.images.intensity import (
    UINT8_WHITE_LEVEL,
    check_consistent_scale,
    describe_range_mismatch,
    estimate_range_options,
    find_mismatched_images,
    may_be_empty_fields,
)
from torchsig.data.images.pixel_size import fit_pixel_size
from torchsig.data.images.profiles import (
    ImageProfile,
    is_uint8_color,
    iterate_pixel_counts,
    iterate_sample_profiles,
    read_all_profiles,
)
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES
from torchsig.model.intensity import DEFAULT_INTENSITY_STATISTICS, IntensityStatistics
from torchsig.model.preprocess import Preprocess
from torchsig.model.preprocess_options import check_enlargement

_MAX_SAMPLED_SIZES = 15


def fit_preprocess(
    requested_preprocess: Preprocess,
    files: Sequence[ImageFile],
    channels: ChannelSpec | None = None,
    uses_stored_values: bool = False,
) -> Preprocess:
    """Return the result of ``calibrate_preprocess`` that holds for all readable ``files``."""
    profiles = list(iterate_sample_profiles(files, requested_preprocess))
    if profiles and all(is_uint8_color(profile) for profile in profiles):
        is_sample_sufficient = not any(_may_have_high_bit_depth(file) for file in files)
    else:
        is_sample_sufficient = len(profiles) == len(files)
    if not is_sample_sufficient:
        profiles = read_all_profiles(files, requested_preprocess)
    return calibrate_preprocess(requested_preprocess, files, profiles, channels, uses_stored_values)


def calibrate_preprocess(
    requested_preprocess: Preprocess,
    files: Sequence[ImageFile],
    profiles: Sequence[ImageProfile],
    channels: ChannelSpec | None,
    uses_stored_values: bool,
) -> Preprocess:
    """Return ``requested_preprocess`` with the channels, intensity range and pixel size of ``profiles``.

    Args:
        requested_preprocess: The user's options, such as ``image_size``, ``resize`` and ``white_level``.
        files: The training images.
        profiles: The profiles of ``files``, or of a sample of them.
        channels: The option that selects or names channels.
        uses_stored_values: Whether the descriptor reports stored units, in which case floats never count as 8-bit.
    """
    if not profiles:
        return requested_preprocess
    images = [profile.summary for profile in profiles]
    if channels is None:
        has_color = any(profile.has_color for profile in profiles)
        preprocess = requested_preprocess.replace(channels=infer_channel_names(images, has_color))
    else:
        preprocess = fit_channels(requested_preprocess, images, channels)
    preprocess = fit_pixel_size(preprocess, [profile.extent for profile in profiles])
    check_enlargement(preprocess, iterate_pixel_counts(files, _MAX_SAMPLED_SIZES))
    if preprocess.white_level is None and _are_uint8_images(profiles, uses_stored_values):
        return preprocess
    images = list(_iterate_compatible_images(images, preprocess))
    high_bit_depth_images = [image for image in images if image.has_high_bit_depth]
    if not high_bit_depth_images:
        return preprocess
    check_consistent_scale(high_bit_depth_images)
    if len(preprocess.channels or ()) == 1:
        high_bit_depth_images = [
            replace(image, samples=image.color_samples[..., :1], has_alpha=False) for image in high_bit_depth_images
        ]
    has_uint8_images = len(high_bit_depth_images) < len(images)
    return preprocess.replace(
        **estimate_range_options(high_bit_depth_images, requested_preprocess.white_level, has_uint8_images)
    )


def build_uncalibrated_preprocess(
    requested_preprocess: Preprocess, files: Sequence[ImageFile], channels: ChannelSpec | None, uses_stored_values: bool
) -> Preprocess:
    """Return a ``Preprocess`` under which no value of an image depends on another. ``files`` supply channel names."""
    preprocess = requested_preprocess
    if preprocess.white_level is None and uses_stored_values:
        # `uint8` images are always divided by 255, so all other dtypes need the same divisor.
        preprocess = preprocess.replace(white_level=UINT8_WHITE_LEVEL)
    elif preprocess.white_level is None:
        preprocess = preprocess.replace(has_dtype_range=True)
    if preprocess.pixel_size not in (None, "none"):
        preprocess = preprocess.replace(resize="native")
    # Only the channel layout is needed, so an undeclared nodata value must not exclude an image.
    layout_preprocess = preprocess.replace(nodata="none") if preprocess.nodata is None else preprocess
    images = [profile.summary for profile in iterate_sample_profiles(files, layout_preprocess)]
    if not images:
        return preprocess
    if channels is None:
        names = infer_channel_names(images, has_color=any(image.is_rgb for image in images))
        preprocess = preprocess.replace(channels=names, rejects_color=names == GRAY_CHANNEL_NAMES)
    else:
        preprocess = fit_channels(preprocess, images, channels)
    check_enlargement(preprocess, iterate_pixel_counts(files, _MAX_SAMPLED_SIZES))
    return preprocess


def adapt_preprocess(
    trained_preprocess: Preprocess,
    files: Sequence[ImageFile],
    white_level: float | None = None,
    channels: ChannelSpec | None = None,
) -> Preprocess:
    """Return the ``Preprocess`` with which a trained model reads new images.

    Args:
        trained_preprocess: The ``Preprocess`` of the model.
        files: The image files that the trained model will receive.
        white_level: The value in the new images that corresponds to the model's white level. If set, the range
            check of this function is skipped.
        channels: The option that selects or names the model's channels in the new images.

    Raises:
        InputError: If ``channels`` does not match the model, or the sampled images are outside its intensity range.
    """
    preprocess = trained_preprocess
    if channels is not None and (profiles := list(iterate_sample_profiles(files, preprocess))):
        preprocess = adapt_channels(preprocess, [profile.summary for profile in profiles], channels)
    if white_level is not None:
        return _override_white_level(preprocess, white_level)
    mismatched_images = _find_mismatched_sample(preprocess, files)
    if mismatched_images and not may_be_empty_fields(mismatched_images, preprocess):
        mismatch = describe_range_mismatch(mismatched_images, preprocess)
        raise InputError(f"The images are outside the model's intensity range: {mismatch}.")
    return preprocess


def detect_range_mismatch(preprocess: Preprocess, files: Sequence[ImageFile]) -> str:
    """Describe the mismatch if the sampled high-bit-depth ``files`` are out of range. Otherwise return ``""``."""
    mismatched_images = _find_mismatched_sample(preprocess, files)
    return describe_range_mismatch(mismatched_images, preprocess) if mismatched_images else ""


def _find_mismatched_sample(preprocess: Preprocess, files: Sequence[ImageFile]) -> list[DecodedImage]:
    if not preprocess.white_level:
        # An 8-bit model has no calibrated range, so each high-bit-depth image is checked when it is read.
        return []
    summaries = (profile.summary for profile in iterate_sample_profiles(files, preprocess))
    images = _iterate_compatible_images(summaries, preprocess)
    return find_mismatched_images(
        (image for image in images if image.has_high_bit_depth and not image.is_cmyk), preprocess
    )


def _are_uint8_images(profiles: Sequence[ImageProfile], uses_stored_values: bool) -> bool:
    """Return whether all images contain 8-bit values, regardless of their dtype."""
    high_bit_depth_profiles = [profile for profile in profiles if profile.summary.has_high_bit_depth]
    float_images = [profile.summary for profile in high_bit_depth_profiles if profile.summary.is_floating_point]
    # Floats that are all zero have no scale.
    if float_images and (uses_stored_values or not any(image.samples.any() for image in float_images)):
        return False
    return all(profile.has_byte_values for profile in high_bit_depth_profiles)


def _may_have_high_bit_depth(file: ImageFile) -> bool:
    try:
        return may_have_high_bit_depth(file.source)
    except UnreadableImageError:
        return False


def _override_white_level(preprocess: Preprocess, white_level: float) -> Preprocess:
    """Set ``white_level``, scale the channel ranges by the same factor, and widen the accepted intensity range."""
    scale_factor = white_level / (preprocess.white_level or white_level)
    ranges = preprocess.ranges
    if ranges:
        ranges = [[lower * scale_factor, upper * scale_factor] for lower, upper in ranges]
    calibration_statistics = IntensityStatistics(*(preprocess.familiar or DEFAULT_INTENSITY_STATISTICS))
    default = DEFAULT_INTENSITY_STATISTICS
    statistics = default._replace(
        min_value=min(calibration_statistics.min_value, default.min_value),
        max_value=max(calibration_statistics.max_value, default.max_value),
    )
    return preprocess.replace(white_level=white_level, ranges=ranges, familiar=list(statistics))


def _iterate_compatible_images(images: Iterable[DecodedImage], preprocess: Preprocess) -> Iterator[DecodedImage]:
    """Yield the result of ``select_channels`` for each image that has the channels of ``preprocess``."""
    for image in images:
        with suppress(UnreadableImageError):
            yield select_channels(image, preprocess)
