"""The radial signature paper's eleven classifiers: MATLAB's Classification Learner presets, on scikit-learn.

scikit-learn is slow to import, so it is imported inside each function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchsig.errors import InputError

type FloatMatrix = NDArray[np.floating[Any]]

NEIGHBOR_COUNT = 10
ENSEMBLE_SIZE = 30
# Computing the kernel matrix of a pair of classes with this row count requires 1.7 GB.
MAX_KERNEL_MATRIX_ROWS = 12_000
TEST_BATCH_SIZE = 1024
DISTANCE_BATCH_SIZE = 256
INITIAL_CANDIDATES_PER_NEIGHBOR = 10
# The lower bound of a distance in inverse-square weights, which prevents division by zero.
MIN_DISTANCE = 1e-12


@dataclass(frozen=True)
class StandardizedSplit:
    """The input of a classifier.

    Args:
        train_features: ``(M, P)``, standardized.
        train_labels: ``(M,)``, consecutive class indices from 0.
        test_features: ``(N, P)``, standardized with the training statistics.
        seed: The seed of the ensembles.
    """

    train_features: FloatMatrix
    train_labels: NDArray[np.intp]
    test_features: FloatMatrix
    seed: int

    @property
    def feature_count(self) -> int:
        """P, the number of features."""
        return int(self.train_features.shape[1])

    @property
    def test_batches(self) -> list[FloatMatrix]:
        """``test_features`` in batches of at most ``TEST_BATCH_SIZE`` rows."""
        return np.split(self.test_features, range(TEST_BATCH_SIZE, len(self.test_features), TEST_BATCH_SIZE))


def _run_estimator(split: StandardizedSplit, estimator: Any) -> FloatMatrix:
    """Fit a scikit-learn ``estimator`` on the training rows, and return its probabilities for the test rows."""
    estimator.fit(split.train_features, split.train_labels)
    return np.asarray(estimator.predict_proba(split.test_features))


def _run_svm(split: StandardizedSplit, kernel: str, gamma_factor: float = 1.0, degree: int = 3) -> FloatMatrix:
    """Return the softmax of the votes of one-vs-one SVMs with ``gamma = gamma_factor / P``."""
    from scipy.special import softmax
    from sklearn.metrics import pairwise_kernels
    from sklearn.multiclass import OneVsOneClassifier
    from sklearn.svm import SVC

    kernel_options = {"gamma": gamma_factor / split.feature_count, "degree": degree, "coef0": 1.0}
    sorted_class_sizes = np.sort(np.bincount(split.train_labels))
    largest_pair_row_count = sorted_class_sizes[-2:].sum()
    if largest_pair_row_count <= MAX_KERNEL_MATRIX_ROWS:
        # A matrix product computes the kernel matrix many times faster than libsvm does.
        kernel_fn = partial(pairwise_kernels, metric=kernel, filter_params=True, **kernel_options)
        svm = SVC(kernel=kernel_fn, **kernel_options)
    else:
        svm = SVC(kernel=kernel, **kernel_options)
    estimator = OneVsOneClassifier(svm).fit(split.train_features, split.train_labels)

    votes = np.concatenate([estimator.decision_function(batch) for batch in split.test_batches])
    if votes.ndim == 1:
        # For two classes, scikit-learn returns only the votes of class 1.
        votes = np.column_stack([1 - votes, votes])
    return np.asarray(softmax(votes, axis=1))


def _compute_inverse_square_weights(distances: FloatMatrix) -> FloatMatrix:
    return np.asarray(np.maximum(distances, MIN_DISTANCE) ** -2.0)


def _run_knn(split: StandardizedSplit, neighbor_count: int = NEIGHBOR_COUNT, **knn_options: Any) -> FloatMatrix:
    from sklearn.neighbors import KNeighborsClassifier

    neighbor_count = min(neighbor_count, len(split.train_features))
    return _run_estimator(split, KNeighborsClassifier(neighbor_count, algorithm="brute", **knn_options))


def _run_cubic_knn(split: StandardizedSplit) -> FloatMatrix:
    """Run exact k-NN with the distance ``Σ|d|³``, pruning rows by the lower bound ``(Σd²)^1.5 / √P``."""
    # scikit-learn's Minkowski distance calls `pow` for every feature of every pair of rows, which takes minutes.
    from sklearn.metrics import euclidean_distances

    train_features = split.train_features
    neighbor_count = min(NEIGHBOR_COUNT, len(train_features))
    initial_candidate_count = min(INITIAL_CANDIDATES_PER_NEIGHBOR * neighbor_count, len(train_features))
    class_count = int(split.train_labels.max()) + 1
    bound_divisor = np.sqrt(split.feature_count, dtype=np.float32)

    votes = []
    for batch in split.test_batches:
        batch_lower_bounds = euclidean_distances(batch, train_features) ** 3 / bound_divisor
        for query, lower_bounds in zip(batch, batch_lower_bounds, strict=True):
            initial_indices = lower_bounds.argpartition(initial_candidate_count - 1)[:initial_candidate_count]
            initial_distances = _compute_cubic_distances(train_features, initial_indices, query)
            max_neighbor_distance = np.sort(initial_distances)[neighbor_count - 1]
            # The tolerance covers rounding errors in the lower bounds.
            candidate_indices = np.flatnonzero(lower_bounds <= 1.001 * max_neighbor_distance + 1e-6)
            distances = _compute_cubic_distances(train_features, candidate_indices, query)
            neighbor_indices = candidate_indices[distances.argsort(kind="stable")[:neighbor_count]]
            votes.append(np.bincount(split.train_labels[neighbor_indices], minlength=class_count))
    return np.array(votes) / neighbor_count


def _compute_cubic_distances(features: FloatMatrix, row_indices: NDArray[np.intp], query: FloatMatrix) -> FloatMatrix:
    """Return ``Σ|d|³`` between ``query`` and each row of ``features[row_indices]``."""
    distance_batches = []
    for batch_indices in np.array_split(row_indices, 1 + len(row_indices) // DISTANCE_BATCH_SIZE):
        differences = np.abs(features[batch_indices] - query)
        distance_batches.append(np.vecdot(differences * differences, differences))
    return np.concatenate(distance_batches)


def _run_bagged_trees(split: StandardizedSplit) -> FloatMatrix:
    from sklearn.ensemble import RandomForestClassifier

    # With max_features=None, a random forest is equivalent to bagged trees.
    forest = RandomForestClassifier(ENSEMBLE_SIZE, max_features=None, n_jobs=-1, random_state=split.seed)
    return _run_estimator(split, forest)


def _run_subspace_knn(split: StandardizedSplit) -> FloatMatrix:
    from sklearn.ensemble import BaggingClassifier
    from sklearn.neighbors import KNeighborsClassifier

    ensemble = BaggingClassifier(
        KNeighborsClassifier(1, algorithm="brute"),
        ENSEMBLE_SIZE,
        max_features=(split.feature_count + 1) // 2,
        bootstrap=False,
        random_state=split.seed,
    )
    return _run_estimator(split, ensemble)


CLASSIFIERS: dict[str, Callable[[StandardizedSplit], FloatMatrix]] = {
    "quadratic_svm": partial(_run_svm, kernel="poly", degree=2),
    "cubic_svm": partial(_run_svm, kernel="poly", degree=3),
    "fine_gaussian_svm": partial(_run_svm, kernel="rbf", gamma_factor=16.0),
    "medium_gaussian_svm": partial(_run_svm, kernel="rbf"),
    "fine_knn": partial(_run_knn, neighbor_count=1),
    "medium_knn": _run_knn,
    "cosine_knn": partial(_run_knn, metric="cosine"),
    "cubic_knn": _run_cubic_knn,
    "weighted_knn": partial(_run_knn, weights=_compute_inverse_square_weights),
    "bagged_trees": _run_bagged_trees,
    "subspace_knn": _run_subspace_knn,
}


def fit_predict(
    name: str,
    train_features: FloatMatrix,
    train_labels: NDArray[np.integer[Any]],
    test_features: FloatMatrix,
    num_classes: int,
    seed: int = 0,
) -> NDArray[np.float64]:
    """Standardize the features with the training statistics, fit the classifier ``name`` and predict the test rows.

    Args:
        name: A key of ``CLASSIFIERS``.
        train_features: ``(M, P)``, the features of the training rows.
        train_labels: ``(M,)``, class indices from 0 to ``num_classes - 1``.
        test_features: ``(N, P)``, the features of the test rows.
        num_classes: K. The column of a class without training rows is 0.
        seed: The seed of ``bagged_trees`` and ``subspace_knn``.

    Returns:
        ``(N, K)`` rows that sum to 1, whose argmax is the predicted class. The values are vote fractions, or for an SVM
        the softmax of its votes, and are not calibrated.
    """
    if name not in CLASSIFIERS:
        raise InputError(f"Unknown classifier name {name!r}. The valid names are {', '.join(CLASSIFIERS)}.")
    from sklearn.preprocessing import StandardScaler

    present_classes, consecutive_labels = np.unique(train_labels, return_inverse=True)
    if len(present_classes) < 2:
        raise InputError(f"{name} requires at least two classes in train_labels, got {len(present_classes)}.")
    scaler = StandardScaler().fit(train_features)
    split = StandardizedSplit(
        train_features=np.ascontiguousarray(scaler.transform(train_features), np.float32),
        train_labels=consecutive_labels,
        test_features=np.ascontiguousarray(scaler.transform(test_features), np.float32),
        seed=seed,
    )
    probabilities = np.zeros((len(test_features), num_classes))
    probabilities[:, present_classes] = CLASSIFIERS[name](split)
    return probabilities
