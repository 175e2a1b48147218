"""Checkpoints, configs and feature files of each release load and reproduce that release's results."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchsig as ts
from tests.released.generate_0_1_0 import RELEASE_DIRECTORY, make_input_batches, make_wave_images
from tests.support import read_csv, read_metrics
from torchsig.cli import main
from torchsig.data.feature_files import read_features
from torchsig.model import checkpoint

RECIPE_NAMES = (
    "default",
    "dermoscopy",
    "end_to_end",
    "fusion",
    "hermite_paper",
    "invariant",
    "moments_canonical",
    "moments_paper",
    "radial_paper",
)
RUN_NAMES = (*RECIPE_NAMES, "gray", "multichannel", "masks", "objects", "tiles")


def assert_probabilities_before_and_after_saving(model, expected_outputs, path):
    ts.save(model, path)
    batches = make_input_batches(include_12_bit=True)
    for loaded_model in (model, ts.load(path)):
        for batch_name, expected in expected_outputs.items():
            actual = loaded_model(batches[batch_name])
            torch.testing.assert_close(actual.log(), expected.log(), atol=2e-3, rtol=0, msg=batch_name)


@pytest.mark.parametrize("path", sorted(RELEASE_DIRECTORY.glob("*.ckpt")), ids=lambda path: path.stem)
def test_0_1_0_checkpoint_reproduces_probabilities(path, tmp_path):
    model = checkpoint.load(path)
    assert model.classes == ["007", "<b>x</b>", "é"]
    assert_probabilities_before_and_after_saving(model, model.records["expected"], tmp_path / "resaved.ckpt")


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npz"])
def test_0_1_0_feature_file_has_expected_names_and_values(suffix):
    features = read_features(RELEASE_DIRECTORY / f"features.{suffix}")
    descriptor = ts.MomentDescriptor()
    assert list(features.index) == ["007.png", "=é.png"]
    assert list(features) == descriptor.feature_names
    assert features.attrs["format_version"] == 1
    np.testing.assert_allclose(features.to_numpy(), descriptor(make_wave_images(2)), atol=1e-5)


@pytest.fixture(scope="session")
def extracted_release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASE_DIRECTORY.with_name("0.2.0.tar.xz")) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture
def runs_directory(extracted_release, isolated_environment, monkeypatch):
    """The run directories of release 0.2.0, whose configs name their images relative to the working directory."""
    monkeypatch.chdir(extracted_release)
    return Path("runs")


@pytest.mark.parametrize("run_name", RECIPE_NAMES)
def test_0_2_0_checkpoint_reproduces_probabilities(run_name, runs_directory, tmp_path):
    model = ts.load(runs_directory / run_name / "model.ckpt")
    assert model.classes == ["007", "x é"]
    expected_outputs = torch.load(runs_directory / run_name / "outputs.pt")
    assert_probabilities_before_and_after_saving(model, expected_outputs, tmp_path / "resaved.ckpt")


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_0_2_0_config_and_checkpoint_reproduce_predictions_and_features(run_name, runs_directory, tmp_path):
    directory = runs_directory / run_name
    options = ["--config", str(directory / "config.yaml"), "--ckpt_path", str(directory / "model.ckpt")]
    main(["predict", *options, "--output", str(tmp_path / "predictions.csv")])
    expected_predictions = read_csv(directory / "predictions.csv")
    pd.testing.assert_frame_equal(read_csv(tmp_path / "predictions.csv"), expected_predictions, atol=2e-3)
    main(["extract", *options, "--output", str(tmp_path / "features.npz")])
    expected_features = read_features(directory / "features.npz")
    pd.testing.assert_frame_equal(read_features(tmp_path / "features.npz"), expected_features, atol=1e-3)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("run_name", ["moments_paper", "objects"])
def test_0_2_0_feature_file_formats_agree(run_name, suffix, runs_directory):
    actual = read_features(runs_directory / run_name / f"features.{suffix}")
    expected = read_features(runs_directory / run_name / "features.npz")
    pd.testing.assert_frame_equal(actual, expected)
    assert actual.attrs == expected.attrs


@pytest.mark.parametrize("run_name", ["end_to_end", "hermite_paper"])
def test_0_2_0_last_checkpoint_resumes_training(run_name, runs_directory, tmp_path):
    directory = runs_directory / run_name
    options = ["--config", str(directory / "config.yaml"), "--ckpt_path", str(directory / "last.ckpt")]
    main(["fit", *options, "--trainer.max_epochs", "3", "--trainer.default_root_dir", str(tmp_path)])
    assert checkpoint.read_checkpoint(tmp_path / "last.ckpt")["epoch"] == 2
    assert read_metrics(tmp_path)["images"] == read_metrics(directory)["images"]
