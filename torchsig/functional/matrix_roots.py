"""Matrix square roots by Newton-Schulz iteration, which unlike ``eigh`` exports and has gradients everywhere."""

import math

import torch
from torch import Tensor

from torchsig.functional.tensors import compute_exact_bmm

# The minimum `lower_bound` from which a step's scale is derived. A smaller value amplifies rounding error.
_MIN_STABLE_BOUND = 0.1


def compute_step_scales(min_eigenvalue: float, tolerance: float) -> tuple[float, ...]:
    """Return Chen and Chow's scales for eigenvalues from ``min_eigenvalue`` to 1, which halve the iteration count."""
    scales = []
    lower_bound = math.sqrt(min_eigenvalue)
    while 1 - lower_bound > tolerance:
        stable_bound = max(lower_bound, _MIN_STABLE_BOUND)
        scale = math.sqrt(3 / (1 + stable_bound + stable_bound**2))
        lower_bound = scale * lower_bound * (3 - (scale * lower_bound) ** 2) / 2
        scales.append(scale)
    return tuple(scales)


def compute_matrix_sqrt(matrices: Tensor, step_scales: tuple[float, ...], inverse: bool = False) -> Tensor:
    """Return the square roots of positive definite ``matrices`` ``(N, D, D)``, or with ``inverse`` their inverses.

    With ``s`` from ``step_scales``, a step multiplies the root Y and the inverse root Z by ``s (3 I - s² Z Y) / 2``.
    """
    norm: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    identity = create_identity(matrices)
    diagonals = {scale: identity * (1.5 * scale) for scale in dict.fromkeys(step_scales)}
    root = matrices / norm
    update = torch.add(diagonals[step_scales[0]], root, alpha=-0.5 * step_scales[0] ** 3)
    inverse_root = update
    for step_index, scale in enumerate(step_scales[1:], start=1):
        root = compute_exact_bmm(root, update)
        update = compute_exact_bmm(inverse_root, root, diagonals[scale], alpha=-0.5 * scale**3)
        if inverse or step_index < len(step_scales) - 1:
            inverse_root = compute_exact_bmm(update, inverse_root)
    return inverse_root / norm.sqrt() if inverse else compute_exact_bmm(root, update) * norm.sqrt()


def create_identity(matrices: Tensor) -> Tensor:
    """Return the identity ``(D, D)`` with the dtype and device of ``matrices`` ``(..., D, D)``."""
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
