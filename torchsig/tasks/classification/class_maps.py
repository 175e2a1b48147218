"""The files of ``predict --maps``: each image with the predicted class of its tiles or objects."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from torchsig.data.feature_files import OutputTable
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.source_image import SourceImage
from torchsig.errors import InputError
from torchsig.evaluation.inspection.region_overlay import draw_region_overlay
from torchsig.evaluation.inspection.saving import save_figure
from torchsig.option_names import format_option
from torchsig.outputs.paths import parse_output_file
from torchsig.types import Array

FIGURE_WIDTH_INCHES = 10
AXES_WIDTH_INCHES = 8
MAX_AXES_HEIGHT_INCHES = 12
TITLE_HEIGHT_INCHES = 1


def get_map_paths(directory: Path, images: ImageDataset) -> list[Path]:
    """Return the path of each image's class map in ``directory``."""
    if not images.preprocess.cuts_frames:
        raise InputError(
            f"{format_option('maps')} requires {format_option('data.tile')} or {format_option('data.objects')}, "
            "got neither."
        )
    if directory.exists() and not directory.is_dir():
        raise InputError(f"maps must be a directory, got the file {directory}.")
    paths = []
    for file in images.files:
        image_path = Path(file.name)
        # Remove the root and any "..", so that the map is inside the directory.
        relative_path = Path(*(part for part in image_path.parts if part not in ("..", image_path.anchor)))
        paths.append(parse_output_file(directory / f"{relative_path}.map.png", parameter_name="maps"))
    return paths


def draw_class_maps(paths: Sequence[Path], images: ImageDataset, classes: Sequence[str], table: OutputTable) -> None:
    """Write the class map of each image that has at least one region.

    Args:
        paths: The output path for each image.
        images: The source images.
        classes: The K class names.
        table: A chunk for each image, whose values are the probabilities ``(R, K)`` of its R regions.
    """
    for path, file, (_, probabilities) in zip(paths, images.files, table.iterate_chunks(), strict=True):
        if len(probabilities) > 0:
            source_image = SourceImage.read_file(file, images.preprocess, check_range=False)
            _write_class_map(path, file.name, source_image, probabilities.argmax(1), classes)


def _write_class_map(
    path: Path, title: str, source_image: SourceImage, predicted_indices: Array, classes: Sequence[str]
) -> None:
    height, width = source_image.shape
    figure_height = TITLE_HEIGHT_INCHES + min(MAX_AXES_HEIGHT_INCHES, AXES_WIDTH_INCHES * height / width)
    # Without a tight bounding box, the constrained layout may clip the labels of axes with a fixed aspect ratio.
    with matplotlib.rc_context({"text.parse_math": False, "savefig.bbox": "tight"}):
        figure = Figure((FIGURE_WIDTH_INCHES, figure_height), dpi=130, layout="constrained")
        legend = draw_region_overlay(figure.add_subplot(title=title), source_image, predicted_indices, classes)
        figure.legend(legend.handles, legend.labels, loc="outside right upper")
        save_figure(figure, path)
