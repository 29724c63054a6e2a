"""No text ruins a model, and an export that is ruined all the same replaces nothing."""

import json

import peft
import pytest
import torch

from llama_export import Error
from llama_export.artifact.manifest import read_manifest
from llama_export.quantize import quick_block
from llama_export.quantize.calibration import FourBits
from llama_export.quantize.plan import Plan
from llama_export.quantize.rounding import Grid, nearest
from llama_export.quantize.sensitivity import Chooser
from llama_export.quantize.trial import run
from llama_export.targets import TARGETS
from llama_ops.reference import Ops
from llama_torch.config import Config
from llama_torch.decoder import Block, weight_paths
from tests.checkpoints import tiny_model, write_tiny
from tests.quantize.artifacts import SHAPE, byte_tokenizer, export

DEEP = {**SHAPE, "num_hidden_layers": 8, "intermediate_size": 512}  # more inputs than a short text has tokens


def cost(model, output, format="int4", **options):
    return read_manifest(export(model, output, "cpu", format, **options)).quantization["kl"]


def test_drift_does_not_build_up_on_fewer_tokens_than_inputs(tmp_path):
    write_tiny(tmp_path / "model", **DEEP)  # without a tokenizer: 256 random tokens
    calibrated, plain = (cost(tmp_path / "model", tmp_path / "out", calibration=each) for each in (None, "none"))
    assert calibrated < plain


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_narrow_text_does_about_as_well_as_the_built_in_one(tmp_path, format):
    model, text = tmp_path / "model", tmp_path / "text.txt"
    write_tiny(model, **SHAPE, vocab_size=257)
    byte_tokenizer().save(str(model / "tokenizer.json"))
    built_in = cost(model, tmp_path / "out", format)
    for content in ("The tide turns twice a day, and the boats of the harbour turn with it.", "ha " * 3000):
        text.write_text(content)
        assert cost(model, tmp_path / "out", format, calibration=text) < 1.25 * built_in


def test_a_ruined_export_is_refused_and_replaces_nothing(tmp_path):
    model = tiny_model(**SHAPE)
    model.lm_head.weight *= 30  # so sure of itself that a little noise changes its mind
    model.save_pretrained(tmp_path / "model")
    folder = export(tmp_path / "model", tmp_path / "out", "onnx")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(Error, match=r"int4 ruins this model.*--quantize int8"):
        export(tmp_path / "model", folder, "cpu", "int4")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_an_adapter_that_rounding_wipes_out_is_refused(tmp_path):
    """Its base was rounded once already, as QLoRA's is, so a small change is rounded straight back."""
    model = tiny_model(**SHAPE)
    for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
        block = 128 if weight.shape[1] == 128 else 64
        weight.copy_(nearest(weight, Grid(4, block, torch.float32, zero_points=True)).dequantized())
    model.save_pretrained(tmp_path / "model")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    settings = json.loads((path := tmp_path / "lora/adapter_config.json").read_bytes())

    def export_at(alpha, format):
        path.write_text(json.dumps(settings | {"lora_alpha": alpha}))
        return cost(tmp_path / "model", tmp_path / "out", format, lora=tmp_path / "lora", calibration="none")

    with pytest.raises(Error, match="wipes out the adapter"):
        export_at(1, "int4")
    assert export_at(1, "int8") < 0.01  # the cure that it names
    assert export_at(8, "int4") < 0.6  # one that outweighs a step survives
    assert export_at(1e-3, "int4") < 0.01  # and one that does nothing loses nothing


def random_block(window=0, **fields):
    torch.manual_seed(0)
    block = Block(Ops(), Config(16, 64, 128, 1, 6, 2, 16, 512, qkv_bias=True, mlp_bias=True, **fields), window)
    weights = {name: torch.randn(block.get_parameter(path).shape) for name, path in weight_paths(block).items()}
    return block, {name: each / 8 if each.ndim == 2 else each for name, each in weights.items()}


@pytest.mark.parametrize("window", [0, 50])
@pytest.mark.parametrize(("bf16", "error"), [(False, 1e-5), (True, 2e-2)])
def test_a_quick_block_is_the_block(monkeypatch, window, bf16, error):
    monkeypatch.setattr(quick_block, "_has_bf16", lambda: bf16)
    block, weights = random_block(window, residual_scale=0.5)
    states = torch.randn(2, 300, 64)
    expected = run(block, weights, states)
    assert (quick_block.QuickBlock(block, weights)(states) - expected).norm() < error * (expected - states).norm()


@pytest.mark.parametrize("residual_scale", [1.0, 0.2])
def test_steering_undoes_a_drift_whatever_scales_the_branches(residual_scale):
    block, weights = random_block(residual_scale=residual_scale)
    states, plan = torch.randn(8, 128, 64), Plan("int4", TARGETS["cuda"], torch.float32)
    drifted = states + 0.5 * residual_scale * torch.randn(64)
    rounding = FourBits(plan, states, [1.0] * 8)
    rounding._rounded.batches = [drifted]
    rounded = rounding(block, {name: each.clone() for name, each in weights.items()})
    expected, steered, plain = run(block, weights, states), run(block, rounded, drifted), run(block, weights, drifted)
    assert (steered - expected).norm() < 0.75 * (plain - expected).norm()


def test_inputs_stay_wide_where_rounding_them_rescales_the_first_token():
    """As in SmolLM2-1.7B: a gate reads a value that drowns beside a huge one, and cancels part of the huge one."""
    block, weights = random_block()
    weights = {name: torch.full_like(each, "norm" in name) for name, each in weights.items()}
    weights["gate_up.weight"][0, 1], weights["gate_up.weight"][128, 0], weights["down.weight"][0, 0] = 100, 1, -10
    states = torch.randn(2, 8, 64)
    states[:, 0], states[:, :, :2] = 0, 0
    states[:, 0, :2] = torch.tensor([1000.0, 2.0])
    grids = Chooser(Plan("int4", TARGETS["cpu"], torch.float32), states)(block, weights)
    assert [name for name, grid in grids.items() if grid.input_bits == 16] == ["gate_up.weight"]
