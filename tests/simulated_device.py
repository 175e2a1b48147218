"""An accelerator that computes on the CPU, and like CUDA rejects an operation that mixes it with CPU tensors."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
_CPU = torch.device("cpu")
_INDEXING_OPERATIONS = ("index", "index_put", "index_put_", "_index_put_impl_")


class DeviceTensor(torch.Tensor):
    """A tensor that reports ``DEVICE``, and stores its values in ``host_values``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host_values.shape, host_values.stride(), dtype=host_values.dtype, device=DEVICE
        )
        tensor.host_values = host_values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError("A DeviceTensor was used outside simulate_device().")


class _DeviceMode(TorchDispatchMode):
    """Runs operations on ``DEVICE``, and counts the multiplications of matrix products on each device."""

    def __init__(self):
        super().__init__()
        self.multiplication_counts = {DEVICE: 0, _CPU: 0}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = operator.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        device = DEVICE if any(tensor.is_meta for tensor in tensors) else _CPU
        if name in _INDEXING_OPERATIONS:
            assert args[0].device == device, f"{name} indexes a CPU tensor with a device tensor"
            tensors = [args[0], *args[2:3]]
        if device == DEVICE and name != "copy_":
            assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), f"{name} mixes devices"
        if name == "mm":
            self.multiplication_counts[device] += args[0].numel() * args[1].shape[1]
        if kwargs.get("device") is not None:
            device, kwargs["device"] = kwargs["device"], _CPU
        host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host_values, (args, kwargs))
        output = operator(*host_args, **host_kwargs)
        if torch.Tag.inplace_view in operator.tags and device == DEVICE:
            return return_and_correct_aliasing(operator, args, kwargs, args[0])
        if name.endswith("_"):
            return args[0]
        return tree_map_only(torch.Tensor, DeviceTensor, output) if device == DEVICE else output


class _DataMode(TorchFunctionMode):
    """Handles the calls that bypass the dispatcher: creating a tensor from Python data, and replacing ``data``."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(args[0].device)
        if function is torch.tensor:
            return torch.tensor(*args, **kwargs | {"device": _CPU}).to(kwargs.get("device", _CPU))
        if function == torch.Tensor.data.__set__ and isinstance(args[0], DeviceTensor):
            args[0].host_values = args[1].host_values
        return function(*args, **kwargs)


@contextmanager
def simulate_device():
    """Make ``DEVICE`` usable in the block, and yield the number of multiplications of ``mm`` by device."""
    with _DataMode(), _DeviceMode() as mode:
        yield mode.multiplication_counts
