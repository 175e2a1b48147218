"""Snapshots of an image's files, so that the bytes that are hashed are the bytes that are decoded.

A run reads an image several times. The initial read records the hash of its files in ``ImageFile.content_hash``, and
every later read verifies it. So cache keys, duplicate detection and features all use the same file content.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchsig.data import decode
from torchsig.data.decode import ImageSource, UnreadableImageError
from torchsig.data.decode.channel_stacking import stack_channels
from torchsig.data.decode.companions import FileSet, ImageDirectory
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.files import ImageFile
from torchsig.data.hashing import compute_hash
from torchsig.data.notes import format_truncated_list
from torchsig.errors import InputError

CONTENT_CHANGED_CAUSE = "the image or its mask changed during the run"


class StaleImagesError(InputError):
    """Images that a run read earlier have changed or become unreadable. ``causes`` maps image name to cause."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes

    def __str__(self) -> str:
        image_list = format_truncated_list([f"{name} ({cause})" for name, cause in self.causes.items()])
        return f"Images changed or became unreadable after they were read: {image_list}. Restart the run."


def take_snapshot(file: ImageFile) -> ImageFile:
    """Return ``file`` with the ``content`` of its image and mask in memory, and their ``content_hash``.

    Raises:
        UnreadableImageError: If a file cannot be read, or its hash differs from an existing ``file.content_hash``.
    """
    content: Any
    if file.channel_files:
        content = {}
        for channel, path in file.channel_files.items():
            with prefix_errors(path.name):
                content[channel] = _read_content(path, is_channel_file=True)
    else:
        content = _read_content(file.path) if file.array is None else file.array
    mask = None
    if file.mask:
        with prefix_errors(file.mask.name):
            mask_content = _read_content(file.mask.path) if file.mask.array is None else file.mask.array
        mask = replace(file.mask, content=mask_content)
    mask_hash = hash_content(mask.source) if mask else ""
    content_hash = compute_hash(hash_content(content), mask_hash)
    if file.content_hash not in (None, content_hash):
        raise UnreadableImageError(CONTENT_CHANGED_CAUSE)
    return replace(file, content=content, mask=mask, content_hash=content_hash)


def decode_file(file: ImageFile, min_edge_length: int | None = None, nodata: float | None = None) -> DecodedImage:
    """Call ``decode_samples`` on ``file.source``. An error in a channel's file starts with the name of that file."""
    source = file.source
    if not (file.channel_files and isinstance(source, Mapping)):
        return decode.decode_samples(source, min_edge_length, nodata)
    channel_images = {}
    for channel, path in file.channel_files.items():
        with prefix_errors(path.name):
            channel_images[channel] = decode.decode_samples({channel: source[channel]}, min_edge_length, nodata)
    return stack_channels(channel_images)


def get_content_size(file: ImageFile) -> int:
    """Return the size in bytes of a snapshot's encoded image files. It is 0 for an image that is decoded already."""
    contents = file.content.values() if isinstance(file.content, Mapping) else [file.content]
    size = 0
    for content in contents:
        if isinstance(content, FileSet):
            size += len(content.content) + sum(map(len, content.companions.values()))
        elif isinstance(content, bytes):
            size += len(content)
    return size


@contextmanager
def prefix_errors(file_name: str) -> Iterator[None]:
    """Prefix the cause of an ``UnreadableImageError`` with ``file_name``."""
    try:
        yield
    except UnreadableImageError as error:
        raise UnreadableImageError(f"{file_name}: {error}") from error


def _read_content(path: Path, *, is_channel_file: bool = False) -> bytes | FileSet:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(str(error.strerror).lower()) from error
    return decode.attach_companions(content, ImageDirectory.from_source(path), is_channel_file=is_channel_file)


def hash_content(content: ImageSource) -> str:
    """Return a hash of encoded bytes, of an array's samples, or of each channel's content."""
    if isinstance(content, bytes):
        return compute_hash(content)
    if isinstance(content, FileSet):
        return compute_hash(content.content, *content.companions.values())
    if isinstance(content, Mapping):
        names_and_hashes = []
        for channel, channel_content in content.items():
            names_and_hashes += [channel, hash_content(channel_content)]
        return compute_hash(*names_and_hashes)
    if isinstance(content, np.ndarray):
        samples = np.asarray(content)
        mask = np.ma.getmaskarray(content) if np.ma.is_masked(content) else None
    else:
        image = decode.decode_samples(content)
        samples, mask = image.samples, image.valid_mask
    mask_parts = [] if mask is None else [mask.tobytes()]
    return compute_hash(str(samples.shape), str(samples.dtype), samples.tobytes(), *mask_parts)
