import numpy as np
from PIL import Image
from skimage.feature import graycomatrix, graycoprops

from examples.texture_synthesis import main


def compute_glcm_correlations(image):
    """Compute a texture statistic of ``image`` ``(1, H, W)`` that is independent of the loss."""
    levels = (image[0].numpy() * 63).astype(np.uint8)
    return graycoprops(graycomatrix(levels, [1, 2, 4], [0, np.pi / 2], levels=64), "correlation")


def test_texture_synthesis_matches_statistics_but_not_pixels_of_exemplar(tmp_path):
    results = main(["brick", "gravel"], size=48, step_count=50, figure_path=tmp_path / "textures.png")

    for exemplar, initial_noise, synthesized_image in results:
        expected_correlations = compute_glcm_correlations(exemplar)
        initial_error = np.abs(compute_glcm_correlations(initial_noise) - expected_correlations).mean()
        final_error = np.abs(compute_glcm_correlations(synthesized_image) - expected_correlations).mean()
        assert final_error < initial_error / 3
        assert abs(synthesized_image.std() / exemplar.std() - 1) < 0.25
        pixel_correlation = np.corrcoef(exemplar.flatten(), synthesized_image.flatten())[0, 1]
        assert pixel_correlation < 0.5
    assert Image.open(tmp_path / "textures.png").size == (108, 108)
