"""A tensor whose shape and type are known before its values are read."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from llama_torch.errors import Error

_RWF_DONTCACHE = 0x80 if sys.platform == "linux" else 0


@dataclass(frozen=True)
class Stored(ABC):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def load(self) -> Tensor:
        """A new tensor, which the caller may change."""

    def copy_to(self, out: Tensor) -> None:
        out.copy_(self.load())


StoredTensors = dict[str, Stored]  # by the names that transformers gives them


@dataclass(frozen=True)
class Computed(Stored):
    compute: Callable[[], Tensor]

    def load(self) -> Tensor:
        return self.compute()


@dataclass(frozen=True)
class InFile(Stored):
    path: Path
    offset: int
    strides: tuple[int, ...] | None = None  # None for rows that follow one another

    @property
    def span(self) -> int:
        """How many values lie from the first to the last."""
        if self.strides is None:
            return math.prod(self.shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def load(self) -> Tensor:
        if self.strides is None:
            return self._read(allocate(self.shape, self.dtype))
        return self._read(allocate([self.span], self.dtype)).as_strided(self.shape, self.strides).contiguous()

    def copy_to(self, out: Tensor) -> None:
        if self.strides is None and out.dtype == self.dtype and out.is_contiguous():
            self._read(out)
        else:
            super().copy_to(out)

    def _read(self, out: Tensor) -> Tensor:
        place, done = out.view(-1).view(torch.uint8).numpy().data, 0
        with self.path.open("rb") as file:
            # Filling the page cache with what is read once is slower than a fast disk. Linux can skip it from 6.14.
            with suppress(AttributeError, NotImplementedError, OSError):
                done = os.preadv(file.fileno(), [place], self.offset, _RWF_DONTCACHE)
            file.seek(self.offset + done)
            if done + file.readinto(place[done:]) != out.nbytes:
                raise damaged(self.path, "it ends inside a tensor")
        return out


def damaged(path: Path, detail: str) -> Error:
    return Error(f"{path} is truncated or damaged ({detail}). Download or copy it again.")


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy asks the kernel for huge pages, which spares most of the page faults of filling a large tensor."""
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def joined(pieces: Sequence[Stored], axis: int = 0) -> Stored:
    """Pieces side by side, each read straight into its place."""
    if len(pieces) == 1:
        return pieces[0]
    sizes = [piece.shape[axis] for piece in pieces]
    shape = (*pieces[0].shape[:axis], sum(sizes), *pieces[0].shape[axis + 1 :])
    dtype = reduce(torch.promote_types, (piece.dtype for piece in pieces))

    def compute() -> Tensor:
        whole = allocate(shape, dtype)
        for piece, place in zip(pieces, whole.split(sizes, axis), strict=True):
            piece.copy_to(place)
        return whole

    return Computed(shape, dtype, compute)
