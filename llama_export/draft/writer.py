"""Adding a trained head to an artifact, through the trace, quantization and lowering that the model went through."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from llama_export.artifact.atomic import check_rewritable, link_or_copy, seal, staged
from llama_export.artifact.draft_head import FOLDER, VOCABULARY, head_manifest, is_heads, with_head_engine
from llama_export.artifact.hub import is_downloaded
from llama_export.artifact.manifest import DTYPES, MODEL, TRACED, Manifest, check_files, read_manifest
from llama_export.backends.trt.build import build_engine, check_buildable
from llama_export.backends.trt.library import RTX
from llama_export.generation.tasks import require_task
from llama_export.graph.lowering import TABLES, define_functions, lower
from llama_export.graph.trace import ROPE_TABLES, trace
from llama_export.graph.weight_stream import WeightStream
from llama_export.quantize.plan import Plan
from llama_torch.config import GENERATE, Config
from llama_torch.errors import Error
from llama_torch.rope import rope_tables

STATES_WEIGHT = "embedding.states.weight"


class TrainedHead(NamedTuple):
    config: Config
    weights: dict[str, Tensor]  # by stored name
    vocabulary: list[int]
    state_sizes: Tensor  # the typical size of each of its input states' values


def check_addable(folder: Path, manifest: Manifest, device: int = 0) -> None:
    """Refuse, before any long work, an artifact that cannot be given a head."""
    require_task(manifest, GENERATE, "A draft head")
    if manifest.tensor_parallel > 1:
        raise Error(f"{folder} is split over ranks, where a draft head does not run. Export without --tensor-parallel.")
    if (folder / FOLDER).exists() and not manifest.draft_head:
        raise Error(f"{folder / FOLDER} is not the artifact's, and would be replaced. Move it out.")
    if not manifest.sha256:
        raise Error(f"{folder} has format 1, which cannot hold a draft head. Export it again.")
    if is_downloaded(folder):
        raise Error(f"{folder} is a download. Copy it to a folder of your own, and train that.")
    check_rewritable(folder)
    check_files(folder, manifest, *(name for name in manifest.files if not is_heads(name)))
    if manifest.engine:
        check_buildable(replace(manifest, plugins=False), _gpus(manifest.engine), device)


def _gpus(engine: dict[str, Any]) -> list[str]:
    """The head's engine is for the GPUs that the model's is for. The data-centre library builds for its own."""
    return engine["gpus"] if engine["library"] == RTX else []


def add_head(folder: Path, before: Manifest, head: TrainedHead, training: dict[str, Any], device: int = 0) -> None:
    """It replaces any earlier head. The folder holds its earlier artifact or the whole new one, whatever happens."""
    stored = before.quantized and ("fp8" if before.quantized == "fp8" else "int8")
    record = {"config": head.config.to_dict(), "quantization": stored and {"format": stored}, "training": training}
    manifest = replace(before, draft_head=record | {"engine": None})
    kept = [name for name in before.files if not is_heads(name)]
    with staged(folder, keep_foreign=True) as staging:
        if read_manifest(folder) != before:  # from here on the lock keeps other writers out
            raise Error(f"{folder} changed while its draft head was being trained. Train it again.")
        check_files(folder, before, *kept)
        for name in kept:
            link_or_copy((folder / name).resolve(), staging / name)
        (staging / FOLDER).mkdir()
        _write_graphs(staging / FOLDER, head_manifest(manifest), head)
        (staging / FOLDER / VOCABULARY).write_text(json.dumps(head.vocabulary), "utf-8")
        if before.engine:
            engine = build_engine(staging / FOLDER, head_manifest(manifest), _gpus(before.engine), device)
            manifest = with_head_engine(manifest, engine)
        seal(staging, manifest, {name: before.sha256[name] for name in kept})


def _write_graphs(folder: Path, manifest: Manifest, head: TrainedHead) -> None:
    config, dtype = head.config, getattr(torch, DTYPES[manifest.dtype])
    plan = Plan(manifest.quantized, manifest.spec, dtype)
    traced = trace(config, dtype, manifest.max_context)
    with WeightStream(folder, dtype) as stream:
        for name, values in zip(ROPE_TABLES, rope_tables(config, manifest.max_context), strict=True):
            stream.write(name, values)
        for name, weight in head.weights.items():
            # A model's last states have a few values far larger than the rest, which would coarsen their rounding.
            divisors = head.state_sizes if name == STATES_WEIGHT and plan.input_bits else None
            stream.write(name, plan.in_8_bits(weight.float(), divisors) if plan.format else weight.clone())
        stream.attach(traced)
    ir.save(lower(traced, TABLES[manifest.spec.lowering]), folder / MODEL)
    define_functions(traced)
    ir.save(traced, folder / TRACED)
