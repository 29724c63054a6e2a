"""A TensorRT engine behind the step protocol, with either library.

Steps of several tokens vary too much to record, and share an execution context. A one-token step replays a CUDA
graph. A graph is valid only while its context stays as it was captured, so each has a context of its own. All
contexts share the engine's weights and one workspace.

tensorrt-rtx compiles kernels for each shape that it meets. After `warm_up`, a new shape gets generic kernels instead.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llama_export.artifact.contract import CallShape
from llama_export.artifact.engine_form import BOTH, EngineForm, rows_read
from llama_export.artifact.manifest import ENGINE, Manifest, artifact_folder, check_files
from llama_export.backends.binder import ALIGNMENT
from llama_export.backends.cuda.backend import GpuBackend, buckets
from llama_export.backends.cuda.driver import Gpu
from llama_export.backends.cuda.graph_cache import GraphCache
from llama_export.backends.protocol import Limits, OpTiming
from llama_export.backends.trt import library
from llama_export.backends.trt.engine import deserialize
from llama_export.backends.trt.profiles import PREFILL, profile_for
from llama_export.progress import log
from llama_export.user_cache import cache_path, fingerprint, recall, remember
from llama_torch.errors import Error

MAX_GRAPHS = 128  # past this, the graph used longest ago gives up its context
_RANK_GRAPHS = 8  # each of a rank's contexts shakes hands with the other ranks, and may get NCCL buffers of its own

# When a context compiles kernels for a new shape: before the step, in the background, or never.
_AT_ONCE, _LATER, _NEVER = "EAGER", "LAZY", "NONE"


@dataclass
class _Lane:
    """An execution context, the shape of call that it is bound for, and that call as a CUDA graph."""

    profile: int
    context: Any
    shape: CallShape | None = None
    graph: Any = None


class TensorRtBackend(GpuBackend):
    def __init__(
        self, folder: Path, manifest: Manifest, gpu: Gpu, graphs: bool = True, communicator: Any = None
    ) -> None:
        """A rank of a split model needs a `communicator`, and every other rank must then be given the same calls."""
        self._communicator = communicator
        assert manifest.engine is not None
        check_files(folder, manifest, ENGINE)
        self._folder, self._manifest, self._use_graphs = folder, manifest, graphs
        self._trt = library.load(manifest.engine["library"])
        self._is_rtx = manifest.engine["library"] == library.RTX
        self.name = f"{manifest.engine['library']} {self._trt.__version__} on {gpu.name}"
        self._cache_access = EngineForm.recorded(manifest.engine, manifest.max_batch).cache_access
        self._fewest_keys = 0
        self._graph_limit = MAX_GRAPHS if communicator is None else _RANK_GRAPHS
        self._direct: dict[tuple[int, str], _Lane] = {}  # by profile, and by when it compiles
        self._compiled: set[CallShape] = set()  # as from the first slot
        self._recorded: GraphCache[_Lane] = GraphCache(self._graph_limit)
        self._configs: dict[str, Any] = {}
        self._runtime: Any = None
        self._engine: Any = None
        self._kernels: Any = None
        self._profiler: Any = None
        self._timed: list[list[OpTiming]] = []
        super().__init__(manifest, Limits.of(manifest), gpu, weights=manifest.files[ENGINE])

    def _load(self) -> None:
        from polygraphy.backend.trt import get_trt_logger

        trt = self._trt
        self._runtime = trt.Runtime(get_trt_logger())
        self._engine = deserialize(self._runtime, self._folder, self._manifest, self.device.gpu)
        size = max(self._engine.device_memory_size_v2, ALIGNMENT)  # the most that any profile needs
        self._require_memory({"activations, beside the weights and cache": size})
        self._workspace = self.device.zeros(size), size
        for compiles in (_AT_ONCE, _LATER, _NEVER):
            config = self._configs[compiles] = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._is_rtx:
            self._keep_compiled_kernels()

    def _keep_compiled_kernels(self) -> None:
        """tensorrt-rtx compiles its kernels on the machine that runs them, for each shape that it meets."""
        self._kernels_path = cache_path("kernels", fingerprint(self._folder, ENGINE), self.name)
        self._kernels = self._configs[_AT_ONCE].create_runtime_cache()
        if known := recall(self._kernels_path):
            self._kernels.deserialize(known)  # refuses, harmlessly, a damaged cache or another driver's
            library.forget_errors()
        strategies = self._trt.DynamicShapesKernelSpecializationStrategy
        for compiles, config in self._configs.items():
            config.set_runtime_cache(self._kernels)
            config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, compiles)

    def _save_compiled_kernels(self) -> None:
        if self._kernels is not None and (kernels := self._kernels.serialize()) is not None:
            remember(self._kernels_path, memoryview(kernels))

    def warm_up(self) -> None:
        """Beside the graphs, compile for a full chunk at each length, and make every context: that compiles too.

        A rank has fewer graphs, and compiles for as many shapes as any engine does.
        """
        capacity, chunk = self.limits.max_context, self.limits.max_chunk
        chunks = [CallShape(1, chunk, keys, 1) for keys in buckets(capacity) if keys >= chunk]
        decodes = [shape for shape in self._decode_shapes()[:MAX_GRAPHS] if not shape.first_slot]
        self._compiled = {*chunks, *decodes}
        self._activate()
        for profile in {PREFILL, *map(self._profile, self._decode_shapes())}:
            for compiles in (_AT_ONCE, _NEVER):
                self._direct_lane(profile, compiles)
        super().warm_up()
        for shape in (*chunks, *decodes[self._graph_limit :]):
            self._rehearse(shape)
        self._save_compiled_kernels()  # now, since a server may never close

    @property
    def has_late_profile(self) -> bool:
        """Whether decoding changes to other kernels as the cache fills, which a short sequence would never run."""
        return self._cache_access == BOTH

    @contextmanager
    def using_late_profile(self) -> Iterator[None]:
        """In this block, one-token steps read the whole cache however few rows they need."""
        self._fewest_keys = self.limits.max_context
        try:
            yield
        finally:
            self._fewest_keys = 0

    def _keys(self, tokens: int, span: int) -> int:
        keys = super()._keys(tokens, span)
        if tokens > 1:
            return keys
        return rows_read(self._cache_access, max(keys, self._fewest_keys), self.limits.max_context)

    def _profile(self, shape: CallShape) -> int:
        return profile_for(shape, self._cache_access, self.limits.max_context)

    def _enqueue(self, shape: CallShape) -> None:
        recordable = shape.tokens == 1 and self._use_graphs and not self._profiler
        if recordable and (lane := self._recorded.get(shape)):
            self.device.launch(lane.graph)
        elif recordable and not self._warm:
            self._run_and_record(shape)
        else:
            self._run_directly(shape)

    def _run_directly(self, shape: CallShape) -> None:
        compiles = _NEVER if self._warm else _LATER
        if shape._replace(first_slot=0) in self._compiled or (shape.tokens == 1 and not self._warm):
            compiles = _AT_ONCE
        lane = self._direct_lane(self._profile(shape), compiles)
        if self._profiler:
            lane.context.profiler = self._profiler
            self._timed.append([])
        self._run(lane, shape)

    def _direct_lane(self, profile: int, compiles: str) -> _Lane:
        if (profile, compiles) not in self._direct:
            self._direct[profile, compiles] = self._new_lane(profile, compiles)
        return self._direct[profile, compiles]

    def _run_and_record(self, shape: CallShape) -> None:
        lane = None
        if self._recorded.full:
            lane = self._recorded.evict()
            self.device.discard(lane.graph)
        if lane is None or lane.profile != self._profile(shape):
            lane = self._new_lane(self._profile(shape), _AT_ONCE)  # or the graph would keep a generic kernel for good
        self._run(lane, shape)  # also the run that TensorRT needs between a change of shape and a capture
        self.device.synchronize()
        lane.graph = self.device.capture(partial(lane.context.execute_async_v3, self.device.stream))
        if lane.graph is None:
            log.warning("Decoding without CUDA graphs, which is slower: %s", library.complaint())
            self._use_graphs = False
        else:
            self._recorded.add(shape, lane)

    def _new_lane(self, profile: int, compiles: str) -> _Lane:
        context = self._engine.create_execution_context(self._configs[compiles])
        self._expect(context is not None and context.set_optimization_profile_async(profile, self.device.stream))
        context.set_device_memory(*self._workspace)
        self._expect(self._communicator is None or context.set_communicator(self._communicator))
        return _Lane(profile, context)

    def _run(self, lane: _Lane, shape: CallShape) -> None:
        context = lane.context
        if lane.shape != shape:
            lane.shape = None
            for name, is_input, _, sizes, address in self._binder.tensors(shape):
                self._expect(not is_input or context.set_input_shape(name, sizes))
                self._expect(context.set_tensor_address(name, address))
            lane.shape = shape
        self._expect(context.execute_async_v3(self.device.stream))

    def _expect(self, succeeded: bool) -> None:
        if not succeeded:
            instead = "export with --target cuda" if self._communicator is None else "run with --backend torch"
            raise Error(
                f"{self.name} failed: {library.complaint()}. If the GPU has memory to spare, rebuild the engine "
                f"with `llama-export build {artifact_folder(self._folder)}`, or {instead}."
            )

    @contextmanager
    def _timing_calls(self) -> Iterator[list[list[OpTiming]]]:
        """These calls run without CUDA graphs. IProfiler gives durations alone, so the layers are laid end to end."""
        self._activate()
        calls = self._timed = []
        clock = 0.0

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                nonlocal clock
                kind = re.sub(r"(_0x\w+|_myl\w+|[_\d]+)$", "", name)[:40]
                calls[-1].append(OpTiming(name, kind, clock, milliseconds * 1000))
                clock += milliseconds * 1000

        # The bindings cannot take a profiler off a context, so these steps get contexts of their own.
        usual, self._direct, self._profiler = self._direct, {}, Profiler()
        try:
            yield calls
        finally:
            self._direct = usual
            self._profiler = None

    def _unload(self) -> None:
        """Each object goes before the one that made it."""
        self._save_compiled_kernels()
        while self._recorded:
            self.device.discard(self._recorded.evict().graph)
        self._direct.clear()
        self._configs.clear()
        self._kernels = self._engine = self._runtime = None
