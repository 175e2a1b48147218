"""Validation of output paths: URLs and input files are rejected, and local names with a colon are accepted."""

import shutil
from pathlib import Path

import pytest

import torchsig
from tests.support import IMAGE_COUNT, extract_grid_means, fit_moment_model, list_entry_names, read_directory_files
from torchsig import InputError
from torchsig.cli import main
from torchsig.commands.export import export_model
from torchsig.commands.inspection import inspect_image
from torchsig.data.feature_files import read_features
from torchsig.onnx import export_onnx
from torchsig.outputs.paths import parse_local_path


def test_commands_reject_input_file_as_output(image_directory, checkpoint_path):
    shutil.copy(image_directory / "dark/00.png", "image.png")
    shutil.copy(image_directory / "dark/01.png", "mask.png")
    for name in ("model.npz", "model.onnx"):
        shutil.copy(checkpoint_path, name)
    label_rows = [f"dark/0{index}.png,{'ab'[index % 2]}\n" for index in range(9)]
    Path("held_out.csv").write_text("image,label\n" + "".join(label_rows))
    Path("link").symlink_to(".")
    expected_files = read_directory_files(".")
    for call_command in (
        lambda: torchsig.predict("model.npz", image_directory, output="link/model.npz"),
        lambda: export_model("model.onnx"),
        lambda: inspect_image("image.png", output="link/image.png"),
        lambda: inspect_image("image.png", str(checkpoint_path), output="mask.png", masks="mask.png"),
        lambda: fit_moment_model(image_directory, ".", labels="held_out.csv"),
    ):
        with pytest.raises(InputError, match="is an input"):
            call_command()
    assert read_directory_files(".") == expected_files


@pytest.mark.parametrize("path_type", [str, Path])
@pytest.mark.parametrize(
    "url",
    [
        "memory://bucket/out",
        "s3://bucket/out",
        "file:///out",
        "HTTPS://example.invalid/out",
        "unknown+scheme://out",
        "memory://",
        "simplecache::memory://out",
        "simplecache::out",
        "zip://out::local.zip",
    ],
)
def test_parse_local_path_rejects_url(url, path_type):
    with pytest.raises(InputError, match="cache_dir must be a local path"):
        parse_local_path(path_type(url), "cache_dir")


@pytest.mark.parametrize("path_type", [str, Path])
@pytest.mark.parametrize("name", ["run-12:30/f.csv", "s3:f.csv", "std::map.csv", "C:\\runs", "C://runs", "a/s3:/f.csv"])
def test_parse_local_path_accepts_colon_in_name(name, path_type):
    assert parse_local_path(path_type(name)) == Path(name)


def test_output_options_reject_url(image_directory, checkpoint_path, capture_cli_error):
    url = "memory://bucket/out"
    model = torchsig.load(checkpoint_path)
    for call_command in (
        lambda: torchsig.fit(image_directory, output=url),
        lambda: torchsig.fit(image_directory, cache_dir=url),
        lambda: torchsig.evaluate(image_directory, default_root_dir=Path(url)),
        lambda: torchsig.test(checkpoint_path, image_directory, output=url),
        lambda: torchsig.predict(checkpoint_path, image_directory, output=Path(f"{url}.csv")),
        lambda: torchsig.predict(checkpoint_path, image_directory, output="out/predictions.csv", tile=16, maps=url),
        lambda: torchsig.save(model, url),
        lambda: export_onnx(model, url),
        lambda: export_model(str(checkpoint_path), f"{url}.onnx"),
        lambda: inspect_image(str(image_directory / "dark/00.png"), output=f"{url}.png"),
    ):
        with pytest.raises(InputError, match="must be a local path"):
            call_command()
    assert "must be a local path" in capture_cli_error(main, ["demo", "--trainer.default_root_dir", url])
    assert not list_entry_names()


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_extract_writes_to_path_with_colon(suffix, image_directory):
    extract_grid_means(image_directory, f"run-12:30/f.{suffix}")
    assert len(read_features(f"run-12:30/f.{suffix}")) == IMAGE_COUNT
