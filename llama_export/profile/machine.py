"""The machine's side of a profile: its processor, the memory in use and how fast memory can be read."""

import platform
import re
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from llama_export.artifact.manifest import Manifest
from llama_export.backends.cuda import driver
from llama_export.backends.selection import has_kernels, why_not_runnable
from llama_export.sizing import cache_values_read, weights_read
from llama_ops.cpu_kernels import isa
from llama_torch.config import Config
from llama_torch.errors import Error

_BUFFER_BYTES = 1 << 30  # several times the largest processor caches


def _proc_field(file: str, name: str) -> str | None:
    found = sys.platform == "linux" and re.search(rf"^{name}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.M)
    return found[1] if found else None


def peak_host_bytes() -> int:
    """The most memory that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if peak := _proc_field("self/status", "VmHWM"):  # on Linux, ru_maxrss starts from the parent's
        return int(peak.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def rank_host_bytes() -> int:
    """What the ranks of a split model, as child processes, hold now."""
    return sum(child.memory_info().rss for child in psutil.Process().children())


def _fastest(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, repeat=8, number=1))


class Cpu:
    peak_bytes: int | None = None

    def __init__(self, threads: int) -> None:
        self.name = _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
        self._threads = threads

    def note_memory(self) -> None:
        """The operating system keeps the host's peak."""

    def bandwidth(self) -> float:
        """Bytes a second that the threads read: with NumPy, or with a kernel that only reads if that is faster."""
        buffer = np.ones(min(_BUFFER_BYTES, psutil.virtual_memory().available // 4) // 4, np.float32)
        shares = np.array_split(buffer, self._threads)
        with ThreadPoolExecutor(self._threads) as pool:
            seconds = _fastest(lambda: list(pool.map(np.max, shares)))
        if instructions := isa.chosen():
            from llama_export.backends.compiled.thread_pool import memory_reader

            with closing(memory_reader(instructions, buffer, self._threads)) as reader:
                seconds = min(seconds, _fastest(reader.run))
        return buffer.nbytes / seconds

    def close(self) -> None:
        """It holds nothing."""


class Gpu:
    """Make it before the model loads: device memory counts from then."""

    def __init__(self, index: int) -> None:
        self._device = driver.Device(driver.find_gpu(index))
        self.name = self._device.gpu.name
        self._idle_bytes = self._device.used_memory()
        self.peak_bytes = 0

    def note_memory(self) -> None:
        self._device.activate()
        self.peak_bytes = max(self.peak_bytes, self._device.used_memory() - self._idle_bytes)

    def bandwidth(self) -> float:
        """Bytes a second that a copy moves, counting both its reads and its writes."""
        device = self._device
        device.activate()
        size = min(_BUFFER_BYTES, device.free_memory() // 4)
        source, destination = device.zeros(size), device.zeros(size)

        def copy() -> None:
            device.copy(destination, source, size)
            device.synchronize()

        return 2 * size / _fastest(copy)

    def close(self) -> None:
        self._device.close()


def processor(folder: Path, manifest: Manifest, backend: str, device: int, threads: int) -> Cpu | Gpu:
    """What will compute."""
    if backend == "torch":
        import torch

        return Gpu(device) if torch.cuda.is_available() else Cpu(threads)
    if reason := why_not_runnable(folder, manifest, device):
        instead = f" `llama-export inspect {folder} --gpu NAME` estimates its speed on a card, such as L4."
        raise Error(reason + instead * manifest.spec.has_engine)
    return Gpu(device) if manifest.spec.on_gpu else Cpu(threads)


def decode_bytes(folder: Path, manifest: Manifest, backend: str = "auto", on_gpu: bool = False) -> "DecodeBytes":
    """A step reads every weight, but for tables of which it looks up a row. Our kernels may hold some in 16 bits."""
    if (ranks := manifest.tensor_parallel) > 1:  # each has a GPU's bandwidth to itself, and all share a CPU's
        one = decode_bytes(*manifest.shares(folder)[0], backend)
        return one if on_gpu else DecodeBytes(ranks * one.weights, ranks * one.cache_element, one.config)
    sizes = weights_read(folder, manifest.config)
    element = 4 if manifest.dtype == "fp32" else 2
    if backend == "auto" and has_kernels(manifest):
        from llama_export.backends.compiled.lowering import cache_type, narrowed_matrices
        from llama_export.backends.compiled.traced_graph import read_graph

        graph = read_graph(folder)
        sizes |= {name: sizes[name] // 2 for name in narrowed_matrices(graph, manifest.config.dtype) if name in sizes}
        element = np.dtype(cache_type(graph)).itemsize
    return DecodeBytes(sum(sizes.values()), element, manifest.config)


class DecodeBytes(NamedTuple):
    weights: int
    cache_element: int
    config: Config

    def cache(self, context: int) -> int:
        """What one step reads of one sequence's cache."""
        return cache_values_read(self.config, context) * self.cache_element
