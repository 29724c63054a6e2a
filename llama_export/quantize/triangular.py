"""Cholesky's factor and solving with it, halved until small, so that nearly all the work is in fast products."""

import torch
from torch import Tensor

from llama_export.quantize.quick_block import product

_SMALL = 384


def factorize(matrix: Tensor) -> bool:
    """Turn a symmetric matrix into the lower triangular L of L @ L.T. False, and spoilt, if it is not definite."""
    if len(matrix) <= _SMALL or not matrix.is_cpu:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        matrix.copy_(factor)
        return not failed
    half = len(matrix) // 2
    if not factorize(matrix[:half, :half]):
        return False
    side = matrix[:half, half:]
    solve(matrix[:half, :half], side)
    below = matrix[half:, :half] = side.T.contiguous()
    side.zero_()
    return factorize(matrix[half:, half:].sub_(product(below, below.T)))


def solve(lower: Tensor, right: Tensor) -> None:
    """Turn `right` into the X of `lower @ X = right`."""
    if len(lower) <= _SMALL or not lower.is_cpu:
        right.copy_(torch.linalg.solve_triangular(lower, right, upper=False))
        return
    half = len(lower) // 2
    solve(lower[:half, :half], right[:half])
    solve(lower[half:, half:], right[half:].sub_(product(lower[half:, :half], right[:half])))
