from typing import NamedTuple

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.multiclass import OneVsOneClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from torchsig.errors import InputError
from torchsig.tasks.classification import classical
from torchsig.tasks.classification.classical import CLASSIFIERS, fit_predict

FEATURE_COUNT = 16
REFERENCE_ESTIMATORS = {
    "quadratic_svm": OneVsOneClassifier(SVC(kernel="poly", degree=2, coef0=1, gamma=1 / FEATURE_COUNT)),
    "cubic_svm": OneVsOneClassifier(SVC(kernel="poly", degree=3, coef0=1, gamma=1 / FEATURE_COUNT)),
    "fine_gaussian_svm": OneVsOneClassifier(SVC(gamma=(FEATURE_COUNT**0.5 / 4) ** -2)),
    "medium_gaussian_svm": OneVsOneClassifier(SVC(gamma=(FEATURE_COUNT**0.5) ** -2)),
    "fine_knn": KNeighborsClassifier(1),
    "medium_knn": KNeighborsClassifier(10),
    "cosine_knn": KNeighborsClassifier(10, metric="cosine"),
    "cubic_knn": KNeighborsClassifier(10, p=3),
    "weighted_knn": KNeighborsClassifier(10, weights=lambda distances: distances**-2),
}


class Dataset(NamedTuple):
    train_features: np.ndarray
    train_labels: np.ndarray
    test_features: np.ndarray
    test_labels: np.ndarray


def make_dataset(class_count=3):
    """Return 300 training rows and 100 test rows, whose feature scales span six orders of magnitude."""
    features, labels = make_classification(
        400, FEATURE_COUNT, n_informative=4, n_redundant=12, n_classes=class_count, class_sep=1.5, random_state=0
    )
    features *= np.logspace(-3, 3, FEATURE_COUNT)
    return Dataset(features[:300], labels[:300], features[300:], labels[300:])


def run_classifier(classifier_name, dataset, class_count=3, seed=0):
    return fit_predict(
        classifier_name, dataset.train_features, dataset.train_labels, dataset.test_features, class_count, seed
    )


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("name", REFERENCE_ESTIMATORS)
def test_fit_predict_matches_scikit_learn(name, class_count, monkeypatch):
    monkeypatch.setattr(classical, "TEST_BATCH_SIZE", 50)
    dataset = make_dataset(class_count)
    reference = make_pipeline(StandardScaler(), REFERENCE_ESTIMATORS[name])
    reference.fit(dataset.train_features, dataset.train_labels)
    probabilities = run_classifier(name, dataset, class_count)
    np.testing.assert_array_equal(probabilities.argmax(1), reference.predict(dataset.test_features))
    if name.endswith("knn"):
        np.testing.assert_allclose(probabilities, reference.predict_proba(dataset.test_features), atol=1e-4)


def test_svm_output_is_unchanged_above_kernel_matrix_limit(monkeypatch):
    dataset = make_dataset()
    expected = run_classifier("cubic_svm", dataset)
    monkeypatch.setattr(classical, "MAX_KERNEL_MATRIX_ROWS", 10)
    np.testing.assert_allclose(run_classifier("cubic_svm", dataset), expected, atol=1e-3)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_fit_predict_is_accurate_and_returns_zero_column_for_absent_class(name):
    dataset = make_dataset()
    present_classes = np.array([0, 2, 3])
    train_labels = present_classes[dataset.train_labels]
    probabilities = run_classifier(name, dataset._replace(train_labels=train_labels), class_count=4)
    assert np.mean(probabilities.argmax(1) == present_classes[dataset.test_labels]) > 0.75
    assert not probabilities[:, 1].any()
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_fit_predict_accepts_four_rows_with_constant_feature_and_duplicates(name):
    features = np.array([[0.0, 0, 5], [0, 0, 5], [1, 1, 5], [1, 1, 5]])
    probabilities = fit_predict(name, features, np.array([0, 0, 1, 1]), features, num_classes=2)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)


@pytest.mark.parametrize("name", ["bagged_trees", "subspace_knn"])
def test_ensemble_output_is_determined_by_seed(name):
    dataset = make_dataset()
    expected = run_classifier(name, dataset, seed=0)
    np.testing.assert_array_equal(run_classifier(name, dataset, seed=0), expected)
    assert not np.array_equal(run_classifier(name, dataset, seed=1), expected)


def test_fit_predict_rejects_unknown_name_and_lists_valid_names():
    assert len(CLASSIFIERS) == 11
    with pytest.raises(InputError, match=r"'svm'.*quadratic_svm.*subspace_knn"):
        run_classifier("svm", make_dataset())
