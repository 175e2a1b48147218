"""Export of a classifier to ONNX."""

import copy
import importlib.util
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.channels import RGB_CHANNEL_NAMES
from torchsig.model.classifier import Classifier
from torchsig.model.intensity import IntensityStatistics
from torchsig.model.preprocess import Preprocess
from torchsig.outputs.files import publish_file
from torchsig.outputs.paths import parse_output_file

if TYPE_CHECKING:
    from onnx import ModelProto

PROBABILITY_TOLERANCE = 1e-3
MAX_SHAPE_COUNT = 64
_REQUIRED_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# Tracing uses fewer examples than verification, so that verification also tests the dynamic batch size.
_TRACE_BATCH_SIZE = 2
# One mask radius per example image, in coordinates where the image spans about -1 to 1. The last mask is full.
_EXAMPLE_MASK_RADII = (0.5, 0.9, 2)
_ONNXRUNTIME_ERROR_SEVERITY = 3


def export_onnx(
    classifier: Classifier, path: str | PathLike[str], shapes: Sequence[Sequence[int]] | None = None
) -> None:
    """Write an ONNX model that maps float32 ``images`` ``(N, C, H, W)`` to ``probabilities`` ``(N, K)``.

    ``images`` must be preprocessed as by ``read_image``, with ``uint8`` values divided by 255. ``N`` is dynamic. A
    model that was trained with masks or objects has a second input, ``mask``: float32 ``(N, 1, H, W)``, 1 inside the
    region. The metadata contains the ``classes``, the supported ``shapes``, the ``preprocess`` arguments, and their
    text description, ``preparation``. The file is written only if onnxruntime matches PyTorch within 1e-3 on an example
    batch of each shape.

    Args:
        classifier: The fitted model.
        path: The output file. An existing file with different content is renamed to ``NAME.previous-1.onnx``, or the
            next unused number.
        shapes: The ``(height, width)`` of each input shape to support, before resizing. The default is the shapes of
            the training images. Each distinct resized shape is traced separately, which takes several seconds.
    """
    path = parse_output_file(path, parameter_name="path")
    _check_dependencies()
    # These imports require the optional onnx package.
    import onnx

    from torchsig.onnx_graph import merge_shape_models

    preprocess = classifier.preprocess
    input_shapes = _resolve_input_shapes(preprocess, shapes or classifier.records.get("shapes"))
    classifier = copy.deepcopy(classifier).cpu().float().eval().requires_grad_(False)
    with _use_float32_by_default():
        examples = {shape: _create_example_inputs(preprocess, shape) for shape in input_shapes}
        shape_models = {shape: _trace_classifier(classifier, inputs) for shape, inputs in examples.items()}
        model = merge_shape_models(shape_models, preprocess)
    metadata = {
        "classes": json.dumps(classifier.classes),
        "shapes": json.dumps(input_shapes),
        "preprocess": json.dumps(preprocess.options),
        "preparation": preprocess.summary,
    }
    onnx.helper.set_model_props(model, metadata)
    serialized_model = model.SerializeToString()
    _verify_probabilities(serialized_model, classifier, examples.values())
    with publish_file(path) as temporary_path:
        temporary_path.write_bytes(serialized_model)


def _check_dependencies() -> None:
    missing_packages = [name for name in _REQUIRED_PACKAGES if importlib.util.find_spec(name) is None]
    if missing_packages:
        raise InputError(
            f"ONNX export requires the onnx extra, but these packages are not installed: "
            f"{', '.join(missing_packages)}. In the checkout, run pip install '.[onnx]'."
        )


@contextmanager
def _use_float32_by_default() -> Iterator[None]:
    """Set the default dtype, which the exporter assigns to Python scalars, because ONNX does not promote types."""
    original_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(original_dtype)


def _resolve_input_shapes(preprocess: Preprocess, shapes: Sequence[Sequence[int]] | None) -> list[tuple[int, int]]:
    """Return the distinct shapes after resizing, in sorted order."""
    shapes = shapes or [(preprocess.image_size, preprocess.image_size)]
    for shape in shapes:
        if len(shape) != 2 or min(shape) < 1:
            raise InputError(f"--shapes must list positive [height, width] pairs, as in [[480,640]], got {shape}.")
    input_shapes = sorted({preprocess.shape_for(height, width) for height, width in shapes})
    if len(input_shapes) > MAX_SHAPE_COUNT:
        height, width = input_shapes[0]
        raise InputError(
            f"An ONNX file supports up to {MAX_SHAPE_COUNT} input shapes, got {len(input_shapes):,} after resizing. "
            f"List the required shapes, as in --shapes '[[{height},{width}]]'."
        )
    return input_shapes


def _create_example_inputs(preprocess: Preprocess, shape: tuple[int, int]) -> dict[str, Tensor]:
    """Return three noise images of ``shape``, and three disk masks if ``preprocess.regions`` is set."""
    height, width = shape
    channel_count = len(preprocess.channels or RGB_CHANNEL_NAMES)
    batch_size = len(_EXAMPLE_MASK_RADII)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (batch_size, channel_count, height, width), generator=generator) / 255
    if preprocess.familiar:
        # The brightness must match the training images, because out-of-range images yield uniform probabilities.
        statistics = IntensityStatistics(*preprocess.familiar)
        noise = noise * min(1, statistics.min_brightness + statistics.max_brightness)
    inputs = {"images": preprocess.as_input(noise)}
    if preprocess.regions:
        # The asymmetric coordinate ranges offset the disks from the image center.
        distances = torch.linspace(-0.8, 1, height)[:, None].hypot(torch.linspace(-1, 0.9, width))
        disk_radii = torch.tensor(_EXAMPLE_MASK_RADII).view(batch_size, 1, 1, 1)
        inputs["mask"] = (distances < disk_radii).float()
    return inputs


def _trace_classifier(classifier: Classifier, example_inputs: dict[str, Tensor]) -> ModelProto:
    dynamic_dimensions = {"images": {0: torch.export.Dim("batch")}, "mask": {0: torch.export.Dim.DYNAMIC}}
    with torch.no_grad():
        program = torch.onnx.export(
            classifier,
            tuple(batch[:_TRACE_BATCH_SIZE] for batch in example_inputs.values()),
            input_names=list(example_inputs),
            output_names=["probabilities"],
            dynamic_shapes=tuple(dynamic_dimensions[name] for name in example_inputs),
            dynamo=True,
            # The optimizer removes additions of constants below 1e-8, which guard against division by zero.
            optimize=False,
            verbose=False,
        )
    assert program is not None
    program.model.producer_name = "torchsig"
    for node in program.model.graph.all_nodes():
        # The metadata contains stack traces, which contain local file paths.
        node.metadata_props.clear()
    return program.model_proto


def _verify_probabilities(
    serialized_model: bytes, classifier: Classifier, examples: Iterable[dict[str, Tensor]]
) -> None:
    """Raise ``InputError`` unless onnxruntime reproduces the output of ``classifier`` for all ``examples``."""
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    # onnxruntime warns about every node that it cannot constant-fold.
    session_options.log_severity_level = _ONNXRUNTIME_ERROR_SEVERITY
    session = onnxruntime.InferenceSession(serialized_model, session_options, providers=["CPUExecutionProvider"])
    for inputs in examples:
        (probabilities,) = session.run(None, {name: batch.numpy() for name, batch in inputs.items()})
        max_error = float((torch.from_numpy(probabilities) - classifier(**inputs)).abs().max())
        # The negated comparison also rejects NaN.
        if not max_error <= PROBABILITY_TOLERANCE:
            raise InputError(
                f"onnxruntime's probabilities differ from PyTorch's by {max_error:.2g}, which exceeds the tolerance "
                f"of {PROBABILITY_TOLERANCE}. No file was written."
            )
