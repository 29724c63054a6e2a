"""The model's answers, with the hidden state and the likeliest tokens at each of their steps."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from llama_export.backends.protocol import Floats
from llama_export.draft.prompts import Tokens
from llama_export.generation.llm import LLM
from llama_export.generation.options import GREEDY
from llama_export.generation.request import Request
from llama_export.generation.results import Update
from llama_export.generation.sampling import top_ids

ANSWER_TOKENS = 160
_LIKELIEST = 12
_FEWEST_TOKENS = 64  # are recorded, however short the time is
_OPTIONS: dict[str, Any] = GREEDY | {"top_k": 20, "top_p": 1, "min_p": 0, "speculate": False}

_Rows = list[tuple[np.ndarray, np.ndarray, Floats]]  # for each token: the state, the likeliest tokens and their logits


class Answers:
    """Answers end to end, with a row for each token. Memory is taken as they come, up to `most_bytes`."""

    def __init__(self, hidden_size: int, most_bytes: int) -> None:
        rows = most_bytes // (2 * hidden_size + 6 * _LIKELIEST + 8)
        self.size = self.count = 0  # tokens, and answers
        self.tokens = np.empty(rows, np.int32)
        self.places = np.empty(rows, np.int32)  # in its answer
        self.states = np.empty((rows, hidden_size), bfloat16)  # from which it was chosen
        self.likeliest = np.empty((rows, _LIKELIEST), np.int32)  # the tokens that the model favoured,
        self.chances = np.empty((rows, _LIKELIEST), np.float16)  # and their probabilities among themselves

    @property
    def full(self) -> bool:
        return self.size == len(self.tokens)

    def record(self, llm: LLM, prompts: Iterator[Tokens], temperature: float, go_on: Callable[[], bool]) -> None:
        """Keep every slot busy for as long as there are prompts and room, and `go_on` says so."""
        running: dict[Request, _Rows] = {}
        errors: deque[Exception] = deque()

        def note(update: Update) -> None:
            errors.extend(filter(None, [update.error]))

        while (
            not self.full and not errors and (go_on() or self.size + sum(map(len, running.values())) < _FEWEST_TOKENS)
        ):
            if len(running) < llm.backend.limits.max_batch and (prompt := next(prompts, None)):
                options: Any = _OPTIONS | {"temperature": temperature, "seed": self.count + len(running)}
                request = llm.prepare(prompt, max_new_tokens=ANSWER_TOKENS, **options)
                request.read_states = partial(_note_rows, running.setdefault(request, []))
                request.always_needs_logits = True
                llm.loop.submit(request, note)
                continue
            if not running:
                break
            llm.loop.step()
            for request in [request for request in running if request.done]:
                self._add(request, running.pop(request))
        for request, rows in running.items():
            request.cancel()
            self._add(request, rows)
        if errors:
            raise errors[0]

    def _add(self, request: Request, rows: _Rows) -> None:
        if not (rows := rows[: len(self.tokens) - self.size]):
            return
        states, likeliest, scores = zip(*rows, strict=True)
        span = slice(self.size, self.size + len(rows))
        weights = np.exp(scores - np.max(scores, -1, keepdims=True))
        self.tokens[span], self.places[span] = request.tokens[request.prompt_tokens :][: len(rows)], range(len(rows))
        self.states[span], self.likeliest[span] = states, likeliest
        self.chances[span] = weights / weights.sum(-1, keepdims=True)
        self.size, self.count = span.stop, self.count + 1


def _note_rows(rows: _Rows, hidden: Floats, logits: Floats | None) -> None:
    assert logits is not None
    for state, scores in zip(hidden, logits, strict=True):
        ids = top_ids(scores, _LIKELIEST)[:_LIKELIEST]
        rows.append((state.astype(bfloat16), ids, scores[ids]))
