"""A graph's inputs and outputs, the same for every target: their names, types and axes, and how a call fills them.

One call runs B sequences of S new tokens each, where B or S is 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llama_torch.config import EMBED, Config

Ints = NDArray[np.int64]

INPUT_IDS, POSITIONS, KEY_POSITIONS, LOGIT_ROWS = "input_ids", "positions", "key_positions", "logit_rows"
STATES = "states"
LOGITS, NEXT_TOKENS, HIDDEN = "logits", "next_tokens", "hidden"


class CallShape(NamedTuple):
    """The size of each axis that varies. Calls that share it use the same addresses, so they can share a CUDA graph."""

    batch: int  # B
    tokens: int  # S
    keys: int  # attention reads this many rows of the cache
    rows: int  # results are for this many of the last tokens
    first_slot: int = 0


class Call(NamedTuple):
    shape: CallShape
    tokens: Ints  # [B, S]
    lengths: Ints  # [B]: of each sequence so far
    states: np.ndarray | None = None  # [B, S, state_size], for a draft head; zeros if there are none


class Port(NamedTuple):
    """An input or output, other than the cache. An axis is a field of `CallShape` or of `Config`."""

    name: str
    dtype: str  # int64 or fp32
    axes: tuple[str, ...]
    fill: Callable[[Call], np.ndarray] | None = None  # None for an output
    constant: bool = False  # whether each call's value is a prefix of the largest, so that it is written once

    def shape(self, call: CallShape, config: Config) -> tuple[int, ...]:
        return tuple(getattr(call if axis in CallShape._fields else config, axis) for axis in self.axes)


def _count(start: int, stop: int) -> Ints:
    return np.arange(start, stop, dtype=np.int64)


INPUTS = (
    Port(INPUT_IDS, "int64", ("batch", "tokens"), lambda call: call.tokens),
    Port(POSITIONS, "int64", ("batch", "tokens"), lambda call: call.lengths[:, None] + _count(0, call.shape.tokens)),
    Port(KEY_POSITIONS, "int64", ("keys",), lambda call: _count(0, call.shape.keys), constant=True),
    Port(LOGIT_ROWS, "int64", ("rows",), lambda call: _count(0, call.shape.tokens)[-call.shape.rows :]),
)
OUTPUTS = (
    Port(NEXT_TOKENS, "int64", ("batch", "rows")),  # the greedy choice
    Port(LOGITS, "fp32", ("batch", "rows", "output_size")),
    Port(HIDDEN, "fp32", ("batch", "rows", "hidden_size")),  # what the head multiplies: the states after the final norm
)
_STATES = Port(
    STATES, "fp32", ("batch", "tokens", "state_size"), lambda call: np.zeros(1) if call.states is None else call.states
)
STEP_INPUTS = {port.name: port.axes for port in INPUTS}


def inputs(config: Config) -> tuple[Port, ...]:
    """Those of one graph, other than the cache. A draft head takes a hidden state with each token."""
    return (*INPUTS, _STATES) if config.state_size else INPUTS


def outputs(config: Config, hidden: bool) -> tuple[Port, ...]:
    """Those of one graph, other than the cache. `hidden` is the manifest's `hidden_output`."""
    if config.task == EMBED:
        return tuple(port for port in OUTPUTS if port.name == HIDDEN)
    return tuple(port for port in OUTPUTS if hidden or port.name != HIDDEN)


def step_inputs(sequence: Sequence[int], rows: range) -> dict[str, np.ndarray]:
    """The inputs, but for the cache, of a call that runs these `rows` of one sequence and wants results for all."""
    tokens = np.array([sequence[rows.start : rows.stop]], np.int64)
    call = Call(CallShape(1, len(rows), rows.stop, len(rows)), tokens, np.array([rows.start], np.int64))
    return {port.name: port.fill(call) for port in INPUTS if port.fill}


def longest_chunk(context: int) -> int:
    """The most tokens of one sequence in one call. An engine may take fewer."""
    return min(512, context)


def cache_names(config: Config) -> list[tuple[str, str]]:
    """The input and output name of each cache tensor, in the order K, V of layer 0, K, V of layer 1, and so on.

    Both names of a pair must be bound to one address.
    """
    names = [f"{kind}_cache.{layer}" for layer in range(config.layers) for kind in "kv"]
    return [(name, f"{name}.updated") for name in names]


def cache_shape(config: Config, batch: int, capacity: int) -> tuple[int, int, int, int]:
    return batch, config.kv_heads, capacity, config.head_dim


def stacked(config: Config, ranks: int) -> Config:
    """For the names and shapes of all ranks' caches in one graph: a model that has each rank's layers in turn."""
    return replace(config.split(ranks), layers=config.layers * ranks)


def whole_cache(config: Config, by_rank: Sequence[np.ndarray]) -> np.ndarray:
    """A slot of a split model's cache, from each rank's [tensors, its KV heads, rows, head_dim], less repeats."""
    held = np.concatenate(by_rank, axis=1)
    return held[:, :: held.shape[1] // config.kv_heads]
