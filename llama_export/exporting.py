"""`export`: a checkpoint becomes an artifact."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from llama_export.artifact.atomic import check_replaceable, leftover_bytes, seal, staged
from llama_export.artifact.checksums import probe_checksums
from llama_export.artifact.hashes import hashing
from llama_export.artifact.manifest import DRAFT, DTYPES, MODEL, TOKENIZER, TRACED, WEIGHTS, Manifest
from llama_export.artifact.probe import write_probe
from llama_export.artifact.text import Text
from llama_export.artifact.tokenizer_config import TOKENIZER_CONFIG, tokenizer_config
from llama_export.backends.cuda.driver_version import check_driver
from llama_export.backends.trt.build import build_engine, check_buildable, has_gpu
from llama_export.graph.lowering import TABLES, define_functions, lower
from llama_export.graph.probe import ProbeRun, probe_tokens
from llama_export.graph.rewrite import Table
from llama_export.graph.split_stream import SplitStream
from llama_export.graph.trace import ROPE_TABLES, trace
from llama_export.graph.weight_stream import WeightStream, read_ahead
from llama_export.progress import log, track
from llama_export.quantize.plan import Plan, check_format
from llama_export.quantize.prequantized import settle_import
from llama_export.quantize.quantizer import Quantizer
from llama_export.sizing import check_resources, default_context
from llama_export.targets import TARGETS, DtypeName, FormatName, Target, TargetName
from llama_torch.checkpoint import Checkpoint, open_checkpoint
from llama_torch.checkpoint.tokenizer import VOCABULARY_FILES
from llama_torch.config import Config, check_context, check_split
from llama_torch.errors import Error
from llama_torch.rope import rope_tables
from llama_torch.streamed import read_parts


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    target: TargetName = "auto",
    dtype: DtypeName | None = None,
    quantize: FormatName | None = None,
    max_context: int | None = None,
    max_batch: int = 1,
    lora: str | os.PathLike[str] | None = None,
    *,
    calibration: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    rope_scaling: str | None = None,
    plugins: bool = False,
    gpus: Sequence[str] = (),
    tensor_parallel: int = 1,
) -> Path:
    """Write the artifact of `model`, a Hugging Face id or a folder, to `output`, and return that folder.

    `max_context` defaults to 2,048 tokens, or the model's own limit if that is less. `calibration` is a text
    file for `quantize` to calibrate on, or "none". `gpus` names the compute capabilities that a TensorRT engine is for.
    `tensor_parallel` splits the model across that many GPUs.
    A failure leaves whatever was at `output` as it was.
    """
    folder = Path(output).expanduser()
    spec = _target_named(choose_target(target, tensor_parallel))
    _check_ranks(spec, tensor_parallel, plugins)
    _check_options(spec, dtype, max_context, max_batch, tensorrt_only=plugins or bool(gpus))
    calibration = None if calibration is None else os.fspath(calibration)
    check_format(quantize, spec, calibration)
    table = _plugin_table() if plugins else TABLES[spec.lowering]
    check_replaceable(folder)
    check_driver(spec, for_this_machine=target == "auto" or (spec.has_engine and not gpus))

    checkpoint = open_checkpoint(os.fspath(model), revision, os.fspath(lora) if lora else None, rope_scaling)
    config, text = checkpoint.config, checkpoint.text
    if not text.tokenizer_json:
        log.warning(
            f"{checkpoint.origin['model']} has no tokenizer, so the artifact will take token ids and not text. "
            f"To give it one, copy the base model's tokenizer files there ({', '.join(VOCABULARY_FILES)}: "
            "whichever it has, with tokenizer_config.json and any chat_template.jinja), and export again."
        )
    computed = dtype or _default_dtype(spec, config)
    plan = Plan(quantize, spec, getattr(torch, DTYPES[computed]))
    checkpoint = settle_import(checkpoint, plan, computed)
    quantizer = Quantizer(checkpoint, plan, calibration) if quantize or checkpoint.prequantized else None
    stored = quantizer.format if quantizer else None
    manifest = Manifest(
        source=checkpoint.origin,
        config=config,
        target=spec.name,
        dtype=computed,
        max_context=max_context or default_context(config),
        max_batch=max_batch,
        text=Text.of(text),
        quantization={"format": stored} if stored else None,
        plugins=plugins,
        tensor_parallel=tensor_parallel,
        hidden_output=True,
        versions={name: version(name) for name in ("llama-export", "torch", "onnx", "onnxscript")},
    )
    check_context(config, manifest.max_context)
    check_split(config, tensor_parallel, bool(stored))
    sizes = manifest.max_context, max_batch, folder.parent, leftover_bytes(folder), tensor_parallel
    check_resources(config, spec, manifest.dtype, stored, *sizes)
    if spec.has_engine:
        check_buildable(manifest, gpus)

    with staged(folder) as staging, hashing(checkpoint.files) as source_hashes:
        if (folder / DRAFT).is_dir():
            log.warning("%s has a trained draft head, which this export replaces too. Ctrl-C keeps both", folder)
        weights_hashes = _write_graphs(staging, checkpoint, manifest, table, quantizer)
        manifest = replace(manifest, source_sha256=source_hashes())
        if quantizer:
            manifest = replace(manifest, quantization=quantizer.report())
            del quantizer
            torch.cuda.empty_cache()  # the builder needs the same GPU
        if text.tokenizer_json:
            (staging / TOKENIZER).write_text(text.tokenizer_json, "utf-8")
            (staging / TOKENIZER_CONFIG).write_text(json.dumps(tokenizer_config(manifest), indent=2) + "\n", "utf-8")
        if spec.has_engine:
            manifest = replace(manifest, engine=build_engine(staging, manifest, gpus))
        seal(staging, manifest, weights_hashes)
    return folder


def choose_target(target: TargetName, tensor_parallel: int = 1) -> TargetName:
    """With no GPU, a split model gets the graphs that run here, and from which `build` can make engines later."""
    if target != "auto":
        return target
    return "tensorrt" if has_gpu() else "cpu" if tensor_parallel == 1 else "onnx"


def _check_ranks(target: Target, ranks: int, plugins: bool) -> None:
    if type(ranks) is not int or ranks < 1:
        raise Error(f"--tensor-parallel must be a whole number from 1 up, not {ranks!r}.")
    if ranks > 1 and not target.standard_ops:
        raise Error(
            f"The {target.name} target's runtime has no collectives, so it cannot run a split model. "
            "Use --target tensorrt or onnx, or leave --tensor-parallel out."
        )
    if ranks > 1 and plugins:
        raise Error("A split model cannot have TensorRT plugins. Leave out --plugins or --tensor-parallel.")


def _target_named(name: str) -> Target:
    if name not in TARGETS:
        raise Error(f"There is no target {name!r}. Choose auto, {', '.join(TARGETS)}.")
    return TARGETS[name]


def _check_options(
    target: Target, dtype: str | None, max_context: int | None, max_batch: int, tensorrt_only: bool
) -> None:
    if dtype not in (None, *DTYPES):
        raise Error(f"There is no dtype {dtype!r}. Choose {', '.join(DTYPES)}.")
    if dtype not in (None, *target.dtypes):
        raise Error(target.dtype_advice)
    if tensorrt_only and not target.has_engine:
        raise Error(
            f"--plugins and --gpu describe a TensorRT engine, and the target is {target.name}. Add --target tensorrt."
        )
    if max_batch < 1 or (max_context is not None and max_context < 2):
        raise Error("--max-batch must be at least 1, and --max-context at least 2.")


def _default_dtype(target: Target, config: Config) -> str:
    if target.on_gpu and config.dtype not in target.dtypes:
        raise Error(
            f"This checkpoint is {config.dtype}, and the {target.name} target runs in 16 bits. "
            f"Choose --dtype {' or '.join(target.dtypes)}."
        )
    return target.dtype_for(config)


def _plugin_table() -> Table:
    from llama_export.graph.plugins import lowering_table

    return lowering_table()


def _write_graphs(
    folder: Path, checkpoint: Checkpoint, manifest: Manifest, table: Table, quantizer: Quantizer | None
) -> dict[str, str]:
    """Write each rank's two graphs and their weights, and the probe. Return the SHA-256 of each file of weights."""
    config, context = manifest.config, manifest.max_context
    dtype = getattr(torch, DTYPES[manifest.dtype])
    log.info("Tracing the model")
    places = [place for place, _ in manifest.shares(folder)]
    graphs = [trace(manifest.rank(0).config, dtype, context) for _ in places]

    probe = ProbeRun(config, probe_tokens(config, checkpoint.text.tokenizer_json, context), dtype)
    # Quantizing takes far longer than reading, and has better uses for the memory and the cores.
    # A model that must be split has layers too large to hold two of.
    source = nullcontext(checkpoint.read) if quantizer or len(places) > 1 else read_ahead(config, checkpoint.read)
    stream = SplitStream(places, dtype, config) if len(places) > 1 else WeightStream(folder, dtype)
    streams = stream.streams if isinstance(stream, SplitStream) else [stream]
    with stream, source as read:
        for name, values in zip(ROPE_TABLES, rope_tables(config, context), strict=True):
            stream.write(name, values)
        label = f"Writing {config.layers} layers in {manifest.precision}"
        for part, weights in track(read_parts(config, read), label, config.layers + 2, ends=True):
            if quantizer:
                weights.update(quantizer.quantize(part, weights))
            stream.write_part(part, weights)
            probe.extend(part.name, weights)
        for written, traced in zip(streams, graphs, strict=True):
            written.attach(traced)

    for place, traced in zip(places, graphs, strict=True):
        ir.save(lower(traced, table), place / MODEL)
        define_functions(traced)
        ir.save(traced, place / TRACED)
    result = probe.result()
    if quantizer:
        sums = probe_checksums(folder, manifest)
        result = result._replace(checksums=sums, sources=np.stack(list(quantizer.fingerprints.values())))
    write_probe(folder, result)
    return {path: each.file.sha256.hexdigest() for path, each in zip(manifest.paths(WEIGHTS), streams, strict=True)}
