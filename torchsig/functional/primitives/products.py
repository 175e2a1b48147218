"""Products of a small matrix and a batch of matrices."""

from torch import Tensor

from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.tensors import compute_exact_bmm

# If the left matrix has more elements than this, the product needs the cache blocking of BLAS.
_MAX_KERNEL_ELEMENTS = 1 << 14


def compute_small_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return ``compute_exact_matmul(left, right)`` for ``left`` of shape ``(R, K)`` and ``right`` ``(N, K, C)``."""

    def run_reference(batch: Tensor) -> Tensor:
        return compute_exact_bmm(left.expand(batch.shape[0], -1, -1), batch)

    if left.numel() > _MAX_KERNEL_ELEMENTS:
        return run_reference(right)
    return dispatch_kernel(right, run_reference, lambda batch: _run_matmul_kernel(left, batch), constants=[left])


@register_operator("products", "compute_small_matmul")
def _run_matmul_kernel(left: Tensor, right: Tensor) -> Tensor:
    return right.new_empty(right.shape[0], left.shape[0], right.shape[2])
