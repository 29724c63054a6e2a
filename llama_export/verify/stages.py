"""The runtimes that can compute an artifact on this machine, and what each gives."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort
import psutil

from llama_export import targets
from llama_export.artifact.manifest import MODEL, TRACED, WEIGHTS, Manifest
from llama_export.artifact.probe import Probe
from llama_export.backends import selection
from llama_export.backends.ort.cpu import CpuBackend, session_options
from llama_export.backends.protocol import Backend, Floats
from llama_export.backends.selfcheck import Phase, run_probe
from llama_export.progress import log
from llama_export.verify import perplexity, scenarios, thresholds
from llama_export.verify.scenarios import Observation
from llama_export.verify.workload import Workload
from llama_torch.errors import Error

GRAPH, KERNELS, ENGINE, TORCH = "graph", "kernels", "engine", "torch"

_BACKENDS = ("auto", "onnxruntime", "torch")
_FEWEST_SLOTS = 3  # enough for a step that leaves out a slot between two others


class Runtimes(NamedTuple):
    """The options that say what runs, and on what."""

    skip_graph: bool
    backend: str
    device: int
    threads: int | None


class Stage(NamedTuple):
    name: str
    open: Callable[[], Backend]
    replays_probe: bool = True  # as `load` does, so that what it would refuse cannot pass


@dataclass(frozen=True)
class Run:
    stage: str
    runtime: str
    continuations: list[list[Observation]]  # for each prompt
    others: list[Observation]
    perplexity: float | None = None
    cache: Floats | None = None  # after the short sequence
    probe_phases: dict[str, Phase] = field(default_factory=dict)

    @property
    def on_prompts(self) -> list[Observation]:
        return [seen for continuation in self.continuations for seen in continuation]

    @property
    def observations(self) -> list[Observation]:
        return self.on_prompts + self.others


def cpu_graph(manifest: Manifest) -> str:
    """Plugins exist only in TensorRT; the traced graph carries a definition of each."""
    return TRACED if manifest.plugins else MODEL


def cpu_options(manifest: Manifest, threads: int | None) -> ort.SessionOptions:
    options = session_options(threads)
    widening = 16 if manifest.quantization else 1 if manifest.dtype == "fp32" else 4
    too_large = widening * manifest.size(WEIGHTS) > psutil.virtual_memory().available / 2
    if too_large and manifest.spec.runner != targets.KERNELS:
        # Each weight then stays in its file, and is converted anew whenever a step uses it.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "ConstantFolding")
    return options


def plan_stages(
    folder: Path, manifest: Manifest, runtimes: Runtimes, needs_engine: bool
) -> tuple[list[Stage], list[str]]:
    """Each stage that can run, and a note on each that cannot."""
    skip_graph, backend, device, threads = runtimes
    if backend not in _BACKENDS:
        raise Error(f"There is no backend {backend!r}. Choose one of {', '.join(_BACKENDS)}.")
    has_kernels = selection.has_kernels(manifest)
    if has_kernels or manifest.spec.on_gpu:  # a user may load it with more slots than it was exported with
        most = manifest.engine.get("max_batch", 1) if manifest.engine else _FEWEST_SLOTS
        manifest = replace(manifest, max_batch=max(manifest.max_batch, min(_FEWEST_SLOTS, most)))
    # Without the self-check, which would refuse a wrong runtime before this could say where it is wrong.
    opener = partial(selection.open_backend, folder, manifest, device=device, threads=threads, self_check=False)
    stages, notes = [], []
    if skip_graph:
        notes.append("The graph was not run on the CPU, as asked.")
    else:
        graph = partial(CpuBackend, folder, manifest, cpu_options(manifest, threads), cpu_graph(manifest), mapped=True)
        stages.append(Stage(GRAPH, graph, replays_probe=False))
        if manifest.plugins:
            notes.append(f"The CPU cannot run TensorRT plugins, so the graph checked there is {TRACED}.")
    if has_kernels and backend == "onnxruntime":
        notes.append("The compiled kernels, which run this artifact by default, were not run, as asked.")
    elif has_kernels:  # the probe's tolerance leaves no room for activations rounded to 8 bits
        stages.append(Stage(KERNELS, partial(opener, "auto"), replays_probe=not thresholds.rounds_inputs(manifest)))
    if manifest.spec.on_gpu:
        if reason := selection.why_not_runnable(folder, manifest, device):
            if needs_engine:
                raise Error(f"The engine is required, and cannot run here. {reason}")
            notes.append(f"The engine itself was NOT run, only its graph on the CPU. {reason}")
        else:
            stages.append(Stage(ENGINE, partial(opener, "auto")))
    if backend == "torch":
        stages.append(Stage(TORCH, partial(opener, "torch")))
    if not stages:
        raise Error(f"With --skip-graph, nothing of {folder} can run on this machine. Leave that option out.")
    return stages, notes


def run_stage(stage: Stage, work: Workload, probe: Probe) -> Run:
    with closing(stage.open()) as backend:
        log.info("Running the %s on %s", "artifact" if stage.name == TORCH else stage.name, backend.name)
        phases = run_probe(backend, probe) if stage.replays_probe else {}
        # The long sequence goes first, so that the prompts find stale rows beyond their own.
        others = list(scenarios.walk_context(backend, work.long_sequence))
        continuations = [scenarios.continue_prompt(backend, prompt, work.new_tokens) for prompt in work.prompts]
        sequences = [seen[0].tokens for seen in continuations]
        cache = scenarios.cache_after(backend, work.short_sequence)
        if backend.limits.max_batch > 1:
            others += scenarios.ragged_batch(backend, [work.long_sequence, *(s for s in sequences if len(s) > 8)])
            others += scenarios.mixed_steps(backend, work.short_sequence)
        measured = perplexity.of_backend(backend, work.windows) if work.windows else None
        return Run(stage.name, backend.name, continuations, others, measured, cache, phases)
