import numpy as np
from PIL import Image

from examples.pixel_classifier import compute_mean_dice, draw_scribbles, generate_dataset, main


def test_scribbles_are_sparse_and_consistent_with_mask():
    mask = generate_dataset().masks[0]
    label_image = draw_scribbles(mask, seed=0)

    is_labeled = label_image > 0
    assert 0 < is_labeled.mean() < 0.02
    assert np.array_equal(label_image == 2, mask & is_labeled)


def test_pixel_classifier_outperforms_all_foreground_baseline(tmp_path):
    masks = generate_dataset().masks
    baseline_dice = compute_mean_dice([np.ones_like(mask) for mask in masks], masks, training_indices=[0])

    assert main(figure_path=tmp_path / "scribbles.png") > max(0.75, baseline_dice + 0.15)
    assert Image.open(tmp_path / "scribbles.png").width == 1000
