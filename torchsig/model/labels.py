"""Conversion of class names, which are stored as strings, back to the type of the training labels."""

from typing import Literal, get_args

from torchsig.errors import InputError

LabelType = Literal["str", "int", "float", "bool"]

LABEL_TYPES: dict[LabelType, type] = {"str": str, "int": int, "float": float, "bool": bool}
_BOOLEAN_LABELS = {"False": False, "True": True}


def check_label_type(label_type: str) -> None:
    """Raise ``InputError`` unless ``label_type`` is a ``LabelType``."""
    if label_type not in get_args(LabelType):
        raise InputError(f"label_type must be one of {', '.join(get_args(LabelType))}, got {label_type!r}.")


def parse_label(class_name: str, label_type: LabelType) -> str | int | float | bool:
    """Return the label of type ``label_type`` that ``class_name`` encodes, such as ``2.5`` for ``"2.5"``."""
    check_label_type(label_type)
    if label_type == "str":
        return class_name
    try:
        if label_type == "bool":
            return _BOOLEAN_LABELS[class_name]
        return int(class_name) if label_type == "int" else float(class_name)
    except (KeyError, ValueError) as error:
        raise InputError(f"The class name {class_name!r} cannot be parsed with label_type={label_type!r}.") from error
