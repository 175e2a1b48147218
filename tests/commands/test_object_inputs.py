"""The ``objects`` option of the commands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import measure

import torchsig
from tests.commands.region_support import (
    IMAGE_SHAPE,
    NATIVE_LBP_OPTIONS,
    TEXTURE_NAMES,
    get_float_values,
    make_disk_mask,
    make_texture,
    write_cell_images,
)
from tests.support import list_entry_names, make_noise_image, read_csv, read_held_out_table, run_command, save_image
from torchsig.data.feature_files import read_features
from torchsig.data.images.boxes import Boxes
from torchsig.training import ImageData

REGIONPROPS_COLUMNS = {"object": "label", "centroid_x": "centroid-1", "centroid_y": "centroid-0", "area": "area"}


@given(st.integers(0, 999))
def test_boxes_match_regionprops_and_contain_their_objects(seed):
    label_image = measure.label(np.random.default_rng(seed).random((30, 40)) < 0.4)
    boxes = Boxes.from_label_image(label_image)
    expected = measure.regionprops_table(label_image, properties=("label", "centroid", "area", "coords"))
    for column, regionprops_column in REGIONPROPS_COLUMNS.items():
        np.testing.assert_allclose(boxes.columns[column], expected[regionprops_column])
    for corner, size, coordinates in zip(boxes.corners, boxes.sizes, expected["coords"], strict=True):
        center = corner + (size - 1) / 2
        row_offsets, column_offsets = (coordinates - center).T
        assert np.hypot(row_offsets, column_offsets).max() <= size[0] / 2


@pytest.mark.parametrize("descriptor", [torchsig.LBPDescriptor(), torchsig.MomentDescriptor(2, 2), None], ids=str)
def test_object_features_are_independent_of_position_and_neighbors(descriptor):
    patch = make_noise_image(120, 0, (17, 17))
    object_mask = make_disk_mask((17, 17), 8, 8, 8)
    image = make_noise_image(90, 1, (60, 70))
    label_image = np.zeros((60, 70), np.uint64)
    label_image[:30, :40] = 7
    label_image[59, 3:6] = 3
    for object_id, (y, x) in {1: (0, 0), 5: (21, 30), 2**32: (43, 53)}.items():
        patch_region = np.s_[y : y + 17, x : x + 17]
        image[patch_region][object_mask] = patch[object_mask]
        label_image[patch_region][object_mask] = object_id
    table = torchsig.extract([image], objects=[label_image], descriptor=descriptor).set_index("object")
    assert table.index.tolist() == [1, 3, 5, 7, 2**32]
    assert np.isfinite(get_float_values(table)).all()
    object_geometry = table.loc[5, ["centroid_x", "centroid_y", "area"]]
    assert object_geometry.tolist() == [38, 29, object_mask.sum()]
    np.testing.assert_allclose(get_float_values(table.loc[[5, 2**32]]), get_float_values(table.loc[[1, 1]]), atol=1e-5)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_extract_writes_object_columns_and_reports_images_without_objects(suffix, capsys):
    write_cell_images("cells", 3)
    save_image(Path("cells/1_cp_masks.png"), np.zeros((50, 75), np.uint16))
    for _ in range(2):
        table = torchsig.extract("cells", objects="cells", descriptor=torchsig.LBPDescriptor(), output=f"out.{suffix}")
    stdout = capsys.readouterr().out
    assert len(table) == 12
    assert "no objects and no output rows (1): 1.png" in stdout
    assert "Wrote 12 objects" in stdout
    pd.testing.assert_frame_equal(read_features(f"out.{suffix}"), table.set_index("image"), check_dtype=False)


def test_fit_on_object_labels_groups_by_image_and_predicts_new_objects():
    train_table = write_cell_images("old", 4)
    train_table.loc[0, "object"] = 99
    run = torchsig.fit("old", train_table, objects="old", descriptor=torchsig.LBPDescriptor(), folds=2, output="run")
    assert run.scores["balanced_accuracy"] == 1
    assert run.held_out.groupby("image").fold.nunique().tolist() == [1] * 4
    assert len(run.held_out.merge(train_table)) == 23
    assert len(read_held_out_table("run").merge(train_table)) == 23
    notes = " ".join(run.scores["notes"])
    assert "Unlabeled objects, excluded (1): 0.png (object 1)" in notes
    assert "without a matching object (1): 0.png (object 99)" in notes

    test_table = write_cell_images("new", 2, seed=1)
    run_command("predict", {"data.objects": "new", "maps": "maps"}, ckpt="run/model.ckpt", root="new")
    assert read_csv("predictions.csv").merge(test_table).eval("label == prediction").tolist() == [True] * 12
    assert sorted(list_entry_names("maps")) == ["0.png.map.png", "1.png.map.png"]
    assert "cannot be scored" in torchsig.test(run.model, "old", train_table, objects="old").scores["split"]


def test_binary_mask_has_a_row_for_each_component(capsys):
    disks = [make_disk_mask(IMAGE_SHAPE, 10, 10, 5), make_disk_mask(IMAGE_SHAPE, 30, 40, 7)]
    table = torchsig.extract([make_texture("plain", 0)], objects=[disks[0] | disks[1]], **NATIVE_LBP_OPTIONS)
    assert table["area"].tolist() == [disk.sum() for disk in disks]
    assert "split into connected components (1): 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("column_names", "scale"),
    [
        (["Location_Center_X", "Location_Center_Y"], 1),
        (["centroid-1", "centroid-0"], 0.3),
        (["x", "y"], 1),
        (["Center of the object_0", "Center of the object_1"], 1),
    ],
)
def test_centroids_that_contradict_object_ids_are_rejected(column_names, scale):
    label_table = write_cell_images("cells", 5)
    grid_rows, grid_columns = np.divmod(label_table.object - 1, 3)
    label_table[column_names] = scale * (13 + 25 * np.stack([grid_columns, grid_rows], axis=1))
    assert len(ImageData("cells", label_table, objects="cells").get_fold_data().dataset.samples) == 30
    label_table["object"] = label_table.object % 6 + 1
    with pytest.raises(torchsig.InputError, match="contradict the object ids"):
        ImageData("cells", label_table, objects="cells").get_fold_data()


def test_object_smaller_than_descriptor_radius_is_named(capsys):
    label_image = np.zeros((20, 9000), int)
    label_image[:5, :5] = 1
    table = torchsig.extract([label_image], objects=[label_image], descriptor=torchsig.LBPDescriptor(radius=9))
    assert not get_float_values(table).any()
    assert "features are all 0" in capsys.readouterr().out


def test_object_above_size_limit_is_rejected():
    label_image = np.zeros((20, 9000), int)
    label_image[0, :3] = label_image[-1, -1] = 2
    with pytest.raises(torchsig.InputError, match="diameter of object 2 is over the limit"):
        torchsig.extract([label_image], objects=[label_image], descriptor=torchsig.LBPDescriptor(radius=9))


def test_image_listed_twice_uses_each_label_image():
    write_cell_images("cells", 4)
    paths = [f"cells/{index // 2}.png" for index in range(8)]
    label_image = np.array(Image.open("cells/0_cp_masks.png"))
    objects = [np.where(label_image == 1, label_image, 0), np.where(label_image > 1, label_image, 0)] * 4
    datamodule = ImageData(paths, ["a", "b"] * 4, objects=objects)
    dataset = datamodule.get_fold_data().dataset
    areas = [int(dataset.images[index].region_mask.count_nonzero()) for index in range(24)]
    assert areas == [(label_image == 1).sum()] * 24
    assert len(set(dataset.samples.groups)) == 4


def test_model_forward_matches_predict_for_bright_and_dark_objects():
    labels = list(TEXTURE_NAMES) * 3
    object_mask = make_disk_mask((24, 24), 11.5, 11.5, 9)
    label_image = np.kron(np.arange(1, 13).reshape(3, 4), object_mask)
    gains = np.kron([[12, 1, 1, 1], [1, 0.03, 1, 1], [1, 1, 1, 1]], np.ones((24, 24)))
    textures = [make_texture(label, seed, label_image.shape) for seed, label in enumerate(labels)]
    images = [(texture * gains * 2).astype(np.uint16) for texture in textures]
    model = torchsig.fit(images, labels, objects=[label_image] * 6, descriptor=torchsig.LBPDescriptor(), folds=2).model
    expected = get_float_values(torchsig.predict(model, images[:1], objects=[label_image]))
    first_image = torch.from_numpy(images[0].astype(np.int32))
    crops = first_image.unfold(0, 24, 24).unfold(1, 24, 24).reshape(12, 1, 24, 24)
    np.testing.assert_allclose(model(crops, torch.from_numpy(object_mask)[None]).detach(), expected, atol=1e-5)


def test_range_check_accepts_bright_objects_of_dark_training_images():
    labels = list(TEXTURE_NAMES) * 4
    object_mask = make_disk_mask(IMAGE_SHAPE, 20, 30, 7)
    gains = np.where(object_mask, 20, 1).astype(np.uint16)
    images = [make_texture(label, seed) * gains for seed, label in enumerate(labels)]
    model = torchsig.fit(images, labels, descriptor=torchsig.LBPDescriptor(), image_size=32, folds=2).model
    assert len(torchsig.extract(images, model=model, objects=[object_mask] * 8)) == 8
    with pytest.raises(torchsig.InputError, match=r"outside the model.s intensity range"):
        torchsig.extract([image * 16 for image in images], model=model, objects=[object_mask] * 8)


def test_summary_counts_objects_and_only_scored_groups():
    ungrouped_table = write_cell_images("cells", 6)
    label_table = ungrouped_table.assign(patient="P" + ungrouped_table.image.str[0])
    run = torchsig.fit("cells", label_table[:24], objects="cells", descriptor=torchsig.LBPDescriptor(), folds=2)
    for fragment in (
        "of 24 objects in 4 images.",
        "objects and duplicates belong to the group",
        "trained on 24 objects",
        ") on 24 objects",
    ):
        assert fragment in repr(run)
    assert "scored on 24 objects" in run._repr_html_()
    split_summary = torchsig.test(run.model, "cells", label_table, objects="cells").scores["split"]
    assert "on 12 objects in 2 images" in split_summary
    assert "The 2 groups" in split_summary
    assert "split" not in torchsig.test(run.model, "cells", ungrouped_table, objects="cells").scores["split"]


@pytest.mark.parametrize("protocol", ["kfold", "holdout"])
def test_fit_rejects_objects_of_single_image(protocol):
    label_table = write_cell_images("cells", 1)
    with pytest.raises(torchsig.InputError, match=r"objects belong to one split.*only one image: plain, striped"):
        torchsig.fit("cells", label_table, objects="cells", protocol=protocol, **NATIVE_LBP_OPTIONS)


@pytest.mark.parametrize("column_name", ["ObjectNumber", "object_id"])
def test_object_column_aliases_are_detected(column_name):
    label_table = write_cell_images("cells", 5).rename(columns={"object": column_name})
    samples = ImageData("cells", label_table, objects="cells").get_fold_data().dataset.samples
    assert samples.targets == label_table.label.tolist()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "pass objects"),
        ({"objects": "cells"}, "no column such as object .*columns: image, blob, label"),
        ({"tile": 16}, "Tiles inherit the class of their image"),
    ],
)
def test_error_for_several_labels_per_image_depends_on_region_option(options, expected_message):
    label_table = write_cell_images("cells", 2).rename(columns={"object": "blob"})
    with pytest.raises(torchsig.InputError, match=expected_message):
        ImageData("cells", label_table, **options).get_fold_data()


def test_class_map_has_gray_background_and_unclipped_labels(caplog):
    image = np.random.default_rng(0).integers(0, 2, (145, 145, 3), np.uint8) * np.uint8([255, 0, 255])
    image[:40] = 255
    train_images = [make_noise_image(90, seed) for seed in range(8)]
    model = torchsig.fit(train_images, ["a", "b"] * 4, folds=2, **NATIVE_LBP_OPTIONS).model
    torchsig.predict(model, [image], objects=[make_disk_mask((145, 145), 20, 20, 9)], maps="maps")
    class_map = np.array(Image.open("maps/0.map.png").convert("RGB"))
    assert "Clipping" not in caplog.text
    left_margin = class_map[:, :2]
    assert (left_margin == 255).all()
    lower_half = class_map[len(class_map) // 2 :]
    assert not np.ptp(lower_half, axis=2).any()


def test_extract_logs_hints_for_per_channel_files(capsys):
    for channel_index in range(3):
        save_image(Path(f"field/a_d{channel_index}.png"), make_texture("plain", channel_index))
    save_image(Path("nuclei/a.png"), make_disk_mask(IMAGE_SHAPE, 20, 30, 13))
    options = {"descriptor": torchsig.MomentDescriptor(2, 1), "image_size": 16}
    with pytest.raises(torchsig.InputError, match=r"set channel_pattern"):
        torchsig.extract("field", objects="nuclei", **options)
    assert len(torchsig.extract("field", channel_pattern="_d", **options)) == 3
    assert "joins no files" in capsys.readouterr().out
    torchsig.extract("field", channel_pattern=r"_(d\d)", **options)
    assert "MomentDescriptor reads the channels d0, d1, d2 as red, green and blue" in capsys.readouterr().out
    torchsig.extract("field", channel_pattern=r"_(d\d)", **NATIVE_LBP_OPTIONS)
    assert capsys.readouterr().out.count("\n") == 1
