"""The GPU check: tests, parity and timings on every GPU backend present, in one report.

`python -m benchmarks.gpu_check` needs no network, and no installed copy of llama-export. Every job is a process of
its own, so a crash, a hang or a missing package costs one entry. Each figure is saved within a second of being taken.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks.gpu_jobs import JOBS, all_passed, plan
from benchmarks.published import PUBLISHED

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = [str(ROOT), str(ROOT / "model"), str(ROOT / "plugins")]
SHAPES = ["llama-3.2-1b", "llama-3.1-8b"]
_FIGURES = "figures.jsonl"

Report = dict[str, Any]


def run_job(job: list[str], work: Path) -> None:
    kind, *arguments = job
    with (work / _FIGURES).open("a") as file:
        for name, figures in JOBS[kind](work, *arguments):
            print(json.dumps({name: figures}), file=file, flush=True)


def _figures_so_far(work: Path) -> Report:
    *whole, _being_written = (work / _FIGURES).read_text().split("\n")
    return {name: figures for line in whole for name, figures in json.loads(line).items()}


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its workers, which would share the GPU with the next job."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def in_own_process(job: list[str], work: Path, seconds: float) -> Iterator[Report]:
    """The job's entry as it grows. Only the last can say that it passed."""
    started, log = time.monotonic(), work / "log.txt"
    (work / _FIGURES).write_text("")
    paths = filter(None, [*PACKAGES, os.environ.get("PYTHONPATH"), str(work)])
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--work", str(work), "--job", *job]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=settings, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while process.poll() is None and (left := started + seconds - time.monotonic()) > 0:
            yield {"passed": False, "error": "not finished", "figures": _figures_so_far(work)}
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(left, 1))
        status = process.poll()
    finally:
        _kill(process)
        shutil.rmtree(work / "artifact", ignore_errors=True)
    figures = _figures_so_far(work)
    entry = {"passed": status == 0 and all_passed(figures), "seconds": round(time.monotonic() - started)}
    if status is None:
        entry["error"] = "out of time: allow more with --minutes"
    elif status:
        entry |= {"status": status, "error": log.read_text(errors="replace")[-3000:]}
    yield entry | {"figures": figures}


def check(options: argparse.Namespace, work: Path) -> Report:
    deadline = time.monotonic() + 60 * options.minutes
    from benchmarks import gpu_backends

    if not any(distributions(name="llama-export")):  # an artifact records the version that wrote it
        (work / "llama_export-0.dist-info").mkdir()
        (work / "llama_export-0.dist-info/METADATA").write_text("Name: llama-export\nVersion: 0\n")
    absent = {name: reason for name in gpu_backends.GPU_BACKENDS if (reason := gpu_backends.why_absent(name))}
    present = [name for name in gpu_backends.GPU_BACKENDS if name not in absent]
    jobs = plan(present, options.shapes, gpu_backends.gpu_count())
    results = {" ".join(job): {"passed": False, "error": "not started"} for job in jobs}

    def save() -> Report:
        passed = bool(jobs) and all(result["passed"] for result in results.values())
        report = {"passed": passed, "present": present, "absent": absent, "results": results}
        partial = options.output.with_name(f"{options.output.name}.partial")
        partial.write_text(json.dumps(report, indent=2) + "\n")
        partial.replace(options.output)
        return report

    for job in jobs:
        print(f"gpu_check: {' '.join(job)}", file=sys.stderr, flush=True)
        # A job that hangs leaves the others half of the time.
        for entry in in_own_process(job, work, min(deadline - time.monotonic(), 30 * options.minutes)):
            results[" ".join(job)] = entry
            save()
    return save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "artifacts/gpu-check.json")
    parser.add_argument(
        "--shapes", nargs="*", default=SHAPES, choices=list(PUBLISHED), metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--minutes", type=float, default=9, help="jobs not done by then fail; TensorRT needs more")
    parser.add_argument("--work", type=Path, help="a folder with 50 GB free; by default the temporary one")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path[:0] = PACKAGES
    if options.job:
        return run_job(options.job, options.work)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The GPU check was stopped."))  # so that the job ends too
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as work:
        report = check(options, Path(work).resolve())
    print(json.dumps(report, indent=2))
    if not report["passed"]:
        sys.exit("The GPU check failed." if report["present"] else "Nothing was checked: no GPU backend is present.")


if __name__ == "__main__":
    main()
