"""Support for symbolic image sizes under ``torch.compile``, for transforms whose constants depend on the size.

Tracing such a transform specializes the graph, so each new size would recompile it. Once the compiler treats the size
as dynamic, the transform becomes one operator that runs eagerly, and the rest of the user's model is compiled.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsig.functional.primitives.bases import specialize_value
from torchsig.functional.primitives.operators import OPERATOR_LIBRARY
from torchsig.functional.tensors import get_float_dtype
from torchsig.internals import assume_constant_result, enable_autograd_in_operator, replace_module_state


class _Transform(NamedTuple):
    """The arguments of a call that an operator's schema cannot express."""

    function: Callable[..., Tensor]
    options: dict[str, Any]
    module_reference: weakref.ref[nn.Module] | None
    # The operator's tensors are the positional arguments, the keyword arguments, and the parameters and buffers.
    keywords: tuple[str, ...]
    state_names: tuple[str, ...]


# Each trace appends one element, and the graph stores its index.
_transforms: list[_Transform] = []


def has_dynamic_size(images: Tensor) -> bool:
    """Return whether ``torch.compile`` is tracing ``images`` ``(..., H, W)`` with a symbolic H or W."""
    if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    # The tracer has already imported this module. A top-level import would load SymPy for eager calls too.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not (has_static_value(images.shape[-2]) and has_static_value(images.shape[-1]))


def run_size_specific(
    function: Callable[..., Tensor],
    output_shape: Sequence[int],
    images: Tensor,
    *tensors: Tensor,
    module: nn.Module | None = None,
    **options: Any,
) -> Tensor:
    """Return ``function(images, *tensors, **options)``, as a single operator if ``has_dynamic_size(images)``.

    Args:
        function: A deterministic function or method without free variables. The backward pass calls it again.
        output_shape: The shape of the result, which must have the dtype ``get_float_dtype(images)``.
        images: ``(..., H, W)``.
        *tensors: The other positional arguments.
        module: If ``function`` is a method, its ``self`` argument.
        **options: The keyword arguments, each a tensor or a constant.
    """
    if not has_dynamic_size(images):
        if module is None:
            return function(images, *tensors, **options)
        return function(module, images, *tensors, **options)
    state = {} if module is None else dict(chain(module.named_parameters(), module.named_buffers()))
    keyword_tensors = {name: option for name, option in options.items() if isinstance(option, Tensor)}
    constants = {name: specialize_value(option) for name, option in options.items() if name not in keyword_tensors}
    # Calling `id` makes the compiler guard on the identity of `module`, whose options it does not trace.
    module_id = None if module is None else id(module)
    transform_index = _register_transform(function, constants, module, module_id, tuple(keyword_tensors), tuple(state))
    inputs = [images, *tensors, *keyword_tensors.values(), *state.values()]
    output: Tensor = torch.ops.torchsig.run_transform(inputs, transform_index, list(output_shape))
    return output


@assume_constant_result
def _register_transform(
    function: Callable[..., Tensor],
    options: dict[str, Any],
    module: nn.Module | None,
    _module_id: int | None,
    keywords: tuple[str, ...],
    state_names: tuple[str, ...],
) -> int:
    module_reference = None if module is None else weakref.ref(module)
    _transforms.append(_Transform(function, options, module_reference, keywords, state_names))
    return len(_transforms) - 1


def _call_transform(tensors: list[Tensor], transform_index: int) -> Tensor:
    function, constants, module_reference, keywords, state_names = _transforms[transform_index]
    state_start = len(tensors) - len(state_names)
    keyword_start = state_start - len(keywords)
    arguments = tensors[:keyword_start]
    options = constants | dict(zip(keywords, tensors[keyword_start:state_start], strict=True))
    if module_reference is None:
        return function(*arguments, **options)
    module = module_reference()
    assert module is not None
    with replace_module_state(module, dict(zip(state_names, tensors[state_start:], strict=True))):
        return function(module, *arguments, **options)


def _run_transform(tensors: list[Tensor], transform_index: int, output_shape: list[int]) -> Tensor:
    with torch.no_grad():
        return _call_transform(tensors, transform_index).contiguous()


def _create_fake_output(tensors: list[Tensor], transform_index: int, output_shape: list[int]) -> Tensor:
    return tensors[0].new_empty(output_shape, dtype=get_float_dtype(tensors[0]))


def _compute_transform_gradients(
    grad_output: Tensor, tensors: list[Tensor], transform_index: int, input_indices: list[int]
) -> list[Tensor]:
    with enable_autograd_in_operator():
        leaves = [tensor.detach() for tensor in tensors]
        inputs = [leaves[index].requires_grad_() for index in input_indices]
        output = _call_transform(leaves, transform_index)
        gradients = torch.autograd.grad(output, inputs, grad_output, materialize_grads=True)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _create_fake_gradients(
    grad_output: Tensor, tensors: list[Tensor], transform_index: int, input_indices: list[int]
) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in input_indices]


def _save_inputs(ctx: Any, inputs: tuple[list[Tensor], int, list[int]], output: Tensor) -> None:
    tensors, ctx.transform_index, _output_shape = inputs
    ctx.input_indices = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.save_for_backward(*tensors)


def _run_backward(ctx: Any, grad_output: Tensor) -> tuple[list[Tensor | None], None, None]:
    tensors = list(ctx.saved_tensors)
    gradients = torch.ops.torchsig.compute_transform_gradients(
        grad_output, tensors, ctx.transform_index, ctx.input_indices
    )
    gradients_by_index = dict(zip(ctx.input_indices, gradients, strict=True))
    return [gradients_by_index.get(index) for index in range(len(tensors))], None, None


def _define_operator(name: str, implementation: Callable[..., Any], fake_implementation: Callable[..., Any]) -> None:
    schema = torch.library.infer_schema(implementation, mutates_args=(), op_name=name)
    # A CUDA graph cannot capture the upload of the constants for a new size.
    OPERATOR_LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    OPERATOR_LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchsig::{name}", fake_implementation, lib=OPERATOR_LIBRARY)


_define_operator("run_transform", _run_transform, _create_fake_output)
_define_operator("compute_transform_gradients", _compute_transform_gradients, _create_fake_gradients)
torch.library.register_autograd(
    "torchsig::run_transform", _run_backward, setup_context=_save_inputs, lib=OPERATOR_LIBRARY
)
