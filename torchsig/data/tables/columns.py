"""The standard column names of label tables, each tuple in order of priority, and predicates on column names."""

import re

IMAGE_COLUMNS = (
    *("image", "image_id", "image_name", "image_path", "image_file", "image_filename", "isic_id"),
    *("img", "img_id", "img_name", "img_path", "file", "file_id", "file_name", "file_path", "fname", "path"),
    *("photo", "picture"),
)
# These columns often contain row numbers, so they are tried after IMAGE_COLUMNS.
FALLBACK_IMAGE_COLUMNS = ("id", "name")

LABEL_COLUMNS = (
    *("label", "labels", "class", "class_name", "label_name", "dx", "diagnosis", "diagnostic", "category", "target"),
    *("class_label", "class_id", "label_id", "ground_truth", "choice"),
)
# These names can also be classes of a one-hot table, so they are tried after one-hot detection.
FALLBACK_LABEL_COLUMNS = (
    *("tumour", "tumor", "disease", "pathology"),
    *("species", "breed", "grade", "subtype", "type", "y"),
)

SPLIT_COLUMNS = ("split", "data_split", "subset", "set", "partition", "phase", "usage", "dataset")

ID_SUFFIXES = ("", "id", "uid", "code", "no", "nr", "num", "number")


def _append_id_suffixes(*stems: str) -> tuple[str, ...]:
    return tuple(stem + suffix for stem in stems for suffix in ID_SUFFIXES)


SUBJECT_COLUMNS = _append_id_suffixes("patient", "subject", "participant", "case")
SPECIMEN_COLUMNS = _append_id_suffixes("lesion", "slide", "specimen", "group")
GROUP_COLUMNS = SUBJECT_COLUMNS + SPECIMEN_COLUMNS
OBJECT_COLUMNS = (*_append_id_suffixes("object"), "object_index", "number_object_number")

ATTRIBUTE_WORDS = (
    *("age", "sex", "gender", "male", "female", "left", "right", "site", "localization", "weight", "width", "height"),
    *("size", "magnification", "zoom", "resolution", "scanner", "device", "stain", "hospital", "center", "centre"),
    *("year", "month", "fold", "annotator", "rater", "area", "diameter", "length", "count", "mm", "cm", "um", "px"),
)


def normalize_name(name: str) -> str:
    """Case-fold ``name`` and remove whitespace and punctuation, so that ``Image_ID`` equals ``image id``."""
    return re.sub(r"[\W_]", "", name.casefold())


def tokenize_name(name: str) -> list[str]:
    """Split ``name`` into case-folded words and numbers: ``isTest_2`` becomes ``is``, ``test`` and ``2``."""
    separated_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", separated_name.casefold())


def is_group_column_name(name: str) -> bool:
    """Return whether ``name`` is a standard name for a column of group ids."""
    return normalize_name(name) in GROUP_COLUMNS


def is_attribute_column_name(name: str) -> bool:
    """Return whether ``name`` denotes a subject or acquisition attribute, such as ``age`` or ``scanner``."""
    return any(word in ATTRIBUTE_WORDS for word in tokenize_name(name))
