"""The GPU runners' own logic, on the stand-ins."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llama_export
from llama_export import Error
from llama_export.artifact import contract
from llama_export.backends.cuda.backend import bucket
from llama_export.backends.ort.cpu import CpuBackend
from llama_export.backends.protocol import Segment, Step
from llama_export.backends.selection import open_backend, why_not_runnable
from llama_export.backends.trt.runner import TensorRtBackend
from llama_export.loading import batch_for_many
from llama_export.sizing import artifact_gpu_bytes
from tests.backends.standins import IExecutionContext

both = pytest.mark.parametrize("target", ["tensorrt", "cuda"])
TOKENS = np.random.default_rng(0).integers(0, 256, (1, 600))


def step(backend, start, count=1, slot=0, **options):
    return backend.call(TOKENS[:, start : start + count], np.array([start]), slot, **options)


def opened(folder, manifest):
    return closing(open_backend(folder, manifest, self_check=False))


@given(st.integers(1, 200_000), st.integers(0, 200_000))
def test_a_bucket_holds_its_length_and_wastes_little(span, spare):
    size = bucket(span, span + spare)
    assert span <= size <= min(span + spare, max(span + 255, 1.5 * span))
    assert bucket(size, span + spare) == size


def test_a_long_context_has_few_buckets():
    assert len({bucket(span, 131_072) for span in range(1, 131_073, 64)}) == 18


@both
def test_a_decode_step_is_one_replay_and_one_wait_with_no_allocation(on_standin, machine, target):
    with opened(*on_standin(target)) as backend:
        step(backend, 0, 8)
        step(backend, 8)
        machine.calls.clear()
        for at in range(9, 19):
            assert step(backend, at, logits=False).logits is None
        moved = machine.calls.pop("uploaded bytes"), machine.calls.pop("downloaded bytes")
        assert machine.calls == {"launch": 10, "synchronize": 10}
        assert max(moved) <= 10 * 3 * 8 * backend.limits.max_chunk
        step(backend, 19, logits=True)
        assert machine.calls["downloaded bytes"] == 8 * backend.limits.max_chunk + 4 * backend.limits.vocab_size
        machine.calls.clear()
        assert step(backend, 20, logits=False, hidden=True).hidden.shape == (1, 1, 64)
        assert machine.calls["downloaded bytes"] == 8 + 4 * 64


@pytest.mark.parametrize(("target", "buckets"), [("tensorrt", 1), ("cuda", 3)])
def test_each_bucket_is_captured_once(on_standin, machine, target, buckets):
    """So small an engine reads its whole cache."""
    with opened(*on_standin(target)) as backend:
        for at in (0, 255, 256, 511, 512, 599, 3, 300):
            step(backend, at)
        assert (machine.calls["capture"], machine.calls["launch"]) == (buckets, 8 - buckets)


@both
@pytest.mark.parametrize("graphs", ["on", "few", "impossible"])
def test_results_do_not_depend_on_graphs(on_standin, machine, monkeypatch, target, graphs):
    folder, manifest = on_standin(target)
    machine.capturable = graphs != "impossible"
    if graphs == "few":
        monkeypatch.setattr(f"llama_export.backends.{'ort.cuda' if target == 'cuda' else 'trt.runner'}.MAX_GRAPHS", 2)
    with opened(folder, manifest) as backend:
        for slot in range(3):
            step(backend, 0, 9, slot)
        rounds = [[step(backend, at, slot=slot).logits.copy() for slot in range(3)] for at in (9, 10, 9, 10)]
    assert np.array_equal(rounds[:2], rounds[2:]) and not np.array_equal(rounds[0], rounds[1])
    assert all(np.array_equal(logits, same[0]) for same in rounds for logits in same)
    assert len(machine.contexts) <= (4 if graphs == "on" else 3)
    assert machine.calls["launch"] == {"on": 9, "few": 6 * (target == "cuda"), "impossible": 0}[graphs]


@pytest.mark.parametrize("graphs", [128, 4])
def test_after_the_warm_up_no_step_captures_compiles_or_writes(on_standin, machine, monkeypatch, tmp_path, graphs):
    monkeypatch.setattr("llama_export.backends.trt.runner.MAX_GRAPHS", graphs)
    folder, manifest = on_standin("tensorrt", max_context=3072)
    steps = [[Segment(slot, start, [5] * count, count)] for slot in (0, 2) for start in (0, 900) for count in (1, 5)]
    steps += [[Segment(1, 0, [7] * 512)], [Segment(slot, 2000, [9]) for slot in range(3)]]
    with opened(folder, manifest) as cold:
        expected = [cold.step(Step(segments)).logits.copy() for segments in steps[:2]]
    (kept,) = (tmp_path / "cache/llama-export/kernels").iterdir()
    kept.unlink()
    machine.compiled.clear()
    with opened(folder, manifest) as backend:
        backend.warm_up()
        kept.unlink()
        contexts, compiled = len(machine.contexts), set(machine.compiled)
        machine.calls.clear()
        logits = [backend.step(Step(segments)).logits.copy() for segments in steps]
        assert (len(machine.contexts), machine.compiled, machine.calls["capture"]) == (contexts, compiled, 0)
        assert machine.calls["launch"] == (5 if graphs == 128 else 2) and not kept.exists()
    assert all(map(np.array_equal, logits[:2], expected))


@pytest.fixture
def as_a_rank(machine, monkeypatch):
    """Opens an engine as a rank does. Its communicator is True, or False for one that TensorRT refuses."""
    monkeypatch.setattr(IExecutionContext, "set_communicator", lambda _, sound: sound, raising=False)
    return lambda artifact, sound=True: closing(TensorRtBackend(*artifact, machine.gpu, communicator=sound))


def test_a_rank_compiles_for_the_batches_that_it_has_no_graph_for(on_standin, machine, as_a_rank):
    with as_a_rank(on_standin("tensorrt", max_context=3072)) as backend:
        backend.warm_up()
        contexts = len(machine.contexts)
        machine.calls.clear()
        decodes = {(tokens[0], *keys) for tokens, _, keys, _ in machine.compiled if tokens[1] == 1}
        assert decodes == {(batch, keys) for batch in (1, 2, 3) for keys in (256, 512, 768, 3072)}
        machine.compiled.clear()
        backend.step(Step([Segment(slot, 2000, [9]) for slot in range(3)]))
        assert machine.compiled, "it ran on generic kernels"
        assert not machine.calls["launch"] and len(machine.contexts) == contexts


def test_a_ranks_failure_names_a_cure_that_a_split_model_has(on_standin, as_a_rank):
    with as_a_rank(on_standin("tensorrt"), sound=False) as backend, pytest.raises(Error, match="--backend torch"):
        step(backend, 0)


def test_a_step_copies_the_rows_in_use_only_while_that_moves_less_than_the_whole_cache(on_standin, machine):
    with opened(*on_standin("tensorrt", max_context=3072)) as backend:
        for at in (767, 768):
            backend.step(Step([Segment(0, at, [5])]))
    bound = [(each._profile, *each._shapes[contract.KEY_POSITIONS]) for each in machine.contexts]
    assert bound == [(1, 768), (2, 3072)]


def test_requests_share_an_engines_spare_slots_as_far_as_gpu_memory_allows(on_standin, machine):
    folder, manifest = on_standin("tensorrt", max_batch=1)
    assert batch_for_many(folder, "auto") == 8
    needed = artifact_gpu_bytes(manifest)
    for spare_slots, batch in [(5, 3), (0, 1), (-9, 1)]:
        machine.memory = sum(needed.values()) + spare_slots * needed["cache"]
        assert batch_for_many(folder, "auto") == batch
    with opened(folder, replace(manifest, max_batch=8)) as backend:
        logits = backend.step(Step([Segment(slot, 0, [5]) for slot in range(8)])).logits
        np.testing.assert_allclose(logits, logits[[0] * 8], atol=1e-5)
    llama_export.load(folder, max_batch=8).close()
    with pytest.raises(Error, match=r"at most 8.*llama-export build .* --max-batch 9"):
        llama_export.load(folder, max_batch=9)


def test_tensorrt_contexts_share_one_engine_and_workspace_and_keep_their_kernels(on_standin, machine):
    artifact = on_standin("tensorrt")
    with opened(*artifact) as backend:
        for start, count, slot in [(0, 4, 0), (4, 1, 0), (0, 1, 1)]:
            step(backend, start, count, slot)
    assert [context._profile for context in machine.contexts] == [0, 1, 1]
    assert len({context._workspace for context in machine.contexts}) == machine.calls["deserialize"] == 1
    with opened(*artifact):
        assert machine.calls["kernels recalled"] == 1


@pytest.mark.parametrize(("target", "launches"), [("tensorrt", 2), ("cuda", 1)])
def test_timing_ops_runs_without_graphs_and_leaves_them_usable(on_standin, machine, target, launches):
    with opened(*on_standin(target)) as backend:
        before = step(backend, 0).logits.copy()
        with backend.timing_ops():
            step(backend, 0)
        assert (machine.calls["capture"], machine.calls["launch"]) == (1, 0)
        for _ in range(2):
            assert np.array_equal(step(backend, 0).logits, before)
        step(backend, 1, 3)
    assert machine.calls["launch"] == launches


def test_the_cache_starts_as_zeros_and_reads_back(on_standin):
    folder, manifest = on_standin("tensorrt")
    with opened(folder, manifest) as backend, closing(CpuBackend(folder, manifest)) as cpu:
        for each in (backend, cpu):
            step(each, 0, 7, slot=2)
        np.testing.assert_allclose(backend.read_cache(2, 9), cpu.cache[:, 2, :, :9], rtol=2**-8)
        assert not backend.read_cache(1, 600).any()
        with pytest.raises(ValueError):
            backend.copy_slot(0, 3, 1)


def test_a_request_that_gave_nan_does_not_spoil_the_next_in_its_slot(on_standin, machine):
    with opened(*on_standin("tensorrt")) as backend:
        backend.step(Step([Segment(1, 0, [5] * 4)]))
        clean = backend.step(fifth := Step([Segment(1, 4, [5])])).logits.copy()
        machine.tamper = lambda inputs: inputs["v_cache.0"][:, :, 20:].fill(np.nan)
        assert backend.step(fifth._replace(logits=False)).next_tokens.tolist() == [0]
        machine.tamper = None
        assert np.array_equal(backend.step(fifth).logits, clean)


def test_a_spoiled_slot_is_still_cleaned_after_its_neighbours_have_stepped(on_standin, machine):
    with opened(*on_standin("tensorrt")) as backend:
        clean = backend.step(Step([Segment(1, 0, [5])])).logits.copy()
        machine.tamper = lambda inputs: inputs["v_cache.0"][:, :, :1].fill(np.nan)
        assert np.isnan(backend.step(Step([Segment(1, 1, [5, 6, 7])])).logits).all()
        machine.tamper = None
        backend.step(Step([Segment(0, 0, [5]), Segment(2, 0, [5])], logits=False))
        assert np.array_equal(backend.step(Step([Segment(1, 0, [5])])).logits, clean)


@both
def test_load_generates_what_the_graph_does_and_a_closed_model_refuses(on_standin, target):
    folder, manifest = on_standin(target)
    with opened(folder, manifest) as backend:
        expected = [int(step(backend, 0, 5).next_tokens[0, 0])]
        while len(expected) < 6:
            expected.append(int(backend.call(np.array([expected[-1:]]), np.array([4 + len(expected)]))[0][0, 0]))
    with pytest.raises(Error, match="closed"):
        step(backend, 0)
    result = llama_export.load(folder).generate(
        TOKENS[0, :5].tolist(), max_new_tokens=6, temperature=0, ignore_eos=True
    )
    assert result.token_ids == expected


def test_a_dropped_backend_frees_its_gpu_memory(on_standin, machine):
    backend = open_backend(*on_standin("tensorrt"))
    assert machine.device.used_memory() > 0
    del backend
    assert machine.device.used_memory() == 0


def misplace(inputs):
    inputs[contract.POSITIONS][:] = 0


def test_a_wrong_engine_is_refused_and_a_pass_is_remembered_until_something_changes(on_standin, machine):
    folder, manifest = on_standin("tensorrt")
    machine.tamper = misplace
    for _ in range(2):
        with pytest.raises(Error, match=r"wrong results.*will not generate.*llama-export verify"):
            llama_export.load(folder)
        assert machine.device.used_memory() == 0
    machine.tamper = None

    def replays():
        machine.calls.clear()
        open_backend(folder, manifest).close()
        return machine.calls["launch"] > 0

    assert [replays(), replays()] == [True, False]
    machine.gpu = replace(machine.gpu, cuda_version=13020)
    assert [replays(), replays()] == [True, False]
    os.utime(folder / "model.engine", (1, 1))
    assert [replays(), replays()] == [True, False]


def test_the_self_check_reaches_the_kernels_that_only_a_long_sequence_uses(on_standin, machine, monkeypatch):
    def call(self, *arguments):
        output = sound(self, *arguments)
        if self._keys(arguments[0].shape[1], 1) == 3072:
            output.logits[:] = output.logits[..., ::-1]
        return output

    folder, manifest = on_standin("tensorrt", max_context=3072)
    sound = TensorRtBackend.call
    with monkeypatch.context() as patch:
        patch.setattr(TensorRtBackend, "call", call)
        with pytest.raises(Error, match="gives wrong results"):
            open_backend(folder, manifest)
    with closing(open_backend(folder, manifest)) as backend:
        assert backend._keys(1, 1) == 256


def test_a_cache_folder_that_cannot_be_written_does_not_stop_a_load(on_standin, monkeypatch):
    folder, manifest = on_standin("tensorrt")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "manifest.json"))
    with closing(open_backend(folder, manifest)) as backend:
        assert step(backend, 0).logits.shape == (1, 1, 256)


@both
def test_too_little_gpu_memory_is_refused_before_anything_is_loaded(on_standin, machine, target):
    machine.memory = 500_000
    with pytest.raises(Error, match=r"needs \d\.\d MB of GPU memory \(.* for weights, .* cache.*500.0 kB free"):
        open_backend(*on_standin(target))
    assert not machine.calls


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"version": "1.0.0"}, r"built with tensorrt-rtx 1\.0\.0, and .* is installed. Rebuild"),
        ({"gpus": ["12.0"]}, r"for compute capability 12\.0, and the CPU stand-in has 8\.9. Rebuild"),
        ({"library": "this"}, "only an engine that was built here"),
        ({"library": "tensorrt"}, r"tensorrt, which is not installed.*llama-export\[tensorrt\]"),
    ],
)
def test_an_engine_for_another_machine_says_so(on_standin, monkeypatch, record, message):
    folder, manifest = on_standin("tensorrt")
    monkeypatch.setattr("llama_export.backends.trt.library.installed", lambda name: name == "tensorrt-rtx")
    with pytest.raises(Error, match=message):
        open_backend(folder, replace(manifest, engine=manifest.engine | record))


def test_a_truncated_or_damaged_engine_says_how_to_rebuild(on_standin):
    folder, manifest = on_standin("tensorrt")
    (folder / "model.engine").write_bytes(bytes(manifest.files["model.engine"]))
    with pytest.raises(Error, match=r"has changed since export.*llama-export build"):
        open_backend(folder, manifest)
    with pytest.raises(Error, match=r"cannot load .*llama-export build"):
        open_backend(folder, replace(manifest, sha256={}))  # as in format 1
    os.truncate(folder / "model.engine", 1000)
    with pytest.raises(Error, match=r"has 1,000 bytes.*llama-export build"):
        open_backend(folder, manifest)


@both
def test_the_device_option_chooses_the_gpu(on_standin, machine, target):
    folder, manifest = on_standin(target)
    assert "there is no GPU 1. Choose another --device" in why_not_runnable(folder, manifest, 1)
    machine.gpu = replace(machine.gpu, index=1)
    with closing(open_backend(folder, manifest, device=1)) as backend:
        assert backend.device.gpu.index == 1


@both
def test_without_a_gpu_the_error_names_the_lack_and_the_cpu_target(tiny, monkeypatch, target):
    bindings = pytest.importorskip("cuda.bindings.driver")
    artifact = tiny.artifact(target)

    def no_library(flags):
        raise RuntimeError("libcuda.so.1 was not found")

    for start, lack in [
        (no_library, "no NVIDIA driver is installed"),
        (lambda flags: (bindings.CUresult.CUDA_ERROR_NO_DEVICE,), "the NVIDIA driver finds no GPU"),
        (lambda flags: (bindings.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,), "SYSTEM_DRIVER_MISMATCH"),
    ]:
        monkeypatch.setattr(bindings, "cuInit", start)
        with pytest.raises(Error, match=f"needs an NVIDIA GPU, and .*{lack}.*--backend torch.*--target cpu"):
            open_backend(*artifact)
