"""What `profile` reports. These fields are its JSON, which docs/profile.md describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from llama_export.draft.trial import Trial

SCHEMA = "llama-export/profile/1"


@dataclass(frozen=True)
class Latency:
    p50: float
    p90: float
    p99: float
    samples: list[float]

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        milliseconds = np.multiply(seconds, 1000)
        p50, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
        return cls(p50, p90, p99, milliseconds.round(4).tolist())


@dataclass(frozen=True)
class Point:
    prompt_tokens: int
    new_tokens: int
    batch: int
    first_token_ms: Latency
    inter_token_ms: Latency | None  # None for a model that embeds or classifies
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None
    tokens_per_second: float
    bandwidth_share: float | None = None


@dataclass(frozen=True)
class OpTime:
    layer: str
    op: str
    prefill_ms: float
    decode_ms: float


@dataclass(frozen=True)
class Profile:
    artifact: str
    model: str
    revision: str | None
    adapter: str | None
    target: str
    precision: str
    runtime: str
    device: str
    threads: int
    max_batch: int
    load_seconds: float
    peak_host_bytes: int
    peak_device_bytes: int | None
    bandwidth_bytes_per_second: float
    points: list[Point]
    ops_prompt_tokens: int | None = None
    ops: list[OpTime] = field(default_factory=list)
    draft_head: Trial | None = None


@dataclass(frozen=True)
class Change:
    artifact: str
    figure: str
    baseline: float
    now: float
    worse_by: float
    passed: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: str = SCHEMA
    passed: bool = True
    date: str
    version: str
    runs: int
    profiles: list[Profile]
    changes: list[Change] = field(default_factory=list)
