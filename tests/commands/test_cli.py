"""The command-line interface: help, usage errors, config files, recipes, ``demo`` and ``inspect``."""

from pathlib import Path

import pytest
import yaml
from PIL import Image

import torchsig
from tests.support import (
    CLASS_NAMES,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MLP_FLAGS,
    MOMENT_FLAGS,
    REPOSITORY_ROOT,
    assert_same_weights,
    build_argv,
    list_entry_names,
    read_csv,
    read_metrics,
    read_state_dict,
    run_command,
    run_python,
    write_class_directories,
)
from torchsig.cli import COMMANDS, main
from torchsig.commands.recipes import list_recipes

RECIPE_PATHS = sorted((REPOSITORY_ROOT / "configs").glob("*.yaml"))
LAZY_IMPORT_SCRIPT = """
import contextlib
import sys

from torchsig.cli import main

main(["--help"])
assert "lightning" not in sys.modules

import lightning

initial_modules = set(sys.modules)
for argv in (["fit", "--help"], ["fit", "--data.rot", "x"]):
    with contextlib.suppress(SystemExit):
        main(argv)
imported_packages = {name.split(".")[0] for name in set(sys.modules) - initial_modules}
assert not imported_packages & {"pandas", "sklearn", "matplotlib", "pyarrow", "timm", "skimage"}, imported_packages
"""
CRLF_CONFIG_TEXT = "# café\r\ndata:\r\n  image_size: 48\r\n"


def capture_printed_config(capsys, *args):
    with pytest.raises(SystemExit):
        main(["fit", *args, "--print_config"])
    return capsys.readouterr().out


def test_help_lists_every_command_and_recipe(capsys):
    main(["--help"])
    help_text = capsys.readouterr().out
    assert all(command in help_text for command in COMMANDS)
    assert all(path.stem in help_text for path in RECIPE_PATHS)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_prints_usage(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([command, "--help"])
    assert exit_info.value.code == 0
    assert f"torchsig {command}" in capsys.readouterr().out.replace("[options] ", "")


def test_help_does_not_import_slow_dependencies():
    process = run_python("-c", LAZY_IMPORT_SCRIPT)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("", "COMMAND is required"),
        ("fti --data.root test", "'fti' is not a command"),
        ("fit --data.rot x", "Did you mean --data.root?"),
        ("fit --model.descriptor HermitSignature", "Did you mean HermiteSignature?"),
        ("fit --model.descriptor torch.nn.Linear", "must be Descriptor | None, got 'torch.nn.Linear'"),
        ("fit --model.head.unit 3", "'unit'"),
        ("fit --model.head.units 0", "units must be an integer of at least 1"),
        ("fit --model.learning_rate 0", "learning_rate"),
        ("fit --data.image_size big", "data.image_size"),
        ("fit --data.tile=x", "--data.tile must be int | None, got 'x'."),
        ("fit --model.head=RBF", "Did you mean RBFHead?"),
        ("fit --data.folds 1", "--data.folds"),
        ("fit --output run", "--trainer.default_root_dir"),
        ("fit --data.tile 8", "from 16 to 8192, got 8."),
        ("fit --data.tile 32 --data.objects .", "tile cannot be combined with objects, got tile=32."),
        ("fit --trainer.accelerator abacus", "abacus"),
        ("fit --trainer.strategy ddp_spawn --data.root .", "--trainer.strategy ddp"),
        ("fit --seed_everything -1", "--seed_everything"),
        ("fit --config absent", "absent"),
        ("fit", "--data.root"),
        ("fit --data.root nowhere", "nowhere"),
        ("evaluate --model.compare [fine_kn]", "fine_knn"),
        ("evaluate --model.compare fine_knn", "Write a list as '[a]'"),
        ("predict --data.root .", "--ckpt_path"),
        ("test --ckpt_path absent.ckpt", "absent.ckpt"),
        ("extract --output features.xls", ".parquet"),
        ("demo --data.root .", "does not accept --data.root"),
        ("inspect absent.png", "absent.png"),
        ("export --ckpt_path x --output model.pt", ".onnx"),
    ],
)
def test_usage_error_prints_short_message_and_writes_no_files(command_line, expected_message, capture_cli_error):
    assert expected_message in capture_cli_error(main, command_line.split())
    assert not list_entry_names()


def test_fit_rejects_table_without_label_column(image_directory, capture_cli_error):
    Path("table.csv").write_text("image,age\ndark/00.png,51\ndark/01.png,52\n")
    assert "--data.label_column" in capture_cli_error(run_command, "fit", root=image_directory, labels="table.csv")


def test_ckpt_path_error_suggests_checkpoint_in_run_directory(image_directory, checkpoint_path, capture_cli_error):
    message = capture_cli_error(run_command, "predict", ckpt=checkpoint_path.parent, root=image_directory)
    assert f"Did you mean {checkpoint_path}?" in message


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [("", "is empty"), ("data:\n  folds: 3\n root: a\n", "line 3, column 2."), ("root: 'a\n", "single quotes")],
)
def test_config_with_invalid_yaml_reports_position_or_fix(config_text, expected_message, capture_cli_error):
    Path("config.yaml").write_text(config_text)
    assert expected_message in capture_cli_error(main, ["fit", "--config", "config.yaml"])


def test_config_with_byte_order_mark_and_crlf_is_parsed(capsys):
    Path("config.yaml").write_bytes(CRLF_CONFIG_TEXT.encode("utf-8-sig"))
    config = yaml.safe_load(capture_printed_config(capsys, "--config=config.yaml"))
    assert config["data"]["image_size"] == 48


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        ("data:\n  group_column: pid\ndata:\n  folds: 3", "Line 3 of invalid.yaml repeats data"),
        ("data:\n  folds: 2\n  folds: 3", "Line 3 of invalid.yaml repeats folds"),
        ("data:\n  folds:", "--data.folds has no value"),
        ("data:\n  missing_labels: #N/A", "--data.missing_labels has no value"),
        ("seed_everything:\ndata:\n  folds: 3", "--seed_everything"),
    ],
)
def test_config_with_duplicate_or_empty_key_is_rejected(config_text, expected_message, capture_cli_error):
    Path("invalid.yaml").write_text(config_text)
    assert expected_message in capture_cli_error(main, ["fit", "--config", "invalid.yaml"])


@pytest.mark.parametrize("recipe_path", RECIPE_PATHS, ids=lambda path: path.stem)
def test_recipe_trains_and_predicts(recipe_path, capsys):
    config_text = capture_printed_config(capsys, "--config", recipe_path.stem)
    assert config_text == capture_printed_config(capsys, "--config", str(recipe_path))
    assert list_recipes()[recipe_path.stem].read_bytes() == recipe_path.read_bytes()

    # Backbones use random weights and a small input size, so that the test is fast and needs no network.
    config_text = config_text.replace("pretrained: true", "pretrained: false")
    config_text = config_text.replace("image_size: 224", "image_size: 28")
    Path("recipe.yaml").write_text(config_text)
    flags = HOLDOUT_FLAGS | {"data.image_size": 32}
    if "MLPHead" in config_text:
        flags["trainer.max_epochs"] = 2
    root = write_class_directories(Path("images"), images_per_class=4)
    # --config overrides the flags that precede it, so it must be the first option.
    command, *options = build_argv("fit", flags, root=root)
    main([command, "--config", "recipe.yaml", *options])
    run_command("predict", ckpt="runs/fit/model.ckpt", root=root)

    expected_class_path = yaml.safe_load(recipe_path.read_text())["model"]["descriptor"]["class_path"]
    assert expected_class_path.endswith(type(torchsig.load("runs/fit/model.ckpt").descriptor).__name__)
    probabilities = read_csv("predictions.csv")[list(CLASS_NAMES)]
    assert probabilities.sum(axis=1).tolist() == pytest.approx([1] * 12, abs=1e-5)


@pytest.mark.parametrize("head_flags", [{}, MLP_FLAGS], ids=["closed-form", "gradient"])
def test_saved_config_reproduces_run_in_every_command(head_flags, image_directory):
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, head_flags, root=image_directory, run_directory="original")
    config_options = ["--config", "original/config.yaml"]
    checkpoint_options = ["--ckpt_path", "original/model.ckpt"]
    main(["fit", *config_options, "--trainer.default_root_dir", "rerun"])
    assert read_metrics("rerun") == read_metrics("original")
    assert_same_weights(read_state_dict("rerun/model.ckpt"), read_state_dict("original/model.ckpt"))

    main(["test", *checkpoint_options, *config_options])
    main(["predict", *config_options, *checkpoint_options])
    main(["evaluate", *config_options, "--trainer.default_root_dir", "evaluation", "--data.repeats", "1"])
    for directory in ("original/test", "evaluation"):
        assert read_metrics(directory)["balanced_accuracy"] == read_metrics("original")["balanced_accuracy"]
    assert len(read_csv("predictions.csv")) == IMAGE_COUNT
    assert read_metrics("original") == read_metrics("rerun")


def test_config_option_can_precede_command(image_directory):
    config = {"extract": {"data": {"root": str(image_directory)}, "output": "out.csv"}}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    main(["--config", "config.yaml", *build_argv("extract", MOMENT_FLAGS)])
    assert len(read_csv("out.csv")) == IMAGE_COUNT


def test_demo_classifies_rotated_crops():
    run_command("demo", {"data.image_size": 64})
    predictions = read_csv("runs/demo/predictions.csv")
    labels = predictions.image.str.split("/").str[0]
    accuracy = (predictions.prediction == labels).mean()
    assert accuracy == pytest.approx(read_metrics("runs/demo")["accuracy"])
    assert accuracy > 0.8


def test_inspect_figure_depends_on_checkpoint(image_directory, checkpoint_path):
    image_path = str(image_directory / "dark/00.png")
    main(["inspect", image_path])
    main(["inspect", image_path, "--ckpt_path", str(checkpoint_path), "--output", "model.png"])
    with Image.open("stages.png") as default_figure, Image.open("model.png") as model_figure:
        assert default_figure.width > 500
        assert default_figure.tobytes() != model_figure.tobytes()


def test_inspect_rejects_input_image_as_output(image_directory, capture_cli_error):
    image_path = str(image_directory / "dark/00.png")
    assert "is an input" in capture_cli_error(main, ["inspect", image_path, "--output", image_path])
