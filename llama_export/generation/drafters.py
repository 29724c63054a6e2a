"""Guesses at the next tokens, each with its measured odds of being right."""

from collections.abc import Iterator
from itertools import chain, cycle, islice, repeat
from typing import Protocol

from llama_export.backends.protocol import Segment, Step
from llama_export.generation.slots import Slots, common_length


class Drafter(Protocol):
    """Follows one sequence, through the list of its tokens, which grows between calls."""

    def odds(self) -> Iterator[float]:
        """For each token that could be drafted now, the chance that it is right if those before it are."""

    def draft(self, length: int) -> list[int]:
        """The first `length` of those tokens."""


class Rate:
    """A share of successes, in which recent trials weigh most."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._trials = max(6, 2 / (1 - prior))  # the prior's weight: one miss says little where misses are rare
        self._memory = 5 * self._trials

    def record(self, outcome: float) -> None:
        self._trials = min(self._trials + 1, self._memory)
        self.value += (outcome - self.value) / self._trials


# How often the token after an earlier occurrence of the last n tokens comes next again, before any is measured.
_PRIORS = {1: 0.15, 2: 0.4, 3: 0.55, 4: 0.72, 6: 0.8, 8: 0.88, 12: 0.93, 20: 0.975}
_LONGEST = max(_PRIORS)
_CLASS = [max((n for n in _PRIORS if n <= length), default=1) for length in range(_LONGEST + 1)]
_COPYING_BONUS = 3  # while an answer copies its prompt, a match there is as good as one this much longer
_LONG = 4
_BREAK = 0.5
_NEARBY = 200  # tokens after the passage last copied, where a match is preferred: copying moves forward


class Lookup:
    """Finds the end of the sequence earlier in it, and drafts what followed there.

    Every guess is held against the token that really came, drafted or not, so learning the odds costs no step.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""  # a character for each token, which makes the search a string search
        self._rates = {length: Rate(prior) for length, prior in _PRIORS.items()}
        self._source = 0  # the position of the token guessed to come next
        self._matched = 0  # how many tokens before it equal the end of the sequence
        self._prompt_length = len(tokens)
        self._copying = 0.75  # the share of the latest tokens that were guessed
        self._copied_to = 0  # where the last long match ended
        self._breaks: dict[int, Rate] = {}  # for each token after which a long match has failed

    def odds(self) -> Iterator[float]:
        new = self._tokens[len(self._text) :]
        if self._text:
            self._score(new)
        self._text += "".join(map(chr, new))
        if self._matched < _LONGEST:
            self._search()
        if not self._matched:
            return iter(())
        before_each = enumerate(chain(self._tokens[-1:], self._guesses()), self._matched)
        return (self._rate(matched, previous).value for matched, previous in before_each)

    def draft(self, length: int) -> list[int]:
        return list(islice(self._guesses(), length))

    def _guesses(self) -> Iterator[int]:
        return cycle(map(self._tokens.__getitem__, range(self._source, len(self._tokens))))

    def _rate(self, matched: int, previous: int) -> Rate:
        if matched >= _LONG and previous in self._breaks:
            return self._breaks[previous]
        if self._copying > 0.5 and self._source < self._prompt_length:
            matched += _COPYING_BONUS
        return self._rates[_CLASS[min(matched, _LONGEST)]]

    def _score(self, new: list[int]) -> None:
        for token in new:
            right = self._matched > 0 and token == self._tokens[self._source]
            if self._matched:
                previous = self._tokens[self._source - 1]
                if self._matched >= _LONG:
                    self._copied_to = self._source
                    if not right:
                        self._breaks.setdefault(previous, Rate(_BREAK))
                self._rate(self._matched, previous).record(right)
            self._copying += (right - self._copying) / 4
            self._source += 1
            self._matched = self._matched + 1 if right else 0

    def _search(self) -> None:
        text, end, before = self._text, len(self._text) - 1, self._matched
        for length in _PRIORS:
            if length > self._matched:
                if (start := text.rfind(text[-length:], 0, end)) < 0:
                    break
                self._matched, self._source = length, (end := start + length)
        if self._copied_to and (length := self._matched) > before:
            start = text.find(text[-length:], max(self._copied_to - length, 0), min(self._copied_to + _NEARBY, end))
            if start >= 0:
                self._source = start + length


class ModelDrafter:
    """Drafts a smaller model's greedy continuation."""

    _PRIOR = 0.7

    def __init__(self, tokens: list[int], model: Slots, slot: int, vocab_size: int) -> None:
        self._tokens = tokens
        self._model = model
        self._slot = slot % model.limits.max_batch
        self._last_id = min(vocab_size, model.limits.vocab_size) - 1  # the two may pad their vocabularies differently
        self._rate = Rate(self._PRIOR)
        self._guesses: list[int] = []
        self._start = 0

    def odds(self) -> Iterator[float]:
        for guess, token in zip(self._guesses, self._tokens[self._start :], strict=False):
            self._rate.record(guess == token)
        if not self._guesses:  # nothing is learnt while nothing is drafted, so drift back to trying
            self._rate.value += (self._PRIOR - self._rate.value) / 100
        self._guesses = []
        return repeat(self._rate.value, self._model.limits.max_context - len(self._tokens))

    def draft(self, length: int) -> list[int]:
        self._start = len(self._tokens)
        known = common_length(self._model.held[self._slot], self._tokens[:-1])
        pending, chunk = self._tokens[known:], self._model.limits.max_chunk
        while len(self._guesses) < length:
            row, pending = pending[:chunk], pending[chunk:]
            segment = Segment(self._slot, known, [min(token, self._last_id) for token in row])
            output = self._model.step(Step([segment], logits=False))
            known += len(row)
            if not pending:
                pending = [min(max(int(output.next_tokens[0]), 0), self._last_id)]
                self._guesses += pending
        return self._guesses
