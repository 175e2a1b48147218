"""The channel and mask handling of LBPDescriptor and HaralickDescriptor."""

import pytest
import torch
from torch.testing import assert_close

import torchsig as ts
from tests.catalog import generate_images


@pytest.fixture(params=[ts.LBPDescriptor, ts.HaralickDescriptor])
def descriptor_class(request):
    return request.param


def test_channels_have_independent_named_features(descriptor_class):
    channel_names = list("abcde")
    images = generate_images(channels=5)
    descriptor = descriptor_class().set_channels(channel_names)
    per_channel_features = [descriptor_class(channels=1)(plane) for plane in images.split(1, dim=1)]
    assert_close(descriptor(images), torch.cat(per_channel_features, dim=1))
    features_per_channel = per_channel_features[0].shape[1]
    name_prefixes = [name.split("/")[0] for name in descriptor.feature_names[::features_per_channel]]
    assert name_prefixes == channel_names
    assert descriptor_class(**descriptor.options).feature_names == descriptor.feature_names


def test_fit_infers_channels(descriptor_class):
    descriptor = descriptor_class().fit(generate_images(channels=1))
    assert descriptor.feature_names[0].startswith("gray/")


def test_mismatched_channel_count_is_rejected(descriptor_class):
    with pytest.raises(ts.InputError, match="channels=5"):
        descriptor_class()(generate_images(channels=5))
    with pytest.raises(ts.InputError, match="expects 2 channels"):
        descriptor_class(channels=2).set_channels(list("abcd"))


def test_rectangular_mask_matches_crop_rotated_by_90_degrees(descriptor_class):
    images = generate_images()
    mask = torch.zeros(1, 40, 44, dtype=torch.bool)
    mask[:, 5:25, 10:] = True
    rotated_crops = images[..., 5:25, 10:].rot90(1, (2, 3))
    assert_close(descriptor_class()(images, mask), descriptor_class()(rotated_crops))


def test_empty_and_single_pixel_masks_produce_zero_features(descriptor_class):
    mask = torch.zeros(2, 1, 40, 44, dtype=torch.bool)
    mask[0, 0, 7, 7] = True
    assert not descriptor_class()(generate_images(), mask).any()


def test_haralick_average_excludes_directions_without_pixel_pairs():
    images = generate_images(1, channels=1)
    row_mask = torch.zeros(1, 40, 44, dtype=torch.bool)
    row_mask[:, 7] = True
    per_direction_features = ts.HaralickDescriptor(average=False, channels=1)(images, row_mask).view(4, 13)
    assert per_direction_features[0].any()
    assert not per_direction_features[1:].any()
    (averaged_features,) = ts.HaralickDescriptor(channels=1)(images, row_mask)
    assert_close(averaged_features, per_direction_features[0])
