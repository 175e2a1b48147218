"""Input files that are overwritten, deleted or corrupted while a command runs."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import lightning
import numpy as np
import pytest
import tifffile
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import torchsig
from tests.support import GRAY_LEVELS, IMAGE_COUNT, make_noise_image, save_image, write_class_directories
from torchsig import InputError
from torchsig.commands.run_files import RunDirectory
from torchsig.data import decode, scanning
from torchsig.data.dataset import SampleDataset
from torchsig.data.disk_cache import DiskCache
from torchsig.data.files import ImageFile
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.masks import read_region_labels
from torchsig.data.images.snapshots import take_snapshot
from torchsig.data.loading import loader
from torchsig.data.splitting.provenance import read_provenance
from torchsig.training import ImageData, ImageModel
from torchsig.training.training_data import FoldData


class Layout(NamedTuple):
    """The data options of a data set, and the path of the file of ``dark/00`` that the tests modify."""

    options: dict
    modified_path: Path


IMAGE_PATH = Path("images/dark/00.bmp")
MASK_PATH = Path("masks/dark/00.bmp")
LAYOUTS = {
    "images": Layout({}, IMAGE_PATH),
    "large images": Layout({}, IMAGE_PATH),
    "masks": Layout({"masks": "masks"}, MASK_PATH),
    "objects": Layout({"objects": "masks"}, MASK_PATH),
    "tiles": Layout({"tile": 16}, IMAGE_PATH),
    "channels": Layout({"channel_pattern": r"_(c\d)"}, Path("images/dark/00_c1.bmp")),
}
GRADIENT_OPTIONS = {"max_epochs": 2, "augmentation": [torch.nn.Identity()], "patience": None, "logger": False}


def build_options(**overrides):
    defaults = {"descriptor": torchsig.MomentDescriptor(2, 1), "image_size": 16, "folds": 2, "cache_dir": "cache"}
    return defaults | {"accelerator": "cpu", "enable_progress_bar": False} | overrides


def write_layout(layout_name, version=0):
    """Write BMP files. ``version`` changes the pixels of one file, but no file size or modification time."""
    size = (16, 16) if layout_name == "images" else (32, 32)
    for class_index, (class_name, gray_level) in enumerate(GRAY_LEVELS.items()):
        for image_index in range(6):
            stem = f"{class_name}/{image_index:02}"
            image = make_noise_image(gray_level, [class_index, image_index], size)
            if layout_name == "channels":
                arrays = {Path(f"images/{stem}_c{channel}.bmp"): image[..., channel] for channel in range(3)}
            else:
                arrays = {Path(f"images/{stem}.bmp"): image}
            if layout_name in ("masks", "objects"):
                arrays[Path(f"masks/{stem}.bmp")] = np.pad(np.ones((20, 20), np.uint8), 6)
            for path, pixels in arrays.items():
                shift = version if path == LAYOUTS[layout_name].modified_path else 0
                save_image(path, np.roll(pixels, shift, axis=0))
                os.utime(path, (1e9, 1e9))


def install_pre_call_hook(monkeypatch, owner, function_name, hook, once=True):
    """Run ``hook`` before the first call of ``owner.function_name``, or before every call if ``once`` is false."""
    original_function = getattr(owner, function_name)
    has_run = False

    def call_with_hook(*args, **kwargs):
        nonlocal has_run
        if not (once and has_run):
            hook()
            has_run = True
        return original_function(*args, **kwargs)

    monkeypatch.setattr(owner, function_name, call_with_hook)


def get_skipped_note(run):
    (note,) = [note for note in run.scores["notes"] if "skipped" in note]
    return note


def get_provenance(model):
    return read_provenance(model.records)


@pytest.mark.parametrize(
    ("layout_name", "hook_target"),
    [(name, (SampleDataset, "get_features")) for name in LAYOUTS] + [("objects", (scanning, "find_duplicates"))],
    ids=[*LAYOUTS, "between image scan and object scan"],
)
def test_fit_restarts_on_overwritten_file_and_cache_stays_consistent(layout_name, hook_target, monkeypatch, capsys):
    fit_model = partial(torchsig.fit, "images", **build_options(**LAYOUTS[layout_name].options))
    expected_runs = {}
    for version in (1, 0):
        write_layout(layout_name, version)
        expected_runs[version] = fit_model(cache_gigabytes=0)
    assert not expected_runs[0].held_out.equals(expected_runs[1].held_out)

    install_pre_call_hook(monkeypatch, *hook_target, partial(write_layout, layout_name, 1))
    actual_run = fit_model()
    assert "Restarting" in capsys.readouterr().out
    assert actual_run.held_out.equals(expected_runs[1].held_out)
    assert get_provenance(actual_run.model) == get_provenance(expected_runs[1].model)
    write_layout(layout_name, 0)
    assert fit_model().held_out.equals(expected_runs[0].held_out)


def test_cache_stays_valid_when_array_is_modified_in_place(monkeypatch):
    images = np.stack([make_noise_image(60 + 100 * (index % 2), index) for index in range(12)])
    original_images = images.copy()
    fit_model = partial(torchsig.fit, labels=[0, 1] * 6, **build_options())
    install_pre_call_hook(monkeypatch, SampleDataset, "get_features", lambda: np.copyto(images, original_images[::-1]))
    fit_model(images)
    assert fit_model(original_images).held_out.equals(fit_model(original_images, cache_gigabytes=0).held_out)


def test_pixel_cache_stores_pixels_of_hashed_bytes(monkeypatch):
    write_layout("large images")
    files = [ImageFile(IMAGE_PATH.name, IMAGE_PATH)]
    preprocess = torchsig.Preprocess(16)
    expected = ImageDataset(files, preprocess)[0].image
    cached_images = ImageDataset(files, preprocess, DiskCache(Path("cache")))
    install_pre_call_hook(monkeypatch, decode, "decode_samples", partial(write_layout, "large images", 1))
    cached_images[0]  # Populates the cache while the file is overwritten.
    write_layout("large images")
    assert list(Path("cache").rglob("*.entry"))
    assert cached_images[0].image.equal(expected)


def test_ome_tiff_hash_includes_planes_in_companion_files():
    plane_elements = "".join(
        f'<TiffData FirstC="{channel}" IFD="{channel % 2}" PlaneCount="1">'
        f'<UUID FileName="{channel // 2}.ome.tif">urn:uuid:{channel // 2}</UUID></TiffData>'
        for channel in range(4)
    )

    def write_ome_tiff(file_index, gray_level):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{file_index}"><Image><Pixels DimensionOrder="XYCZT" '
            f'Type="uint8" SizeX="64" SizeY="64" SizeC="4" SizeZ="1" SizeT="1">{plane_elements}</Pixels></Image></OME>'
        )
        planes = np.full((2, 64, 64), gray_level, np.uint8)
        tifffile.imwrite(f"{file_index}.ome.tif", planes, description=description, metadata=None)

    write_ome_tiff(0, 10)
    preprocess = torchsig.Preprocess(16, channels=list("abcd"))
    images = ImageDataset([ImageFile("0", Path("0.ome.tif"))], preprocess, DiskCache(Path("cache")))
    for gray_level in (20, 30):
        write_ome_tiff(1, gray_level)
        corner_pixel = images[0].image[:, 0, 0]
        assert corner_pixel.tolist() == [10, 10, gray_level, gray_level]


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_evaluate_reports_file_corrupted_during_run(layout_name, monkeypatch):
    options, path = LAYOUTS[layout_name]
    write_layout(layout_name)
    install_pre_call_hook(monkeypatch, SampleDataset, "get_features", partial(path.write_bytes, b"BM"))
    with pytest.raises(InputError, match=f"(?s){path.name}.*skip_unreadable"):
        torchsig.evaluate("images", **build_options(**options))


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_evaluate_skips_file_deleted_during_run(layout_name, monkeypatch):
    options, path = LAYOUTS[layout_name]
    write_layout(layout_name)
    install_pre_call_hook(monkeypatch, SampleDataset, "get_features", path.unlink)
    run = torchsig.evaluate("images", skip_unreadable=True, **build_options(**options))
    assert path.name in get_skipped_note(run)
    assert run.held_out.image.nunique() == 17
    assert not run.held_out.image.str.startswith("dark/00").any()


def test_fit_skips_file_deleted_before_descriptor_fit(monkeypatch):
    write_layout("images")
    options = build_options(descriptor=torchsig.HybridDescriptor(codes=2), skip_unreadable=True)
    install_pre_call_hook(monkeypatch, FoldData, "draw_fit_sample", IMAGE_PATH.unlink)
    run = torchsig.fit("images", **options)
    assert "dark/00.bmp" in get_skipped_note(run)
    assert run.held_out.equals(torchsig.fit("images", **options).held_out)


def test_fit_treats_repeatedly_modified_file_as_unreadable(monkeypatch):
    write_layout("images")
    versions = iter(range(1, 100))

    def write_next_version():
        write_layout("images", next(versions))

    install_pre_call_hook(monkeypatch, SampleDataset, "get_features", write_next_version, once=False)
    run = torchsig.fit("images", **build_options(skip_unreadable=True))
    assert "dark/00.bmp (the image or its mask changed" in get_skipped_note(run)
    assert len(run.held_out) == 17


@pytest.mark.parametrize("use_processes", [False, True], ids=["threads", "processes"])
def test_gradient_training_restarts_without_deleted_file_and_backs_up_checkpoint(use_processes, monkeypatch):
    monkeypatch.setattr(loader, "MIN_PARALLEL_IMAGES", 1)
    monkeypatch.setattr(loader, "is_fork_safe", lambda: use_processes)
    write_layout("images")
    Path("run").mkdir()
    Path("run/last.ckpt").write_bytes(b"earlier")
    delete_callback = LambdaCallback(on_train_epoch_end=lambda *_: IMAGE_PATH.unlink(missing_ok=True))
    checkpoint_callback = ModelCheckpoint("best", monitor="epoch", mode="min")
    options = build_options(**GRADIENT_OPTIONS, num_workers=2, batch_size=4, val_fraction=0, skip_unreadable=True)
    run = torchsig.fit("images", output="run", callbacks=[delete_callback, checkpoint_callback], **options)
    assert "dark/00.bmp" in get_skipped_note(run)
    assert run.held_out.equals(torchsig.fit("images", **options).held_out)
    assert [path.read_bytes() for path in Path("run").glob("previous-*/last.ckpt")] == [b"earlier"]
    assert get_provenance(torchsig.load(checkpoint_callback.best_model_path)) == get_provenance(run.model)


def test_report_omits_thumbnails_of_deleted_files(monkeypatch, capsys):
    write_layout("images")
    shutil.copy(IMAGE_PATH, "images/light/mislabeled.bmp")
    install_pre_call_hook(monkeypatch, RunDirectory, "publish_run", partial(shutil.rmtree, "images"))
    run = torchsig.fit("images", output="run", **build_options())
    assert "no thumbnail of light/mislabeled.bmp" in capsys.readouterr().out
    assert len(run.held_out) == 19
    assert "mislabeled.bmp" in Path("run/report.html").read_text(encoding="utf-8")


def test_lightning_trainer_reports_deleted_file_and_rescans_on_next_fit():
    write_class_directories(Path("images"))
    datamodule = ImageData("images", image_size=16, num_workers=0)
    model = ImageModel(torchsig.MomentDescriptor(2, 1), augmentation=[torch.nn.Identity()])
    trainer_options = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    delete_callback = LambdaCallback(on_train_start=lambda *_: Path("images/dark/00.png").unlink())
    with pytest.raises(InputError, match=r"dark/00\.png \(no such file"):
        lightning.Trainer(max_epochs=1, callbacks=[delete_callback], **trainer_options).fit(
            model, datamodule=datamodule
        )
    lightning.Trainer(max_epochs=1, **trainer_options).fit(model, datamodule=datamodule)
    assert len(datamodule.get_fold_data().dataset.samples) == IMAGE_COUNT - 1


def test_test_command_skips_file_deleted_during_run(checkpoint_path, monkeypatch):
    write_class_directories(Path("new"), seed=1)
    install_pre_call_hook(monkeypatch, SampleDataset, "get_features", Path("new/dark/00.png").unlink)
    run = torchsig.test(checkpoint_path, "new", skip_unreadable=True, cache_dir="cache")
    assert "dark/00.png" in get_skipped_note(run)
    assert len(run.held_out) == IMAGE_COUNT - 1


def test_snapshot_of_ome_mask_decodes_like_file():
    save_image(Path("image.png"), make_noise_image(110, 0))
    mask = np.eye(16, dtype=bool)
    tifffile.imwrite("mask.tif", mask, description='<OME><UUID FileName="mask.tif"/></OME>', metadata=None)
    file = ImageFile("image.png", Path("image.png"), mask=ImageFile("mask.tif", Path("mask.tif")))
    for source in (file, take_snapshot(file)):
        np.testing.assert_array_equal(
            read_region_labels(source, decode.decode_samples(mask), torchsig.Preprocess()).values, mask
        )
