"""Artifacts of random weights on a GPU: each is held to the eager model's probe, and timed."""

import shutil
import time
import timeit
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import gpu_backends
from benchmarks.gpu_jobs import Figures
from benchmarks.shapes import write_random_checkpoint
from llama_export import export
from llama_export.artifact.engine_form import SLICES
from llama_export.artifact.manifest import read_manifest
from llama_export.artifact.probe import read_probe
from llama_export.backends.cuda import driver
from llama_export.backends.protocol import Backend, Segment, Step
from llama_export.backends.selection import open_backend
from llama_export.backends.selfcheck import replay_probe
from llama_export.building import rebuild
from llama_export.profile.timing import step_seconds

PROMPT_TOKENS, NEW_TOKENS = 512, 128
BATCHES = (1, 4, 8, 16, 32)  # on each side of the most rows that the provider's ordinary kernels take


def _export(work: Path, name: str, shape: str, **options: Any) -> Path:
    for other in set(work.glob("checkpoint-*")) - {source := work / f"checkpoint-{shape}"}:
        shutil.rmtree(other)  # one on the disk at a time
    options |= gpu_backends.export_options(name)
    return export(write_random_checkpoint(source, shape), work / "artifact", calibration="none", **options)


def _parity(backend: Backend, folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    replay = replay_probe(backend, read_probe(folder, manifest), manifest.dtype)
    return {
        "passed": replay.passed,
        "ran_on": backend.name,
        "nats_from_eager": {phase: nats if np.isfinite(nats) else None for phase, nats in replay.phases.items()},
        "tolerance": replay.tolerance,
    }


def _measure(folder: Path, name: str) -> dict[str, Any]:
    manifest = read_manifest(folder)
    with closing(open_backend(folder, manifest, gpu_backends.GPU_BACKENDS[name].backend, self_check=False)) as backend:
        parity = _parity(backend, folder)
        prompt = np.random.default_rng(0).integers(backend.limits.vocab_size, size=PROMPT_TOKENS).tolist()
        _warm_up, *runs = (1000 * step_seconds(backend, prompt, 1 + NEW_TOKENS) for _ in range(4))
    return parity | {
        "prefill_ms": round(median(run[0] for run in runs), 2),
        "decode_ms_per_token": round(median(step for run in runs for step in run[1:]), 3),
        "engine": manifest.engine,
    }


def latency(work: Path, name: str, shape: str, quantize: str | None = None) -> Figures:
    started = time.perf_counter()
    folder = _export(work, name, shape, quantize=quantize, max_batch=2)
    yield "writing and exporting", {"seconds": round(time.perf_counter() - started, 1)}
    yield "as exported", _measure(folder, name)
    if quantize and read_manifest(folder).engine:  # with fewer bytes of weights, the cache's share shows best
        rebuild(folder, gpu_backends.export_options(name).get("gpus", ()), cache_access=SLICES)
        yield "copying the cache's rows in use", _measure(folder, name)


def on_two_gpus(work: Path, name: str, shape: str) -> Figures:
    """A split model over NCCL: as `latency` measures it, and then once it has captured its graphs as a server does."""
    folder = _export(work, name, shape, max_batch=2, tensor_parallel=2)
    yield "2 ranks", _measure(folder, name)
    with closing(open_backend(folder, read_manifest(folder), gpu_backends.GPU_BACKENDS[name].backend)) as backend:
        backend.warm_up()
        yield "2 ranks, warmed up", _parity(backend, folder)


def provider_products(work: Path, shape: str) -> Figures:
    """The CUDA provider's two families of quantized kernels, in a one-token step of each size of batch."""
    from llama_export.backends.ort.cuda import CudaBackend

    for quantize in ("int8", "int4"):
        folder = _export(work, "cuda", shape, quantize=quantize, max_batch=max(BATCHES), max_context=256)
        for family, bits in {"ordinary": (), "weight-only": (4, 8)}.items():
            with closing(CudaBackend(folder, read_manifest(folder), driver.find_gpu(), weight_only=bits)) as backend:
                figures = _parity(backend, folder) | {"step_ms": {size: _step_ms(backend, size) for size in BATCHES}}
            yield f"{quantize}, {family}", figures


def _step_ms(backend: Backend, batch: int) -> float:
    step = Step([Segment(slot, 0, [slot]) for slot in range(batch)], logits=False)
    _capture, *times = timeit.repeat(partial(backend.step, step), number=1, repeat=21)
    return round(1000 * median(times), 3)
