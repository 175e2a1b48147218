import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest

from torchsig.evaluation.intervals import average_estimates, estimate_ratio
from torchsig.evaluation.scores import Predictions, score

CLASS_METRIC_NAMES = ("recall", "specificity", "f1", "auc", "sensitivity_at_90_specificity")
# The intervals of these metrics are wider than the sampling distribution by design.
CONSERVATIVE_METRIC_NAMES = ("calibration_error", "sensitivity_at_90_specificity")
NORMAL_QUANTILE_975 = 1.96
# The maximum ratio of an interval's width to the width of the normal approximation.
MAX_WIDTH_RATIO = 1.35


def compute_coverage(intervals, true_value):
    lower_bounds, upper_bounds = np.transpose(intervals)
    return np.mean((lower_bounds <= true_value) & (true_value <= upper_bounds))


@pytest.mark.parametrize(
    ("success_count", "trial_count"), [(0, 1), (1, 1), (1, 2), (10, 10), (0, 10), (7, 10), (3, 500)]
)
def test_interval_of_independent_trials_equals_clopper_pearson(success_count, trial_count):
    successes = (np.arange(trial_count) < success_count).astype(float)
    estimate = estimate_ratio(successes, np.ones(trial_count))
    assert estimate.compute_interval() == pytest.approx(list(binomtest(success_count, trial_count).proportion_ci()))


def test_ratio_deviations_equal_delete_one_group_jackknife():
    successes = np.array([1.0, 4, 0, 2])
    trials = np.array([3.0, 4, 2, 7])
    estimate = estimate_ratio(successes, trials)
    jackknife_values = [np.delete(successes, group).sum() / np.delete(trials, group).sum() for group in range(4)]
    assert estimate.deviations == pytest.approx((estimate.value - np.array(jackknife_values)) * np.sqrt(3 / 4))


def test_interval_of_perfect_score_depends_on_group_count(make_predictions):
    true_indices = np.arange(1000) % 2
    classes = ["a", "b"]
    labels = [classes[index] for index in true_indices]
    scores = score(make_predictions(classes, labels, np.eye(2)[true_indices], groups=np.arange(1000) % 10))
    assert scores["intervals"]["balanced_accuracy"] == pytest.approx([0.025 ** (1 / 10), 1])
    assert scores["intervals"]["macro_auc"] == pytest.approx([0.025 ** (1 / 5), 1])


@pytest.mark.parametrize(
    ("groups_per_class", "max_group_size", "class_separation"),
    [((5, 5), 20, 1.5), ((14, 13), 20, 3.0), ((4, 20, 150), 4, 2.0), ((2,) * 8, 6, 2.0), ((100, 100), 10, 1.0)],
    ids=["few-groups", "high-accuracy", "rare-class", "two-groups-per-class", "many-groups"],
)
def test_intervals_reach_nominal_coverage_with_correlated_groups(
    make_predictions, monkeypatch, groups_per_class, max_group_size, class_separation
):
    # Group-level scores would double the run time.
    monkeypatch.setattr(Predictions, "aggregate_by_group", lambda _: None)
    generator = np.random.default_rng(0)
    class_count = len(groups_per_class)
    classes = [str(index) for index in range(class_count)]

    def simulate_study(size_factor):
        group_classes = np.repeat(np.arange(class_count), size_factor * np.array(groups_per_class))
        group_count = len(group_classes)
        groups = np.repeat(np.arange(group_count), generator.integers(1, max_group_size + 1, group_count))
        # The intra-group correlation of the noise is 0.8.
        noise = 0.8**0.5 * generator.normal(size=(group_count, class_count))[groups]
        noise += 0.2**0.5 * generator.normal(size=noise.shape)
        true_indices = group_classes[groups]
        probabilities = softmax(3 * (noise + class_separation * np.eye(class_count)[true_indices]), axis=1)
        return score(make_predictions(classes, [classes[index] for index in true_indices], probabilities, groups))

    def check_intervals(metric_name, population_scores, study_scores):
        intervals = np.array([scores["intervals"][metric_name] for scores in study_scores])
        coverage = compute_coverage(intervals, population_scores[metric_name])
        print(f"{metric_name}: coverage {coverage:.1%}")
        # With 500 studies, the threshold 0.93 is two standard errors below the nominal coverage 0.95.
        assert coverage >= 0.93, metric_name
        if min(groups_per_class) >= 100 and metric_name not in CONSERVATIVE_METRIC_NAMES:
            standard_error = np.std([scores[metric_name] for scores in study_scores])
            assert np.diff(intervals).mean() < MAX_WIDTH_RATIO * 2 * NORMAL_QUANTILE_975 * standard_error, metric_name

    population = simulate_study(size_factor=20_000 // sum(groups_per_class))
    studies = [simulate_study(size_factor=1) for _ in range(500)]
    for metric_name in population["intervals"]:
        check_intervals(metric_name, population, studies)
    for metric_name in CLASS_METRIC_NAMES:
        check_intervals(metric_name, population["per_class"]["0"], [study["per_class"]["0"] for study in studies])


@pytest.mark.parametrize(
    ("recalls", "class_sizes"),
    [
        ((1, 1, 0.1), (12, 12, 12)),
        ((1, 1, 1, 1, 0.15), (10,) * 5),
        ((0, 0, 0.9), (12, 12, 12)),
        ((1, 0.05), (200, 30)),
        ((0.98, 0.98, 0.3), (50, 50, 5)),
        ((0.95, 0.1, 0.1), (8, 8, 8)),
    ],
)
def test_mean_recall_interval_reaches_nominal_coverage_with_unequal_recalls(recalls, class_sizes):
    true_indices = np.repeat(np.arange(len(class_sizes)), class_sizes)
    class_masks = [(true_indices == index).astype(float) for index in range(len(class_sizes))]
    study_outcomes = np.random.default_rng(0).random((1000, len(true_indices))) < np.array(recalls)[true_indices]
    intervals = []
    for is_correct in study_outcomes:
        recall_estimates = [estimate_ratio(is_correct * class_mask, class_mask) for class_mask in class_masks]
        intervals.append(average_estimates(recall_estimates).compute_interval())
    coverage = compute_coverage(intervals, np.mean(recalls))
    print(f"{recalls}: coverage {coverage:.1%}")
    assert coverage >= 0.94
