"""No score includes an image or a group that the scored model was fitted on."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchsig
from tests.support import (
    DEFAULT_RUN_DIRECTORY,
    GRID_MEAN_FLAGS,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MLP_FLAGS,
    MOMENT_FLAGS,
    GridMeanDescriptor,
    assert_same_weights,
    list_entry_names,
    make_noise_image,
    read_held_out_table,
    read_metrics,
    read_state_dict,
    run_command,
    save_image,
    write_class_directories,
    write_csv,
    write_lesion_images,
)
from torchsig import Preprocess
from torchsig.data.hashing import compute_pixel_hash
from torchsig.data.images import read_image
from torchsig.descriptors.hybrid import HybridDescriptor

MODEL_PATH = DEFAULT_RUN_DIRECTORY / "model.ckpt"
TEST_DIRECTORY = DEFAULT_RUN_DIRECTORY / "test"
VALIDATION_DIRECTORY = DEFAULT_RUN_DIRECTORY / "val"
EVALUATION_DIRECTORY = Path("runs/evaluate")


def test_evaluate_assigns_lesions_and_identical_images_to_one_fold():
    label_table = write_lesion_images(Path("images"))
    shutil.copy("images/dark0-00.png", "images/duplicate.png")
    label_table.loc[len(label_table)] = ["duplicate", "dark", "dark1"]
    run_command("evaluate", MOMENT_FLAGS, root="images", labels=write_csv("labels.csv", label_table))
    predictions = read_held_out_table(EVALUATION_DIRECTORY)
    predictions = predictions.assign(image_id=predictions.image.str.removesuffix(".png")).merge(label_table)
    assert len(predictions) == len(label_table)
    assert (predictions.groupby("lesion_id").fold.nunique() == 1).all()
    assert predictions[predictions.lesion_id.isin(["dark0", "dark1"])].fold.nunique() == 1
    metrics = read_metrics(EVALUATION_DIRECTORY)
    assert metrics["groups"] == 17
    assert any("duplicate.png" in note for note in metrics["notes"])


def test_random_lesion_labels_score_above_chance_only_with_paper_protocol(capture_cli_error):
    generator = np.random.default_rng(1)
    rows = []
    for lesion_index, label in enumerate(generator.permutation(["a", "b"] * 30)):
        color = generator.integers(20, 235, 3).astype(np.uint8)
        for view_index in range(2):
            image_id = f"{lesion_index}-{view_index}"
            save_image(Path(f"images/{image_id}.png"), color + make_noise_image(2, [lesion_index, view_index], noise=2))
            rows.append({"image": image_id, "label": label, "lesion_id": lesion_index})
    flags = GRID_MEAN_FLAGS | {"data.root": "images", "data.labels": write_csv("labels.csv", pd.DataFrame(rows))}
    augmentation_flags = {"data.copies_per_class": 300, "data.repeats": 1, "model.head.units": 500}
    run_command("evaluate", flags, run_directory="default")
    run_command("evaluate", flags, augmentation_flags, run_directory="augmented")
    run_command("evaluate", flags, augmentation_flags, {"data.protocol": "paper"}, run_directory="paper")
    for run_directory in ("default", "augmented"):
        metrics = read_metrics(run_directory)
        lower_bound, upper_bound = metrics["intervals"]["balanced_accuracy"]
        assert lower_bound < 0.5 < upper_bound
        assert not metrics["leaking"]

    metrics = read_metrics("paper")
    lower_bound, _ = metrics["intervals"]["balanced_accuracy"]
    assert lower_bound > 0.6
    assert metrics["leaking"]
    assert read_held_out_table("paper").model.str.startswith("LEAKING").all()
    assert "LEAKING" in Path("paper/report.html").read_text("utf-8")
    assert "`evaluate` only" in capture_cli_error(run_command, "fit", flags, {"data.protocol": "paper"})


def test_compared_heads_use_same_splits_and_features(image_directory):
    flags = {
        "model.compare": ["fine_knn", "quadratic_svm", "RBFHead", MLP_FLAGS["model.head"]],
        "data.repeats": 2,
        "trainer.max_epochs": 1,
        "trainer.logger": False,
    }
    run_command("evaluate", GRID_MEAN_FLAGS, HOLDOUT_FLAGS, flags, root=image_directory)
    predictions_by_model = read_held_out_table(EVALUATION_DIRECTORY).groupby("model")
    splits = [predictions[["image", "fold"]].to_numpy().tolist() for _, predictions in predictions_by_model]
    assert len(splits) == 5
    assert all(split == splits[0] for split in splits)
    assert GridMeanDescriptor.image_count == IMAGE_COUNT
    knn_scores = read_metrics(EVALUATION_DIRECTORY)["compared"]["GridMeanDescriptor + fine_knn"]
    assert knn_scores["balanced_accuracy"] == 1
    assert set(list_entry_names(EVALUATION_DIRECTORY)) == {"config.yaml", "metrics.json", "report.html", "held_out.csv"}


def test_descriptor_is_fitted_only_on_training_split_of_each_fold(image_directory, monkeypatch):
    train_hashes_by_fold = []
    original_fit = HybridDescriptor.fit

    def record_train_hashes(self, images):
        train_hashes_by_fold.append({compute_pixel_hash(image) for image in images})
        return original_fit(self, images)

    monkeypatch.setattr(HybridDescriptor, "fit", record_train_hashes)
    run_command("evaluate", {"data.image_size": 16, "data.folds": 2, "model.descriptor.codes": 2}, root=image_directory)
    for fold_number, predictions in read_held_out_table(EVALUATION_DIRECTORY).groupby("fold"):
        train_hashes = train_hashes_by_fold[fold_number - 1]
        test_images = [read_image(image_directory / name, Preprocess(16)) for name in predictions.image]
        test_hashes = {compute_pixel_hash(image) for image in test_images}
        assert len(train_hashes) == IMAGE_COUNT - len(test_hashes)
        assert train_hashes.isdisjoint(test_hashes)


@pytest.mark.parametrize("head_flags", [{}, MLP_FLAGS], ids=["closed-form", "gradient"])
def test_predefined_test_split_does_not_affect_weights(head_flags):
    for seed in (1, 2):
        write_class_directories(Path(f"{seed}/train"))
        write_class_directories(Path(f"{seed}/test"), images_per_class=seed, seed=seed)
        run_command("fit", MOMENT_FLAGS, head_flags, root=str(seed), run_directory=f"run{seed}")
    assert_same_weights(read_state_dict("run2/model.ckpt"), read_state_dict("run1/model.ckpt"))


def test_duplicate_across_predefined_splits_is_removed_from_training_split():
    write_class_directories(Path("data/train"))
    write_class_directories(Path("data/val"), images_per_class=2, seed=1)
    write_class_directories(Path("data/test"), images_per_class=3, seed=2)
    shutil.copy("data/train/dark/00.png", "data/test/dark/copy.png")
    run_command("fit", MOMENT_FLAGS, MLP_FLAGS, root="data")
    fit_metrics = read_metrics(DEFAULT_RUN_DIRECTORY)
    assert "trained on 26 images, and 6 more" in fit_metrics["trained_on"]
    assert any("train/dark/00.png" in note for note in fit_metrics["notes"])
    assert fit_metrics["images"] == 10

    run_command("test", ckpt=MODEL_PATH, root="data")
    run_command("validate", ckpt=MODEL_PATH, root="data", run_directory=DEFAULT_RUN_DIRECTORY)
    assert read_metrics(DEFAULT_RUN_DIRECTORY) == fit_metrics
    assert read_metrics(TEST_DIRECTORY)["confusion"] == fit_metrics["confusion"]
    assert read_held_out_table(VALIDATION_DIRECTORY).image.str.startswith("val/").all()
    assert "optimistic" in read_metrics(VALIDATION_DIRECTORY)["split"]


def test_test_and_validate_commands_exclude_training_images(image_directory):
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, MLP_FLAGS, root=image_directory)
    test_image_names = read_held_out_table(DEFAULT_RUN_DIRECTORY).image
    for stem in ("model", "last"):
        run_command("test", ckpt=DEFAULT_RUN_DIRECTORY / f"{stem}.ckpt", root=image_directory, run_directory=stem)
        assert read_held_out_table(stem).image.equals(test_image_names)
    run_command("validate", ckpt=MODEL_PATH, root=image_directory)
    validation_image_names = read_held_out_table(VALIDATION_DIRECTORY).image
    assert len(validation_image_names) == 6
    assert set(validation_image_names).isdisjoint(test_image_names)


@pytest.mark.parametrize("command", ["test", "validate"])
def test_refitted_model_reports_stored_held_out_predictions(
    command, image_directory, checkpoint_path, capture_cli_error
):
    run_command(command, ckpt=checkpoint_path, root=image_directory, run_directory="out")
    assert read_held_out_table("out").equals(read_held_out_table(checkpoint_path.parent))
    assert "cannot be scored" in read_metrics("out")["split"]

    shutil.copytree(image_directory, "training_images")
    for name in read_held_out_table("out").image:
        Path("training_images", name).unlink()
    message = capture_cli_error(run_command, command, ckpt=checkpoint_path, root="training_images", run_directory="out")
    assert "would leak" in message


@pytest.mark.parametrize(
    "transform_table",
    [
        lambda table: table,
        lambda table: table.assign(lesion_id=table.lesion_id.str.upper()).rename(columns={"lesion_id": "Lesion ID"}),
        lambda table: table.rename(columns={"lesion_id": "case"}),
    ],
    ids=["unchanged", "uppercase ids", "renamed column"],
)
def test_test_command_excludes_new_views_of_training_lesions(transform_table):
    train_table = write_lesion_images(Path("old"), view_count=1)
    train_table["patient_id"] = range(len(train_table))
    run_command("fit", MOMENT_FLAGS, root="old", labels=write_csv("old.csv", train_table))
    test_table = write_lesion_images(Path("new"), lesions_per_class=4, view_count=1, seed=1, start_index=4)
    run_command("test", ckpt=MODEL_PATH, root="new", labels=write_csv("new.csv", transform_table(test_table)))
    unseen_image_ids = test_table.image_id[~test_table.lesion_id.isin(train_table.lesion_id)]
    assert set(read_held_out_table(TEST_DIRECTORY).image) == set(unseen_image_ids + ".png")


def test_test_command_matches_group_ids_per_column_and_warns_without_groups():
    train_table = write_lesion_images(Path("old"), view_count=1).assign(patient=range(18), lesion_id=range(18, 36))
    test_table = write_lesion_images(Path("new"), view_count=1, start_index=6)
    run_command("fit", MOMENT_FLAGS, root="old", labels=write_csv("old.csv", train_table))
    # The test patients have the same numbers as the training lesions.
    write_csv("new.csv", test_table.assign(patient=range(18, 36)))
    run_command("test", ckpt=MODEL_PATH, root="new", labels="new.csv")
    assert read_metrics(TEST_DIRECTORY)["images"] == 18

    write_csv("new.csv", test_table.drop(columns="lesion_id"))
    run_command("test", ckpt=MODEL_PATH, root="new", labels="new.csv")
    assert any("inflate the score" in note for note in read_metrics(TEST_DIRECTORY)["notes"])


def write_patient_images(root, patients, path_format, seed=0):
    """Write four images of each of ``patients``, which have the patient's color and independent noise."""
    for patient in patients:
        color = np.random.default_rng(patient).integers(20, 200, 3).astype(np.uint8)
        for view in range(4):
            path = Path(root, "ab"[patient % 2], path_format.format(patient=patient, view=view))
            save_image(path, color + make_noise_image(10, [seed, patient, view], noise=10))


@pytest.mark.parametrize(
    ("path_format", "options"),
    [("person {patient}/{view}.png", {}), ("{view}_id{patient}.png", {"group_pattern": r"id(\d+)"})],
    ids=["detected", "declared"],
)
def test_checkpoint_keeps_pattern_and_test_command_excludes_seen_patients(path_format, options):
    write_patient_images("old", range(12), path_format)
    run = torchsig.fit("old", descriptor=torchsig.MomentDescriptor(2, 1), image_size=16, folds=2, **options)
    assert run.scores["groups"] == 12
    write_patient_images("new", range(8, 16), path_format, seed=1)
    scored_names = torchsig.test(run.model, "new").held_out.image
    assert {int(re.search(r"(?:person |id)(\d+)", name)[1]) for name in scored_names} == {12, 13, 14, 15}


def test_few_patients_stop_evaluate_but_not_test_command(capture_cli_error):
    write_patient_images("old", range(6), "mouse{patient}_{view}.png")
    assert "--data.group_pattern" in capture_cli_error(run_command, "evaluate", MOMENT_FLAGS, root="old")
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, {"data.group_column": "none"}, root="old")
    write_patient_images("new", range(6, 12), "mouse{patient}_{view}.png")
    run_command("test", ckpt=MODEL_PATH, root="new")
    assert read_metrics(TEST_DIRECTORY)["images"] == 24
