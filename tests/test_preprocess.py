"""The resizing, normalization and option validation of Preprocess."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from torchsig import InputError, Preprocess
from torchsig.model.preprocess_options import check_enlargement


@pytest.fixture
def image():
    return torch.randint(256, (3, 60, 90), dtype=torch.uint8)


def resize_with_pillow(image, height, width):
    resized_image = Image.fromarray(image.permute(1, 2, 0).numpy()).resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized_image, int)).permute(2, 0, 1)


def test_crop_mode_matches_pillow(image):
    center_square = image[..., 15:75]
    expected = resize_with_pillow(center_square, height=24, width=24)
    assert (Preprocess(24, "crop")(image) - expected).abs().max() <= 1


def test_default_mode_matches_pillow(image):
    expected = resize_with_pillow(image, height=20, width=30)
    assert (Preprocess(24)(image) - expected).abs().max() <= 1


@given(st.integers(40, 4000), st.integers(40, 4000))
def test_target_shape_preserves_aspect_ratio_at_constant_area(height, width):
    target_height, target_width = Preprocess().shape_for(height, width)
    assert target_width / target_height == pytest.approx(width / height, rel=0.032)
    assert target_height * target_width == pytest.approx(224**2, rel=0.05)
    assert Preprocess().shape_for(width, height) == (target_width, target_height)


@pytest.mark.parametrize("image_size", [16, 17, 18, 19, 32, 224])
def test_target_shape_is_bucketed_and_idempotent(image_size):
    preprocess = Preprocess(image_size)
    assert len({preprocess.shape_for(500, width) for width in range(500, 1001)}) <= 13
    for shape in {preprocess.shape_for(30, width) for width in range(30, 30_721)}:
        assert preprocess.shape_for(*shape) == shape
    with pytest.raises(InputError, match="aspect ratios up to 1024, got an image of 2000×1 pixels"):
        preprocess.shape_for(1, 2000)


def test_pad_mode_centers_image_on_black_square():
    padded_image = Preprocess(24, "pad")(torch.full((1, 60, 90), 200, dtype=torch.uint8))
    left_column = padded_image[0, :, 0]
    assert left_column.tolist() == [0] * 4 + [200] * 16 + [0] * 4
    image_rows = padded_image[0, 4:20]
    assert (image_rows == 200).all()


@pytest.mark.parametrize("resize", ["whole", "crop", "pad", "native"])
def test_float_resize_matches_uint8_and_is_differentiable(resize, image):
    preprocess = Preprocess(24, resize)
    float_image = (image / 255).requires_grad_()
    resized_image = preprocess(float_image)
    torch.testing.assert_close(resized_image, preprocess(image) / 255)
    (gradient,) = torch.autograd.grad(resized_image.sum(), float_image)
    assert gradient.sum() > 0


def test_high_bit_depth_image_is_not_quantized():
    image = torch.full((1, 40, 40), 1001).to(torch.uint16)
    torch.testing.assert_close(Preprocess(16, white_level=4095)(image), torch.full((1, 16, 16), 1001 / 4095))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"image_size": 8}, "image_size must be from 16 to 8192, got 8"),
        ({"image_size": 10**5}, "image_size must be from 16 to 8192, got 100000"),
        ({"resize": "warp"}, "resize must be one of .*, got 'warp'"),
        ({"white_level": 0}, "white_level must be positive and finite, got 0"),
        ({"ranges": [[0, 9]]}, "ranges requires a white_level"),
        ({"ranges": [[0, 9], [5, 5]], "white_level": 9}, r"ranges\[1\] must be .*, got \[5, 5\]"),
    ],
)
def test_invalid_option_is_rejected(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Preprocess(**options)


@pytest.mark.parametrize(
    ("channel_count", "stored_size", "limit"),
    [(1, 48, 2048), (3, 48, 2048), (16, 48, 1024), (64, 48, 512), (3, 3000, 6000)],
)
def test_enlargement_is_limited_by_channels_and_stored_size(channel_count, stored_size, limit):
    preprocess = Preprocess(limit, channels=[f"channel_{index}" for index in range(channel_count)])
    pixel_counts = [1, stored_size**2, 80_000_000]
    check_enlargement(preprocess, pixel_counts)
    with pytest.raises(InputError, match=f"image_size={limit + 1} is over the limit of {limit} "):
        check_enlargement(preprocess.replace(image_size=limit + 1), pixel_counts)


def test_for_whole_frames_bounds_image_size_of_tiled_model():
    assert Preprocess(8192, "native", tile=64).for_whole_frames().shape_for(48, 48) == (2048, 2048)
    assert Preprocess(224, "native", tile=64).for_whole_frames().shape_for(48, 48) == (224, 224)
