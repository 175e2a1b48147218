"""The ``masks`` option of the commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms import v2

import torchsig
from tests.commands.region_support import (
    IMAGE_SHAPE,
    LBP_FLAGS,
    NATIVE_LBP_OPTIONS,
    TEXTURE_NAMES,
    get_float_values,
    make_disk_mask,
    make_texture,
)
from tests.support import GridMeanDescriptor, read_csv, read_held_out_table, run_command, save_image
from torchsig.evaluation.evidence import evidence_map
from torchsig.model.small_regions import resize_regions

DISK_MASK = make_disk_mask(IMAGE_SHAPE, 20, 30, 13)


def write_masked_images(root, images_per_class=6, seed=0):
    """Write images whose class determines only the texture inside the mask, and return their data flags."""
    for index in range(2 * images_per_class):
        class_name = TEXTURE_NAMES[index % 2]
        foreground = make_texture(class_name, [seed, index])
        background = make_texture(TEXTURE_NAMES[index // 2 % 2], [seed, index, 1])
        mask = make_disk_mask(IMAGE_SHAPE, 20 + index % 5, 25 + index % 7, 12)
        save_image(Path(root, "images", class_name, f"{index // 2}.png"), np.where(mask, foreground, background))
        save_image(Path(root, "masks", class_name, f"{index // 2}_mask.png"), mask)
    return {"data.root": Path(root, "images"), "data.masks": Path(root, "masks")}


def read_gray_tensor(path):
    return torch.from_numpy(np.array(Image.open(path)))[None]


def save_alpha_mask(path, mask):
    rgba = np.zeros((*mask.shape, 4), np.uint8)
    rgba[..., 3] = mask * 255
    save_image(path, rgba)


def save_palette_mask(path, mask):
    """Save ``mask`` with a white background at palette index 0."""
    image = Image.fromarray(mask.astype(np.uint8), "P")
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(path)


def save_rotated_mask(path, mask):
    """Save ``mask`` rotated by 180 degrees, with the TIFF orientation tag that undoes the rotation."""
    orientation_tag = 274
    bottom_right_origin = 3
    tifffile.imwrite(path, mask[::-1, ::-1], extratags=[(orientation_tag, "H", 1, bottom_right_origin)])


MASK_WRITERS = {
    "zero_one.png": lambda path, mask: save_image(path, mask.astype(np.uint8)),
    "red.png": lambda path, mask: save_image(path, mask[..., None] * np.array([128, 0, 0], np.uint8)),
    "alpha.png": save_alpha_mask,
    "palette.png": save_palette_mask,
    "lossy.jpg": lambda path, mask: save_image(path, mask * np.uint8(255)),
    "uint16.tif": lambda path, mask: tifffile.imwrite(path, mask.astype(np.uint16)[None]),
    "rotated.tif": save_rotated_mask,
    "probabilities.tif": lambda path, mask: tifffile.imwrite(path, mask * np.float32(0.9) + np.float32(0.01)),
    "array.npy": np.save,
}


@pytest.mark.parametrize("resize", ["whole", "crop", "pad", "native"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_extract_ignores_background_and_treats_full_mask_as_no_mask(resize, dtype):
    image = make_texture("striped", 0).astype(dtype)
    noise = np.random.default_rng(1).uniform(0, 255 if dtype == np.uint8 else 30000, IMAGE_SHAPE).astype(dtype)
    options = {"image_size": 32, "resize": resize, "descriptor": torchsig.HaralickDescriptor()}
    masked_table = torchsig.extract([image], masks=[DISK_MASK], **options)
    noisy_table = torchsig.extract([np.where(DISK_MASK, image, noise)], masks=[DISK_MASK], **options)
    assert noisy_table.attrs["preprocess"] == masked_table.attrs["preprocess"]
    assert noisy_table.equals(masked_table)

    full_mask_features = get_float_values(torchsig.extract([image], masks=[np.ones(IMAGE_SHAPE, bool)], **options))
    unmasked_features = get_float_values(torchsig.extract([image], **options))
    np.testing.assert_allclose(full_mask_features, unmasked_features, rtol=1e-4, atol=1e-5)
    assert not np.allclose(get_float_values(masked_table), unmasked_features, rtol=1e-3)


def test_model_trained_with_masks_uses_and_requires_masks(capture_cli_error):
    run_command("fit", LBP_FLAGS, {"data.image_size": 40, "data.folds": 2}, write_masked_images("old"))
    model_path = "runs/fit/model.ckpt"
    data_flags = write_masked_images("new", seed=1)
    run_command("test", data_flags, ckpt=model_path)
    assert read_held_out_table("runs/fit/test").eval("label == prediction").tolist() == [True] * 12

    run_command("predict", data_flags, ckpt=model_path)
    image = read_gray_tensor("new/images/plain/0.png")
    mask = read_gray_tensor("new/masks/plain/0_mask.png")
    expected = torch.tensor(read_csv("predictions.csv").loc[0, list(TEXTURE_NAMES)].tolist()).float()
    torch.testing.assert_close(torchsig.load(model_path)(image, mask), expected)

    assert "--data.masks" in capture_cli_error(run_command, "predict", ckpt=model_path, root="new/images")
    with pytest.raises(torchsig.InputError, match="mask="):
        torchsig.load(model_path)(image)


def test_augmentation_transforms_mask_with_image():
    class MaskCheckingDescriptor(GridMeanDescriptor):
        def describe(self, images, mask):
            first_channel = images[:, :1]
            assert ((first_channel > 0) == mask).all()
            return super().describe(images)

    write_masked_images(".")
    options = {"augmentation": [v2.RandomHorizontalFlip(1)], "max_epochs": 1, "folds": 2, "image_size": 32}
    torchsig.fit("images", masks="masks", descriptor=MaskCheckingDescriptor(), **options)
    assert GridMeanDescriptor.image_count > 24


@pytest.mark.parametrize("file_name", MASK_WRITERS)
def test_mask_file_produces_same_features_as_boolean_array(file_name):
    image = make_texture("plain", 0)
    save_image(Path("images/a.png"), image)
    Path("masks").mkdir()
    MASK_WRITERS[file_name](Path("masks", file_name).with_stem("a"), DISK_MASK)
    expected = torchsig.extract([image], masks=[DISK_MASK], **NATIVE_LBP_OPTIONS)
    actual = torchsig.extract("images", masks="masks", **NATIVE_LBP_OPTIONS)
    np.testing.assert_array_equal(get_float_values(actual), get_float_values(expected))


@pytest.mark.parametrize(
    ("mask", "expected_message"),
    [
        (None, "plain/1.png (the image has no mask)"),
        (np.ones((9, 8), bool), "1_mask.png: the size 8×9"),
        (np.zeros(IMAGE_SHAPE, bool), "1_mask.png: the mask is empty"),
    ],
    ids=["missing", "size", "empty"],
)
@pytest.mark.parametrize("command", ["fit", "extract"])
def test_invalid_mask_error_names_file(command, mask, expected_message, capture_cli_error):
    data_flags = write_masked_images(".", images_per_class=3)
    mask_path = Path("masks/plain/1_mask.png")
    mask_path.unlink()
    if mask is not None:
        save_image(mask_path, mask)
    assert expected_message in capture_cli_error(run_command, command, LBP_FLAGS, data_flags)


def test_mask_that_matches_two_images_is_rejected(capture_cli_error):
    data_flags = write_masked_images(".", images_per_class=1)
    Path("masks/striped/0_mask.png").unlink()
    Path("masks/plain/0_mask.png").rename("masks/0.png")
    assert "matches several images: plain/0.png, striped/0.png" in capture_cli_error(
        run_command, "extract", LBP_FLAGS, data_flags
    )


@pytest.mark.parametrize("region_option", ["masks", "objects"])
def test_nan_is_accepted_only_outside_region(region_option):
    labels = list(TEXTURE_NAMES) * 3
    finite_images = [make_texture(label, seed) * np.float32(3.3) for seed, label in enumerate(labels)]
    nan_images = [np.where(DISK_MASK, image, np.nan) for image in finite_images]
    options = {region_option: [DISK_MASK] * 6, "descriptor": torchsig.LBPDescriptor(), "image_size": 48}
    assert torchsig.extract(nan_images, **options).equals(torchsig.extract(finite_images, **options))
    assert torchsig.fit(nan_images, labels, folds=2, **options).scores["images"] == 6
    disk_center = (20, 30)
    nan_images[4][disk_center] = np.nan
    with pytest.raises(torchsig.InputError, match=r"4 \(the image contains non-finite"):
        torchsig.extract(nan_images, **options)


def make_small_region(corners, texture_name="striped", seed=0):
    """Return a 600×600 image and a mask with a textured 20×20 square at each of ``corners``."""
    image = np.full((600, 600), 90, np.uint8)
    mask = np.zeros(image.shape, bool)
    for top, left in corners:
        image[top : top + 20, left : left + 20] = make_texture(texture_name, seed, (20, 20))
        mask[top : top + 20, left : left + 20] = True
    return image, mask


@pytest.mark.parametrize("resize", ["whole", "crop", "pad"])
@pytest.mark.parametrize("corners", [[(0, 301)], [(3, 5), (580, 570)]], ids=["single", "scattered"])
def test_small_region_has_features_of_its_native_resolution(resize, corners):
    image, mask = make_small_region(corners)
    actual = torchsig.extract([image], masks=[mask], descriptor=torchsig.LBPDescriptor(), image_size=64, resize=resize)
    expected = torchsig.extract([image], masks=[mask], **NATIVE_LBP_OPTIONS)
    np.testing.assert_allclose(get_float_values(actual), get_float_values(expected), atol=1e-6)


def test_model_forward_matches_predict_for_small_regions():
    labels = list(TEXTURE_NAMES) * 3
    regions = [make_small_region([(50 * seed, 90)], label, seed) for seed, label in enumerate(labels)]
    images, masks = (np.stack(arrays) for arrays in zip(*regions, strict=True))
    masks[0, 100:500, 100:500] = True
    options = {"descriptor": torchsig.LBPDescriptor(), "image_size": 32, "folds": 2}
    model = torchsig.fit(list(images), labels, masks=list(masks), **options).model
    table = torchsig.predict(model, list(images), masks=list(masks))
    assert table.prediction.tolist()[1:] == labels[1:]
    actual = model(torch.from_numpy(images)[:, None], torch.from_numpy(masks)[:, None])
    np.testing.assert_allclose(actual.detach(), get_float_values(table), atol=1e-5)


def test_traced_resizing_crops_the_same_pixels_as_eager_resizing():
    image, small_mask = make_small_region([(3, 5), (580, 570)])
    rows, columns = np.indices(image.shape)
    masks = torch.from_numpy(np.stack([small_mask, np.abs(rows - columns) < 4, rows > 200]))[:, None]
    images = torch.from_numpy(make_texture("plain", 0, image.shape)).expand(3, 1, -1, -1)
    preprocess = torchsig.Preprocess(image_size=128, crops_small_regions=True)

    def resize_batch(images, masks):
        return resize_regions(images, masks, preprocess, preprocess.scale)

    expected = resize_batch(images, masks)
    assert expected[1][0].sum() == small_mask.sum()
    torch.testing.assert_close(torch.vmap(resize_batch)(images, masks), expected, atol=0, rtol=0)


def test_evidence_map_of_small_region_lies_at_its_position():
    labels = list(TEXTURE_NAMES) * 3
    regions = [make_small_region([(400, 100)], label, seed) for seed, label in enumerate(labels)]
    images, masks = zip(*regions, strict=True)
    options = {"descriptor": torchsig.MomentDescriptor(2, 1), "image_size": 32, "folds": 2}
    model = torchsig.fit(list(images), labels, masks=list(masks), **options).model
    mask = torch.from_numpy(masks[0])[None]
    heatmap = evidence_map(model, torch.from_numpy(images[0])[None], mask)
    assert heatmap.any()
    assert not heatmap[model.preprocess.scale_mask(mask.float())[0] == 0].any()


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [({"masks"}, "b"), ({"objects"}, "b (object 1)"), ({"masks", "tile"}, "b (x 0, y 0)")],
    ids=["mask", "object", "tile"],
)
def test_region_that_is_too_small_to_measure_is_named(options, expected_name, capsys):
    masks = {"a": np.ones(IMAGE_SHAPE, bool), "b": np.zeros(IMAGE_SHAPE, bool)}
    masks["b"][3:5, 3:9] = True
    images = {name: make_texture("plain", 0) for name in masks}
    torchsig.extract(images, **{name: 32 if name == "tile" else masks for name in options}, **NATIVE_LBP_OPTIONS)
    assert f"requires 3×3 pixels (1): {expected_name}." in capsys.readouterr().out


@pytest.mark.parametrize("region_option", ["masks", "objects"])
def test_region_excludes_invalid_pixels_of_image(region_option, capsys):
    labels = 2 * DISK_MASK
    labels[40:46, :6] = 1
    is_invalid = np.indices(IMAGE_SHAPE)[1] < 25
    image = make_texture("plain", 0) * np.float32(3.3)
    options = {"descriptor": torchsig.LBPDescriptor(), "image_size": 48}
    expected = torchsig.extract([image], **{region_option: [labels * ~is_invalid]}, **options)
    masked_image = np.ma.masked_array(np.where(is_invalid, np.float32(-9999), image), is_invalid)
    assert torchsig.extract([masked_image], **{region_option: [labels]}, **options).equals(expected)
    assert ("only nodata pixels, excluded (1): 0 (object 1)" in capsys.readouterr().out) == (region_option == "objects")


def test_long_thin_region_has_texture_of_its_native_resolution():
    rows, columns = np.indices((1000, 1000))
    mask = np.abs(rows - columns) < 4
    image = make_texture("striped", 0, mask.shape)
    actual = torchsig.extract([image], masks=[mask], descriptor=torchsig.LBPDescriptor(), image_size=256)
    expected = torchsig.extract([image], masks=[mask], **NATIVE_LBP_OPTIONS)
    np.testing.assert_allclose(get_float_values(actual), get_float_values(expected), atol=0.02)


def test_masks_are_read_from_an_archive():
    write_masked_images(".", images_per_class=1)
    shutil.make_archive("masks", "zip", "masks")
    expected = torchsig.extract("images", masks="masks", **NATIVE_LBP_OPTIONS)
    assert torchsig.extract("images", masks="masks.zip", **NATIVE_LBP_OPTIONS).equals(expected)
