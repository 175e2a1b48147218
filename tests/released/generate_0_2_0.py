"""Generate ``0.2.0.tar.xz``: the outputs of release 0.2.0 (commit 656afaa) for every recipe, with their input images.

Run this file by its path, with that release on ``PYTHONPATH``. Each recipe has a directory with the files of ``fit``,
a predictions file and feature files. ``outputs.pt`` stores the model's probabilities for ``make_input_batches()``.
"""

import contextlib
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
import torch
import yaml
from generate_0_1_0 import make_input_batches, make_wave_images
from PIL import Image

import torchsig as ts
from torchsig.cli import main, recipes

IMAGE_COUNT = 8
CLASS_NAMES = ("007", "x é")
# The data options that no recipe sets, each with the descriptor class that overrides the default recipe's.
DATA_VARIANTS = {
    "gray": ("HybridDescriptor", {"root": "gray_images"}),
    "multichannel": ("HybridDescriptor", {"root": "multichannel_images"}),
    "masks": ("HybridDescriptor", {"masks": "masks"}),
    "objects": ("HaralickDescriptor", {"objects": "objects"}),
    "tiles": ("LBPDescriptor", {"tile": 24}),
}


def write_images():
    """Write RGB, gray and five-channel images in class directories, with a mask and a label image for each."""
    generator = np.random.default_rng(0)
    for index, image in enumerate(make_wave_images(IMAGE_COUNT, (48, 56))):
        rgb = image.permute(1, 2, 0).numpy() + generator.integers(0, 20, (48, 56, 3), dtype=np.uint8)
        objects = np.zeros((48, 56), np.uint8)
        objects[2:26, 2 + index % 4 : 26] = 1
        objects[22:46, 30 : 54 - index % 3] = 2
        arrays = {"images": rgb, "gray_images": rgb[..., 0], "masks": 255 * objects.clip(0, 1), "objects": objects}
        relative_stem = f"{CLASS_NAMES[index % 2]}/{index:02}"
        for directory in (*arrays, "multichannel_images"):
            Path(directory, relative_stem).parent.mkdir(parents=True, exist_ok=True)
        for directory, array in arrays.items():
            Image.fromarray(array).save(f"{directory}/{relative_stem}.png")
        planes = np.concatenate([rgb, rgb[::-1, :, :2]], axis=2).transpose(2, 0, 1).astype(np.uint16) * 16
        metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "CD3", "CD8", "Ki67", "PanCK"]}}
        tifffile.imwrite(f"multichannel_images/{relative_stem}.tif", planes, ome=True, metadata=metadata)


def shrink_descriptor(descriptor):
    """Reduce the checkpoint size by overriding options of the config ``descriptor`` in place."""
    options = descriptor.setdefault("init_args", {})
    if descriptor["class_path"] == "torchsig.HybridDescriptor":
        options["codes"] = 2
    if descriptor["class_path"] == "torchsig.Backbone":
        options.update(name="test_vit", image_size=32, pretrained=False)
    for part in options.get("descriptors", []):
        shrink_descriptor(part)


def build_config(recipe, descriptor_name=None, data_options=None):
    """Return the config of ``recipe``, reduced to 48 pixels, 2 folds and at most 2 epochs."""
    config = yaml.safe_load(recipes()[recipe].read_text(encoding="utf-8"))
    if descriptor_name:
        config["model"]["descriptor"] = {"class_path": f"torchsig.{descriptor_name}"}
    shrink_descriptor(config["model"]["descriptor"])
    config["data"] = config.get("data", {}) | {"root": "images", "image_size": 48, "folds": 2} | (data_options or {})
    trainer = config.setdefault("trainer", {})
    trainer.update(accelerator="cpu", enable_progress_bar=False, logger=False)
    if "max_epochs" in trainer:
        trainer["max_epochs"] = 2
    if "augmentation" in config["model"]:
        crop_transform = config["model"]["augmentation"][0]
        crop_transform["init_args"]["size"] = 48
    return config


def run_commands(run_name, config):
    """Run ``fit``, ``predict`` and ``extract`` into the directory ``runs/<run_name>``."""
    directory = Path("runs", run_name)
    config_path = Path("input.yaml")
    config_path.write_text(yaml.safe_dump(config), encoding="utf-8")
    main(["fit", "--config", str(config_path), "--trainer.default_root_dir", str(directory)])
    config_path.unlink()
    options = ["--config", str(directory / "config.yaml"), "--ckpt_path", str(directory / "model.ckpt")]
    main(["predict", *options, "--output", str(directory / "predictions.csv")])
    suffixes = ("npz", "csv", "parquet") if run_name in ("moments_paper", "objects") else ("npz",)
    for suffix in suffixes:
        main(["extract", *options, "--output", str(directory / f"features.{suffix}")])
    if run_name not in DATA_VARIANTS:
        model = ts.load(directory / "model.ckpt")
        with torch.no_grad():
            outputs = {batch_name: model(batch) for batch_name, batch in make_input_batches().items()}
        torch.save(outputs, directory / "outputs.pt")


if __name__ == "__main__":
    archive_path = Path(__file__).resolve().with_name("0.2.0.tar.xz")
    with TemporaryDirectory() as work_directory, contextlib.chdir(work_directory):
        write_images()
        for recipe in recipes():
            run_commands(recipe, build_config(recipe))
        for variant, (descriptor_name, data_options) in DATA_VARIANTS.items():
            run_commands(variant, build_config("default", descriptor_name, data_options))
        with tarfile.open(archive_path, "w:xz", preset=9) as archive:
            archive.add(".")
