import json
import os
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from llama_torch.checkpoint import open_checkpoint, read_config
from llama_torch.errors import Error
from tests.checkpoints import load_oracle, tiny_model, write_tiny
from tests.model.cases import LLAMA3, rope
from tests.model.parity import edit_json, error_against, write_json

Q = "model.layers.0.self_attn.q_proj.weight"


def edit_weights(folder, drop=(), add=None):
    path = folder / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(path).items() if name not in drop}
    save_file(kept | (add or {}), path, metadata={"format": "pt"})


def write_bin(folder, model, state=None):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict() if state is None else state, folder / "pytorch_model.bin")


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_sharded_safetensors_keep_their_type(tmp_path, dtype, name):
    tiny_model("qwen2").to(dtype).save_pretrained(tmp_path, max_shard_size="10KB")
    edit_json(tmp_path / "config.json", dtype="float32")
    checkpoint = open_checkpoint(str(tmp_path))
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    assert (checkpoint.config.dtype, checkpoint.read("layers.1.qkv.weight").dtype) == (name, dtype)
    assert error_against(load_oracle(tmp_path), checkpoint) < 1e-4


@pytest.mark.parametrize("tied", [False, True])
def test_bin_with_views_parameters_and_stored_frequencies(tmp_path, tied):
    model = tiny_model(tie_word_embeddings=tied)
    state = model.state_dict()
    state[Q] = state[Q].T.contiguous().T
    state["model.norm.weight"] = torch.nn.Parameter(torch.cat([torch.zeros(7), state["model.norm.weight"]])[7:])
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    write_bin(tmp_path, model, state)
    checkpoint = open_checkpoint(str(tmp_path))
    assert checkpoint.config.tied_head == tied
    assert error_against(model, checkpoint) < 1e-4


def test_sharded_bin(tmp_path):
    model = tiny_model()
    model.config.save_pretrained(tmp_path)
    homes = {name: f"pytorch_model-{index % 3}.bin" for index, name in enumerate(model.state_dict())}
    for shard in set(homes.values()):
        torch.save(
            {name: value for name, value in model.state_dict().items() if homes[name] == shard}, tmp_path / shard
        )
    write_json(tmp_path / "pytorch_model.bin.index.json", {"weight_map": homes})
    assert error_against(model, open_checkpoint(str(tmp_path))) < 1e-4


def test_nothing_in_a_bin_is_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_bin(tmp_path, tiny_model(), {Q: MakesFolder()})
    with pytest.raises(Error, match=r"more than weights \(\w+\.mkdir\)"):
        open_checkpoint(str(tmp_path))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("shard", ["../outside/model.safetensors", "..\\outside\\model.safetensors", None])
def test_index_cannot_point_outside_its_folder(tmp_path, shard):
    model = tiny_model()
    model.save_pretrained(tmp_path / "outside")
    model.config.save_pretrained(tmp_path / "inside")
    homes = dict.fromkeys(model.state_dict(), shard or str(tmp_path / "outside/model.safetensors"))
    write_json(tmp_path / "inside/model.safetensors.index.json", {"weight_map": homes})
    with pytest.raises(Error, match="outside its folder"):
        open_checkpoint(str(tmp_path / "inside"))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("kept", [0, 100, -1])
def test_truncated_file_is_refused_when_opened(tmp_path, name, kept):
    tiny_model().save_pretrained(tmp_path) if name == "model.safetensors" else write_bin(tmp_path, tiny_model())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(Error, match=f"{name} is truncated"):
        open_checkpoint(str(tmp_path))


def test_file_cut_after_opening_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(Error, match="truncated"):
        checkpoint.read("layers.1.qkv.weight")


def test_missing_files_are_named(tmp_path):
    tiny_model().save_pretrained(tmp_path / "run", max_shard_size="200KB")
    with pytest.raises(Error, match=r"no config\.json.*Did you mean .*run"):
        open_checkpoint(str(tmp_path))
    with pytest.raises(Error, match="is a file"):
        open_checkpoint(str(tmp_path / "run/config.json"))
    with pytest.raises(Error, match="no folder"):
        open_checkpoint(str(tmp_path / "walk"))
    shard = min((tmp_path / "run").glob("*.safetensors"))
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(Error, match="git lfs pull"):
        open_checkpoint(str(tmp_path / "run"))
    shard.unlink()
    with pytest.raises(Error, match=f"{shard.name} is missing"):
        open_checkpoint(str(tmp_path / "run"))
    (tmp_path / "run/model.safetensors.index.json").unlink()
    with pytest.raises(Error, match="has no weights"):
        open_checkpoint(str(tmp_path / "run"))


@pytest.mark.parametrize(
    ("drop", "add", "message"),
    [
        (["lm_head.weight"], None, r"lacks the weight lm_head\.weight.*tie_word_embeddings"),
        ([Q], None, f"lacks the weight {Q}"),
        ([], {Q.replace("weight", "bias"): torch.ones(64)}, r"q_proj\.bias, with no place"),
        ([], {Q: torch.ones(32, 64)}, r"shape \[32, 64\], and its config implies \[64, 64\]"),
        ([], {Q: torch.ones(64, 64, dtype=torch.int8)}, f"{Q} as torch.int8"),
        ([], {Q: torch.ones(64, 64).to(torch.float8_e4m3fn)}, f"{Q} as torch.float8_e4m3fn"),
    ],
)
def test_wrong_weights_are_refused_when_opened(tmp_path, drop, add, message):
    tiny_model().save_pretrained(tmp_path)
    edit_weights(tmp_path, drop, add)
    with pytest.raises(Error, match=message):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(("drop", "tied"), [([], False), (["model.embed_tokens.weight"], True)])
def test_stored_head_of_a_tied_config_is_used(tmp_path, drop, tied):
    tiny_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    edit_weights(tmp_path, drop)
    checkpoint = open_checkpoint(str(tmp_path))
    assert checkpoint.config.tied_head == tied
    assert error_against(load_oracle(tmp_path), checkpoint) < 1e-4


def test_tied_model_saved_without_its_head(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path)
    assert error_against(model, open_checkpoint(str(tmp_path))) < 1e-4


def test_origin_reopens_from_anywhere(tmp_path, monkeypatch):
    oracle = write_tiny(tmp_path / "my modèle [1]")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    origins = [open_checkpoint(path).origin for path in ("my modèle [1]/", "~/my modèle [1]")]
    monkeypatch.chdir(Path(__file__).parent)
    assert origins[0] == origins[1]
    assert error_against(oracle, open_checkpoint(**origins[0])) < 1e-4


@pytest.mark.parametrize("pickled", [False, True])
def test_reading_keeps_no_memory(tmp_path, pickled):
    model = tiny_model(vocab_size=200_000, tie_word_embeddings=True)
    write_bin(tmp_path, model) if pickled else model.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    before = psutil.Process().memory_info().rss
    size = checkpoint.read("embedding.weight").nbytes
    assert psutil.Process().memory_info().rss - before < size / 4


META_BLOCK = {
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.up_proj": ("feed_forward.w3", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
}
META_PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 8, "n_kv_heads": 2, "multiple_of": 32, "norm_eps": 1e-6}


def write_meta(folder, shards, embedding_axis=1, params=None, **overrides):
    """8 heads of 8 values and 2 KV heads, cut into shards as Meta's layers cut them. Returns the same model."""
    model = tiny_model(num_attention_heads=8, intermediate_size=192, **overrides)
    state = model.state_dict()
    places = {
        "tok_embeddings.weight": (state["model.embed_tokens.weight"], embedding_axis),
        "norm.weight": (state["model.norm.weight"], None),
        "output.weight": (state["lm_head.weight"], 0),
        "rope.freqs": (torch.ones(4), None),
    }
    for layer in range(2):
        for theirs, (name, axis) in META_BLOCK.items():
            value = state[f"model.layers.{layer}.{theirs}.weight"]
            if name.endswith(("wq", "wk")):
                value = torch.cat([head[[0, 4, 1, 5, 2, 6, 3, 7]] for head in value.split(8)])
            if name.endswith(("wk", "wv")) and shards > 2:
                value = torch.cat([head for head in value.split(8) for _ in range(shards // 2)])
            places[f"layers.{layer}.{name}.weight"] = value, axis
    for index in range(shards):
        shard = {
            name: value if axis is None else value.chunk(shards, axis)[index] for name, (value, axis) in places.items()
        }
        torch.save(shard, folder / f"consolidated.{index:02}.pth")
    write_json(folder / "params.json", META_PARAMS | {"vocab_size": -1} | (params or {}))
    return model


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 1), (2, 1), (2, 0), (4, 0)])
def test_meta_format_equals_the_same_model_in_hugging_face_format(tmp_path, shards, embedding_axis):
    model = write_meta(tmp_path, shards, embedding_axis)
    assert error_against(model, open_checkpoint(str(tmp_path))) < 1e-4


def test_meta_scaled_rope(tmp_path):
    scaled = rope("llama3", 5e5, factor=8.0, **LLAMA3 | {"original_max_position_embeddings": 8192})
    params = {"use_scaled_rope": True, "rope_theta": 5e5, "vocab_size": 256}
    model = write_meta(tmp_path, 1, params=params, max_position_embeddings=131072, **scaled)
    assert error_against(model, open_checkpoint(str(tmp_path))) < 1e-4


def test_meta_shard_missing(tmp_path):
    write_meta(tmp_path, 4)
    (tmp_path / "consolidated.03.pth").unlink()
    with pytest.raises(Error, match="no shard is missing"):
        open_checkpoint(str(tmp_path))


LLAMA_3 = '"n_kv_heads": 8, "vocab_size": 128256, "norm_eps": 1e-05, "rope_theta": 500000.0, "use_scaled_rope": true'


@pytest.mark.parametrize(
    ("params", "ffn", "factor", "tied"),
    [
        ('"dim": 4096, "n_layers": 32, "n_heads": 32, "multiple_of": 256, "vocab_size": -1', 11008, 1, False),
        (f'"dim": 2048, "n_layers": 16, "n_heads": 32, "ffn_dim_multiplier": 1.5, {LLAMA_3}', 8192, 32, True),
        (f'"dim": 3072, "n_layers": 28, "n_heads": 24, "ffn_dim_multiplier": 1.0, {LLAMA_3}', 8192, 32, True),
        (
            f'"dim": 4096, "n_layers": 32, "n_heads": 32, "ffn_dim_multiplier": 1.3, "multiple_of": 1024, {LLAMA_3}',
            *(14336, 8, False),
        ),
    ],
)
def test_published_params(tmp_path, params, ffn, factor, tied):
    write_json(tmp_path / "params.json", json.loads(f"{{{params}}}"))
    config = read_config(str(tmp_path))
    assert (config.ffn_size, config.rope.factor, config.tied_head) == (ffn, factor, tied)


def test_meta_params_of_another_architecture_are_refused(tmp_path):
    write_json(tmp_path / "params.json", META_PARAMS | {"moe_args": {"num_experts": 16}})
    with pytest.raises(Error, match="moe_args"):
        read_config(str(tmp_path))
