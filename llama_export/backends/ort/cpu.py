"""ONNX Runtime's CPU provider, with the cache bound in place."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from llama_export.artifact import contract
from llama_export.artifact.contract import Call, CallShape
from llama_export.artifact.manifest import MODEL, WEIGHTS, Manifest, check_files
from llama_export.backends.binder import CACHE, ELEMENTS, Binder
from llama_export.backends.host import default_threads, lazy_zeros
from llama_export.backends.ort.binding import bind
from llama_export.backends.ort.memory import OwnWeights, huge_page_heap, trim_heap
from llama_export.backends.ort.profiler import timing_runs
from llama_export.backends.protocol import Floats, Ints, Limits, OpTiming, StepOutput
from llama_export.backends.rectangular import RectangularBackend

_ERRORS_ONLY = 3


def session_options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = _ERRORS_ONLY
    options.enable_mem_pattern = False  # a plan is kept for each shape, and every step has a new one
    # It fuses DequantizeLinear into the product that follows, and would then round the inputs to 8 bits unasked.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return options


class CpuBackend(RectangularBackend):
    """Runs the graph of any target: the artifact's own on `cpu` and `onnx`, and a GPU target's as a check.

    A split artifact's ranks run together, as one graph.
    With `mapped`, weights stay in their file, which must then not change. They need not fit in memory.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        options: ort.SessionOptions | None = None,
        graph: str = MODEL,
        mapped: bool = False,
    ) -> None:
        self._check_files = partial(check_files, folder, manifest, *manifest.paths(graph), *manifest.paths(WEIGHTS))
        self._check_files()
        self.name = "ONNX Runtime (CPU)"
        super().__init__(manifest.config, Limits.of(manifest))
        self._options = options = options or session_options(None)
        self._model: Path | bytes = folder / graph
        self._config, self._ranks = manifest.config, manifest.tensor_parallel
        if manifest.dtype == "bf16":
            self.name = "ONNX Runtime (CPU, bf16 widened to fp32)"
        if self._ranks > 1:
            self.name += f", {self._ranks} ranks in one process"
        if manifest.dtype == "bf16" or self._ranks > 1:
            from llama_export.backends.ort.joined import for_cpu

            self._model = for_cpu(folder, manifest, graph)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        self._heap_bytes = 0 if mapped else manifest.size(WEIGHTS)
        self._weights = nullcontext if mapped else OwnWeights(folder, manifest.paths(WEIGHTS), options).loading
        self.session = self._open_session()
        cache_dtype = "fp16" if manifest.dtype == "fp16" else "fp32"
        stacked = contract.stacked(manifest.config, self._ranks)
        self._binder = Binder(stacked, self.limits, cache_dtype, cache_alignment=1)  # so that it is one array
        blocks = {block: lazy_zeros((size,), np.uint8) for block, size in self._binder.sizes.items()}
        self._binder.place(blocks, {block: array.ctypes.data for block, array in blocks.items()})
        shape = contract.cache_shape(stacked, manifest.max_batch, manifest.max_context)
        self.cache = blocks[CACHE].view(ELEMENTS[cache_dtype]).reshape(-1, *shape)
        self._bindings: dict[tuple[int, int], ort.IOBinding] = {}  # by first slot and batch, with the cache bound

    def _open_session(self) -> ort.InferenceSession:
        self._check_files()
        with huge_page_heap(self._heap_bytes), self._weights():
            session = ort.InferenceSession(self._model, self._options, providers=["CPUExecutionProvider"])
        self._check_files()  # a copy may have begun meanwhile
        self.session = session
        return session

    def _close_session(self) -> None:
        self._bindings.clear()
        self.session = None
        trim_heap()

    def _timing_calls(self) -> AbstractContextManager[list[list[OpTiming]]]:
        return timing_runs(self._options, self._open_session, self._close_session)

    def call(
        self,
        tokens: Ints,
        lengths: Ints,
        first_slot: int = 0,
        keep: int = 1,
        logits: bool = True,
        hidden: bool = False,
        states: Floats | None = None,
    ) -> StepOutput:
        batch, count = tokens.shape
        shape = CallShape(batch, count, int(lengths.max()) + count, keep, first_slot)
        session = self.session or self._open_session()
        if (first_slot, batch) not in self._bindings:
            self._bindings[first_slot, batch] = bind(session.io_binding(), self._binder.cache_tensors(shape))
        self._binder.write_inputs(Call(shape, tokens, lengths, states))
        output = self._binder.results(shape, logits=True, hidden=hidden)  # they cost no copy here
        session.run_with_iobinding(bind(self._bindings[first_slot, batch], self._binder.port_tensors(shape)))
        return output

    def _copy_rows(self, source: int, destination: int, length: int) -> None:
        for tensor in self.cache:  # one at a time, or NumPy sees an overlap and copies twice
            tensor[destination, :, :length] = tensor[source, :, :length]

    def _zero_rows(self, slot: int, start: int, end: int) -> None:
        self.cache[:, slot, :, start:end] = 0

    def read_cache(self, slot: int, length: int) -> Floats:
        by_rank = np.split(self.cache[:, slot, :, :length], self._ranks)
        return contract.whole_cache(self._config, by_rank).astype(np.float32)

    def close(self) -> None:
        self._close_session()
        del self.session, self.cache, self._binder, self._weights
