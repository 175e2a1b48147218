"""Checkpoint files, which store a classifier as tensors and plain data, so that loading runs no code from the file."""

import io
import pickle
import zipfile
import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from torchsig.errors import InputError
from torchsig.model.classifier import Classifier
from torchsig.model.migration import deserialize_legacy_module, format_1, match_legacy_defaults, restore_truncated_roots
from torchsig.model.serialization import deserialize_module, get_module_config, serialize_module
from torchsig.outputs.files import publish_file
from torchsig.outputs.paths import parse_output_file

FORMAT_VERSION = 3
# All of torchsig's data is stored under this key, so that a Lightning checkpoint can contain it too.
CHECKPOINT_KEY = "torchsig"
# The MS-DOS file attribute that marks a ZIP entry as a directory.
_DIRECTORY_ATTRIBUTE = 0x10


def save(classifier: Classifier, path: str | PathLike[str], **records: Any) -> None:
    """Write ``classifier`` to a checkpoint file atomically.

    Args:
        classifier: The classifier to serialize.
        path: The output file. An existing file with different contents is renamed to ``NAME.previous-1.ckpt``, and so
            on.
        **records: Tensors or plain data to store with the model, restored as ``Classifier.records``.
    """
    with publish_file(parse_output_file(path, parameter_name="path")) as temporary_path:
        write_checkpoint({CHECKPOINT_KEY: pack_classifier(classifier, **records)}, temporary_path)


def load(path: str | PathLike[str]) -> Classifier:
    """Load a trained model from a checkpoint of this or an earlier release, without network access.

    Args:
        path: A local checkpoint file.

    Returns:
        The ``Classifier``, on the CPU and in eval mode.
    """
    return unpack_classifier(read_checkpoint(Path(path).expanduser()), path)


def read_records(path: Path) -> dict[str, Any]:
    """Return the ``records`` of the checkpoint at ``path``, without building its model."""
    payload = read_checkpoint(path).get(CHECKPOINT_KEY, {})
    return dict(payload.get("records", {}))


def pack_classifier(classifier: Classifier, **records: Any) -> dict[str, Any]:
    """Return the value that a checkpoint of ``classifier`` stores under ``CHECKPOINT_KEY``."""
    return {
        "format_version": FORMAT_VERSION,
        "model": serialize_module(classifier),
        "state": {key: tensor.cpu() for key, tensor in classifier.state_dict().items()},
        "records": classifier.records | records,
    }


def unpack_classifier(contents: dict[str, Any], path: object = "The file") -> Classifier:
    """Rebuild the classifier and its records from a checkpoint's ``contents``. Error messages name ``path``."""
    payload = contents.get(CHECKPOINT_KEY)
    if not isinstance(payload, dict) or not isinstance(payload.get("format_version"), int):
        raise InputError(f"{path} is not a torchsig checkpoint.")
    format_version = payload["format_version"]
    check_format_version(format_version, FORMAT_VERSION, path)
    deserialize_fn = deserialize_module if format_version == FORMAT_VERSION else deserialize_legacy_module
    try:
        classifier = deserialize_fn(payload["model"])
        if not isinstance(classifier, Classifier):
            raise TypeError(f"expected a Classifier, got {type(classifier).__name__}.")
        state = format_1.migrate_state(classifier, payload["state"]) if format_version == 1 else payload["state"]
        classifier.load_state_dict(state)
        if format_version <= 2:
            restore_truncated_roots(classifier)
        classifier.records = dict(payload["records"])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path} contains an invalid model description or state: {error}") from error
    return classifier.eval()


def has_same_recipe(requested_module: Any, loaded_module: Any) -> bool:
    """Return whether ``loaded_module``, a module or a list, has the classes and options of ``requested_module``.

    A requested ``channels=None`` matches any channels. Stored compositions are not compared.
    """
    return _matches_config(get_module_config(requested_module), get_module_config(loaded_module))


def _matches_config(requested_module: Any, loaded_module: Any) -> bool:
    if isinstance(requested_module, list) and isinstance(loaded_module, list):
        return len(requested_module) == len(loaded_module) and all(
            map(_matches_config, requested_module, loaded_module, strict=True)
        )
    if not isinstance(requested_module, dict) or not isinstance(loaded_module, dict):
        return bool(requested_module == loaded_module)
    if requested_module["class"] == "HybridDescriptor" and loaded_module["class"] == "PooledDescriptor":
        # The HybridDescriptor of a format 1 checkpoint loads as a PooledDescriptor.
        return format_1.describe_hybrid_descriptor(requested_module["options"]) == loaded_module
    if requested_module["class"] != loaded_module["class"]:
        return False
    for option_name, requested_value in match_legacy_defaults(requested_module, loaded_module)["options"].items():
        is_wildcard = option_name == "value_ranges" or (option_name == "channels" and requested_value is None)
        if not is_wildcard and not _matches_config(requested_value, loaded_module["options"].get(option_name)):
            return False
    return True


def check_format_version(version: int, max_version: int, path: object) -> None:
    """Raise ``InputError`` if the format ``version`` of the file at ``path`` is above ``max_version``."""
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, but this release supports up to {max_version}. Upgrade torchsig."
        )


def write_checkpoint(contents: dict[str, Any], path: Path) -> None:
    """Write ``contents`` to ``path`` with ``torch.save``."""
    # When torch writes a file itself, its error for a full disk does not state that cause.
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    path.write_bytes(buffer.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Verify the checksums of the local file ``path``, and load the file with ``weights_only=True``."""
    if not path.is_file():
        model_path = path / "model.ckpt"
        suggestion = f" Did you mean {model_path}?" if model_path.is_file() else ""
        raise InputError(f"No checkpoint file at {path}.{suggestion}")
    try:
        _verify_archive(path)
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} contains objects other than tensors and primitive types.") from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError) as error:
        raise InputError(f"{path} is corrupt or is not a checkpoint.") from error
    return contents if isinstance(contents, dict) else {}


def _verify_archive(path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        # No checksum covers the directory attribute, and torch reads arbitrary values for an entry with that attribute.
        has_directory = any(entry.external_attr & _DIRECTORY_ATTRIBUTE for entry in archive.infolist())
        if has_directory or archive.testzip() is not None:
            raise zipfile.BadZipFile
