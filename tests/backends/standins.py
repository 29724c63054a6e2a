"""Stand-ins for a GPU, for TensorRT's runtime and for the CUDA provider. Nothing that runs on them is a GPU run.

They compute with the artifact's lowered graph on the CPU, and fail on any breach of the vendors' documented rules.
Work waits on the stream until it is synchronised, as on a GPU, so a missing wait gives wrong numbers.
"""

import ctypes
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
from ml_dtypes import bfloat16

from llama_export.artifact import contract
from llama_export.artifact.engine_form import EngineForm
from llama_export.backends.cuda import driver
from llama_export.backends.ort.cpu import CpuBackend, session_options
from llama_export.backends.trt.profiles import profile_shapes

GPU = driver.Gpu(0, "CPU stand-in", (8, 9), 13000)
WORKSPACE = 4096

_ELEMENTS = {"fp32": np.float32, "fp16": np.float16, "bf16": bfloat16}


@dataclass
class Machine:
    """What a test sets up, and what it reads afterwards."""

    gpu: driver.Gpu = GPU
    memory: int = 10**9
    capturable: bool = True
    tamper: object = None  # called with the inputs of each run, to make the stand-in compute wrongly
    device: object = None
    calls: Counter = field(default_factory=Counter)
    contexts: list = field(default_factory=list)
    compiled: set = field(default_factory=set)  # the shapes for which TensorRT has compiled kernels


def _bytes_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Device:
    def __init__(self, machine, gpu):
        machine.device, self._machine, self._calls = self, machine, machine.calls
        self.gpu, self.stream = gpu, 77
        self._blocks, self._pending, self._captured, self._graphs = [], [], None, set()
        self._closed = False

    def activate(self):
        assert not self._closed

    def used_memory(self):
        return sum(block.nbytes for block in self._blocks)

    def free_memory(self):
        return self._machine.memory - self.used_memory()

    def zeros(self, size):
        self._calls["allocate"] += 1
        block = np.zeros(size + 256, np.uint8)
        self._blocks.append(block[-block.ctypes.data % 256 :][:size])
        return self._blocks[-1].ctypes.data

    def pinned(self, size):
        self._calls["allocate"] += 1
        return np.full(size, 0xFF, np.uint8)

    def _view(self, address, size):
        assert any(0 <= address - block.ctypes.data <= block.nbytes - size for block in self._blocks), "out of bounds"
        return _bytes_at(address, size)

    def _submit(self, work):
        assert not self._closed
        (self._pending if self._captured is None else self._captured).append(work)

    def upload(self, destination, source, size):
        self._calls["uploaded bytes"] += size
        self._submit(lambda: np.copyto(self._view(destination, size), _bytes_at(source, size)))

    def download(self, destination, source, size):
        self._calls["downloaded bytes"] += size
        self._submit(lambda: np.copyto(_bytes_at(destination, size), self._view(source, size)))

    def copy(self, destination, source, size):
        self._submit(lambda: np.copyto(self._view(destination, size), self._view(source, size)))

    def zero(self, address, size):
        self._submit(lambda: self._view(address, size).fill(0))

    def synchronize(self):
        assert self._captured is None, "a stream cannot be waited for during a capture"
        self._calls["synchronize"] += 1
        pending, self._pending = self._pending, []
        for work in pending:
            work()

    def capture(self, enqueue):
        self._calls["capture"] += 1
        self._captured = []
        enqueued = enqueue()
        graph, self._captured = tuple(self._captured), None
        if not (enqueued and self._machine.capturable):
            return None
        self._graphs.add(graph)
        return graph

    def launch(self, graph):
        assert graph in self._graphs
        self._calls["launch"] += 1
        self._pending += graph

    def discard(self, graph):
        self._graphs.remove(graph)

    def close(self):
        assert not self._graphs, "a graph was leaked"
        self._closed = True
        self._blocks.clear()


class _Graph:
    """The lowered graph, reading and writing the stand-in device's memory."""

    def __init__(self, machine, folder, manifest):
        self.machine, self.manifest = machine, manifest
        self.pairs = contract.cache_names(manifest.config)
        self.inputs = [*(port.name for port in contract.inputs(manifest.config)), *(before for before, _ in self.pairs)]
        self.outputs = [
            *(port.name for port in contract.outputs(manifest.config, manifest.hidden_output)),
            *(after for _, after in self.pairs),
        ]
        cpu = CpuBackend(folder, manifest, session_options(1))
        self._session, self._computed_in = cpu.session, cpu.cache.dtype

    def element(self, name):
        if name in (*contract.STEP_INPUTS, contract.NEXT_TOKENS):
            return np.int64
        return (
            np.float32
            if name in (contract.LOGITS, contract.HIDDEN, contract.STATES)
            else _ELEMENTS[self.manifest.dtype]
        )

    def check(self, shapes, addresses):
        assert set(shapes) >= set(self.inputs), "an input has no shape"
        assert set(addresses) == {*self.inputs, *self.outputs}, "a tensor is not bound"
        assert all(addresses[before] == addresses[after] for before, after in self.pairs), "an alias is broken"
        assert len({shapes[name][0] for name in self.inputs if len(shapes[name]) > 1}) == 1, "batch sizes differ"

    def run(self, shapes, addresses):
        def tensor(name, shape):
            size = int(np.prod(shape)) * np.dtype(self.element(name)).itemsize
            return self.machine.device._view(addresses[name], size).view(self.element(name)).reshape(shape)

        feeds = {name: tensor(name, shapes[name]).copy() for name in self.inputs}
        feeds |= {name: feeds[name].astype(self._computed_in) for name, _ in self.pairs}
        assert feeds[contract.POSITIONS].max() < self.manifest.max_context, "TensorRT would drop this write silently"
        if self.machine.tamper:
            self.machine.tamper(feeds)
        for name, result in zip(self.outputs, self._session.run(self.outputs, feeds), strict=True):
            tensor(name, result.shape)[...] = result


# TensorRT. Each public name below is held to the real class of the same name by test_bindings.py.


class IRuntimeCache:
    __slots__ = ("_calls",)

    def __init__(self, calls):
        self._calls = calls

    def serialize(self):
        return b"kernels"

    def deserialize(self, blob):
        self._calls["kernels recalled"] += blob == b"kernels"
        return blob == b"kernels"


class IRuntimeConfig:
    __slots__ = ("_calls", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self, calls):
        self._calls, self._strategy = calls, None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._calls)

    def set_runtime_cache(self, cache):
        return isinstance(cache, IRuntimeCache)


class IExecutionContext:
    __slots__ = (
        "_addresses",
        "_changes",
        "_compiles",
        "_flushed",
        "_graph",
        "_profile",
        "_shapes",
        "_workspace",
        "profiler",
    )

    def __init__(self, graph, compiles):
        self._compiles = compiles
        self._graph, self._profile, self._workspace, self.profiler = graph, 0, None, None
        self._shapes, self._addresses, self._changes, self._flushed = {}, {}, 0, None

    def set_optimization_profile_async(self, index, stream):
        assert stream == self._graph.machine.device.stream
        self._profile, self._shapes = index, {}
        self._changes += 1
        return True

    def set_device_memory(self, address, size):
        assert size >= WORKSPACE and address % 256 == 0
        self._graph.machine.device._view(address, size)
        self._workspace = address
        self._changes += 1

    def set_input_shape(self, name, shape):
        assert type(shape) is tuple and all(type(size) is int for size in shape)
        manifest = self._graph.manifest
        form = EngineForm.recorded(manifest.engine, manifest.max_batch)
        smallest, _, largest = profile_shapes(manifest, form)[self._profile]
        self._shapes[name] = shape
        self._changes += 1
        return all(low <= size <= high for low, size, high in zip(smallest[name], shape, largest[name], strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        self._changes += 1
        return address % 256 == 0

    def execute_async_v3(self, stream):
        device, state = self._graph.machine.device, self._changes
        assert stream == device.stream and self._workspace
        self._graph.check(self._shapes, self._addresses)
        assert device._captured is None or self._flushed == state, "a capture must follow a run with these shapes"
        self._flushed = state
        if self._compiles:
            self._graph.machine.compiled.add(tuple(self._shapes[name] for name in contract.STEP_INPUTS))
        self._graph.machine.calls["enqueue"] += 1
        if self.profiler:
            assert device._captured is None
            self.profiler.report_layer_time("the whole graph", 1.0)

        def work():
            assert self._changes == state, "the context changed under a run or a captured graph"
            self._graph.run(self._shapes, self._addresses)

        device._submit(work)
        return True


class ICudaEngine:
    __slots__ = ("_graph", "_names", "device_memory_size_v2", "num_io_tensors")

    def __init__(self, graph):
        self._graph, self._names = graph, graph.inputs + graph.outputs
        self.device_memory_size_v2, self.num_io_tensors = WORKSPACE, len(self._names)

    def get_tensor_name(self, index):
        return self._names[index]

    def create_runtime_config(self):
        return IRuntimeConfig(self._graph.machine.calls)

    def create_execution_context(self, config):
        assert config._strategy.name == "USER_MANAGED", "each context would allocate its own workspace"
        compiles = config.dynamic_shapes_kernel_specialization_strategy.name != "NONE"
        self._graph.machine.contexts.append(IExecutionContext(self._graph, compiles))
        return self._graph.machine.contexts[-1]


class Runtime:
    __slots__ = ("_graph",)

    def __init__(self, graph):
        self._graph = graph

    def deserialize_cuda_engine(self, plan):
        self._graph.machine.calls["deserialize"] += 1
        return ICudaEngine(self._graph) if plan[1:4] == b"trt" else None


# ONNX Runtime's CUDA provider, likewise.


class IOBinding:
    __slots__ = ("_addresses", "_graph", "_shapes")

    def __init__(self, graph):
        self._graph, self._shapes, self._addresses = graph, {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        from onnx.helper import tensor_dtype_to_np_dtype

        assert (device_type, device_id) == ("cuda", self._graph.machine.gpu.index)
        assert tensor_dtype_to_np_dtype(element_type) == self._graph.element(name)
        self._shapes[name], self._addresses[name] = shape, buffer_ptr

    bind_output = bind_input


class InferenceSession:
    __slots__ = ("_captured", "_events", "_graph", "_profile", "_uses_graphs")

    def __init__(self, graph, options, providers):
        self._events, self._profile = [], options.enable_profiling and Path(options.profile_file_prefix)
        ((name, settings),) = providers
        assert name == "CUDAExecutionProvider" and settings["user_compute_stream"] == graph.machine.device.stream
        self._graph, self._captured, self._uses_graphs = graph, {}, settings["enable_cuda_graph"]
        if self._uses_graphs and not graph.machine.capturable:
            raise RuntimeError("This session cannot use the graph capture feature as requested by the user")

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def end_profiling(self):
        self._profile.write_text(json.dumps(self._events))
        return str(self._profile)

    def io_binding(self):
        return IOBinding(self._graph)

    def run_with_iobinding(self, binding, options):
        graph, bound = self._graph, (dict(binding._shapes), dict(binding._addresses))
        graph.check(*bound)
        kind = "enqueue"
        if self._uses_graphs and (graph_id := options.get_run_config_entry("gpu_graph_id")) != "-1":
            kind = "launch" if graph_id in self._captured else "capture"
            assert self._captured.setdefault(graph_id, bound) == bound, "a replay ignores new shapes and addresses"
        graph.machine.calls[kind] += 1
        for name in ("model_run", "the whole graph_kernel_time") if self._profile else ():
            self._events.append({"name": name, "ts": len(self._events), "dur": 1, "args": {"op_name": "Graph"}})
        graph.machine.device._submit(lambda: graph.run(*bound))
        if options.get_run_config_entry("disable_synchronize_execution_providers") != "1":
            graph.machine.device.synchronize()


def install_gpu(patch, cache_home, **settings):
    """Give this machine a stand-in GPU."""
    machine = Machine(**settings)

    def find_gpu(index=0):
        if index != machine.gpu.index:
            raise driver.NoGpu(f"there is no GPU {index}")
        return machine.gpu

    patch.setenv("XDG_CACHE_HOME", str(cache_home))
    patch.setattr(driver, "find_gpu", find_gpu)
    patch.setattr(driver, "Device", lambda gpu: Device(machine, gpu))
    return machine


def install_runtime(patch, machine, folder, manifest):
    """Have the artifact's runtime compute on the stand-in GPU."""
    graph = _Graph(machine, folder, manifest)
    if manifest.target == "tensorrt":
        patch.setattr("tensorrt_rtx.Runtime", lambda logger: Runtime(graph))
        return
    replaced = {
        "InferenceSession": lambda path, options, providers, enable_fallback: InferenceSession(
            graph, options, providers
        ),
        "get_available_providers": lambda: ["CUDAExecutionProvider"],
        "preload_dlls": lambda: None,
    }
    patch.setattr("llama_export.backends.ort.cuda.ort", SimpleNamespace(**vars(ort) | replaced))
