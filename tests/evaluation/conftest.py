import numpy as np
import pytest
from scipy.special import softmax

from torchsig.evaluation.scores import Predictions


@pytest.fixture
def make_predictions():
    """Return a factory of predictions with the given probabilities. By default, each row is a separate group."""

    def build_predictions(classes, labels, probabilities, groups=None):
        row_indices = np.arange(len(labels))
        return Predictions(
            classes=list(classes),
            images=[f"{index}.png" for index in row_indices],
            labels=list(labels),
            groups=row_indices if groups is None else np.asarray(groups),
            probabilities=np.asarray(probabilities, float),
            folds=np.zeros_like(row_indices),
        )

    return build_predictions


@pytest.fixture
def make_noisy_predictions(make_predictions):
    """Return a factory of noisy predictions with imbalanced classes, tied probabilities and two rows per group."""

    def build_noisy_predictions(classes, row_count=200, seed=0):
        generator = np.random.default_rng(seed)
        class_count = len(classes)
        random_indices = generator.geometric(0.3, row_count - class_count) % class_count
        true_indices = np.concatenate([np.arange(class_count), random_indices])
        logits = generator.normal(size=(row_count, class_count)) + 1.5 * np.eye(class_count)[true_indices]
        labels = [classes[index] for index in true_indices]
        return make_predictions(classes, labels, softmax(logits.round(), axis=1), groups=np.arange(row_count) // 2)

    return build_noisy_predictions
