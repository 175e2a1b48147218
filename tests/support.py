"""Small data sets, fast descriptors and command runners for the end-to-end tests."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import torchsig
from torchsig.cli import main

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DEFAULT_RUN_DIRECTORY = Path("runs/fit")
CLASS_NAMES = ("dark", "light", "medium")
GRAY_LEVELS = {"dark": 40, "light": 180, "medium": 110}
IMAGES_PER_CLASS = 9
# The number of images that `write_class_directories` writes by default.
IMAGE_COUNT = IMAGES_PER_CLASS * len(CLASS_NAMES)

GRID_MEAN_FEATURE_COUNT = 3 * 4 * 4
MOMENT_CONFIG = {"class_path": "torchsig.MomentDescriptor", "init_args": {"radial_order": 2, "angular_order": 1}}
DEFAULT_FLAGS = {"trainer.enable_progress_bar": False, "trainer.accelerator": "cpu"}
MOMENT_FLAGS = {"model.descriptor": MOMENT_CONFIG, "data.image_size": 16}
GRID_MEAN_FLAGS = {"model.descriptor": f"{__name__}.GridMeanDescriptor", "data.image_size": 16}
HOLDOUT_FLAGS = {"data.protocol": "holdout"}
MLP_FLAGS = {
    "model.head": {"class_path": "torchsig.MLPHead", "init_args": {"hidden": [16]}},
    "model.learning_rate": 0.03,
    "data.batch_size": 8,
    "data.val_fraction": 0.25,
    "trainer.max_epochs": 4,
    "trainer.logger": False,
}
FLAG_ALIASES = {
    "root": "data.root",
    "labels": "data.labels",
    "run_directory": "trainer.default_root_dir",
    "ckpt": "ckpt_path",
}


class GridMeanDescriptor(torchsig.Descriptor):
    """A custom descriptor that returns the channel means of a 4×4 grid, repeated ``repeat_count`` times.

    ``image_count`` counts the images that all instances processed. Injectable faults: a white image yields NaN,
    and the process sends itself SIGKILL once ``image_count`` exceeds the environment variable ``TEST_KILL_AFTER``.
    """

    image_count = 0

    def __init__(self, repeat_count: int = 1) -> None:
        super().__init__(repeat_count=repeat_count)
        self.repeat_count = repeat_count

    @property
    def feature_names(self):
        return [f"cell/{index}" for index in range(GRID_MEAN_FEATURE_COUNT * self.repeat_count)]

    def describe(self, images):
        GridMeanDescriptor.image_count += len(images)
        if GridMeanDescriptor.image_count > float(os.environ.get("TEST_KILL_AFTER", "inf")):
            os.kill(os.getpid(), signal.SIGKILL)
        means = torch.nn.functional.adaptive_avg_pool2d(images.float() / 255, 4).flatten(1)
        return means.where(means < 1, torch.nan).repeat(1, self.repeat_count)


def make_noise_image(gray_level, seed, size=(16, 16), noise=30):
    """Return a uint8 RGB image of uniform noise in ``[gray_level - noise, gray_level + noise)``."""
    return np.random.default_rng(seed).integers(gray_level - noise, gray_level + noise, (*size, 3)).astype(np.uint8)


def make_white_image():
    """Return an image for which ``GridMeanDescriptor`` returns NaN."""
    return np.full((16, 16), 255, np.uint8)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_class_directories(root, images_per_class=IMAGES_PER_CLASS, seed=0, gray_levels=GRAY_LEVELS):
    """Write a directory of ``images_per_class`` noise images for each class in ``gray_levels``, and return ``root``."""
    for class_index, (class_name, gray_level) in enumerate(gray_levels.items()):
        for image_index in range(images_per_class):
            pixels = make_noise_image(gray_level, [seed, class_index, image_index])
            save_image(root / class_name / f"{image_index:02}.png", pixels)
    return root


def write_lesion_images(root, lesions_per_class=6, view_count=3, seed=0, start_index=0):
    """Write ``view_count`` near-duplicate images of each lesion to ``root``, and return their label table."""
    rows = []
    for class_index, class_name in enumerate(CLASS_NAMES):
        for lesion_index in range(start_index, start_index + lesions_per_class):
            lesion_id = f"{class_name}{lesion_index}"
            lesion_pixels = make_noise_image(GRAY_LEVELS[class_name], [class_index, lesion_index])
            for view_index in range(view_count):
                image_id = f"{lesion_id}-{seed}{view_index}"
                view_noise = make_noise_image(3, [seed, lesion_index, view_index], noise=3)
                save_image(root / f"{image_id}.png", lesion_pixels + view_noise)
                rows.append({"image_id": image_id, "dx": class_name, "lesion_id": lesion_id})
    return pd.DataFrame(rows)


def write_csv(path, frame):
    """Write ``frame`` without its index, and return ``path``."""
    frame.to_csv(path, index=False)
    return path


def build_argv(command, *flag_dicts, **keyword_flags):
    """Return the arguments of ``command``. Later flags override earlier ones, and keywords may use ``FLAG_ALIASES``."""
    flags = dict(DEFAULT_FLAGS)
    for flag_dict in flag_dicts:
        flags.update(flag_dict)
    for flag_name, flag_value in keyword_flags.items():
        flags[FLAG_ALIASES.get(flag_name, flag_name)] = flag_value
    argv = [command]
    for flag_name, flag_value in flags.items():
        argv += [f"--{flag_name}", str(flag_value) if isinstance(flag_value, str | Path) else json.dumps(flag_value)]
    return argv


def run_command(command, *flag_dicts, **keyword_flags):
    """Run ``command`` in this process, with the arguments that ``build_argv`` returns."""
    main(build_argv(command, *flag_dicts, **keyword_flags))


def fit_moment_model(root, output, **options):
    """Call ``torchsig.fit`` with a small ``MomentDescriptor`` and the holdout protocol."""
    defaults = {"image_size": 16, "protocol": "holdout", "enable_progress_bar": False, "accelerator": "cpu"}
    return torchsig.fit(root, descriptor=torchsig.MomentDescriptor(2, 1), output=output, **defaults | options)


def extract_grid_means(root, output, repeat_count=1, **options):
    """Call ``torchsig.extract`` with a ``GridMeanDescriptor``."""
    descriptor = GridMeanDescriptor(repeat_count)
    return torchsig.extract(root, descriptor=descriptor, image_size=16, output=output, accelerator="cpu", **options)


def run_python(*args, **environment_overrides):
    """Run Python in a subprocess that can import ``torchsig`` and ``tests``."""
    python_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"} | environment_overrides
    return subprocess.run(
        [sys.executable, *map(str, args)], env=environment, capture_output=True, encoding="utf-8", timeout=300
    )


def read_metrics(run_directory):
    return json.loads((Path(run_directory) / "metrics.json").read_text(encoding="utf-8"))


def read_csv(path):
    return pd.read_csv(path, keep_default_na=False)


def read_held_out_table(run_directory):
    return read_csv(Path(run_directory) / "held_out.csv")


def read_state_dict(checkpoint_path):
    return torchsig.load(checkpoint_path).state_dict()


def assert_same_weights(actual, expected):
    """Assert that the state dicts ``actual`` and ``expected`` have the same keys and identical tensors."""
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def list_entry_names(directory="."):
    return [path.name for path in Path(directory).iterdir()]


def read_directory_files(directory):
    """Return the bytes of every file below ``directory``, hidden files included, keyed by relative path."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
