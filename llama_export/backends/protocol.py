"""The step protocol: all that generation, verification and profiling know of a runtime."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from llama_export.artifact.contract import longest_chunk
from llama_export.artifact.manifest import Manifest
from llama_torch.config import GENERATE

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


class Segment(NamedTuple):
    """New tokens of one sequence. The slot forgets what it held from `start` on, so a lower start rolls it back."""

    slot: int
    start: int  # the first token's position
    tokens: Sequence[int]
    rows: int = 1  # results are wanted for this many of the last tokens; it may be 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(NamedTuple):
    """Segments, each in a slot of its own, and what is wanted of their rows beside the greedy token."""

    segments: Sequence[Segment]
    logits: bool = True
    hidden: bool = False  # what the output head multiplies: the last layer's states after the final norm
    states: Floats | None = None  # for a draft head: [tokens, state_size], a row for each token of each segment in turn


class StepOutput(NamedTuple):
    """The wanted rows of each segment in turn. They may be the backend's own buffers, valid until its next step.

    A classifier's logits are those of its labels. A model that embeds has none, and gives its hidden states for them.
    """

    next_tokens: Ints  # [rows]: the greedy choice
    logits: Floats | None = None  # [rows, the config's output_size]
    hidden: Floats | None = None  # [rows, hidden size]


class OpTiming(NamedTuple):
    name: str  # holds the name of the traced op that it came from, if any, such as "layers.3/Linear_1"
    kind: str  # the runtime's word for the kernel
    start: float  # microseconds, from any origin
    duration: float  # microseconds


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_context: int  # the capacity of one cache slot
    max_batch: int  # the number of cache slots
    max_chunk: int  # the most tokens in one segment
    mixed: bool = False  # whether any mix of segments shares one pass over the weights; otherwise only single tokens do
    hidden: bool = False  # whether a step may ask for hidden states
    repeatable: bool = False  # whether a token's results have the same bits however the steps were cut and shared
    task: str = GENERATE
    state_size: int = 0  # of a step's `states`, which only a draft head takes

    @classmethod
    def of(cls, manifest: Manifest) -> "Limits":
        chunk = manifest.engine["max_chunk"] if manifest.engine else longest_chunk(manifest.max_context)
        sizes = manifest.config.vocab_size, manifest.max_context, manifest.max_batch, chunk
        return cls(
            *sizes, hidden=manifest.hidden_output, state_size=manifest.config.state_size, task=manifest.config.task
        )

    def check(self, step: Step) -> None:
        """Runtimes take a bad step without a word, and then read or write any address."""
        if len({segment.slot for segment in step.segments}) != max(len(step.segments), 1):
            raise ValueError("A step needs at least one segment, and at most one for each slot")
        if step.hidden and not self.hidden:
            raise ValueError("This artifact's graph does not give hidden states. Export the model again.")
        if self.state_size or step.states is not None:
            shape = sum(len(segment.tokens) for segment in step.segments), self.state_size
            if step.states is None or step.states.shape != shape:
                raise ValueError(f"This backend takes a state of {self.state_size} values with each token")
        for slot, start, tokens, rows in step.segments:
            if not (0 <= rows <= len(tokens) and 1 <= len(tokens) <= self.max_chunk):
                raise ValueError(
                    f"Bad segment: {rows} rows of {len(tokens)} tokens, where {self.max_chunk} is the most"
                )
            self.check_rows(start, slot)
            self.check_rows(start + len(tokens))
            if min(tokens) < 0 or max(tokens) >= self.vocab_size:
                raise ValueError(f"Token ids must be from 0 to {self.vocab_size - 1}")

    def check_rows(self, length: int, *slots: int) -> None:
        if not (0 <= length <= self.max_context and all(0 <= slot < self.max_batch for slot in slots)):
            raise ValueError(
                f"{length} rows of slots {slots} are outside the cache: {self.max_batch} slots of {self.max_context}"
            )


class Backend(Protocol):
    """A model with a preallocated cache of `max_batch` slots. The caller keeps track of what they hold."""

    name: str  # what really computes, for reports
    limits: Limits

    def step(self, step: Step) -> StepOutput:
        """Append each segment to its slot. The step has finished when this returns."""

    def warm_up(self) -> None:
        """Do now whatever would stall a later step, such as compiling or capturing. This overwrites the cache.

        Call it in the thread that will take the steps.
        """

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        """Copy the first `length` cache rows of one slot to another."""

    def read_cache(self, slot: int, length: int) -> Floats:
        """A copy of a slot's first rows: [2 * layers, kv_heads, length, head_dim], with each layer's K before its V."""

    def timing_ops(self) -> AbstractContextManager[list[list[OpTiming]]]:
        """Time each op of the steps in this block, which slows them. Once it ends, the list has an entry for each step.

        A backend that cannot raises `Error`.
        """

    def close(self) -> None:
        """Release the weights and the cache."""
