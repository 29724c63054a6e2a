"""The compiled kernels behind the step protocol."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from llama_export.artifact import contract
from llama_export.artifact.manifest import TRACED, WEIGHTS, Manifest, check_files
from llama_export.backends.compiled.batch import TOKENS, WANTED, Batch, passes
from llama_export.backends.compiled.kv_cache import KvCache
from llama_export.backends.compiled.lowering import cache_type, lower, pack_matrices
from llama_export.backends.compiled.program import Program
from llama_export.backends.compiled.runner import Runner
from llama_export.backends.compiled.traced_graph import read_graph
from llama_export.backends.host import default_threads
from llama_export.backends.protocol import Floats, Limits, OpTiming, Segment, Step, StepOutput
from llama_ops.cpu_kernels.isa import chosen
from llama_torch.config import EMBED
from llama_torch.errors import Error

_HIDDEN = "head/RMSNorm_0:0"


class CompiledBackend:
    def __init__(self, folder: Path, manifest: Manifest, threads: int | None = None) -> None:
        isa = chosen()
        assert isa
        check_files(folder, manifest, TRACED, WEIGHTS)
        config, threads = manifest.config, threads or default_threads()
        self.name = f"Compiled kernels ({isa.name})"
        self.limits = replace(Limits.of(manifest), mixed=True, hidden=True, repeatable=True)
        graph = read_graph(folder)
        self.cache = KvCache(config, self.limits, cache_type(graph), isa.panel)
        self._batch = Batch(self.cache.pages_per_slot)
        self._window = max(config.windows) if config.windows and all(config.windows) else 0

        matrices = pack_matrices(graph, config.dtype, isa.panel, threads)
        keys = contract.cache_names(config)[::2]
        caches = {name: self.cache.layer(layer) for layer, (name, _) in enumerate(keys)}
        program = Program(isa, self._batch)
        given = {contract.STATES: program.new(TOKENS, config.state_size)} if config.state_size else {}
        self._states = [value.array for value in given.values()]
        kept = _HIDDEN if config.task == EMBED else contract.LOGITS, _HIDDEN
        self._results = [value.array for value in lower(graph, program, matrices, {**caches, **given}, kept)]
        self._runner: Runner | None = Runner(isa, program.instructions, self._batch, threads)
        self._timings: list[list[OpTiming]] | None = None

    def step(self, step: Step) -> StepOutput:
        self.limits.check(step)
        parts = passes(step.segments)
        if self._timings is not None:
            self._timings.append([])
        if len(parts) == 1:
            return self._pass(parts[0], step)
        firsts = accumulate((sum(len(segment.tokens) for segment in part) for part in parts), initial=0)
        outputs = (deepcopy(self._pass(part, step, first)) for part, first in zip(parts, firsts, strict=False))
        columns = zip(*outputs, strict=True)
        return StepOutput._make(None if column[0] is None else np.concatenate(column) for column in columns)

    def _pass(self, segments: list[Segment], wanted: Step, first: int = 0) -> StepOutput:
        """`first` is how many of the step's tokens earlier passes took."""
        runner = self._idle_runner()
        self._batch.fill(segments, self._window)
        if wanted.states is not None:
            count = self._batch.counts[TOKENS]
            self._states[0][:count] = wanted.states[first : first + count]
        if self._timings is None:
            runner.run()
        else:
            self._timings[-1] += runner.run_timed()
        logits, hidden = (result[: self._batch.counts[WANTED]] for result in self._results)
        return StepOutput(logits.argmax(-1), logits if wanted.logits else None, hidden if wanted.hidden else None)

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        self._idle_runner()
        self.limits.check_rows(length, source, destination)
        self.cache.copy_slot(source, destination, length)

    def read_cache(self, slot: int, length: int) -> Floats:
        self._idle_runner()
        self.limits.check_rows(length, slot)
        return self.cache.read(slot, length)

    @contextmanager
    def timing_ops(self) -> Iterator[list[list[OpTiming]]]:
        self._timings = []
        try:
            yield self._timings
        finally:
            self._timings = None

    def warm_up(self) -> None:
        """Everything was compiled at load."""

    def close(self) -> None:
        if runner := self._runner:
            self._runner = None
            runner.close()
            del self.cache, self._results

    def _idle_runner(self) -> Runner:
        if not self._runner:
            raise Error("This model has been closed. Load it again.")
        self._runner.halt()
        return self._runner
