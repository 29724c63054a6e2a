"""`profile`: planning a sweep and measuring each artifact over it."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from time import perf_counter

from llama_export.artifact.engine_form import USUAL_BATCH
from llama_export.artifact.hub import locate
from llama_export.artifact.manifest import Manifest, read_manifest
from llama_export.backends.host import default_threads
from llama_export.backends.protocol import Limits
from llama_export.backends.selection import rank_processes
from llama_export.draft.prompts import open_ended
from llama_export.draft.trial import run_trial
from llama_export.generation.tasks import require_task
from llama_export.loading import load
from llama_export.profile import machine
from llama_export.profile.ops import record_steps, summarize, write_trace
from llama_export.profile.regression import Shape, judge, read_baseline
from llama_export.profile.results import Point, Profile, Report
from llama_export.profile.timing import time_point
from llama_export.progress import log, track
from llama_export.report.provenance import this_version, today
from llama_export.targets import BackendChoice
from llama_torch.config import GENERATE
from llama_torch.errors import Error

PROMPT_TOKENS = (32, 256, 1024)
NEW_TOKENS = 64
_DRAFT_PROMPTS, _DRAFT_SECONDS = 8, 20


def profile(
    *artifacts: str | os.PathLike[str],
    prompt_tokens: Sequence[int] = (),
    new_tokens: int | None = None,
    batches: Sequence[int] = (),
    max_batch: int | None = None,
    runs: int = 3,
    ops: bool = False,
    trace: Path | None = None,
    baseline: Path | None = None,
    tolerance: float = 0.1,
    backend: BackendChoice = "auto",
    device: int = 0,
    threads: int | None = None,
) -> Report:
    """Measure each artifact at every prompt length and batch size, or at those of a saved `baseline`.

    Each is loaded with `max_batch` slots: by default its own number, or the largest batch if that is more.
    One artifact is measured in this process. Several each get a process, so that each has its own peak memory.
    """
    folders = [locate(artifact) for artifact in artifacts]
    manifests = [read_manifest(folder) for folder in folders]
    if (ops or trace) and backend == "torch":
        raise Error("--backend torch cannot time its ops. Leave it out, or --ops and --trace.")
    saved = read_baseline(baseline) if baseline else None
    if saved is None:
        sweeps = [_plan(manifests, prompt_tokens, new_tokens, batches, max_batch)] * len(folders)
    elif prompt_tokens or new_tokens or batches:
        raise Error("--baseline repeats the sweep that it saved. Leave out --prompt-tokens, --new-tokens and --batch.")
    elif len(sweeps := saved.shapes) != len(folders):
        raise Error(f"{baseline} holds {len(sweeps)} artifact(s), not {len(folders)}. Name as many, in the same order.")
    slots = [
        _check_sweep(folder, manifest, sweep, runs, max_batch)
        for folder, manifest, sweep in zip(folders, manifests, sweeps, strict=True)
    ]

    measure = _measure if len(folders) == 1 else _measure_apart
    profiles = [measure(*each, runs, backend, device, threads) for each in zip(folders, sweeps, slots, strict=True)]
    bandwidths: dict[str, float] = {}  # measured once, so that all shares on one device have one yardstick
    for index, (folder, manifest, measured) in enumerate(zip(folders, manifests, profiles, strict=True)):
        if measured.device not in bandwidths:
            with closing(machine.processor(folder, manifest, backend, device, measured.threads)) as processor:
                bandwidths[measured.device] = processor.bandwidth()
        step_bytes = machine.decode_bytes(folder, manifest, backend, on_gpu=measured.peak_device_bytes is not None)
        profiles[index] = _with_bandwidth(measured, bandwidths[measured.device], step_bytes)
    recorded = {}
    for index, (folder, manifest) in enumerate(zip(folders, manifests, strict=True) if ops or trace else ()):
        log.info("Timing each op of %s", folder)
        tokens = min(Limits.of(manifest).max_chunk, max(prompt for prompt, _, _ in sweeps[index]))
        steps = recorded[str(folder)] = record_steps(folder, manifest, tokens, backend, device, threads)
        profiles[index] = replace(profiles[index], ops_prompt_tokens=tokens, ops=summarize(folder, manifest, steps))
    if trace:
        write_trace(trace, recorded)
    report = Report(date=today(), version=this_version(), runs=runs, profiles=profiles)
    return judge(report, saved, tolerance) if saved else report


def _plan(
    manifests: list[Manifest], prompts: Sequence[int], new: int | None, batches: Sequence[int], slots: int | None
) -> list[Shape]:
    """What the caller left open is chosen to fit every artifact."""
    given = slots
    context, slots = min(m.max_context for m in manifests), slots or min(m.max_batch for m in manifests)
    if new is None and manifests[0].config.task != GENERATE:
        new, batches = 0, batches or (1, min(given or USUAL_BATCH, *map(_largest_batch, manifests)))
    elif new is None:
        new = max(2, min(NEW_TOKENS, context - max(prompts) if prompts else context // 2))
    prompts = prompts or [max(1, min(length, context - new)) for length in PROMPT_TOKENS]
    return [(prompt, new, batch) for batch, prompt in product(sorted({*(batches or (1, slots))}), sorted({*prompts}))]


def _largest_batch(manifest: Manifest) -> int:
    return manifest.engine["max_batch"] if manifest.engine else USUAL_BATCH


def _check_sweep(folder: Path, manifest: Manifest, sweep: list[Shape], runs: int, slots: int | None) -> int:
    """Return the slots to load it with."""
    for prompt, new, batch in sweep:
        if new:
            require_task(manifest, GENERATE, "Timing new tokens")
        if min(prompt, batch, runs) < 1 or (new < 2 and manifest.config.task == GENERATE):
            raise Error("--prompt-tokens, --batch and --runs must be at least 1, and --new-tokens at least 2.")
        if prompt + new > manifest.max_context:
            raise Error(
                f"{prompt:,} prompt tokens and {new:,} new ones do not fit {folder}'s context of "
                f"{manifest.max_context:,}. Ask for fewer, or export with a larger --max-context."
            )
        if slots and batch > slots:
            raise Error(f"A batch of {batch} does not fit --max-batch {slots}. Raise that, or leave it out.")
    return slots or max(manifest.max_batch, *(batch for _, _, batch in sweep))


def _measure(
    folder: Path, sweep: list[Shape], slots: int, runs: int, backend: BackendChoice, device: int, threads: int | None
) -> Profile:
    threads = threads or default_threads()
    manifest, points = read_manifest(folder), []
    with closing(machine.processor(folder, manifest, backend, device, threads)) as processor:
        started = perf_counter()
        with load(folder, backend=backend, device=device, threads=threads, max_batch=slots) as llm:
            load_seconds, runtime = perf_counter() - started, llm.backend.name
            for shape in track(sweep, f"Timing {folder}", len(sweep)):
                points.append(time_point(llm, *shape, runs))
                processor.note_memory()
            trial = run_trial(llm, open_ended(llm, _DRAFT_PROMPTS), _DRAFT_SECONDS) if llm.loop.head else None
            in_ranks = machine.rank_host_bytes() if rank_processes(manifest, backend) else 0
    return Profile(
        artifact=str(folder),
        model=str(manifest.source["model"]),
        revision=manifest.source.get("revision"),
        adapter=manifest.source.get("lora"),
        target=manifest.target,
        precision=manifest.precision,
        runtime=runtime,
        device=processor.name,
        threads=threads,
        max_batch=slots,
        load_seconds=load_seconds,
        peak_host_bytes=machine.peak_host_bytes() + in_ranks,
        peak_device_bytes=processor.peak_bytes,
        bandwidth_bytes_per_second=0,  # measured last, since its buffer would add to the peak
        points=points,
        draft_head=trial,
    )


def _with_bandwidth(measured: Profile, bandwidth: float, step_bytes: machine.DecodeBytes) -> Profile:
    def with_share(point: Point) -> Point:
        if point.decode_tokens_per_second is None:
            return point
        cache_bytes = step_bytes.cache(point.prompt_tokens + point.new_tokens // 2)
        read = point.decode_tokens_per_second * (step_bytes.weights / point.batch + cache_bytes)
        return replace(point, bandwidth_share=read / bandwidth)

    return replace(measured, bandwidth_bytes_per_second=bandwidth, points=[*map(with_share, measured.points)])


def _measure_apart(folder: Path, *settings: object) -> Profile:
    log.info("Timing %s", folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_measure, folder, *settings).result()  # type: ignore[arg-type]
        except BrokenProcessPool:
            raise Error(f"The process that timed {folder} died, perhaps short of memory. Profile it alone.") from None
