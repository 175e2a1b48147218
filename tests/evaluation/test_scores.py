import dataclasses
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from torchsig.errors import InputError
from torchsig.evaluation.scores import CLASS_METRIC_NAMES, Predictions, score


def compute_reference_class_scores(is_positive, is_predicted, probabilities):
    specificity = metrics.recall_score(~is_positive, ~is_predicted)
    return {
        "recall": metrics.recall_score(is_positive, is_predicted),
        "specificity": specificity,
        "false_positive_rate": 1 - specificity,
        "precision": metrics.precision_score(is_positive, is_predicted),
        "f1": metrics.f1_score(is_positive, is_predicted),
        "one_against_rest_accuracy": metrics.accuracy_score(is_positive, is_predicted),
        "auc": metrics.roc_auc_score(is_positive, probabilities),
        "average_precision": metrics.average_precision_score(is_positive, probabilities),
        "support": is_positive.sum(),
    }


@pytest.mark.parametrize("classes", ["ba", "dacbe"])
def test_score_matches_scikit_learn(make_noisy_predictions, classes):
    predictions = make_noisy_predictions(classes)
    true_labels = np.array(predictions.labels)
    predicted_labels = np.array(list(classes))[predictions.probabilities.argmax(1)]
    scores = score(predictions)

    reference_scores = []
    for name, probabilities in zip(classes, predictions.probabilities.T, strict=True):
        expected = compute_reference_class_scores(true_labels == name, predicted_labels == name, probabilities)
        assert {key: scores["per_class"][name][key] for key in expected} == pytest.approx(expected)
        reference_scores.append(expected)
    for mean_key, class_key in [("macro_auc", "auc"), ("mean_one_against_rest_accuracy", "one_against_rest_accuracy")]:
        assert scores[mean_key] == pytest.approx(np.mean([expected[class_key] for expected in reference_scores]))
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(true_labels, predicted_labels))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(true_labels, predicted_labels))
    expected_counts = metrics.confusion_matrix(true_labels, predicted_labels, labels=list(classes))
    assert scores["confusion"]["counts"] == expected_counts.tolist()
    assert scores["images"] == 200
    assert scores["groups"] == 100


def test_score_counts_unseen_labels_as_errors_and_excludes_untested_classes(make_predictions):
    scores = score(make_predictions("abc", ["a", "a", "c", "new"], np.eye(3)[[0, 1, 2, 2]]))
    assert scores["unseen_classes"] == {"new": 1}
    assert scores["accuracy"] == 0.5
    assert scores["balanced_accuracy"] == pytest.approx((0.5 + 1 + 0) / 3)
    assert scores["per_class"]["c"]["precision"] == 0.5
    assert all(scores["per_class"]["b"][name] is None for name in CLASS_METRIC_NAMES)
    assert scores["confusion"] == {
        "true": ["a", "b", "c", "new"],
        "predicted": ["a", "b", "c"],
        "counts": [[1, 1, 0], [0, 0, 0], [0, 0, 1], [0, 0, 1]],
    }


def test_score_is_independent_of_default_dtype_and_deterministic_mode(make_noisy_predictions):
    expected = score(make_noisy_predictions("abc", row_count=2000))
    torch.set_default_dtype(torch.bfloat16)
    torch.use_deterministic_algorithms(True)
    try:
        assert score(make_noisy_predictions("abc", row_count=2000)) == expected
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


def test_ranking_scores_distinguish_near_zero_probabilities_when_maximum_exceeds_one(make_predictions):
    probabilities = np.array([1 + 1e-6, 2e-30, 1e-30])
    predictions = make_predictions("ab", "aab", np.column_stack([probabilities, [0, 1, 1]]))
    class_scores = score(predictions)["per_class"]["a"]
    assert class_scores["auc"] == 1
    assert class_scores["average_precision"] == 1


def test_calibration_error_weights_classes_equally(make_predictions):
    # The accuracy is 90/90 for one class and 5/10 for the other: 0.75 with equal class weights, and 0.95 without.
    probabilities = [[0.75, 0.25]] * 95 + [[0.25, 0.75]] * 5
    calibrated_scores = score(make_predictions("ab", "a" * 90 + "b" * 10, probabilities))
    assert calibrated_scores["calibration_error"] == pytest.approx(0)
    underconfident_scores = score(make_predictions("ab", "a" * 95 + "b" * 5, probabilities))
    assert underconfident_scores["calibration_error"] == pytest.approx(0.25)


def test_intervals_are_invariant_to_repeated_rows(make_noisy_predictions):
    predictions = make_noisy_predictions("abc")
    repeated_predictions = dataclasses.replace(
        predictions,
        images=predictions.images * 3,
        labels=predictions.labels * 3,
        groups=np.tile(predictions.groups, 3),
        probabilities=np.tile(predictions.probabilities, (3, 1)),
        folds=np.arange(3).repeat(200),
    )
    repeated_scores = score(repeated_predictions)
    assert repeated_scores["images"] == 200
    assert repeated_scores["predictions"] == 600
    for metric_name, expected_interval in score(predictions)["intervals"].items():
        assert repeated_scores["intervals"][metric_name] == pytest.approx(expected_interval)


@pytest.mark.parametrize("row_count", [1, 2, 3, 6, 30])
@given(seed=st.integers(0, 10**6), group_count=st.integers(1, 12), exponent=st.sampled_from([0, 1, 1000]))
def test_score_returns_json_with_intervals_of_positive_width(row_count, seed, group_count, exponent):
    generator = np.random.default_rng(seed)
    weights = generator.random((row_count, 3))
    weights = (weights / weights.max(1, keepdims=True)) ** exponent
    predictions = Predictions(
        classes=list("abc"),
        images=[str(index) for index in range(row_count)],
        labels=generator.choice(list("abcz"), row_count).tolist(),
        groups=7 * generator.integers(group_count, size=row_count) - 5,
        probabilities=(weights / weights.sum(1, keepdims=True)).astype(np.float32),
        folds=np.zeros(row_count, int),
    )
    scores = json.loads(json.dumps(score(predictions), allow_nan=False))
    assert scores == score(predictions)
    for values in [scores, *scores["per_class"].values()]:
        for metric_name, interval in values["intervals"].items():
            value = values[metric_name]
            assert (interval is None) == (value is None)
            if interval is not None:
                lower_bound, upper_bound = interval
                assert 0 <= lower_bound <= value + 1e-12
                assert value - 1e-12 <= upper_bound <= 1
                assert upper_bound - lower_bound > 0.01


@pytest.mark.parametrize(
    ("labels", "probabilities", "groups", "message"),
    [
        ("", np.empty((0, 2)), None, "no predictions"),
        ("ab", [[1, 0, 0], [0, 1, 0]], None, r"shape \(2, 3\)"),
        ("ab", np.eye(2), [0, 1, 2], "groups must have the length of labels, 2, got 3"),
        ("ab", [[1, 0], [np.nan, 1]], None, "nan for the image 1.png"),
        ("ab", [[-2, 3], [0, 1]], None, "-2 for the image 0.png"),
    ],
)
def test_predictions_reject_invalid_arguments(make_predictions, labels, probabilities, groups, message):
    with pytest.raises(InputError, match=message):
        make_predictions("ab", labels, probabilities, groups)


@pytest.mark.parametrize("percentage", [90, 95])
def test_threshold_maximizes_sensitivity_at_specificity(make_noisy_predictions, percentage):
    predictions = make_noisy_predictions("abc")
    class_scores_by_name = score(predictions)["per_class"]
    for name, probabilities in zip(predictions.classes, predictions.probabilities.T, strict=True):
        is_positive = np.array(predictions.labels) == name
        false_positive_rates, sensitivities, _ = metrics.roc_curve(is_positive, probabilities, drop_intermediate=False)
        max_sensitivity = sensitivities[false_positive_rates <= 1 - percentage / 100 + 1e-9].max()
        is_predicted = probabilities >= class_scores_by_name[name][f"threshold_at_{percentage}_specificity"]
        sensitivity = is_predicted[is_positive].mean()
        assert class_scores_by_name[name][f"sensitivity_at_{percentage}_specificity"] == pytest.approx(sensitivity)
        assert sensitivity == pytest.approx(max_sensitivity)
        assert 100 * (~is_predicted[~is_positive]).mean() >= percentage


def test_threshold_may_have_exactly_the_requested_specificity(make_predictions):
    # One of ten negative rows ranks above the only positive row.
    probabilities = np.array([0.8, 0.9, *np.full(9, 0.1)])
    predictions = make_predictions("ab", "b" + "a" * 10, np.column_stack([1 - probabilities, probabilities]))
    class_scores = score(predictions)["per_class"]["b"]
    assert class_scores["sensitivity_at_90_specificity"] == 1


def test_threshold_is_none_if_specificity_is_unattainable(make_predictions):
    class_scores = score(make_predictions("ab", "ab", np.full((2, 2), 0.5)))["per_class"]["b"]
    assert class_scores["sensitivity_at_90_specificity"] == 0
    assert class_scores["threshold_at_90_specificity"] is None


def test_per_group_scores_require_single_label_groups_of_several_images(make_predictions):
    positive_probabilities = np.array([0.1, 0.6, 0.6, 0.9, 0.2, 0.3])
    probabilities = np.column_stack([1 - positive_probabilities, positive_probabilities])
    group_scores = score(make_predictions("ab", "aaabbb", probabilities, groups=[5, 5, 5, 7, 7, 9]))["per_group"]
    assert group_scores["groups"] == 3
    assert group_scores["confusion"]["counts"] == [[1, 0], [1, 1]]
    mixed_label_scores = score(make_predictions("ab", "aaabbb", probabilities, groups=[5, 5, 7, 7, 9, 9]))
    assert mixed_label_scores["per_group"] is None
    ungrouped_scores = score(make_predictions("ab", "aaabbb", probabilities))
    assert ungrouped_scores["per_group"] is None


@pytest.mark.parametrize(
    ("labels", "expected_class"),
    [
        (["x", "x", "y"], "y"),
        (["x", "y", "y"], "x"),
        (["crack", "crack", "good"], "crack"),
        (["0", "1", "1"], "1"),
        (["x", "y", "z"], None),
        (["def_front", "def_front", "ok_front"], "def_front"),
        (["ill", "ill", "uninfected"], "ill"),
        (["not_ok", "not_ok", "ok"], "not_ok"),
    ],
)
def test_positive_class_is_selected_by_name_then_frequency(make_predictions, labels, expected_class):
    classes = sorted(set(labels))
    probabilities = np.eye(len(classes))[[0, 0, 0]]
    scores = score(make_predictions(classes, labels, probabilities))
    assert scores["positive_class"] == expected_class
