"""Decoding an image with the options of a ``Preprocess``."""

from dataclasses import replace

import numpy as np

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.legacy import decode_legacy_samples
from torchsig.data.files import ImageFile
from torchsig.data.images.channels import select_channels
from torchsig.data.images.snapshots import decode_file
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option


def decode_input(file: ImageFile, preprocess: Preprocess, min_edge_length: int | None = None) -> DecodedImage:
    """Decode all planes of ``file``. Only nodata in the channels of ``preprocess`` makes a pixel invalid."""
    if preprocess.has_legacy_decoding:
        image = decode_legacy_samples(file.source, min_edge_length, preprocess.nodata_value)
    else:
        image = decode_file(file, min_edge_length, preprocess.nodata_value)
    if image.valid_planes is None or preprocess.channels is None:
        return image
    valid_channels = select_channels(replace(image, samples=image.valid_planes.view(np.uint8)), preprocess).samples
    has_data = valid_channels.any(axis=(0, 1))
    if has_data.any() and not has_data.all():
        raise UnreadableImageError(
            f"the channel {preprocess.channels[has_data.argmin()]} contains only nodata pixels; select the others "
            f"with {format_option('data.channels')}"
        )
    # The planes that are not selected may hold NaN at valid pixels.
    samples = np.where(image.valid_planes, image.samples, 0)
    image = replace(image, samples=samples, valid_mask=None, valid_planes=None)
    return image.restrict_valid_mask(valid_channels.all(axis=2))
