"""Artifacts that the first release's own code writes, for each target and precision, still open and verify."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import llama_export
from llama_export import Error
from llama_export.artifact.manifest import ENGINE, FORMAT_VERSION, WEIGHTS, read_manifest
from llama_export.building import rebuild
from llama_export.package import package
from llama_export.verify import verify
from tests.checkpoints import oracle_logits, relative_error
from tests.verify import faults, tiny

RELEASE = "bf8c863"
PRECISIONS = {
    "cpu": "fp32 int8 int4",
    "onnx": "fp32 fp16 bf16 int8 int4",
    "cuda": "fp16 bf16 int8 int4",
    "tensorrt": "fp32 fp16 bf16 int8 int4 fp8",
}
NAMES = [f"{target}-{precision}" for target, precisions in PRECISIONS.items() for precision in precisions.split()]
QUICK = {"prompts": [tiny.PROMPT], "new_tokens": 2, "context": 20}

EXPORT = """
import os, sys, llama_export
assert llama_export.__file__.startswith(os.getcwd())
del os.preadv  # that release fails on a Python built without preadv2, and reads plainly where there is no preadv
for name in sys.argv[1:]:
    target, precision = name.split("-")
    options = {"dtype": precision}
    if precision in ("int8", "int4", "fp8"):
        options = {"quantize": precision, "dtype": "fp16" if target in ("cuda", "tensorrt") else "fp32"}
        options |= {"calibration": "none"} if precision == "int4" else {}
    gpus = ["8.9"] if target == "tensorrt" else []
    llama_export.export("checkpoint", name, target, max_context=64, gpus=gpus, **options)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of the artifacts, and transformers' model of their checkpoint."""
    root = tmp_path_factory.mktemp("released").resolve()
    archive = ["git", "archive", "--output", root / "code.tar", RELEASE, "llama_export", "model", "plugins"]
    subprocess.run(archive, cwd=Path(__file__).parents[2], check=True)
    with tarfile.open(root / "code.tar") as code:
        code.extractall(root, filter="data")
    oracle = tiny.write_checkpoint(root / "checkpoint", num_hidden_layers=1)
    path = os.pathsep.join(str(root / folder) for folder in ("", "model", "plugins"))
    subprocess.run([sys.executable, "-c", EXPORT, *NAMES], cwd=root, env=os.environ | {"PYTHONPATH": path}, check=True)
    return root, oracle


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_unchanged_and_verifies(released, name):
    folder, oracle = released[0] / name, released[1]
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    manifest = read_manifest(folder)
    assert manifest.format_version == 1 and manifest.to_dict()["files"] == json.loads(before["manifest.json"])["files"]
    with llama_export.load(folder, backend="torch" if manifest.spec.on_gpu else "auto") as llm:
        error = relative_error(llm.logits(tiny.PROMPT), oracle_logits(oracle, tiny.PROMPT))
        assert error < {"fp32": 1e-4, "fp16": 0.01, "int4": 0.5, "fp8": 0.25}.get(manifest.precision, 0.1)
        assert llm.generate("Hello", max_new_tokens=2, ignore_eos=True).token_ids
    report = verify(folder, require=["checkpoint"], **QUICK)
    assert report.passed and "format 1" in report.notes[-1]
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["cpu-fp32", "cpu-int8", "onnx-fp16"])
def test_damaged_weights_are_refused_without_a_hash(released, name, tmp_path):
    faults.zero((folder := shutil.copytree(released[0] / name, tmp_path / "a")) / WEIGHTS, 0.9, 1)
    with pytest.raises(Error, match=r"damaged: .*model\.onnx\.data"):
        llama_export.load(folder)
    with pytest.raises(Error, match="damaged" if "int8" in name else None):
        package(folder, tmp_path / "out")
    assert not verify(folder, **QUICK).passed


def test_so_is_an_engine_of_zeros_or_with_a_hole(released, tmp_path, monkeypatch):
    monkeypatch.setattr("llama_export.verify.files._HOLE", 1 << 16)  # for an engine this small
    folder = shutil.copytree(released[0] / "tensorrt-fp32", tmp_path / "a")
    faults.zero(folder / ENGINE, 0.5, 1)
    assert "bytes of zeros" in verify(folder, **QUICK).failures[0]
    faults.zero(folder / ENGINE)
    assert "not a TensorRT engine" in verify(folder, **QUICK).failures[0]


def test_an_export_replaces_it(released, tmp_path):
    folder = shutil.copytree(released[0] / "cpu-fp32", tmp_path / "a")
    assert read_manifest(tiny.export(released[0] / "checkpoint", folder)).format_version == FORMAT_VERSION


@pytest.mark.parametrize(("name", "context"), [("onnx-int4", None), ("tensorrt-int8", 128)])
def test_a_build_takes_it_to_the_current_format_but_gives_damaged_weights_no_hash(released, name, context, tmp_path):
    sound, damaged = (shutil.copytree(released[0] / name, tmp_path / each) for each in "ab")
    rebuild(sound, ["8.9"], max_context=context)
    assert read_manifest(sound).format_version == FORMAT_VERSION
    assert verify(sound, require=["checkpoint"], **QUICK).passed
    faults.zero(damaged / WEIGHTS, 0.9, 1)
    with pytest.raises(Error, match=r"damaged: .*model\.onnx\.data"):
        rebuild(damaged, ["8.9"], max_context=context)
