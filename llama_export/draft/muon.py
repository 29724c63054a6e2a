"""The Muon optimizer (Jordan et al., 2024). PyTorch's own always computes in bf16, which most CPUs only emulate."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM, _WEIGHT_DECAY = 0.9, 0.1
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 4


class Muon:
    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        """`dtype` is that of its own products."""
        self._momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        self._dtype = dtype

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Uses up the matrices' gradients."""
        for matrix, momentum in self._momenta.items():
            assert matrix.grad is not None
            direction = matrix.grad.lerp_(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM).to(self._dtype)
            tallness = len(matrix) / matrix.shape[1]
            update = _orthogonal(direction.T).T if tallness > 1 else _orthogonal(direction)
            matrix.mul_(1 - rate * _WEIGHT_DECAY).sub_(update, alpha=rate * max(tallness, 1) ** 0.5)
            matrix.grad = None


def _orthogonal(wide: Tensor) -> Tensor:
    """Newton-Schulz rounds, which keep the singular vectors and move every singular value towards one."""
    first, third, fifth = _QUINTIC
    x = wide / wide.norm().clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = first * x + (third * gram + fifth * (gram @ gram)) @ x
    return x
