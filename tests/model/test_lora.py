import shutil

import peft
import pytest
import torch

from llama_torch.checkpoint import open_checkpoint, read_config
from llama_torch.errors import Error
from tests.checkpoints import load_oracle, tiny_model
from tests.model.parity import edit_json, error_against

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

BIASES = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]


def train(folder, overrides=None, vocabulary=None, dtype=torch.float32, safetensors=True, **options):
    """Write a base and an adapter in which every trainable value has moved. Return PEFT's own merge of the two."""
    tiny_model(**overrides or {}).to(dtype).save_pretrained(folder / "base")

    def base():
        model = load_oracle(folder / "base")
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}
    model = peft.get_peft_model(base(), peft.LoraConfig(**defaults | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter", safe_serialization=safetensors)
    return peft.PeftModel.from_pretrained(base(), folder / "adapter").merge_and_unload()


def open_both(folder):
    return open_checkpoint(str(folder / "base"), lora=str(folder / "adapter"))


ADAPTERS = {
    "plain": {},
    "16-bit base": {"dtype": torch.bfloat16},
    "bin": {"safetensors": False},
    "all linear, rank-stabilised": {"target_modules": "all-linear", "use_rslora": True},
    "patterns": {
        "rank_pattern": {"q_proj": 2, r"^model\.layers\.1.*up_proj": 6},
        "alpha_pattern": {"0.mlp.up_proj": 20},
    },
    "some layers": {"layers_to_transform": [1], "exclude_modules": ["v_proj"]},
    "fan_in_fan_out": {"fan_in_fan_out": True},
    "parameters": {"target_modules": [], "target_parameters": ["o_proj.weight"], "alpha_pattern": {"o_proj.weight": 2}},
    "dora": {"use_dora": True, "target_modules": ["k_proj", "down_proj", *ENDS]},
    "all biases": {"overrides": BIASES, "bias": "all"},
    "own biases": {"overrides": BIASES, "bias": "lora_only", "lora_bias": True},
    "saved modules": {"modules_to_save": ["norm", "o_proj", *ENDS]},
    "both ends": {"target_modules": ENDS},
    "tokens": {"trainable_token_indices": [5, 163]},
    "tokens of both ends": {"trainable_token_indices": {"embed_tokens": [163], "lm_head": [9, 2]}},
    "larger vocabulary": {"vocabulary": 300},
    "larger vocabulary, trained": {"vocabulary": 300, "modules_to_save": ENDS},
    "tied, larger vocabulary": {"overrides": TIED, "vocabulary": 300, "target_modules": ["embed_tokens"]},
    "tied, larger, saved head": {"overrides": TIED, "vocabulary": 300, "modules_to_save": ["lm_head"]},
    "tied, larger, tokens": {"overrides": TIED, "vocabulary": 300, "trainable_token_indices": {"embed_tokens": [280]}},
    "tied, head": {"overrides": TIED, "target_modules": ["lm_head"]},
    "tied, both ends": {"overrides": TIED, "target_modules": ENDS},
    "tied, both ends kept tied": {"overrides": TIED, "target_modules": ENDS, "ensure_weight_tying": True},
    "tied, saved embedding": {"overrides": TIED, "modules_to_save": ["embed_tokens"]},
    "tied, saved head": {"overrides": TIED, "modules_to_save": ["lm_head"]},
    "tied, saved and kept tied": {"overrides": TIED, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied, tokens": {"overrides": TIED, "trainable_token_indices": [5, 163]},
    "pissa": {"init_lora_weights": "pissa", "target_modules": ["q_proj", "down_proj", "lm_head"]},
    "olora": {"init_lora_weights": "olora"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "mica": {"init_lora_weights": "mica"},
    "kasa": {"kasa_config": {"beta": 1e-4}},
    "velora": {"velora_config": {"num_groups": 2}},
    "monteclora": {"monteclora_config": {"num_samples": 2}},
    "block-diagonal": {"use_bdlora": peft.BdLoraConfig(["down_proj"], ["q_proj", "v_proj", "up_proj"], nblocks=2)},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_merge_matches_peft(tmp_path, name):
    merged = train(tmp_path, **ADAPTERS[name])
    checkpoint = open_both(tmp_path)
    assert error_against(merged, checkpoint) < 1e-4
    assert checkpoint.config.tied_head == torch.equal(merged.lm_head.weight, merged.model.embed_tokens.weight)
    if "vocabulary" not in ADAPTERS[name]:
        assert error_against(merged, open_checkpoint(str(tmp_path / "base"))) > 1e-2


def test_adapter_as_the_model_finds_its_base(tmp_path):
    merged, adapter = train(tmp_path), tmp_path / "adapter"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./base")
    checkpoint = open_checkpoint(str(adapter))
    assert checkpoint.origin == open_both(tmp_path).origin
    assert error_against(merged, checkpoint) < 1e-4
    assert read_config(str(adapter)) == checkpoint.config

    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(Error, match=r"gone.*--lora"):
        open_checkpoint(str(adapter))


def test_adapter_of_a_bitsandbytes_upload_says_how_to_use_the_16_bit_base(tmp_path, monkeypatch):
    merged, adapter, upload = train(tmp_path), tmp_path / "adapter", tmp_path / "upload"
    shutil.copytree(tmp_path / "base", upload)
    edit_json(upload / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(upload))
    with pytest.raises(Error, match=f"bitsandbytes.*16-bit.*export MODEL --lora {adapter}"):
        open_checkpoint(str(adapter))

    monkeypatch.setattr("llama_torch.checkpoint.folder.download", lambda *_, **__: upload)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="someone/tiny-unsloth-bnb-4bit")
    with pytest.raises(Error, match=f"export someone/tiny --lora {adapter}"):
        open_checkpoint(str(adapter))
    assert error_against(merged, open_both(tmp_path)) < 1e-4


def test_folder_with_a_model_and_an_adapter_must_say_which(tmp_path):
    merged, base = train(tmp_path), tmp_path / "base"
    for path in (tmp_path / "adapter").glob("adapter_*"):
        path.rename(base / path.name)
    with pytest.raises(Error, match="both a whole model and an adapter"):
        open_checkpoint(str(base))
    assert error_against(merged, open_checkpoint(str(base), lora=str(base))) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"task_type": "SEQ_CLS"}, "holds score.weight"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": 8}, r"lora_A\.weight has shape \[4, "),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, changes, message):
    train(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(Error, match=message):
        open_both(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"), [({"num_hidden_layers": 1}, r"layers\.1.*base lacks"), ({"hidden_size": 32}, "trained on")]
)
def test_adapter_of_another_base_is_refused(tmp_path, other, message):
    train(tmp_path)
    tiny_model(**other).save_pretrained(tmp_path / "base")
    with pytest.raises(Error, match=message):
        open_both(tmp_path)
