"""The step protocol for a group of ranks. Every rank takes every step, on its own share of the cache."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from llama_export.artifact.contract import whole_cache
from llama_export.artifact.manifest import Manifest
from llama_export.backends.protocol import Floats, OpTiming, Step, StepOutput
from llama_export.backends.ranks.processes import Processes
from llama_export.backends.ranks.rank import Rank
from llama_export.backends.ranks.supervisor import LOADING, Launch, Supervisor
from llama_torch.errors import Error

_CLOSING_SECONDS = 10


class GroupBackend:
    def __init__(self, rank: Rank, manifest: Manifest, launch: Launch | None = None) -> None:
        """`rank` is copied to each process. `launch` starts those; by default they are this one's children."""
        self._config = manifest.config
        self._supervisor = Supervisor(launch or Processes, rank, manifest.tensor_parallel)
        self._stop = weakref.finalize(self, self._supervisor.stop)  # so a dropped model leaves no process either
        try:
            name, self.limits, self.has_late_profile = self._all("join", self._supervisor.seat(), patience=LOADING)[0]
        except BaseException:
            self._stop()
            raise
        self.name = f"{name}, {manifest.tensor_parallel} ranks"

    @property
    def failure(self) -> str | None:
        """Why it can take no more steps."""
        return self._supervisor.failure

    def _all(self, method: str, *arguments: Any, patience: float = 1) -> list[Any]:
        return self._supervisor.start(method, *arguments, patience=patience).result()

    def step(self, step: Step) -> StepOutput:
        self.limits.check(step)  # here, since whatever a rank raises ends the group
        return self._all("step", step)[0]

    def warm_up(self) -> None:
        self._all("call", "warm_up", patience=LOADING)

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        self.limits.check_rows(length, source, destination)
        self._all("call", "copy_slot", source, destination, length)

    def read_cache(self, slot: int, length: int) -> Floats:
        self.limits.check_rows(length, slot)
        return whole_cache(self._config, self._all("call", "read_cache", slot, length))

    def timing_ops(self) -> AbstractContextManager[list[list[OpTiming]]]:
        """The timings are rank 0's. Its collectives include the wait for the others."""
        return self._block("timing_ops")

    def using_late_profile(self) -> AbstractContextManager[object]:
        return self._block("using_late_profile")

    @contextmanager
    def _block(self, method: str) -> Iterator[list[Any]]:
        if refusal := self._all("enter", method)[0]:
            raise refusal
        results: list[Any] = []
        try:
            yield results
        finally:
            if not self.failure:
                results += self._all("leave")[0] or ()

    def close(self) -> None:
        try:
            with suppress(Error, TimeoutError):  # a runtime may have compiled kernels to save
                self._supervisor.start("call", "close").result(_CLOSING_SECONDS)
        finally:
            self._stop()
