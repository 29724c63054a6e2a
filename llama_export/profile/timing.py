"""Timing generation: through the loop that users' requests go through, or on a backend alone."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from llama_export.backends.protocol import Backend, Segment, Step
from llama_export.generation.llm import LLM
from llama_export.generation.options import GREEDY
from llama_export.generation.results import Update
from llama_export.profile.results import Latency, Point
from llama_torch.config import EMBED

# Every token costs one full step, and every prompt is read whole.
PLAIN: dict[str, Any] = GREEDY | {"ignore_eos": True, "speculate": False, "reuse_prefix": False}


def time_point(llm: LLM, prompt_tokens: int, new_tokens: int, batch: int, runs: int) -> Point:
    """One whole run warms up, since a GPU prepares each shape the first time that it meets it."""
    random = np.random.default_rng(0)
    prompts = random.integers(llm.manifest.config.vocab_size, size=(runs + 1, batch, prompt_tokens)).tolist()
    if not new_tokens:
        return _pooled_point(llm, prompts)
    times = np.array([token_times(llm, some, new_tokens) for some in prompts][1:])  # [runs, batch, new_tokens]
    all_started = times[..., 0].max(1)
    # Decode is timed while the whole batch generates: from the last request's first token to the first request's last.
    steps = np.diff(times[:, 0])[times[:, 0, :-1] >= all_started[:, None]]
    return Point(
        prompt_tokens,
        new_tokens,
        batch,
        first_token_ms=Latency.of(times[..., 0].ravel().tolist()),
        inter_token_ms=Latency.of(np.diff(times).ravel().tolist()),
        prefill_tokens_per_second=batch * prompt_tokens / float(all_started.mean()),
        decode_tokens_per_second=batch / float(steps.mean()) if steps.size else None,
        tokens_per_second=batch * new_tokens / float(times.max((1, 2)).mean()),
    )


def _pooled_point(llm: LLM, runs: list[list[list[int]]]) -> Point:
    """A model that embeds or classifies only reads. Its first token is the result for the whole batch."""
    call, times = llm.embed if llm.manifest.config.task == EMBED else llm.classify, [perf_counter()]
    for prompts in runs:
        call(prompts)
        times.append(perf_counter())
    seconds, batch, length = np.diff(times)[1:], len(prompts), len(prompts[0])
    rate = batch * length / float(seconds.mean())
    return Point(length, 0, batch, Latency.of(seconds.tolist()), None, rate, None, rate)


def token_times(llm: LLM, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[list[float]]:
    """When each token of each request reached its caller. A step returns only once the device has finished."""
    arrivals: list[list[tuple[float, Update]]] = [[] for _ in prompts]
    started = perf_counter()
    for prompt, inbox in zip(prompts, arrivals, strict=True):
        request = llm.prepare(prompt, max_new_tokens=new_tokens, **PLAIN | options)
        llm.loop.submit(request, lambda update, inbox=inbox: inbox.append((perf_counter(), update)))  # type: ignore[misc]
    while llm.loop.waiting or llm.loop.running:
        llm.loop.step()
    for inbox in arrivals:
        if error := inbox[-1][1].error:
            raise error
    return [[time - started for time, update in inbox for _ in update.token_ids] for inbox in arrivals]


def step_seconds(backend: Backend, prompt: Sequence[int], steps: int) -> np.ndarray:
    """How long each step of greedy generation takes in slot 0. The first reads the prompt, which must fit one step."""
    segment, times = Segment(0, 0, prompt), [perf_counter()]
    for _ in range(steps):
        chosen = backend.step(Step([segment], logits=False)).next_tokens
        segment = Segment(0, segment.end, chosen.tolist())
        times.append(perf_counter())
    return np.diff(times)
