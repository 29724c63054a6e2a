"""Calibration on a GPU, with random weights: held to the CPU's result on a small model, and timed on a large one."""

import time
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.gpu_jobs import Figures
from benchmarks.published import PUBLISHED
from benchmarks.shapes import random_model, write_random_checkpoint
from llama_export.quantize.plan import Plan
from llama_export.quantize.quantizer import Quantizer
from llama_export.targets import TARGETS
from llama_torch.checkpoint import Checkpoint, open_checkpoint
from llama_torch.streamed import read_parts

_LARGE = "llama-2-7b"
_SMALL = {"num_hidden_layers": 3, "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1024, "head_dim": 32}
_CASES = [("cpu", "int8", None), ("cpu", "int4", None), ("tensorrt", "int4", None), ("cuda", "int4", "none")]
_SCATTER = 0.2  # of the KL: another order of sums sends some weights to the other neighbouring code


def _plan(target: str, format: str) -> Plan:
    return Plan(format, TARGETS[target], torch.bfloat16 if TARGETS[target].on_gpu else torch.float32)


def _kl(checkpoint: Checkpoint, plan: Plan, calibration: str | None) -> float:
    quantizer = Quantizer(checkpoint, plan, calibration)
    for part, weights in read_parts(checkpoint.config, checkpoint.read):
        quantizer.quantize(part, weights)
    return quantizer.report()["kl"]


def figures(work: Path) -> Figures:
    random_model(PUBLISHED["qwen3-0.6b"] | _SMALL | {"tie_word_embeddings": False}).save_pretrained(work / "small")
    checkpoint = open_checkpoint(str(work / "small"))
    for target, format, calibration in _CASES:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        on_gpu = _kl(checkpoint, _plan(target, format), calibration)
        with patch("torch.cuda.is_available", return_value=False):
            on_cpu = _kl(checkpoint, _plan(target, format), calibration)
        passed = torch.cuda.max_memory_allocated() > held and abs(on_gpu / on_cpu - 1) < _SCATTER
        name = f"{target} {format}" + ", uncalibrated" * bool(calibration)
        yield name, {"passed": passed, "kl_on_gpu": on_gpu, "kl_on_cpu": on_cpu}

    checkpoint = open_checkpoint(str(write_random_checkpoint(work / "large", _LARGE, layers=2)))
    quantizer, seconds = Quantizer(checkpoint, _plan("tensorrt", "int4"), None), 0.0
    for part, weights in islice(read_parts(checkpoint.config, checkpoint.read), 3):
        started = time.perf_counter()
        quantizer.quantize(part, weights)
        seconds = time.perf_counter() - started
    peak = torch.cuda.max_memory_allocated() / 1e9
    yield f"a layer of {_LARGE} at int4", {"seconds": round(seconds, 2), "peak_gpu_gb": round(peak, 1)}
