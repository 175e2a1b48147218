"""Joining files that each contain one channel into a multichannel image, by a name pattern or OME metadata."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchsig.data.decode import UnreadableImageError, find_channel_files
from torchsig.data.files import ImageFile, split_suffix
from torchsig.errors import InputError
from torchsig.option_names import format_option

_SEPARATORS = "_-. /"
_DIGIT_REMOVAL = str.maketrans("", "", "0123456789")
_MAX_NAME_PATTERN_COUNT = 64


class _ChannelFile(NamedTuple):
    """A file, and the match of the channel pattern in its name."""

    file: ImageFile
    match: re.Match[str]


def join_channels(files: Sequence[ImageFile], pattern: str | None) -> list[ImageFile]:
    """Merge the ``files`` whose names differ only in the channel name that the regular expression ``pattern`` captures.

    The channel name is the capture group ``channel``, otherwise the last group, otherwise the entire match. A merged
    image has the name of its files with the match removed. A file that does not match remains a separate image.
    Without a ``pattern``, the files of each OME file set are merged under the name of the first that is listed.
    """
    if pattern is None:
        return _join_ome_sets(files)
    try:
        regex = re.compile(pattern)
    except re.error as error:
        option = format_option("data.channel_pattern", pattern)
        raise InputError(f"{option} is not a regular expression: {error}.") from error
    channel_group = regex.groupindex.get("channel", regex.groups)
    file_groups = _group_channel_files(files, regex, channel_group)
    reference_files = [next(iter(file_group.values())) for file_group in file_groups]
    image_names = _derive_image_names([reference.match for reference in reference_files], channel_group)

    # A merged image replaces its earliest file in the list, and the other channel files are removed.
    replacements: dict[str, ImageFile | None] = {}
    for image_name, file_group, reference in zip(image_names, file_groups, reference_files, strict=True):
        channel_names = sorted(file_group, key=_get_natural_sort_key)
        channel_paths = {channel: file_group[channel].file.path for channel in channel_names}
        root_directory = reference.file.path.as_posix().removesuffix(reference.file.name)
        for channel_file in file_group.values():
            replacements[channel_file.file.name] = None
        replacements[reference.file.name] = ImageFile(
            image_name, Path(root_directory, image_name), channel_files=channel_paths, listing=reference.file.listing
        )
    images = [replacements.get(file.name, file) for file in files]
    return [image for image in images if image is not None]


def resolve_image_file(path: Path, pattern: str | None) -> ImageFile:
    """Return the image at ``path``, joined with the other channel files in its directory if ``pattern`` matches."""
    if pattern:
        sibling_paths = sorted(path.parent.glob(f"*{path.suffix}"))
        for image in join_channels([ImageFile(sibling.name, sibling) for sibling in sibling_paths], pattern):
            if image.channel_files and path in image.channel_files.values():
                return image
    return ImageFile(path.name, path)


def _join_ome_sets(files: Sequence[ImageFile]) -> list[ImageFile]:
    """Merge the files of each OME file set.

    Opening every file would delay a large job. Files are grouped by their name without digits, and a group is skipped
    if its first file is not part of a set. After ``_MAX_NAME_PATTERN_COUNT`` groups, the remaining files of a
    directory form one group. The header of a file with ``.ome.`` in its name is always read.
    """
    images = []
    primary_paths_by_member: dict[Path, Path] = {}
    has_sets_by_directory: defaultdict[str, dict[str, bool]] = defaultdict(dict)
    for file in files:
        lowercase_name = file.name.lower()
        if not lowercase_name.endswith((".tif", ".tiff")) or file.array is not None or file.channel_files:
            images.append(file)
            continue
        if primary_paths_by_member.get(file.path, file.path) != file.path:
            continue
        directory, _, base_name = file.name.rpartition("/")
        has_sets_by_pattern = has_sets_by_directory[directory]
        pattern = base_name.translate(_DIGIT_REMOVAL)
        if pattern not in has_sets_by_pattern and len(has_sets_by_pattern) >= _MAX_NAME_PATTERN_COUNT:
            pattern = ""
        channel_files = None
        if has_sets_by_pattern.get(pattern, True) or ".ome." in lowercase_name:
            # An unreadable file is reported when it is decoded.
            with suppress(UnreadableImageError):
                channel_files = find_channel_files(file.path)
            has_sets_by_pattern.setdefault(pattern, bool(channel_files))
        if channel_files:
            primary_paths_by_member |= dict.fromkeys(channel_files.values(), file.path)
        images.append(replace(file, channel_files=channel_files) if channel_files else file)
    return images


def _group_channel_files(
    files: Sequence[ImageFile], regex: re.Pattern[str], channel_group: int
) -> list[dict[str, _ChannelFile]]:
    """Return a mapping from channel name to file for each set of files that differ only in ``channel_group``."""
    file_groups: defaultdict[tuple[str, str], dict[str, _ChannelFile]] = defaultdict(dict)
    for file in files:
        if file.array is not None:
            continue
        matches = [match for match in regex.finditer(file.name) if match[channel_group]]
        if matches:
            # The last match is used, because a directory name or a prefix may also match.
            match = matches[-1]
            prefix = file.name[: match.start(channel_group)]
            suffix = file.name[match.end(channel_group) :]
            file_groups[prefix, suffix][match[channel_group]] = _ChannelFile(file, match)
    return list(file_groups.values())


def _derive_image_names(matches: list[re.Match[str]], channel_group: int) -> list[str]:
    """Remove the entire match from each file name, or only ``channel_group`` if names would be empty or collide."""
    image_names = [_remove_match_group(match, 0) for match in matches]
    if all(image_names) and len(set(image_names)) == len(image_names):
        return image_names
    return [_remove_match_group(match, channel_group) or match.string for match in matches]


def _remove_match_group(match: re.Match[str], group_index: int) -> str:
    """Remove a capture group and any redundant separator from a file name. Return ``""`` if the stem becomes empty."""
    stem = split_suffix(match.string).stem
    extension = match.string[len(stem) :]
    prefix = stem[: match.start(group_index)]
    suffix = stem[match.end(group_index) :]
    if not suffix:
        prefix = prefix.rstrip(_SEPARATORS)
    elif suffix[0] in _SEPARATORS and (not prefix or prefix[-1] in _SEPARATORS):
        suffix = suffix[1:]
    return prefix + suffix + extension if prefix or suffix else ""


def _get_natural_sort_key(name: str) -> str:
    """Pad the numbers in ``name`` with zeros, so that ``w2`` sorts before ``w10``."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)
