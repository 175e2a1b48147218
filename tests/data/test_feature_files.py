from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from torchsig import InputError
from torchsig.data import feature_files
from torchsig.data.feature_files import SUFFIXES, OutputTable, TableChunk, escape_formula, read_features, write_table

IMAGE_NAMES = ["007", "NA", "=1+1", "'=escaped", "'quoted", '-a, "b"\nc', "é.png"]
FEATURE_NAMES = ["a/0", "a/-1", "b"]
VALUES = np.random.default_rng(0).normal(size=(len(IMAGE_NAMES), 3)).astype(np.float32) ** 9


def build_table(exception=None):
    """Return a table of three chunks, which raises any ``exception`` before the last."""

    def iterate_chunks():
        yield TableChunk({"image": IMAGE_NAMES[:4]}, VALUES[:4])
        yield TableChunk({"image": []}, VALUES[:0])
        if exception:
            raise exception
        yield TableChunk({"image": IMAGE_NAMES[4:]}, VALUES[4:])

    return OutputTable({"image": str}, FEATURE_NAMES, iterate_chunks, metadata={"size": 1 if exception else 16})


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("row_group_bytes", [1, 1 << 20])
def test_names_values_and_metadata_round_trip(suffix, row_group_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_files, "_ROW_GROUP_BYTES", row_group_bytes)
    write_table(tmp_path / f"features{suffix}", build_table())
    frame = read_features(tmp_path / f"features{suffix}")
    assert list(frame.index) == IMAGE_NAMES
    assert list(frame) == FEATURE_NAMES
    assert frame.attrs == {"format_version": 1, "size": 16}
    np.testing.assert_array_equal(frame.to_numpy(), VALUES, strict=True)


def test_csv_headers_are_unescaped_when_read(tmp_path):
    feature_names = ["=CD3/mean", "'=CD4/mean", "'CD8/mean"]
    path = tmp_path / "features.csv"
    write_table(path, replace(build_table(), value_columns=feature_names))
    stored_names = list(pd.read_csv(path))
    assert stored_names[1] == "'=CD3/mean"
    assert list(read_features(path)) == feature_names


def test_files_are_readable_with_pandas_and_numpy(tmp_path):
    for suffix in SUFFIXES:
        write_table(tmp_path / f"features{suffix}", build_table())
    for frame in (pd.read_csv(tmp_path / "features.csv"), pd.read_parquet(tmp_path / "features.parquet")):
        np.testing.assert_allclose(frame.drop(columns="image"), VALUES, rtol=1e-6)
    with np.load(tmp_path / "features.npz") as arrays:
        assert arrays["image"].tolist() == IMAGE_NAMES
        np.testing.assert_array_equal(arrays["features"], VALUES)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_interrupted_write_preserves_existing_file(suffix, tmp_path):
    write_table(tmp_path / f"features{suffix}", build_table())
    expected_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt):
        write_table(tmp_path / f"features{suffix}", build_table(KeyboardInterrupt))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_contents


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_newer_format_version_is_rejected(suffix, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(feature_files, "FORMAT_VERSION", 2)
        write_table(tmp_path / f"features{suffix}", build_table())
    with pytest.raises(InputError, match="Upgrade torchsig"):
        read_features(tmp_path / f"features{suffix}")


@pytest.mark.parametrize("cell", ["=A1", "+x", "-1+2", "@x", "\tx"])
def test_escape_formula_quotes_formulas(cell):
    assert escape_formula(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-1", "+2.5", "a=b", "'a", ""])
def test_escape_formula_preserves_other_text(cell):
    assert escape_formula(cell) == cell
