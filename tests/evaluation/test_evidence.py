import pytest
import torch

import torchsig as ts
from torchsig.evaluation.evidence import evidence_map

HEIGHT = 48
WIDTH = 80
MAX_PEAK_DISTANCE = 7


def make_spot_image(seed, spot_centers=()):
    """Return grayscale noise with a dark 6×6 spot at each (y, x) in ``spot_centers``."""
    image = torch.randint(120, 160, (1, HEIGHT, WIDTH), generator=torch.Generator().manual_seed(seed)).byte()
    for y, x in spot_centers:
        image[:, y - 3 : y + 3, x - 3 : x + 3] = 20
    return image


def fit_spot_classifier(descriptor):
    labels = torch.arange(24) % 2
    image_list = []
    for index, has_spot in enumerate(labels):
        spot_center = (6 + index * 5 % 36, 6 + index * 11 % 68)
        image_list.append(make_spot_image(index, [spot_center] if has_spot else []))
    images = torch.stack(image_list)
    features = descriptor.fit(images)(images)
    head = ts.RBFHead().fit(features, labels, blocks=descriptor.feature_blocks)
    return ts.Classifier(ts.Preprocess(resize="native"), descriptor, head, ["normal", "spot"]).eval()


def compute_peak_distance(heatmap, expected_position):
    peak_position = torch.stack(torch.unravel_index(heatmap.argmax(), heatmap.shape)).float()
    return peak_position.dist(torch.tensor(expected_position))


class MinIntensityDescriptor(ts.Descriptor):
    """A custom descriptor that is not differentiable."""

    feature_names = ("min_intensity",)

    def describe(self, images):
        return torch.from_numpy(images.numpy().min((1, 2, 3)))[:, None].float()


@pytest.fixture(scope="module")
def hybrid_classifier():
    return fit_spot_classifier(ts.HybridDescriptor(codes=0))


@pytest.mark.parametrize("includes_hybrid", [False, True])
def test_evidence_map_of_non_differentiable_descriptor_peaks_at_spot(includes_hybrid):
    parts = [MinIntensityDescriptor()]
    if includes_hybrid:
        parts.insert(0, ts.HybridDescriptor(codes=0))
    heatmap = evidence_map(fit_spot_classifier(ts.Concat(parts)), make_spot_image(99, [(12, 60)]))
    assert heatmap.shape == (HEIGHT, WIDTH)
    assert compute_peak_distance(heatmap, (12, 60)) < MAX_PEAK_DISTANCE


def test_evidence_map_peaks_at_spot_and_is_equivariant_to_target_and_flip(hybrid_classifier):
    image = make_spot_image(99, [(36, 20)])
    with torch.inference_mode():
        heatmap = evidence_map(hybrid_classifier, image)
    assert compute_peak_distance(heatmap, (36, 20)) < MAX_PEAK_DISTANCE
    assert heatmap.sum() > 0
    tolerances = {"rtol": 0, "atol": float(heatmap.max()) / 50}
    torch.testing.assert_close(evidence_map(hybrid_classifier, image, target="normal"), -heatmap, **tolerances)
    torch.testing.assert_close(evidence_map(hybrid_classifier, image.flip(2)).flip(1), heatmap, **tolerances)


def test_evidence_map_ignores_pixels_outside_mask(hybrid_classifier):
    mask = (torch.arange(WIDTH) < 48).expand(1, HEIGHT, WIDTH)
    heatmap = evidence_map(hybrid_classifier, make_spot_image(99, [(36, 20)]), mask, "spot")
    image_with_masked_spot = make_spot_image(99, [(36, 20), (12, 60)])
    assert evidence_map(hybrid_classifier, image_with_masked_spot, mask, "spot").equal(heatmap)
    assert not heatmap[:, 48:].any()
    assert compute_peak_distance(heatmap, (36, 20)) < MAX_PEAK_DISTANCE


def test_evidence_map_rejects_batch_and_unknown_target(hybrid_classifier):
    with pytest.raises(ts.InputError, match=r"\(1, 1, 48, 80\)"):
        evidence_map(hybrid_classifier, make_spot_image(0)[None])
    with pytest.raises(ts.InputError, match="'crack'"):
        evidence_map(hybrid_classifier, make_spot_image(0), target="crack")


def test_evidence_map_rejects_small_image_and_small_mask(hybrid_classifier):
    with pytest.raises(ts.InputError, match="image is too small"):
        evidence_map(hybrid_classifier, make_spot_image(0)[:, :24, :24])
    mask = torch.zeros(1, HEIGHT, WIDTH, dtype=torch.bool)
    mask[:, 16:32, 16:32] = True
    with pytest.raises(ts.InputError, match="mask is too small"):
        evidence_map(hybrid_classifier, make_spot_image(0), mask)
