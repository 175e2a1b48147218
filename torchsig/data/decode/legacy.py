"""Decoding files as the releases with checkpoint formats 1 and 2 did, so that their models keep their outputs.

Those releases read the colors that a viewer shows, and ignored nodata, calibrations and GDAL's other metadata.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tifffile import PHOTOMETRIC

from torchsig.data.decode import ImageSource, SingleSource, decode_source, open_checked_stream
from torchsig.data.decode.arrays import NPY_SIGNATURE
from torchsig.data.decode.channel_stacking import stack_channels
from torchsig.data.decode.companions import FileSet, ImageDirectory
from torchsig.data.decode.compression import JPEG_SIGNATURE
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.headers import open_pillow_image, read_header
from torchsig.data.decode.interpretation import convert_to_standard_colors, expand_palette
from torchsig.data.decode.pillow_formats import convert_pillow_image, read_pillow_format
from torchsig.data.decode.tiff import get_series_area, has_multiple_planes, open_tiff, read_tiff, reject_stack_in_page
from torchsig.data.decode.tiff_pages import read_page, read_palette
from torchsig.data.decode.tiff_structure import TIFF_SIGNATURES


def decode_legacy_samples(source: ImageSource, min_edge_length: int | None, nodata: float | None) -> DecodedImage:
    """Replace ``decode_samples`` for a model of checkpoint format 1 or 2."""
    if isinstance(source, Mapping):
        return stack_channels(
            {name: _decode_image(path, min_edge_length, nodata, is_channel_file=True) for name, path in source.items()}
        )
    return _decode_image(source, min_edge_length, nodata, is_channel_file=False)


def _decode_image(
    source: SingleSource, min_edge_length: int | None, nodata: float | None, *, is_channel_file: bool
) -> DecodedImage:
    if isinstance(source, Path | bytes | FileSet):
        with open_checked_stream(source) as stream:
            header = read_header(stream)
            if header.startswith(TIFF_SIGNATURES):
                source = _read_tiff(stream, ImageDirectory.from_source(source), is_channel_file)
            elif not header.startswith(NPY_SIGNATURE):
                source = _read_pillow_format(stream, min_edge_length)
    image = decode_source(source, min_edge_length, nodata)
    return convert_to_standard_colors(image if image.palette is None else expand_palette(image, image.palette))


def _read_pillow_format(stream: BinaryIO, min_edge_length: int | None) -> DecodedImage:
    image = read_pillow_format(stream, min_edge_length)
    is_12bit_jpeg = image.has_high_bit_depth and read_header(stream).startswith(JPEG_SIGNATURE)
    if is_12bit_jpeg or not (image.has_high_bit_depth or image.value_transform):
        return image
    # Pillow scales gray samples to 16 bits and color samples to 8. It decoded all but PNG and color JPEG 2000 files.
    pillow_image = open_pillow_image(stream)
    if pillow_image.format == "PNG" or (pillow_image.format == "JPEG2000" and image.plane_count > 1):
        return image
    return convert_pillow_image(pillow_image)


def _read_tiff(stream: BinaryIO, directory: ImageDirectory, is_channel_file: bool) -> DecodedImage:
    tiff = open_tiff(stream)
    page = tiff.pages.first
    is_single_page = not (tiff.is_ome or tiff.is_imagej)
    if is_single_page and has_multiple_planes(tiff):
        series_list = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
        main_series = max(series_list, key=get_series_area)
        page = main_series.keyframe
        layout = (main_series.shape, main_series.dtype)
        sample_count = sum(series.size for series in series_list if (series.shape, series.dtype) == layout)
        is_single_page = page.size == sample_count
    if is_single_page:
        reject_stack_in_page(tiff, page)
        image = read_page(page, stream, has_channel_names=False).apply_orientation(page.tags.valueof("Orientation"))
    else:
        image = read_tiff(stream, directory, None, is_channel_file=is_channel_file)
        image = replace(image, value_transform=None, valid_mask=None, valid_planes=None)
    if image.channel_count > 1:
        return image
    if page.photometric == PHOTOMETRIC.PALETTE:
        return replace(image, palette=read_palette(page))
    return replace(image, is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE)
