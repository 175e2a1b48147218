"""Find rotated or rescaled duplicates: ``python examples/find_duplicates.py DIRECTORY [--picture pairs.png]``.

It detects an image that was resized, recompressed or rotated about its center, and an object that was also translated
on a uniform background. It does not detect crops, reflections, or an object whose background changed or whose corners
were filled with another color. Nearly constant images may be false positives.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.neighbors import NearestNeighbors
from torch.nn import functional as F

import torchsig
from torchsig.data.decode import decode_image
from torchsig.data.files import find_images
from torchsig.functional.median import border_median
from torchsig.functional.moments import inscribed_disc
from torchsig.functional.tensors import as_float

THUMBNAIL_SIZE = 192
DEFAULT_THRESHOLD = 0.05
MAX_DISPLAYED_PAIRS = 8


class DuplicatePair(NamedTuple):
    distance: float
    first_path: Path
    second_path: Path


def read_thumbnail(path: Path) -> torch.Tensor:
    """Return a float RGB image ``(3, H, W)`` whose longer edge has ``THUMBNAIL_SIZE`` pixels."""
    image = as_float(decode_image(path, min_side=THUMBNAIL_SIZE)).expand(3, -1, -1)
    shape = [max(3, round(length * THUMBNAIL_SIZE / max(image.shape[1:]))) for length in image.shape[1:]]
    return F.interpolate(image[None], shape, mode="bilinear", antialias=True)[0]


def compute_signatures(image: torch.Tensor) -> torch.Tensor:
    """Return a row of features for each interpretation of ``image`` as an object on a uniform background."""
    descriptor = torchsig.InvariantSignature()
    padding = (2, 2, 2, 2)
    # A rotation that keeps the image size preserves only the inscribed disk. Subtracting its mean color makes its
    # content dominate its outline, and multiplies all distances by about 4.
    disk_mask = torch.from_numpy(inscribed_disc(*image.shape[1:]))
    disk = (image - image[:, disk_mask].mean(1)[:, None, None]) * disk_mask
    signatures = [descriptor(image), descriptor(F.pad(disk, padding)) / 4]
    # A rotation that expands the image pads it with black or white, so an image without a uniform border is padded too.
    border_deviation = border_median((image - border_median(image)).abs()).max()
    if border_deviation > 0.005:
        signatures += [descriptor(F.pad(image, padding, value=fill_value)) for fill_value in (0, 1)]
    return torch.stack(signatures)


def find_pairs(signatures: list[np.ndarray], paths: list[Path], threshold: float) -> list[DuplicatePair]:
    """Return each pair of files once, by ascending minimum distance. ``paths`` has the file of each signature."""
    if not signatures:
        return []
    graph = NearestNeighbors(radius=threshold).fit(np.stack(signatures)).radius_neighbors_graph(mode="distance").tocoo()
    min_distances: dict[tuple[Path, Path], float] = {}
    for distance, row, column in sorted(zip(graph.data, graph.row, graph.col, strict=True)):
        if paths[row] < paths[column]:
            min_distances.setdefault((paths[row], paths[column]), float(distance))
    return [DuplicatePair(distance, *pair_paths) for pair_paths, distance in min_distances.items()]


def save_montage(pairs: list[DuplicatePair], figure_path: Path) -> None:
    """Save an image with one column for each pair."""
    tile_size = 128
    margin = 2
    cell_size = tile_size + 2 * margin
    montage = Image.new("RGB", (cell_size * len(pairs), cell_size * 2), "lightgray")
    for column, pair in enumerate(pairs):
        for row, path in enumerate((pair.first_path, pair.second_path)):
            pixels = (read_thumbnail(path).clamp(0, 1) * 255).byte().movedim(0, -1).numpy()
            tile = ImageOps.pad(Image.fromarray(pixels), (tile_size, tile_size), color="lightgray")
            montage.paste(tile, (cell_size * column + margin, cell_size * row + margin))
    montage.save(figure_path)


def main(directory: Path, threshold: float = DEFAULT_THRESHOLD, figure_path: Path | None = None) -> list[DuplicatePair]:
    """Print and return the pairs of files with signatures within ``threshold``, by ascending distance."""
    signatures: list[np.ndarray] = []
    paths = []
    for file in find_images(directory):
        try:
            file_signatures = compute_signatures(read_thumbnail(file.path))
        except torchsig.InputError as error:
            print(f"{file.path}: {error}", file=sys.stderr)
            continue
        signatures.extend(file_signatures.numpy())
        paths.extend([file.path] * len(file_signatures))
    pairs = find_pairs(signatures, paths, threshold)
    for pair in pairs:
        print(f"{pair.distance:.3f}\t{pair.first_path}\t{pair.second_path}")
    if figure_path and pairs:
        save_montage(pairs[:MAX_DISPLAYED_PAIRS], figure_path)
    return pairs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD, help="the maximum distance of duplicates")
    parser.add_argument("--picture", type=Path, help="the output file for a montage of the nearest pairs")
    arguments = parser.parse_args()
    try:
        main(arguments.directory, arguments.threshold, arguments.picture)
    except torchsig.InputError as error:
        sys.exit(str(error))
