"""Time, peak memory and error of quantized exports for the cpu target, taking turns with another checkout's.

This checkout runs both artifacts, and holds them to the eager model in fp32 on the passages of `quantization.py`.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.export import measure
from benchmarks.peers.setup import ROOT
from benchmarks.tables import markdown


def export(checkout: Path, model: str, format: str, output: Path) -> dict[str, float]:
    shutil.rmtree(output, ignore_errors=True)
    paths = os.pathsep.join(str(checkout / folder) for folder in (".", "model", "plugins"))
    command = ["export", model, "-o", output, "--target", "cpu", "--quantize", format]
    return measure(["env", f"PYTHONPATH={paths}", sys.executable, "-P", "-m", "llama_export", *command])


def errors(model: str, artifacts: list[Path]) -> list[list[str]]:
    """Imports only now, since a child's peak memory starts from its parent's."""
    import torch

    from benchmarks import quantization
    from benchmarks.peers.worker import Worker
    from llama_export.backends.host import default_threads
    from llama_torch.checkpoint import open_checkpoint
    from llama_torch.streamed import eager_logits

    checkpoint, texts = open_checkpoint(model), quantization.passages(artifacts[0])
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in texts.values()], batch_first=True)
    logits = eager_logits(checkpoint.config, checkpoint.read, padded).numpy()
    expected = {kind: row[: len(texts[kind])] for kind, row in zip(texts, logits, strict=True)}
    rows = []
    for artifact in artifacts:
        with Worker("ours", artifact, default_threads(), quantization.CONTEXT) as worker:
            figures = quantization.errors(worker, texts, expected)
        rows.append([f"{quantization.stored_bytes(artifact) / 2**20:.0f}", figures["KL"], figures["Top-1"]])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="the folder of another checkout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=["int8", "int4"], default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder for the artifacts")
    options = parser.parse_args()
    checkouts = {"this": ROOT} | ({"other": options.beside.resolve()} if options.beside else {})

    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        artifacts = {(each, name): folder / f"{name}-{each}" for each in options.formats for name in checkouts}
        runs: dict[tuple[str, str], list[dict[str, float]]] = {key: [] for key in artifacts}
        for _ in range(options.rounds):
            for (format, name), artifact in artifacts.items():
                runs[format, name].append(export(checkouts[name], options.model, format, artifact))
                print(format, name, runs[format, name][-1], file=sys.stderr)
        rows = [
            [*key, *(f"{median(run[figure] for run in runs[key]):.1f}" for figure in ("seconds", "peak_gb")), *error]
            for key, error in zip(artifacts, errors(options.model, list(artifacts.values())), strict=True)
        ]
    print(markdown(["Format", "Checkout", "Seconds", "Peak GB", "Size, MiB", "KL", "Top-1"], rows))


if __name__ == "__main__":
    main()
