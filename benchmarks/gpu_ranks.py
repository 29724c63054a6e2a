"""What one GPU can prove of a split model. NCCL takes one rank for each GPU, so two ranks here talk over gloo."""

import ctypes
import time
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_jobs import Figures
from llama_export.artifact.manifest import Manifest, read_manifest
from llama_export.artifact.probe import read_probe
from llama_export.backends.protocol import Backend
from llama_export.backends.ranks.group import GroupBackend
from llama_export.backends.ranks.rank import TorchRank
from llama_export.backends.selfcheck import replay_probe

_FLOAT32, _SUM = 7, 0  # nccl.h


class SharingRank(TorchRank):
    def _open(self, folder: Path, manifest: Manifest, invitation: tuple[str, int]) -> Backend:
        import torch.distributed as dist

        from llama_export.backends.pytorch.loader import open_torch

        store = dist.TCPStore(*invitation) if self._seat.rank else self._store
        dist.init_process_group("gloo", store=store, rank=self._seat.rank, world_size=len(self._shares))
        backend: Any = open_torch(folder, manifest)
        backend._graphs = None  # a CUDA graph cannot hold gloo's work
        return backend


class LoneRank(TorchRank):
    """The only rank of a group, set up as any other is."""

    def collectives(self) -> dict[str, bool]:
        import torch

        from llama_export.backends.pytorch.triton_backend import _Graphs
        from llama_export.backends.trt import nccl
        from llama_ops.reference import Ops

        x, ops = torch.arange(8.0, device="cuda"), Ops()
        replay: Any = _Graphs(x.device).capture(lambda: ops.all_gather(ops.all_reduce(2 * x, 1), 1, 6))  # type: ignore[arg-type,return-value]
        x += 1
        captured = torch.equal(replay(), 2 * x[:6])

        unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        handle = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
            nccl.communicator(nccl.unique_id(), 1, 0), b"ncclComm_t"
        )
        y, pointer = torch.zeros_like(x), ctypes.c_void_p
        buffers = pointer(x.data_ptr()), pointer(y.data_ptr()), ctypes.c_size_t(len(x))
        status = nccl.library().ncclAllReduce(*buffers, _FLOAT32, _SUM, pointer(handle), None)
        torch.cuda.synchronize()
        listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        return {
            "torch's NCCL in a CUDA graph": captured,
            "the engines' communicator": status == 0 and torch.equal(x, y),
            "only loopback listens": all(ip_address(address).is_loopback for address in listening),
        }


def on_one_gpu(work: Path) -> Figures:
    from benchmarks.shapes import write_random_checkpoint
    from llama_export import export

    source = write_random_checkpoint(work / "checkpoint-ranks", "llama-3.2-1b", layers=2)
    for quantize, ranks in ((None, 1), (None, 2), ("int4", 2)):
        started = time.perf_counter()
        options = {"max_context": 256, "max_batch": 2, "calibration": "none", "tensor_parallel": ranks}
        folder = export(source, work / "artifact", "onnx", "bf16", quantize, **options)  # type: ignore[arg-type]
        manifest = read_manifest(folder)
        with closing(GroupBackend((SharingRank if ranks > 1 else LoneRank)(folder, manifest, 0, 2), manifest)) as group:
            replay = replay_probe(group, read_probe(folder, manifest), manifest.dtype)
            checks = {} if ranks > 1 else group._all("collectives")[0]
        figures = {"ran_on": group.name, "nats_from_eager": replay.phases, "tolerance": replay.tolerance, **checks}
        name = f"{ranks} ranks over gloo, {manifest.precision}" if ranks > 1 else "1 rank over NCCL"
        yield (
            name,
            {
                "passed": replay.passed and all(checks.values()),
                **figures,
                "seconds": round(time.perf_counter() - started),
            },
        )
