"""Create a table with a row for each cell: ``python examples/cell_table.py [DIRECTORY] --output cells.csv``.

The directory has a file for each stain of each field of view, such as ``a_d0.tif`` and ``a_d1.tif``, where ``d0`` is
the nuclear stain. Without a directory, the script uses scikit-image's immunohistochemistry image.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import color, data, exposure, feature, filters, io, segmentation, util

import torchsig

CHANNEL_PATTERN = r"_(d\d)\b"
STAIN_GLOB = "*_d[0-9].*"
NUCLEAR_STAIN_GLOB = "*_d0.*"
DISPLAYED_FEATURES = ("d1/intensity_mean", "shape/eccentricity", "d0/haralick/1/contrast")


def write_sample_stains(directory: Path) -> None:
    """Separate the sample image into hematoxylin, which stains the nuclei, and DAB."""
    stains = color.rgb2hed(data.immunohistochemistry())
    for name, stain in (("d0", stains[..., 0]), ("d1", stains[..., 2])):
        io.imsave(directory / f"colon_{name}.png", exposure.rescale_intensity(stain, out_range=np.uint8))


def segment_nuclei(stain: np.ndarray) -> np.ndarray:
    """Return a label image from Otsu's threshold, with a watershed that separates touching nuclei."""
    smoothed_stain = filters.gaussian(stain, 1.5)
    foreground = smoothed_stain > filters.threshold_otsu(smoothed_stain)
    distances = filters.gaussian(ndimage.distance_transform_edt(foreground), 1)
    centers = feature.peak_local_max(distances, min_distance=5, threshold_abs=2, exclude_border=False)
    return segmentation.watershed(-distances, util.label_points(centers, stain.shape), mask=foreground)


def plot_cells(stain: np.ndarray, label_image: np.ndarray, cells: pd.DataFrame, figure_path: Path) -> None:
    """Plot the outlines of the nuclei, and the nuclei colored by each of ``DISPLAYED_FEATURES``."""
    figure = Figure((13, 3.2), layout="constrained")
    outline_axes, *panels = figure.subplots(1, 1 + len(DISPLAYED_FEATURES), subplot_kw={"xticks": [], "yticks": []})
    outline_axes.imshow(segmentation.mark_boundaries(stain, label_image, mode="inner"))
    outline_axes.set_title(f"{len(cells)} nuclei")
    for axes, name in zip(panels, DISPLAYED_FEATURES, strict=True):
        value_by_label = cells.set_index("object")[name].reindex(range(label_image.max() + 1)).to_numpy()
        heatmap = axes.imshow(
            value_by_label[label_image], vmax=np.nanquantile(value_by_label, 0.98), interpolation="nearest"
        )
        figure.colorbar(heatmap)
        axes.set_title(name)
    figure.savefig(figure_path)


def main(
    directory: Path | None = None, output_path: Path | None = None, figure_path: Path | None = None
) -> pd.DataFrame:
    """Print and return a table of each nucleus's position and shape, and its intensity and texture in every stain."""
    if directory is None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_sample_stains(Path(temporary_directory))
            return main(Path(temporary_directory), output_path, figure_path)
    nuclear_stains = [io.imread(path) for path in sorted(directory.glob(NUCLEAR_STAIN_GLOB))]
    label_images = [segment_nuclei(stain) for stain in nuclear_stains]
    table = torchsig.extract(
        sorted(directory.glob(STAIN_GLOB)),
        channel_pattern=CHANNEL_PATTERN,
        objects=label_images,
        descriptor=torchsig.Concat(
            [torchsig.IntensityDescriptor(), torchsig.ShapeDescriptor(), torchsig.HaralickDescriptor()]
        ),
        output=output_path,
    )
    displayed_columns = ["object", "centroid_x", "centroid_y", "area", *DISPLAYED_FEATURES]
    print(table[displayed_columns].head().to_string(index=False, float_format="{:.2f}".format))
    print(f"{len(table)} rows of {table.shape[1]} columns")
    if figure_path:
        first_image_cells = table[table["image"] == table["image"][0]]
        plot_cells(nuclear_stains[0], label_images[0], first_image_cells, figure_path)
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", help="the directory of the stain files")
    parser.add_argument("--output", type=Path, help="the .csv or .parquet file for the table")
    parser.add_argument("--picture", type=Path, help="the output file for a figure of the first field of view")
    arguments = parser.parse_args()
    main(arguments.directory, arguments.output, arguments.picture)
