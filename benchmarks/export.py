"""Time and peak memory of an export, beside ONNX Runtime GenAI's builder."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers.setup import HOME, ROOT, genai_builder


def prepare_cache(source: Path, warm: bool) -> None:
    """Give each exporter the same start: the checkpoint all in the page cache, or none of it."""
    os.sync()  # or one would pay for another's writes
    for path in source.glob("*.safetensors"):
        with path.open("rb") as file:
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.read(1 << 24):
                pass


def measure(command: list[str | Path], output: Path | None = None) -> dict[str, float]:
    """Run a command to its end, then delete its `output`, if one is named."""
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(f"{command} failed with status {status}:\n{log.read()[-3000:]}")
    if output:
        shutil.rmtree(output)
    return {"seconds": round(seconds, 1), "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}


def checkpoint(folder: Path, shape: str, layers: int | None) -> Path:
    """Written by another process: a child's peak memory starts from its parent's."""
    path = folder / (f"{shape}-{layers}" if layers else shape)
    code = f"from benchmarks.shapes import *; write_random_checkpoint(Path({str(path)!r}), {shape!r}, {layers})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-2-7b", help="a name from benchmarks/published.py")
    parser.add_argument("--folder", type=Path, default=HOME / "shapes", help="where checkpoints are kept")
    parser.add_argument("--cache", nargs="*", choices=["cold", "warm"], default=["cold", "warm"])
    parser.add_argument("--layers", type=int, nargs="*", default=[4, 16], help="depths at which to repeat our export")
    options = parser.parse_args()
    folder = options.folder.resolve()
    output = folder / "exported"

    def ours(source: Path) -> dict[str, float]:
        command = ["export", source, "-o", output, "--target", "onnx", "--dtype", "fp16"]
        return measure([sys.executable, "-m", "llama_export", *command], output)

    def genai(source: Path) -> dict[str, float]:
        return measure(genai_builder(source, output, "fp16"), output)

    results = {}
    for cache in options.cache:
        whole = checkpoint(folder, options.shape, None)
        for exporter in (ours, genai):
            prepare_cache(whole, warm=cache == "warm")
            results[f"{exporter.__name__}, {cache}"] = exporter(whole)
    for layers in options.layers:
        results[f"ours, {layers} layers"] = ours(checkpoint(folder, options.shape, layers))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
