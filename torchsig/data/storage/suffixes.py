"""The suffixes of images, and of the files that contain or list images."""

from typing import NamedTuple

READABLE_SUFFIXES = frozenset(
    {"j2k", "jfif", "jp2", "jpe", "jpeg", "jpg"}
    | {"pbm", "pgm", "pnm", "ppm"}
    | {"avif", "bmp", "gif", "npy", "png", "tif", "tiff", "webp"}
)
# Files in these image formats cannot be decoded. Such files are listed, so that each is reported, not skipped.
UNSUPPORTED_SUFFIXES = frozenset(
    {"dcm", "dicom", "mha", "nii", "nrrd"}
    | {"czi", "lif", "lsm", "mrxs", "nd2", "ndpi", "scn", "svs", "vsi"}
    | {"arw", "cr2", "cr3", "dng", "nef", "orf", "raf", "rw2"}
    | {"exr", "fits", "hdr", "heic", "heif", "jxl", "pcx", "psd", "ras", "tga"}
)
IMAGE_SUFFIXES = READABLE_SUFFIXES | UNSUPPORTED_SUFFIXES
TIFF_SUFFIXES = (".tif", ".tiff")
# Decoding a TIFF file may read GDAL's sidecar files, and the other members of an OME file set.
COMPANION_SUFFIXES = (*TIFF_SUFFIXES, ".xml", ".msk", ".tfw", ".ome")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip")
# A container is a file that contains images, and a manifest is a file that lists their paths.
CONTAINER_SUFFIXES = (*ARCHIVE_SUFFIXES, ".parquet")
MANIFEST_SUFFIXES = (".txt", ".csv", ".tsv", ".parquet")


class FileNameParts(NamedTuple):
    """A file name without its image suffix, and that suffix in lowercase without the dot."""

    stem: str
    suffix: str


def split_suffix(file_name: str) -> FileNameParts:
    """Split ``file_name`` at its last dot if the suffix is in ``IMAGE_SUFFIXES``. Otherwise the suffix is empty."""
    stem, dot, suffix = file_name.rpartition(".")
    suffix = suffix.lower()
    if dot and suffix in IMAGE_SUFFIXES:
        return FileNameParts(stem, suffix)
    return FileNameParts(file_name, "")


def has_suffix(file_name: str, suffixes: str | tuple[str, ...]) -> bool:
    """Return whether ``file_name`` ends with one of ``suffixes``, in any letter case."""
    return file_name.lower().endswith(suffixes)
