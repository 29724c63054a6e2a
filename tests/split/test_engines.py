"""Real engines, built with no GPU; and their runner, in real processes on the stand-ins."""

import ctypes
from contextlib import closing

import numpy as np
import pytest

import llama_export
from llama_export import Error
from llama_export.artifact.manifest import read_manifest
from llama_export.backends.protocol import Segment, Step
from llama_export.backends.selection import open_backend
from llama_export.backends.trt import library, nccl
from llama_export.backends.trt.network import parsed
from llama_export.backends.trt.plan import avoidable_waste
from llama_export.building import rebuild
from llama_export.divergence import kl
from llama_export.verify import verify
from tests.backends import standins
from tests.checkpoints import load_oracle, oracle_logits
from tests.split.ranks import StandinEngine
from tests.verify.tiny import write_checkpoint

pytestmark = pytest.mark.skipif(not library.installed(library.RTX), reason="tensorrt-rtx is not installed")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Exported without engines, and given them by `build`, for a context at which decoding has two profiles."""
    folder = tmp_path_factory.mktemp("engines") / "artifact"
    source = folder.with_name("checkpoint")
    write_checkpoint(source, num_hidden_layers=1, num_attention_heads=8, head_dim=16, max_position_embeddings=4096)
    llama_export.export(source, folder, "onnx", "bf16", max_context=96, max_batch=2, tensor_parallel=2)
    rebuild(folder, ["8.9"], max_context=2304)
    return folder, read_manifest(folder)


def test_each_rank_has_an_engine_with_a_clean_plan(built):
    folder, manifest = built
    assert {"rank0/model.engine", "rank1/model.engine"} <= set(manifest.sha256)
    assert not avoidable_waste(manifest.engine["plan"], manifest.engine["cache_access"])
    report = verify(folder, new_tokens=2, context=24)
    assert report.passed and report.engine_run is False
    with pytest.raises(Error, match="2 ranks need an NVIDIA GPU each"):
        llama_export.load(folder)


def test_tensorrt_reads_the_collectives_as_they_are_meant(built):
    """Its parser passes over an attribute that it does not know."""
    trt, (folder, manifest) = library.load(library.RTX), built
    with parsed(trt, logger := trt.Logger(), *manifest.shares(folder)[1], False) as (_, network):
        layers = [layer for layer in network if layer.type == trt.LayerType.DIST_COLLECTIVE]
        assert [layer.num_ranks for layer in layers] == [2] * (2 * manifest.config.layers + 1)
        assert [tuple(layer.get_output(0).shape) for layer in layers[-2:]] == [(-1, -1, 64), (2, -1, -1, 128)]
    assert logger and hasattr(trt.IExecutionContext, "set_communicator")


def test_the_runners_stay_in_step(built, monkeypatch):
    monkeypatch.setattr("llama_export.backends.ranks.rank.EngineRank", StandinEngine)
    monkeypatch.setattr("llama_export.backends.cuda.driver.find_gpu", lambda _: standins.GPU)
    tokens = np.random.default_rng(0).integers(256, size=9).tolist()
    with closing(open_backend(*built)) as group:
        assert group.has_late_profile
        group.warm_up()
        group.step(Step([Segment(1, 0, tokens[:7])]))
        with group.timing_ops() as steps:
            group.step(Step([Segment(1, 7, tokens[7:8])]))
        logits = group.step(Step([Segment(1, 8, tokens[8:])])).logits
        first, second = group._all("calls")
    assert len(steps) == 1 and first == second and first["launch"]
    assert kl(oracle_logits(load_oracle(built[0].with_name("checkpoint")), tokens)[-1:], logits).max() < 5e-2


def test_the_communicator_reaches_tensorrt_as_a_capsule_of_its_handle(monkeypatch):
    class Library:
        def ncclCommInitRank(self, handle, ranks, group, rank):
            assert (ranks, bytes(group), rank) == (4, bytes(range(128)), 3)
            handle.value = 0x7F0012345678
            return 0

    monkeypatch.setattr(nccl, "library", Library)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = nccl.communicator(bytes(range(128)), 4, 3)
    assert pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"ncclComm_t") == 0x7F0012345678
