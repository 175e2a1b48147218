"""Reading an entire image as the input of a descriptor or of a model."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Literal, overload

import torch
from torch import Tensor

from torchsig.data import decode
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.files import ImageFile
from torchsig.data.images.batches import DescriptorInput
from torchsig.data.images.decoding import decode_input
from torchsig.data.images.nodata import check_undeclared_nodata
from torchsig.data.images.preparation import get_min_decoded_size, prepare_image, resolve_image_settings
from torchsig.data.images.source_image import SourceImage
from torchsig.data.storage.paths import create_path
from torchsig.functional.masks import fill_background_same_dtype
from torchsig.model.preprocess import Preprocess

type ImagePath = str | PathLike[str] | decode.ImageSource


@overload
def read_image(path: ImagePath, preprocess: Preprocess, return_mask: Literal[False] = False) -> Tensor: ...


@overload
def read_image(path: ImagePath, preprocess: Preprocess, return_mask: Literal[True]) -> tuple[Tensor, Tensor]: ...


def read_image(path: ImagePath, preprocess: Preprocess, return_mask: bool = False) -> Tensor | tuple[Tensor, Tensor]:
    """Read one image exactly as ``predict`` reads it.

    Args:
        path: An image file, an array, or a dict from each channel's name to its file.
        preprocess: The model's ``preprocess``.
        return_mask: Whether to return the mask ``(1, H, W)`` of the valid pixels too, which is the model's second
            argument. Nodata pixels hold the mean of the others.

    Returns:
        A tensor ``(C, H, W)`` for which that model returns the probabilities of ``predict``, and the requested mask.
    """
    source = create_path(path) if isinstance(path, str | PathLike) else path
    decoded_image = decode_input(ImageFile("", Path(), content=source), preprocess, get_min_decoded_size(preprocess))
    is_from_file = isinstance(path, str | PathLike | Mapping)
    image, mask = prepare_whole_image(decoded_image, preprocess, is_from_file=is_from_file)
    image = preprocess.as_input(image if mask is None else fill_background_same_dtype(image, mask))
    if not return_mask:
        return image
    if mask is None:
        mask = torch.ones_like(image[:1], dtype=torch.bool)
    return image, mask


def prepare_whole_image(
    decoded_image: DecodedImage, preprocess: Preprocess, *, check_range: bool = False, is_from_file: bool = False
) -> DescriptorInput:
    """Apply ``prepare_image``, and return a mask too if ``decoded_image`` has invalid pixels."""
    decoded_image, image_preprocess = resolve_image_settings(decoded_image, preprocess)
    if decoded_image.valid_mask is None:
        check_undeclared_nodata(decoded_image, preprocess)
        image = prepare_image(decoded_image, image_preprocess, check_range=check_range, is_from_file=is_from_file)
        return DescriptorInput(image)
    if not decoded_image.valid_mask.any():
        raise decode.UnreadableImageError("the image contains only nodata pixels")
    if preprocess.regions or preprocess.tile:
        decoded_image, image_preprocess = resolve_image_settings(
            decoded_image, preprocess.replace(regions=None, tile=None)
        )
    return SourceImage.from_decoded_image(decoded_image, None, image_preprocess, check_range).crop_region(0)
