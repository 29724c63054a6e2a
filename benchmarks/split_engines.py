"""Real engines for each rank of the largest published shapes, cut to a few layers and a small vocabulary.

`python -m benchmarks.split_engines` needs no GPU, about 20 GB of RAM and 20 GB of disk.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.published import PUBLISHED
from llama_export.artifact.manifest import ENGINE, read_manifest
from llama_export.backends.trt.plan import avoidable_waste

CASES = {"llama-3.1-70b": (2, 4), "llama-3.1-405b": (1, 8)}  # layers and ranks
_VOCABULARY = 4096


def measure(work: Path, shape: str, options: list[str]) -> dict[str, object]:
    """Peak memory is the whole export's. It leaves out mapped files, whose pages the system can drop."""
    from benchmarks.shapes import random_model

    layers, ranks = CASES[shape]
    fields = PUBLISHED[shape] | {"num_hidden_layers": layers, "vocab_size": _VOCABULARY}
    random_model(fields, pooled=True).save_pretrained(work / "checkpoint", max_shard_size="2GB")
    export = ["export", work / "checkpoint", "-o", work / "artifact", "--target", "tensorrt", "--gpu", "8.9", *options]
    peak, started = 0, time.perf_counter()
    with (work / "log").open("w") as log:
        command = [sys.executable, "-m", "llama_export", *export, "--tensor-parallel", str(ranks)]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.05)
    said = (work / "log").read_text()
    if process.returncode:
        return {"error": said.strip()}
    manifest = read_manifest(work / "artifact")
    assert manifest.engine
    return {
        "layers": layers,
        "ranks": ranks,
        "seconds": round(time.perf_counter() - started),
        "peak_gb": round(peak / 1e9, 2),
        "engine_gb": [round(manifest.files[name] / 1e9, 3) for name in manifest.paths(ENGINE)],
        "waste": avoidable_waste(manifest.engine["plan"], manifest.engine["cache_access"]),
        "warnings_of_any_ranks_plan": [line for line in said.splitlines() if "plan" in line],
        "bytes_over_least": [
            round(step["bytes"] / step["least_bytes"], 3) for step in manifest.engine["plan"]["steps"]
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --quantize, go to export.")
    parser.add_argument("--shapes", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--work", type=Path, help="by default the temporary folder")
    options, others = parser.parse_known_args()
    for shape in options.shapes:
        with tempfile.TemporaryDirectory(dir=options.work) as work:
            print(json.dumps({shape: measure(Path(work), shape, others)}), flush=True)


if __name__ == "__main__":
    main()
