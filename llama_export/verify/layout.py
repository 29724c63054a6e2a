"""A verification as tables and charts, for a reader who has seen no docs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from os.path import commonprefix

from llama_export.report import provenance
from llama_export.report.blocks import Block, Cell, Chart, Marked, Table
from llama_export.verify.results import Answer, Comparison, Layer, OutputCheck, Report
from llama_export.verify.verdict import CHECKS, STAGES, in_rank, verdict

FP16_MAX = 65504.0
_LISTED = 10  # of wrong weights, and of prompts; the JSON has all
_PROMPT_CHARACTERS = 200

_FIGURES = (
    "At each position in a text, a model scores every token that could come next. Divergence (KL, in nats) is how far "
    "two models' probabilities lie apart: 0 is identical, and 1 is very different."
)


def title(report: Report) -> str:
    name = provenance.model_name(report.model, report.revision, report.adapter)
    return provenance.title(f"Verification of {name}", report.date, report.version)


def blocks(report: Report) -> Iterator[Block]:
    yield verdict(report)
    yield f"Artifact: {report.artifact} ({report.precision}, for the {report.target} target)."
    if report.outputs:
        yield _outputs(report)
    elif report.comparisons:
        yield from (_answers(report), _summary(report))
    if faults := report.weights.faults:
        more = f"The first {_LISTED} of {len(faults)}." if len(faults) > _LISTED else ""
        rows = [[in_rank(fault.layer, fault.rank), fault.detail] for fault in faults[:_LISTED]]
        yield Table("Wrong weights", ["Layer", "What is wrong"], rows, text_columns=2, note=more)
    if report.perplexity:
        rows = [[STAGES[stage], f"{value:,.4f}"] for stage, value in report.perplexity.items()]
        note = "How surprising the model finds your text. Lower is better, and a sound artifact is near PyTorch."
        yield Table("Perplexity", ["Computed by", "Perplexity"], rows, note=note)
    if report.layers:
        yield from _layers(report.layers)
    yield from map(_comparison, report.comparisons)


def _answers(report: Report) -> Table:
    """Stages that give one answer share a row."""
    stages: dict[tuple[str, str], list[Answer]] = defaultdict(list)
    for answer in sorted(report.answers, key=lambda answer: answer.same):
        stages[answer.prompt, answer.output].append(answer)
    every_stage = {answer.stage for answer in report.answers}
    rows: list[list[Cell]] = []
    for answers in list(stages.values())[:_LISTED]:
        first, names = answers[0], dict.fromkeys(answer.stage for answer in answers)
        shared = len(commonprefix([first.expected, first.output]))  # noqa: RUF071 - of texts, not paths
        prompt = first.prompt if len(first.prompt) <= _PROMPT_CHARACTERS else f"...{first.prompt[-_PROMPT_CHARACTERS:]}"
        outcome = "same" if first.same else "differs"
        outcome += "" if names.keys() == every_stage else f", on {' and '.join(STAGES[name] for name in names)}"
        rows.append([prompt, Marked(first.expected, shared), Marked(first.output, shared), outcome])
    reference = "The checkpoint's answer" if report.weights.against == "checkpoint" else "PyTorch's answer"
    note = "Each always takes its likeliest next token. After one other choice, two answers go their own ways."
    note += f" The first {_LISTED} of {len(stages)}; --json has all." if len(stages) > _LISTED else ""
    return Table("Answers", ["Prompt", reference, "The artifact's answer", ""], rows, text_columns=4, note=note)


def _summary(report: Report) -> Table:
    held_to = "the checkpoint's" if report.weights.against == "checkpoint" else "the results stored at export"
    rows: list[list[Cell]] = [[f"The stored weights, against {held_to}", "", "", "", not report.weights.faults]]
    for each in report.comparisons:
        worst = max(each.checks, key=lambda check: _badness(check.kl) / (check.kl_limit or 1))
        limits = each.thresholds
        figures = [
            f"{worst.kl:.2g} (limit {worst.kl_limit:.2g})",
            _share(each.top1, limits.top1),
            _share(each.sure_top1, limits.sure_top1),
        ]
        rows.append([_subject(each), *figures, each.passed])
    header = ["Compared", "Divergence", "Same next token", "Where it is sure", "Result"]
    note = f"{_FIGURES} Each row shows its worst situation. The reference runs in plain PyTorch, in fp32. "
    note += "It is sure where it gives one token more than half of the probability."
    if any(each.reference not in ("the checkpoint", "transformers") for each in report.comparisons):
        note += " A comparison on the artifact's own, rounded weights shows errors of arithmetic alone."
    return Table("How close it is", header, rows, note=note)


def _outputs(report: Report) -> Table:
    worst: dict[str, OutputCheck] = {}
    for check in sorted(report.outputs, key=lambda check: _badness(check.error) / check.limit):
        worst[_subject(check)] = check
    rows: list[list[Cell]] = [
        [subject, CHECKS.get(c.name, c.name), f"{c.error:.2g}", f"{c.limit:.2g}", c.passed]
        for subject, c in sorted(worst.items())
    ]
    note = (
        "At each position in a text, the model gives the state that is pooled into an embedding, or a classifier's "
        "scores. The error is their distance from the reference's, over its size: 0.01 is 1%. The reference runs in "
        "plain PyTorch, in fp32."
    )
    return Table("How close it is", ["Compared", "Worst situation", "Error", "At most", "Result"], rows, 2, note=note)


def _subject(comparison: Comparison | OutputCheck) -> str:
    stage = STAGES[comparison.stage]
    return f"{stage[0].upper()}{stage[1:]}, against {comparison.reference}"


def _share(value: float | None, least: float | None) -> str:
    return "" if value is None else f"{value:.1%}" + (f" (needs {least:.0%})" if least else "")


def _comparison(comparison: Comparison) -> Table:
    rows: list[tuple[Cell, ...]] = [
        (
            CHECKS.get(c.name, c.name),
            str(c.positions),
            *(f"{x:.2g}" for x in (c.kl, c.kl_limit, c.max_kl, c.relative_error)),
            f"{c.top1:.1%}",
            c.passed,
        )
        for c in comparison.checks
    ]
    limits, note = comparison.thresholds, f"Run on {comparison.runtime}."
    if limits.skips_first:
        note += " The scores after a prompt's first token count only if it is the whole prompt."
    if limits.max_kl is not None:
        note += f" The worst position may diverge by {limits.max_kl:.2g}."
    if limits.relative_error is not None:
        note += f" A score may be off by {limits.relative_error:g} of the largest."
    if errors := comparison.cache_errors:
        worst = max(errors, key=_badness)
        note += (
            f" The keys and values that attention keeps are furthest off in layers.{errors.index(worst) // 2}: "
            f"by {worst:.2g} of their size, where {limits.cache_error:g} may pass."
        )
    header = ["Situation", "Positions", "Divergence", "At most", "Worst position", "Score error", "Same next token"]
    return Table(_subject(comparison), [*header, "Result"], rows, page_only=comparison.passed, note=note)


def _badness(error: float) -> float:
    return math.inf if math.isnan(error) else error


def _layers(layers: list[Layer]) -> Iterator[Block]:
    worst = [max(layer.ops, key=lambda op: (not op.passed, _badness(op.error))) for layer in layers]
    axis = f"layer (-1 is the embedding, {len(layers) - 2} the head)"
    errors = {
        "built up so far": dict(enumerate((layer.error for layer in layers), -1)),
        "worst operation, on its own": dict(enumerate((op.error for op in worst), -1)),
    }
    yield Chart("Error by layer", "lines", axis, "relative error", errors, log_y=True)
    peaks = dict(enumerate((layer.peak_activation for layer in layers), -1))
    ranges = {"largest value computed": peaks, "fp16 overflows here": dict.fromkeys(peaks, FP16_MAX)}
    yield Chart("Largest value by layer", "lines", axis, "magnitude", ranges, log_y=True)
    rows: list[tuple[Cell, ...]] = [
        (
            layer.name,
            in_rank(op.op, op.rank),
            *(f"{x:.2g}" for x in (op.error, op.limit, layer.error)),
            f"{layer.peak_activation:,.1f}",
            f"{layer.peak_activation / FP16_MAX:.1%}",
            layer.passed,
        )
        for layer, op in zip(layers, worst, strict=True)
    ]
    header = ["Layer", "Worst operation", "Its error", "At most", "Built up", "Largest value", "Of fp16's range"]
    note = (
        "Each operation of the ONNX graph is repeated in PyTorch on the same input, so its error is its own. "
        "Errors are relative: 0.01 is 1%. Built up is the error of the layer's output, with all earlier layers'."
    )
    yield Table("Layer by layer", [*header, "Result"], rows, text_columns=2, note=note)
