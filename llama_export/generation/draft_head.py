"""Drafting with an artifact's draft head: a small layer that guesses on from the model's last hidden state."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from time import perf_counter

import numpy as np

from llama_export.backends.protocol import Backend, Floats, Segment, Step
from llama_export.generation.draft_length import MARGIN, Pacer
from llama_export.generation.drafters import Lookup, Rate

_DEEPEST = 7  # guesses in a row
_REMEMBERED = 8  # tokens from which the head starts again, once its cache is full or it has sat out too many
_COPYING = 0.7  # with odds this good, prompt lookup drafts alone
_USUAL_ODDS = 0.5
_USUAL_GAIN = 1.3  # tokens in the time of a plain step: what a row's time must beat
_TRUST_WEIGHT = 6  # the guesses that it takes to outweigh the head's own confidence
_MEMORY = 40  # guesses
_DRIFT = 0.003  # nothing is learnt in a step that the head sits out, so what is known drifts back to trying it
_UNLISTED = 0.055  # stands for the head's probability of a token outside its vocabulary


def _log_odds(chance: float) -> float:
    return math.log((chance + 1e-4) / (1.0001 - chance))


def _pooled(by_head: float, by_lookup: float) -> float:
    """The chance that prompt lookup is right, given also the head's probability of its guess. A logistic fit.

    The head has not seen the prompt, so it cannot talk down a lookup that is more often right than not.
    """
    fitted = 1 / (1 + math.exp(-(0.5 * _log_odds(by_head) + 0.7 * _log_odds(by_lookup) + 1.2)))
    return max(fitted, by_lookup) if by_lookup > 0.5 else fitted


class HeadDrafter:
    """One sequence's guesses. Each is the head's or prompt lookup's, whichever is likelier."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._lookup = Lookup(tokens)
        self._states: deque[Floats] = deque(maxlen=_REMEMBERED)  # those from which the last tokens were chosen
        self._unread = 0  # how many tokens came since the head last ran
        self._held = 0  # how many its cache holds, beside guesses
        self._guesses: list[int] = []
        self._odds: list[float] = []
        # For as long as the guesses are lookup's too: the odds of its next one, and of those after.
        self._next_copied = 0.0
        self._later_copied: Iterator[float] = iter(())
        self._promised = self._kept = float(_TRUST_WEIGHT)  # the first guesses' odds, and how many were right
        self._first: tuple[int, int, float] | None = None  # the last first guess: its place, token and odds
        self._usual_odds = Rate(_USUAL_ODDS)
        self.survival = 1.0  # the chance that all the guesses are right

    def read_states(self, hidden: Floats, _: Floats | None) -> None:
        self._states.extend(hidden.copy())
        self._unread += len(hidden)

    def odds(self) -> Iterator[float]:
        return chain(self._odds, [self._next_copied], self._later_copied)

    def draft(self, length: int) -> list[int]:
        return self._guesses[:length] + self._lookup.draft(length)[len(self._guesses) :]

    def begin(self) -> bool:
        """Start a new draft, and say whether the head has a state to start from."""
        if self._first:
            place, token, odds = self._first
            right = self._tokens[place : place + 1] == [token]
            self._promised += odds - (self._promised - _TRUST_WEIGHT) / _MEMORY
            self._kept += right - (self._kept - _TRUST_WEIGHT) / _MEMORY
            self._usual_odds.record(right)
        else:
            self._usual_odds.value += (_USUAL_ODDS - self._usual_odds.value) * _DRIFT
        self._guesses, self._odds, self._first, self.survival = [], [], None, 1.0
        self._follow(self._lookup.odds())
        return self._unread > 0

    def _follow(self, odds: Iterator[float]) -> None:
        self._next_copied, self._later_copied = next(odds, 0.0), odds

    def promise(self, price: float) -> float:
        """The tokens that one more guess would gain, beyond `price` for checking it.

        It is checked only if its odds turn out good enough. They are taken to lie evenly around the usual ones.
        """
        best = self.survival * min(2 * self._usual_odds.value, 1)
        return (best - price) ** 2 / (2 * best) if best > price and self._next_copied < _COPYING else 0.0

    def catch_up(self, slot: int, context: int) -> tuple[Segment, list[Floats]]:
        """The tokens that the head has yet to read, and their states."""
        if self._unread > _REMEMBERED or self._held + self._unread + _DEEPEST > context:
            self._held, self._unread = 0, len(self._states)
        segment = Segment(slot, self._held, self._tokens[-self._unread :])
        self._held, self._unread = segment.end, 0
        self._first = len(self._tokens), -1, 0.0  # a miss, unless a guess comes of it
        return segment, list(self._states)[-len(segment.tokens) :]

    def go_on(self, slot: int) -> Segment:
        return Segment(slot, self._held + len(self._guesses) - 1, self._guesses[-1:])

    def add(self, token: int, chances: Floats, places: Mapping[int, int]) -> None:
        """`token` is the head's choice, and `chances` its probabilities, at the `places` of tokens."""
        odds = float(chances[places[token]])
        if self._next_copied:
            copied = self._lookup.draft(len(self._guesses) + 1)[-1]
            by_head = float(chances[places[copied]]) if copied in places else _UNLISTED
            pooled = _pooled(by_head, self._next_copied)
            odds *= (1 - pooled) / (1.0001 - by_head)
            if copied == token or pooled >= odds:
                token, odds = copied, pooled
            self._follow(self._later_copied if token == copied else iter(()))
        if not self._guesses:
            self._first = len(self._tokens), token, odds
        self._guesses.append(token)
        self._odds.append(min(odds * self._kept / self._promised, 0.98))
        self.survival *= self._odds[-1]


class DraftHead:
    """Runs the head for all sequences together, a guess at a time, for as long as that promises to pay."""

    def __init__(self, backend: Backend, vocabulary: Sequence[int], hidden_size: int) -> None:
        """`vocabulary` is the token of each of the head's logits, and `hidden_size` the model's."""
        self.backend = backend
        self._vocabulary = vocabulary
        self._places = {token: place for place, token in enumerate(vocabulary)}
        self._hidden_size = hidden_size
        self._seconds: dict[int, float] = {}  # that a guess takes, by the number of sequences

    @property
    def has_run(self) -> bool:
        return bool(self._seconds)

    def guess(self, drafters: Mapping[int, HeadDrafter], sequences: int, pacer: Pacer) -> None:
        """Prepare each slot's drafter for a step in which this many `sequences` generate."""
        active = [(slot % self.backend.limits.max_batch, each) for slot, each in drafters.items() if each.begin()]
        if not pacer.may_draft:
            return
        price = pacer.token_cost * sequences * (1 + (_USUAL_GAIN - 1) / sequences)
        own: Floats | None = None  # the head's own last states
        for depth in range(_DEEPEST):
            promises = [drafter.promise(price) for _, drafter in active]
            kept = [index for index, promise in enumerate(promises) if promise > 0]
            active, seconds = [active[index] for index in kept], self._seconds.get(len(kept), 0.0)
            cost = seconds / pacer.plain_seconds * _USUAL_GAIN + (0 if depth else MARGIN - 1)
            if sum(promises) <= cost * sequences:
                if seconds and not depth:
                    self._seconds[len(kept)] *= 1 - _DRIFT
                return
            started = perf_counter()
            own = self._step(active, None if own is None else own[kept])
            taken = perf_counter() - started
            # A first step may compile something, and any step may be interrupted.
            self._seconds[len(kept)] = min(0.8 * seconds + 0.2 * taken, 1.1 * seconds or pacer.plain_seconds / 20)
            if own is None:
                return

    def _step(self, active: list[tuple[int, HeadDrafter]], own: Floats | None) -> Floats | None:
        """Add a guess to each draft. A token comes with the model's state or the head's own, and zeros for the other.

        Returns the head's new states, unless it overflowed.
        """
        limits = self.backend.limits
        if own is None:
            segments, rows = zip(*(each.catch_up(slot, limits.max_context) for slot, each in active), strict=True)
            states = np.zeros((sum(map(len, rows)), limits.state_size), np.float32)
            states[:, : self._hidden_size] = list(chain(*rows))
        else:
            segments = tuple(drafter.go_on(slot) for slot, drafter in active)
            states = np.zeros((len(own), limits.state_size), np.float32)
            states[:, self._hidden_size :] = own
        choices, logits, hidden = self.backend.step(Step(segments, hidden=True, states=states))
        assert logits is not None
        best = logits.max(-1, keepdims=True)
        if not math.isfinite(best.sum()):
            return None
        chances = np.exp(logits - best)
        chances /= chances.sum(-1, keepdims=True)
        for (_, drafter), choice, row in zip(active, choices.tolist(), chances, strict=True):
            drafter.add(self._vocabulary[choice], row, self._places)
        return hidden
