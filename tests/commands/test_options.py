"""The signatures of the commands, ``config=``, and the rejection of options that have no effect."""

import inspect
from pathlib import Path
from typing import Any

import pytest

import torchsig
from scripts.build_stubs import STUB_PATH, build_stubs
from tests.support import (
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MOMENT_FLAGS,
    fit_moment_model,
    read_directory_files,
    read_metrics,
    run_command,
)
from torchsig.commands.options import OPTIONS_BY_COMMAND, PARAMETERS
from torchsig.commands.signatures import get_argument_descriptions

COMMAND_NAMES = ["fit", "evaluate", "test", "predict", "extract"]


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_every_argument_is_named_typed_and_documented(command_name):
    assert command_name in dir(torchsig)
    function = getattr(torchsig, command_name)
    *parameters, variadic_parameter = inspect.signature(function).parameters.values()
    descriptions = get_argument_descriptions(function)
    assert variadic_parameter.name == "trainer_options"
    parameter_names = {parameter.name for parameter in parameters}
    assert OPTIONS_BY_COMMAND[command_name] - PARAMETERS["trainer"].keys() <= parameter_names
    for parameter in parameters:
        assert parameter.annotation not in (inspect.Parameter.empty, Any)
        assert descriptions[parameter.name]
    assert "Returns:" in function.__doc__


def test_every_data_and_model_option_is_used_by_some_command():
    assert {*PARAMETERS["data"], *PARAMETERS["model"]} <= set().union(*OPTIONS_BY_COMMAND.values())


def test_stub_file_is_up_to_date():
    assert STUB_PATH.read_text(encoding="utf-8") == build_stubs(), "Run python -m scripts.build_stubs"


def test_recipe_from_python_matches_command_line(image_directory):
    run = torchsig.fit(image_directory, config="moments_paper", image_size=16, folds=2)
    assert isinstance(run.model.descriptor, torchsig.MomentDescriptor)
    assert (run.model.preprocess.image_size, run.model.preprocess.resize) == (16, "crop")
    run_command("fit", {"config": "moments_paper", "data.image_size": 16, "data.folds": 2}, root=image_directory)
    assert run.scores == read_metrics("runs/fit")


def test_saved_config_from_python_reproduces_run_and_is_accepted_by_predict(image_directory):
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, {"seed_everything": 3}, root=image_directory, run_directory="saved")
    expected_files = read_directory_files(".")
    run = torchsig.fit(config=Path("saved/config.yaml"), seed=None)
    assert run.scores == read_metrics("saved")
    assert read_directory_files(".") == expected_files
    assert len(torchsig.predict(run, config="saved/config.yaml")) == IMAGE_COUNT


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        (None, "neither a file nor one of the recipes"),
        ("data:\n  rot: x", "rot"),
        ("ckpt_path: x", "only as an argument"),
    ],
)
def test_invalid_config_raises_input_error(config_text, expected_message):
    if config_text:
        Path("config.yaml").write_text(config_text)
    with pytest.raises(torchsig.InputError, match=expected_message):
        torchsig.fit("images", config="config.yaml")


def test_config_with_section_and_include_is_read_without_changing_directory(image_directory, monkeypatch):
    Path("configs").mkdir()
    Path("configs/model.yaml").write_text("descriptor: torchsig.LBPDescriptor")
    Path("configs/main.yaml").write_text("extract:\n  model: model.yaml")
    with monkeypatch.context() as patch:
        patch.setattr("os.chdir", lambda path: pytest.fail(f"The working directory changed to {path}."))
        features = torchsig.extract(image_directory, config="configs/main.yaml", image_size=16)
    assert list(features)[1:] == torchsig.LBPDescriptor().feature_names


def test_inline_config_is_accepted(image_directory):
    run_command("fit", MOMENT_FLAGS, {"config": '{"data": {"folds": 2}}'}, root=image_directory)
    assert "2-fold" in read_metrics("runs/fit")["split"]


@pytest.mark.parametrize(
    ("command_name", "options"),
    [
        ("evaluate", {"protocol": "kfold", "repeats": 2}),
        ("evaluate", {"protocol": "kfold", "repeats": 5}),
        ("evaluate", {"test_fraction": 0.3}),
        ("evaluate", {"protocol": "holdout", "folds": 3}),
        ("fit", {"repeats": 2}),
        ("fit", {"compare": ["fine_knn"]}),
        ("fit", {"copies_per_class": 10}),
        ("fit", {"learning_rate": 0.1}),
        ("fit", {"gradient_clip_val": 1.0}),
        ("fit", {"limit_predict_batches": 1}),
        ("fit", {"reuse_folds": "run", "folds": 3}),
        ("fit", {"optimizer": lambda parameters: None, "weight_decay": 0.1}),
        ("extract", {"labels": "labels.csv"}),
        ("extract", {"precision": "bf16-mixed"}),
        ("extract", {"head": torchsig.MLPHead()}),
    ],
)
def test_option_without_effect_is_rejected_before_reading(command_name, options):
    rejected_option = list(options)[-1]
    with pytest.raises(torchsig.InputError, match=f"^{rejected_option} has no effect"):
        getattr(torchsig, command_name)("missing_directory", **options)


def test_flag_without_effect_is_rejected_and_config_option_is_logged(
    image_directory, checkpoint_path, capture_cli_error, capsys
):
    paths = {"root": image_directory, "ckpt_path": checkpoint_path}
    message = capture_cli_error(run_command, "predict", {"data.group_column": "lesion"}, **paths)
    assert message.startswith("--data.group_column has no effect in `predict`")
    Path("config.yaml").write_text("data:\n  group_column: lesion")
    run_command("predict", {"config": "config.yaml"}, **paths)
    assert "no effect in `predict`: --data.group_column." in capsys.readouterr().out


def test_default_and_disabling_values_are_accepted(image_directory):
    run = fit_moment_model(image_directory, None, repeats=1, val_fraction=0, patience=None, precision=32, callbacks=[])
    predictions = torchsig.predict(run, image_directory, max_epochs=0, enable_checkpointing=False, logger=False)
    assert len(predictions) == IMAGE_COUNT


def test_option_unused_by_automatic_protocol_is_logged(image_directory, capsys):
    fit_moment_model(image_directory, None, protocol="auto", test_fraction=0.3)
    assert "whose split is kfold: test_fraction." in capsys.readouterr().out
