"""Listing and reading the members of tar and zip files, which are never extracted to a disk."""

import io
import posixpath
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from torchsig.data.decode import UnreadableImageError
from torchsig.data.storage.blocks import MAX_BLOCK_BYTES, get_block
from torchsig.data.storage.paths import (
    ContainerContents,
    Location,
    StoredFile,
    StoredPath,
    check_size,
    get_display_path,
)
from torchsig.data.storage.suffixes import COMPANION_SUFFIXES, TAR_SUFFIXES, has_suffix, split_suffix
from torchsig.data.storage.walking import escape_invalid_utf8, is_visible
from torchsig.data.text import MAX_ROWS
from torchsig.outputs.urls import convert_storage_errors

# An uncompressed 16-bit RGB image of `MAX_PIXELS` pixels has 480 MB.
MAX_MEMBER_BYTES = 500 * 10**6
MAX_MEMBER_COUNT = MAX_ROWS
# In WebDataset's layout, the label of KEY.jpg is the text in KEY.cls.
_LABEL_SUFFIX = ".cls"
_MAX_LABEL_BYTES = 1024
_DECOMPRESSION_STEP_BYTES = 1 << 24
# The local header of a zip member ends with the lengths of the name and the extra field that follow it.
_ZIP_HEADER = struct.Struct("<26xHH")
_ZIP_ENCRYPTION_FLAG = 1


@dataclass(frozen=True, slots=True)
class _TarMember(Location):
    """The ``size`` bytes at ``offset`` in the tar ``file``, after any decompression of that file."""

    file: StoredFile
    is_compressed: bool
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        check_size(self.size, MAX_MEMBER_BYTES, "the archive member")
        if self.is_compressed:
            content = _get_decompressed_tar(self.file)[self.offset : self.offset + self.size]
        else:
            content = self.file.read_range(self.offset, self.size)
        if len(content) < self.size:
            raise UnreadableImageError("the archive is truncated")
        return content

    def get_version(self) -> str:
        return self.file.get_version()


@dataclass(frozen=True, slots=True)
class _ZipMember(Location):
    """A member of the zip ``file``. Reading it does not parse the directory of all members, as ``ZipFile`` would."""

    file: StoredFile
    entry: zipfile.ZipInfo

    def read_bytes(self) -> bytes:
        entry = self.entry
        check_size(max(entry.file_size, entry.compress_size), MAX_MEMBER_BYTES, "the archive member")
        if entry.flag_bits & _ZIP_ENCRYPTION_FLAG:
            raise UnreadableImageError("the archive member is encrypted")
        with convert_storage_errors("", "corrupt archive member: ", UnreadableImageError):
            name_length, extra_length = _ZIP_HEADER.unpack(self.file.read_range(entry.header_offset, _ZIP_HEADER.size))
            offset = entry.header_offset + _ZIP_HEADER.size + name_length + extra_length
            compressed_stream = io.BytesIO(self.file.read_range(offset, entry.compress_size))
            # The reader verifies the checksum at the declared size.
            return zipfile.ZipExtFile(compressed_stream, "r", entry).read(entry.file_size)

    def get_version(self) -> str:
        return self.file.get_version()


class _MemberCollector:
    """Collects the images and the labels of the archive at ``path``. A later member replaces one of the same name."""

    def __init__(self, path: Path) -> None:
        self.paths: dict[str, Path] = {}
        self.labels_by_key: dict[str, str] = {}
        self.failures: dict[str, str] = {}
        self._siblings: dict[str, Location] = {}
        self._display_path = get_display_path(path)

    def add_file(self, name: str, location: Location) -> None:
        if len(self.paths) == MAX_MEMBER_COUNT:
            raise UnreadableImageError(f"the archive exceeds the limit of {MAX_MEMBER_COUNT:,} images")
        text = f"{self._display_path}/{name}"
        if has_suffix(name, COMPANION_SUFFIXES):
            self._siblings[text] = location
        if split_suffix(name).suffix:
            self.paths[name] = StoredPath(text, location, self._siblings)

    def add_label(self, name: str, content: bytes) -> None:
        self.labels_by_key[name.removesuffix(_LABEL_SUFFIX)] = content.decode(errors="replace").strip()

    def build_contents(self) -> ContainerContents:
        table = None
        if self.labels_by_key:
            import pandas as pd

            labels = {name: self._find_label(name) for name in self.paths}
            labels = {name: label for name, label in labels.items() if label}
            table = pd.DataFrame({"image": list(labels), "label": list(labels.values())}, dtype=str)
        return ContainerContents(self.paths, table, self.failures)

    def _find_label(self, image_name: str) -> str:
        """Return the label with the stem of ``image_name``, or with its key, which ends at the first dot."""
        directory, separator, base_name = image_name.rpartition("/")
        key = directory + separator + base_name.partition(".")[0]
        return self.labels_by_key.get(split_suffix(image_name).stem) or self.labels_by_key.get(key, "")


def list_archive(file: StoredFile, path: Path) -> ContainerContents:
    """List the images and the labels in the tar or zip ``file``, whose path is ``path``."""
    collector = _MemberCollector(path)
    if has_suffix(path.name, TAR_SUFFIXES):
        _list_tar(file, collector)
    else:
        _list_zip(file, collector)
    return collector.build_contents()


def _list_zip(file: StoredFile, collector: _MemberCollector) -> None:
    with file.open_stream() as stream, zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
    for entry in entries:
        name = _normalize_name(entry.filename.replace("\\", "/"))
        if entry.is_dir() or not is_visible(name):
            continue
        if _is_image_or_companion(name):
            collector.add_file(name, _ZipMember(file, entry))
        elif name.endswith(_LABEL_SUFFIX) and entry.file_size <= _MAX_LABEL_BYTES:
            collector.add_label(name, _ZipMember(file, entry).read_bytes())


def _list_tar(file: StoredFile, collector: _MemberCollector) -> None:
    with file.open_stream() as stream:
        is_compressed = _open_tar_stream(stream) is not stream
        tar_stream = io.BytesIO(_get_decompressed_tar(file)) if is_compressed else stream
        link_targets = {}
        for member in _iterate_tar_members(tar_stream, collector.failures):
            name = _normalize_name(member.name)
            if member.isdir() or not is_visible(name):
                continue
            if not _is_image_or_companion(name):
                if name.endswith(_LABEL_SUFFIX) and member.size <= _MAX_LABEL_BYTES:
                    tar_stream.seek(member.offset_data)
                    collector.add_label(name, tar_stream.read(member.size))
            elif member.islnk() or member.issym():
                directory = posixpath.dirname(name) if member.issym() else ""
                link_targets[name] = _normalize_name(posixpath.join(directory, member.linkname))
            elif member.isreg() and not member.issparse():
                collector.add_file(name, _TarMember(file, is_compressed, member.offset_data, member.size))
            else:
                collector.failures[name] = "the archive member is a sparse or special file"
    for name, target_name in link_targets.items():
        if isinstance(target_path := collector.paths.get(target_name), StoredPath):
            collector.add_file(name, target_path.location)
        elif split_suffix(name).suffix:
            collector.failures[name] = "the archive member is a link, and its target is not an image in the archive"


def _iterate_tar_members(stream: IO[bytes], failures: dict[str, str]) -> Iterator[tarfile.TarInfo]:
    """Yield the members of an uncompressed tar, and add an entry to ``failures`` if the archive ends prematurely."""
    stream.seek(0)
    with tarfile.open(fileobj=stream, mode="r:") as archive, suppress(tarfile.ReadError):
        while member := archive.next():
            # The archive would retain every member.
            cast(Any, archive).members.clear()
            yield member
    # `tarfile` stops without an error at a truncated or invalid header. A complete archive continues with zeros.
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        failures[""] = "the archive is truncated or corrupt, so its last members are missing"


def _open_tar_stream(stream: IO[bytes]) -> Any:
    """Return a stream that decompresses the tar file ``stream``, or ``stream`` if it is not compressed."""
    try:
        return tarfile.open(fileobj=stream).fileobj
    except tarfile.ReadError as error:
        raise UnreadableImageError("not a tar file, or its first header is truncated or corrupt") from error


def _get_decompressed_tar(file: StoredFile) -> bytes:
    """Return the content of a compressed tar ``file``, which has no random access."""

    def decompress_file() -> bytes:
        content = io.BytesIO()
        with file.open_stream() as stream, _open_tar_stream(stream) as tar_stream:
            tar_stream.seek(0)
            while content.write(tar_stream.read(_DECOMPRESSION_STEP_BYTES)):
                check_size(content.tell(), MAX_BLOCK_BYTES, "the content of the compressed tar file")
        return content.getvalue()

    return get_block(file, decompress_file, len)


def _is_image_or_companion(name: str) -> bool:
    return bool(split_suffix(name).suffix) or has_suffix(name, COMPANION_SUFFIXES)


def _normalize_name(member_name: str) -> str:
    return escape_invalid_utf8(posixpath.normpath(member_name).lstrip("/"))
