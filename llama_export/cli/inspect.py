"""`llama-export inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from llama_export.cli.options import Json
from llama_export.cli.sections import section
from llama_torch.config import Config, check_context, check_split
from llama_torch.errors import Error

if TYPE_CHECKING:
    from llama_torch.checkpoint.prequantized.scheme import Scheme

Report = dict[str, Any]


def inspect(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_DIR", help="A Hugging Face id, a checkpoint folder or an artifact."),
    ],
    max_context: Annotated[
        int | None, typer.Option(min=1, help="Size the cache for this many tokens. [default: 2048]")
    ] = None,
    max_batch: Annotated[int | None, typer.Option(min=1, help="And for this many sequences. [default: 1]")] = None,
    dtype: Annotated[Literal["fp32", "fp16", "bf16"] | None, typer.Option(help="Size an export in this type.")] = None,
    quantize: Annotated[Literal["int8", "int4", "fp8"] | None, typer.Option(help="Size a quantized export.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hugging Face model.")] = None,
    rope_scaling: Annotated[
        str | None, typer.Option(metavar="TYPE:FACTOR", help="Extend the context, as in export.")
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Estimate what fits this card, such as L4, and its top speed."),
    ] = None,
    tensor_parallel: Annotated[
        int, typer.Option(min=1, metavar="N", help="Size a model that is split across this many GPUs.")
    ] = 1,
    as_json: Json = False,
) -> None:
    """Show a model's architecture and what it needs, from its config alone; or what an artifact holds."""
    from llama_export.artifact.hub import preview
    from llama_export.artifact.manifest import MANIFEST, read_manifest
    from llama_export.cli import inspect_gpu

    downloaded = preview(model, revision)
    folder = downloaded or Path(model).expanduser()
    if (folder / MANIFEST).is_file() and not (folder / "config.json").exists():
        if any((dtype, quantize, revision and not downloaded, rope_scaling, tensor_parallel > 1)) or (
            not gpu and (max_context or max_batch)
        ):
            raise Error(f"{model} is an artifact, whose options are fixed. To size others, inspect its checkpoint.")
        manifest = read_manifest(folder)
        report, show = _artifact_report(folder), _show_artifact
        if manifest.spec.on_gpu:
            report["gpu_bytes"] = inspect_gpu.memory_report(manifest)
        if gpu:
            check_context(manifest.config, context := max_context or manifest.max_context)
            computed_in = manifest.dtype if manifest.spec.on_gpu else None
            batch = max_batch or manifest.max_batch
            report["gpu"] = inspect_gpu.card_report(
                gpu, manifest.config, computed_in, None, context, batch, manifest.tensor_parallel
            )
            if manifest.engine:
                report["gpu"]["engine"] = inspect_gpu.engine_on_card(gpu, manifest)
    else:
        from llama_torch.checkpoint import read_config, read_quantization

        config, scheme = read_config(model, revision, rope_scaling), read_quantization(model, revision)
        check_split(config, tensor_parallel, bool(quantize or scheme))
        report = {
            "model": model,
            **_model_report(config, scheme, max_context, max_batch, dtype, quantize, tensor_parallel),
        }
        show = _show_model
        if gpu:
            sizes = report["kv_cache"]["context"], report["kv_cache"]["batch"]
            report["gpu"] = inspect_gpu.card_report(gpu, config, dtype, quantize, *sizes, tensor_parallel)
    if as_json:
        print(json.dumps(report, indent=2))
    elif gpu:
        inspect_gpu.show_card(report["gpu"])
    else:
        show(report)


def _model_report(
    config: Config,
    scheme: "Scheme | None",
    context: int | None,
    batch: int | None,
    dtype: str | None,
    quantize: str | None,
    ranks: int,
) -> Report:
    from llama_export import sizing
    from llama_export.artifact.manifest import DTYPES
    from llama_export.quantize.prequantized import kept_format
    from llama_export.targets import TARGETS

    context, batch = context or sizing.default_context(config), batch or 1
    check_context(config, context)
    needs = {}
    for target in (target for target in TARGETS.values() if quantize in (None, *target.formats)):
        if ranks > 1 and not target.standard_ops:
            continue
        computed_in = target.dtype_for(config, dtype)
        stored = (kept_format(scheme, target, quantize) if scheme else None) or quantize
        need = sizing.needs(config, target, computed_in, stored, context, batch, ranks)
        needs[target.name] = {"dtype": computed_in, "quantize": stored, **asdict(need)}
    return {
        "config": config.to_dict(),
        "quantized": str(scheme) if scheme and scheme.targets else None,
        "parameters": sizing.parameters(config),
        "weight_bytes": {precision: sizing.weight_bytes(config, precision) for precision in sizing.BITS},
        "kv_cache": {
            "context": context,
            "batch": batch,
            "bytes": {name: sizing.cache_bytes(config, name, context, batch) for name in DTYPES},
            "bytes_saved_by_grouping": {name: sizing.grouping_saves(config, name, context, batch) for name in DTYPES},
        },
        "tensor_parallel": ranks,
        "needed_bytes": needs,
    }


def _artifact_report(folder: Path) -> Report:
    import onnx

    from llama_export.artifact.manifest import MODEL, check_files, read_manifest

    def described(value: onnx.ValueInfoProto) -> Report:
        tensor = value.type.tensor_type
        shape = [axis.dim_param or axis.dim_value for axis in tensor.shape.dim]
        return {"name": value.name, "type": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, "shape": shape}

    manifest = read_manifest(folder)
    check_files(folder, manifest, first := manifest.paths(MODEL)[0])  # every rank has the same inputs and outputs
    graph = onnx.load(folder / first, load_external_data=False).graph
    return {
        "manifest": manifest.to_dict(),
        "inputs": [described(value) for value in graph.input],
        "outputs": [described(value) for value in graph.output],
    }


def _show_model(report: Report) -> None:
    from llama_export.sizing import readable

    cache = report["kv_cache"]
    architecture = _architecture(report["config"], report["quantized"])
    section(report["model"], [("parameters", f"{report['parameters']:,}"), *architecture])
    section("Weights", [(precision, readable(size)) for precision, size in report["weight_bytes"].items()])
    saved = cache["bytes_saved_by_grouping"]
    section(
        f"KV cache for {cache['context']:,} tokens, batch {cache['batch']}",
        [
            (name, readable(size), f"grouped attention saves {readable(saved[name])}" if saved[name] else "")
            for name, size in cache["bytes"].items()
        ],
    )
    columns = {"export_ram": "RAM to export", "disk": "disk", "run_ram": "RAM to run", "run_gpu": "GPU memory to run"}
    if (ranks := report["tensor_parallel"]) > 1:
        columns["run_gpu"] = f"memory of each of {ranks} GPUs"
    rows = [
        (target, need["quantize"] or need["dtype"], *(readable(need[key]) if need[key] else "-" for key in columns))
        for target, need in report["needed_bytes"].items()
    ]
    section("Estimated needs", [("target", "weights", *columns.values()), *rows])


def _show_artifact(report: Report) -> None:
    from llama_export.cli import inspect_gpu
    from llama_export.sizing import readable

    manifest = {key: value for key, value in report["manifest"].items() if not key.endswith("sha256")}
    if engine := manifest["engine"]:
        manifest["engine"] = engine | {"plan": None}
    config, text, files = (manifest.pop(key) for key in ("config", "text", "files"))
    head = manifest.pop("draft_head", None)
    section("Manifest", [(key, _plain(value)) for key, value in manifest.items() if value is not None])
    imported = (manifest["quantization"] or {}).get("imported")
    section("Model", _architecture(config, imported and f"{manifest['quantization']['format']} ({imported})"))
    text = text | {"chat_template": "yes" if text["chat_template"] else "none"}
    section("Text", [(key, _plain(value)) for key, value in text.items() if value is not None])
    if head:
        section("Draft head", _draft_head(head))
    section("Files", [(name, readable(size)) for name, size in files.items()])
    for side in ("inputs", "outputs"):
        section(side.title(), _without_later_layers(report[side]))
    if engine:
        inspect_gpu.show_plan(engine)
    if "gpu_bytes" in report:
        inspect_gpu.show_memory(report["gpu_bytes"], manifest["tensor_parallel"])


def _draft_head(head: Report) -> list[tuple[str, str]]:
    config, training, engine = head["config"], head["training"], head["engine"]
    rows = [
        (
            "size",
            f"1 layer, hidden size {config['hidden_size']:,}, guessing among {config['draft_vocab_size']:,} tokens",
        ),
        ("trained", f"for {training['minutes']:g} minutes, on {training['tokens']:,} tokens"),
        (
            "first guesses",
            f"{[*training['first_guesses'].values()][-1]:.0%} right, on answers that it was not trained on",
        ),
    ]
    if engine:
        from llama_export.backends.trt.plan import avoidable_waste

        waste = avoidable_waste(engine["plan"], engine["cache_access"]) if engine["plan"] else "unchecked"
        rows.append(("engine's plan", _plain(waste) if waste else "clean"))
    return rows


def _without_later_layers(values: list[Report]) -> list[tuple[str, ...]]:
    """Every layer's cache is alike, so the first stands for all."""
    shown = [value for value in values if "_cache." not in value["name"] or value["name"].split(".")[1] == "0"]
    rows = [(value["name"], value["type"], f"[{_plain(value['shape'])}]") for value in shown]
    more = (len(values) - len(shown)) // 2
    return [*rows, ("...", "", f"the same for each of the other layers ({more})")] if more else [*rows]


def _architecture(config: Report, quantized: str | None = None) -> list[tuple[str, str]]:
    rope, windows = config["rope"], [window for window in config["windows"] if window]
    scaling = "" if rope["scaling"] == "default" else f", {rope['scaling']} scaling x{rope['factor']:g}"
    if rope["divisors"] != rope["long_divisors"]:
        scaling = f", longrope; {rope['factor'] * rope['original_positions']:,.0f} with --rope-scaling longrope"
    traits = {"tied_head": "tied head", "qkv_bias": "Q, K, V biases", "out_bias": "attention output bias"}
    traits |= {"mlp_bias": "MLP biases", "qk_norm": "norm on Q and K"}
    present = [label for key, label in traits.items() if config[key]]
    if windows:
        present.append(f"a sliding window of {windows[0]:,} in {len(windows)} layers")
    if unrotated := config["unrotated_layers"]:
        present.append(f"no RoPE in {len(unrotated)} layers")
    if rope["fraction"] != 1:
        present.append(f"RoPE on {rope['fraction']:.0%} of each head")
    scales = {part: config[f"{part}_scale"] for part in ("embedding", "attention", "residual", "logit")}
    present += [f"{part} scale {scale:g}" for part, scale in scales.items() if scale != 1]
    return [
        ("family", f"{config['family']}, stored in {quantized or config['dtype']}"),
        *([("task", config["task"])] if config["task"] != "generate" else []),
        *([("labels", _plain(list(config["labels"])))] if config["labels"] else []),
        ("layers", f"{config['layers']}, hidden size {config['hidden_size']:,}"),
        ("attention", f"{config['heads']} heads of {config['head_dim']}, {config['kv_heads']} for K and V"),
        ("MLP", f"{config['ffn_size']:,}, {config['activation']}"),
        ("vocabulary", f"{config['vocab_size']:,}"),
        ("positions", f"{config['max_positions']:,}, RoPE theta {rope['theta']:,.0f}{scaling}"),
        *([("also", "; ".join(present))] if present else []),
    ]


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain(item)}" for key, item in value.items() if item is not None) or "none"
    if isinstance(value, list):
        return ", ".join(map(_plain, value)) or "none"
    return str(value) if str(value).isprintable() else repr(value)
