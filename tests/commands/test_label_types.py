"""Labels retain their Python type, and the keys of a dict of images become the image names."""

import pickle

import numpy as np
import pandas as pd
import pytest

import torchsig
from tests.support import GRAY_LEVELS, fit_moment_model, make_noise_image

IMAGES = [make_noise_image(gray_level, index) for index, gray_level in enumerate([40, 180] * 6)]


@pytest.mark.parametrize("classes", [(2, 10), (False, True), (0.5, 1.0), ("1", "007")], ids=str)
def test_predictions_have_type_of_labels(classes):
    labels = list(classes) * 6
    run = fit_moment_model(IMAGES, "run", labels=np.array(labels))
    for model in (run, "run/model.ckpt"):
        predictions = torchsig.predict(model, IMAGES, output="predictions.parquet").prediction.tolist()
        assert predictions == labels
        assert type(predictions[0]) is type(classes[0])
    assert pd.read_parquet("predictions.parquet").prediction.tolist() == labels
    held_out = pickle.loads(pickle.dumps(run)).held_out
    assert held_out.label.tolist() == held_out.prediction.tolist() == [labels[int(name)] for name in held_out.image]


def test_held_out_labels_are_strings_if_label_type_differs_from_model():
    model = fit_moment_model(IMAGES, None, labels=[0, 1] * 6).model
    new_images = [make_noise_image(gray_level, 100 + index) for index, gray_level in enumerate([40, 180, 180])]
    held_out = torchsig.test(model, new_images, ["0", "1", "other"]).held_out
    assert held_out.label.tolist() == ["0", "1", "other"]
    assert held_out.prediction.tolist() == ["0", "1", "1"]


@pytest.mark.parametrize("name_format", ["sample_{}.png", "sample {}"])
def test_dict_of_arrays_is_joined_to_dataframe_by_name(name_format):
    labels = list(GRAY_LEVELS) * 4
    image_names = [name_format.format(index) for index in range(len(labels))]
    images = {
        image_name: make_noise_image(GRAY_LEVELS[label], list(image_name.encode()))
        for image_name, label in zip(image_names, labels, strict=True)
    }
    shuffled_table = pd.DataFrame({"image": image_names, "label": labels}).sample(frac=1, random_state=0)
    predictions = torchsig.predict(fit_moment_model(images, None, labels=shuffled_table), images)
    assert predictions.image.tolist() == image_names
    assert predictions.prediction.tolist() == labels
