"""Near-duplicates and patients are grouped, so labels that are random per group score at chance level."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import torchsig
from tests.support import GridMeanDescriptor, read_held_out_table, read_metrics, save_image
from torchsig.errors import InputError

FIT_OPTIONS = {"image_size": 32, "folds": 3, "enable_progress_bar": False, "accelerator": "cpu"}


def make_texture_image(seed):
    """Return a texture with a random base color, which a model can memorize."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers(40, 180, 3) + generator.integers(0, 40, (16, 16, 1))
    return Image.fromarray(pixels.astype(np.uint8)).resize((48, 48))


def save_pil_image(path, image):
    save_image(Path(path), np.asarray(image))


def assert_chance_level(scores):
    lower_bound, upper_bound = scores["intervals"]["balanced_accuracy"]
    assert lower_bound < 0.5 < upper_bound


def test_near_duplicates_are_grouped_in_fit_and_excluded_in_test():
    labels = np.random.default_rng(0).permutation(["a", "b"] * 20)
    for seed, label in enumerate(labels):
        image = make_texture_image(seed)
        save_pil_image(f"images/{label}/{seed}.png", image)
        save_pil_image(f"images/{label}/{seed}s.jpg", image.resize((40, 40)))
        save_pil_image(f"images/{label}/{seed}t.jpg", image.transpose(Image.Transpose.ROTATE_90))
        # Test images with an even seed are mirrored training images.
        test_image = make_texture_image(seed + 100) if seed % 2 else image
        save_pil_image(f"new/{label}/x{seed}.jpg", test_image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    wrong_label = "b" if labels[0] == "a" else "a"
    save_pil_image(f"images/{wrong_label}/wrong.jpg", make_texture_image(0))

    run = torchsig.fit("images", descriptor=GridMeanDescriptor(), output="run", **FIT_OPTIONS)
    assert run.scores["groups"] == 40
    assert_chance_level(run.scores)
    assert (read_held_out_table("run").groupby("group").fold.nunique() == 1).all()
    duplicates = read_metrics("run")["copies"]
    assert duplicates["images"] == 81
    label_conflict = duplicates["labels_disagree"][0]
    assert any("wrong.jpg" in name for name in label_conflict["images"])
    assert "wrong.jpg" in Path("run/report.html").read_text("utf-8")

    test_predictions = torchsig.test("run/model.ckpt", "new", accelerator="cpu").held_out
    tested_seeds = [int(Path(name).stem.removeprefix("x")) for name in test_predictions.image]
    assert sorted(tested_seeds) == list(range(1, 40, 2))


def test_incompletely_grouped_rotated_copies_raise_unless_groups_are_disabled():
    generator = np.random.default_rng(0)
    for seed in range(12):
        # A constant image has no detail by which its copies could be matched.
        image = make_texture_image(seed) if seed > 1 else Image.new("RGB", (48, 48), (90 * seed, 50, 50))
        for angle in (0, 25, 50):
            pixels = np.asarray(image.rotate(angle, Image.Resampling.BILINEAR))[7:-7, 7:-7] + angle // 25
            name = "".join(generator.choice(list("abcdef"), 8))
            save_image(Path("images", "ab"[seed % 2], f"{name}.png"), pixels)
    options = {"descriptor": GridMeanDescriptor(), **FIT_OPTIONS}
    with pytest.raises(InputError, match=r"show the same pixels.*group_column='none'"):
        torchsig.evaluate("images", **options)
    assert torchsig.evaluate("images", group_column="none", **options).scores["groups"] == 36


def test_patient_column_with_unknown_name_defines_groups():
    generator = np.random.default_rng(1)
    rows = []
    for patient_index, label in enumerate(generator.permutation(["a", "b"] * 15)):
        color = generator.integers(20, 200, 3)
        for view_index in range(3):
            image_name = f"{patient_index}-{view_index}.png"
            pixels = color + generator.integers(0, 20, (32, 32, 3))
            save_image(Path("images", image_name), pixels.astype(np.uint8))
            rows.append({"image": image_name, "label": label, "Spender": f"{patient_index:03}"})
    label_table = pd.DataFrame(rows)
    is_test_view = label_table.image.str.contains("-2")

    run = torchsig.fit("images", label_table[~is_test_view], descriptor=GridMeanDescriptor(), **FIT_OPTIONS)
    assert_chance_level(run.scores)
    assert run.scores["per_group"]["groups"] == 30
    predictions = run.held_out.merge(label_table, on="image")
    assert predictions.group.tolist() == predictions.Spender.tolist()
    # With one row per patient the group column cannot be detected, but the model stores the column name.
    with pytest.raises(InputError, match="would leak"):
        torchsig.test(run.model, "images", label_table[is_test_view], accelerator="cpu")
