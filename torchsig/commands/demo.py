"""The command ``demo``, which runs on crops of the sample images of scikit-image."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
from PIL import Image

from torchsig.commands.fitting import run_fit
from torchsig.commands.inference import run_predict
from torchsig.commands.job import start_job
from torchsig.commands.options import CommandOptions
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.outputs.atomic import link_or_copy_file, overwrite_file_atomically
from torchsig.outputs.paths import find_unused_number

SOURCE_NAMES = ("brick", "grass", "gravel", "immunohistochemistry", "retina")
CROP_SIZE = 96
CROPS_PER_CLASS = {"train": 24, "test": 12}
# A square of this size still covers a crop after any rotation.
_ROTATED_WINDOW_SIZE = 138
_TRAINING_WIDTH_FRACTION = 0.6
_TEST_ANGLE_RANGE_DEGREES = (10, 350)
# (left, top, right, bottom) of the region inside the black border of the retina image.
_RETINA_CROP_BOX = (250, 250, 1160, 1160)


class _Crop(NamedTuple):
    relative_path: str
    image: Image.Image


def run_demo(options: CommandOptions, output_directory: Path) -> None:
    """Write the demo images to ``output_directory``, then run ``fit`` and ``predict`` with ``options``."""
    if root := options.values.get("root"):
        raise InputError(
            f"`demo` does not accept {format_option('data.root')}, got {root!r:.100}. Use `torchsig fit` instead."
        )
    image_directory = output_directory / "images"
    with start_job(options, output_directory) as job:
        job.processes.run_on_rank_zero(lambda: write_demo_images(image_directory))
    run = run_fit(replace(options, values={**options.values, "root": image_directory}), output_directory, None)
    predict_options = replace(options, values={**options.values, "root": image_directory / "test"})
    run_predict(
        predict_options.select_command_options("predict"),
        run.model,
        output_directory / "predictions.csv",
        format="table",
        maps=None,
        return_table=False,
    )


def write_demo_images(root: Path) -> None:
    """Write ``train/`` and ``test/`` with a subdirectory for each class.

    An existing file with different content is backed up outside ``root``, so the backup is not read as training data.
    """
    prefix = f"{root.name}.previous-"
    backup_directory = root.with_name(f"{prefix}{find_unused_number(root.parent, prefix)}")
    for relative_path, image in _generate_crops():
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        path = root / relative_path
        if path.exists():
            if path.read_bytes() == buffer.getvalue():
                continue
            link_or_copy_file(path, backup_directory / relative_path)
        with overwrite_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getvalue())
    if backup_directory.exists():
        print(f"Backed up the previous files of {root} to {backup_directory}")


def _generate_crops() -> Iterator[_Crop]:
    """Yield upright training crops from the left part of each source image, and rotated test crops from the rest."""
    generator = np.random.default_rng(0)
    for class_name in SOURCE_NAMES:
        source = Image.fromarray(getattr(skimage.data, class_name)()).convert("RGB")
        if class_name == "retina":
            source = source.crop(_RETINA_CROP_BOX)
        boundary = round(_TRAINING_WIDTH_FRACTION * source.width)
        for split, crop_count in CROPS_PER_CLASS.items():
            is_test = split == "test"
            min_x, max_x = (boundary, source.width) if is_test else (0, boundary)
            window_size = _ROTATED_WINDOW_SIZE if is_test else CROP_SIZE
            margin = (window_size - CROP_SIZE) // 2
            for crop_index in range(crop_count):
                left = int(generator.integers(min_x, max_x - window_size + 1))
                top = int(generator.integers(source.height - window_size + 1))
                angle = generator.uniform(*_TEST_ANGLE_RANGE_DEGREES) if is_test else 0
                window = source.crop((left, top, left + window_size, top + window_size))
                rotated_window = window.rotate(angle, Image.Resampling.BICUBIC)
                image = rotated_window.crop((margin, margin, margin + CROP_SIZE, margin + CROP_SIZE))
                yield _Crop(f"{split}/{class_name}/{crop_index:02}.png", image)
