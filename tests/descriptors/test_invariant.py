"""The invariance of InvariantSignature, FourierMellinDescriptor and the canonicalized MomentDescriptor."""

import numpy as np
import pytest
import torch
from skimage import data, transform
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks import invariance, scenes
from torchsig import FourierMellinDescriptor, InvariantSignature, MomentDescriptor


@pytest.fixture(scope="module")
def patches():
    tissue = data.immunohistochemistry()
    return [tissue[top : top + 64, left : left + 64] for top in range(0, 512, 128) for left in range(0, 512, 64)]


@pytest.fixture(scope="module")
def lesions(shared_directory):
    paths = scenes.read_lesion_table(shared_directory / "data").path[-100:]
    return [scenes.read_center_crop(path, invariance.DISK_DIAMETER) for path in paths]


def augment_disk(disk, scale, background, rng):
    """Scale the 64×64 ``disk``, apply a random rotation and translation, and add salt-and-pepper noise."""
    centering = transform.SimilarityTransform(translation=(-32, -32))
    pose = transform.SimilarityTransform(scale=scale, rotation=rng.uniform(0, 7), translation=rng.uniform(80, 96, 2))
    warped_image = transform.warp(
        disk, (centering + pose).inverse, output_shape=(176, 190), cval=background, preserve_range=True
    )
    return scenes.add_salt_and_pepper_noise(warped_image.round().astype(np.uint8), 0.05, rng)


@pytest.mark.parametrize("background", [0, 128, 255])
def test_retrieval_is_invariant_to_similarity_transform_and_noise(patches, background):
    rng = np.random.default_rng(0)
    disks = [scenes.mask_to_disk(patch, background, standardize=True) for patch in patches]
    scales = np.geomspace(0.5, 2.25, len(disks))
    augmented_views = [augment_disk(disk, scale, background, rng) for disk, scale in zip(disks, scales, strict=True)]
    queries = scenes.stack_images(augmented_views)
    references = scenes.stack_images([scenes.render_scene(disk, 100, background) for disk in disks])

    def count_correct_matches(descriptor):
        return invariance.count_top1_matches(descriptor(references), descriptor(queries))

    assert count_correct_matches(InvariantSignature()) == len(disks)
    assert count_correct_matches(MomentDescriptor(canonicalize=True)) == len(disks)
    assert count_correct_matches(MomentDescriptor()) < 8


def test_only_invariant_descriptors_retrieve_equalized_noisy_lesions(lesions):
    noise = invariance.CORRUPTIONS["5% salt and pepper"]
    scores = invariance.evaluate_retrieval(lesions, 128, True, invariance.WIDE_SCALE_RANGE, noise)
    signature_score, _, canonical_moment_score, moment_score, color_score = scores
    assert min(signature_score, canonical_moment_score) >= 99
    assert max(moment_score, color_score) < 20


@pytest.mark.parametrize(
    ("scales", "min_score"), [(invariance.NARROW_SCALE_RANGE, 99), (invariance.WIDE_SCALE_RANGE, 95)]
)
def test_fourier_mellin_descriptor_retrieves_lesions(lesions, scales, min_score):
    _, fourier_mellin_score, *_ = invariance.evaluate_retrieval(
        lesions, 0, False, scales, invariance.CORRUPTIONS["none"]
    )
    assert fourier_mellin_score >= min_score


def test_retrieval_score_is_zero_for_constant_features():
    assert invariance.count_top1_matches(torch.ones(5, 3), torch.ones(5, 3)) == 0


@pytest.mark.parametrize(
    "descriptor",
    [InvariantSignature(), FourierMellinDescriptor(), MomentDescriptor(canonicalize=True)],
    ids=lambda descriptor: type(descriptor).__name__,
)
@pytest.mark.parametrize(("padding", "tolerance"), [((7, 30, 101, 2), 1e-4), ((300, 301, 0, 40), 3e-3)])
def test_features_are_invariant_to_padding(descriptor, padding, tolerance, patches):
    images = F.pad(scenes.stack_images(patches[:2]), (1, 1, 1, 1))
    assert_close(descriptor(F.pad(images, padding)), descriptor(images), atol=tolerance, rtol=0)


def test_signature_is_invariant_to_brightness_and_contrast(patches):
    images = F.pad(scenes.stack_images(patches[:2]), (9, 9, 9, 9)) / 255
    signature = InvariantSignature()
    assert_close(signature(0.05 * images + 0.02), signature(images), atol=1e-4, rtol=0)


def test_signature_starts_with_fourier_mellin_features(patches):
    images = F.pad(scenes.stack_images(patches[:1]), (9, 9, 9, 9))
    signature = InvariantSignature()
    fourier_mellin = FourierMellinDescriptor()
    block_size = fourier_mellin.out_features
    assert signature.feature_blocks == [block_size, 65]
    assert signature.feature_names[:block_size] == fourier_mellin.feature_names
    leading_block = signature(images)[:, :block_size]
    assert_close(leading_block, fourier_mellin(images))
