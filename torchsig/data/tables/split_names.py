"""Parsing of the split that a directory, file or column name denotes: ``train``, ``val`` or ``test``."""

from typing import NamedTuple

from torchsig.data.tables.cells import parse_boolean
from torchsig.data.tables.columns import tokenize_name

SPLITS_BY_ALIAS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "eval", "evaluation"), "test"),
}
STOP_WORDS = ("is", "in", "for", "use", "used", "flag", "split", "set", "data", "dataset", "image", "images", "imgs")


class SplitToken(NamedTuple):
    """The split that a name contains, or ``""``, and the other words of the name."""

    split: str
    remaining_words: tuple[str, ...]


def parse_split_name(name: str) -> str:
    """Return the split if ``name`` is only an alias and stop words, as ``test_images`` is, and otherwise ``""``."""
    stem = "".join(word for word in tokenize_name(name) if word not in STOP_WORDS)
    for suffix in ("", *STOP_WORDS):
        alias = stem.removesuffix(suffix)
        if alias in SPLITS_BY_ALIAS:
            return SPLITS_BY_ALIAS[alias]
    return ""


def find_split_token(name: str) -> SplitToken:
    """Find the split among the words of ``name``, as in ``seg_train``. Conflicting splits yield an empty split."""
    split = parse_split_name(name)
    if split:
        return SplitToken(split, ())
    words = tokenize_name(name)
    splits_by_word = {word: parse_split_name(word) for word in words}
    splits = set(splits_by_word.values()) - {""}
    remaining_words = tuple(word for word in words if not splits_by_word[word])
    return SplitToken(splits.pop() if len(splits) == 1 else "", remaining_words)


def is_split_indicator(column_name: str, values: set[str]) -> bool:
    """Return whether a column is named after a split, as ``is_valid`` is, and most of its ``values`` are boolean."""
    if not parse_split_name(column_name):
        return False
    boolean_count = sum(parse_boolean(value) is not None for value in values)
    return 2 * boolean_count > len(values)
