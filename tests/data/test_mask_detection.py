import numpy as np
import pytest
from PIL import Image, ImageFilter
from skimage import data

from torchsig.data.files import find_images, get_listing_notes

CHECKERBOARD = np.kron(255 * np.eye(2), np.ones((16, 16)))


def write_images(root, names, *, piecewise_constant):
    rng = np.random.default_rng(0)
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = CHECKERBOARD if piecewise_constant else rng.integers(0, 256, (32, 32))
        Image.fromarray(pixels.astype(np.uint8)).save(root / name)


@pytest.mark.parametrize(
    ("image_names", "mask_names"),
    [
        ("a/x.png b/x.png", "a/x_mask.png a/x_mask_1.png b/x-Segmentation.png"),
        ("Part0.jpg", "Part0_label.bmp"),
        ("img_01.png 2_image.png", "mask_01.png 2_mask.png"),
        ("a/x.png b/y.png", "a/masks/x.png b/masks/y_mask.png"),
        ("a/images/x.png", "a/masks/x.png"),
        ("images/a/x.jpg images/b/x.jpg", "masks/a/x.png masks/b/x.png"),
        ("train/good/0.png test/cut/0.png", "ground_truth/cut/0_mask.png"),
        ("train/x.jpg", "train_masks/x_mask.gif"),
        ("a/x.jpg a/y.jpg", "a/x.png a/y.png"),
        ("x.png y.png", "x_Maske.jpg y_Maske.jpg"),
        ("a/scan1.png b/scan2.png", "a/masks/m1.png b/scan2_lung_mask.png"),
        ("mask/1.png nomask/1.png with_mask/1.png", ""),
        ("x.jpg x.png x_left.png y_mask.png", ""),
    ],
)
def test_find_images_excludes_masks(tmp_path, image_names, mask_names):
    write_images(tmp_path, image_names, piecewise_constant=False)
    write_images(tmp_path, mask_names, piecewise_constant=True)
    assert [file.name for file in find_images(tmp_path)] == sorted(image_names.split())


@pytest.mark.parametrize("image_name", ["y_label.jpg", "y_label.png", "gt_y.png", "masks/y.png"])
def test_image_with_the_name_of_a_mask_is_listed_and_both_kinds_are_named(tmp_path, image_name):
    write_images(tmp_path, f"x.jpg y.jpg {image_name}", piecewise_constant=False)
    write_images(tmp_path, "x_label.png", piecewise_constant=True)
    files = find_images(tmp_path)
    assert {file.name for file in files} == {"x.jpg", "y.jpg", image_name}
    assert get_listing_notes(files) == [
        "Masks, excluded from the images (1): x_label.png.",
        f"Files with the name of a mask and the content of an image, read (1): {image_name}.",
    ]


def test_soft_lossy_and_instance_masks_are_excluded_and_photographs_are_not(tmp_path):
    rows, columns = np.mgrid[:128, :128]
    radii = np.hypot(rows - 60, columns - 70)
    disk = Image.fromarray(np.uint8(255) * (radii < 30))
    masks = {
        "soft_mask.png": disk.filter(ImageFilter.GaussianBlur(5)),
        "lossy_mask.jpg": disk,
        "outline_mask.jpg": Image.fromarray(np.uint8(255) * (abs(radii - 30) < 1)),
        "classes_mask.jpg": Image.fromarray(np.uint8(80) * (radii // 30).astype(np.uint8)),
        "instances_mask.tif": Image.fromarray((rows // 8 * 16 + columns // 8).astype(np.int32)),
    }
    grass = data.grass()[:128, :128]
    photographs = {
        "white_label.png": Image.fromarray(np.where(radii < 30, grass, 255)),
        "black_label.jpg": Image.fromarray(np.where(radii < 30, grass, 0)),
        "brick_label.jpg": Image.fromarray(data.brick()[:128, :128]),
    }
    for name, image in (masks | photographs).items():
        image.save(tmp_path / name)
        Image.fromarray(grass).save(tmp_path / f"{name.partition('_')[0]}.png")
    assert {file.name for file in find_images(tmp_path) if "_" in file.name} == photographs.keys()


def test_find_images_lists_masks_if_root_is_the_mask_directory(tmp_path):
    write_images(tmp_path, "images/x.png masks/x_mask.png", piecewise_constant=True)
    assert [file.name for file in find_images(tmp_path / "masks")] == ["x_mask.png"]
