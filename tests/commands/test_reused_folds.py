"""``reuse_folds``, which scores a run on the folds of a previous run."""

from pathlib import Path

import pytest

import torchsig
from tests.support import fit_moment_model, make_noise_image, write_class_directories, write_lesion_images


def get_fold_by_image(run):
    return dict(zip(run.held_out.image, run.held_out.fold, strict=True))


@pytest.mark.parametrize("protocol", ["kfold", "holdout"])
def test_reuse_folds_preserves_fold_assignment_after_label_change(protocol):
    labels = write_lesion_images(Path("images"), lesions_per_class=8, view_count=2)
    original_run = fit_moment_model("images", "run", labels=labels, protocol=protocol)
    labels.loc[labels.lesion_id == "dark0", "dx"] = "medium"
    redrawn_run = fit_moment_model("images", None, labels=labels, protocol=protocol)
    assert get_fold_by_image(redrawn_run) != get_fold_by_image(original_run)
    for source in ("run", Path("run/held_out.csv"), original_run, original_run.held_out):
        run = fit_moment_model("images", None, labels=labels, protocol="auto", reuse_folds=source)
        assert get_fold_by_image(run) == get_fold_by_image(original_run)


def test_unchanged_data_reproduces_predictions(image_directory):
    expected = fit_moment_model(image_directory, None, protocol="kfold")
    actual = fit_moment_model(image_directory, None, protocol="auto", reuse_folds=expected)
    assert actual.held_out.equals(expected.held_out)


def test_group_merged_across_folds_is_excluded_from_training_split():
    labels = write_lesion_images(Path("images"), lesions_per_class=10, view_count=1)
    original_run = fit_moment_model("images", None, labels=labels)
    test_image = Path(original_run.held_out.image[0]).stem
    training_image = next(name for name in labels.image_id if f"{name}.png" not in set(original_run.held_out.image))
    labels.loc[labels.image_id.isin([test_image, training_image]), "lesion_id"] = "merged"
    options = {"labels": labels, "group_column": "lesion_id", "protocol": "auto", "refit": False}
    run = fit_moment_model("images", None, reuse_folds=original_run, **options)
    expected_count = len(labels) - len(original_run.held_out) - 1
    assert f"trained on {expected_count} images" in run.scores["trained_on"]


def test_reuse_folds_rejects_disjoint_images_and_missing_run(image_directory):
    disjoint_directory = write_class_directories(Path("other"), seed=1, gray_levels={"x": 40, "y": 180})
    fit_moment_model(disjoint_directory, "run")
    for source, expected_message in {"run": "None of the images of fold 1", "missing": "cannot read missing"}.items():
        with pytest.raises(torchsig.InputError, match=expected_message):
            fit_moment_model(image_directory, None, protocol="auto", reuse_folds=source)


def test_reuse_folds_preserves_fold_of_moved_file():
    image_root = write_class_directories(Path("images"))
    expected_folds = get_fold_by_image(fit_moment_model(image_root, "run", protocol="kfold"))
    (image_root / "dark/00.png").rename(image_root / "light/moved.png")
    expected_folds["light/moved.png"] = expected_folds.pop("dark/00.png")
    assert get_fold_by_image(fit_moment_model(image_root, None, protocol="auto", reuse_folds="run")) == expected_folds


def test_shortened_sequence_is_matched_by_pixels_or_rejected():
    images = [make_noise_image(gray_level, index) for index, gray_level in enumerate([40, 180] * 10)]
    labels = ["a", "b"] * 10
    original_run = fit_moment_model(images, None, labels=labels, protocol="kfold")
    options = {"labels": labels[1:], "protocol": "auto"}
    actual_folds = get_fold_by_image(fit_moment_model(images[1:], None, reuse_folds=original_run, **options))
    original_folds = get_fold_by_image(original_run)
    assert actual_folds == {str(index): original_folds[str(index + 1)] for index in range(19)}
    with pytest.raises(torchsig.InputError, match="named by position"):
        fit_moment_model(images[1:], None, reuse_folds=original_run.held_out, **options)
