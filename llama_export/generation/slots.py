"""What each cache slot holds, so that a prefix is computed once."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import count

from llama_export.backends.protocol import Backend, Floats, OpTiming, Step, StepOutput

_WORTH_KEEPING = 64  # fewer tokens than this are quickly computed again


def common_length(first: list[int], second: list[int]) -> int:
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next(index for index in range(shortest) if first[index] != second[index])


class Slots:
    """A backend that notes every token written to its cache. Whoever steps it, what it says of the cache is true."""

    def __init__(self, backend: Backend) -> None:
        self.name = backend.name
        self.limits = backend.limits
        self.held: list[list[int]] = [[] for _ in range(self.limits.max_batch)]
        self._keys = [""] * self.limits.max_batch  # the cache key of each slot's sequence
        self._backend = backend
        self._clock = count(1)
        self._used = [0] * self.limits.max_batch

    @property
    def failure(self) -> str | None:
        """Why the backend can take no more steps, if it is one that knows without trying, as a group of ranks does."""
        return getattr(self._backend, "failure", None)

    def step(self, step: Step) -> StepOutput:
        self.limits.check(step)
        for segment in step.segments:
            del self.held[segment.slot][segment.start :]  # first, as the step may fail halfway
        output = self._backend.step(step)
        for slot, start, tokens, _ in step.segments:
            if len(self.held[slot]) == start:
                self.held[slot].extend(tokens)
        return output

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        tokens = self.held[source][:length]
        self.held[destination] = []
        self._backend.copy_slot(source, destination, length)
        self.held[destination], self._keys[destination] = tokens, self._keys[source]

    def read_cache(self, slot: int, length: int) -> Floats:
        return self._backend.read_cache(slot, length)

    def timing_ops(self) -> AbstractContextManager[list[list[OpTiming]]]:
        return self._backend.timing_ops()

    def warm_up(self) -> None:
        for held in self.held:
            held.clear()
        self._backend.warm_up()

    def close(self) -> None:
        self._backend.close()

    def release(self, slot: int, keep: bool) -> None:
        """Note that a sequence has just ended in `slot`. Of those to `keep`, the newest are kept longest."""
        self._used[slot] = next(self._clock) if keep else 0

    def shared(self, prompt: list[int], key: str) -> list[int]:
        """How many of the prompt's first tokens each slot holds under `key`."""
        return [common_length(held, prompt) if self._keys[at] == key else 0 for at, held in enumerate(self.held)]

    def claim(self, slot: int, prompt: list[int], spare: Iterable[int], key: str) -> int:
        """Start a sequence in `slot` from the longest prefix of `prompt` cached under `key`, and return its length."""
        shared = self.shared(prompt, key)
        source = max(range(len(shared)), key=lambda other: (shared[other], other == slot))
        self._set_aside(slot, shared[slot], (other for other in spare if other not in (slot, source)))
        if source != slot:
            self.copy_slot(source, slot, shared[source])
        del self.held[slot][shared[source] :]
        self._keys[slot] = key
        return shared[source]

    def _set_aside(self, slot: int, staying: int, spare: Iterable[int]) -> None:
        """Before `slot` is overwritten, save its sequence over an older one: a chat's next turn may come for it."""
        oldest = min(spare, key=self._used.__getitem__, default=slot)
        if len(self.held[slot]) - staying >= _WORTH_KEEPING and self._used[oldest] < self._used[slot]:
            self.copy_slot(slot, oldest, len(self.held[slot]))
            self._used[oldest] = self._used[slot]
