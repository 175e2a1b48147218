"""Merging of ONNX models that were traced at different image shapes. This module requires the onnx extra."""

import copy
import hashlib

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, compose, helper, numpy_helper

from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.functional.color import INTEGER_LUMA_WEIGHTS
from torchsig.model.preprocess import Preprocess

type ImageShape = tuple[int, int]

# The shape key `height * _HEIGHT_MULTIPLIER + width` has the same order as the tuple `(height, width)`.
_HEIGHT_MULTIPLIER = 1 << 32
# The sum of `INTEGER_LUMA_WEIGHTS`.
_LUMA_SCALE = 1000


class _ConstantPool:
    """Initializers named by their content hash, so that the file stores each value once for all subgraphs."""

    def __init__(self) -> None:
        self.tensors: dict[str, TensorProto] = {}

    def add_constant(self, values: ArrayLike) -> str:
        """Store ``values`` unless an equal constant exists, and return the initializer name."""
        tensor = numpy_helper.from_array(np.asarray(values))
        tensor.name = hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]
        return self.tensors.setdefault(tensor.name, tensor).name


def merge_shape_models(shape_models: dict[ImageShape, ModelProto], preprocess: Preprocess) -> ModelProto:
    """Return a model that dispatches on its input's shape to the graphs of ``shape_models``, which is sorted by shape.

    Each shape requires a separate trace, because sampling grids are constants that depend on the shape.
    """
    shapes = list(shape_models)
    constants = _ConstantPool()
    # Maps each input of a traced graph to the value in the merged graph that is bound to the input.
    input_sources = {"images": "pixels"}
    if preprocess.regions:
        input_sources["mask"] = "mask"
    dispatch_graph = _build_dispatch_graph(shapes, shape_models, input_sources, constants)

    if preprocess.channels == GRAY_CHANNEL_NAMES:
        nodes = _build_gray_conversion(constants)
    else:
        nodes = [helper.make_node("Identity", ["images"], ["pixels"])]
    if len(shapes) > 1:
        key_coefficients = constants.add_constant([_HEIGHT_MULTIPLIER, 1])
        nodes.append(helper.make_node("Shape", ["images"], ["image_shape"], start=2))
        nodes.append(helper.make_node("MatMul", ["image_shape", key_coefficients], ["shape_key"]))
    nodes.extend(dispatch_graph.node)
    dispatch_output = dispatch_graph.output[0]
    nodes.append(helper.make_node("Identity", [dispatch_output.name], ["probabilities"]))

    first_shape = shapes[0]
    model = copy.deepcopy(shape_models[first_shape])
    inputs = _declare_inputs(preprocess, shapes)
    initializers = list(constants.tensors.values())
    model.graph.CopyFrom(helper.make_graph(nodes, "torchsig", inputs, model.graph.output, initializers))
    return model


def _build_dispatch_graph(
    shapes: list[ImageShape],
    shape_models: dict[ImageShape, ModelProto],
    input_sources: dict[str, str],
    constants: _ConstantPool,
) -> GraphProto:
    """Return a binary search tree of ``If`` nodes over the sorted ``shapes``, whose leaves are the traced graphs."""
    prefix = f"{shapes[0]}-{shapes[-1]}/"
    output_name = prefix + "probabilities"
    if len(shapes) == 1:
        (shape,) = shapes
        nodes = _build_leaf_nodes(shape_models[shape], shape, prefix, input_sources, constants)
    else:
        pivot_index = len(shapes) // 2
        lower_graph = _build_dispatch_graph(shapes[:pivot_index], shape_models, input_sources, constants)
        upper_graph = _build_dispatch_graph(shapes[pivot_index:], shape_models, input_sources, constants)
        pivot_height, pivot_width = shapes[pivot_index]
        pivot_key = constants.add_constant(pivot_height * _HEIGHT_MULTIPLIER + pivot_width)
        condition_name = prefix + "is_below_pivot"
        nodes = [
            helper.make_node("Less", ["shape_key", pivot_key], [condition_name]),
            helper.make_node("If", [condition_name], [output_name], then_branch=lower_graph, else_branch=upper_graph),
        ]
    return helper.make_graph(nodes, prefix, [], [helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None)])


def _build_leaf_nodes(
    model: ModelProto, shape: ImageShape, prefix: str, input_sources: dict[str, str], constants: _ConstantPool
) -> list[NodeProto]:
    """Return the nodes of ``model`` with ``prefix`` on their names, and move its initializers to ``constants``."""
    graph = compose.add_prefix_graph(model.graph, prefix)
    constant_names = {
        tensor.name: constants.add_constant(numpy_helper.to_array(tensor)) for tensor in graph.initializer
    }
    for node in graph.node:
        node.input[:] = [constant_names.get(name, name) for name in node.input]
    # Expand asserts the shape: it is the identity for `shape`, and fails for any other.
    shape_name = constants.add_constant(shape)
    shape_checks = [
        helper.make_node("Expand", [source, shape_name], [prefix + name]) for name, source in input_sources.items()
    ]
    return [*shape_checks, *graph.node]


def _build_gray_conversion(constants: _ConstantPool) -> list[NodeProto]:
    """Return nodes that convert gray or RGB ``images`` to single-channel ``pixels``."""
    # For C channels, the weights are [C // 2 : C // 2 + C]: a weight of 1 for gray, and the luma weights for RGB.
    weight_table = np.array([_LUMA_SCALE, *INTEGER_LUMA_WEIGHTS], np.float32).reshape(-1, 1, 1) / _LUMA_SCALE
    return [
        helper.make_node("Shape", ["images"], ["channel_count"], start=1, end=2),
        helper.make_node("Div", ["channel_count", constants.add_constant([2])], ["slice_start"]),
        helper.make_node("Add", ["slice_start", "channel_count"], ["slice_end"]),
        helper.make_node("Slice", [constants.add_constant(weight_table), "slice_start", "slice_end"], ["luma_weights"]),
        helper.make_node("Mul", ["images", "luma_weights"], ["weighted_channels"]),
        helper.make_node("ReduceSum", ["weighted_channels", constants.add_constant([1])], ["pixels"]),
    ]


def _declare_inputs(preprocess: Preprocess, shapes: list[ImageShape]) -> list[ValueInfoProto]:
    is_gray = preprocess.channels == GRAY_CHANNEL_NAMES
    channel_dimension = "channels" if is_gray else len(preprocess.channels or RGB_CHANNEL_NAMES)
    spatial_dimensions = shapes[0] if len(shapes) == 1 else ("height", "width")
    inputs = [
        helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", channel_dimension, *spatial_dimensions])
    ]
    if preprocess.regions:
        inputs.append(helper.make_tensor_value_info("mask", TensorProto.FLOAT, ["batch", 1, *spatial_dimensions]))
    return inputs
