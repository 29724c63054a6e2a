"""Ranks for the tests. Each rank's process imports this, so it imports little."""

from types import SimpleNamespace

from llama_export.backends.protocol import Limits
from llama_export.backends.ranks.rank import EngineRank, Rank, TorchRank


class Reusable(TorchRank):
    """Changes its model, which spares starting processes for each."""

    def change(self, folder, manifest):
        from llama_export.backends.pytorch.loader import open_torch

        self.backend = open_torch(*manifest.shares(folder)[self._seat.rank], threads=1)


class Idle(Rank):
    """Has no model, and so starts at once."""

    def _invite(self):
        return None

    def _open(self, folder, manifest, invitation):
        return SimpleNamespace(name="nothing", limits=Limits.of(manifest), close=lambda: None)

    def run(self, rank, code):
        if rank == self._seat.rank:
            exec(code)
        return self._seat.rank


class StandinEngine(EngineRank):
    """The real runner on the stand-ins, whose collectives and handshakes go over gloo. This is no GPU run."""

    _invite = TorchRank._invite

    def _open(self, folder, manifest, invitation):
        import numpy as np
        import pytest
        import torch
        import torch.distributed as dist

        from llama_export.artifact import contract
        from llama_export.artifact.weights import weight_reader
        from llama_export.backends.cuda import driver
        from llama_export.backends.pytorch.eager import load_decoder
        from llama_ops.reference import Ops, Step
        from llama_torch.rope import rope_tables
        from tests.backends import standins

        rank, ranks, patch = self._seat.rank, len(self._shares), pytest.MonkeyPatch()
        store = dist.TCPStore(*invitation) if rank else self._store
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        read, pairs = weight_reader(folder, manifest), contract.cache_names(manifest.config)
        decoder = load_decoder(manifest.config, Ops(), lambda name: read(name).float())
        tables = rope_tables(manifest.config, manifest.max_context)

        def run(outputs, feeds):
            tokens, positions, keys, rows = (torch.from_numpy(feeds[name]) for name in contract.STEP_INPUTS)
            states = decoder.states(
                tokens, Step(positions, keys, *tables), [torch.from_numpy(feeds[n]) for n, _ in pairs]
            )
            logits, hidden = decoder.head(states, rows).numpy(), decoder.head.hidden(states, rows).numpy()
            results = {contract.LOGITS: logits, contract.NEXT_TOKENS: logits.argmax(-1), contract.HIDDEN: hidden}
            results |= {after: feeds[before] for before, after in pairs}
            return [results[name] for name in outputs]

        joined, execute = [], standins.IExecutionContext.execute_async_v3

        def set_communicator(context, communicator):
            dist.barrier()  # it returns only once every rank has called it
            joined.append(context)
            return communicator == (ranks, rank)

        def execute_if_joined(context, stream):
            assert context in joined, "without a communicator, the collectives give wrong results"
            return execute(context, stream)

        computer = SimpleNamespace(session=SimpleNamespace(run=run), cache=np.empty(0, np.float32))
        patch.setattr(standins, "CpuBackend", lambda *_: computer)
        patch.setattr(standins.IExecutionContext, "set_communicator", set_communicator, raising=False)
        patch.setattr(standins.IExecutionContext, "execute_async_v3", execute_if_joined)
        patch.setattr("llama_export.backends.trt.nccl.communicator", lambda _, *place: place)
        self._machine = standins.install_gpu(patch, folder.parents[1], gpu=driver.Gpu(rank, "stand-in", (8, 9), 13000))
        standins.install_runtime(patch, self._machine, folder, manifest)
        return super()._open(folder, manifest, invitation)

    def calls(self):
        return self._machine.calls
