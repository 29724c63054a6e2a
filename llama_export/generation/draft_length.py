"""How many tokens to draft: the number that promises the most tokens a second, at measured step costs."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, takewhile
from operator import mul

_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 95)  # of all drafts together; few, as a GPU keeps a graph for each
_LONGEST_DRAFT = 31
MARGIN = 1.05  # a draft must promise this much over a plain step
_SURPRISE = 0.3  # the most that one timing is believed to differ from the expected, as a logarithm
_LONGEST_RUN = 32  # of drafted steps, before a plain one is timed to compare them with


def _survivals(odds: Iterator[float], room: int) -> Iterator[float]:
    """The chance that each token of a draft is accepted, for as long as that is worth a look."""
    return takewhile(lambda chance: chance >= 0.05, accumulate(islice(odds, min(room, _LONGEST_DRAFT)), mul))


class Pacer:
    """Models a step's time as that of a plain step, which drifts with context and load, times a cost per length."""

    def __init__(self, cost_per_token: float, sequences: int = 1) -> None:
        """`cost_per_token` is a first guess at what a token adds to one sequence's plain step, as a share of it."""
        share = cost_per_token / (1 + cost_per_token * (sequences - 1))
        self._guesses = {length: 1 + share * length for length in _LENGTHS if length <= _LONGEST_DRAFT * sequences}
        self._sequences = sequences
        self._costs = dict(self._guesses)
        self._plain = 0.0  # seconds; 0 if unknown
        self._run = 0  # drafted steps since the last plain one
        self._allowed_run = 3
        self._timings = self._longest_timed = 0

    @property
    def plain_seconds(self) -> float:
        return self._plain

    @property
    def may_draft(self) -> bool:
        """Whether the next step may. If not, it is a plain one, to compare the others with."""
        return bool(self._plain) and self._run < self._allowed_run

    @property
    def token_cost(self) -> float:
        """What a drafted token adds to a plain step, as a share of it."""
        return min((self._costs[length] - 1) / length for length in _LENGTHS[1:5])

    def restart(self) -> None:
        """Begin a sequence. Costs above their first guess fall a little, or a slow spell could bar a length."""
        self._plain = 0.0
        for length, guess in self._guesses.items():
            self._costs[length] -= max(self._costs[length] - guess, 0) / 20

    def choose(self, offers: Sequence[tuple[Iterator[float], int]]) -> list[int]:
        """A draft's length for each sequence, given its drafter's odds and its room. The likeliest tokens go first."""
        if not self._plain:
            return [0] * len(offers)
        if self._run >= self._allowed_run:
            self._allowed_run = min(2 * self._allowed_run, _LONGEST_RUN)
            return [0] * len(offers)
        ranked = sorted(
            ((survival, index) for index, offer in enumerate(offers) for survival in _survivals(*offer)), reverse=True
        )
        best, best_speed, tokens = 0, MARGIN, 1.0
        for length, (survival, _) in enumerate(ranked, 1):
            tokens += survival / self._sequences
            if length in self._costs and (speed := tokens / self._costs[length]) > best_speed:
                best, best_speed = length, speed
        owners = [index for _, index in ranked[:best]]
        return [owners.count(index) for index in range(len(offers))]

    def record(self, length: int, seconds: float) -> None:
        """Learn from a step that drafted and checked `length` tokens."""
        self._run = self._run + 1 if length else 0
        if not length:
            expected = self._plain or seconds
            self._plain = expected * math.exp(min(math.log(seconds / expected), _SURPRISE) / 2)
        elif self._plain:
            self._timings += 1
            doubt = max(2 / (self._timings + 1), 0.25)  # the first guesses give way quickly
            limit = _SURPRISE + doubt**2
            surprise = min(max(math.log(seconds / (self._plain * self._costs[length])), -limit), limit)
            self._longest_timed = max(self._longest_timed, length)
            for other, cost in self._costs.items():  # it tells of similar lengths too, and of those never tried
                likeness = 1 if other > self._longest_timed else min(other, length) / max(other, length)
                self._costs[other] = max(cost * math.exp(surprise * likeness * doubt), 1.0)
