"""Decoding images, masks and label images to their samples and the metadata that their files declare."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from torchsig.data.decode.arrays import NPY_SIGNATURE, convert_array, read_npy
from torchsig.data.decode.channel_stacking import stack_channels
from torchsig.data.decode.companions import (
    AUXILIARY_METADATA_SUFFIX,
    FileSet,
    ImageDirectory,
    collect_companions,
    find_ome_set,
    read_ome_document,
)
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.headers import MAX_PIXELS, UnreadableImageError, read_header
from torchsig.data.decode.interpretation import interpret_samples
from torchsig.data.decode.library_logs import is_decoding
from torchsig.data.decode.ome import validate_file_name
from torchsig.data.decode.pillow_formats import is_high_bit_depth_pillow_format, read_pillow_format
from torchsig.data.decode.sidecar_metadata import apply_sidecar_metadata, find_gdal_driver
from torchsig.data.decode.tiff import may_have_high_bit_depth_tiff, read_tiff
from torchsig.data.decode.tiff_structure import TIFF_SIGNATURES
from torchsig.data.decode.truncation import check_complete
from torchsig.types import Array

__all__ = [
    "MAX_PIXELS",
    "ImageSource",
    "SingleSource",
    "UnreadableImageError",
    "attach_companions",
    "decode_image",
    "decode_samples",
    "decode_source",
    "decode_stored_samples",
    "find_channel_files",
    "may_have_high_bit_depth",
    "open_checked_stream",
]

# A file path, the bytes of a file or of a set of files, or an in-memory image.
SingleSource = Path | bytes | FileSet | Array | Tensor | DecodedImage
# A `SingleSource`, or a mapping from channel name to file path.
ImageSource = SingleSource | Mapping[str, Path]


def decode_image(source: ImageSource, *, min_side: int | None = None, white_level: float | None = None) -> Tensor:
    """Decode all channels of an image, apply its EXIF orientation, and composite transparency over white.

    This function is thread-safe.

    Args:
        source: A file path, the bytes of a file, an array, a tensor, or a mapping from channel name to file path.
        min_side: The length of the shorter edge to which the caller will resize. A JPEG file is then decoded at 1/2,
            1/4 or 1/8 scale, provided that its shorter edge stays at least ``2 * min_side``.
        white_level: The sample value that maps to 1 in an image with more than 8 bits per sample. The default is the
            maximum of the bit depth for integers, and 1 for floats.

    Returns:
        A ``(C, H, W)`` tensor with channels-last strides. It is ``uint8`` for up to 8 bits per sample. Otherwise it is
        ``sample / white_level`` in float32, without clipping. Nodata pixels are 0.

    Raises:
        UnreadableImageError: If ``source`` cannot be decoded. The message contains the cause, but no file name.
    """
    pixels = decode_samples(source, min_side).render_pixels(white_level)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def decode_samples(
    source: ImageSource, min_edge_length: int | None = None, nodata: float | None = None
) -> DecodedImage:
    """Decode ``source`` to measured values: gray, sRGB or calibrated channels.

    ``source`` and ``min_edge_length`` are the ``source`` and ``min_side`` of ``decode_image``. ``nodata`` is the stored
    value of invalid pixels, and replaces the value that the file declares.
    """
    if isinstance(source, Mapping):
        channel_images = _decode_channel_files(source, min_edge_length, nodata)
        return stack_channels({name: interpret_samples(image) for name, image in channel_images.items()})
    return interpret_samples(decode_source(source, min_edge_length, nodata))


def decode_stored_samples(
    source: ImageSource, min_edge_length: int | None = None, nodata: float | None = None
) -> DecodedImage:
    """Decode ``source`` to its stored values, such as palette indices or bits, and apply only its EXIF orientation."""
    if isinstance(source, Mapping):
        return stack_channels(_decode_channel_files(source, min_edge_length, nodata))
    return decode_source(source, min_edge_length, nodata)


def attach_companions(content: bytes, directory: ImageDirectory, *, is_channel_file: bool = False) -> bytes | FileSet:
    """Return a source that decodes as the file with ``content`` does in ``directory``, without further file access.

    ``is_channel_file`` is whether the source will be a value in a mapping from channel name to file.
    """
    if find_gdal_driver(content):
        sidecar_name = directory.file_name + AUXILIARY_METADATA_SUFFIX
        sidecar = directory.read_file(sidecar_name)
        return FileSet(directory.file_name, content, {sidecar_name: sidecar}) if sidecar else content
    if not content.startswith(TIFF_SIGNATURES):
        return content
    with _open_stream(content) as stream:
        companions = collect_companions(stream, directory, is_channel_file=is_channel_file)
    # A channel file needs its name even without companions, since OME metadata identifies its planes by that name.
    return FileSet(directory.file_name, content, companions) if companions or is_channel_file else content


def find_channel_files(path: Path) -> dict[str, Path] | None:
    """Return the file of each channel if ``path`` is one of several files of an OME image, and ``None`` otherwise."""
    with _open_stream(path) as stream:
        is_tiff = read_header(stream).startswith(TIFF_SIGNATURES)
        ome_image = find_ome_set(read_ome_document(stream), ImageDirectory.from_source(path)) if is_tiff else None
    if ome_image is None or len({plane.file_name for plane in ome_image.planes}) == 1:
        return None
    channel_paths = {}
    for channel_name, plane in zip(ome_image.channel_names, ome_image.planes, strict=True):
        is_own_file = plane.file_name == ome_image.own_file_name
        channel_paths[channel_name] = path if is_own_file else path.with_name(validate_file_name(plane.file_name))
    return channel_paths


def may_have_high_bit_depth(source: ImageSource) -> bool:
    """Return ``False`` if the dtype or the file header shows that ``source`` decodes to ``uint8`` samples."""
    if isinstance(source, DecodedImage):
        return source.has_high_bit_depth
    if isinstance(source, Tensor):
        return source.dtype not in (torch.uint8, torch.bool)
    if isinstance(source, np.ndarray):
        return bool(source.dtype != np.uint8)
    if isinstance(source, Mapping):
        return any(may_have_high_bit_depth(path) for path in source.values())
    with _open_stream(source) as stream:
        header = read_header(stream)
        if header.startswith(TIFF_SIGNATURES):
            return may_have_high_bit_depth_tiff(stream, ImageDirectory.from_source(source))
        return header.startswith(NPY_SIGNATURE) or is_high_bit_depth_pillow_format(stream)


def _decode_channel_files(
    sources: Mapping[str, Path], min_edge_length: int | None, nodata: float | None
) -> dict[str, DecodedImage]:
    return {
        name: decode_source(source, min_edge_length, nodata, is_channel_file=True) for name, source in sources.items()
    }


def decode_source(
    source: str | SingleSource,
    min_edge_length: int | None,
    nodata: float | None,
    *,
    is_channel_file: bool = False,
) -> DecodedImage:
    """Apply ``decode_stored_samples`` to one file or array, which may be one channel of an image."""
    if isinstance(source, DecodedImage):
        return source.mask_nodata(nodata)
    if isinstance(source, np.ndarray | Tensor):
        return convert_array(source).mask_nodata(nodata)
    if isinstance(source, str):
        source = Path(source)
    with open_checked_stream(source) as stream:
        header = read_header(stream)
        if header.startswith(TIFF_SIGNATURES):
            return read_tiff(stream, ImageDirectory.from_source(source), nodata, is_channel_file=is_channel_file)
        if header.startswith(NPY_SIGNATURE):
            return read_npy(stream).mask_nodata(nodata)
        image = read_pillow_format(stream, min_edge_length)
        if driver := find_gdal_driver(header):
            return apply_sidecar_metadata(image, stream, ImageDirectory.from_source(source), driver, nodata)
        return image.mask_nodata(nodata)


@contextmanager
def open_checked_stream(source: Path | bytes | FileSet) -> Iterator[BinaryIO]:
    """Open ``source`` for decoding. Truncation and any exception in the block raise ``UnreadableImageError``."""
    with _open_stream(source) as stream:
        check_complete(stream)
        yield stream


@contextmanager
def _open_stream(source: Path | bytes | FileSet) -> Iterator[BinaryIO]:
    """Open ``source``, drop the decoders' log records, and convert their exceptions to ``UnreadableImageError``."""
    if isinstance(source, FileSet):
        source = source.content
    try:
        with (
            is_decoding.set(True),
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream,
        ):
            yield stream
    except UnreadableImageError:
        raise
    except MemoryError as error:
        raise UnreadableImageError("not enough memory to decode the file") from error
    except Exception as error:  # Decoders raise arbitrary exception types for corrupt data.
        if isinstance(error, OSError) and error.filename:
            raise UnreadableImageError(str(error.strerror).lower()) from error
        raise UnreadableImageError(f"truncated or corrupt ({str(error) or type(error).__name__})") from error
