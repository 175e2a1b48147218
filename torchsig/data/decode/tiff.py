"""Decoding the image in a TIFF file or an OME file set, with the metadata of OME, ImageJ and GDAL."""

import io
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage, TiffPageSeries

from torchsig.data.decode.arrays import move_channels_last
from torchsig.data.decode.companions import AUXILIARY_METADATA_SUFFIX, ImageDirectory, find_ome_set, read_ome_document
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.geotiff import GdalMetadata, has_gdal_metadata, read_gdal_metadata, read_mask_band
from torchsig.data.decode.headers import UnreadableImageError, check_size
from torchsig.data.decode.imagej import get_imagej_calibration, get_imagej_channel_names, get_imagej_pixel_size
from torchsig.data.decode.interpretation import is_piecewise_constant
from torchsig.data.decode.ome import OmeImage, are_valid_channel_names
from torchsig.data.decode.pixel_size import METERS_PER_MICROMETER, convert_resolution, validate_pixel_size
from torchsig.data.decode.tiff_pages import has_alpha_tag, has_high_bit_depth, is_lossy_page, read_page, read_samples
from torchsig.data.decode.truncation import check_complete
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.types import Array

# The letters are tifffile's axis codes.
_STACK_AXIS_NAMES = {"Z": "z", "T": "time"}
_UNLABELED_PAGE_AXIS = "I"
_UNLABELED_ARRAY_AXIS = "Q"
_CHANNEL_AXES = (_UNLABELED_PAGE_AXIS, _UNLABELED_ARRAY_AXIS, "C", "E", "S")


def may_have_high_bit_depth_tiff(stream: BinaryIO, directory: ImageDirectory) -> bool:
    """Return ``False`` if the tags show that the image has 8-bit samples and no calibration."""
    tiff = open_tiff(stream)
    series_list = _select_main_series(tiff)
    page = series_list[0].keyframe if series_list else tiff.pages.first
    return (
        has_high_bit_depth(page)
        or get_imagej_calibration(tiff.imagej_metadata or {}) is not None
        or "GDAL_METADATA" in page.tags
        or AUXILIARY_METADATA_SUFFIX in directory.read_sidecars()
    )


def read_tiff(
    stream: BinaryIO, directory: ImageDirectory, nodata: float | None, *, is_channel_file: bool
) -> DecodedImage:
    """Decode the stored samples of all channels of the single image in a TIFF file.

    Args:
        stream: The content of the TIFF file.
        directory: The directory of the file, which contains its companion files.
        nodata: The stored value of invalid pixels, which replaces the value that the file declares.
        is_channel_file: Whether to omit the channels that the other files of an OME file set contain.
    """
    tiff = open_tiff(stream)
    ome_document = read_ome_document(stream) if tiff.is_ome else None
    if (ome_image := find_ome_set(ome_document, directory)) is not None:
        image = _read_ome_set(ome_image, stream, directory, is_channel_file)
        return image.mask_nodata(nodata).apply_orientation(tiff.pages.first.tags.valueof("Orientation"))

    series_list = _select_main_series(tiff)
    page = series_list[0].keyframe if series_list else tiff.pages.first
    reject_stack_in_page(tiff, page)
    sidecars = directory.read_sidecars()
    gdal_metadata = read_gdal_metadata(stream, sidecars) if has_gdal_metadata(page, sidecars) else None
    imagej_metadata = tiff.imagej_metadata or {}
    if ome_document is not None:
        channel_names = ome_document.get_channel_names(page.imagelength, page.imagewidth)
    elif gdal_metadata is not None and all(gdal_metadata.band_names):
        channel_names = gdal_metadata.band_names
    else:
        channel_names = get_imagej_channel_names(imagej_metadata)

    if has_multiple_planes(tiff) and sum(series.size for series in series_list) > page.size:
        image = _read_channel_pages(series_list)
    else:
        image = read_page(page, stream, has_channel_names=len(channel_names) > 1)
    is_calibratable = image.samples.dtype.kind != "f" and image.samples.itemsize <= 2 and not image.is_rgb
    image = replace(
        _assign_channel_names(image, channel_names),
        pixel_size=_read_pixel_size(tiff, page, series_list),
        is_lossy=is_lossy_page(page),
        value_transform=get_imagej_calibration(imagej_metadata) if is_calibratable else None,
    )
    if (valid_mask := read_mask_band(tiff, image.samples.shape, sidecars)) is not None:
        image = image.restrict_valid_mask(valid_mask)
    if gdal_metadata is not None:
        image = _apply_gdal_metadata(image, gdal_metadata, page)
        nodata = gdal_metadata.nodata if nodata is None else nodata
    return image.mask_nodata(nodata).apply_orientation(page.tags.valueof("Orientation"))


def open_tiff(stream: BinaryIO) -> TiffFile:
    """Open ``stream`` so that tifffile reads no other file, as it would for OME and Micro-Manager metadata."""
    stream.seek(0)
    return TiffFile(stream, _multifile=False, is_mmstack=False, is_ndtiff=False)


def get_series_area(series: TiffPageSeries) -> int:
    """Return the number of pixels in one page of ``series``."""
    return series.keyframe.imagelength * series.keyframe.imagewidth


def has_multiple_planes(tiff: TiffFile) -> bool:
    """Return ``False`` for a single page, whose description may be that of the stack from which it was extracted."""
    return len(tiff.pages) > 1 or bool(tiff.pages.first.subifds) or (tiff.imagej_metadata or {}).get("images", 1) > 1


def reject_stack_in_page(tiff: TiffFile, page: TiffPage) -> None:
    """Raise ``UnreadableImageError`` if the planes of ``page`` are slices or frames."""
    if page.imagedepth > 1:
        _reject_stack_axes("Z")
    # tifffile writes a stack of three or four slices as the samples of one page, and records the axes as metadata.
    shape_metadata = tiff.shaped_metadata[0] if tiff.shaped_metadata else {}
    declared_axes = shape_metadata.get("axes", "")
    if len(declared_axes) == 3 and page.samplesperpixel > 1:
        _reject_stack_axes(declared_axes)


def _reject_stack_axes(axes: str) -> None:
    for axis, axis_name in _STACK_AXIS_NAMES.items():
        if axis in axes.upper():
            raise UnreadableImageError(
                f"the file is a multi-page stack with a {axis_name} axis; save one slice or frame per file"
            )


def _select_main_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """Return the series of the image, without previews and masks. The list is empty for a plain single page."""
    page = tiff.pages.first
    if not has_multiple_planes(tiff) and (not page.description or page.is_shaped):
        return []

    series_list = [series for series in tiff.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    series_list = series_list or list(tiff.series)
    high_bit_depth_series = [series for series in series_list if has_high_bit_depth(series.keyframe)]
    uint8_series = [series for series in series_list if not has_high_bit_depth(series.keyframe)]
    if high_bit_depth_series and uint8_series:
        # The 8-bit pages are previews of a measurement, unless the other pages are their labels.
        has_high_bit_depth_labels = _is_label_image(high_bit_depth_series)
        has_uint8_labels = _is_label_image(uint8_series)
        series_list = uint8_series if has_high_bit_depth_labels and not has_uint8_labels else high_bit_depth_series
    main_series = max(series_list, key=get_series_area)
    return [series for series in series_list if (series.shape, series.dtype) == (main_series.shape, main_series.dtype)]


def _is_label_image(series_list: list[TiffPageSeries]) -> bool:
    """Return whether the largest series in ``series_list`` is piecewise constant."""
    largest_series = max(series_list, key=get_series_area)
    return is_piecewise_constant(read_samples(largest_series.keyframe))


def _read_channel_pages(series_list: list[TiffPageSeries]) -> DecodedImage:
    """Decode an image that has one page for each channel."""
    reference_series = series_list[0]
    axes = reference_series.axes
    shape = reference_series.shape
    if len(series_list) > 1:
        axes = _UNLABELED_PAGE_AXIS + axes
        shape = (len(series_list), *shape)
    dimensions = [index for index, axis in enumerate(axes) if shape[index] > 1 or axis in "YX"]
    squeezed_axes = "".join(axes[index] for index in dimensions)
    squeezed_shape = [shape[index] for index in dimensions]

    non_spatial_axes = "".join(axis for axis in squeezed_axes if axis not in "YX")
    _reject_stack_axes(non_spatial_axes)
    has_multiple_ome_images = len(series_list) > 1 and reference_series.kind == "ome"
    if non_spatial_axes not in _CHANNEL_AXES or has_multiple_ome_images:
        raise UnreadableImageError(
            f"the file is a multi-page TIFF with the axes {axes} and the shape {shape}; save one page per file"
        )
    if any(page is None for page in reference_series.pages):
        raise UnreadableImageError("the metadata declares channels for which the file has no page")

    def arrange_axes(array: Array) -> Array:
        array = array.reshape(squeezed_shape)
        if non_spatial_axes == _UNLABELED_ARRAY_AXIS:
            return move_channels_last(array)
        return np.moveaxis(array, squeezed_axes.index(non_spatial_axes), -1)

    placeholder = arrange_axes(np.broadcast_to(0, shape))
    check_size(*placeholder.shape)
    samples = arrange_axes(np.stack([series.asarray(maxworkers=1) for series in series_list]))
    keyframe = reference_series.keyframe
    has_unlabeled_pages = non_spatial_axes == _UNLABELED_PAGE_AXIS and samples.dtype in (np.uint8, bool)
    image = DecodedImage.from_planes(samples, bit_depth=keyframe.bitspersample)
    return replace(image, has_unlabeled_pages=has_unlabeled_pages)


def _read_ome_set(
    ome_image: OmeImage, stream: BinaryIO, directory: ImageDirectory, is_channel_file: bool
) -> DecodedImage:
    """Decode an image whose channels may be pages of several files, of which ``stream`` is one."""
    planes = ome_image.planes
    if is_channel_file:
        planes = [plane for plane in planes if plane.file_name == ome_image.own_file_name]
    streams = {ome_image.own_file_name: stream}
    pages = []
    for plane in planes:
        if plane.file_name not in streams:
            streams[plane.file_name] = io.BytesIO(directory.read_ome_member(plane.file_name))
            check_complete(streams[plane.file_name])
        pages.append(open_tiff(streams[plane.file_name]).pages[plane.page_index].aspage())
    if len({(page.shape, page.dtype) for page in pages}) > 1:
        raise UnreadableImageError("the files of the OME file set differ in size or dtype")
    page = pages[0]
    if len(pages) == 1:
        image = read_page(page, streams[planes[0].file_name], has_channel_names=len(ome_image.channel_names) > 1)
    else:
        check_size(page.size, 1, len(pages))
        if page.ndim != 2:
            raise UnreadableImageError(f"each channel of an OME file set must be grayscale, got shape {page.shape}")
        samples = np.dstack([channel_page.asarray(maxworkers=1) for channel_page in pages])
        image = DecodedImage.from_planes(samples, bit_depth=page.bitspersample)
    channel_names = ome_image.channel_names
    if len(ome_image.planes) > 1:
        channel_names = [channel_names[plane.channel_index] for plane in planes]
    image = _assign_channel_names(image, channel_names)
    return replace(image, pixel_size=validate_pixel_size(ome_image.pixel_size), is_lossy=is_lossy_page(page))


def _assign_channel_names(image: DecodedImage, channel_names: list[str]) -> DecodedImage:
    if not are_valid_channel_names(channel_names, image.channel_count) or image.is_cmyk:
        return image
    return replace(image, channel_names=channel_names)


def _read_pixel_size(tiff: TiffFile, page: TiffPage, series_list: list[TiffPageSeries]) -> tuple[float, float] | None:
    """Return the pixel size that an instrument's metadata declares, or else that of the resolution tags."""
    if series_list and (size_in_micrometers := series_list[0].mpp):
        width, height = size_in_micrometers
        return validate_pixel_size((height * METERS_PER_MICROMETER, width * METERS_PER_MICROMETER))
    if tiff.is_imagej and (pixel_size := get_imagej_pixel_size(tiff.imagej_metadata or {}, page.get_resolution())):
        return validate_pixel_size(pixel_size)
    if tiff.is_fei:
        scan = (tiff.fei_metadata or {}).get("Scan", {})
        return validate_pixel_size((scan.get("PixelHeight", 0), scan.get("PixelWidth", 0)))
    if page.resolutionunit == RESUNIT.NONE:
        return None
    return convert_resolution(page.get_resolution(RESUNIT.INCH))


def _apply_gdal_metadata(image: DecodedImage, metadata: GdalMetadata, page: TiffPage) -> DecodedImage:
    """Add ``metadata`` to ``image``. A binary alpha band, as gdalwarp writes it, marks the valid pixels."""
    image = replace(
        image,
        georeference=metadata.georeference,
        pixel_size=validate_pixel_size(metadata.pixel_size) or image.pixel_size,
        value_transform=metadata.value_transform or image.value_transform,
    )
    if not has_alpha_tag(page) or image.plane_count == 1 or all(metadata.band_names):
        return image
    alpha = image.samples[..., -1]
    if not np.isin(alpha, (0, 255, image.default_white_level)).all():
        return image
    if not image.has_alpha:
        channel_names = {1: GRAY_CHANNEL_NAMES, 3: RGB_CHANNEL_NAMES}.get(image.plane_count - 1)
        image = replace(image, samples=image.samples[..., :-1], channel_names=channel_names)
    return _assign_channel_names(image, metadata.band_names[:-1]).restrict_valid_mask(alpha > 0)
