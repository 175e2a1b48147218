"""Synthetic textures and regions for the tests of masks, objects and tiles."""

from pathlib import Path

import numpy as np
import pandas as pd

import torchsig
from tests.support import make_noise_image, save_image

TEXTURE_NAMES = ("plain", "striped")
IMAGE_SHAPE = (48, 60)
LBP_FLAGS = {"model.descriptor": "LBPDescriptor"}
NATIVE_LBP_OPTIONS = {"resize": "native", "descriptor": torchsig.LBPDescriptor()}


def get_float_values(table):
    """Return the features or probabilities of ``table``, without its identifier columns."""
    return table.select_dtypes("float32").to_numpy()


def make_disk_mask(shape, center_y, center_x, radius):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return np.hypot(rows - center_y, columns - center_x) <= radius


def make_texture(texture_name, seed, shape=IMAGE_SHAPE):
    """Return gray noise, with vertical stripes of period 4 if ``texture_name`` is ``"striped"``."""
    pixels = make_noise_image(120, seed, shape, noise=20)[..., 0]
    if texture_name == "striped":
        pixels = pixels + np.where(np.arange(shape[1]) % 4 < 2, 25, -25)
    return pixels.astype(np.uint8)


def write_cell_images(root, image_count, seed=0):
    """Write ``image_count`` six-cell images and Cellpose label images to ``root``, and return the label table."""
    shape = (50, 75)
    rows = []
    for image_index in range(image_count):
        image = make_texture("plain", [seed, image_index], shape) // 3
        label_image = np.zeros(shape, np.uint16)
        for cell_index in range(6):
            texture_name = TEXTURE_NAMES[(cell_index + image_index) % 2]
            grid_row, grid_column = divmod(cell_index, 3)
            cell_mask = make_disk_mask(shape, 12 + 25 * grid_row, 12 + 25 * grid_column, 9)
            image[cell_mask] = make_texture(texture_name, [seed, image_index, cell_index], shape)[cell_mask]
            label_image[cell_mask] = cell_index + 1
            rows.append({"image": f"{image_index}.png", "object": cell_index + 1, "label": texture_name})
        save_image(Path(root, f"{image_index}.png"), image)
        save_image(Path(root, f"{image_index}_cp_masks.png"), label_image)
    return pd.DataFrame(rows)
