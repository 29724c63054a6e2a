"""Judging a model that embeds or classifies: by the error of its states or scores, which are no distributions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from llama_export.artifact.manifest import Manifest
from llama_export.artifact.probe import Probe
from llama_export.backends.protocol import Floats
from llama_export.backends.selfcheck import Replay, rounding_tolerance
from llama_export.divergence import squared_error
from llama_export.verify import thresholds
from llama_export.verify.baselines import Baselines
from llama_export.verify.comparison import Expected
from llama_export.verify.reference import Rows
from llama_export.verify.results import OutputCheck
from llama_export.verify.stages import GRAPH, Run

# Relative errors: the root mean square of the difference, over that of the reference.
_FP32 = 1e-4
_ROUNDING_CEILING = {"fp16": 0.03, "bf16": 0.15}
_ROUNDED_INPUTS = {"int8": 0.1, "int4": 0.15}
_QUANTIZED = {"int8": 0.12, "fp8": 0.25, "int4": 0.6}


def check_outputs(
    manifest: Manifest, probe: Probe, baselines: Baselines, runs: Sequence[Run], oracle: Any | None
) -> list[OutputCheck]:
    """Each stage against the eager model on the same weights, then on the checkpoint's; then that against `oracle`."""
    eager, original = baselines.same_weights, baselines.original
    checks: list[OutputCheck] = []
    expected = Expected(eager.name, eager.logits, runs)
    for run in runs:
        checks += _compare(run, expected, _arithmetic_limit(manifest, probe, run.stage == GRAPH))
        if run.probe_phases:
            replay = Replay.of(run.probe_phases, probe, manifest.dtype, squared_error)
            figures = math.sqrt(replay.divergence), math.sqrt(replay.tolerance)
            checks.append(
                OutputCheck(run.stage, eager.name, "self-check", probe.token_ids.size, *figures, replay.passed)
            )
    if original and original is not eager:
        expected = Expected(original.name, original.logits, runs)
        limit = _QUANTIZED[manifest.precision] if manifest.quantization else _rounding_limit(manifest, probe)
        checks += [check for run in runs for check in _compare(run, expected, limit)]
    if oracle:
        ours = expected.as_run("eager", "PyTorch (fp32)", runs[0])
        checks += _compare(ours, Expected("transformers", partial(_their_outputs, oracle), [ours]), _FP32)
    return checks


def _rounding_limit(manifest: Manifest, probe: Probe) -> float:
    return min(math.sqrt(rounding_tolerance(probe, manifest.dtype, squared_error)), _ROUNDING_CEILING[manifest.dtype])


def _arithmetic_limit(manifest: Manifest, probe: Probe, on_cpu: bool) -> float:
    if thresholds.rounds_inputs(manifest):
        return _ROUNDED_INPUTS[manifest.precision]
    return _FP32 if thresholds.computes_in(manifest, on_cpu) == "fp32" else _rounding_limit(manifest, probe)


def _compare(run: Run, expected: Expected, limit: float) -> Iterator[OutputCheck]:
    """All checks share one yardstick, since a few scores may all be near zero."""
    right = np.concatenate([expected[seen] for seen in run.observations])
    errors = iter(squared_error(right, np.concatenate([seen.logits for seen in run.observations])).tolist())
    by_check: dict[str, list[float]] = defaultdict(list)
    for seen in run.observations:
        by_check[seen.check] += [next(errors) for _ in seen.positions]
    for name, squares in by_check.items():
        error = math.sqrt(np.mean(squares))
        yield OutputCheck(run.stage, expected.name, name, len(squares), error, limit, error <= limit)


@torch.no_grad()
def _their_outputs(model: Any, wanted: Rows) -> Iterator[Floats]:
    for tokens, rows in wanted.items():
        states = model.base_model(torch.tensor([tokens[: max(rows) + 1]]), use_cache=False)[0][0, list(rows)]
        yield (model.score(states) if hasattr(model, "score") else states).numpy()
