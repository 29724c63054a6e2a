import json
import os
import subprocess
import sys

import pytest
import torch

import llama_export
from benchmarks.shapes import write_random_checkpoint
from llama_export import Error
from llama_export.artifact.manifest import MANIFEST, WEIGHTS, read_manifest
from llama_export.artifact.probe import read_probe
from llama_export.artifact.weights import weight_reader
from tests.checkpoints import oracle_logits, relative_error, tiny_model, write_tiny


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, write_tiny(folder, dtype=torch.bfloat16)


@pytest.mark.parametrize(("target", "dtype"), [("cpu", "fp32"), ("onnx", "fp32"), ("cuda", "bf16")])
def test_defaults_lose_nothing(tmp_path, checkpoint, target, dtype):
    source, oracle = checkpoint
    folder = llama_export.export(source, tmp_path / "a", target)
    manifest = read_manifest(folder)
    assert (manifest.dtype, manifest.max_context) == (dtype, 1024)
    assert torch.equal(
        weight_reader(folder, manifest)("layers.1.down.weight").float(), oracle.model.layers[1].mlp.down_proj.weight
    )

    probe = read_probe(folder, manifest)
    assert relative_error(probe.logits[1], oracle_logits(oracle, probe.token_ids[1])) < 1e-5
    rounding = relative_error(probe.rounded_logits, probe.logits)
    assert rounding == 0 if dtype == "fp32" else 1e-3 < rounding < 1e-1


def test_a_checkpoint_without_a_tokenizer_is_said_to_have_none(tmp_path, checkpoint, caplog):
    llama_export.export(checkpoint[0], tmp_path / "a", "cpu")
    assert "has no tokenizer, so the artifact will take token ids" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "no target 'tpu'"),
        ({"target": "onnx", "dtype": "int3"}, "no dtype 'int3'"),
        ({"target": "cpu", "dtype": "fp16"}, "computes in fp32"),
        ({"target": "cuda", "dtype": "fp32"}, "no fp32 kernel"),
        ({"target": "cpu", "plugins": True}, "--target tensorrt"),
        ({"target": "cpu", "max_batch": 0}, "at least 1"),
        ({"target": "cpu", "max_context": 0}, "at least 2"),
        ({"target": "cpu", "max_context": 1025}, "longer than this model's 1,024"),
    ],
)
def test_bad_options_are_refused_with_nothing_written(tmp_path, checkpoint, options, message):
    with pytest.raises(Error, match=message):
        llama_export.export(checkpoint[0], tmp_path / "a", **options)
    assert not list(tmp_path.iterdir())


def huge_biases(model):
    for projection in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
        projection.bias += 300


def huge_activations(model):
    model.model.layers[1].mlp.up_proj.weight *= 1e5


def huge_unused_embedding(model):
    model.model.embed_tokens.weight[255, 0] = 1e5


@pytest.mark.parametrize("spoil", [huge_biases, huge_activations, huge_unused_embedding])
def test_fp16_is_refused_where_it_would_overflow(tmp_path, spoil):
    model = tiny_model("qwen2")
    spoil(model)
    model.save_pretrained(tmp_path / "checkpoint")
    llama_export.export(tmp_path / "checkpoint", tmp_path / "a", "onnx", "bf16")
    with pytest.raises(Error, match="--dtype bf16"):
        llama_export.export(tmp_path / "checkpoint", tmp_path / "a", "onnx", "fp16")
    assert read_manifest(tmp_path / "a").dtype == "bf16"


def test_a_checkpoint_holding_nan_is_refused_by_layer(tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp.down_proj.weight[3, 3] = torch.nan
    model.save_pretrained(tmp_path / "checkpoint")
    with pytest.raises(Error, match=r"NaN.* layers\.1"):
        llama_export.export(tmp_path / "checkpoint", tmp_path / "a", "cpu")


def test_damaged_and_newer_artifacts_are_refused(tmp_path, checkpoint):
    folder = llama_export.export(checkpoint[0], tmp_path / "a", "cpu")
    os.truncate(folder / WEIGHTS, 100)
    with pytest.raises(Error, match=r"model\.onnx\.data has 100 bytes"):
        llama_export.load(folder)
    (folder / MANIFEST).write_text(json.dumps(json.loads((folder / MANIFEST).read_text()) | {"format_version": 99}))
    with pytest.raises(Error, match="Upgrade"):
        llama_export.load(folder)
    with pytest.raises(Error, match="not an artifact"):
        llama_export.load(checkpoint[0])


def test_running_on_the_cpu_imports_neither_torch_nor_transformers(tmp_path, checkpoint):
    folder = llama_export.export(checkpoint[0], tmp_path / "a", "cpu")
    code = (
        "import sys, llama_export; llama_export.load(sys.argv[1]).generate([5], max_new_tokens=2); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, folder], text=True).split()
    assert "llama_export.generation.llm" in modules
    assert not {"torch", "transformers"} & set(modules)


PEAK = """
import sys, llama_export
for source in sys.argv[2:]:
    llama_export.export(source, sys.argv[1], "onnx", max_context=32)
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
@pytest.mark.slow
def test_depth_costs_no_memory_and_a_model_past_2_gb_survives_a_move(tmp_path):
    sources = [write_random_checkpoint(tmp_path / f"{layers}", "deepseek-coder-1.3b", layers) for layers in (2, 8)]
    peaks = subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "a", *sources], text=True).split()
    shallow, deep = (int(kilobytes) * 1024 for kilobytes in peaks)
    assert deep - shallow < 200e6  # one layer in fp32; the six more are 1.2 GB

    moved = (tmp_path / "a").rename(tmp_path / "moved é")
    assert (moved / WEIGHTS).stat().st_size > 2**31
    with llama_export.load(moved) as llm:
        probe = read_probe(moved, llm.manifest)
        assert relative_error(llm.logits(probe.token_ids[0].tolist()), probe.logits[0]) < 1e-4
