"""Classifying and naming references, which are the local paths, patterns and URLs that a user writes."""

from collections import defaultdict
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from torchsig.data.hashing import compute_hash
from torchsig.data.storage.paths import create_path
from torchsig.data.storage.suffixes import CONTAINER_SUFFIXES, MANIFEST_SUFFIXES, has_suffix, split_suffix
from torchsig.data.storage.walking import expand_number_range, has_wildcard
from torchsig.outputs.urls import LOCAL_URL_PREFIX, is_url, redact_urls

type Reference = str | PathLike[str]

_WEB_SCHEMES = ("http://", "https://")
_NAME_HASH_LENGTH = 8


def get_reference_names(references: Sequence[Reference]) -> list[str]:
    """Return each of ``references`` as a POSIX path, or as a URL without credentials.

    Distinct URLs that differ only in their query string end in ``#`` and a hash.
    """
    names = []
    urls_by_name = defaultdict(set)
    for reference in references:
        if isinstance(reference, str) and is_url(reference):
            names.append(redact_urls(reference))
            urls_by_name[names[-1]].add(reference)
        else:
            names.append(Path(reference).as_posix())
    return [
        f"{name}#{compute_hash(str(reference))[:_NAME_HASH_LENGTH]}" if len(urls_by_name.get(name, ())) > 1 else name
        for name, reference in zip(names, references, strict=True)
    ]


def is_pattern(reference: Reference) -> bool:
    """Return whether ``reference`` has a wildcard or a number range, and is not the name of an existing local file."""
    text = redact_urls(str(reference))
    has_pattern_syntax = "*" in text if _is_web_url(text) else has_wildcard(text)
    if not (has_pattern_syntax or expand_number_range(text)):
        return False
    return is_url(reference) or not Path(reference).expanduser().exists()


def is_remote_directory(reference: Reference) -> bool:
    """Return whether ``reference`` is a URL that ends with a slash, or one in a file store with no known suffix."""
    if not (isinstance(reference, str) and is_url(reference)) or reference.startswith(LOCAL_URL_PREFIX):
        return False
    # In a chained URL, such as zip://images::archive.zip, the first path is the one to list.
    chained_urls = redact_urls(reference).split("::")
    url = next((chained_url for chained_url in chained_urls if "://" in chained_url), chained_urls[-1])
    if url.endswith("/"):
        return True
    has_known_suffix = bool(split_suffix(url).suffix) or has_suffix(url, CONTAINER_SUFFIXES + MANIFEST_SUFFIXES)
    return not (has_known_suffix or _is_web_url(url))


def is_collection(reference: Reference) -> bool:
    """Return whether ``reference`` denotes any number of images, as opposed to one image file."""
    if is_pattern(reference) or has_suffix(redact_urls(str(reference)), CONTAINER_SUFFIXES + MANIFEST_SUFFIXES):
        return True
    return is_remote_directory(reference) or create_path(reference).is_dir()


def _is_web_url(text: str) -> bool:
    return text.lower().startswith(_WEB_SCHEMES)
