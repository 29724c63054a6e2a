"""FP8 in blocks as transformers writes it, and the layouts of writers that need a GPU or `make test-writers`."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from typer.testing import CliRunner

from llama_export import Error
from llama_export.artifact.manifest import read_manifest
from llama_export.cli import app
from llama_export.verify import verify
from llama_torch.checkpoint import open_checkpoint, read_config
from tests.checkpoints import load_oracle, tiny_model
from tests.model.parity import edit_json, write_json
from tests.quantize.artifacts import SHAPE, export
from tests.writers.checks import assert_read_as, exported, plain_model

MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}


def write(folder, quantize):
    """Save a bf16 model in which `quantize` has replaced each projection, and return its tensors."""
    model = tiny_model("qwen3", head_dim=32, **SHAPE).bfloat16()
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= quantize(name, tensors[name])
    save_file(tensors, folder / "model.safetensors")
    return tensors


def write_blocks(folder, **options):
    """transformers quantizes only on a GPU, so this calls the step that does it. On a CPU it loads them dequantized."""
    config = transformers.FineGrainedFP8Config(**{"weight_block_size": (32, 64)} | options)
    step = Fp8Quantize(SimpleNamespace(quantization_config=config))
    write(folder, lambda name, weight: step.convert({name: weight}))
    edit_json(folder / "config.json", quantization_config=config.to_dict())
    return load_oracle(folder)


def write_scaled(folder, axis, *others):
    """With fp32 scales along `axis`, and `others` for the activations."""

    def quantize(name, weight):
        scale = weight.float().abs().amax(axis, keepdim=bool(axis)) / 448
        extra = {name.replace("weight", other): torch.tensor(0.1) for other in others}
        return {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale} | extra

    tensors = write(folder, quantize)
    return plain_model(folder, {name: each.float() * tensors.get(f"{name}_scale", 1) for name, each in tensors.items()})


def write_modelopt(folder, **settings):
    """As its earlier versions did, with nothing in config.json."""
    oracle = write_scaled(folder, (), "input_scale", "k_scale")
    write_json(folder / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": MODELOPT | settings})
    return oracle


@pytest.mark.parametrize("options", [{}, {"scale_fmt": "ue8m0"}, {"weight_block_size": None}])
def test_blocks_are_read_as_transformers_reads_them(tmp_path, options):
    assert_read_as(write_blocks(tmp_path, **options), tmp_path)
    assert open_checkpoint(str(tmp_path)).config.dtype == "bf16"


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_blocks_are_dequantized_exactly_and_export_says_the_cost(tmp_path, target, caplog):
    artifact, formats = exported(write_blocks(tmp_path / "model"), tmp_path / "model", target)
    assert formats == ["fp32"] * 4 and read_manifest(artifact).quantization is None
    assert "fp8 in blocks of 32 by 64" in caplog.text and "take 1.2 MB instead of about 317.7 kB" in caplog.text
    assert verify(artifact, new_tokens=4, context=20, against_transformers=True).passed


def test_fp8_may_be_rounded_again_to_what_the_target_has(tmp_path, caplog):
    write_modelopt(tmp_path / "model")
    measured = read_manifest(export(tmp_path / "model", tmp_path / "out", "onnx", "int8")).quantization
    assert measured["format"] == "int8" and 0 < measured["kl"] < 0.02
    assert "rounded a second time" in caplog.text


def test_fbgemms_rows_keep_their_codes(tmp_path):
    oracle = write_scaled(folder := tmp_path / "model", 1)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0})
    assert exported(oracle, folder, "onnx")[1] == ["fp8"] * 4


def test_modelopts_own_file_names_the_scheme(tmp_path):
    oracle = write_modelopt(folder := tmp_path / "model")
    artifact, formats = exported(oracle, folder, "onnx")
    assert formats == ["fp8"] * 4
    with pytest.raises(Error, match="Leave --against out"):
        verify(artifact, against_transformers=True)
    shown = CliRunner().invoke(app, ["inspect", str(folder)]).output
    assert "fp8 with a scale for each matrix (modelopt)" in shown and "stored in bf16" not in shown
    needs = json.loads(CliRunner().invoke(app, ["inspect", str(folder), "--json"]).output)["needed_bytes"]
    assert {target: need["quantize"] for target, need in needs.items() if need["quantize"]} == {
        "tensorrt": "fp8",
        "onnx": "fp8",
    }


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A8_AWQ", "MIXED_PRECISION"])
def test_modelopts_other_schemes_are_refused_by_name(tmp_path, algorithm):
    write_modelopt(tmp_path, quant_algo=algorithm)
    with pytest.raises(Error, match=rf"hf_quant_config\.json.*{algorithm}"):
        read_config(str(tmp_path))


def test_fp8_weights_without_any_config_are_refused(tmp_path):
    write_scaled(tmp_path, 1)
    with pytest.raises(Error, match="weight_scale"):
        open_checkpoint(str(tmp_path))
