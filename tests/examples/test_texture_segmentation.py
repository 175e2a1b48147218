from PIL import Image

from examples.texture_segmentation import create_mosaic, main


def test_texture_segmentation_outperforms_majority_class_baseline(tmp_path):
    accuracies = main(figure_path=tmp_path / "segments.png")

    labels = create_mosaic().labels.flatten()
    baseline_accuracy = labels.bincount().max() / len(labels)
    assert min(accuracies.values()) > baseline_accuracy + 0.1
    assert accuracies["LBP"] > 0.9
    assert accuracies["All three"] > 0.9
    assert accuracies["Codebook"] > 0.8
    assert Image.open(tmp_path / "segments.png").size == (900, 180)
