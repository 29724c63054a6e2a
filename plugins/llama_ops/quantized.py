"""A weight matrix held as codes with a scale for each block of a row."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_ops.layouts import PACKED


def pack(codes: Tensor, bits: int) -> Tensor:
    """Bytes from codes: at 4 bits, two neighbours on the last axis share one, and an odd one out is padded."""
    if bits == 8:
        return codes
    pairs = F.pad(codes, (0, codes.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return pairs[..., 0] | pairs[..., 1] << 4


def unpack(packed: Tensor, bits: int) -> Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def rotated(x: Tensor, rotation: Tensor | None) -> Tensor:
    """Each run of neighbours on the last axis times `rotation`, a square matrix that is its own inverse."""
    return x if rotation is None else (x.unflatten(-1, (-1, len(rotation))) @ rotation.to(x.device)).flatten(-2)


@dataclass(frozen=True)
class QuantizedWeight:
    """`weight[o, order[i]] = (code[o, i] - zero[o, i // block]) * scale[o, i // block]`."""

    codes: Tensor  # uint8 [out, in * bits / 8]; at 4 bits, the low half of a byte comes first. Or fp8 [out, in]
    scales: Tensor  # [out, in / block]
    bits: int  # 4 or 8
    zeros: Tensor | None = None  # uint8 [out, in / block]; without it, the middle code 2 ** (bits - 1), or 0 for fp8
    order: Tensor | None = None  # int64 [in]: the input that each column of codes belongs to; without it, its own
    gains: Tensor | None = None  # [in]: a further factor for each input
    rotation: Tensor | None = None  # [n, n]: the codes are of the `rotated` matrix, and multiply `rotated` inputs
    layout: str = PACKED  # how an artifact stores it
    input_bits: int = 0  # 8 or 16: a runtime may round each block of what the matrix multiplies to that many

    @classmethod
    def of(
        cls, codes: Tensor, scales: Tensor, bits: int, zeros: Tensor | None = None, order: Tensor | None = None
    ) -> Self:
        """From whole numbers of any type, one code each. Zero points are dropped if all are the middle code."""
        zeros = None if zeros is None or (zeros == 2 ** (bits - 1)).all() else zeros.to(torch.uint8)
        return cls(pack(codes.to(torch.uint8), bits), scales, bits, zeros, order)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.bits

    @property
    def block(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def middle(self) -> int:
        return 0 if self.codes.is_floating_point() else 2 ** (self.bits - 1)

    @property
    def plain(self) -> bool:
        """Whole-number codes that multiply the inputs as they come."""
        return all(part is None for part in (self.order, self.gains, self.rotation)) and bool(self.middle)

    def cpu(self) -> Self:
        parts: dict[str, Any] = {name: part.cpu() for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **parts)

    def rows(self, chosen: Tensor) -> Self:
        zeros = None if self.zeros is None else self.zeros[chosen]
        return replace(self, codes=self.codes[chosen], scales=self.scales[chosen], zeros=zeros)

    def unpacked(self) -> Tensor:
        """The codes, one a byte: [out, in]."""
        return unpack(self.codes, self.bits)

    def dequantized(self) -> Tensor:
        """The matrix in fp32."""
        blocks = self.unpacked().unflatten(1, (-1, self.block)).float()
        blocks -= self.middle if self.zeros is None else self.zeros.unsqueeze(-1)
        matrix = rotated(blocks.mul_(self.scales.unsqueeze(-1)).flatten(1), self.rotation)
        matrix = matrix if self.order is None else matrix[:, self.order.argsort()]
        return matrix if self.gains is None else matrix.mul_(self.gains)


Weight = Tensor | QuantizedWeight


def dense(weight: Weight) -> Tensor:
    """The values of any weight, for code that has no kernel for codes."""
    return weight.dequantized() if isinstance(weight, QuantizedWeight) else weight
