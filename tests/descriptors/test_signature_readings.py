"""The benchmark's variants of the Hermite paper's method, whose default settings must match the library."""

import numpy as np
import pytest
import torch

from benchmarks import scenes
from torchsig import HermiteSignature, RadialSignature

variants = pytest.importorskip("benchmarks.signature_variants", reason="requires OpenCV")


@pytest.mark.parametrize(("sigma", "signature"), [(2.0, HermiteSignature()), (None, RadialSignature())])
def test_default_variant_matches_library_signature(sigma, signature):
    source_image = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    images = scenes.stack_images([variants.Augmentation()(source_image, 45, 0.9)])
    feature_blocks = variants.compute_feature_blocks(images, [variants.BandFeatures(sigma), variants.LBPFeatures()])
    torch.testing.assert_close(torch.cat(feature_blocks, dim=-1).flatten(1), signature(images))


def test_ring_mask_weights_sum_to_disk_area():
    taps = variants.build_mask_taps(320, "rings")
    radius = 160
    row_offsets, column_offsets = np.mgrid[-radius:radius, -radius:radius]
    disk_area = (np.hypot(row_offsets, column_offsets) <= radius).sum()
    assert taps.weight.sum() == disk_area
