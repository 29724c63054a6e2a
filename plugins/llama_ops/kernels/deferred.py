"""Results that wait for whatever uses them, so that both go into one launch.

`KernelOps` hands these to the decoder in place of tensors. Each has only the few tensor methods that the decoder calls
on it, so a use that no kernel was written for fails at once.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_ops.kernels import linear
from llama_ops.kernels.norm import add_rms_norm, rms_norm
from llama_ops.kernels.weights import dequantize
from llama_ops.quantized import Weight

FEW_ROWS = 16
_FEW_ROWS_QUANTIZED = 64  # cuBLAS needs the matrix dequantized first, which moves up to nine times the bytes


@dataclass
class Norm:
    weight: Tensor
    epsilon: float


@dataclass
class Normed:
    """`norm(x)`, for the product that follows."""

    x: Tensor
    norm: Norm

    def compute(self) -> Tensor:
        return rms_norm(self.x, self.norm.weight, self.norm.epsilon)

    def float(self) -> Tensor:
        return self.compute().float()


@dataclass
class Projected:
    """`scale * (norm(x) @ weight.T + bias)`, for the residual add, SwiGLU, RoPE or cast that follows."""

    x: Tensor
    norm: Norm | None
    weight: Weight
    bias: Tensor | None
    scale: float = 1.0  # only before a residual add or a cast

    @property
    def few_rows(self) -> bool:
        """Whether our GEMV kernels take it. cuBLAS, which takes the others, fuses nothing."""
        return self.x.shape[:-1].numel() <= (FEW_ROWS if isinstance(self.weight, Tensor) else _FEW_ROWS_QUANTIZED)

    def compute(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.few_rows:
            return linear.linear(self.x, self.weight, self.bias, self.norm, dtype=dtype, scale=self.scale)
        x = self.x if self.norm is None else Normed(self.x, self.norm).compute()
        weight = self.weight if isinstance(self.weight, Tensor) else dequantize(self.weight, x.dtype)
        y = F.linear(x, weight, self.bias).to(dtype or x.dtype)
        return y if self.scale == 1 else y.mul_(self.scale)

    def float(self) -> Tensor:
        return self.compute(torch.float32)

    def __radd__(self, residual: "Tensor | Summed") -> "Tensor | Summed":
        if self.few_rows:
            return linear.linear(self.x, self.weight, self.bias, self.norm, computed(residual), scale=self.scale)
        return Summed(computed(residual), self.compute())

    def split(self, widths: list[int], dim: int) -> list["Heads"]:
        return [Heads(self, piece) for piece in range(len(widths))]


@dataclass
class Summed:
    """`x + update`, for the norm that follows. The residual stream is read twice, so the sum is kept."""

    x: Tensor
    update: Tensor | None  # None once it is in `x`

    def compute(self) -> Tensor:
        if self.update is not None:
            self.x, self.update = self.x + self.update, None
        return self.x

    def normed(self, norm: Norm) -> Tensor | Normed:
        if self.update is None:
            return Normed(self.x, norm)
        self.x, normed = add_rms_norm(self.x, self.update, norm.weight, norm.epsilon)
        self.update = None
        return normed

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self.compute().index_select(dim, index)


@dataclass(frozen=True)
class Heads:
    """Q, K or V of a product, and what is done to each head on its way to attention. Its shape is the kernel's care."""

    source: Projected
    piece: int
    norm: Norm | None = None
    tables: tuple[Tensor, Tensor] | None = None  # RoPE's cosines and sines

    def normed(self, norm: Norm) -> Self:
        if self.norm or self.tables:
            raise NotImplementedError("The kernels normalise a head once, before RoPE")
        return replace(self, norm=norm)

    def unflatten(self, *_: Any) -> Self:
        return self

    flatten = unflatten


def computed(x: Tensor | Normed | Projected | Summed) -> Tensor:
    return x.contiguous() if isinstance(x, Tensor) else x.compute()
