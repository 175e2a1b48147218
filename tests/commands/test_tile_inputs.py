"""The ``tile`` option of the commands."""

from pathlib import Path

import numpy as np
from PIL import Image

import torchsig
from tests.commands.region_support import (
    LBP_FLAGS,
    NATIVE_LBP_OPTIONS,
    TEXTURE_NAMES,
    get_float_values,
    make_disk_mask,
    make_texture,
)
from tests.support import DEFAULT_RUN_DIRECTORY, make_noise_image, read_held_out_table, run_command, save_image


def test_tiles_cover_image_at_native_resolution():
    image = make_noise_image(120, 0, (40, 70))
    small_image = image[:20, :18]
    table = torchsig.extract([image, small_image], tile=32, descriptor=torchsig.LBPDescriptor())
    offsets = [(x, y) for y in (0, 8) for x in (0, 32, 38)]
    assert table.image.tolist() == ["0"] * 6 + ["1"]
    assert list(zip(table.x, table.y, strict=True)) == [*offsets, (0, 0)]
    crops = [image[y : y + 32, x : x + 32] for x, y in offsets]
    expected = torchsig.extract([*crops, small_image], **NATIVE_LBP_OPTIONS)
    np.testing.assert_allclose(get_float_values(table), get_float_values(expected), atol=1e-6)


def test_tiles_outside_mask_are_omitted():
    image = make_noise_image(120, 0, (40, 70))
    mask = make_disk_mask((40, 70), 3, 35, 2)
    table = torchsig.extract([image], tile=32, masks=[mask], descriptor=torchsig.LBPDescriptor())
    assert table[["x", "y"]].to_numpy().tolist() == [[32, 0]]


def test_tiles_are_grouped_by_image_and_aggregated_into_image_prediction():
    for index in range(8):
        class_name = TEXTURE_NAMES[index % 2]
        image = make_texture(class_name, index, (48, 72))
        # This blank tile is identical in all images, and must not merge the images into one group.
        image[:24, :24] = 255
        save_image(Path(f"images/{class_name}/{index}.png"), image)
    run_command("fit", LBP_FLAGS, {"data.tile": 24, "data.folds": 2}, root="images")
    held_out = read_held_out_table(DEFAULT_RUN_DIRECTORY)
    assert len(held_out) == 48
    assert held_out.group.nunique() == 8
    assert (held_out.groupby("image").fold.nunique() == 1).all()

    mixed_image = np.hstack([make_texture("plain", 9, (24, 24)), make_texture("striped", 9, (24, 48))])
    for _ in range(2):
        predictions = torchsig.predict("runs/fit/model.ckpt", [mixed_image], maps="maps", output="tiles.csv")
    assert predictions.prediction.tolist() == ["plain", "striped", "striped"]
    assert set(predictions.image_prediction) == {"striped"}
    with Image.open("maps/0.map.png") as class_map:
        left_red, _, left_blue, *_ = class_map.getpixel((round(0.2 * class_map.width), class_map.height // 2))
        right_red, _, right_blue, *_ = class_map.getpixel((round(0.6 * class_map.width), class_map.height // 2))
    assert left_blue > left_red, "class 0 must be blue"
    assert right_red > right_blue, "class 1 must be orange"


def test_fit_accepts_tile_size_far_above_image_height():
    labels = list(TEXTURE_NAMES) * 2
    images = [make_texture(label, seed, (4, 4200)) for seed, label in enumerate(labels)]
    assert len(torchsig.fit(images, labels, tile=2100, descriptor=torchsig.LBPDescriptor(), folds=2).held_out) == 8


def test_tiles_exclude_invalid_pixels(capsys):
    image = make_texture("plain", 0, (16, 48))
    is_invalid = np.indices(image.shape)[1] < 24
    options = {"tile": 16, "descriptor": torchsig.LBPDescriptor()}
    actual = torchsig.extract([np.ma.masked_array(image, is_invalid)], **options)
    assert "only nodata pixels, excluded (1): 0 (x 0, y 0)" in capsys.readouterr().out
    assert actual.x.tolist() == [16, 32]
    expected = torchsig.extract([image], masks=[~is_invalid], **options)
    np.testing.assert_allclose(get_float_values(actual), get_float_values(expected), atol=1e-6)
