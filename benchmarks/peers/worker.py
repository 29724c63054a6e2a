"""One engine in a process of its own, so that each has its own libraries, threads and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from benchmarks.peers.engines import ENGINES, Prompts, Timing


class Worker:
    """`with Worker("genai", converted("genai", model, "int8"), threads=2) as peer: peer.time([ids], 128)`"""

    def __init__(
        self, engine: str, path: Path, threads: int, context: int = 2048, batch: int = 1, **options: Any
    ) -> None:
        from benchmarks.peers.setup import ROOT, peer_python

        settings = {"path": str(path), "threads": threads, "context": context, "batch": batch, **options}
        command = [sys.executable if engine == "ours" else peer_python(), "-m", __name__, engine, json.dumps(settings)]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        started = time.perf_counter()
        self._process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        self._reply()
        self.load_seconds = time.perf_counter() - started  # from starting Python

    def time(self, prompts: Prompts, count: int, reuse: bool = False, **sampling: Any) -> Timing:
        """Only our own engine takes `sampling` options."""
        return Timing(*self._ask(prompts=prompts, count=count, reuse=reuse, **sampling))

    def logits(self, token_ids: list[int]) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            return np.load(self._ask(token_ids=token_ids, file=str(Path(folder, "logits.npy"))))

    def resident_bytes(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss

    def _ask(self, **request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"The engine stopped:\n{self._log.read()[-3000:]}")
        return json.loads(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()


def _settle(interval: float = 0.01, most: float = 1.0) -> None:
    """Wait until this process is idle. Thread pools spin after their last job, and would slow the next engine."""
    for _ in range(round(most / interval)):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 20:
            return


def _serve(name: str, settings: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    engine = ENGINES[name](**json.loads(settings))
    print("null", file=replies, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if "file" in request:
            np.save(reply := request["file"], engine.logits(request["token_ids"]))
        else:
            reply = engine.time(**request)
        _settle()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
