"""Ranks as child processes on this machine. Run as a module, this is one of them.

`multiprocessing` would run the user's script again in each child, so only its connections are used.
"""

import ctypes
import math
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from llama_export.backends.ranks.rank import LOOPBACK, Rank, Seat
from llama_export.backends.ranks.supervisor import lost
from llama_torch.errors import Error

_PR_SET_PDEATHSIG = 1
_STANDARD_ERROR = 2
_EXIT_SECONDS = 10  # a process that is stuck in the GPU's driver may never finish dying


class Processes:
    def __init__(self, rank: Rank, ranks: int, seconds: float) -> None:
        if sys.platform == "win32":
            raise Error("A split model does not run on Windows, which has no NCCL. Use Linux, as through WSL.")
        self.seats = [Seat(index, LOOPBACK, index) for index in range(ranks)]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        try:
            for index in range(ranks):
                self._start(index, seconds)
            for index in range(ranks):
                with self._talking_to(index) as connection:
                    connection.send(rank)
        except BaseException:
            self.close()
            raise

    def _start(self, rank: int, seconds: float) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever default the program has set
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # a rank may freeze in the middle of a message
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(seconds), 0))
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), f"rank{rank}"]
            settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            self._processes.append(
                subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=_STANDARD_ERROR, pass_fds=[theirs.fileno()], env=settings
                )
            )
            self._connections.append(Connection(ours.detach()))

    def send(self, rank: int, method: str, arguments: tuple[Any, ...]) -> None:
        with self._talking_to(rank) as connection:
            connection.send((method, arguments))

    def receive(self, ranks: Collection[int], seconds: float) -> dict[int, Any]:
        ready, results = wait(self._connections, seconds), {}
        for rank in (rank for rank, connection in enumerate(self._connections) if connection in ready):
            with self._talking_to(rank) as connection:
                results[rank] = connection.recv()
        return results

    @contextmanager
    def _talking_to(self, rank: int) -> Iterator[Connection]:
        try:
            yield self._connections[rank]
        except (EOFError, OSError):
            try:
                status = self._processes[rank].wait(1)
            except subprocess.TimeoutExpired:
                raise lost(rank, "stopped answering") from None
            raise lost(rank, f"died of signal {-status}" if status < 0 else f"exited with status {status}") from None

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)


def _serve(connection: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to a whole job, these are for the parent, which may drain
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # however the parent ends, and whatever this process is stuck in
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    with suppress(EOFError, OSError):
        rank = connection.recv()
        while True:
            connection.send(rank.answer(*connection.recv()))
    os._exit(1)  # the libraries' own exits would wait for the other ranks


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
