"""Choosing between gray and RGB columns for a job without a trained model, whose sample may omit a color image."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from PIL import Image

from torchsig.data.decode import UnreadableImageError
from torchsig.data.files import ImageFile
from torchsig.data.images.channels import has_color
from torchsig.data.images.decoding import decode_input
from torchsig.descriptors.base import Descriptor
from torchsig.functional.channels import GRAY_CHANNEL_NAMES
from torchsig.model.classifier import match_channels
from torchsig.model.preprocess import Preprocess

_READER_THREAD_COUNT = 8


class ColorImageError(Exception):
    """A job with gray columns read a color image, and must restart with RGB columns."""


def apply_color_mode(descriptor: Descriptor, preprocess: Preprocess, channel_names: list[str]) -> Preprocess:
    """Set the gray or RGB ``channel_names`` in ``descriptor``, and return ``preprocess`` with them."""
    preprocess = match_channels(descriptor, preprocess.replace(channels=channel_names))
    # A descriptor may accept only one of the two modes, to which the images are then converted.
    return preprocess.replace(rejects_color=preprocess.channels == channel_names == GRAY_CHANNEL_NAMES)


def contains_color_image(files: Iterable[ImageFile], preprocess: Preprocess) -> bool:
    """Return whether any readable image in ``files`` has color."""
    is_color_image = partial(_is_color_image, preprocess=preprocess)
    with ThreadPoolExecutor(_READER_THREAD_COUNT) as executor:
        return any(executor.map(is_color_image, files, buffersize=2 * _READER_THREAD_COUNT))


def _is_color_image(file: ImageFile, preprocess: Preprocess) -> bool:
    try:
        return not _has_gray_header(file) and has_color(decode_input(file, preprocess))
    except UnreadableImageError:
        return False


def _has_gray_header(file: ImageFile) -> bool:
    """Return whether Pillow identifies ``file`` as single-channel, which does not require decoding it."""
    if file.array is not None or file.channel_files:
        return False
    with suppress(OSError, ValueError, Image.DecompressionBombError), file.path.open("rb") as stream:
        return Image.getmodebase(Image.open(stream, formats=("PNG", "JPEG", "TIFF")).mode) == "L"
    return False
