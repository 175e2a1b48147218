"""Evaluate duplicate detection: ``python benchmarks/duplicates.py DIRECTORY[:TABLE]... [--search 100000]``.

For each data set it prints the number of images that are paired with an image of another group, and how many of 60
images are grouped with a transformed copy. ``--search COUNT`` times COUNT random images, and 10% of them.
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from torchsig.data.duplicates.components import Components
from torchsig.data.duplicates.search import find_duplicates
from torchsig.data.duplicates.summaries import ImageSummary, summarize_images
from torchsig.data.files import find_images
from torchsig.data.hashing import compute_pixel_hash
from torchsig.data.splits import join_groups
from torchsig.data.tables.reader import read_sample_table
from torchsig.model.preprocess import DEFAULT_IMAGE_SIZE, Preprocess

SAMPLE_SIZE = 60
# The copies are searched among this many images of the data set.
CONTEXT_SIZE = 240
# In the timed search, one image in this many is followed by a duplicate.
DUPLICATE_PERIOD = 20


def apply_jpeg_compression(image: Image.Image, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG 40": lambda image: apply_jpeg_compression(image, 40),
    "half size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "416×416, JPEG 75": lambda image: apply_jpeg_compression(image.resize((416, 416)), 75),
    "transposed, JPEG 75": lambda image: apply_jpeg_compression(image.transpose(Image.Transpose.TRANSVERSE), 75),
    "rotated by 33°": lambda image: image.rotate(33, Image.Resampling.BILINEAR),
    "cropped to 80%": lambda image: image.crop((image.width // 5, image.height // 5, image.width, image.height)),
}


def summarize_image(image: Image.Image) -> tuple[ImageSummary, str]:
    pixels = Preprocess()(torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1))
    pixel_hash = compute_pixel_hash(pixels)
    return summarize_images(pixels[None], [pixel_hash], dataset_size=1)[0], pixel_hash


def evaluate_dataset(directory: str, table_path: str | None = None) -> None:
    samples = read_sample_table(find_images(Path(directory)), table_path)
    rows = [
        (*summarize_image(Image.open(file.path)), target)
        for file, target in zip(samples.files, samples.targets, strict=True)
    ]
    reference_hashes, pairs, *_ = find_duplicates(*zip(*rows, strict=True))
    groups = join_groups(samples.group_ids, [""] * len(samples))
    cross_group_indices = np.unique(pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]])
    print(f"{directory}: {len(samples):,} images, {len(pairs)} pairs, {len(cross_group_indices)} images across groups")

    context_indices = np.random.default_rng(0).permutation(len(samples))[:CONTEXT_SIZE]
    originals = {index: Image.open(samples.files[index].path).convert("RGB") for index in context_indices[:SAMPLE_SIZE]}
    for name, transform_image in TRANSFORMS.items():
        copy_rows = [
            (*summarize_image(transform_image(image)), samples.targets[index]) for index, image in originals.items()
        ]
        search_rows = copy_rows + [rows[index] for index in context_indices]
        components = Components(len(search_rows))
        components.merge_pairs(find_duplicates(*zip(*search_rows, strict=True)).pairs)
        is_missed = components.find_unconnected_pairs(np.arange(2 * len(originals)).reshape(2, -1).T)
        is_excluded = reference_hashes.match_duplicates(np.stack([row[0].perceptual_hash for row in copy_rows]))
        print(f"  {name}: {1 - is_missed.mean():.0%} grouped in fit, {is_excluded.mean():.0%} excluded in test")


def time_search(image_count: int) -> None:
    """Time the search on random images. A duplicate adds noise with 10% of the image's standard deviation."""
    generator = torch.Generator().manual_seed(0)
    pixel_hashes = [str(index) for index in range(image_count)]
    summaries = []
    summary_seconds = 0.0
    for start in range(0, image_count, DUPLICATE_PERIOD):
        values = torch.rand(DUPLICATE_PERIOD, 1, 32, 32, generator=generator)
        values[1] = values[0] + 0.029 * torch.randn(values[0].shape, generator=generator)
        images = F.interpolate((200 * values + 20).byte(), DEFAULT_IMAGE_SIZE).repeat(1, 3, 1, 1)
        start_time = time.process_time()
        summaries += summarize_images(images, pixel_hashes[start : start + DUPLICATE_PERIOD], image_count)
        summary_seconds += time.process_time() - start_time
    start_time = time.process_time()
    pairs = find_duplicates(summaries, pixel_hashes, [""] * image_count).pairs
    search_seconds = time.process_time() - start_time
    is_true_pair = (pairs[:, 0] % DUPLICATE_PERIOD == 0) & (pairs[:, 1] == pairs[:, 0] + 1)
    print(
        f"{image_count:,} images: {summary_seconds:.1f} CPU seconds to summarize and {search_seconds:.1f} to search, "
        f"{is_true_pair.sum()} of {image_count // DUPLICATE_PERIOD} duplicates, {(~is_true_pair).sum()} false positives"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", help="an image directory, optionally with a colon and a label table")
    parser.add_argument("--search", type=int, metavar="COUNT", help="the number of images, a multiple of 200")
    arguments = parser.parse_args()
    for dataset_paths in arguments.datasets:
        evaluate_dataset(*dataset_paths.split(":"))
    if arguments.search:
        time_search(arguments.search // 10)
        time_search(arguments.search)
