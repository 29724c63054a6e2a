"""The backends that need a real GPU, for the contract tests and the GPU check."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from typing import Any, NamedTuple

from llama_export.backends.cuda import driver
from llama_export.targets import TARGETS


class Setup(NamedTuple):
    target: str
    backend: str = "auto"


GPU_BACKENDS = {
    "tensorrt": Setup("tensorrt"),
    "tensorrt-rtx": Setup("tensorrt"),
    "cuda": Setup("cuda"),
    "triton": Setup("onnx", "torch"),
}


def gpu_count() -> int:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    with suppress(driver.NoGpu):
        for index in count():
            driver.find_gpu(index)
    return index


def why_absent(name: str) -> str:
    """What this machine lacks for a backend; empty if nothing."""
    try:
        return "; ".join(_triton_lacks() if name == "triton" else _runtime_lacks(name))
    except ModuleNotFoundError as cause:
        return f"{cause.name} is not installed"


def _triton_lacks() -> Iterator[str]:
    import torch

    if not torch.cuda.is_available():
        yield "PyTorch sees no GPU"
    elif torch.cuda.get_device_capability() < (8, 0):
        yield "the kernels need compute capability 8.0"
    if not find_spec("triton"):
        yield "triton is not installed"


def _runtime_lacks(name: str) -> Iterator[str]:
    from llama_export.backends.cuda.driver_version import why_too_old
    from llama_export.backends.trt import library
    from llama_export.backends.trt.gpus import RTX_CAPABILITIES, dotted

    try:
        gpu = driver.find_gpu()
    except driver.NoGpu as reason:
        yield str(reason)
        return
    if reason := why_too_old(gpu, TARGETS[GPU_BACKENDS[name].target].runner):
        yield reason
    if name == "cuda":
        from llama_export.backends.ort import cuda

        yield from filter(None, [cuda.why_absent()])
        return
    yield from (f"{package} is not installed" for package in (name, "polygraphy") if not library.installed(package))
    if name == library.RTX and gpu.capability not in RTX_CAPABILITIES:
        yield f"tensorrt-rtx does not serve compute capability {dotted(gpu.capability)}"


def export_options(name: str) -> dict[str, Any]:
    """Keywords of `export` that give this backend on this machine's GPU."""
    capability = driver.find_gpu().capability
    return {
        "target": GPU_BACKENDS[name].target,
        "dtype": "bf16" if capability >= (8, 0) else "fp16",
        "gpus": ["{}.{}".format(*capability)] if name == "tensorrt-rtx" else [],
    }
