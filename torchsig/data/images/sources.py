"""Listing the images in a Python value: a directory, or a collection of paths, arrays, PIL images or tensors."""

from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image

from torchsig.data.decode.pillow_formats import convert_pillow_image
from torchsig.data.files import ImageFile, find_images
from torchsig.data.storage.paths import create_path
from torchsig.data.storage.references import Reference, get_reference_names, is_collection
from torchsig.errors import InputError

# A 3-D array is one image if its last axis is at most this long, or `_MIN_EDGE_TO_CHANNEL_RATIO` times shorter than
# both other axes.
_RGBA_CHANNEL_COUNT = 4
_MIN_EDGE_TO_CHANNEL_RATIO = 8


def list_images(images: Any, image_column: str | None = None) -> list[ImageFile]:
    """List images without decoding any file.

    Args:
        images: A ``root`` that ``find_images`` accepts, or a mapping, sequence, pandas Series, array or tensor of
            images. Each image is a path, a PIL image, an ``(H, W)`` or ``(H, W, C)`` array, or a ``(C, H, W)`` tensor.
            An ``ImageFile`` that was listed earlier is returned as it is.
        image_column: The column of images or paths, if ``images`` names a table that has several.

    Returns:
        The images of a collection in its order. Their names are ``str(key)`` for a mapping, and the index labels for a
        Series of in-memory images with a text index. Otherwise a name is the image's path or its position.

    Raises:
        InputError: If there is no image, an image has an unsupported type or shape, or two keys have the same text.
    """
    if isinstance(images, Iterator):
        images = list(images)
    if (roots := get_roots(images)) is not None:
        return find_images(roots, image_column)
    is_named_series = is_text_indexed_series(images) and not all(isinstance(image, str | PathLike) for image in images)
    if isinstance(images, Mapping) or is_named_series:
        files = [_create_image_file(name, image) for name, image in stringify_keys(images, "images").items()]
    else:
        files = _list_sequence(images)
    if not files:
        raise InputError(f"The {type(images).__name__} contains no images.")
    return files


def get_roots(images: Any) -> list[Reference] | None:
    """Return ``images`` as roots for ``find_images`` if it is one path, or paths of which one is not an image file."""
    if isinstance(images, str | PathLike):
        return [images]
    references = _list_references(images)
    return references if any(map(is_collection, references)) else None


def is_gray_stack(images: Any) -> bool:
    """Return whether ``images`` is a 3-D array, which is read as ``(N, H, W)`` but may be one multichannel image."""
    return isinstance(images, np.ndarray) and images.ndim == 3


def is_text_indexed_series(value: Any) -> bool:
    """Return whether ``value`` is a pandas Series whose index labels are all strings, without importing pandas."""
    is_series = hasattr(value, "iloc") and value.ndim == 1
    return is_series and all(isinstance(label, str) for label in value.index)


def stringify_keys(mapping: Mapping[Any, Any], argument_name: str) -> dict[str, Any]:
    """Return ``mapping`` with the keys ``str(key)``. Raise ``InputError``, naming ``argument_name``, if two collide."""
    values_by_name = {}
    original_keys: dict[str, Any] = {}
    for key, value in mapping.items():
        name = str(key)
        if name in original_keys:
            raise InputError(
                f"The keys of {argument_name} must be unique as strings, got {original_keys[name]!r} and {key!r}."
            )
        original_keys[name] = key
        values_by_name[name] = value
    return values_by_name


def _list_sequence(images: Any) -> list[ImageFile]:
    if isinstance(images, Image.Image) or (isinstance(images, torch.Tensor) and images.ndim == 3):
        images = [images]
    shape = tuple(getattr(images, "shape", ()))
    is_single_column = len(shape) == 2 and shape[1] == 1
    if is_single_column:
        images = np.asarray(images)[:, 0]
    elif _is_single_image_shape(shape):
        raise InputError(
            f"Images must be (N, H, W), (N, H, W, C) or one column of paths, got shape {shape}. "
            "Put a single image in a list, and reshape flattened images."
        )
    elif not np.iterable(images):
        raise InputError(f"Images must be a path, a sequence or a mapping, got {type(images).__name__}.")

    images = list(images)
    path_names = iter(get_reference_names([image for image in images if isinstance(image, str | PathLike)]))
    return [
        _create_image_file(next(path_names) if isinstance(image, str | PathLike) else str(index), image)
        for index, image in enumerate(images)
    ]


def _list_references(images: Any) -> list[Reference]:
    """Return the elements of a sequence or a single column if all are paths, and otherwise an empty list."""
    if isinstance(images, Mapping) or not np.iterable(images):
        return []
    element_shape = tuple(getattr(images, "shape", ()))[1:]
    if element_shape == (1,):
        images = np.asarray(images)[:, 0]
    elif element_shape:
        return []
    return list(images) if all(isinstance(image, str | PathLike) for image in images) else []


def _is_single_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether ``shape`` is ``(H, W)``, or has a last axis that is short enough to be the channel axis."""
    if len(shape) != 3:
        return len(shape) == 2
    height, width, channel_count = shape
    return channel_count <= max(_RGBA_CHANNEL_COUNT, min(height, width) // _MIN_EDGE_TO_CHANNEL_RATIO)


def _create_image_file(name: str, image: Any) -> ImageFile:
    if isinstance(image, ImageFile):
        return image
    if isinstance(image, str | PathLike):
        return ImageFile(name, create_path(image))
    if isinstance(image, Image.Image):
        return ImageFile(name, array=convert_pillow_image(image))
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise InputError(f"Image {name} must be a path, an array, a tensor or a PIL image, got {type(image).__name__}.")
    if image.ndim not in (2, 3) or 0 in image.shape:
        raise InputError(f"Image {name} must be (H, W), (H, W, C) or (C, H, W), got shape {tuple(image.shape)}.")
    return ImageFile(name, array=image)
