"""Models of earlier checkpoint formats receive the pixels that they were trained on."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from tests.data.encoders import encode_tiff, encode_with_pillow
from torchsig import Preprocess
from torchsig.data.images import read_image

PLANES = np.random.default_rng(0).integers(0, 256, (16, 16, 4), dtype=np.uint8)
GRAY = PLANES[..., 0]
GRAY_12 = GRAY.astype(np.uint16) * 16
GREEN_COLORMAP = np.uint16([[0], [256], [0]]) * np.arange(256, dtype=np.uint16)
GDAL_NODATA_TAG = 42113
RGBA_IMAGE = Image.fromarray(PLANES)
# Each file has the pixels from 0 to 1 that release 0.2.0 decoded.
CONTENT_AND_EXPECTED_PIXELS = {
    "pgm": (b"P5 16 16 4095\n" + GRAY_12.astype(">u2").tobytes(), GRAY_12 / 4095),
    "jpeg2000": (imagecodecs.jpeg2k_encode(GRAY_12, level=0, bitspersample=12), GRAY_12 / 4096),
    "colormap": (encode_tiff(GRAY, imagej=True, colormap=GREEN_COLORMAP), np.dstack([GRAY / 255]) * [0, 1, 0]),
    "inverting lut": (encode_tiff(GRAY, imagej=True, photometric="miniswhite"), 1 - GRAY / 255),
    "calibration": (encode_tiff(GRAY, imagej=True, metadata={"cf": 0, "c0": 5, "c1": 2}), GRAY / 255),
    "nodata": (encode_tiff(GRAY, extratags=[(GDAL_NODATA_TAG, "s", 0, str(GRAY[0, 0]))]), GRAY / 255),
    "alpha": (
        encode_with_pillow(RGBA_IMAGE, "PNG"),
        1 - (1 - PLANES[..., :3] / 255) * (PLANES[..., 3:] / 255),
    ),
}


@pytest.mark.parametrize("name", CONTENT_AND_EXPECTED_PIXELS)
def test_legacy_decoding_returns_the_pixels_of_the_earlier_release(name):
    content, expected = CONTENT_AND_EXPECTED_PIXELS[name]
    image = read_image(content, Preprocess(16, has_legacy_decoding=True)).permute(1, 2, 0)
    pixels = image if image.is_floating_point() else image / 255
    np.testing.assert_allclose(pixels, np.broadcast_to(np.atleast_3d(expected), pixels.shape), atol=0.5 / 255)
