"""A verification's outcome in plain words."""

from collections.abc import Iterator

from llama_export.report.blocks import Verdict
from llama_export.verify import scenarios
from llama_export.verify.results import Comparison, Report
from llama_export.verify.stages import ENGINE, GRAPH, KERNELS, TORCH

STAGES = {
    GRAPH: "the ONNX graph",
    KERNELS: "our CPU kernels",
    ENGINE: "the GPU engine",
    TORCH: "the PyTorch backend",
    "eager": "our PyTorch model",
}
CHECKS = {
    scenarios.PREFILL: "reading a prompt",
    scenarios.DECODE: "writing token by token",
    scenarios.CHUNKS: "a long text read in pieces",
    scenarios.BUCKETS: "crossing lengths 16, 32, 64...",
    scenarios.LAST: "the end of the long text",
    scenarios.BATCH: "several requests at once",
    scenarios.MIXED: "reading and writing at once",
    "self-check": "the test stored at export",
}
_SAME_TEXT = "Its tokenizer, chat template and stop tokens are the checkpoint's."


def verdict(report: Report) -> Verdict:
    text, details = _pass(report) if report.passed else _failure(report)
    return Verdict(text, report.passed, [*details, *_answers(report), *report.remarks], report.notes)


def _pass(report: Report) -> tuple[str, list[str]]:
    engine = " The engine was not run." if report.engine_run is False else ""
    if report.weights.against != "checkpoint":
        return f"PASS, in part: the artifact is intact, but it was NOT compared with its checkpoint.{engine}", []
    if report.precision == "fp32":
        return f"PASS: the artifact computes what its checkpoint does.{engine}", [_SAME_TEXT]
    close = f"PASS: the artifact is as close to its checkpoint as {report.precision} should be.{engine}"
    if report.outputs:
        error = max(check.error for check in report.outputs if check.reference == "the checkpoint")
        return close, [_SAME_TEXT, f"Its results are within {error:.1%} of the checkpoint's, as a root mean square."]
    worst = min((each for each in report.comparisons if each.reference == "the checkpoint"), key=lambda c: c.top1)
    positions = sum(check.positions for check in worst.checks)
    return (
        close,
        [_SAME_TEXT, f"It chose the same next token as the checkpoint at {worst.top1:.0%} of {positions:,} positions."],
    )


def _failure(report: Report) -> tuple[str, list[str]]:
    reasons = [*report.failures, *(_reason(each) for each in report.comparisons if not each.passed)]
    reasons += [
        f"The results of {STAGES[check.stage]} are too far from those of {check.reference} in: "
        f"{CHECKS.get(check.name, check.name)}."
        for check in report.outputs
        if not check.passed
    ]
    if fault := report.fault:
        reasons.insert(
            0, f"first in {in_rank(fault.layer, fault.rank)}{f', {fault.op}' if fault.op else ''}: {fault.detail}."
        )
    return f"FAIL: {reasons[0]}", reasons[1:]


def in_rank(place: str, rank: int | None) -> str:
    return place if rank is None else f"{place} of rank {rank}"


def _reason(comparison: Comparison) -> str:
    who, reference = STAGES[comparison.stage], comparison.reference
    if failed := [CHECKS.get(check.name, check.name) for check in comparison.checks if not check.passed]:
        return f"The results of {who} are too far from those of {reference} in: {'; '.join(failed)}."
    if comparison.top1 < (least := comparison.thresholds.top1 or 0):
        return f"Only {comparison.top1:.0%} of the choices of {who} are those of {reference}; {least:.0%} must be."
    if comparison.sure_top1 is not None and comparison.sure_top1 < (least := comparison.thresholds.sure_top1 or 0):
        return f"Where {reference} is sure, {who} follows it {comparison.sure_top1:.0%} of the time, not {least:.0%}."
    return f"The attention cache of {who} is too far from that of {reference}."


def _answers(report: Report) -> Iterator[str]:
    prompts = {answer.prompt for answer in report.answers}
    whose = "the checkpoint's" if report.weights.against == "checkpoint" else "PyTorch's on the same weights"
    if differing := {answer.prompt for answer in report.answers if not answer.same}:
        advice = ": read them, or make that a failure with --require same-answers" if report.passed else ""
        yield f"The answers to {len(differing)} of {len(prompts)} prompt(s) differ from {whose}{advice}."
    elif prompts:
        yield f"Every answer is the same as {whose}."
