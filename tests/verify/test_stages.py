"""The stages beside the graph. ONNX Runtime stands in for each, sound or with a fault of the runtime's own."""

from dataclasses import replace

import numpy as np
import pytest

from llama_export import Error
from llama_export.artifact.manifest import read_manifest
from llama_export.artifact.probe import read_probe
from llama_export.backends import selection
from llama_export.backends.cuda import driver
from llama_export.backends.ort.cpu import CpuBackend
from llama_export.backends.selfcheck import replay_probe
from llama_export.verify import verify
from llama_export.verify.verdict import verdict
from tests.backends import standins
from tests.verify import faults


class LosesAWrite(CpuBackend):
    """Layer 1's V of a cached step goes missing."""

    def call(self, tokens, lengths, first_slot, *wanted):
        output = super().call(tokens, lengths, first_slot, *wanted)
        if tokens.shape == (1, 1):
            self.cache[3, first_slot, :, lengths[0]] = 0
        return output


class WrongAtABucket(CpuBackend):
    def call(self, tokens, lengths, first_slot, *wanted):
        return super().call(tokens, lengths - (tokens.size == 1 and lengths[0] == 256), first_slot, *wanted)


class IgnoresRaggedLengths(CpuBackend):
    def call(self, tokens, lengths, first_slot, *wanted):
        return super().call(tokens, np.full_like(lengths, lengths.max()), first_slot, *wanted)


class SortsItsSegments(CpuBackend):
    def step(self, step):
        return super().step(step._replace(segments=sorted(step.segments)))


class HarmsASlotThatSitsOut(CpuBackend):
    def step(self, step):
        slots = [segment.slot for segment in step.segments]
        self.cache[:, [slot for slot in range(min(slots), max(slots)) if slot not in slots], :, 0] = 0
        return super().step(step)


class WrongInItsFirstStep(CpuBackend):
    """As a kernel that is compiled on first use might be."""

    warm = False

    def call(self, tokens, *arguments):
        warm, self.warm = self.warm, True
        output = super().call(tokens, *arguments)
        return output if warm else super().call((tokens + 1) % 256, *arguments)


class ChoosesWrongly(CpuBackend):
    def call(self, *arguments, **named):
        output = super().call(*arguments, **named)
        return output._replace(next_tokens=output.logits.argmin(-1))


@pytest.fixture
def with_engine(export, monkeypatch):
    def run(engine, **options):
        monkeypatch.setattr(selection, "why_not_runnable", lambda *_: None)
        monkeypatch.setattr(selection, "open_backend", lambda folder, manifest, *_, **__: engine(folder, manifest))
        return verify(export("cuda", dtype="fp16"), new_tokens=8, **options)

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    def find_gpu(index=0):
        raise driver.NoGpu("no NVIDIA driver is installed")

    monkeypatch.setattr(driver, "find_gpu", find_gpu)


@pytest.mark.parametrize(("target", "dtype"), [("tensorrt", "bf16"), ("cuda", "fp16")])
def test_without_a_gpu_the_graph_is_checked_and_the_report_says_so(export, no_gpu, target, dtype):
    report = verify(folder := export(target, dtype=dtype), new_tokens=8)
    assert report.passed and report.engine_run is False and "NOT run" in report.notes[0]
    assert verdict(report).text.endswith("The engine was not run.")
    with pytest.raises(Error, match="nothing of"):
        verify(folder, skip_graph=True)
    with pytest.raises(Error, match="engine is required"):
        verify(folder, require=["engine"])
    faults.drop_scale(folder, 1)
    assert verify(folder, new_tokens=8, context=64).fault.layer == "layers.1"


def test_a_sound_engine_passes_beside_its_graph(with_engine):
    report = with_engine(CpuBackend)
    assert report.passed and report.engine_run
    assert [comparison.stage for comparison in report.comparisons] == ["graph", "engine"] * 2


@pytest.mark.parametrize(
    ("engine", "checks"),
    [
        (WrongAtABucket, ["bucket edges"]),
        (IgnoresRaggedLengths, ["ragged batch", "mixed step", "self-check"]),
        (SortsItsSegments, ["mixed step"]),
        (HarmsASlotThatSitsOut, ["mixed step"]),
    ],
)
def test_each_kind_of_step_catches_its_own_fault(with_engine, engine, checks):
    report = with_engine(engine, skip_graph=True)
    assert not report.passed
    assert [each.name for each in report.comparisons[0].checks if not each.passed] == checks


def test_what_load_would_refuse_does_not_pass(with_engine, tmp_path):
    report = with_engine(WrongInItsFirstStep, skip_graph=True, context=64)
    manifest = read_manifest(folder := tmp_path / "artifact")
    replay = replay_probe(WrongInItsFirstStep(folder, manifest), read_probe(folder, manifest), "fp16")
    [failed] = [check for check in report.comparisons[0].checks if not check.passed]
    assert not replay.passed and not report.passed
    assert (failed.name, failed.kl) == ("self-check", pytest.approx(replay.divergence))
    assert report.comparisons[0].thresholds.kl == replay.tolerance


def test_both_runtimes_of_a_cpu_artifact_are_checked_and_in_a_batch(export, monkeypatch):
    monkeypatch.setattr(selection, "has_kernels", lambda _: True)
    monkeypatch.setattr(selection, "open_backend", lambda *place, **_: SortsItsSegments(*place[:2]))
    report = verify(folder := export(max_batch=1), context=64, new_tokens=8)
    assert [(each.stage, each.passed) for each in report.comparisons] == [("graph", True), ("kernels", False)]
    assert not report.passed and not any("No batch" in note for note in report.notes)
    alone = verify(folder, backend="onnxruntime", context=64, new_tokens=8)
    assert alone.passed and len(alone.comparisons) == 1 and "kernels" in alone.notes[0]
    with pytest.raises(Error, match="no backend 'onnx'"):
        verify(folder, backend="onnx")


@pytest.mark.parametrize("chunk", [1, 3, 32])
def test_an_engine_that_takes_few_tokens_a_step_is_given_no_more(with_engine, chunk):
    """As one in fp32 with 32 heads and a context of 131,072 does."""

    def engine(folder, manifest):
        backend = CpuBackend(folder, manifest)
        backend.limits = replace(backend.limits, max_chunk=chunk)
        return backend

    report = with_engine(engine, skip_graph=True, context=70, perplexity_text="Some text to score. " * 4)
    assert report.passed and report.perplexity["engine"] == pytest.approx(report.perplexity["eager"], rel=0.01)


def test_a_wrong_greedy_choice_fails_though_the_logits_are_right(with_engine):
    assert not with_engine(ChoosesWrongly, skip_graph=True, context=64).passed


def test_the_cache_places_a_fault_that_only_the_engine_has(with_engine):
    report = with_engine(LosesAWrite, context=64)
    assert [comparison.passed for comparison in report.comparisons[:2]] == [True, False]
    assert report.fault.layer == "layers.1" and "engine stage's V cache" in report.fault.detail


def test_the_torch_backend_is_a_stage_too(export):
    report = verify(export("onnx"), backend="torch", context=64, new_tokens=8)
    assert report.passed and [comparison.stage for comparison in report.comparisons] == ["graph", "torch"]


@pytest.mark.parametrize("target", ["tensorrt", "cuda"])
def test_the_real_runners_take_every_step_that_verify_makes(export, monkeypatch, tmp_path, target):
    machine = standins.install_gpu(monkeypatch, tmp_path / "cache")
    folder = export(target, dtype="fp16", gpus=["8.9"] if target == "tensorrt" else [])
    standins.install_runtime(monkeypatch, machine, folder, read_manifest(folder))
    report = verify(folder, skip_graph=True, new_tokens=8)
    assert report.passed and report.engine_run and len(report.comparisons[0].cache_errors) == 6
