"""The loop with a draft head, where the model and the head are functions and the clock counts their rows."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from llama_export.backends.protocol import Limits, StepOutput
from llama_export.generation.draft_head import DraftHead
from llama_export.generation.llm import LLM
from tests.generation.models import FunctionBackend, function_llm

VOCABULARY, HEAD_CONTEXT = 5000, 40
DOCUMENT = random.Random(0).sample(range(1, VOCABULARY), 150)


def extended(state, token):
    """A state is a hash of all the tokens so far, so a head that is given a wrong one cannot guess."""
    return (state * 31 + token + 7) % 1_000_003


def state_of(tokens):
    state = 0
    for token in tokens:
        state = extended(state, token)
    return state


def peaked(token, size=VOCABULARY, height=12.0):
    return np.where(np.arange(size) == token, height, 0).astype(np.float32)


def following(state):
    return 1 + state % (VOCABULARY - 1)


class Model(FunctionBackend):
    def step(self, step):
        output = super().step(step)
        self.clock.now += 1 + self.row_cost * (sum(self.steps[-1]) - 1)
        ends = [(each.slot, end + 1) for each in step.segments for end in range(each.end - each.rows, each.end)]
        states = [[state_of(self.cache[slot, :end].tolist())] for slot, end in ends]
        return output._replace(hidden=np.array(states, np.float32).reshape(-1, 1) if step.hidden else None)


class Head:
    """Its vocabulary is the model's backwards."""

    def __init__(self, clock, guess, slots):
        self.limits = Limits(VOCABULARY, HEAD_CONTEXT, slots, HEAD_CONTEXT, hidden=True, state_size=2)
        self.clock, self.guess, self.calls, self.closed, self.filled = clock, guess, 0, False, [0] * slots

    def step(self, step):
        self.limits.check(step)
        self.clock.now, self.calls = self.clock.now + 0.05, self.calls + 1
        for segment in step.segments:
            assert segment.start <= self.filled[segment.slot], "it would attend to rows that nobody wrote"
            self.filled[segment.slot] = segment.end
        lasts = step.states[np.cumsum([len(segment.tokens) for segment in step.segments]) - 1]
        states = [extended(int(last.sum()), each.tokens[-1]) for last, each in zip(lasts, step.segments, strict=True)]
        logits = np.array([self.guess(state)[::-1] for state in states])
        return StepOutput(logits.argmax(-1), logits, np.array(states, np.float32)[:, None])

    def close(self):
        self.closed = True


def good(state):
    return peaked(following(state) if state % 5 else 1, height=10)


@pytest.fixture
def make(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("loop", "draft_head"):
        monkeypatch.setattr(f"llama_export.generation.{module}.perf_counter", lambda: clock.now)

    def make(guess, predict=lambda tokens: peaked(following(state_of(tokens))), batch=1, mixed=True, row_cost=0.1):
        plain, backend = function_llm(predict, VOCABULARY, 400, batch, mixed=mixed)
        model = Model(predict, replace(backend.limits, hidden=True))
        model.clock, model.row_cost = clock, row_cost
        head = Head(clock, guess, batch if mixed else 1)
        llm = LLM(model, plain.manifest, None, DraftHead(head, range(VOCABULARY)[::-1], 1) if guess else None)
        return SimpleNamespace(llm=llm, plain=plain, head=head, clock=clock)

    return make


def speedup(setup, prompt=(3, 4, 5), tokens=150):
    started = setup.clock.now
    result = setup.llm.generate(list(prompt), max_new_tokens=tokens)
    assert result.token_ids == setup.plain.generate(list(prompt), max_new_tokens=tokens, speculate=False).token_ids
    return tokens / (setup.clock.now - started)


def test_a_good_head_gains_for_longer_than_its_own_cache_lasts(make):
    setup = make(good)
    assert speedup(setup, tokens=300) > 2
    setup.llm.close()
    assert setup.head.closed


@pytest.mark.parametrize(
    ("guess", "row_cost"),
    [(lambda _: peaked(1), 0.1), (lambda _: np.full(VOCABULARY, np.nan, np.float32), 0.1), (good, 1.2)],
    ids=["sure and wrong", "overflowing", "rows cost more than steps"],
)
def test_a_head_that_cannot_pay_is_left_out(make, guess, row_cost):
    setup = make(guess, row_cost=row_cost)
    speedup(setup, prompt=[9])
    assert speedup(setup, tokens=300) > 0.97


def test_copying_is_as_fast_with_a_head_that_knows_nothing_of_it(make):
    def copy(tokens):
        return peaked(DOCUMENT[len(tokens) % len(DOCUMENT)])

    without, beside = (speedup(make(guess, copy), DOCUMENT) for guess in (None, lambda _: peaked(1, height=7)))
    assert beside > 0.97 * without > 3


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.2, "seed": 4}])
def test_batches_and_reused_prefixes_give_the_same_tokens(make, mixed, options):
    setup = make(good, batch=3, mixed=mixed, row_cost=0.02)
    prompts = [DOCUMENT[:length] for length in (70, 3, 90, 71, 20)]

    def answers(llm, **more):
        requests = [llm.prepare(each, max_new_tokens=20 + len(each), **options, **more) for each in prompts]
        return list(llm.results(requests))

    results, expected = answers(setup.llm), answers(setup.plain, speculate=False, reuse_prefix=False)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert any(result.reused_tokens for result in results)
    assert (all if mixed else any)(result.accepted_tokens > 5 for result in results)


def test_a_request_that_does_not_speculate_never_runs_the_head(make):
    setup = make(good)
    assert not setup.llm.generate([3], max_new_tokens=20, speculate=False).drafted_tokens and not setup.head.calls
