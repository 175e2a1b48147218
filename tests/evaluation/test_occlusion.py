import torch

from torchsig.evaluation.occlusion import compute_occlusion_map

POSITIVE_REGION = (..., slice(10, 16), slice(65, 75))
NEGATIVE_REGION = (..., slice(42, 48), slice(10, 20))
IGNORED_REGION = (..., slice(42, 48), slice(65, 75))


def compute_region_contrast(images):
    assert images.dtype == torch.uint8
    return (images[POSITIVE_REGION].float() - images[NEGATIVE_REGION].float()).mean((1, 2, 3)) / 255


def test_occlusion_map_locates_regions_that_affect_score():
    image = torch.zeros(3, 60, 90, dtype=torch.uint8)
    for region in (POSITIVE_REGION, NEGATIVE_REGION, IGNORED_REGION):
        image[region] = 255
    heatmap = compute_occlusion_map(compute_region_contrast, image)
    assert heatmap[POSITIVE_REGION].max() == heatmap.max()
    assert heatmap[NEGATIVE_REGION].min() == heatmap.min()
    assert heatmap[IGNORED_REGION].abs().max() == 0
    # Occluding a region changes the score by 1 minus the mean intensity that replaces it.
    assert 0.85 < heatmap[:, 45:].sum() < 1.1
    assert -1.1 < heatmap[:, :45].sum() < -0.85
