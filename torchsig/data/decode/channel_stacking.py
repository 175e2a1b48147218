"""Stacking the images of separate files as the channels of one image."""

import numpy as np

from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.headers import UnreadableImageError
from torchsig.types import Array


def stack_channels(channel_images: dict[str, DecodedImage]) -> DecodedImage:
    """Stack one plane of each image in ``channel_images``, under the name that is its key."""
    sizes = {name: image.samples.shape[:2] for name, image in channel_images.items()}
    if len(set(sizes.values())) > 1:
        size_list = ", ".join(f"{name} {width}×{height}" for name, (height, width) in sizes.items())
        raise UnreadableImageError(f"the channel files differ in size: {size_list}")
    images = list(channel_images.values())
    reference_image = images[0]
    stacked_image = DecodedImage(
        np.dstack([_extract_plane(image, name) for name, image in channel_images.items()]),
        channel_names=list(channel_images),
        pixel_size=reference_image.pixel_size,
        georeference=reference_image.georeference,
        orientation=reference_image.orientation,
        is_lossy=any(image.is_lossy for image in images),
    )
    if all(image.valid_mask is None for image in images):
        return stacked_image
    all_valid = np.ones(reference_image.samples.shape[:2], bool)
    valid_planes = np.dstack([all_valid if image.valid_mask is None else image.valid_mask for image in images])
    # This is the rule of `mask_nodata`: an 8-bit pixel is valid if any channel is.
    if stacked_image.has_high_bit_depth:
        return stacked_image.restrict_valid_planes(valid_planes)
    return stacked_image.restrict_valid_mask(valid_planes.any(axis=2))


def _extract_plane(image: DecodedImage, channel_name: str) -> Array:
    """Return the only channel, the maximum of the components of a false-color image, or ``channel_name``."""
    if image.channel_count == 1 or image.is_rgb:
        return np.asarray(image.color_samples.max(axis=2))
    if image.channel_names and channel_name in image.channel_names:
        return image.samples[..., image.channel_names.index(channel_name)]
    raise UnreadableImageError(
        f"the file of channel {channel_name} must be grayscale or RGB, got {image.channel_count} channels"
    )
