"""`llama-export export`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from llama_export.targets import DtypeName, FormatName, TargetName


def export(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a checkpoint folder.", show_default=False)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Where to write. [default: artifacts/NAME-TARGET]"),
    ] = None,
    target: Annotated[
        TargetName,
        typer.Option(help="auto is tensorrt where there is an NVIDIA GPU, else cpu."),
    ] = "auto",
    dtype: Annotated[
        DtypeName | None,
        typer.Option(help="By default fp32 for cpu and onnx, and the checkpoint's own type for a GPU."),
    ] = None,
    quantize: Annotated[FormatName | None, typer.Option(help="Store the weights in fewer bits.")] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Text like your prompts (.txt or .jsonl) for --quantize to calibrate on, or none to skip calibrating.",
        ),
    ] = None,
    max_context: Annotated[
        int | None, typer.Option(help="Tokens in a sequence, prompt and output together. [default: 2048]")
    ] = None,
    max_batch: Annotated[int, typer.Option(help="Sequences that can run at once.")] = 1,
    lora: Annotated[str | None, typer.Option(metavar="PATH", help="A PEFT LoRA adapter to merge in.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a Hugging Face model.")] = None,
    rope_scaling: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE:FACTOR", help="Extend the context: linear, ntk, llama3 or yarn, as in yarn:4; or longrope."
        ),
    ] = None,
    plugins: Annotated[bool, typer.Option("--plugins", help="Run our ops in TensorRT as Triton plugins.")] = False,
    gpu: Annotated[
        list[str] | None, typer.Option(metavar="SM", help="A compute capability to build for, such as 8.9. Repeatable.")
    ] = None,
    tensor_parallel: Annotated[
        int, typer.Option(min=1, metavar="N", help="Split the model across this many GPUs. For tensorrt and onnx.")
    ] = 1,
) -> None:
    """Turn a checkpoint into an artifact folder, and print that folder's path."""
    from llama_export import exporting

    chosen = exporting.choose_target(target, tensor_parallel)
    names = [Path(source).resolve().name for source in (model, lora) if source]
    split = f"tp{tensor_parallel}" if tensor_parallel > 1 else None
    folder = exporting.export(
        model,
        output or Path("artifacts", "-".join(filter(None, [*names, chosen, quantize or dtype, split]))),
        chosen,
        dtype,
        quantize,
        max_context,
        max_batch,
        lora,
        calibration=calibration,
        revision=revision,
        rope_scaling=rope_scaling,
        plugins=plugins,
        gpus=gpu or (),
        tensor_parallel=tensor_parallel,
    )
    _summarize(folder)
    print(folder)


def _summarize(folder: Path) -> None:
    from llama_export.artifact.manifest import TOKENIZER, read_manifest
    from llama_export.progress import log
    from llama_export.sizing import readable

    manifest, name = read_manifest(folder), shlex.quote(str(folder))
    size = readable(sum(manifest.files.values()))
    log.info(f"Made {folder}: {manifest.target}, {manifest.precision}, context {manifest.max_context:,}, {size}")
    command = "run" if TOKENIZER in manifest.files else "profile"
    log.info(f"Next: `llama-export verify {name}`, then `llama-export {command} {name}`")
