"""Reading what GDAL stores in or beside a TIFF file: nodata, masks, band names, scales and the georeference."""

import io
import math
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tifffile import TIFF, TiffFile, TiffPage

from torchsig.data.decode.companions import AUXILIARY_METADATA_SUFFIX, MASK_SUFFIX, WORLD_FILE_SUFFIX
from torchsig.data.decode.decoded_image import Georeference
from torchsig.data.decode.headers import UnreadableImageError, check_size, read_content
from torchsig.data.decode.truncation import check_complete
from torchsig.types import Array

_GDAL_TAG_CODES = [
    TIFF.TAGS[name]
    for name in ("GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag", "GDAL_METADATA", "GDAL_NODATA")
]
_MEMORY_FILE_NAMES = {AUXILIARY_METADATA_SUFFIX: "image.tif.aux.xml", WORLD_FILE_SUFFIX: "image.tfw"}
_EQUATORIAL_RADIUS = 6_378_137
# `warnings.catch_warnings` changes process-wide state.
_WARNINGS_LOCK = threading.Lock()


class GdalMetadata(NamedTuple):
    """The fields of a ``DecodedImage`` that GDAL declares, and the stored value of invalid pixels."""

    nodata: float | None
    band_names: list[str]
    value_transform: Callable[[Array], Array] | None
    georeference: Georeference | None
    pixel_size: tuple[float, float] | None


def has_gdal_metadata(page: TiffPage, sidecars: Mapping[str, bytes]) -> bool:
    """Return whether ``page`` has GeoTIFF or GDAL tags, or ``sidecars`` has a file with such metadata."""
    return any(code in page.tags for code in _GDAL_TAG_CODES) or not sidecars.keys().isdisjoint(_MEMORY_FILE_NAMES)


def read_gdal_metadata(stream: BinaryIO, sidecars: Mapping[str, bytes], driver: str = "GTiff") -> GdalMetadata:
    """Read the metadata of the file in ``stream`` with the GDAL driver named ``driver``.

    GDAL receives only in-memory copies of ``stream`` and ``sidecars``. Pixels, masks and overviews are never read
    through it, because it would open any path or URL that the metadata names.
    """
    from rasterio.errors import NotGeoreferencedWarning
    from rasterio.io import MemoryFile

    directory_name = uuid.uuid4().hex
    content = read_content(stream)
    with ExitStack() as stack:
        memory_file = stack.enter_context(MemoryFile(content, dirname=directory_name, filename="image.tif"))
        for suffix, file_name in _MEMORY_FILE_NAMES.items():
            if suffix in sidecars:
                stack.enter_context(MemoryFile(sidecars[suffix], dirname=directory_name, filename=file_name))
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            dataset = stack.enter_context(memory_file.open(driver=driver))
        is_scaled = set(dataset.scales) != {1} or set(dataset.offsets) != {0}
        transform, crs = dataset.transform, dataset.crs
        has_transform = not transform.is_identity
        return GdalMetadata(
            nodata=dataset.nodata,
            band_names=[description or "" for description in dataset.descriptions],
            value_transform=partial(_apply_scales, dataset.scales, dataset.offsets) if is_scaled else None,
            georeference=Georeference(transform[:6], crs.to_wkt() if crs else None) if has_transform else None,
            pixel_size=_compute_pixel_size(transform, crs) if has_transform and crs else None,
        )


def read_mask_band(tiff: TiffFile, shape: Sequence[int], sidecars: Mapping[str, bytes]) -> Array | None:
    """Return the valid pixels of an image of ``shape`` by its mask page or its ``.msk`` file, if it has either."""
    height, width = shape[:2]
    # In OME and ImageJ files, all pages are channels.
    pages = () if tiff.is_ome or tiff.is_imagej else (page.aspage() for page in tiff.pages[1:])
    mask_page = next((page for page in pages if page.is_mask and not page.is_reduced), None)
    if mask_page is None and MASK_SUFFIX in sidecars:
        mask_stream = io.BytesIO(sidecars[MASK_SUFFIX])
        check_complete(mask_stream)
        mask_page = TiffFile(mask_stream).pages.first
    if mask_page is None:
        return None
    if (mask_page.imagedepth, mask_page.imagelength, mask_page.imagewidth) != (1, height, width):
        raise UnreadableImageError(
            f"the mask band has the size {mask_page.imagewidth}×{mask_page.imagelength}, and the image {width}×{height}"
        )
    check_size(height, width, mask_page.samplesperpixel)
    return np.asarray(mask_page.asarray(squeeze=False, maxworkers=1).all(axis=(0, 1, 4)))


def _compute_pixel_size(transform: Any, crs: Any) -> tuple[float, float]:
    """Return the pixel height and width in meters. An angular unit is converted to its arc length at the equator."""
    _, unit_size = crs.units_factor
    if crs.is_geographic:
        unit_size *= _EQUATORIAL_RADIUS
    return math.hypot(transform.b, transform.e) * unit_size, math.hypot(transform.a, transform.d) * unit_size


def _apply_scales(scales: Sequence[float], offsets: Sequence[float], samples: Array) -> Array:
    band_count = samples.shape[2]
    values = samples.astype(np.result_type(samples, np.float32))
    # A nodata value may overflow.
    with np.errstate(over="ignore", invalid="ignore"):
        values *= scales[:band_count]
        values += offsets[:band_count]
    return values
