"""End-to-end tests of the commands with varied label sources, class names and image files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import torchsig
from tests.support import (
    CLASS_NAMES,
    GRAY_LEVELS,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MOMENT_FLAGS,
    make_noise_image,
    read_csv,
    read_held_out_table,
    read_metrics,
    run_command,
    save_image,
    write_class_directories,
    write_csv,
    write_lesion_images,
)
from torchsig.data.files import find_images
from torchsig.data.tables.reader import read_sample_table

RUN_DIRECTORY = Path("runs/fit")
MODEL_PATH = RUN_DIRECTORY / "model.ckpt"


def test_one_hot_labels_with_metadata_produce_isic_predictions(capture_cli_error):
    label_table = write_lesion_images(Path("images/nested"), view_count=2).rename(columns={"image_id": "image"})
    one_hot = pd.get_dummies(label_table.dx, dtype=float)[["medium", "dark", "light"]].assign(UNK=0.0)
    write_csv("ground_truth.csv", pd.concat([label_table.image, one_hot], axis=1).assign(score_weight=0.5, age=50))
    has_blank_id = label_table.lesion_id.isin(["dark0", "light0"])
    write_csv(
        "lesions.csv", label_table.assign(lesion_id=label_table.lesion_id.mask(has_blank_id, "")).drop(columns="dx")
    )
    run_command("fit", MOMENT_FLAGS, {"data.metadata": "lesions.csv"}, root="images", labels="ground_truth.csv")
    # The two views of a lesion without an id are near-duplicates.
    assert read_metrics(RUN_DIRECTORY)["groups"] == 16 + 2
    assert torchsig.load(MODEL_PATH).classes == ["medium", "dark", "light"]

    run_command("predict", ckpt=MODEL_PATH, root="images", format="isic")
    predictions = read_csv("predictions.csv").set_index("image")
    assert list(predictions) == list(one_hot)
    assert sorted(predictions.index) == sorted(label_table.image)
    assert (predictions.dtypes == np.float64).all()
    assert not predictions.UNK.any()
    assert predictions.idxmax(axis=1)[label_table.image].tolist() == label_table.dx.tolist()

    save_image(Path("images/dark0-00.png"), make_noise_image(40, 0))
    assert "dark0-00" in capture_cli_error(run_command, "predict", ckpt=MODEL_PATH, root="images", format="isic")


def test_fit_reports_class_with_too_few_images(capture_cli_error):
    image_directory = write_class_directories(Path("images"))
    write_class_directories(image_directory, images_per_class=1, gray_levels={"rare": 220})
    assert "rare" in capture_cli_error(run_command, "fit", MOMENT_FLAGS, root=image_directory)
    write_class_directories(image_directory, images_per_class=2, gray_levels={"rare": 220})
    run_command("fit", MOMENT_FLAGS, root=image_directory)
    assert any("rare has 2" in note for note in read_metrics(RUN_DIRECTORY)["notes"])


def test_test_command_matches_classes_by_name_and_counts_unseen_classes(checkpoint_path):
    image_directory = write_class_directories(
        Path("new"), images_per_class=2, seed=1, gray_levels={"an_unseen_class": 220, "medium": GRAY_LEVELS["medium"]}
    )
    run_command("test", ckpt=checkpoint_path, root=image_directory, run_directory="out")
    scores = read_metrics("out")
    assert scores["unseen_classes"] == {"an_unseen_class": 2}
    assert scores["per_class"]["medium"]["recall"] == 1
    assert scores["balanced_accuracy"] == 0.5


def test_test_command_rejects_labels_disjoint_from_model_classes(checkpoint_path, capture_cli_error):
    image_directory = write_class_directories(
        Path("new"), images_per_class=2, seed=1, gray_levels={"site A": 40, "site B": 110}
    )
    message = capture_cli_error(run_command, "test", ckpt=checkpoint_path, root=image_directory, run_directory="out")
    assert "site A, site B" in message
    assert "dark, light, medium" in message
    assert "--data.labels" in message


def test_fit_prints_class_counts_and_group_option(image_directory, capsys):
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, root=image_directory)
    stdout = capsys.readouterr().out
    assert "dark (9), light (9), medium (9)" in stdout
    assert "group_column" in stdout


@pytest.mark.parametrize("column", ["Patient Code", "patient-nr", "CaseUID"])
def test_group_column_name_variants_are_detected(column):
    label_table = write_lesion_images(Path("images"), lesions_per_class=2, view_count=2).rename(
        columns={"lesion_id": column}
    )
    samples = read_sample_table(find_images(Path("images")), write_csv(Path("labels.csv"), label_table))
    assert samples.group_source == f"column {column}"


def test_fit_omits_class_present_only_in_test_split():
    write_class_directories(Path("data/train"))
    write_class_directories(Path("data/test"), images_per_class=2, seed=1, gray_levels=GRAY_LEVELS | {"bright": 220})
    run_command("fit", MOMENT_FLAGS, root="data")
    assert torchsig.load(MODEL_PATH).classes == list(CLASS_NAMES)
    assert read_metrics(RUN_DIRECTORY)["unseen_classes"] == {"bright": 2}


@pytest.mark.parametrize("resize", ["crop", "pad", "native"])
def test_load_matches_predict_on_mixed_sizes_and_types(resize):
    sizes = [(16, 16), (40, 23), (19, 64), (33, 33)]
    pixels_by_name = {}
    for class_index, (class_name, gray_level) in enumerate(GRAY_LEVELS.items()):
        for index, size in enumerate(sizes * 2):
            pixels = make_noise_image(gray_level, [class_index, index], size)
            image_name = f"{class_name}/{index}.png"
            pixels_by_name[image_name] = pixels[..., 0] if index > 5 else pixels
            save_image(Path("images", image_name), pixels_by_name[image_name])
    flags = {"model.descriptor": "RadialSignature", "data.image_size": 16, "data.resize": resize}
    flags["data.group_column"] = "none"  # A file's number determines its size, so the numbers resemble group ids.
    run_command("fit", flags, HOLDOUT_FLAGS, root="images")
    run_command("predict", ckpt=MODEL_PATH, root="images")
    classifier = torchsig.load(MODEL_PATH)
    predictions = read_csv("predictions.csv").set_index("image")
    assert not classifier.training
    assert list(predictions) == ["prediction", *classifier.classes, "unfamiliar"]
    for image_name, pixels in pixels_by_name.items():
        image = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
        for input_image in (image, image / 255):
            expected = predictions.loc[image_name, classifier.classes].tolist()
            assert classifier(input_image).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("suffix", "peak", "white_level"), [("png", 3000, 4095), ("tif", 60000, 65535), ("tif", 200, 255)]
)
def test_high_bit_depth_checkpoint_stores_white_level(suffix, peak, white_level):
    def make_stripes(period, seed):
        wave = 0.6 + 0.3 * np.sin(2 * np.pi * np.arange(32) / period + seed)
        return (peak * (wave + 0.1 * np.random.default_rng(seed).random((32, 32)))).astype(np.uint16)

    for period in (4, 11):
        for index in range(6):
            save_image(Path(f"images/{period}/{index}.{suffix}"), make_stripes(period, index))
    run_command("fit", {"data.image_size": 32, "model.descriptor.codes": 2, "data.folds": 2}, root="images")
    classifier = torchsig.load(MODEL_PATH)
    assert read_metrics(RUN_DIRECTORY)["balanced_accuracy"] == 1
    assert classifier.preprocess.white_level == white_level

    dark_pixels = make_stripes(4, 9) // 2
    save_image(Path(f"dark.{suffix}"), dark_pixels)
    run_command("predict", ckpt=MODEL_PATH, root=f"dark.{suffix}")
    expected = read_csv("predictions.csv").loc[0, classifier.classes].tolist()
    for input_image in (torch.from_numpy(dark_pixels), torch.from_numpy(dark_pixels / white_level).float()):
        assert classifier(input_image[None]).tolist() == pytest.approx(expected, abs=1e-4)


def test_preprocess_preserves_aspect_ratio():
    rows, columns = np.ogrid[:90, :200]
    disc = torch.from_numpy(np.hypot(rows - 44.5, columns - 99.5) < 35)[None].byte() * 255
    for resize in ("crop", "pad"):
        mask = torchsig.Preprocess(64, resize)(disc)[0] > 127
        disc_width = int(mask.any(0).sum())
        disc_height = int(mask.any(1).sum())
        assert abs(disc_width - disc_height) <= 1


def test_names_are_escaped_in_tables_and_report():
    class_names = ["=1+1", "<b>x</b>", "NA", "prediction"]
    rows = [
        (f"=2+{class_index}<i>{index}.png", class_name)
        for class_index, class_name in enumerate(class_names)
        for index in range(4)
    ]
    for seed, (image_name, _) in enumerate(rows):
        save_image(Path("images") / image_name, make_noise_image(100, seed))
    run_command(
        "fit",
        MOMENT_FLAGS,
        root="images",
        labels=write_csv("labels.csv", pd.DataFrame(rows, columns=["image", "label"])),
    )
    assert torchsig.load(MODEL_PATH).classes == sorted(class_names)
    html = (RUN_DIRECTORY / "report.html").read_text("utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in html
    assert "&lt;i&gt;" in html
    assert "<b>x" not in html
    assert "<i>0" not in html

    run_command("predict", ckpt=MODEL_PATH, root="images")
    run_command("predict", ckpt=MODEL_PATH, root="images", output="isic.csv", format="isic")
    run_command("extract", ckpt=MODEL_PATH, root="images", output="features.csv")
    for path in ("predictions.csv", "isic.csv", "features.csv", RUN_DIRECTORY / "held_out.csv"):
        cells = pd.read_csv(path, header=None, dtype=str, keep_default_na=False).stack()
        assert cells.str.startswith("'=").any()
        assert not cells.str.startswith("=").any()
    assert {"NA", "prediction", "p(prediction)"} < set(read_csv("predictions.csv"))


def test_fit_reports_or_skips_unreadable_images(capture_cli_error):
    image_directory = write_class_directories(Path("images"))
    Image.fromarray(make_noise_image(40, 0, (64, 64))).save("complete.jpg")
    (image_directory / "dark/truncated.jpg").write_bytes(Path("complete.jpg").read_bytes()[:900])
    (image_directory / "light/empty.png").touch()
    message = capture_cli_error(run_command, "fit", MOMENT_FLAGS, root=image_directory)
    assert all(fragment in message for fragment in ("dark/truncated.jpg", "light/empty.png", "--data.skip_unreadable"))
    run_command("fit", MOMENT_FLAGS, {"data.skip_unreadable": True}, root=image_directory)
    assert len(read_held_out_table(RUN_DIRECTORY)) == IMAGE_COUNT
    assert any("dark/truncated.jpg" in note for note in read_metrics(RUN_DIRECTORY)["notes"])
