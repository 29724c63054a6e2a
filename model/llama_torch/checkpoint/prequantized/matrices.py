"""A quantized matrix in a checkpoint's files. A word is an int32 of codes, lowest bits first.

            codes                             zero points                         scales         each input's group
GPTQ        qweight [in in words, out]        qzeros [groups, out in words]       [groups, out]  g_idx
AWQ         qweight [in, out in words]        the same                            [groups, out]
packed      weight_packed [out, in in words]  [out in words, groups], or as below [out, groups]  weight_g_idx
a byte each weight [out, in], int8 or fp8     int8, shaped like the scales        one a block    weight_g_idx
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from llama_ops.quantized import QuantizedWeight, unpack
from llama_torch.checkpoint.prequantized.scheme import Codes, Scheme
from llama_torch.checkpoint.stored import Stored, StoredTensors

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight neighbours lies
_WORDS, _INDICES, _FP8 = (torch.int32,), (torch.int32, torch.int64), (torch.float8_e4m3fn,)
_SCALES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)


class _Part(NamedTuple):
    """What one of a module's tensors must be."""

    name: str
    shape: tuple[float, ...]
    dtypes: tuple[torch.dtype, ...]


class _Numbers(NamedTuple):
    codes: Tensor  # [out, in]: fp8, or uint8 counted from the lowest code
    scales: Tensor  # [out, groups]
    zeros: Tensor  # like the scales, counted like the codes


@dataclass(frozen=True)
class Matrix(Stored):
    """It loads as its exact values in fp32. `parts` are its module's tensors, by the last word of their names."""

    scheme: Scheme
    codes: Codes
    parts: StoredTensors

    GROUPS: ClassVar[str]

    @property
    @abstractmethod
    def scales(self) -> str: ...

    @abstractmethod
    def numbers(self) -> _Numbers: ...

    @abstractmethod
    def _expected(self) -> Iterator[_Part]: ...

    @property
    def group_count(self) -> int:
        return -(-self.shape[1] // (self.codes.columns or self.shape[1]))

    def groups(self) -> Tensor:
        """Each input's group."""
        if self.GROUPS in self.parts:
            return self.parts[self.GROUPS].load().flatten().long()
        return torch.arange(self.shape[1]) // (self.codes.columns or self.shape[1])

    def load(self) -> Tensor:
        weight = stacked([self])
        assert weight is not None
        return weight.dequantized().contiguous()

    def fault(self) -> str | None:
        """What is wrong with its parts, starting with that part's name."""
        expected = list(self._expected())
        if self.codes.reordered or self.GROUPS in self.parts:
            expected.append(_Part(self.GROUPS, self.shape[1:], _INDICES))
        for name, shape, dtypes in expected:
            if name not in self.parts:
                return f"{name} is missing"
            found = self.parts[name]
            if [size for size in found.shape if size != 1] != [size for size in shape if size != 1]:
                return f"{name} has shape {list(found.shape)}, not [{', '.join(f'{size:g}' for size in shape)}]"
            if found.dtype not in dtypes:
                return f"{name} is {found.dtype}"
        if not 0 <= (indices := self.groups()).min() <= indices.max() < self.group_count:
            return f"{self.GROUPS} names a group outside 0 to {self.group_count - 1}"
        return (
            None if self.parts[self.scales].load().float().isfinite().all() else f"{self.scales} holds NaN or infinity"
        )

    def _read(self, name: str) -> Tensor:
        """Writers differ in whether they keep an axis of one."""
        shape = next(part.shape for part in self._expected() if part.name == name)
        return self.parts[name].load().view([int(size) for size in shape])

    def _unpacked(self, words: Tensor) -> Tensor:
        return unpack(words.flatten().view(torch.uint8), self.codes.bits).view(len(words), -1)


@dataclass(frozen=True)
class GptqMatrix(Matrix):
    """AWQ's too."""

    PARTS: ClassVar = ("qweight", "qzeros", "scales", "g_idx")
    GROUPS = "g_idx"
    scales = "scales"

    def numbers(self) -> _Numbers:
        words, zero_words, scales = map(self._read, ("qweight", "qzeros", "scales"))
        zeros = self._unpacked((zero_words.long() + self.scheme.zero_offset).int())
        if self.scheme.method == "gptq":
            return _Numbers(self._unpacked(words.T), scales.T, zeros.T)
        codes, zeros = (
            each.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) for each in (self._unpacked(words), zeros)
        )
        return _Numbers(codes.T, scales.T, zeros.T)

    def _expected(self) -> Iterator[_Part]:
        (rows, width), per_word = self.shape, 32 // self.codes.bits
        words = (width, rows / per_word) if self.scheme.method == "awq" else (width / per_word, rows)
        yield _Part("qweight", words, _WORDS)
        yield _Part("qzeros", (self.group_count, rows / per_word), _WORDS)
        yield _Part("scales", (self.group_count, rows), _SCALES)


@dataclass(frozen=True)
class ScaledMatrix(Matrix):
    """As compressed-tensors and all the writers of FP8 store one."""

    PARTS: ClassVar = (
        *("weight", "weight_packed", "weight_shape"),
        *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
    )
    GROUPS = "weight_g_idx"

    @property
    def scales(self) -> str:
        """Either one multiplies the codes: the second is the inverse of what the weights were multiplied by."""
        blocked = self.scheme.method == "fp8" and "weight_scale" not in self.parts
        return "weight_scale_inv" if blocked else "weight_scale"

    @property
    def _blocks(self) -> tuple[int, int]:
        return -(-self.shape[0] // (self.codes.rows or self.shape[0])), self.group_count

    @property
    def _packs_zeros(self) -> bool:
        return "weight_zero_point" in self.parts and self.parts["weight_zero_point"].dtype == torch.int32

    def numbers(self) -> _Numbers:
        (rows, width), middle = self.shape, 2 ** (self.codes.bits - 1)
        if "weight" not in self.parts:
            codes = self._unpacked(self._read("weight_packed"))[:, :width]
        elif not (codes := self._read("weight")).is_floating_point():
            codes = codes.view(torch.uint8) + middle  # wraps around, as two's complement needs
        scales = self._read(self.scales).float()
        zeros = torch.full(self._blocks, middle, dtype=torch.uint8)
        if self._packs_zeros:
            zeros = self._unpacked(self._read("weight_zero_point").T).T[: len(scales)]
        elif self.codes.zero_points:
            zeros += self._read("weight_zero_point").view(torch.uint8)
        block_of_row = torch.arange(rows) // (self.codes.rows or rows)
        return _Numbers(codes, scales[block_of_row], zeros[block_of_row])

    def fault(self) -> str | None:
        if found := super().fault():
            return found
        zeros = self.parts.get("weight_zero_point")
        if zeros and not (self.codes.zero_points or self._packs_zeros) and zeros.load().float().any():
            return "weight_zero_point is not zero, though its config says that it is symmetric"
        if self.codes.bits == 4 and "weight" in self.parts and self.numbers().codes.max() > 15:
            return "weight holds numbers of more than 4 bits"
        return None

    def _expected(self) -> Iterator[_Part]:
        (rows, width), per_word, fp8 = self.shape, 32 // self.codes.bits, self.codes.format == "fp8"
        if "weight" not in self.parts and not fp8:
            yield _Part("weight_packed", (rows, math.ceil(width / per_word)), _WORDS)
        else:
            yield _Part("weight", self.shape, _FP8 if fp8 else (torch.int8,))
        yield _Part(self.scales, self._blocks, _SCALES)
        if self._packs_zeros:
            yield _Part("weight_zero_point", (math.ceil(self._blocks[0] / per_word), self.group_count), _WORDS)
        elif self.codes.zero_points:
            yield _Part("weight_zero_point", self._blocks, (torch.int8,))


def stacked(pieces: Sequence[Stored]) -> QuantizedWeight | None:
    """The pieces one above the other, with their columns sorted by group, in blocks as long as the groups allow.

    None if they are not all quantized, mix floats with integers, or order their inputs differently.
    """
    matrices = [piece for piece in pieces if isinstance(piece, Matrix)]
    if len(matrices) < len(pieces) or len({matrix.codes.format == "fp8" for matrix in matrices}) > 1:
        return None
    groups, order = torch.stack([matrix.groups() for matrix in matrices]), None
    if (groups.diff() < 0).any():
        order = groups.sum(0).argsort(stable=True)
        if ((groups := groups[:, order]).diff() < 0).any():
            return None
    block = math.gcd(*(count for each in groups for count in each.bincount().tolist()))
    bits = max(matrix.codes.bits for matrix in matrices)

    def in_blocks(matrix: Matrix, blocks: Tensor) -> _Numbers:
        codes, scales, zeros = matrix.numbers()
        if shift := 2 ** (bits - 1) - 2 ** (matrix.codes.bits - 1):  # 4-bit codes beside 8-bit ones
            codes, zeros = codes + shift, zeros + shift
        return _Numbers(codes if order is None else codes[:, order], scales[:, blocks], zeros[:, blocks])

    pieces_of_each = zip(*map(in_blocks, matrices, groups[:, ::block]), strict=True)
    codes, scales, zeros = (torch.cat(each).contiguous() for each in pieces_of_each)
    if codes.is_floating_point():
        return QuantizedWeight(codes, scales, bits, order=order)
    return QuantizedWeight.of(codes, scales, bits, zeros, order)
