"""What Phi, SmolLM3 and Granite have that other families lack, in the eager model."""

import pytest
import torch

from llama_torch.checkpoint import open_checkpoint, read_config
from llama_torch.config import check_context
from llama_torch.errors import Error
from llama_torch.streamed import eager_logits
from tests.checkpoints import load_oracle, oracle_logits, relative_error, tiny_model, write_tiny
from tests.model.cases import ALTERNATING, MULTIPLIERS, PUBLISHED, VARIANTS, YARN, longrope, rope
from tests.model.parity import TOKENS, edit_json, error_against, write_json
from tests.model.test_lora import open_both, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

FACTORS = {key: longrope(8)["rope_parameters"][key] for key in ("short_factor", "long_factor")}
SHORT = {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "drop", "changes"),
    [
        ("phi3", ["rms_norm_eps", "rope_parameters"], {"partial_rotary_factor": 0.25, "attention_bias": False}),
        ("phi3", ["rope_parameters"], {"rope_scaling": {"type": "longrope", **FACTORS}, **SHORT}),
        ("phi3", ["rope_parameters"], {"rope_scaling": {"type": "su", **FACTORS}, **SHORT}),
        ("phi3", ["rope_parameters"], {"rope_scaling": {"type": "yarn", **FACTORS}, **SHORT}),
        ("phi3", [], longrope(8, factor=2.0)),
        ("phi3", [], longrope(8, attention_factor=1.5)),
        ("llama", [], longrope(8)),
        ("smollm3", ["no_rope_layers", "rope_parameters", "layer_types"], {"no_rope_layer_interval": 2}),
        ("smollm3", [], {"no_rope_layers": [0, 1], **rope("yarn", **YARN)}),
        ("smollm3", ["layer_types"], {"no_rope_layers": [1, 0], "sliding_window": 4, "use_sliding_window": True}),
        ("smollm3", ["layer_types"], {"no_rope_layers": [1, 0], "sliding_window": 4}),
        ("smollm3", [], {"sliding_window": 4, "use_sliding_window": True, "layer_types": ALTERNATING}),
        ("granite", [*MULTIPLIERS], {"sliding_window": 4}),
        ("granite", [], {**MULTIPLIERS, **rope("yarn", **YARN)}),
    ],
)
def test_keys_mean_what_they_do_in_transformers(tmp_path, family, drop, changes):
    biases = {"attention_bias": True, "mlp_bias": True} if family in ("smollm3", "granite") else {}
    tiny_model(family, **biases).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop, **changes)
    assert error_against(load_oracle(tmp_path), open_checkpoint(str(tmp_path))) < 1e-4


def test_a_16_bit_embedding_is_scaled_in_fp32(tmp_path):
    oracle = write_tiny(tmp_path, "granite", dtype=torch.bfloat16, **MULTIPLIERS)
    checkpoint = open_checkpoint(str(tmp_path))
    logits = eager_logits(checkpoint.config, checkpoint.read, torch.tensor(TOKENS[None]))[0].numpy()
    assert relative_error(logits, oracle_logits(oracle, TOKENS)) < 1e-4


def test_longrope_is_short_up_to_its_trained_length_and_long_only_when_asked(tmp_path):
    oracle = write_tiny(tmp_path, "phi3", **longrope(6, original=38, partial_rotary_factor=0.75))
    short, long = open_checkpoint(str(tmp_path)), open_checkpoint(str(tmp_path), rope_scaling="longrope")
    assert (short.config.max_positions, long.config.max_positions) == (38, 1024)
    assert error_against(oracle, short, TOKENS[:38]) < 1e-4 < 1e-2 < error_against(oracle, long, TOKENS[:38])
    assert error_against(oracle, long, TOKENS[:39]) < 1e-4 < 1e-2 < error_against(oracle, short, TOKENS[:39])
    with pytest.raises(Error, match=r"chunked\. Use --max-context 38 or less, or .*--rope-scaling longrope.* 1,024"):
        check_context(short.config, 39)
    check_context(long.config, 1024)
    assert open_checkpoint(**long.origin).config == long.config


def test_longrope_with_one_set_of_factors_serves_its_whole_length(tmp_path):
    scaling = longrope(8, original=16)
    scaling["rope_parameters"]["short_factor"] = FACTORS["long_factor"]
    oracle, checkpoint = write_tiny(tmp_path, "phi3", **scaling), open_checkpoint(str(tmp_path))
    assert checkpoint.config.max_positions == 1024
    assert error_against(oracle, checkpoint) < 1e-4


def test_an_option_keeps_the_part_of_a_head_that_is_rotated(tmp_path):
    write_tiny(tmp_path, "phi3", **rope("default", partial_rotary_factor=0.5))
    linear = rope(
        "longrope", partial_rotary_factor=0.5, short_factor=[2] * 4, long_factor=[2] * 4, attention_factor=1.0
    )
    assert error_against(tiny_model("phi3", **linear), open_checkpoint(str(tmp_path), rope_scaling="linear:2")) < 1e-4


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_an_adapter_of_fused_weights_merges_as_in_peft(tmp_path, options):
    family, overrides = VARIANTS["phi4-partial-longrope"]
    merged = train(tmp_path, {"family": family, **overrides}, target_modules=["qkv_proj", "gate_up_proj"], **options)
    assert error_against(merged, open_both(tmp_path)) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "option", "message"),
    [
        ("phi-4-mini", {"partial_rotary_factor": 0.5}, None, "must each list 32 numbers"),
        ("phi-4-mini", {"rope_scaling": {"type": "su", "short_factor": [0]}}, None, "`short_factor`.*above 0"),
        ("phi-4-mini", {}, "yarn:4", "do not stack.*131,072"),
        ("phi-4-mini", {}, "longrope:4", "with no factor"),
        ("phi-3-mini-4k", {}, "longrope", "trained with it"),
        ("phi-3-mini-4k", {}, "yarn:2,partial_rotary_factor=0.5", "Only the model's config"),
        ("phi-3-mini-4k", {"partial_rotary_factor": 0.1}, None, "even number"),
        ("phi-3-mini-4k", {"partial_rotary_factor": 2}, None, "even number"),
        ("smollm3-3b", {"no_rope_layers": [1, 0]}, None, "each of the 36 layers"),
        ("smollm3-3b", {"residual_multiplier": 0.5}, None, "residual_multiplier"),
        ("granite-3.3-2b", {"logits_scaling": 0}, None, "`logits_scaling`"),
        ("granite-3.3-2b", {"no_rope_layers": [0] * 40}, None, "no_rope_layers"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, name, changes, option, message):
    write_json(tmp_path / "config.json", PUBLISHED[name] | changes)
    with pytest.raises(Error, match=message):
        read_config(str(tmp_path), rope_scaling=option)
