import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchsig.data.splits import apply_predefined_split, format_scarce_class_notes, join_groups, k_fold, split_holdout
from torchsig.errors import InputError


def create_labels_and_groups(group_counts):
    """Return the labels and group ids of a dataset with ``group_counts[label]`` groups of 1 to 4 images per class."""
    group_labels = np.repeat(list(group_counts), list(group_counts.values()))
    group_sizes = np.random.default_rng(0).integers(1, 5, len(group_labels))
    return np.repeat(group_labels, group_sizes), np.repeat(np.arange(len(group_sizes)), group_sizes)


def test_join_groups_merges_ids_and_hashes_transitively():
    groups = join_groups(["a", "a", "b", "", "", "", "b", "1"], ["1", "2", "2", "3", "4", "4", "5", "6"])
    assert groups.tolist() == [0, 0, 0, 1, 2, 2, 0, 3]


@settings(max_examples=60)
@given(st.lists(st.integers(2, 12), min_size=1, max_size=5), st.integers(2, 6), st.integers(0, 99))
def test_k_fold_partitions_images_and_trains_on_every_class(group_counts, fold_count, seed):
    group_counts_by_label = {str(index): count for index, count in enumerate(group_counts)}
    labels, groups = create_labels_and_groups(group_counts_by_label)
    splits = k_fold(labels, groups, fold_count, seed)
    assert len(splits) == min(fold_count, sum(group_counts))
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(labels)))
    for train, test in splits:
        assert len(train) + len(test) == len(labels)
        assert set(groups[train]).isdisjoint(groups[test])
        assert set(labels[train]) == set(labels)
    for label, group_count in group_counts_by_label.items():
        assert sum(label in labels[split.test] for split in splits) == min(group_count, len(splits))


@pytest.mark.parametrize("seed", range(10))
def test_training_split_contains_rare_class_of_mixed_class_groups(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(["a", "b", "c"], 200).astype("U4")
    groups = np.concatenate([[0, 1], rng.integers(0, 8, 198)])
    labels[:2] = "rare"
    assert all("rare" in labels[split.train] for split in k_fold(labels, groups, 2, seed))
    assert "rare" in labels[split_holdout(labels, groups, 0.9, seed).train]


def test_splits_are_stratified():
    labels, groups = create_labels_and_groups({"common": 500, "rare": 40})
    for split in [*k_fold(labels, groups, 5, 0), split_holdout(labels, groups, 0.2, 0)]:
        for label in ("common", "rare"):
            actual_count = (labels[split.test] == label).sum()
            expected_count = (labels == label).sum() / 5
            assert abs(actual_count - expected_count) <= 2


def test_split_holdout_preserves_mean_group_size():
    labels, groups = create_labels_and_groups({"a": 1000})
    train, test = split_holdout(labels, groups, 0.2, 0)
    assert set(groups[train]).isdisjoint(groups[test])
    test_group_size = len(test) / len(set(groups[test]))
    train_group_size = len(train) / len(set(groups[train]))
    assert test_group_size == pytest.approx(train_group_size, rel=0.05)


@pytest.mark.parametrize("protocol", ["k_fold", "holdout"])
def test_splits_are_deterministic_per_seed_and_independent_between_seeds(protocol):
    labels, groups = create_labels_and_groups({"a": 300, "b": 300})

    def get_test_indices(seed):
        if protocol == "k_fold":
            first_fold = k_fold(labels, groups, 5, seed)[0]
            return first_fold.test
        return split_holdout(labels, groups, 0.2, seed).test

    np.testing.assert_array_equal(get_test_indices(0), get_test_indices(0))
    assert np.isin(get_test_indices(0), get_test_indices(1)).mean() == pytest.approx(0.2, abs=0.1)


def test_scarce_class_note_lists_classes_with_fewer_groups_than_folds():
    labels, groups = create_labels_and_groups({"common": 9, "rare": 3})
    [note] = format_scarce_class_notes(labels, groups, 5)
    assert note.endswith("(1): rare has 3.")
    assert format_scarce_class_notes(labels, groups, 3) == []


def test_single_group_class_is_rejected_by_k_fold_and_never_held_out():
    labels, groups = create_labels_and_groups({"common": 9, "rare": 1})
    with pytest.raises(InputError, match=r"only one group.*: rare\."):
        k_fold(labels, groups, 5, 0)
    assert "rare" not in labels[split_holdout(labels, groups, 0.9, 0).test]
    split = split_holdout(["a", "b"], np.arange(2), 0.5, 0)
    assert split.train.tolist() == [0, 1]
    assert split.test.tolist() == []


def test_splits_reject_infeasible_arguments():
    with pytest.raises(InputError, match="too many groups in common"):
        k_fold(list("abbcca"), np.array([0, 0, 1, 1, 2, 2]), 2, 0)
    with pytest.raises(InputError, match="at least 2 folds"):
        k_fold(["a", "a"], np.arange(2), 1, 0)
    with pytest.raises(InputError, match="below 1"):
        split_holdout(["a", "a"], np.arange(2), 20, 0)


def test_apply_predefined_split_excludes_leaked_groups_from_the_earlier_split():
    split_names = ["train", "train", "train", "val", "val", "test", "test"]
    split = apply_predefined_split(split_names, np.array([0, 1, 2, 1, 3, 2, 3]), list("abcdefg"))
    assert split.train.tolist() == [0]
    assert split.val.tolist() == [3]
    assert split.test.tolist() == [5, 6]
    train_note, validation_note = split.notes
    assert train_note.endswith("(2): b, c.")
    assert validation_note.endswith("(1): e.")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (list("aabbc"), "only one image.*: c"),
        ([str(age) for age in [*range(20, 60), *range(20, 58)]], "continuous"),
        (list("abcdefgh"), "names or ids"),
    ],
)
def test_k_fold_reports_the_cause_of_single_image_classes(labels, message):
    with pytest.raises(InputError, match=message):
        k_fold(labels, np.arange(len(labels)), folds=2, seed=0)
