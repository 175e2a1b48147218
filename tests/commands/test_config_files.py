"""Configs as Windows editors save them."""

import pytest
import yaml

from torchsig.commands.config_files import read_config, serialize_config


def load_config(directory, text, encoding="utf-8"):
    path = directory / "config.yaml"
    path.write_text(text, encoding, newline="\r\n")
    # The command line parses the serialized text a second time.
    return yaml.safe_load(serialize_config(read_config(serialize_config(read_config(path)))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("whitespace", ["  ", "\t", "\xa0\xa0"])
def test_encoding_and_whitespace_do_not_change_values(tmp_path, encoding, whitespace):
    text = "data:|root:_lésions_|folds:_3_# note".replace("|", "\n_").replace("_", whitespace)
    assert load_config(tmp_path, text, encoding) == {"data": {"root": "lésions", "folds": 3}}


def test_tab_among_spaces_is_one_indentation_level(tmp_path):
    assert load_config(tmp_path, "data:\n\troot: a\n    folds: 3\n") == {"data": {"root": "a", "folds": 3}}


@pytest.mark.parametrize(
    ("value_text", "expected_value"),
    [
        (r'"C:\Users\me"', r"C:\Users\me"),
        (r'"data\new\train"  # comment', r"data\new\train"),
        (r'"D:\data\"', "D:\\data\\"),
        (r'["a\b", "c\d"]', [r"a\b", r"c\d"]),
        (r'"^(P\d+)_"', r"^(P\d+)_"),
        (r'"^(P\\d+)_"', r"^(P\d+)_"),
        (r'"l\xE9sions \"a\""', 'lésions "a"'),
        (r"'C:\new'", r"C:\new"),
        ("\u201cC:\\new\u201d", r"C:\new"),
        ("[\u2018a\u2019, \u201eb\u201c]", ["a", "b"]),
        ("l\u2019image d\u2019or", "l\u2019image d\u2019or"),
    ],
)
def test_quoted_value_is_read_as_typed(tmp_path, value_text, expected_value):
    assert load_config(tmp_path, f"root: {value_text}\n") == {"root": expected_value}
