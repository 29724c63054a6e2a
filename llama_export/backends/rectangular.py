"""The step protocol for runtimes whose call is a rectangle of tokens: one sequence, or one token each of several."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice

import numpy as np

from llama_export.artifact.contract import OUTPUTS, CallShape
from llama_export.backends.binder import ELEMENTS
from llama_export.backends.protocol import Floats, Ints, Limits, OpTiming, Segment, Step, StepOutput
from llama_torch.config import Config
from llama_torch.errors import Error


def _states_of(group: list[Segment], step: Step) -> Floats | None:
    """A call's share of the step's states. A slot that only fills a gap gets zeros."""
    if step.states is None:
        return None
    ends = np.cumsum([len(segment.tokens) for segment in step.segments])
    parts = list(zip(step.segments, np.split(step.states, ends[:-1]), strict=True))
    filler = np.zeros_like(step.states[:1])
    return np.stack([next((part for given, part in parts if given is segment), filler) for segment in group])


class RectangularBackend(ABC):
    """Splits a step into calls. Every longer segment is a call, and the single tokens share one."""

    name: str

    def __init__(self, config: Config, limits: Limits) -> None:
        self.limits = limits
        self._no_rows: dict[str, np.ndarray] = {
            port.name: np.empty(port.shape(CallShape(1, 0, 0, 0), config)[1:], ELEMENTS[port.dtype]) for port in OUTPUTS
        }
        self._filled = [0] * limits.max_batch  # the rows of each slot that a later step may need
        self._suspect: dict[int, int] = {}  # the slots that may hold NaN, and the row at which it would end
        self._calls: list[int] | None = None  # while ops are timed, how many calls each step made

    @abstractmethod
    def call(
        self,
        tokens: Ints,
        lengths: Ints,
        first_slot: int = 0,
        keep: int = 1,
        logits: bool = True,
        hidden: bool = False,
        states: Floats | None = None,
    ) -> StepOutput:
        """Append `tokens` [B, S] to the slots from `first_slot` on, after the `lengths` [B] tokens that they hold.

        B or S is 1. Results are for the last `keep` tokens of each row, as [B, keep, ...]. A draft head takes
        `states` [B, S, state_size].
        """

    @abstractmethod
    def _copy_rows(self, source: int, destination: int, length: int) -> None: ...

    @abstractmethod
    def _zero_rows(self, slot: int, start: int, end: int) -> None: ...

    def _timing_calls(self) -> AbstractContextManager[list[list[OpTiming]]]:
        """As `timing_ops`, with an entry for each call."""
        raise Error(f"{self.name} cannot time its ops. Choose another --backend.")

    def step(self, step: Step) -> StepOutput:
        self.limits.check(step)
        for segment in step.segments:
            self._filled[segment.slot] = segment.end
            if segment.start < self._suspect.get(segment.slot, 0):  # masking cannot hide a NaN: 0 x NaN is NaN
                self._zero_rows(segment.slot, segment.start, self._suspect[segment.slot])
                del self._suspect[segment.slot]
        groups = list(self._groups(step.segments))
        if self._calls is not None:
            self._calls.append(len(groups))
        wanted = [name for name in StepOutput._fields if getattr(step, name, True)]
        results: dict[int, dict[str, np.ndarray]] = {}  # by slot
        for group in groups:
            seen = any(segment.rows for segment in group)
            keep, states = max(int(group[0].rows), 1), _states_of(group, step)
            output = self._watched_call(group, keep, step.logits and seen, step.hidden and seen, states)
            arrays = {name: getattr(output, name) for name in wanted}
            if group == list(step.segments) and all(s.rows for s in group):  # nothing to reorder, so no copy
                return StepOutput(**{name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()})
            for index, segment in enumerate(group):
                if segment.rows:
                    results[segment.slot] = {name: array[index].copy() for name, array in arrays.items()}
        in_order = [results[segment.slot] for segment in step.segments if segment.rows]
        return StepOutput(
            **{name: np.concatenate([self._no_rows[name], *(each[name] for each in in_order)]) for name in wanted}
        )

    def warm_up(self) -> None:  # noqa: B027 - most runtimes have nothing to prepare
        pass

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        self.limits.check_rows(length, source, destination)
        if source != destination:
            self._filled[destination] = length
            if source in self._suspect:
                self._distrust(destination, length)
            self._copy_rows(source, destination, length)

    @contextmanager
    def timing_ops(self) -> Iterator[list[list[OpTiming]]]:
        steps: list[list[OpTiming]] = []
        with self._timing_calls() as calls:
            counts = self._calls = []
            try:
                yield steps
            finally:
                self._calls = None
        remaining = iter(calls)
        steps += [list(chain.from_iterable(islice(remaining, count))) for count in counts]

    def _watched_call(
        self, group: list[Segment], keep: int, logits: bool, hidden: bool, states: Floats | None
    ) -> StepOutput:
        """Note each slot in which the call may have left NaN. Without logits, the sign is what an argmax makes of it.

        A false alarm costs only some zeroing, the next time that the slot is rolled back.
        """
        tokens = np.array([segment.tokens for segment in group], np.int64)
        lengths = np.array([segment.start for segment in group], np.int64)
        sound = [False] * len(group)
        try:
            output = self.call(tokens, lengths, group[0].slot, keep, logits, hidden, states)
            if output.logits is None:
                sound = [0 < token < self.limits.vocab_size for token in output.next_tokens[:, -1].tolist()]
            else:
                sound = np.isfinite(output.logits[:, -1, 0]).tolist()
            return output
        finally:
            for segment, is_sound in zip(group, sound, strict=True):
                if not is_sound:
                    self._distrust(segment.slot, segment.end)

    def _distrust(self, slot: int, end: int) -> None:
        self._suspect[slot] = max(self._suspect.get(slot, 0), end)

    def _groups(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        """A call's slots must be neighbours. A slot between two gets a token in its first unused row, if it has one.

        The single tokens go last, so that such a slot's own segment has been written by then.
        """
        yield from ([segment] for segment in segments if len(segment.tokens) > 1)
        group: list[Segment] = []
        for segment in sorted(segment for segment in segments if len(segment.tokens) == 1):
            gap = range(group[-1].slot + 1, segment.slot) if group else range(0)
            if any(self._filled[slot] == self.limits.max_context for slot in gap):
                yield group
                group, gap = [], range(0)
            group += [*(Segment(slot, self._filled[slot], [0], rows=0) for slot in gap), segment]
        if group:
            yield group
