"""A few numbers by which `verify` knows the weights that were quantized: rounding hides a forgotten adapter."""

import torch
from torch import Tensor

from llama_export.quantize.rounding import tiles

_SIZE = 8


def fingerprint(weight: Tensor) -> Tensor:
    """Fixed weighted sums, and not a hash, since a merged adapter may round the other way on another machine."""
    matrix = torch.atleast_2d(weight)
    columns = _waves(matrix.shape[1]).to(matrix.device, torch.float32)
    sums = torch.cat([tile.float() @ columns for tile in tiles(matrix)]).cpu()
    return (sums * _waves(len(sums))).sum(0).float()


def _waves(length: int) -> Tensor:
    steps = torch.arange(length, dtype=torch.float64).outer(torch.arange(1, _SIZE + 1, dtype=torch.float64))
    return steps.cos()
