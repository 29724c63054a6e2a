"""A draft head on every backend, against the eager definition."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest

import llama_export
from llama_export.artifact.draft_head import FOLDER, head_manifest
from llama_export.artifact.manifest import check_files, read_manifest
from llama_export.backends.protocol import Segment, Step
from llama_export.backends.selection import open_backend
from llama_export.backends.trt.plan import avoidable_waste
from llama_export.building import rebuild
from llama_export.draft.writer import add_head
from tests.backends import standins
from tests.checkpoints import relative_error
from tests.draft.heads import TRAINING, eager, random_head, random_states

STEPS = [
    [Segment(1, 0, range(7, 27), 2)],
    [Segment(2, 0, [5]), Segment(1, 18, [9, 250, 3]), Segment(0, 0, [77])],
    [Segment(2, 1, [6]), Segment(0, 1, [200])],  # around a slot that sits out
    [Segment(1, 21, [4])],
    [Segment(0, 2, range(150)), Segment(2, 0, range(100, 250))],  # more than one pass of the compiled kernels
]


def with_head(original, folder):
    manifest = read_manifest(shutil.copytree(original, folder))
    add_head(folder, manifest, head := random_head(manifest.config), TRAINING)
    return head


def check_steps(folder, head, backend, tolerance):
    manifest, oracle = replace(head_manifest(read_manifest(folder)), max_batch=3), eager(head.config, head.weights)
    with closing(open_backend(folder / FOLDER, manifest, backend, threads=1, self_check=False)) as subject:
        for segments in STEPS:
            step = Step(segments, hidden=True, states=random_states(head.config, sum(len(s.tokens) for s in segments)))
            actual, expected = subject.step(step), oracle.step(step)
            assert relative_error(actual.logits, expected.logits) < tolerance
            assert relative_error(actual.hidden, expected.hidden) < tolerance
        with pytest.raises(ValueError, match="a state of 192 values with each token"):
            subject.step(Step(STEPS[0]))


@pytest.mark.parametrize(("target", "backends"), [("cpu", ["auto", "onnxruntime"]), ("onnx", ["auto", "torch"])])
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-4), ("int8", 4e-2)])
def test_on_the_cpu(tiny, tmp_path, monkeypatch, target, backends, quantize, tolerance):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    original = tiny.artifact(target, "fp32")[0]
    if quantize:
        original = llama_export.export(tiny.checkpoint, tmp_path / "a", target, quantize=quantize, calibration="none")
    head = with_head(original, tmp_path / "b")
    for backend in backends:
        check_steps(tmp_path / "b", head, backend, tolerance)


@pytest.mark.parametrize("target", ["tensorrt", "cuda"])
def test_on_a_stand_in_gpu(tiny, tmp_path, monkeypatch, target):
    head = with_head(tiny.artifact(target)[0], folder := tmp_path / "b")
    machine = standins.install_gpu(monkeypatch, tmp_path / "cache")
    standins.install_runtime(monkeypatch, machine, folder / FOLDER, head_manifest(read_manifest(folder)))
    check_steps(folder, head, "auto", 2e-2)


def test_build_gives_a_quantized_head_an_engine_with_a_clean_plan(tiny, tmp_path):
    tiny.artifact("tensorrt")  # skips where there is no builder
    original = llama_export.export(tiny.checkpoint, tmp_path / "a", "onnx", "bf16", "int8")
    with_head(original, folder := tmp_path / "b")
    rebuild(folder, ["8.9"], max_context=512)
    manifest = read_manifest(folder)
    check_files(folder, manifest, "draft/model.engine", *manifest.files)
    engine = head_manifest(manifest).engine
    assert (engine["gpus"], engine["attention"]) == (["8.9"], "fused")
    assert engine["plan"] and not avoidable_waste(engine["plan"], engine["cache_access"])
