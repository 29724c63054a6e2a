import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from llama_torch.checkpoint import open_checkpoint
from llama_torch.errors import Error
from tests.checkpoints import write_tiny
from tests.model.parity import edit_json, error_against
from tests.model.test_lora import open_both, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}


def rename(path, pattern, replacement, extra=None):
    weights = {re.sub(pattern, replacement, name): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | (extra or {}), path)


def compiled(module):
    return torch.compile(module, backend="eager")


def one_block_compiled(model):
    model.model.layers[1] = compiled(model.model.layers[1])
    return model


def nested(model):
    return compiled(torch.nn.DataParallel(model))


@pytest.mark.parametrize("wrap", [compiled, torch.nn.DataParallel, nested, one_block_compiled])
def test_a_wrapped_models_state_is_the_models(tmp_path, caplog, wrap):
    oracle = write_tiny(tmp_path / "plain")
    state = wrap(write_tiny(tmp_path)).state_dict()
    assert state.keys() != oracle.state_dict().keys()
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert error_against(oracle, open_checkpoint(str(tmp_path))) < 1e-4
    assert "Leaving out" not in caplog.text


@pytest.mark.parametrize(
    ("prefix", "critic"),
    [
        ("", VALUE_HEAD),
        ("module.pretrained_model.", {f"module.{name}": tensor for name, tensor in VALUE_HEAD.items()}),
        ("policy.", {"value_model.model.norm.weight": torch.ones(64), "value_model.score.weight": torch.ones(1, 64)}),
    ],
)
def test_a_value_head_is_left_out_with_a_note(tmp_path, caplog, prefix, critic):
    oracle = write_tiny(tmp_path)
    rename(tmp_path / "model.safetensors", "^", prefix, critic)
    assert error_against(oracle, open_checkpoint(str(tmp_path))) < 1e-4
    assert caplog.text.count("Leaving out the value head") == 1


@pytest.mark.parametrize(
    ("extra", "message"),
    [("module.model.norm.weight", "holds both"), ("my_module.model.norm.weight", "no place"), ("q_head.w", "no place")],
)
def test_other_extra_weights_are_refused(tmp_path, extra, message):
    write_tiny(tmp_path)
    rename(tmp_path / "model.safetensors", "^", "", {extra: torch.ones(64)})
    with pytest.raises(Error, match=message):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("place", ["^", r"(?<=^base_model\.model\.)"])
def test_an_adapter_is_cleaned_likewise(tmp_path, caplog, place):
    merged = train(tmp_path, alpha_pattern={"model.layers.0.mlp.up_proj": 20})
    rename(tmp_path / "adapter/adapter_model.safetensors", place, "module._orig_mod.", VALUE_HEAD)
    edit_json(tmp_path / "adapter/adapter_config.json", alpha_pattern={"_orig_mod.model.layers.0.mlp.up_proj": 20})
    assert error_against(merged, open_both(tmp_path)) < 1e-4
    assert "Leaving out the value head" in caplog.text


def test_the_value_head_that_trl_saves_beside_an_adapter_is_no_whole_model(tmp_path, caplog):
    merged = train(tmp_path)
    torch.save(VALUE_HEAD, tmp_path / "adapter/pytorch_model.bin")
    assert error_against(merged, open_checkpoint(str(tmp_path / "adapter"))) < 1e-4
    assert caplog.text.count("Leaving out the value head") == 1
