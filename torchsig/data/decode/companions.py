"""Finding the files that belong to an image: GDAL's sidecar files, and the other members of an OME file set."""

import io
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from torchsig.data.decode.byte_ranges import ByteRangeReader
from torchsig.data.decode.headers import UnreadableImageError, read_header
from torchsig.data.decode.ome import OmeDocument, OmeImage, parse_ome_xml, validate_file_name
from torchsig.data.decode.tiff_structure import TIFF_SIGNATURES, read_first_description

# A function from the name of a file in the image's directory to its content, or to None if it does not exist.
SiblingReader = Callable[[str], bytes | None]

MASK_SUFFIX = ".msk"
AUXILIARY_METADATA_SUFFIX = ".aux.xml"
WORLD_FILE_SUFFIX = ".tfw"


@dataclass(frozen=True)
class FileSet:
    """The bytes of an image file, with those of its companion files by file name."""

    name: str
    content: bytes
    companions: Mapping[str, bytes]


@dataclass(frozen=True)
class ImageDirectory:
    """Read access to the files in the directory of the image file ``file_name``."""

    file_name: str = ""
    read_file: SiblingReader = lambda _: None

    @classmethod
    def from_source(cls, source: Path | bytes | FileSet) -> ImageDirectory:
        """Return the directory of a path, the companions of a ``FileSet``, or an empty directory for bytes."""
        if isinstance(source, bytes):
            return cls()
        if isinstance(source, FileSet):
            return cls(source.name, source.companions.get)
        return cls(source.name, partial(_read_sibling, source))

    def read_sidecars(self, suffixes: Collection[str] | None = None) -> dict[str, bytes]:
        """Return the content of each existing GDAL sidecar file by its suffix, for ``suffixes`` or else for all."""
        sidecar_names = get_sidecar_names(self.file_name)
        return {
            suffix: content
            for suffix in suffixes or sidecar_names
            if (content := self.read_file(sidecar_names[suffix]))
        }

    def read_ome_member(self, file_name: str) -> bytes:
        """Return the content of a file that the OME metadata names."""
        content = self.read_file(validate_file_name(file_name))
        if content is None:
            raise UnreadableImageError(f"the file is part of an OME file set whose member {file_name} is missing")
        return content


def get_sidecar_names(file_name: str) -> dict[str, str]:
    """Return the name that each GDAL sidecar of the file ``file_name`` would have, by its suffix."""
    stem, _, suffix = file_name.rpartition(".")
    return {
        AUXILIARY_METADATA_SUFFIX: file_name + AUXILIARY_METADATA_SUFFIX,
        MASK_SUFFIX: file_name + MASK_SUFFIX,
        WORLD_FILE_SUFFIX: stem + (WORLD_FILE_SUFFIX.upper() if suffix.isupper() else WORLD_FILE_SUFFIX),
    }


def read_ome_document(stream: BinaryIO) -> OmeDocument | None:
    """Return the OME-XML in the description of a TIFF file, or the OME-XML that is the content of ``stream``."""
    reader = ByteRangeReader(stream)
    is_tiff = read_header(stream).startswith(TIFF_SIGNATURES)
    return parse_ome_xml(read_first_description(reader) if is_tiff else reader.read_bytes(0, reader.size))


def find_ome_set(document: OmeDocument | None, directory: ImageDirectory) -> OmeImage | None:
    """Return the image of the file that contains ``document``, or ``None`` if it does not refer to other files."""
    if document is None or not document.refers_to_other_files:
        return None
    file_uuid = document.uuid
    if metadata_file_name := document.metadata_file_name:
        document = read_ome_document(io.BytesIO(directory.read_ome_member(metadata_file_name)))
        if document is None:
            raise UnreadableImageError(f"the metadata file {metadata_file_name} contains no OME-XML")
    return document.find_image(directory.file_name, file_uuid)


def collect_companions(stream: BinaryIO, directory: ImageDirectory, *, is_channel_file: bool) -> dict[str, bytes]:
    """Return the content of each file in ``directory`` that decoding the TIFF file in ``stream`` reads, by name."""
    companions: dict[str, bytes] = {}

    def read_and_record_file(file_name: str) -> bytes | None:
        if file_name not in companions and (content := directory.read_file(file_name)) is not None:
            companions[file_name] = content
        return companions.get(file_name)

    recording_directory = ImageDirectory(directory.file_name, read_and_record_file)
    recording_directory.read_sidecars()
    ome_image = find_ome_set(read_ome_document(stream), recording_directory)
    if ome_image is not None and not is_channel_file:
        for plane in ome_image.planes:
            if plane.file_name != ome_image.own_file_name:
                recording_directory.read_ome_member(plane.file_name)
    return companions


def _read_sibling(path: Path, file_name: str) -> bytes | None:
    sibling_path = path.with_name(file_name)
    return sibling_path.read_bytes() if sibling_path.is_file() else None
