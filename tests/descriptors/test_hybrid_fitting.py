"""The channels, step and state that ``fit`` and ``load_state_dict`` set on a HybridDescriptor."""

import pytest
import torch
from torch.nn import functional as F

from tests.catalog import generate_images
from torchsig import HybridDescriptor
from torchsig.errors import InputError
from torchsig.randomness import use_generator


@pytest.fixture(scope="module")
def images():
    return generate_images(4, 64, 64)


@pytest.mark.parametrize(
    ("image_size", "region_size", "expected_step"), [(64, 64, 8), (162, 162, 9), (300, 300, 10), (300, 40, 8)]
)
def test_fit_selects_step_from_region_size_and_state_dict_restores_it(image_size, region_size, expected_step):
    images = generate_images(2, image_size, image_size)
    mask = None
    if region_size < image_size:
        mask = F.pad(torch.ones(1, region_size, region_size), (0, image_size - region_size) * 2)
    fitted_descriptor = HybridDescriptor(codes=1).fit(images, mask)
    restored_descriptor = HybridDescriptor(codes=1)
    restored_descriptor.load_state_dict(fitted_descriptor.state_dict())
    assert fitted_descriptor.local(images).shape[-1] == image_size // expected_step
    assert torch.equal(restored_descriptor(images), fitted_descriptor(images))


def test_fit_uses_step_option_instead_of_loaded_step(images):
    source = HybridDescriptor(codes=1, step=16).fit(images[:2])
    assert source.local(images).shape[-1] == 4
    descriptor = HybridDescriptor(codes=1, channels=3, step=4)
    descriptor.load_state_dict(source.state_dict())
    assert descriptor.fit(images[:2]).local(images).shape[-1] == 16


def test_failed_fit_preserves_loaded_step(images):
    descriptor = HybridDescriptor(codes=1, channels=3)
    descriptor.load_state_dict(HybridDescriptor(codes=1, step=16).state_dict())
    with pytest.raises(InputError, match="at least one image"):
        descriptor.fit([])
    assert descriptor.local(images).shape[-1] == 4


def test_load_state_dict_requires_layout_and_does_not_modify_argument():
    state = HybridDescriptor(codes=1, step=9).state_dict()
    HybridDescriptor(codes=1).load_state_dict(state)
    assert state.pop("layout").tolist() == [3, 1, 9]
    assert HybridDescriptor(codes=1).load_state_dict(state, strict=False).missing_keys == ["layout"]


def test_fit_infers_gray_from_identical_channels_unless_channels_are_declared(images):
    gray_images = images[:, :1].expand(-1, 3, -1, -1)
    assert HybridDescriptor(codes=2).fit(gray_images).channels == ["gray"]
    assert len(HybridDescriptor(codes=2, channels=3).fit(gray_images).channels) == 3


def test_fit_and_state_dict_set_channels_unless_declared():
    images = generate_images(4, 24, 24, channels=4)
    fitted_descriptor = HybridDescriptor(codes=2).fit(images)
    restored_descriptor = HybridDescriptor(codes=2)
    restored_descriptor.load_state_dict(fitted_descriptor.state_dict())
    assert torch.equal(restored_descriptor(images), fitted_descriptor(images))
    assert fitted_descriptor.fit(images[:, :1]).channels == ["gray"]

    declared_descriptor = HybridDescriptor(codes=2).set_channels(["w", "x", "y", "z"]).fit(images)
    assert declared_descriptor.options["channels"] == ["w", "x", "y", "z"]
    with pytest.raises(InputError, match="w, x, y, z"):
        declared_descriptor.set_channels(["red", "green", "blue"])


def test_fit_on_mixed_sizes_is_independent_of_random_initialization(images):
    gray_crop = images[1, :1, :40] / 255
    mixed_images = [images[0], gray_crop]
    features = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        features.append(HybridDescriptor(codes=2).fit(mixed_images)(images[2]))
    assert torch.equal(features[0], features[1])


def test_constructor_and_fit_draw_only_from_thread_generator(images):
    global_state = torch.get_rng_state()
    with use_generator(torch.Generator().manual_seed(1)):
        # `fit` rebuilds the blocks for gray images.
        HybridDescriptor(codes=1).fit(images[:2, :1])
    assert torch.equal(torch.get_rng_state(), global_state)


def test_fit_ignores_pixels_outside_masks(images):
    axis = torch.linspace(-1, 1, 64)
    mask = axis.hypot(axis[:, None])[None] < 0.8
    expected = HybridDescriptor(codes=2).fit(images, mask)
    images_with_nan = torch.where(mask, images / 255, torch.nan)
    actual = HybridDescriptor(codes=2).fit(list(images_with_nan), [mask] * len(images))
    actual_whitening = actual.parts[0].whitening
    expected_whitening = expected.parts[0].whitening
    torch.testing.assert_close(actual_whitening.mean, expected_whitening.mean, atol=1e-4, rtol=0)
    assert actual(images).isfinite().all()
