import json

import pytest
import torch
import transformers
from hypothesis import given, settings

from llama_torch.checkpoint import open_checkpoint, read_config
from llama_torch.config import Config, check_context
from llama_torch.errors import Error
from llama_torch.rope import rope_tables
from tests.checkpoints import load_oracle, tiny_model, write_tiny
from tests.model.cases import ALTERNATING, LLAMA3, PUBLISHED, VARIANTS, YARN, rope, variants
from tests.model.parity import TOKENS, edit_json, error_against, write_json


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_transformers(tmp_path, name):
    family, overrides = VARIANTS[name]
    oracle = write_tiny(tmp_path, family, **overrides)
    checkpoint = open_checkpoint(str(tmp_path))
    assert error_against(oracle, checkpoint) < 1e-4
    assert Config.from_dict(json.loads(json.dumps(checkpoint.config.to_dict()))) == checkpoint.config


@settings(max_examples=40)
@given(variant=variants())
def test_drawn_variant_matches_transformers(tmp_path_factory, variant):
    folder = tmp_path_factory.mktemp("drawn")
    oracle = write_tiny(folder, variant[0], **variant[1])
    assert error_against(oracle, open_checkpoint(str(folder))) < 1e-4


SPELLINGS = {
    "type": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "rope_type": {"rope_scaling": {"rope_type": "linear", "factor": 4}},
    "both": {"rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 4.0}},
    "rope_type wins": {"rope_scaling": {"type": "dynamic", "rope_type": "linear", "factor": 4.0}},
    "nothing": {"rope_scaling": None},
    "theta at the top": {"rope_theta": 500},
    "theta inside": {"rope_parameters": {"rope_theta": 500.0}},
    "theta twice": {"rope_theta": 50.0, **rope("default", 500.0)},
    "old section beside the new": {**rope("default", 500.0), "rope_scaling": {"type": "linear", "factor": 2.0}},
    "old llama3": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 32.0, **LLAMA3}},
    "old yarn": {"rope_scaling": {"type": "yarn", "finetuned": True, **YARN}},
    "yarn without a length": {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    "yarn without a factor": rope("yarn", **YARN | {"factor": None}),
    "yarn's length at the top": {"original_max_position_embeddings": 64, **rope("yarn", **YARN)},
    "yarn's options": rope("yarn", **YARN, beta_fast=4, beta_slow=2, truncate=False, mscale=0.5, mscale_all_dim=2.0),
    "yarn's amplitude": rope("yarn", **YARN, attention_factor=1.5),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_rope_spelling_matches_transformers(tmp_path, name):
    tiny_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop=["rope_parameters"], **SPELLINGS[name])
    assert error_against(load_oracle(tmp_path), open_checkpoint(str(tmp_path))) < 1e-4


@pytest.mark.parametrize(
    ("family", "drop", "changes"),
    [
        ("llama", ["num_key_value_heads", "head_dim", "rms_norm_eps", "hidden_act", "tie_word_embeddings"], {}),
        ("llama", [], {"pretraining_tp": 2, "sliding_window": 4, "rope_interleaved": False, "my_note": "hello"}),
        ("mistral", [], {"sliding_window": 4, "layer_types": ALTERNATING}),
        ("mistral", [], {"sliding_window": None, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", ["layer_types"], {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", [], {"sliding_window": 4, "use_sliding_window": True, "layer_types": ALTERNATING}),
        ("qwen3", ["head_dim"], {"hidden_act": "swish"}),
    ],
)
def test_absent_and_idle_keys_mean_what_they_do_in_transformers(tmp_path, family, drop, changes):
    tiny_model(family, num_key_value_heads=4).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop, **changes)
    assert error_against(load_oracle(tmp_path), open_checkpoint(str(tmp_path))) < 1e-4


@pytest.mark.parametrize("length", [3, 4, 5, 12])
def test_window_holds_in_prefill_and_decode(tmp_path, length):
    oracle, checkpoint = write_tiny(tmp_path, "mistral", sliding_window=4), open_checkpoint(str(tmp_path))
    assert error_against(oracle, checkpoint, TOKENS[:length], prefill=(0, length)) < 1e-4
    assert error_against(oracle, checkpoint, TOKENS[:length], prefill=(0,)) < 1e-4


@pytest.mark.parametrize(
    ("option", "equivalent", "positions"),
    [
        ("linear:2", rope("linear", factor=2.0), 64),
        ("ntk:4", rope("default", 10_000.0 * 4 ** (16 / 14)), 128),
        ("llama3:8", rope("llama3", factor=8.0, **LLAMA3), 256),
        ("YaRN:4", rope("yarn", factor=4.0, original_max_position_embeddings=32), 128),
        ("yarn:4, original_max_position_embeddings=256, beta_fast=8", rope("yarn", **YARN, beta_fast=8), 1024),
    ],
)
def test_option_extends_the_context(tmp_path, option, equivalent, positions):
    tiny_model(max_position_embeddings=32).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path), rope_scaling=option)
    assert checkpoint.config.max_positions == positions
    assert open_checkpoint(**checkpoint.origin).config == checkpoint.config
    assert error_against(tiny_model(**equivalent), checkpoint) < 1e-4


def published(folder, name, rope_scaling_option=None, **changes):
    write_json(folder / "config.json", PUBLISHED[name] | changes)
    return read_config(str(folder), rope_scaling=rope_scaling_option)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama-3-8b", {}),
        ("llama-3.2-1b", {}),
        ("vicuna-7b-16k", {}),
        ("qwen3-0.6b", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}),
    ],
)
def test_tables_match_transformers_at_the_last_positions(tmp_path, name, changes):
    config = published(tmp_path, name, **changes)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    last = torch.arange(config.max_positions - 2, config.max_positions)
    expected = rotary(transformers.AutoConfig.from_pretrained(tmp_path))(torch.zeros(1), last[None])
    for ours, theirs in zip(rope_tables(config, config.max_positions), expected, strict=True):
        torch.testing.assert_close(ours[last], theirs[0, :, : config.head_dim // 2], atol=1e-6, rtol=0)
        assert (ours[-1] - ours[-2]).abs().max() > 0.01


def test_context_limits(tmp_path):
    check_context(published(tmp_path, "vicuna-7b-16k"), 16384)
    with pytest.raises(Error, match=r"16,384\. Use --max-context 16384 or less\.$"):
        check_context(published(tmp_path, "vicuna-7b-16k"), 16385)
    with pytest.raises(Error, match="--rope-scaling yarn:2"):
        check_context(published(tmp_path, "llama-2-7b"), 4097)


def test_dynamic_ntk_past_its_trained_length_points_to_the_static_form(tmp_path):
    dynamic = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    check_context(published(tmp_path, "llama-2-7b", **dynamic), 4096)
    with pytest.raises(Error, match="static NTK scaling: --rope-scaling ntk:2"):
        check_context(published(tmp_path, "llama-2-7b", **dynamic), 8192)
    check_context(published(tmp_path, "llama-2-7b", "ntk:2", **dynamic), 8192)


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("llama-2-7b", "yarn", "TYPE:FACTOR"),
        ("llama-2-7b", "dynamic:2", "linear, ntk, llama3, yarn"),
        ("llama-2-7b", "yarn:four", "`factor`"),
        ("llama-2-7b", "linear:0.5", "above 1"),
        ("llama-2-7b", "yarn:4,beta=1", "`beta`"),
        ("llama-3.1-8b", "yarn:4", "already has llama3"),
    ],
)
def test_bad_scaling_option_is_named(tmp_path, name, option, message):
    with pytest.raises(Error, match=message):
        published(tmp_path, name, option)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"architectures": ["LlamaForTokenClassification"]}, "ForTokenClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1.0]}}, "`short_factor` is missing"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0, "alpha": 1000}}, "`alpha`"),
        ({"rope_scaling": {"type": "linear"}}, "`factor` is missing"),
        ({"rope_scaling": "linear"}, "`rope_scaling`"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "mish"}, "mish"),
        ({"hidden_size": "4096"}, "`hidden_size`"),
        ({"num_attention_heads": 0}, "`num_attention_heads`"),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers`"),
        ({"num_key_value_heads": 5}, "5 key-value heads"),
        ({"head_dim": 15}, "even"),
        ({"rms_norm_eps": float("nan")}, "`rms_norm_eps`"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 32}, "layer_types"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(Error, match=message):
        published(tmp_path, "llama-2-7b", **changes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(tmp_path, encoding):
    clean = published(tmp_path, "llama-3.2-1b")
    text = json.dumps(PUBLISHED["llama-3.2-1b"] | {"hidden_size": 2048.0}, indent=2)
    (tmp_path / "config.json").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert read_config(str(tmp_path)) == clean


@pytest.mark.parametrize(
    ("text", "message"), [("", "line 1"), ('{\n"a": 1,\n}', "line [23]"), ("[]", "one JSON object")]
)
def test_broken_config_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(Error, match=rf"config\.json .*{message}"):
        read_config(str(tmp_path))
