"""Encoding arrays as the bytes of image files."""

import io

import numpy as np
import tifffile
from PIL import Image


def encode_with_pillow(image, file_format, **encoder_options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    stream = io.BytesIO()
    image.save(stream, file_format, **encoder_options)
    return stream.getvalue()


def encode_tiff(array, **encoder_options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, array, **encoder_options)
    return stream.getvalue()


def encode_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()
