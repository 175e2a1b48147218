"""Recognizing fsspec URLs, and removing their credentials from names and messages."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from torchsig.errors import InputError

LOCAL_URL_PREFIX = "file://"
# A scheme has at least two characters, which excludes Windows drive letters.
_SCHEME = re.compile(r"(?:^|(?<=::))([a-z][a-z0-9+._-]+)(://|::|:[/\\]|:$)", re.IGNORECASE)
# A password may contain "/" and "@". The lookahead excludes a port, as in http://host:80/image@2x.png.
_USER_INFO = re.compile(r"(?<=://)[^/@:\s]*(?::(?!\d+/)(?P<password>[^@\s]*(?:@[^/@\s]*)*))?@")
# In other schemes, "?" is a wildcard unless a parameter follows it.
_QUERY = re.compile(r"""(?P<base>://[^\s?'"]*)\?(?=[^\s'"/]*=)[^\s'"]*""")
# fsspec empties its cache in a forked process. Finalizing an instance there would close the parent's connections.
_connected_file_systems: dict[int, Any] = {}


def is_url(path: object) -> bool:
    """Return whether ``path`` is a string or a path object that has the form of a URL."""
    if not isinstance(path, str | os.PathLike):
        return False
    for scheme, separator in _SCHEME.findall(os.fspath(path)):
        # Path collapses "://" to ":/".
        if separator == "://" or (separator in (":/", ":\\") and not isinstance(path, str)):
            return True
        # Any other prefix is also a valid local name, so only a known protocol indicates a URL.
        from fsspec import available_protocols

        if scheme.lower() in available_protocols():
            return True
    return False


def redact_urls(text: str) -> str:
    """Remove the user name, the password and the query string from each URL in ``text``."""
    return _QUERY.sub(r"\g<base>", _USER_INFO.sub("", text))


def resolve_url(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of ``url``, and the path within that file system.

    Callers store ``url`` and not the file system, whose connections are invalid in a forked process. fsspec caches
    one instance for each process.
    """
    import fsspec

    file_system, path = fsspec.url_to_fs(url)
    if file_system.async_impl and file_system.cachable:
        _connected_file_systems[id(file_system)] = file_system
    return file_system, path


@contextmanager
def convert_storage_errors(url: str, prefix: str = "", error_type: type[InputError] = InputError) -> Iterator[None]:
    """Convert an exception from the file system of ``url`` to ``error_type``, with no credentials in its message."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:  # Each fsspec backend raises the exception types of its client library.
        # The original exception may contain the credentials, so it is omitted from the traceback.
        raise error_type(prefix + _format_cause(error, url)) from None


def _format_cause(error: Exception, url: str) -> str:
    if isinstance(error, FileNotFoundError) and error.__cause__ is None:
        return "no such file or directory"
    # fsspec's HTTP client raises FileNotFoundError from the actual cause.
    original_error = error.__cause__ if isinstance(error, FileNotFoundError) else error
    cause = redact_urls(str(original_error) or type(original_error).__name__)
    user_info = _USER_INFO.search(url)
    if user_info and user_info["password"]:
        cause = cause.replace(user_info["password"], "***").replace(unquote(user_info["password"]), "***")
    return cause
