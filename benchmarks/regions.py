"""Compare texture, intensity and shape features of cells with ``regionprops``: ``python -m benchmarks.regions``."""

import argparse
import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import mahotas
import numpy as np
import pandas as pd
import skimage.data
import tifffile
import torch
from scipy import ndimage
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern
from skimage.measure import regionprops, regionprops_table

import torchsig
from benchmarks.tables import print_table
from benchmarks.timing import BatchCall, measure_call
from examples.cell_table import NUCLEAR_STAIN_GLOB, segment_nuclei

IMAGE_SIZE = 1024
CELL_SPACING = 32
CELLS_PER_ROW = IMAGE_SIZE // CELL_SPACING
CELLS_PER_IMAGE = CELLS_PER_ROW**2
GRAY_LEVELS = 16
# scikit-image implements only eight of Haralick's statistics.
SKIMAGE_PROPERTIES = ("ASM", "contrast", "correlation", "dissimilarity", "entropy", "homogeneity", "mean", "variance")
INTENSITY_PROPERTIES = (
    "intensity_mean",
    "intensity_std",
    "intensity_min",
    "intensity_max",
    "intensity_median",
    "centroid_weighted",
)
SHAPE_PROPERTIES = (
    "area",
    "perimeter",
    "perimeter_crofton",
    "eccentricity",
    "axis_major_length",
    "axis_minor_length",
    "orientation",
    "equivalent_diameter_area",
    "extent",
    "bbox",
    "area_bbox",
    "area_convex",
    "solidity",
    "feret_diameter_max",
    "euler_number",
    "moments_hu",
)


def write_dataset(directory: Path, image_count: int) -> None:
    """Write grayscale images and label images, each with 1,024 elliptical cells of 14 to 30 pixels in diameter."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE]
    cell_indices = y // CELL_SPACING * CELLS_PER_ROW + x // CELL_SPACING
    cell_center = (CELL_SPACING - 1) / 2
    texture = np.tile(skimage.data.gravel(), (2, 2))
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(image_count):
        y_radii, x_radii = rng.uniform(7, 15, (2, CELLS_PER_IMAGE))[:, cell_indices]
        distances = np.hypot((y % CELL_SPACING - cell_center) / y_radii, (x % CELL_SPACING - cell_center) / x_radii)
        label_image = np.where(distances <= 1, cell_indices + 1, 0).astype(np.uint16)
        tifffile.imwrite(directory / f"labels/{index}.tif", label_image)
        tifffile.imwrite(directory / f"images/{index}.tif", np.roll(texture, index, axis=1))


def compute_mahotas_haralick(levels: np.ndarray) -> np.ndarray:
    return mahotas.features.haralick(levels, ignore_zeros=True, return_mean=True)


def compute_skimage_haralick(levels: np.ndarray) -> np.ndarray:
    counts = graycomatrix(levels, [1], np.arange(4) * np.pi / 4, GRAY_LEVELS + 1, symmetric=True)[1:, 1:]
    return np.array([graycoprops(counts, name).mean() for name in SKIMAGE_PROPERTIES])


def extract_with_regionprops(
    directory: Path, image_count: int, compute_haralick: Callable[[np.ndarray], np.ndarray]
) -> pd.DataFrame:
    rows = []
    for index in range(image_count):
        image = tifffile.imread(directory / f"images/{index}.tif")
        label_image = tifffile.imread(directory / f"labels/{index}.tif")
        for cell in regionprops(label_image):
            crop = image[cell.slice]
            lbp_codes = local_binary_pattern(crop, 8, 1, "uniform")[cell.image].astype(int)
            lbp_counts = np.bincount(lbp_codes, minlength=10)
            # Level 0 is reserved for the background.
            statistics = compute_haralick((crop // (256 // GRAY_LEVELS) + 1) * cell.image)
            rows.append([index, cell.label, *cell.centroid, cell.area, *lbp_counts / lbp_counts.sum(), *statistics])
    return pd.DataFrame(rows)


def extract_with_torchsig(directory: Path, descriptor: torchsig.Descriptor) -> None:
    with redirect_stdout(io.StringIO()):
        torchsig.extract(
            directory / "images",
            objects=directory / "labels",
            descriptor=descriptor,
            output=directory / "cells.parquet",
            return_table=False,
            enable_progress_bar=False,
        )


def read_field(stain_directory: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a label image and its image ``(H, W, C)``: the first field in ``stain_directory``, or a synthetic one."""
    if stain_directory is None:
        with tempfile.TemporaryDirectory() as directory:
            write_dataset(Path(directory), image_count=1)
            return tifffile.imread(f"{directory}/labels/0.tif"), tifffile.imread(f"{directory}/images/0.tif")[..., None]
    nuclear_path = min(stain_directory.glob(NUCLEAR_STAIN_GLOB))
    stain_paths = sorted(stain_directory.glob(nuclear_path.name.replace("_d0.", "_d[0-9].")))
    image = np.stack([tifffile.imread(path) for path in stain_paths], axis=-1)
    return segment_nuclei(image[..., 0]), image


def compute_extra_intensities(mask: np.ndarray, plane: np.ndarray) -> np.ndarray:
    """Compute the statistics of ``IntensityDescriptor`` that ``regionprops`` has not built in."""
    values = plane[mask]
    edge = plane[mask & ~ndimage.binary_erosion(mask)]
    lower_quartile, median, upper_quartile = np.quantile(values, [0.25, 0.5, 0.75])
    region_statistics = [values.sum(), lower_quartile, upper_quartile, np.median(np.abs(values - median))]
    return np.array([*region_statistics, edge.mean(), edge.std(), edge.min(), edge.max(), edge.sum()])


def crop_cells(label_image: np.ndarray, image: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the cells as one batch of images and masks, which are as large as the largest bounding box."""
    cells = regionprops(label_image, image)
    crop_shape = np.max([cell.image.shape for cell in cells], axis=0)
    crops = np.zeros((len(cells), image.shape[-1], *crop_shape), image.dtype)
    masks = np.zeros((len(cells), 1, *crop_shape), bool)
    for crop, mask, cell in zip(crops, masks, cells, strict=True):
        height, width = cell.image.shape
        crop[:, :height, :width] = np.moveaxis(cell.image_intensity, -1, 0)
        mask[0, :height, :width] = cell.image
    return torch.from_numpy(crops), torch.from_numpy(masks)


def extract_from_arrays(
    label_image: np.ndarray, image: np.ndarray, image_count: int, descriptor: torchsig.Descriptor
) -> None:
    with redirect_stdout(io.StringIO()):
        torchsig.extract(
            [image] * image_count, objects=[label_image] * image_count, descriptor=descriptor, enable_progress_bar=False
        )


def compare_measurements(image_count: int, stain_directory: Path | None) -> None:
    """Print the time per cell of ``regionprops_table``, of a descriptor on a batch of crops, and of ``extract``."""
    label_image, image = read_field(stain_directory)
    crops, masks = crop_cells(label_image, image)
    intensity = torchsig.IntensityDescriptor(channels=image.shape[-1])
    shape = torchsig.ShapeDescriptor()
    cases = {
        "Intensity": (intensity, INTENSITY_PROPERTIES, [compute_extra_intensities]),
        "Shape": (shape, SHAPE_PROPERTIES, None),
        "Both": (
            torchsig.Concat([intensity, shape]),
            INTENSITY_PROPERTIES + SHAPE_PROPERTIES,
            [compute_extra_intensities],
        ),
    }
    rows = []
    for name, (descriptor, properties, extra_properties) in cases.items():
        # This warm-up compiles the kernels.
        extract_from_arrays(label_image, image, 1, descriptor)
        run_peer = partial(regionprops_table, label_image, image, properties)
        built_in_seconds = measure_call(run_peer).seconds
        peer_seconds = measure_call(partial(run_peer, extra_properties=extra_properties)).seconds
        batch_seconds = measure_call(partial(descriptor, crops, masks)).seconds
        run_extract = partial(extract_from_arrays, label_image, image, image_count, descriptor)
        extract_seconds = measure_call(run_extract).seconds / image_count
        durations = (built_in_seconds, peer_seconds, batch_seconds, extract_seconds)
        speedups = [f"{peer_seconds / seconds:.1f}" for seconds in (batch_seconds, extract_seconds)]
        rows.append([name, *[f"{1e6 * seconds / len(crops):.0f}" for seconds in durations], *speedups])
    peer_headers = ["regionprops_table, built-in only", "regionprops_table"]
    print_table(["µs per cell", *peer_headers, "Batch", "extract", "Batch speedup", "extract speedup"], rows)


def compare_texture(image_count: int, peer_image_count: int) -> None:
    descriptor = torchsig.Concat([torchsig.LBPDescriptor(), torchsig.HaralickDescriptor(GRAY_LEVELS)])
    small_image_count = max(peer_image_count, image_count // 10)
    with tempfile.TemporaryDirectory() as temporary_directory:
        small_directory = Path(temporary_directory, "small")
        large_directory = Path(temporary_directory, "large")
        write_dataset(small_directory, small_image_count)
        write_dataset(large_directory, image_count)
        # This warm-up compiles the kernels.
        extract_with_torchsig(small_directory, descriptor)
        run_peer = partial(extract_with_regionprops, small_directory, peer_image_count)
        calls = {
            "mahotas": BatchCall(partial(run_peer, compute_mahotas_haralick), peer_image_count),
            "scikit-image": BatchCall(partial(run_peer, compute_skimage_haralick), peer_image_count),
            "torchsig, 10%": BatchCall(partial(extract_with_torchsig, small_directory, descriptor), small_image_count),
            "torchsig": BatchCall(partial(extract_with_torchsig, large_directory, descriptor), image_count),
        }
        measurements = {name: measure_call(call.function) for name, call in calls.items()}

    cell_counts = {name: call.image_count * CELLS_PER_IMAGE for name, call in calls.items()}
    seconds_per_cell = {name: measurements[name].seconds / cell_counts[name] for name in calls}
    min_peer_seconds = min(seconds_per_cell["mahotas"], seconds_per_cell["scikit-image"])
    rows = [
        [
            name,
            f"{cell_counts[name]:,}",
            f"{1e6 * seconds:.0f}",
            f"{min_peer_seconds / seconds:.1f}",
            f"{measurements[name].megabytes:.0f}",
        ]
        for name, seconds in seconds_per_cell.items()
    ]
    print_table(["One thread", "Cells", "µs per cell", "Speedup", "Additional MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=int, default=98, help=f"the number of images, each of {CELLS_PER_IMAGE} cells")
    parser.add_argument(
        "--peer-fields", type=int, default=3, help="the number for the peers, whose time is linear in it"
    )
    parser.add_argument("--measurement-fields", type=int, default=30, help="the number for intensity and shape")
    parser.add_argument("--stains", type=Path, help="real cells for intensity and shape, in TIFFs such as a_d0.tif")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    compare_texture(arguments.fields, arguments.peer_fields)
    compare_measurements(arguments.measurement_fields, arguments.stains)
