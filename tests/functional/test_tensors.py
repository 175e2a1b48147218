"""Matrix products under TF32."""

import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from torchsig.functional import tensors


def round_to_tf32(values):
    """Round float32 ``values`` to 11 significant bits, with a straight-through gradient."""
    rounded_values = ((values.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(values.dtype)
    return values + (rounded_values - values).detach()


class SimulatedTF32Mode(TorchFunctionMode):
    """Rounds the operands of matrix products to TF32, as a GPU's tensor cores do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if "matmul" in function.__name__:
            args = [round_to_tf32(operand) for operand in args]
        return function(*args, **(kwargs or {}))


def test_exact_matmul_preserves_float32_precision_under_tf32(monkeypatch):
    left = torch.randn(2, 9, 50, requires_grad=True)
    right = torch.randn(50, 7, requires_grad=True)
    expected = (left.double() @ right.double()).float()
    monkeypatch.setattr(tensors, "_is_tf32_enabled", lambda device_type: True)
    with SimulatedTF32Mode():
        tf32_product = left @ right
        actual = tensors.compute_exact_matmul(left, right)
    assert (tf32_product - expected).abs().max() > 1e-3
    assert_close(actual, expected, rtol=0, atol=2e-5)

    actual_gradients = torch.autograd.grad(actual.sum(), (left, right))
    expected_gradients = torch.autograd.grad(expected.sum(), (left, right))
    assert_close(actual_gradients, expected_gradients, rtol=0, atol=1e-2)
    assert_close(torch.func.vmap(tensors.compute_exact_matmul, (0, None))(left, right), expected)


def test_tf32_compensation_applies_only_to_cuda_with_tf32_enabled(tf32):
    assert tensors._is_tf32_enabled("cuda") == tf32
    assert not tensors._is_tf32_enabled("cpu")
