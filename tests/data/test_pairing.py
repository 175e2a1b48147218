"""Tests for pairing images with their masks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support import make_noise_image, save_image
from torchsig.data.files import ImageFile, find_images, get_listing_notes
from torchsig.data.images.channel_files import join_channels
from torchsig.data.images.pairing import pair_masks
from torchsig.data.tables.reader import read_sample_table
from torchsig.errors import InputError


def create_and_pair_files(base_directory, file_names, image_directory, mask_directory):
    """Create empty files, and return the relative mask path, or ``None``, for each image name."""
    for name in file_names:
        (base_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (base_directory / name).touch()
    files = join_channels(find_images(base_directory / image_directory), r"_(w\d)")
    return {
        file.name: file.mask.path.relative_to(base_directory).as_posix() if file.mask else None
        for file in pair_masks(files, base_directory / mask_directory, "masks")
    }


@pytest.mark.parametrize(
    ("extra_names", "image_directory", "mask_directory", "expected"),
    [
        ("A_w1.tif A_w2.tif", "", "", {"A.tif": "A_w2_cp_masks.png"}),
        ("A_w1.tif A_w2.tif", "", "", {"A.tif": "A_mask.tif"}),
        ("x.tif x_seg.npy", "", "", {"x.tif": "x_cp_masks.png"}),
        ("x.ome.tif y.ome.tif", "", "", {"x.ome.tif": "x_mask.tif", "y.ome.tif": "y_mask.ome.tif"}),
        ("i/E34_imc.tif", "i", "m", {"E34_imc.tif": "m/E34_mask.tif"}),
        ("i/E34_imc.tif i/G01_if.tif", "i", "m", {"E34_imc.tif": "m/E34_mask.tif", "G01_if.tif": "m/G01_mask.tif"}),
        (
            "i/E34_imc.tif i/E35_imc.tif m/G35_mask.tif",
            "i",
            "m",
            {"E34_imc.tif": "m/E34_mask.tif", "E35_imc.tif": None},
        ),
        ("E34_imc.tif E35_imc.tif E35_mask.tif", "E34_imc.tif", "", {"E34_imc.tif": "E34_mask.tif"}),
        ("i/x.png", "i", "m", {"x.png": "m/x_Simple Segmentation.png"}),
        ("i/x.png i/x_1.png", "i", "m", {"x.png": "m/x_a b.png", "x_1.png": "m/x_1_a b.png"}),
        ("i/1.png i/2.png i/3.png", "i", "m", {"1.png": "m/1_1.png", "2.png": "m/2_1.png", "3.png": None}),
        ("i/t000.tif i/t001.tif", "i", "m", {"t000.tif": "m/man_seg0.tif", "t001.tif": "m/man_seg1.tif"}),
        ("i/a.png i/b.png m/a_2_roi.png", "i", "m", {"a.png": None, "b.png": "m/b_roi.png"}),
        ("i/a/scan.tif i/b/scan.tif", "i", "m", {"a/scan.tif": "m/a/roi.tif", "b/scan.tif": "m/b/roi.tif"}),
        ("x.npy", "", "", {"x.npy": "x_mask.png"}),
        ("x.tif", "", "nuclei", {"x.tif": "nuclei/x.tif"}),
        ("i/x.tif m/.old/x.tif", "i", "m", {"x.tif": "m/x_nuclei.tif"}),
        ("i/x.tif i/y.tif m/y_overlay.tif", "i", "m", {"x.tif": "m/x.tif", "y.tif": None}),
        ("a/image.png b/image.png", "", "", {"a/image.png": "a/mask.png", "b/image.png": "b/mask.png"}),
        ("i/a.png i/a_raw.png", "i", "m", {"a.png": "m/a_mask.png", "a_raw.png": "m/a_raw_mask.png"}),
        (
            "i/test/0.png i/test/1.png m/train/0.png m/train/1.png",
            "i/test",
            "m",
            {"0.png": "m/test/0.png", "1.png": None},
        ),
    ],
)
def test_pair_masks_supports_directory_layouts(tmp_path, extra_names, image_directory, mask_directory, expected):
    mask_names = [name for name in expected.values() if name is not None]
    file_names = extra_names.split() + mask_names
    assert create_and_pair_files(tmp_path, file_names, image_directory, mask_directory) == expected


def test_pair_masks_rejects_two_masks_for_one_image(tmp_path):
    with pytest.raises(InputError, match=r"all match x\.png"):
        create_and_pair_files(tmp_path, ["x.png", "x_mask.png", "x_mask_1.png"], "", "")


@pytest.mark.parametrize(
    ("file_names", "expected_message"),
    [
        ("i/E34_imc.tif i/E35_imc.tif m/E34_cells.tif m/E34_nuclei.tif", "all match"),
        ("i/E34_imc.tif i/E34_if.tif m/E34_mask.tif m/E35_mask.tif", "matches several images"),
        ("i/E34_imc.tif m/E35_mask.tif", "no file in"),
        ("i/p1_A.tif i/p1_B.tif m/p2_A_roi.tif m/p2_B_roi.tif", "no file in"),
        ("i/cat.tif m/dog.tif", "no file in"),
    ],
)
def test_pair_masks_rejects_ambiguous_or_conflicting_names(tmp_path, file_names, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_and_pair_files(tmp_path, file_names.split(), "i", "m")


def test_masks_beside_images_are_recognized_by_content(tmp_path):
    for index in range(2):
        save_image(tmp_path / f"x{index}_imc.png", make_noise_image(120, index))
        save_image(tmp_path / f"x{index}_nuclei.png", np.tri(16, dtype=bool))
    files = pair_masks(find_images(tmp_path), tmp_path, "masks")
    assert {file.name: file.mask.path.name for file in files} == {f"x{i}_imc.png": f"x{i}_nuclei.png" for i in range(2)}
    assert "(2): x0_nuclei.png, x1_nuclei.png" in get_listing_notes(files)[-1]


def test_sequence_of_masks_for_a_directory_requires_matching_names(tmp_path):
    for name in ("2.png", "10.png"):
        (tmp_path / name).touch()
    files = find_images(tmp_path)
    assert pair_masks(files, ["10_mask.png", "2_mask.png"], "masks")[0].mask.path.name == "10_mask.png"
    for masks in (["2_mask.png", "10_mask.png"], [np.ones((2, 2))] * 2):
        with pytest.raises(InputError, match="by position"):
            pair_masks(files, masks, "masks")


def test_pair_masks_treats_missing_key_nan_and_none_as_no_mask():
    files = [ImageFile(name, Path(name)) for name in ("a.png", "b.png")]
    mask = np.ones((2, 2))
    for masks in ({Path("b.png"): mask, "c.png": mask}, [float("nan"), mask], [None, mask]):
        unmasked_file, masked_file = pair_masks(files, masks, "masks")
        assert unmasked_file.mask is None
        assert masked_file.mask.array.shape == (2, 2)


@pytest.mark.parametrize(("pattern", "name_template"), [(r"_(w\d)", "A{}_w{}.tif"), (r"(w\d)/", "w{1}/A{0}.tif")])
def test_label_table_matches_joined_image_name_or_channel_file_name(tmp_path, pattern, name_template):
    file_names = [name_template.format(image, channel) for image in (1, 2) for channel in (1, 2)]
    files = join_channels([ImageFile(name, tmp_path / name) for name in file_names], pattern)
    for image_column in (["A1.tif", "A2.tif"], ["A1", "A2"], file_names[::2], file_names[1::2]):
        reversed_table = pd.DataFrame({"image": image_column, "label": ["a", "b"]})[::-1]
        assert read_sample_table(files, reversed_table).targets == ["a", "b"]
