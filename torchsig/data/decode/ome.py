"""Parsing OME-XML for channel names, and for the location of planes in a set of several files.

tifffile's own reader of file sets opens any path that the metadata names, and cannot read a set from memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from tifffile.tifffile import SU2UM

from torchsig.data.decode.headers import UnreadableImageError
from torchsig.data.decode.pixel_size import METERS_PER_MICROMETER

_MAX_PLANE_COUNT = 1 << 16


class OmePlane(NamedTuple):
    """The page that stores one channel. ``position`` is the z index and the time index."""

    channel_index: int
    position: tuple[int, int]
    file_name: str
    page_index: int


class OmeImage(NamedTuple):
    """An image whose ``planes`` may lie in several files. ``own_file_name`` is the XML's name of the opened file."""

    planes: list[OmePlane]
    own_file_name: str
    channel_names: list[str]
    pixel_size: tuple[float, float] | None


@dataclass(frozen=True)
class OmeDocument:
    """The OME-XML of a TIFF file or of a companion file."""

    root: Element

    @property
    def uuid(self) -> str | None:
        """The identifier of the file that contains the document."""
        return self.root.get("UUID")

    @property
    def metadata_file_name(self) -> str | None:
        """The name of the file that contains the metadata, if this document only refers to it."""
        element = self.root.find("{*}BinaryOnly")
        return None if element is None else validate_file_name(element.get("MetadataFile", ""))

    @cached_property
    def file_names_by_uuid(self) -> dict[str, str]:
        """The names of all files in which the document locates planes."""
        elements = self.root.iterfind("{*}Image/{*}Pixels/{*}TiffData/{*}UUID")
        return {_get_uuid(element): _get_file_name(element) for element in elements}

    @property
    def refers_to_other_files(self) -> bool:
        """Whether the metadata or any plane is identified as part of another file."""
        return self.metadata_file_name is not None or bool(self.file_names_by_uuid.keys() - {self.uuid})

    def get_channel_names(self, height: int, width: int) -> list[str]:
        """Return the name, which may be empty, of each channel of the first image that has this size."""
        for pixels in self.root.iterfind("{*}Image/{*}Pixels"):
            if _get_size(pixels) == (height, width):
                return _get_channel_names(pixels)
        return []

    def find_image(self, file_name: str, file_uuid: str | None) -> OmeImage:
        """Return the largest image with planes in the file, restricted to the file's z and time position."""
        known_names = set(self.file_names_by_uuid.values())
        if len(known_names) == 1:
            (file_name,) = known_names
        elif file_name not in known_names:
            file_name = self.file_names_by_uuid.get(file_uuid or "", file_name)
        candidates = [
            pixels
            for pixels in self.root.iterfind("{*}Image/{*}Pixels")
            if file_name in map(_get_file_name, pixels.iterfind("{*}TiffData/{*}UUID"))
        ]
        if not candidates:
            raise UnreadableImageError("the OME metadata describes a set of files that does not include this file")
        areas = [math.prod(_get_size(pixels)) for pixels in candidates]
        pixels = candidates[areas.index(max(areas))]
        planes = sorted(_iterate_planes(pixels, file_name))
        positions = {plane.position for plane in planes if plane.file_name == file_name}
        if len(positions) != 1 or areas.count(max(areas)) > 1:
            raise UnreadableImageError(
                "the file is a multi-page stack of slices, frames or scenes; save one of them per file"
            )
        planes = [plane for plane in planes if plane.position in positions]
        channel_count = _get_plane_counts(pixels)["C"]
        if [plane.channel_index for plane in planes] != list(range(channel_count)):
            raise UnreadableImageError(f"the OME metadata locates {len(planes)} planes for {channel_count} channels")
        channel_names = _get_channel_names(pixels)
        if channel_count > 1 and not are_valid_channel_names(channel_names, channel_count):
            channel_names = [f"channel_{index}" for index in range(channel_count)]
        return OmeImage(planes, file_name, channel_names, _get_pixel_size(pixels))


@lru_cache(maxsize=4)
def parse_ome_xml(text: bytes) -> OmeDocument | None:
    """Return the document in ``text``, or ``None`` if ``text`` is not well-formed OME-XML."""
    text = text.rstrip(b"\0 \t\r\n")
    if not text.endswith(b"OME>"):
        return None
    try:
        decoded_text = text.decode()
    except UnicodeDecodeError:
        decoded_text = text.decode("latin-1")
    try:
        return OmeDocument(ElementTree.fromstring(decoded_text))
    except ElementTree.ParseError:
        return None


def are_valid_channel_names(channel_names: list[str], channel_count: int) -> bool:
    """Return whether ``channel_names`` has a unique, non-empty name for each channel."""
    return all(channel_names) and len(set(channel_names)) == len(channel_names) == channel_count


def validate_file_name(file_name: str) -> str:
    """Return ``file_name``. Raise ``UnreadableImageError`` if it has a directory, a drive or a URL scheme."""
    if file_name in ("", "..") or PureWindowsPath(file_name).name != file_name:
        raise UnreadableImageError(f"the OME metadata may name only files in the same directory, got {file_name!r}")
    return file_name


def _get_uuid(element: Element) -> str:
    return (element.text or "").strip() or _get_file_name(element)


def _get_file_name(element: Element) -> str:
    return element.get("FileName", "").removeprefix("./")


def _get_size(pixels: Element) -> tuple[int, int]:
    return int(pixels.get("SizeY", 0)), int(pixels.get("SizeX", 0))


def _get_channel_names(pixels: Element) -> list[str]:
    return [channel.get("Name", "") for channel in pixels.iterfind("{*}Channel")]


def _get_pixel_size(pixels: Element) -> tuple[float, float] | None:
    height = _get_physical_size(pixels, "Y")
    width = _get_physical_size(pixels, "X")
    return (height, width) if height and width else None


def _get_physical_size(pixels: Element, axis: str) -> float:
    """Return the length in meters of a pixel along ``axis``, or 0 if the length is missing or its unit is unknown."""
    unit = pixels.get(f"PhysicalSize{axis}Unit", "µm").lower()
    micrometers: float = float(pixels.get(f"PhysicalSize{axis}", 0)) * SU2UM.get(unit, 0)
    return micrometers * METERS_PER_MICROMETER


def _get_plane_counts(pixels: Element) -> dict[str, int]:
    """Return the number of pages along the axes C, Z and T, from the slowest axis to the fastest."""
    axes = pixels.get("DimensionOrder", "XYCZT").removeprefix("XY")[::-1]
    plane_counts = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in axes}
    channel = pixels.find("{*}Channel")
    if channel is not None:
        plane_counts["C"] //= int(channel.get("SamplesPerPixel", 1))
    return plane_counts


def _iterate_planes(pixels: Element, own_file_name: str) -> Iterator[OmePlane]:
    plane_counts = _get_plane_counts(pixels)
    shape = tuple(plane_counts.values())
    total_count = math.prod(shape)
    if total_count > _MAX_PLANE_COUNT:
        raise UnreadableImageError(f"the OME image has {total_count:,} planes, over the limit of {_MAX_PLANE_COUNT:,}")
    elements_by_start_index = {}
    for element in pixels.iterfind("{*}TiffData"):
        start_coordinates = [int(element.get(f"First{axis}", 0)) for axis in plane_counts]
        elements_by_start_index[int(np.ravel_multi_index(start_coordinates, shape))] = element
    start_indices = sorted(elements_by_start_index)
    for start_index, next_start_index in zip(start_indices, [*start_indices[1:], total_count], strict=True):
        element = elements_by_start_index[start_index]
        uuid_element = element.find("{*}UUID")
        file_name = own_file_name if uuid_element is None else _get_file_name(uuid_element)
        declared_count = int(element.get("PlaneCount", 1 if "IFD" in element.attrib else total_count))
        first_page_index = int(element.get("IFD", 0))
        for offset in range(min(declared_count, next_start_index - start_index)):
            indices = dict(zip(plane_counts, map(int, np.unravel_index(start_index + offset, shape)), strict=True))
            yield OmePlane(indices["C"], (indices["Z"], indices["T"]), file_name, first_page_index + offset)
