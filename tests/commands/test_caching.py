"""Hits and invalidation of the feature and pixel caches in ``fit``."""

from pathlib import Path

import torchsig
from tests.support import (
    DEFAULT_RUN_DIRECTORY,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MOMENT_FLAGS,
    make_noise_image,
    read_held_out_table,
    run_command,
    save_image,
    write_class_directories,
)
from torchsig.data import decode

CACHE_FLAGS = {"data.cache_dir": "cache"}


def list_cache_entries():
    return list(Path("cache").rglob("*.entry"))


def test_feature_cache_hits_only_for_same_pixels_and_options(monkeypatch):
    root = write_class_directories(Path("images"))
    batch_sizes = []
    original_describe = torchsig.MomentDescriptor.describe

    def record_batch_size(self, images):
        batch_sizes.append(len(images))
        return original_describe(self, images)

    def count_cache_misses(*flag_dicts):
        batch_sizes.clear()
        run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, CACHE_FLAGS, *flag_dicts, root=root)
        return sum(batch_sizes)

    monkeypatch.setattr(torchsig.MomentDescriptor, "describe", record_batch_size)
    assert count_cache_misses() == IMAGE_COUNT
    assert count_cache_misses() == 0
    assert read_held_out_table(DEFAULT_RUN_DIRECTORY).equals(read_held_out_table(DEFAULT_RUN_DIRECTORY / "previous-1"))

    corrupt_entry_path = list_cache_entries()[0]
    corrupt_entry_path.write_bytes(corrupt_entry_path.read_bytes()[:-1] + b"x")
    assert count_cache_misses() == 1
    assert count_cache_misses() == 0

    save_image(root / "dark/00.png", make_noise_image(50, 0))
    assert count_cache_misses() == 1
    assert count_cache_misses({"data.image_size": 18}) == IMAGE_COUNT
    assert count_cache_misses({"model.descriptor.basis": "zernike"}) == IMAGE_COUNT


def test_feature_cache_key_includes_fitted_descriptor_state(image_directory):
    flags = HOLDOUT_FLAGS | CACHE_FLAGS | {"data.image_size": 16, "model.descriptor.codes": 2}
    run_command("fit", flags, root=image_directory)
    run_command("fit", flags, {"seed_everything": 1}, root=image_directory)
    assert len(list_cache_entries()) == 2 * IMAGE_COUNT


def test_pixel_cache_decodes_large_images_once(monkeypatch):
    for index in range(8):
        label = index % 2
        save_image(Path(f"images/{label}/{index}.png"), make_noise_image(60 + 100 * label, index, (80, 60)))
    requested_sizes = []
    original_decode = decode.decode_samples

    def record_requested_size(path, min_size, nodata):
        requested_sizes.append(min_size)
        return original_decode(path, min_size, nodata)

    monkeypatch.setattr(decode, "decode_samples", record_requested_size)
    run_command("fit", MOMENT_FLAGS, CACHE_FLAGS, {"data.folds": 2}, root="images")
    assert requested_sizes.count(MOMENT_FLAGS["data.image_size"]) == 8
