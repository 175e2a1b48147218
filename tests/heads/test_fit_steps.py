"""The steps of a head's fit: fold assignment, row sampling, k-means and calibration."""

import pytest
import torch

from torchsig.functional.clustering import fit_kmeans
from torchsig.heads.calibration import fit_calibration
from torchsig.heads.feature_weights import sample_balanced_rows
from torchsig.heads.validation import TRAIN_ONLY_FOLD, assign_validation_folds


def test_validation_folds_are_grouped_and_stratified():
    labels = torch.arange(48) // 24
    groups = torch.arange(48) // 3 * 7
    folds = assign_validation_folds(labels, groups, fold_count=4)
    folds_by_group = folds.view(-1, 3)
    first_row_folds = folds[::3, None]
    assert (folds_by_group == first_row_folds).all()
    fold_and_class_counts = (folds * 2 + labels).bincount()
    assert fold_and_class_counts.tolist() == [6] * 8


def test_validation_folds_never_hold_out_an_entire_class():
    labels = torch.tensor([0, 0, 0, 1, 2, 2])
    groups = torch.tensor([5, 5, 5, 6, 7, 8])
    folds = assign_validation_folds(labels, groups, fold_count=4)
    assert len(folds[:3].unique()) == 3
    assert folds[3] == TRAIN_ONLY_FOLD


def test_row_sampling_limits_class_count_instead_of_rows_per_class():
    labels = torch.arange(5000) // 5
    row_indices = sample_balanced_rows(labels, block_count=10)
    assert set(labels[row_indices].bincount().tolist()) == {0, 5}


def test_kmeans_converges_to_weighted_means():
    points = torch.tensor([[0.0], [1.0], [10.0], [14.0]])
    centers = fit_kmeans(points, 2, torch.tensor([1.0, 1, 3, 1]), iteration_count=5, seed=0)
    assert sorted(centers[:, 0].tolist()) == [0.5, 11.0]


def test_calibration_recovers_known_gain_and_bias():
    scores = torch.randn(8000, 3)
    expected_bias = torch.tensor([1.0, 0, -1])
    labels = torch.multinomial((2.5 * scores + expected_bias).softmax(1), 1)[:, 0]
    calibration = fit_calibration(scores, labels, is_balanced=False)
    assert calibration.gain.tolist() == pytest.approx([2.5] * 3, abs=0.15)
    assert calibration.bias.tolist() == pytest.approx(expected_bias.tolist(), abs=0.15)
