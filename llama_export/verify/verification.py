"""`verify`: run every stage, judge each against the eager model, and on a failure look for its place."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import torch

from llama_export.artifact.hub import locate
from llama_export.artifact.manifest import WEIGHTS, Manifest, damage, parse_manifest
from llama_export.artifact.probe import Probe, read_probe
from llama_export.backends.protocol import Limits
from llama_export.generation.tasks import require_task
from llama_export.generation.text import Codec, Prompt
from llama_export.loading import read_tokenizer
from llama_export.progress import log
from llama_export.report.provenance import this_version, today
from llama_export.verify import diagnosis, perplexity, pooled, reference, text_checks, texts, thresholds
from llama_export.verify.answers import side_by_side
from llama_export.verify.baselines import Baselines, changed_sources, open_baselines, source_of
from llama_export.verify.comparison import Expected, compare, with_self_check, worst_sequence
from llama_export.verify.draft_head import check_draft_head
from llama_export.verify.files import damaged_files
from llama_export.verify.polygraphy_files import check_tensor_folder, save_tensors
from llama_export.verify.pretrained import load_pretrained
from llama_export.verify.results import Answer, Comparison, Report
from llama_export.verify.scenarios import BATCH
from llama_export.verify.stages import ENGINE, GRAPH, Run, Runtimes, plan_stages, run_stage
from llama_export.verify.texts import Tokens
from llama_export.verify.weights import check_weights
from llama_export.verify.workload import Workload, plan_workload
from llama_torch.config import GENERATE
from llama_torch.errors import Error

CHECKPOINT, SAME_ANSWERS = "checkpoint", "same-answers"
_REQUIREMENTS = (CHECKPOINT, ENGINE, SAME_ANSWERS)


def verify(
    artifact: str | os.PathLike[str],
    *,
    prompts: Sequence[Prompt] = (),
    new_tokens: int = 32,
    context: int | None = None,
    checkpoint: str | None = None,
    lora: str | None = None,
    require: Collection[str] = (),
    against_transformers: bool = False,
    perplexity_text: str | None = None,
    max_kl: float | None = None,
    layers: bool = False,
    tensors: Path | None = None,
    skip_graph: bool = False,
    backend: str = "auto",
    device: int = 0,
    threads: int | None = None,
) -> Report:
    """Check an artifact. `checkpoint` and `lora` name new places for what it was exported from.

    `require` may hold "checkpoint" and "engine", without which it will then not go on, and "same-answers".
    """
    folder, require = locate(artifact), {require} if isinstance(require, str) else {*require}
    manifest, intact = parse_manifest(folder)
    _check_options(folder, manifest, require, max_kl, tensors)
    generates = manifest.config.task == GENERATE
    if perplexity_text is not None or max_kl is not None or SAME_ANSWERS in require:
        require_task(manifest, GENERATE, "Each of --perplexity, --max-kl and --require same-answers")
    source = source_of(manifest, checkpoint, lora)
    report = Report(
        artifact=str(folder),
        model=str(source["model"]),
        revision=source["revision"],
        adapter=source["lora"],
        date=today(),
        version=this_version(),
        target=manifest.target,
        precision=manifest.precision,
        engine_run=False if manifest.spec.on_gpu else None,
    )
    log.info("Checking the files")
    damaged = damaged_files(folder, manifest, intact)
    report.failures += damaged.values()
    if not manifest.sha256:
        report.notes.append("This artifact has format 1, without hashes of its files. Export it again to get them.")
    manifest = replace(manifest, sha256={})  # from here on, changed weights are run to find the place
    weights = manifest.paths(WEIGHTS)
    if damaged.keys() - {*weights} or any(damage(folder, manifest, name) for name in weights):
        report.notes.append("The model was not run, since its files cannot be trusted.")
        return report

    if threads:
        torch.set_num_threads(threads)
    limits, probe, tokenizer = Limits.of(manifest), read_probe(folder, manifest), read_tokenizer(folder, manifest)
    codec = Codec(tokenizer, manifest.text, limits)
    work = plan_workload(codec, limits, prompts, new_tokens if generates else 1, context, perplexity_text)
    stages, notes = plan_stages(folder, manifest, Runtimes(skip_graph, backend, device, threads), ENGINE in require)
    needed = bool(checkpoint or lora or against_transformers or max_kl is not None or require - {ENGINE})
    baselines = open_baselines(folder, manifest, source, needed, {"model": checkpoint, "lora": lora})
    oracle = None
    if against_transformers and generates:
        oracle = reference.open_transformers(source, manifest.config, tokenizer is not None)

    log.info("Checking the stored weights and the tokenizer")
    report.weights = check_weights(folder, manifest, probe, baselines.stored, baselines.original)
    if found := baselines.checkpoint:
        report.remarks += changed_sources(manifest, found)
        report.failures += text_checks.differences(tokenizer, manifest, found, oracle)
    runs = [run_stage(stage, work, probe) for stage in stages]
    judge = _Judge(folder, manifest, probe, codec, work, baselines, runs)
    if generates:
        report.comparisons, suspect = judge.arithmetic()
        report.comparisons += judge.beyond_arithmetic(max_kl, oracle)
        report.answers, report.perplexity = judge.answers(report.comparisons), judge.perplexities()
    else:
        theirs = load_pretrained(source, manifest.config) if against_transformers else None
        report.outputs, suspect = pooled.check_outputs(manifest, probe, baselines, runs, theirs), work.short_sequence
    if SAME_ANSWERS in require and not all(answer.same for answer in report.answers):
        report.failures.append("An answer differs from the checkpoint's, and --require same-answers was given.")
    report.notes = baselines.notes + notes + judge.gaps() + report.notes
    report.engine_run = any(run.stage == ENGINE for run in runs) if manifest.spec.on_gpu else None
    report.passed = not report.weights.faults and all(comparison.passed for comparison in report.comparisons)
    report.passed &= all(check.passed for check in report.outputs)
    judge.diagnose(report, suspect, layers, tensors, threads)
    if manifest.draft_head and report.passed and not report.failures:
        check_draft_head(report, folder, manifest, work.prompts, Runtimes(skip_graph, backend, device, threads))
    report.passed &= not report.failures
    return report


def _check_options(
    folder: Path, manifest: Manifest, require: set[str], max_kl: float | None, tensors: Path | None
) -> None:
    if unknown := sorted(require - {*_REQUIREMENTS}):
        raise Error(f"{unknown[0]!r} cannot be required. Choose from {', '.join(_REQUIREMENTS)}.")
    if ENGINE in require and not manifest.spec.on_gpu:
        raise Error(f"{folder} is a {manifest.target} artifact, which has no engine. Leave out --require engine.")
    if max_kl is not None and not manifest.quantization:
        raise Error(f"--max-kl is what quantization may cost, and {folder} is not quantized. Leave it out.")
    if tensors and manifest.tensor_parallel > 1:
        raise Error(f"{folder} is split, and Polygraphy runs one rank alone. Use --layers to compare each rank's ops.")
    if tensors:
        check_tensor_folder(tensors, folder)


@dataclass
class _Judge:
    """The questions that are asked of the stages' results, in the order that `verify` asks them."""

    folder: Path
    manifest: Manifest
    probe: Probe
    codec: Codec
    work: Workload
    baselines: Baselines
    runs: list[Run]

    def __post_init__(self) -> None:
        self._compare = partial(compare, prompts=self.work.prompts, show=partial(texts.show, self.codec))

    @cached_property
    def _expected(self) -> Expected:
        eager = self.baselines.same_weights
        return Expected(eager.name, eager.logits, self.runs)

    def arithmetic(self) -> tuple[list[Comparison], Tokens]:
        """Each stage against the eager model on the same weights, and the sequence most worth a closer look."""
        expected, comparisons = self._expected, []
        caches = self.baselines.same_weights.caches(self.work.short_sequence)
        for run in self.runs:
            limits = thresholds.arithmetic(self.manifest, self.probe, on_cpu=run.stage == GRAPH)
            comparison = self._compare(run, expected, limits, caches)
            comparisons.append(with_self_check(comparison, run.probe_phases, self.probe, self.manifest.dtype))
        failed = [run for run, comparison in zip(self.runs, comparisons, strict=True) if not comparison.passed]
        return comparisons, worst_sequence(failed[0], expected) if failed else self.runs[0].on_prompts[0].tokens

    def beyond_arithmetic(self, max_kl: float | None, oracle: reference.Transformers | None) -> list[Comparison]:
        """What narrow weights cost each stage, and then our eager model against transformers."""
        runs, expected, original, comparisons = self.runs, self._expected, self.baselines.original, []
        if original and original is not self.baselines.same_weights:
            runs = [replace(run, others=[]) for run in runs]
            expected = Expected(original.name, original.logits, runs)
            limits = thresholds.overall(self.manifest, self.probe, max_kl)
            comparisons += [self._compare(run, expected, limits) for run in runs]
        if oracle:
            ours = expected.as_run("eager", "PyTorch (fp32)", runs[0])
            theirs = Expected("transformers", partial(reference.transformers_logits, oracle.model), [ours])
            comparisons.append(self._compare(ours, theirs, replace(thresholds.FP32, cache_error=None)))
        return comparisons

    def answers(self, comparisons: list[Comparison]) -> list[Answer]:
        eager = self.baselines.original or self.baselines.stored
        against = [comparison for comparison in comparisons if comparison.reference == eager.name]
        return side_by_side(eager, self.codec, self.work, self.runs, against)

    def gaps(self) -> list[str]:
        notes = []
        if (reached := len(self.work.long_sequence)) < (context := self.manifest.max_context):
            notes.append(f"Positions past {reached:,} were not checked; --context {context} reaches the last.")
        if not any(seen.check == BATCH for run in self.runs for seen in run.others):
            notes.append("No batch was run: the artifact has one cache slot.")
        return notes

    def perplexities(self) -> dict[str, float]:
        if not self.work.windows:
            return {}
        eager = perplexity.of_eager(self.baselines.original or self.baselines.stored, self.work.windows)
        return {"eager": eager} | {run.stage: run.perplexity for run in self.runs if run.perplexity is not None}

    def diagnose(
        self, report: Report, suspect: Tokens, layers: bool, tensors: Path | None, threads: int | None
    ) -> None:
        """Compare single ops: on a failure, on request, and where rounded activations could hide a wrong one."""
        eager, short = self.baselines.same_weights, self.work.short_sequence
        look = cache(partial(diagnosis.look_inside, self.folder, self.manifest, eager, threads))
        if report.passed and thresholds.rounds_inputs(self.manifest):
            diagnosis.judge_single_ops(report, look(short), self.runs[0])
            suspect = suspect if report.passed else short
        if layers or tensors or not report.passed:
            inside = look(suspect := suspect[: len(short)])
            diagnosis.place_fault(report, inside.layers)
            if tensors:
                save_tensors(tensors, self.manifest, suspect, inside.results, eager.caches(suspect))
