"""Where each of a graph's inputs and outputs lies in memory. ONNX Runtime and TensorRT are both bound from this."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from llama_export.artifact import contract
from llama_export.artifact.contract import Call, CallShape, Port
from llama_export.backends.protocol import Limits, StepOutput
from llama_torch.config import EMBED, Config

ALIGNMENT = 256  # of every address that TensorRT is given
ELEMENTS = {"int64": np.dtype("i8"), "fp32": np.dtype("f4"), "fp16": np.dtype("f2"), "bf16": np.dtype(bfloat16)}
CONSTANTS, INPUTS, RESULTS, CACHE = "constants", "inputs", "results", "cache"  # the blocks of memory
_SMALL_GAP = 8192  # bytes that cost less to copy than a second copy does to start


class Tensor(NamedTuple):
    name: str
    is_input: bool
    dtype: str  # a key of ELEMENTS
    shape: tuple[int, ...]
    address: int


def slot_bytes(config: Config, capacity: int, dtype: str) -> int:
    """One sequence's share of one cache tensor."""
    return math.prod(contract.cache_shape(config, 1, capacity)) * ELEMENTS[dtype].itemsize


def _aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class Binder:
    """Lays the tensors out in four blocks, so that a call to a GPU takes one copy in each direction.

    The backend allocates blocks of these `sizes`, and hands them to `place`.
    """

    def __init__(self, config: Config, limits: Limits, cache_dtype: str, cache_alignment: int = ALIGNMENT) -> None:
        self._config, self._limits, self._cache_dtype = config, limits, cache_dtype
        self._cache_names = contract.cache_names(config)
        self._slot = slot_bytes(config, limits.max_context, cache_dtype)
        self._cache_tensor = _aligned(self._slot * limits.max_batch, cache_alignment)
        self.sizes = {CONSTANTS: 0, INPUTS: 0, RESULTS: 0, CACHE: len(self._cache_names) * self._cache_tensor}
        self._longest = CallShape(1, limits.max_chunk, limits.max_context, limits.max_chunk)
        widest = CallShape(limits.max_batch, 1, limits.max_context, 1)
        self._spans: dict[Port, tuple[str, slice]] = {}  # each port's block, and its bytes there
        for port in (*contract.inputs(config), *contract.outputs(config, limits.hidden)):
            block = CONSTANTS if port.constant else INPUTS if port.fill else RESULTS
            start = self.sizes[block]
            self.sizes[block] += _aligned(max(self._bytes(port, self._longest), self._bytes(port, widest)))
            self._spans[port] = block, slice(start, self.sizes[block])

    def place(self, host: Mapping[str, NDArray[np.uint8]], addresses: Mapping[str, int]) -> None:
        """`addresses` are the blocks that the runtime uses, and `host` ours; on a CPU they are the same memory."""
        self._host, self._addresses = host, addresses
        self._write(
            CONSTANTS, Call(self._longest, np.zeros((1, self._longest.tokens), np.int64), np.zeros(1, np.int64))
        )

    def write_inputs(self, call: Call) -> None:
        self._write(INPUTS, call)

    def result_spans(self, shape: CallShape, logits: bool, hidden: bool) -> list[slice]:
        """The bytes of its block that `results` reads. Neighbours with little between them are one span."""
        spans: list[slice] = []
        for port in self._wanted(logits, hidden):
            start = self._spans[port][1].start
            stop = start + self._bytes(port, shape)
            if spans and start - spans[-1].stop <= _SMALL_GAP:
                start = spans.pop().start
            spans.append(slice(start, stop))
        return spans

    def results(self, shape: CallShape, logits: bool, hidden: bool) -> StepOutput:
        """Views of the host's block, as [B, rows, ...]. Each output has the name of its field."""
        views = {port.name: self._view(port, shape) for port in self._wanted(logits, hidden)}
        if self._config.task == EMBED:
            states = views[contract.HIDDEN]
            return StepOutput(np.zeros(states.shape[:2], np.int64), states, states)
        return StepOutput(**views)

    def tensors(self, shape: CallShape) -> Iterator[Tensor]:
        """Everything to bind for a call."""
        yield from self.port_tensors(shape)
        yield from self.cache_tensors(shape)

    def port_tensors(self, shape: CallShape) -> Iterator[Tensor]:
        for port, (block, span) in self._spans.items():
            address = self._addresses[block] + span.start
            yield Tensor(port.name, block != RESULTS, port.dtype, port.shape(shape, self._config), address)

    def cache_tensors(self, shape: CallShape) -> Iterator[Tensor]:
        """These depend only on the call's slots. Each is an input and an output at one address."""
        sizes = contract.cache_shape(self._config, shape.batch, self._limits.max_context)
        for (before, after), address in zip(self._cache_names, self.slot_addresses(shape.first_slot), strict=True):
            yield Tensor(before, True, self._cache_dtype, sizes, address)
            yield Tensor(after, False, self._cache_dtype, sizes, address)

    def slot_addresses(self, slot: int) -> range:
        """Where a slot begins in each cache tensor."""
        first = self._addresses[CACHE] + slot * self._slot
        return range(first, first + self.sizes[CACHE], self._cache_tensor)

    def _wanted(self, logits: bool, hidden: bool) -> list[Port]:
        return [port for port in contract.outputs(self._config, hidden) if logits or port.name != contract.LOGITS]

    def _write(self, block: str, call: Call) -> None:
        for port in contract.inputs(self._config):
            if port.fill and self._spans[port][0] == block:
                self._view(port, call.shape)[...] = port.fill(call)

    def _bytes(self, port: Port, shape: CallShape) -> int:
        return math.prod(port.shape(shape, self._config)) * ELEMENTS[port.dtype].itemsize

    def _view(self, port: Port, shape: CallShape) -> np.ndarray:
        block, span = self._spans[port]
        return np.ndarray(port.shape(shape, self._config), ELEMENTS[port.dtype], self._host[block][span])
