"""Reading the nodata value and the scale that GDAL stores in or beside a PNG or JPEG 2000 file."""

from dataclasses import replace
from typing import BinaryIO

from torchsig.data.decode.companions import AUXILIARY_METADATA_SUFFIX, ImageDirectory
from torchsig.data.decode.compression import JP2_SIGNATURE, PNG_SIGNATURE
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.geotiff import read_gdal_metadata

_PNG_BIT_DEPTH = slice(24, 25)
_PNG_COLOR_TYPE = slice(25, 26)
_GRAY_AND_RGB_COLOR_TYPES = (b"\0", b"\2")
# GDAL writes the nodata value as the chunk `tRNS`, before any other optional chunk.
_PNG_SECOND_CHUNK_TYPE = slice(37, 41)


def find_gdal_driver(header: bytes) -> str | None:
    """Return GDAL's driver for a JPEG 2000 file, or for a gray or RGB PNG file with 16 bits or a transparent value.

    Other PNG files are excluded, because each sidecar lookup is one request to a remote store.
    """
    if header.startswith(JP2_SIGNATURE):
        return "JP2OpenJPEG"
    if not header.startswith(PNG_SIGNATURE) or header[_PNG_COLOR_TYPE] not in _GRAY_AND_RGB_COLOR_TYPES:
        return None
    has_16_bits = header[_PNG_BIT_DEPTH] == bytes([16])
    has_transparent_value = header[_PNG_SECOND_CHUNK_TYPE] == b"tRNS"
    return "PNG" if has_16_bits or has_transparent_value else None


def apply_sidecar_metadata(
    image: DecodedImage, stream: BinaryIO, directory: ImageDirectory, driver: str, nodata: float | None
) -> DecodedImage:
    """Return ``image`` with its scale and its valid pixels. ``nodata`` replaces the value of the sidecar.

    The transparent value of a PNG file with a sidecar is nodata too.
    """
    if sidecars := directory.read_sidecars([AUXILIARY_METADATA_SUFFIX]):
        metadata = read_gdal_metadata(stream, sidecars, driver)
        image = replace(image, value_transform=metadata.value_transform)
        if driver == "PNG" and image.has_alpha:
            valid_mask = image.samples[..., -1] > 0
            image = replace(image, samples=image.color_samples, has_alpha=False).restrict_valid_mask(valid_mask)
        elif nodata is None:
            nodata = metadata.nodata
    return image.mask_nodata(nodata)
