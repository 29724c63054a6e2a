"""Choosing between the Triton kernels and plain PyTorch, and loading an artifact's weights for either."""

from importlib.util import find_spec
from pathlib import Path

import torch

from llama_export.artifact.manifest import DTYPES, Manifest
from llama_export.artifact.weights import weight_reader
from llama_export.backends.protocol import Backend, Limits
from llama_export.backends.pytorch.eager import ReadStored, TorchBackend, load_decoder
from llama_ops.quantized import dense
from llama_ops.reference import Ops
from llama_torch.config import Config
from llama_torch.errors import Error


def open_torch(folder: Path, manifest: Manifest, device: int = 0, threads: int | None = None) -> Backend:
    """Run an artifact's weights on our kernels, or in plain PyTorch where there is no GPU for them."""
    if device != 0 and not 0 < device < torch.cuda.device_count():
        raise Error(f"There is no GPU {device}: PyTorch sees {torch.cuda.device_count()}. Choose another --device.")
    if threads:
        torch.set_num_threads(threads)
    read, dtype = weight_reader(folder, manifest), getattr(torch, DTYPES[manifest.dtype])
    place = torch.device("cuda", device) if torch.cuda.is_available() else torch.device("cpu")
    try:
        return _open_on(place, manifest.config, read, Limits.of(manifest), dtype)
    except torch.OutOfMemoryError:
        raise Error(
            f"The weights and the cache do not fit in the free memory of GPU {device}. "
            "Export with --quantize, a smaller --max-context or --max-batch, or a larger --tensor-parallel."
        ) from None


def _open_on(place: torch.device, config: Config, read: ReadStored, limits: Limits, dtype: torch.dtype) -> Backend:
    if place.type == "cpu":
        where = "the CPU (it sees no GPU)"
    elif find_spec("triton") and torch.cuda.get_device_capability(place) >= (8, 0):
        from llama_export.backends.pytorch.triton_backend import KernelBackend

        return KernelBackend(config, read, limits, dtype, place)
    else:
        where = f"{torch.cuda.get_device_name(place)} (the kernels need Triton and compute capability 8.0)"

    backend = TorchBackend(load_decoder(config, Ops(), lambda name: dense(read(name)).to(place, dtype)), limits)
    backend.name = f"Plain PyTorch on {where}"
    return backend
