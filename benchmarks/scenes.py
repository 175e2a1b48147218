"""Synthetic scenes: image patches on a uniform background, with a known rotation, scale and translation."""

import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

DEFAULT_DATA_DIRECTORY = Path("../shared/data")
# The descriptors' constants were tuned on this many leading rows of `read_lesion_table`, so scores must exclude them.
TUNING_LESION_COUNT = 200


def read_lesion_table(data_directory: Path) -> pd.DataFrame:
    """Return the ``path`` and ``label`` of one image of each HAM10000 lesion, shuffled with a fixed seed."""
    metadata = pd.read_csv(data_directory / "ham10000/HAM10000_metadata.csv").drop_duplicates("lesion_id")
    paths = [data_directory / f"ham10000/images/{image_id}.jpg" for image_id in metadata.image_id]
    return pd.DataFrame({"path": paths, "label": metadata.dx}).sample(frac=1, random_state=0)


def read_center_crop(path: Path, size: int) -> np.ndarray:
    """Return the central square of an image, resized to ``uint8`` ``(size, size, 3)``."""
    with Image.open(path) as image:
        return np.array(ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.LANCZOS))


def mask_to_disk(patch: np.ndarray, background: int, standardize: bool = False) -> np.ndarray:
    """Set the pixels outside the inscribed disk to ``background``.

    With ``standardize``, each channel has a mean of 0.5 and a standard deviation of 0.12 within the disk.
    """
    offsets = np.arange(len(patch)) - (len(patch) - 1) / 2
    disk_mask = np.hypot(offsets[:, None], offsets) <= len(patch) / 2
    if standardize:
        patch = quantize_to_uint8(0.5 + 0.12 * (patch - patch[disk_mask].mean(0)) / patch[disk_mask].std(0))
    return np.where(disk_mask[..., None], patch, np.uint8(background))


def render_scene(
    patch: np.ndarray,
    canvas_size: int,
    background: int,
    angle: float = 0,
    scale: float = 1,
    shift: tuple[float, float] | np.ndarray = (0, 0),
) -> np.ndarray:
    """Draw ``patch`` rotated by ``angle`` degrees, scaled, and ``shift`` pixels off center, without anti-aliasing."""
    fill_color = (background, background, background)
    image = ImageOps.expand(Image.fromarray(patch), 3, fill_color)
    cos = math.cos(math.radians(angle)) / scale
    sin = math.sin(math.radians(angle)) / scale
    target_x = canvas_size / 2 + shift[0]
    target_y = canvas_size / 2 + shift[1]
    x_offset = image.width / 2 - cos * target_x + sin * target_y
    y_offset = image.width / 2 - sin * target_x - cos * target_y
    inverse_matrix = (cos, -sin, x_offset, sin, cos, y_offset)
    scene = image.transform(
        (canvas_size, canvas_size),
        Image.Transform.AFFINE,
        inverse_matrix,
        Image.Resampling.BILINEAR,
        fillcolor=fill_color,
    )
    return np.array(scene)


def add_salt_and_pepper_noise(image: np.ndarray, density: float, rng: np.random.Generator) -> np.ndarray:
    """Set each pixel to black or white with the probability ``density``."""
    uniform_samples = rng.random((*image.shape[:2], 1), dtype=np.float32)
    noise = np.where(uniform_samples < density / 2, np.uint8(255), np.uint8(0))
    return np.where(uniform_samples < density, noise, image)


def add_gaussian_noise(image: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    """Add white noise and clip. ``std`` is a fraction of the ``uint8`` range."""
    return quantize_to_uint8(image / np.float32(255) + std * rng.standard_normal(image.shape, dtype=np.float32))


def apply_jpeg_compression(image: np.ndarray, quality: int) -> np.ndarray:
    """Encode ``image`` as JPEG and decode it."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=quality)
    return np.array(Image.open(buffer))


def quantize_to_uint8(values: np.ndarray) -> np.ndarray:
    return (values * 255).round().clip(0, 255).astype(np.uint8)


def stack_images(images: list[np.ndarray]) -> torch.Tensor:
    """Stack ``(H, W, 3)`` arrays as ``(N, 3, H, W)``."""
    return torch.from_numpy(np.stack(images)).movedim(-1, 1).contiguous()
