"""Replaying an artifact's probe on a backend, and judging the result against what rounding alone would do.

`load` and `verify` both take their tolerance and their way of stepping from here.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llama_export.artifact.manifest import ENGINE, MODEL, PROBE, WEIGHTS, Manifest, cure_for
from llama_export.artifact.probe import Probe, read_probe
from llama_export.backends.protocol import Backend, Floats, Ints, Segment, Step
from llama_export.divergence import Measure, kl, measure_for
from llama_export.progress import log
from llama_export.user_cache import cache_path, fingerprint, recall, remember
from llama_torch.config import EMBED
from llama_torch.errors import Error

# Kernels round at other points than the probe's eager model did, and some keep RoPE or softmax in 16 bits.
_TIMES_THE_MEAN, _TIMES_THE_WORST = 10, 8
_FLOOR = {"fp32": 1e-6, "fp16": 1e-5, "bf16": 1e-4}  # nats; for models so flat that rounding barely shows


def rounding_tolerance(probe: Probe, dtype: str, measure: Measure = kl) -> float:
    """The mean KL divergence, in nats, that computing in `dtype` may cost this model."""
    by_sequence = measure(probe.logits, probe.rounded_logits).mean(-1)
    return float(min(_TIMES_THE_MEAN * by_sequence.mean(), _TIMES_THE_WORST * by_sequence.max())) + _FLOOR[dtype]


def checked_step(backend: Backend, *segments: Segment) -> tuple[Floats, Ints]:
    """A copy of a step's logits, and its greedy choices.

    Greedy generation never sees the logits, so a choice that is not their largest turns its row into NaN.
    """
    chosen, logits, _ = backend.step(Step(segments))
    assert logits is not None
    if backend.limits.task == EMBED:  # it chooses nothing
        return logits.copy(), np.zeros_like(chosen)
    known = chosen.clip(0, logits.shape[-1] - 1)
    right = (known == chosen) & (logits[np.arange(len(known)), known] == logits.max(-1))
    return np.where(right[:, None], logits, np.float32("nan")), np.where(right, known, 0)


class Phase(NamedTuple):
    """What one way of stepping gave, a row for each position."""

    positions: Ints
    exact: Floats
    logits: Floats


@dataclass(frozen=True)
class Replay:
    phases: dict[str, float]  # the mean KL divergence from the exact logits, in nats, for each way of stepping
    tolerance: float

    @classmethod
    def of(cls, phases: Mapping[str, Phase], probe: Probe, dtype: str, measure: Measure = kl) -> "Replay":
        nats = {name: float(measure(phase.exact, phase.logits).mean()) for name, phase in phases.items()}
        return cls(nats, rounding_tolerance(probe, dtype, measure))

    @property
    def worst_phase(self) -> str:
        return max(self.phases, key=self.phases.__getitem__)

    @property
    def divergence(self) -> float:
        return self.phases[self.worst_phase]

    @property
    def passed(self) -> bool:
        return self.divergence <= self.tolerance


def run_probe(backend: Backend, probe: Probe) -> dict[str, Phase]:
    """Run the probe through prefill, cached steps and, given two slots, a ragged batch. This overwrites the cache."""
    first, second = probe.token_ids.tolist()
    half = min(len(first) // 2, backend.limits.max_chunk)
    # Each phase finds the other sequence in its slot, so a stale or unmasked row cannot pass for the right one.
    phases = {
        "prefill": _phase(backend, probe.logits[:1], _chunks(first, half)),
        "cached steps": _phase(backend, probe.logits[1:], _chunks(second, 1)),
    }
    if backend.limits.max_batch > 1:
        phases["batch"] = _phase(backend, probe.logits, _batch(first, second, lead=max(half // 2, 1)))
    return phases


def replay_probe(backend: Backend, probe: Probe, dtype: str) -> Replay:
    return Replay.of(run_probe(backend, probe), probe, dtype, measure_for(backend.limits.task))


def require_probe(backend: Backend, folder: Path, manifest: Manifest, circumstances: object) -> None:
    """Refuse a backend that fails the probe. A pass is remembered until the files or the circumstances change."""
    files, batched = fingerprint(folder, ENGINE, MODEL, WEIGHTS, PROBE), backend.limits.max_batch > 1
    record = cache_path("probes", files, backend.name, batched, circumstances)
    if recall(record):
        return
    log.info("Checking the model once with %s", backend.name)
    remember(record, repr(require_passing(backend, folder, manifest)).encode())


def require_passing(backend: Backend, folder: Path, manifest: Manifest) -> Replay:
    replay = replay_probe(backend, read_probe(folder, manifest), manifest.dtype)
    if not replay.passed:
        raise Error(
            f"{backend.name} gives wrong results for this model, so it will not generate: in {replay.worst_phase} it "
            f"is {replay.divergence:.2g} nats from the eager model, and rounding explains {replay.tolerance:.2g}. "
            f"Run `llama-export verify {folder}` to find where, or export with another --target."
        )
    return replay


def require_sound_weights(backend: Backend, folder: Path, manifest: Manifest) -> None:
    """Weights exported in format 1 had no hash, even if `build` has since given them one.

    They are held once to what they did have: checksums, or else the probe.
    """
    if manifest.source_sha256 or not (folder / WEIGHTS).exists():  # an engine runs without that file
        return
    if recall(record := cache_path("weights", fingerprint(folder, WEIGHTS, PROBE))):
        return
    probe = read_probe(folder, manifest)
    if manifest.quantization:
        from llama_export.artifact.checksums import checksums

        sound = list(checksums(folder).values()) == probe.checksums.tolist()
    else:
        sound = replay_probe(backend, probe, manifest.dtype).passed
    if not sound:
        raise Error(
            f"The artifact is damaged: {folder / WEIGHTS} does not give the results that it gave at export. "
            f"{cure_for(folder)}; `llama-export verify {folder}` finds the place."
        )
    remember(record, b"sound")


def _phase(backend: Backend, exact: Floats, steps: Iterable[list[Segment]]) -> Phase:
    """`exact` holds the right logits for each slot's sequence."""
    logits, places = [], []
    for segments in steps:
        logits.append(checked_step(backend, *segments)[0])
        places += [(segment.slot, at) for segment in segments for at in range(segment.start, segment.end)]
    slots, positions = np.array(places).T
    return Phase(positions, exact[slots, positions], np.concatenate(logits))


def _chunks(tokens: list[int], size: int) -> Iterator[list[Segment]]:
    for start in range(0, len(tokens), size):
        yield [Segment(0, start, chunk := tokens[start : start + size], len(chunk))]


def _batch(first: list[int], second: list[int], lead: int) -> Iterator[list[Segment]]:
    """The second sequence starts `lead` tokens ahead, in the second slot."""
    yield [Segment(1, 0, second[:lead], lead)]
    for at in range(len(first) - lead):
        yield [Segment(0, at, [first[at]]), Segment(1, at + lead, [second[at + lead]])]
