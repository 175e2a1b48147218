"""Resolving the options that locate and prepare images, for an untrained or a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchsig.data.files import ImageFile, get_listing_notes
from torchsig.data.images.calibration import (
    adapt_preprocess,
    build_uncalibrated_preprocess,
    calibrate_preprocess,
    detect_range_mismatch,
    fit_preprocess,
)
from torchsig.data.images.channel_files import join_channels
from torchsig.data.images.channels import ChannelSpec, is_matched_by_position
from torchsig.data.images.intensity import MIN_DARK_SET_SIZE
from torchsig.data.images.pairing import pair_masks
from torchsig.data.images.pixel_size import override_pixel_size
from torchsig.data.images.profiles import iterate_sample_profiles, read_all_profiles
from torchsig.data.images.sources import is_gray_stack, list_images
from torchsig.data.notes import format_count
from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import get_descriptor_parts
from torchsig.errors import InputError
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.model.classifier import Classifier, match_channels
from torchsig.model.intensity import IntensityStatistics
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option

# The options that describe files. A checkpoint keeps them, and they can be overridden for other files.
_MASK_OPTIONS = ("mask_value", "mask_threshold", "mask_orientation", "object_ids")
_FILE_OPTIONS = ("nodata", *_MASK_OPTIONS)


@dataclass(frozen=True)
class ImageOptions:
    """The user's options for reading images. The ``model`` parameter of a method is their consumer, or None.

    Attributes:
        root: A location of image files or in-memory images.
        requested_preprocess: The requested size, white level and kind of region.
        channels: The option that selects or names channels.
        masks: The masks or label images, if ``requested_preprocess`` has regions.
        image_column: The column of images, if ``root`` is a table.
    """

    root: Any
    requested_preprocess: Preprocess
    channels: ChannelSpec | None
    masks: Any
    image_column: str | None = None

    def __post_init__(self) -> None:
        preprocess = self.requested_preprocess
        for option_name in _MASK_OPTIONS:
            required_option = "objects" if option_name == "object_ids" else preprocess.regions or "masks"
            if preprocess.options[option_name] is not None and preprocess.regions != required_option:
                raise InputError(
                    f"{format_option(f'data.{option_name}')} requires {format_option(f'data.{required_option}')}."
                )

    def list_files(self, model: Classifier | None) -> list[ImageFile]:
        """List every image, with the files of its channels and its mask."""
        if self.root is None:
            raise InputError(f"No images were specified: {format_option('data.root')} is required.")
        requested_preprocess = self.requested_preprocess
        model_preprocess = model.preprocess if model and model.is_trained else requested_preprocess
        if model_preprocess.regions and not requested_preprocess.regions:
            raise InputError(
                f"The model was trained with {format_option(f'data.{model_preprocess.regions}')}, so that option is "
                "required."
            )
        channel_count = len(model_preprocess.channels or ())
        outer_axis_lengths = self.root.shape[::2] if is_gray_stack(self.root) else ()
        if channel_count > 1 and channel_count in outer_axis_lengths:
            raise InputError(
                f"An array of shape {self.root.shape} would be read as gray images, but the model expects "
                f"{channel_count} channels. Put a single image in a list, or pass list(array) for gray images."
            )
        files = join_channels(
            list_images(self.root, self.image_column),
            requested_preprocess.channel_pattern or model_preprocess.channel_pattern,
        )
        if requested_preprocess.channel_pattern and not any(file.channel_files for file in files):
            raise InputError(
                f"{format_option('data.channel_pattern', requested_preprocess.channel_pattern)} matches no file name, "
                f"such as {files[0].name}."
            )
        return pair_masks(files, self.masks, requested_preprocess.regions) if requested_preprocess.regions else files

    def resolve_preprocess(self, files: Sequence[ImageFile], model: Classifier | None) -> Preprocess:
        """Return the preprocessing of ``files``, adapted from a trained ``model`` or else fitted to all ``files``.

        The descriptor of an untrained ``model`` receives the names of the channels.
        """
        files = self._select_usable_files(files)
        if model and model.is_trained:
            return self._adapt_trained_preprocess(files, model.preprocess)
        initial_preprocess = self._get_initial_preprocess(model)
        preprocess = fit_preprocess(initial_preprocess, files, self.channels, _uses_stored_values(model))
        return match_channels(model.descriptor, preprocess) if model else preprocess

    def calibrate_preprocess(self, files: Sequence[ImageFile], model: Classifier | None, reads_all: bool) -> Preprocess:
        """Calibrate on a sample of ``files``, or on each if ``reads_all``. ``match_channels`` is left to the caller."""
        files = self._select_usable_files(files)
        preprocess = self._get_initial_preprocess(model)
        read_profiles = read_all_profiles if reads_all else iterate_sample_profiles
        profiles = list(read_profiles(files, preprocess))
        return calibrate_preprocess(preprocess, files, profiles, self.channels, _uses_stored_values(model))

    def resolve_extraction_preprocess(self, files: Sequence[ImageFile], model: Classifier) -> Preprocess:
        """Return the preprocessing for ``extract`` and ``predict``, under which no value depends on another image."""
        if model.is_trained:
            return self.resolve_preprocess(files, model)
        preprocess = build_uncalibrated_preprocess(
            self._get_initial_preprocess(model),
            self._select_usable_files(files),
            self.channels,
            model.descriptor.uses_stored_values,
        )
        preprocess = match_channels(model.descriptor, preprocess)
        # A descriptor that requires RGB receives it from gray images too.
        return preprocess if preprocess.channels == GRAY_CHANNEL_NAMES else preprocess.replace(rejects_color=False)

    def format_notes(self, files: Sequence[ImageFile], preprocess: Preprocess, model: Classifier | None) -> list[str]:
        """Return a note for each interpretation of the input that the user may not have intended."""
        notes = get_listing_notes(files)
        if is_gray_stack(self.root):
            image_count, height, width = self.root.shape
            notes.append(
                f"The array is read as {format_count(image_count, 'gray images')} of {width}×{height} pixels. "
                "If it is a single image, put it in a list."
            )
        if self.requested_preprocess.channel_pattern and all(len(file.paths) == 1 for file in files):
            notes.append(
                f"{format_option('data.channel_pattern')} joins no files, so each is an image. It must match all that "
                r"differs between the names of an image's files, as '_(d\d)' does in x_d0.tif and x_d1.tif."
            )
        if model and model.is_trained:
            notes += self._format_trained_model_notes(self._select_usable_files(files), preprocess)
        channel_names = preprocess.channels or RGB_CHANNEL_NAMES
        if model and channel_names != RGB_CHANNEL_NAMES and len(channel_names) == len(RGB_CHANNEL_NAMES):
            descriptor_classes = dict.fromkeys(type(part) for part in get_descriptor_parts(model.descriptor))
            notes += [
                f"{cls.__name__} reads the channels {', '.join(channel_names)} as red, green and blue."
                for cls in descriptor_classes
                if cls.set_channels is Descriptor.set_channels
            ]
        return notes

    def _format_trained_model_notes(self, files: Sequence[ImageFile], preprocess: Preprocess) -> list[str]:
        notes = []
        if len(files) < MIN_DARK_SET_SIZE and (mismatch := detect_range_mismatch(preprocess, files)):
            notes.append(f"The images are darker than the training images: {mismatch}.")
        if self.channels is None and len(preprocess.channels or ()) > 1 and preprocess.channels != RGB_CHANNEL_NAMES:
            profile = next(iterate_sample_profiles(files, preprocess), None)
            if profile and is_matched_by_position(profile.summary, preprocess):
                notes.append(
                    f"The files declare no channel names, so their planes are read as {preprocess.channel_text}. "
                    f"{format_option('data.channels')} specifies another order."
                )
        return notes

    def _select_usable_files(self, files: Sequence[ImageFile]) -> Sequence[ImageFile]:
        return [file for file in files if file.mask] if self.requested_preprocess.regions else files

    def _get_initial_preprocess(self, model: Classifier | None) -> Preprocess:
        """Return ``requested_preprocess`` with the settings of a new model that follow from the other options."""
        preprocess = self.requested_preprocess
        requires_native_size = model is not None and model.descriptor.requires_native_size
        if preprocess.cuts_frames or (requires_native_size and preprocess.resize == "whole"):
            preprocess = preprocess.replace(resize="native")
        return preprocess.replace(
            crops_small_regions=True,
            allows_upsampling=preprocess.pixel_size not in (None, "none"),
        )

    def _adapt_trained_preprocess(self, files: Sequence[ImageFile], trained_preprocess: Preprocess) -> Preprocess:
        requested_preprocess = self.requested_preprocess
        fixed_option_names = ["image_size"]
        # Objects and tiles are never resized, regardless of `resize` in a saved config.
        if not trained_preprocess.cuts_frames:
            fixed_option_names.append("resize")
        if trained_preprocess.tile:
            fixed_option_names.append("tile")
        default_options = Preprocess().options
        for option_name in fixed_option_names:
            requested_value = requested_preprocess.options[option_name]
            trained_value = trained_preprocess.options[option_name]
            if requested_value not in (default_options[option_name], trained_value):
                raise InputError(
                    f"The checkpoint was trained with {format_option(f'data.{option_name}', trained_value)} and "
                    f"requires that value, got {requested_value}."
                )
        if requested_preprocess.regions and not trained_preprocess.regions and trained_preprocess.familiar:
            # The mean of an object, such as a cell, may be far above the mean of dark training images.
            statistics = IntensityStatistics(*trained_preprocess.familiar)
            statistics = statistics._replace(max_brightness=max(statistics.max_brightness, statistics.max_value))
            trained_preprocess = trained_preprocess.replace(familiar=list(statistics))
        overrides = {name: value for name in _FILE_OPTIONS if (value := requested_preprocess.options[name]) is not None}
        if overrides.keys() & {"mask_value", "mask_threshold"}:
            # These are mutually exclusive, so either replaces both.
            overrides = {"mask_value": None, "mask_threshold": None} | overrides
        trained_preprocess = trained_preprocess.replace(
            regions=requested_preprocess.regions,
            tile=requested_preprocess.tile or trained_preprocess.tile,
            **overrides,
        )
        trained_preprocess = override_pixel_size(trained_preprocess, requested_preprocess.pixel_size)
        return adapt_preprocess(trained_preprocess, files, requested_preprocess.white_level, self.channels)


def _uses_stored_values(model: Classifier | None) -> bool:
    return model is not None and model.descriptor.uses_stored_values
