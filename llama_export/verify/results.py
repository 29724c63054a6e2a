"""What `verify` reports. These fields are its JSON, which docs/verify.md describes."""

from dataclasses import dataclass, field

SCHEMA = "llama-export/verify/1"


@dataclass(frozen=True)
class Thresholds:
    """The most that may pass, and for the two `top1` the least. None is no limit."""

    kl: float
    max_kl: float | None = None
    relative_error: float | None = None
    top1: float | None = None
    cache_error: float | None = None
    sure_top1: float | None = None
    kl_of_one: float | None = None  # the limit of the mean for a check of one position; see `thresholds.mean_kl`
    skips_first: bool = False  # position 0 is left out, unless it is a prompt's last


@dataclass(frozen=True)
class Check:
    name: str
    positions: int
    max_error: float
    relative_error: float
    kl: float
    kl_limit: float
    max_kl: float
    worst_position: int
    top1: float
    passed: bool


@dataclass(frozen=True)
class Continuation:
    prompt: str
    output: str
    parts_at: int | None


@dataclass(frozen=True)
class Answer:
    prompt: str
    stage: str
    expected: str
    output: str
    same: bool


@dataclass(frozen=True)
class Comparison:
    stage: str
    runtime: str
    reference: str
    thresholds: Thresholds
    checks: list[Check]
    top1: float
    sure_top1: float | None
    cache_errors: list[float]
    continuations: list[Continuation]
    passed: bool


@dataclass(frozen=True)
class OutputCheck:
    """In place of a `Comparison`, for a model that embeds or classifies."""

    stage: str
    reference: str
    name: str
    positions: int
    error: float
    limit: float
    passed: bool


@dataclass(frozen=True)
class Fault:
    layer: str
    op: str | None
    detail: str
    rank: int | None = None  # of a split artifact, where it is known


@dataclass(frozen=True)
class WeightCheck:
    against: str
    faults: list[Fault]


@dataclass(frozen=True)
class OpError:
    name: str
    op: str
    error: float
    limit: float
    rank: int | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Layer:
    name: str
    error: float
    peak_activation: float
    peak_op: str
    ops: list[OpError]
    passed: bool


@dataclass(frozen=True)
class DraftCheck:
    answers: int
    same: int
    drafted_tokens: int
    accepted_tokens: int
    passed: bool


@dataclass(kw_only=True)
class Report:
    schema: str = SCHEMA
    passed: bool = False
    artifact: str
    model: str
    revision: str | None
    adapter: str | None
    date: str
    version: str
    target: str
    precision: str
    engine_run: bool | None = None
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    weights: WeightCheck = field(default_factory=lambda: WeightCheck("nothing", []))
    answers: list[Answer] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    outputs: list[OutputCheck] = field(default_factory=list)
    perplexity: dict[str, float] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    fault: Fault | None = None
    draft_head: DraftCheck | None = None
