"""The Python functions ``fit``, ``evaluate``, ``test``, ``predict`` and ``extract``."""

import html
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import torchsig
from tests.support import (
    DEFAULT_RUN_DIRECTORY,
    GRAY_LEVELS,
    IMAGE_COUNT,
    MOMENT_FLAGS,
    REPOSITORY_ROOT,
    list_entry_names,
    make_noise_image,
    read_csv,
    read_held_out_table,
    read_metrics,
    run_command,
    write_lesion_images,
)
from torchsig.data.feature_files import read_features


def build_options(**overrides):
    return {"descriptor": torchsig.MomentDescriptor(2, 1), "image_size": 16} | overrides


def test_fit_has_no_side_effects_and_matches_cli(image_directory):
    rng_state = torch.get_rng_state()
    head = torchsig.RBFHead()
    run = torchsig.fit(image_directory, **build_options(head=head, folds=2))
    assert not list_entry_names()
    assert not head.is_fitted
    assert torch.get_rng_state().equal(rng_state)

    run_command("fit", MOMENT_FLAGS, {"data.folds": 2}, root=image_directory)
    assert run.scores == read_metrics(DEFAULT_RUN_DIRECTORY)
    pd.testing.assert_frame_equal(run.held_out, read_held_out_table(DEFAULT_RUN_DIRECTORY), check_dtype=False)
    assert f"balanced accuracy {run.scores['balanced_accuracy']:.3f}" in repr(run)
    assert "<table" in html.unescape(run._repr_html_())


def test_gradient_fit_writes_only_files_of_user_callbacks(image_directory):
    callback = ModelCheckpoint("checkpoints", monitor="val_loss")
    options = build_options(head=torchsig.MLPHead(hidden=[4]), folds=2, max_epochs=2, callbacks=[callback])
    torchsig.fit(image_directory, **options)
    assert list_entry_names() == ["checkpoints"]
    assert list_entry_names("checkpoints") == [Path(callback.best_model_path).name]


@pytest.mark.parametrize(
    "collate_images",
    [np.stack, list, lambda arrays: torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)],
    ids=["array", "list", "tensor"],
)
def test_fit_accepts_in_memory_images_with_label_and_group_sequences(collate_images):
    labels = list(GRAY_LEVELS) * 4
    images = collate_images([make_noise_image(GRAY_LEVELS[label], index) for index, label in enumerate(labels)])
    run = torchsig.fit(images, labels, groups=np.arange(12) // 3, **build_options(folds=2))
    assert "groups come from the given ids" in run.scores["split"]
    assert run.scores["groups"] == 4
    assert torchsig.predict(run.model, images).prediction.tolist() == labels


def test_evaluate_accepts_dataframe_of_labels():
    label_table = write_lesion_images(Path("images"), lesions_per_class=3)
    run = torchsig.evaluate("images", label_table, compare=["fine_knn"], **build_options())
    assert run.model is None
    assert run.scores["groups"] == 9
    assert len(run.held_out) == 2 * len(label_table)


def test_predict_returns_rows_of_output_file(image_directory, checkpoint_path):
    predictions = torchsig.predict(checkpoint_path, image_directory, output="out.csv")
    pd.testing.assert_frame_equal(predictions, read_csv("out.csv"), check_dtype=False)
    pd.testing.assert_frame_equal(predictions, torchsig.predict(torchsig.load(checkpoint_path), image_directory))


def test_extract_returns_rows_of_output_file(image_directory, checkpoint_path):
    features = torchsig.extract(image_directory, model=checkpoint_path, output="out.parquet")
    pd.testing.assert_frame_equal(features.set_index("image"), read_features("out.parquet"))
    pd.testing.assert_frame_equal(features, torchsig.extract(image_directory, **build_options()))


def test_predict_preserves_order_of_paths(image_directory, checkpoint_path):
    paths = [image_directory / name for name in ("medium/00.png", "dark/01.png", "light/00.png", "dark/01.png")]
    assert torchsig.predict(checkpoint_path, paths).prediction.tolist() == [path.parent.name for path in paths]


def test_in_memory_and_resaved_models_retain_training_image_records(image_directory):
    run = torchsig.fit(image_directory, **build_options(folds=2))
    torchsig.save(run.model, "model.ckpt")
    for model in (run.model, "model.ckpt"):
        assert "cannot be scored" in torchsig.test(model, image_directory).scores["split"]


def test_unknown_keyword_error_suggests_closest_name(image_directory):
    with pytest.raises(torchsig.InputError, match="Did you mean image_size"):
        torchsig.fit(image_directory, imagesize=3)


def test_out_of_distribution_images_are_flagged_and_counted(checkpoint_path, capsys):
    typical_image = make_noise_image(GRAY_LEVELS["medium"], 99)
    diagonal_ramp = np.mgrid[:16, :16, :3].sum(0)
    channel_frequencies = [0.3, 0.9, 2]
    outlier_image = np.uint8(127 + 127 * np.sin(diagonal_ramp * channel_frequencies))
    images = [typical_image, outlier_image]
    predictions = torchsig.predict(checkpoint_path, images, output="out.csv")
    assert "(outside the training distribution): 1." in capsys.readouterr().out
    assert list(predictions)[-1] == "unfamiliar"
    assert predictions.unfamiliar.tolist() == [False, True]
    outlier_probabilities = predictions.loc[1, list(GRAY_LEVELS)]
    assert outlier_probabilities.max() < 0.4
    assert read_csv("out.csv").unfamiliar.dtype == bool

    torchsig.predict(checkpoint_path, [typical_image])
    torchsig.test(checkpoint_path, [typical_image], ["medium"])
    assert "familiar" not in capsys.readouterr().out
    assert torchsig.test(checkpoint_path, images, ["medium", "dark"]).scores["unfamiliar_share"] == 0.5
    assert "unfamiliar" not in torchsig.predict(REPOSITORY_ROOT / "tests/released/0.1.0/moments_paper.ckpt", images)


@pytest.fixture
def multichannel_images():
    return np.random.default_rng(0).integers(0, 255, (8, 6, 20, 24), np.uint8)


def test_extract_reads_3d_array_as_gray_images_and_logs_shape(multichannel_images, capsys):
    assert len(torchsig.extract(multichannel_images[0], **build_options())) == 6
    assert "read as 6 gray images of 24×20 pixels" in capsys.readouterr().out


def test_multichannel_model_accepts_3d_array_only_in_list(multichannel_images, capsys):
    options = build_options(descriptor=torchsig.LBPDescriptor(), folds=2)
    model = torchsig.fit(multichannel_images, ["a", "b"] * 4, **options).model
    assert len(torchsig.predict(model, [multichannel_images[0]])) == 1
    assert "read as" not in capsys.readouterr().out
    for image in (multichannel_images[0], np.zeros((20, 24, 6), np.uint8)):
        with pytest.raises(torchsig.InputError, match=r"expects 6 channels\. Put a single image in a list"):
            torchsig.predict(model, image)


@pytest.mark.parametrize(
    "options",
    [{"descriptor": "LBPDescriptor"}, {"descriptor": torchsig.LBPDescriptor}, {"head": torchsig.MLPHead}],
    ids=["name", "class", "head"],
)
def test_fit_rejects_name_or_class_instead_of_instance(image_directory, options):
    with pytest.raises(torchsig.InputError, match="must be an instance, such as torchsig"):
        torchsig.fit(image_directory, **options)


def test_predict_accepts_fit_command_result_as_model(image_directory):
    run = torchsig.fit(image_directory, **build_options(folds=2))
    assert len(torchsig.predict(run, image_directory)) == IMAGE_COUNT


def test_predict_rejects_test_command_result_as_model(image_directory, checkpoint_path):
    run = torchsig.test(checkpoint_path, image_directory)
    with pytest.raises(torchsig.InputError, match="Run of `fit`"):
        torchsig.predict(run, image_directory)


def test_extract_rejects_ckpt_path_keyword(image_directory, checkpoint_path):
    with pytest.raises(torchsig.InputError, match="as model="):
        torchsig.extract(image_directory, ckpt_path=checkpoint_path)


def test_version_matches_package_metadata():
    assert torchsig.__version__ == version("torchsig-features")
