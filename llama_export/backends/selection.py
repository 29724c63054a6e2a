"""Choosing the backend that runs an artifact, and holding one on a GPU to the artifact's probe."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llama_export.artifact.manifest import Manifest
from llama_export.backends.cuda import driver
from llama_export.backends.host import default_threads
from llama_export.backends.protocol import Backend
from llama_export.backends.selfcheck import require_passing, require_probe, require_sound_weights
from llama_export.progress import log
from llama_export.targets import CUDA_PROVIDER, KERNELS
from llama_ops.cpu_kernels import isa
from llama_torch.errors import Error

if TYPE_CHECKING:
    from llama_export.backends.ranks.supervisor import Launch


def why_not_runnable(folder: Path, manifest: Manifest, device: int = 0) -> str | None:
    """What keeps the artifact's own runtime from running on this machine, and the cure. None if nothing does."""
    if not manifest.spec.on_gpu:
        return None
    try:
        gpus = [driver.find_gpu(device + rank) for rank in range(manifest.tensor_parallel)]
    except driver.NoGpu as reason:
        cure = "Choose another --device. " if device else ""
        if (ranks := manifest.tensor_parallel) > 1:
            return (
                f"This artifact's {ranks} ranks need an NVIDIA GPU each, and {reason}. {cure}Export with a smaller "
                "--tensor-parallel, or serve it from several machines with --ray. With no GPU, --backend torch runs it."
            )
        cure += "Without one, --backend torch runs it slowly; for speed, export again with --target cpu."
        return f"A {manifest.target} artifact needs an NVIDIA GPU, and {reason}. {cure}"
    if manifest.spec.runner == CUDA_PROVIDER:
        from llama_export.backends.ort import cuda

        return cuda.mismatch(manifest, gpus[0])
    from llama_export.backends.trt import engine

    return next(filter(None, (engine.mismatch(folder, manifest, gpu) for gpu in gpus)), None)


def rank_processes(manifest: Manifest, backend: str) -> int:
    """How many processes of their own its ranks get; 0 if it runs in the caller's."""
    apart = backend == "torch" or (backend == "auto" and manifest.spec.has_engine)
    return manifest.tensor_parallel if apart and manifest.tensor_parallel > 1 else 0


def has_kernels(manifest: Manifest) -> bool:
    """Whether our compiled kernels run this artifact on this machine."""
    return manifest.spec.runner == KERNELS and isa.chosen() is not None


def open_backend(
    folder: Path,
    manifest: Manifest,
    backend: str = "auto",
    device: int = 0,
    threads: int | None = None,
    self_check: bool = True,
    launch: "Launch | None" = None,
) -> Backend:
    """A backend on a GPU is returned only once it has passed the probe. `verify` judges for itself, and opts out."""
    if rank_processes(manifest, backend):
        return _open_group(folder, manifest, backend, device, threads, self_check, launch)
    opened: Any
    if backend == "torch":
        from llama_export.backends.pytorch.loader import open_torch

        opened = open_torch(folder, manifest, device, threads)
        on_gpu = opened.cache.is_cuda
    elif backend == "onnxruntime" and manifest.spec.has_engine:
        raise Error(f"{folder} holds a TensorRT engine, which ONNX Runtime does not run. Leave --backend out.")
    elif backend == "auto" and has_kernels(manifest):
        from llama_export.backends.compiled.backend import CompiledBackend

        opened, on_gpu = CompiledBackend(folder, manifest, threads), False
    elif backend in ("auto", "onnxruntime"):
        opened = _open_own(folder, manifest, device, threads)
        on_gpu = manifest.spec.on_gpu
    else:
        raise Error(f"There is no backend {backend!r}. Choose auto, onnxruntime or torch.")
    if self_check:
        try:
            if on_gpu:
                require_probe(opened, folder, manifest, _circumstances(backend, device))
            if backend == "auto" and manifest.spec.has_engine and opened.has_late_profile:
                with opened.using_late_profile():
                    require_probe(opened, folder, manifest, [*_circumstances(backend, device), "late profile"])
            require_sound_weights(opened, folder, manifest)
        except BaseException:
            opened.close()
            raise
    return opened


def _open_group(
    folder: Path,
    manifest: Manifest,
    backend: str,
    device: int,
    threads: int | None,
    self_check: bool,
    launch: "Launch | None",
) -> Backend:
    """The probe runs at every load, since it also proves the links between the ranks, and those may be new."""
    from llama_export.backends.ranks.group import GroupBackend
    from llama_export.backends.ranks.rank import EngineRank, TorchRank

    if backend != "torch" and not launch and (reason := why_not_runnable(folder, manifest, device)):
        raise Error(reason)
    each = max((threads or default_threads()) // manifest.tensor_parallel, 1)
    log.info("Starting %d ranks", manifest.tensor_parallel)
    rank = (TorchRank if backend == "torch" else EngineRank)(folder.absolute(), manifest, device, each)
    group = GroupBackend(rank, manifest, launch)
    try:
        if self_check:
            require_passing(group, folder, manifest)
        if self_check and group.has_late_profile:
            with group.using_late_profile():
                require_passing(group, folder, manifest)
    except BaseException:
        group.close()
        raise
    return group


def _open_own(folder: Path, manifest: Manifest, device: int, threads: int | None) -> Backend:
    if not manifest.spec.on_gpu:
        from llama_export.backends.ort.cpu import CpuBackend, session_options

        return CpuBackend(folder, manifest, session_options(threads))
    if reason := why_not_runnable(folder, manifest, device):
        raise Error(reason)
    if manifest.spec.runner == CUDA_PROVIDER:
        from llama_export.backends.ort.cuda import CudaBackend

        return CudaBackend(folder, manifest, driver.find_gpu(device))
    from llama_export.backends.trt.runner import TensorRtBackend

    return TensorRtBackend(folder, manifest, driver.find_gpu(device))


def _circumstances(backend: str, device: int) -> list[object]:
    """What, beside the backend's name and the artifact, could change the probe's result."""
    found: list[object] = []
    with suppress(driver.NoGpu):  # PyTorch reaches the GPU without cuda-bindings
        found.append(driver.find_gpu(device))
    for package in ("llama-export", "torch", "triton") if backend == "torch" else ("llama-export",):
        with suppress(PackageNotFoundError):
            found.append(version(package))
    return found
