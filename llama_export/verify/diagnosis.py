"""Looking inside the graph, op by op: to place a failure, or to find a fault that the logits hide."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from llama_export.artifact.manifest import Manifest
from llama_export.backends.protocol import Floats
from llama_export.progress import log
from llama_export.report.op_labels import op_labels
from llama_export.verify import thresholds
from llama_export.verify.comparison import cache_fault
from llama_export.verify.layers import compare_layers, first_fault
from llama_export.verify.op_outputs import tap
from llama_export.verify.ranks import compare_ranks
from llama_export.verify.reference import Eager
from llama_export.verify.results import Layer, Report
from llama_export.verify.stages import GRAPH, Run, cpu_graph, cpu_options
from llama_export.verify.texts import Tokens


class Inside(NamedTuple):
    layers: list[Layer]
    results: dict[str, Tensor]  # of the eager ops
    cache: Floats


def look_inside(folder: Path, manifest: Manifest, eager: Eager, threads: int | None, tokens: Tokens) -> Inside:
    log.info("Comparing each operation with PyTorch's")
    labels = op_labels(folder, manifest)
    observed, held = tap(folder, cpu_graph(manifest), manifest, cpu_options(manifest, threads), labels, tokens)
    limit = partial(thresholds.op_error, manifest)
    if manifest.tensor_parallel > 1:
        return Inside(compare_ranks(eager, manifest.tensor_parallel, tokens, observed, labels, limit), {}, held)
    return Inside(*compare_layers(eager, tokens, observed, labels, limit), held)


def judge_single_ops(report: Report, inside: Inside, run: Run) -> None:
    """Fail the report for a wrong op.

    More outputs can change how a graph is compiled, so the copy speaks for the artifact only if both leave the very
    same cache.
    """
    if run.stage != GRAPH or not np.array_equal(inside.cache, np.asarray(run.cache)):
        report.notes.append("Single operations were not judged, so a small fault in one may hide in the rounding.")
    elif first_fault(inside.layers):
        report.passed = False


def place_fault(report: Report, layers: list[Layer]) -> None:
    report.layers, odd = layers, first_fault(layers)
    if not report.passed:
        found = [odd, *report.weights.faults]
        found += [cache_fault(each.stage, each.cache_errors, each.thresholds) for each in report.comparisons]
        report.fault = next(filter(None, found), None)
    elif odd:
        report.remarks.append(f"The results are within their limits, but look at {odd.layer}: {odd.detail}.")
