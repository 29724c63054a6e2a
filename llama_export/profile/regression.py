"""Holding a profile against one saved earlier."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from llama_export.generation.text_files import read_text
from llama_export.profile.results import SCHEMA, Change, Report
from llama_torch.errors import Error

Shape = tuple[int, int, int]  # prompt tokens, new tokens, batch


@dataclass(frozen=True)
class Baseline:
    """For each saved artifact, in order."""

    shapes: list[list[Shape]]
    figures: list[dict[str, float]]


def read_baseline(path: Path) -> Baseline:
    try:
        saved = json.loads(read_text(path))
        if saved["schema"] != SCHEMA:
            raise ValueError(f"its schema is {saved['schema']}")
        baseline = Baseline(
            [[_shape(point) for point in profile["points"]] for profile in saved["profiles"]],
            [_figures(profile) for profile in saved["profiles"]],
        )
        if not all(baseline.shapes) or not all(0 < x < float("inf") for f in baseline.figures for x in f.values()):
            raise ValueError("a figure is missing or not positive")
    except (ValueError, KeyError, TypeError, RecursionError) as cause:
        raise Error(f"{path} is not a saved profile ({cause!r}). Make one with `profile DIR --json > FILE`.") from None
    return baseline


def judge(report: Report, baseline: Baseline, tolerance: float) -> Report:
    """Compare each artifact with the saved one in the same place. `tolerance` is a fraction."""
    changes = []
    for profile, saved in zip(report.profiles, baseline.figures, strict=True):
        for figure, now in _figures(asdict(profile)).items():
            if before := saved.get(figure):
                worse_by = (before / now if figure.startswith("tokens/s") else now / before) - 1
                changes.append(Change(profile.artifact, figure, before, now, worse_by, worse_by <= tolerance))
    return replace(report, changes=changes, passed=all(change.passed for change in changes))


def _shape(point: dict[str, Any]) -> Shape:
    return int(point["prompt_tokens"]), int(point["new_tokens"]), int(point["batch"])


def _figures(profile: dict[str, Any]) -> dict[str, float]:
    """Those steady enough to fail a job on: tails and load times move with whatever else the machine does."""
    figures = {"peak host MB": profile["peak_host_bytes"] / 1e6}
    if profile["peak_device_bytes"]:
        figures["peak device MB"] = profile["peak_device_bytes"] / 1e6
    for point in profile["points"]:
        where = "prompt {}, {} new, batch {}".format(*_shape(point))
        figures[f"first token ms, {where}"] = point["first_token_ms"]["p50"]
        if point["inter_token_ms"]:
            figures[f"inter-token ms, {where}"] = point["inter_token_ms"]["p50"]
        figures[f"tokens/s, {where}"] = point["tokens_per_second"]
    return figures
