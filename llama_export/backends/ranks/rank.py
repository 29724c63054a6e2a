"""What runs in a rank's process: an ordinary backend on its share of the model, joined to the other ranks."""

import os
import socket
import traceback
from abc import ABC, abstractmethod
from contextlib import ExitStack, closing
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from llama_export.artifact.manifest import Manifest
from llama_export.backends.cuda import driver
from llama_export.backends.protocol import Backend, Limits, Step, StepOutput
from llama_torch.errors import Error

LOOPBACK = "127.0.0.1"


class Seat(NamedTuple):
    rank: int
    address: str  # where it listens for the other ranks
    gpu: int  # counted from the first that the group may use on its machine


class Failure(NamedTuple):
    """The result of a call that raised."""

    reason: str


class Rank(ABC):
    """Each public method is a call that all ranks get together. The first two are `sit` and `join`."""

    backend: Backend

    def __init__(self, folder: Path, manifest: Manifest, device: int, threads: int) -> None:
        self._shares, self._device, self._threads = manifest.shares(folder), device, threads
        self._block = ExitStack()

    @abstractmethod
    def _invite(self) -> Any:
        """In rank 0, what the others need to find it."""

    @abstractmethod
    def _open(self, folder: Path, manifest: Manifest, invitation: Any) -> Backend: ...

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Error as cause:
            return Failure(str(cause))
        except Exception as cause:
            traceback.print_exc()
            return Failure(f"{type(cause).__name__}: {' '.join(str(cause).split()).rstrip('.')}.")

    def sit(self, seats: list[Seat], rank: int) -> Any:
        self._seat = seats[rank]
        _listen_at(self._seat.address)
        return None if rank else self._invite()

    def join(self, invitation: Any) -> tuple[str, Limits, bool]:
        self.backend = self._open(*self._shares[self._seat.rank], invitation)
        return self.backend.name, self.backend.limits, getattr(self.backend, "has_late_profile", False)

    def ping(self) -> None:  # noqa: B027 - answering is all that it is for
        pass

    def step(self, step: Step) -> StepOutput | None:
        """Every rank ends with the same results, so one sends them."""
        output = self.backend.step(step)
        return None if self._seat.rank else output

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.backend, method)(*arguments)

    def enter(self, method: str) -> Error | None:
        """Begin one of the backend's `with` blocks. A refusal is handed back, since it leaves the group sound."""
        try:
            self._entered = self._block.enter_context(getattr(self.backend, method)())
        except Error as refusal:
            return refusal
        return None

    def leave(self) -> Any:
        self._block.close()
        return self._entered


class TorchRank(Rank):
    """The decoder over torch.distributed: NCCL between GPUs, gloo between CPUs."""

    def _invite(self) -> tuple[str, int]:
        from torch.distributed import TCPStore

        # Given no socket, the store listens on every interface, whatever address it is told.
        address = self._seat.address
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
        return address, port

    def _open(self, folder: Path, manifest: Manifest, invitation: tuple[str, int]) -> Backend:
        import torch
        import torch.distributed as dist

        from llama_export.backends.pytorch.loader import open_torch

        rank, ranks, device, gpus = self._seat.rank, len(self._shares), self._device, torch.cuda.device_count()
        if on_gpu := torch.cuda.is_available():
            if (device := device + self._seat.gpu) >= gpus:
                raise Error(
                    f"Each of the {ranks} ranks needs a GPU, and there is no GPU {device}: PyTorch sees {gpus}. "
                    "Export with a smaller --tensor-parallel, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
                )
            torch.cuda.set_device(device)
        store = dist.TCPStore(*invitation) if rank else self._store
        dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=ranks)
        return open_torch(folder, manifest, device, self._threads)


class EngineRank(Rank):
    """A TensorRT engine, which calls NCCL itself."""

    def _invite(self) -> bytes:
        from llama_export.backends.trt import nccl

        return nccl.unique_id()

    def _open(self, folder: Path, manifest: Manifest, invitation: bytes) -> Backend:
        from llama_export.backends.trt import nccl
        from llama_export.backends.trt.engine import mismatch
        from llama_export.backends.trt.runner import TensorRtBackend

        gpu = driver.find_gpu(self._device + self._seat.gpu)
        if reason := mismatch(folder, manifest, gpu):
            raise Error(reason)
        with closing(driver.Device(gpu)):  # NCCL takes the GPU that is current
            communicator = nccl.communicator(invitation, len(self._shares), self._seat.rank)
        return TensorRtBackend(folder, manifest, gpu, communicator=communicator)


def _listen_at(address: str) -> None:
    """Left alone, gloo and NCCL each choose an interface that other machines can reach.

    On one machine no setting may widen that. Across machines, an operator's own choice of network stands.
    """
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, held in interfaces if any(each.address == address for each in held)), None)
    if name is None:
        raise Error(f"No network interface of this machine has the address {address}. Bring that interface up.")
    settings = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    if ip_address(address).is_loopback:
        os.environ.update(settings)
        for variable in ("NCCL_COMM_ID", "NCCL_RAS_ADDR"):  # each names an address to listen at
            os.environ.pop(variable, None)
    else:
        os.environ.update(settings | os.environ)
