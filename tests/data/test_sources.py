"""Tests for ``list_images`` on collections whose keys are the image names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from torchsig.data.decode import decode_image
from torchsig.data.images.pairing import pair_masks
from torchsig.data.images.sources import list_images
from torchsig.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def test_list_images_names_mapping_values_by_key_in_order(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "file.png")
    images = {"z.png": PIXELS, 7: TENSOR, "b": tmp_path / "file.png", Path("a"): Image.fromarray(PIXELS)}
    files = list_images(images)
    assert [file.name for file in files] == ["z.png", "7", "b", "a"]
    for file in files:
        assert torch.equal(decode_image(file.source), TENSOR)


@pytest.mark.parametrize(
    ("values", "index", "expected_names"),
    [
        ([PIXELS, PIXELS], ["b", "a"], ["b", "a"]),
        ([PIXELS, PIXELS], [5, 3], ["0", "1"]),
        (["x.png", "y.png"], ["b", "a"], ["x.png", "y.png"]),
    ],
    ids=["arrays with text index", "arrays with integer index", "paths with text index"],
)
def test_list_images_uses_only_the_text_index_of_an_array_series(values, index, expected_names):
    assert [file.name for file in list_images(pd.Series(values, index=index))] == expected_names


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({7: PIXELS, "7": PIXELS}, "keys of images must be unique as strings, got 7 and '7'"),
        (pd.Series([PIXELS, PIXELS], index=["a", "a"]), "got 'a' and 'a'"),
        ({}, "contains no images"),
        ({"a": None}, "Image a must be a path, .* got NoneType"),
        ({"a": np.zeros(5)}, r"Image a must be .* got shape \(5,\)"),
    ],
)
def test_list_images_rejects_invalid_mappings(images, message):
    with pytest.raises(InputError, match=message):
        list_images(images)


def test_pair_masks_matches_mapping_keys_to_image_keys():
    files = list_images({"./a": PIXELS, 7: PIXELS, "b": PIXELS})
    paired_files = pair_masks(files, {7: np.full((2, 2), 7), "./a": np.full((2, 2), 1)}, "masks")
    mask_values = [file.mask.array[0, 0] for file in paired_files[:2]]
    assert mask_values == [1, 7]
    assert paired_files[2].mask is None
    with pytest.raises(InputError, match="keys of masks must be unique"):
        pair_masks(files, {7: np.ones((2, 2)), "7": np.ones((2, 2))}, "masks")


@pytest.mark.parametrize(("index", "expected_values"), [(["b", "a"], [2, 1]), (["x", "y"], [1, 2])])
def test_pair_masks_aligns_a_series_only_if_its_index_has_the_image_names(index, expected_values):
    masks = pd.Series([np.full((2, 2), 1), np.full((2, 2), 2)], index=index)
    paired_files = pair_masks(list_images({"a": PIXELS, "b": PIXELS}), masks, "masks")
    mask_values = [file.mask.array[0, 0] for file in paired_files]
    assert mask_values == expected_values
