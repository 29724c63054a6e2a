"""The thread that puts each call to all ranks, and ends them all when one fails, dies or stays silent.

A rank that waits in a collective for a lost peer never returns, so no group outlives the loss of one.
"""

import math
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

from llama_export.backends.ranks.rank import Failure, Rank, Seat
from llama_torch.errors import Error

TIMEOUT = "LLAMA_EXPORT_RANK_TIMEOUT"
_SECONDS = 60.0  # for a step
LOADING = 30  # times as long, to load or to warm up
_TICK = 0.5  # seconds; time is counted in these, so that a suspended job does not wake to find its time gone
_CLOSED = "This model has been closed. Load it again."


class Team(Protocol):
    """The ranks' processes. One thread makes it, uses it and closes it."""

    seats: list[Seat]

    def send(self, rank: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Start `Rank.answer`."""

    def receive(self, ranks: Collection[int], seconds: float) -> dict[int, Any]:
        """The results of those that finish first; none if that takes longer. Raises `Error` if a process has gone."""

    def close(self) -> None:
        """Kill every process."""


Launch = Callable[[Rank, int, float], Team]  # given what each process is to run, their number and a step's seconds


class _Job(NamedTuple):
    method: str
    arguments: Callable[[list[Seat], int], tuple[Any, ...]]  # for each rank
    patience: float
    results: Future[list[Any]]


def step_seconds() -> float:
    text = os.environ.get(TIMEOUT) or str(_SECONDS)
    try:
        if 0 < (seconds := float(text)) <= 10**6:
            return seconds
    except ValueError:
        pass
    raise Error(f"{TIMEOUT} must be a number of seconds, above 0 and at most a million, not {text!r}.")


class Supervisor:
    """Calls go through its thread, so Ctrl-C in the caller's cannot leave one with only some of the ranks."""

    def __init__(self, launch: Launch, rank: Rank, ranks: int) -> None:
        self.failure: str | None = None  # why the ranks are gone
        self._seconds = step_seconds()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._lock = threading.Lock()  # so that no job is queued once there is a failure
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=(launch, rank, ranks), name="ranks", daemon=True)
        self._thread.start()

    def seat(self) -> Any:
        """Tell each rank its place, and return the invitation of the first."""
        return self._submit("sit", lambda seats, rank: (seats, rank), LOADING).result()[0]

    def start(self, method: str, *arguments: Any, patience: float = 1) -> Future[list[Any]]:
        """To each rank's result. `patience` is how many times a step's limit it may take."""
        return self._submit(method, lambda *_: arguments, patience)

    def stop(self) -> None:
        """Kill the ranks, whatever they are doing."""
        self._stopping = True
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this in any thread
            self._thread.join()

    def _submit(self, method: str, arguments: Callable[..., tuple[Any, ...]], patience: float) -> Future[list[Any]]:
        with self._lock:
            if self.failure:
                raise Error(self.failure)
            self._jobs.put(job := _Job(method, arguments, patience, Future()))
        return job.results

    def _run(self, launch: Launch, rank: Rank, ranks: int) -> None:
        job, reason = None, _CLOSED
        try:
            with closing(launch(rank, ranks, self._seconds)) as team:
                job = self._jobs.get()
                while job:
                    job.results.set_result(self._ask(team, job))
                    job = self._next()
        except Exception as cause:
            reason = str(cause) if isinstance(cause, Error) else f"The ranks could not be run: {cause!r}."
        with self._lock:
            self.failure = reason
        for each in filter(None, (job, *(self._jobs.get() for _ in range(self._jobs.qsize())))):
            each.results.set_exception(Error(reason))

    def _next(self) -> _Job | None:
        """An idle group is asked too, so that its loss is known before a request meets it."""
        try:
            return self._jobs.get(timeout=2 * _TICK)
        except Empty:
            return _Job("ping", lambda *_: (), 1, Future())

    def _ask(self, team: Team, job: _Job) -> list[Any]:
        ranks, seconds = range(len(team.seats)), job.patience * self._seconds
        for rank in ranks:
            team.send(rank, job.method, job.arguments(team.seats, rank))
        results: dict[int, Any] = {}
        ticks = math.ceil(seconds / _TICK)
        while waiting := [rank for rank in ranks if rank not in results]:
            if self._stopping:
                raise Error(_CLOSED)
            if not ticks:
                raise Error(
                    f"No answer came from rank {', '.join(map(str, waiting))} in {seconds:g} s, so all ranks were "
                    f"stopped. Load the model again. If they were only slow, first raise {TIMEOUT}."
                )
            arrived = team.receive(waiting, _TICK)
            ticks -= not arrived
            for rank, result in arrived.items():
                if isinstance(result, Failure):
                    raise Error(f"Rank {rank} failed, so all ranks were stopped. {result.reason}")
            results |= arrived
        return [results[rank] for rank in ranks]


def lost(rank: int, how: str) -> Error:
    return Error(f"Rank {rank} {how}, so all ranks were stopped. Check the machine's memory, and load the model again.")
