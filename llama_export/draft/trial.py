"""What speculation gains a loaded model, measured beside plain decoding of the same prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from llama_export.generation.llm import LLM
from llama_export.generation.options import GREEDY
from llama_export.generation.results import Result

_NEW_TOKENS = 128


@dataclass(frozen=True)
class Trial:
    prompts: int
    acceptance: float  # the share of drafted tokens that were right
    tokens_per_step: float
    plain_tokens_per_second: float
    tokens_per_second: float
    speedup: float

    def __str__(self) -> str:
        return (
            f"{self.acceptance:.0%} of drafted tokens were accepted, which made {self.tokens_per_step:.2f} tokens a "
            f"step and {self.tokens_per_second:,.0f} a second: {self.speedup:.2f} times plain decoding's "
            f"{self.plain_tokens_per_second:,.0f}"
        )


def both_ways(llm: LLM, prompt: Sequence[int], **options: Any) -> tuple[Result, Result]:
    """Without speculation and with it."""
    options = GREEDY | {"max_new_tokens": _NEW_TOKENS, "reuse_prefix": False} | options
    return llm.generate(prompt, **options, speculate=False), llm.generate(prompt, **options, speculate=True)


def run_trial(llm: LLM, prompts: Sequence[Sequence[int]], most_seconds: float) -> Trial:
    """Greedy answers, timed from their first token on. No prompt is begun after `most_seconds`."""
    both_ways(llm, prompts[0], max_new_tokens=32, ignore_eos=True)  # a GPU prepares each shape when it first meets it
    pairs, deadline = [], monotonic() + most_seconds
    for prompt in prompts:
        pairs.append(both_ways(llm, prompt, min_tokens=2))
        if monotonic() > deadline:
            break
    plain, drafted = zip(*pairs, strict=True)
    tokens, accepted = _decoded(drafted), sum(result.accepted_tokens for result in drafted)
    before, after = _rate(plain), _rate(drafted)
    return Trial(
        prompts=len(pairs),
        acceptance=accepted / max(sum(result.drafted_tokens for result in drafted), 1),
        tokens_per_step=tokens / max(tokens - accepted, 1),
        plain_tokens_per_second=before,
        tokens_per_second=after,
        speedup=after / before if before else 1.0,
    )


def _decoded(results: Sequence[Result]) -> int:
    return sum(len(result.token_ids[1:]) for result in results)


def _rate(results: Sequence[Result]) -> float:
    return _decoded(results) / sum(result.seconds - (result.first_token_seconds or 0) for result in results)
