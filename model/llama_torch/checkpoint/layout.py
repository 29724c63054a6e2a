"""From the weights that transformers names to the decoder's own, with Q, K, V and gate, up fused."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from llama_torch.checkpoint.architecture import DTYPE_NAMES
from llama_torch.checkpoint.stored import Computed, Stored, StoredTensors, joined
from llama_torch.config import CLASSIFY, Config
from llama_torch.decoder import weight_shapes
from llama_torch.errors import Error

EMBEDDING, HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"

_ENDS = {"embedding": "model.embed_tokens", "head.norm": "model.norm", "head.logits": "lm_head"}
_BLOCK = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_FUSED_BLOCK = _BLOCK | {"qkv": ["self_attn.qkv_proj"], "gate_up": ["mlp.gate_up_proj"]}

Shapes = dict[str, tuple[int, ...]]


def sources(config: Config) -> Iterator[tuple[str, Shapes]]:
    """Each of the decoder's stored parameters, with the weights that are stacked to make it."""
    rows = {
        "qkv": [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)],
        "gate_up": [config.ffn_size] * 2,
    }
    block, rows = (_FUSED_BLOCK, {}) if config.family == "phi3" else (_BLOCK, rows)
    for name, shape in weight_shapes(config).items():
        module, _, kind = name.rpartition(".")
        if module not in _ENDS:
            layer, _, part = module.rpartition(".")
            pieces = zip(block[part], rows.get(part, shape[:1]), strict=True)
            yield name, {f"model.{layer}.{piece}.{kind}": (count, *shape[1:]) for piece, count in pieces}
        elif module == "head.logits" and config.task == CLASSIFY:
            yield name, {SCORE: tuple(shape)}
        else:
            yield name, {f"{_ENDS[module]}.{kind}": tuple(shape)}


def settle_head(config: Config, weights: StoredTensors) -> tuple[Config, StoredTensors]:
    """As in transformers, a tied matrix may be stored under either name, and two that differ are not tied."""
    if not config.tied_head or HEAD not in weights:
        return config, weights
    if EMBEDDING in weights and weights[EMBEDDING] != weights[HEAD]:
        embedding, head = weights[EMBEDDING].load(), weights[HEAD].load()
        if not torch.equal(embedding, head):
            return replace(config, tied_head=False), weights
    return config, {EMBEDDING: weights[HEAD]} | {name: tensor for name, tensor in weights.items() if name != HEAD}


def check_weights(config: Config, weights: StoredTensors, source: str) -> Config:
    """Refuse weights that are not exactly this architecture's. Return the config with their real type."""
    expected = {name: shape for _, pieces in sources(config) for name, shape in pieces.items()}
    if missing := [name for name in expected if name not in weights]:
        cure = "Check that the config belongs to these weights, and that the whole model was saved."
        if missing == [HEAD]:
            cure = (
                "If its head is meant to be its embedding, set `tie_word_embeddings` to true in its config. "
                "If it is a model that embeds texts, save it with sentence-transformers, whose files say how to pool."
            )
        raise Error(f"{source} lacks {_some(missing)}. {cure}")
    if extra := [name for name in weights if name not in expected and not name.endswith("rotary_emb.inv_freq")]:
        raise Error(
            f"{source} holds {_some(extra)}, with no place in the {config.family} model that its config describes. "
            "Check that the config belongs to these weights."
        )
    for name, shape in expected.items():
        if weights[name].shape != shape:
            raise Error(
                f"{source} holds {name} with shape {list(weights[name].shape)}, and its config implies {list(shape)}. "
                "Check that the config belongs to these weights, and that no shard is missing."
            )
        if _type_name(weights[name].dtype) not in DTYPE_NAMES:
            raise Error(
                f"{source} holds {name} as {weights[name].dtype}. Use a checkpoint saved in fp32, fp16 or bf16."
            )
    return replace(config, dtype=DTYPE_NAMES[_type_name(weights["model.layers.0.mlp.down_proj.weight"].dtype)])


def fuse(config: Config, weights: StoredTensors) -> StoredTensors:
    """Checked weights under the decoder's names."""
    fused = {name: joined([weights[piece] for piece in pieces]) for name, pieces in sources(config)}
    return fused | {name: _reordered(fused[name], order) for name, order in row_orders(config).items()}


def row_orders(config: Config) -> dict[str, Tensor]:
    """The weights whose rows the decoder takes in another order than the checkpoint's, each with that order.

    Our RoPE pairs each value of a head with the one half a head later. A model that rotates only the start of a head
    pairs values within that start, so its Q and K are rearranged alike, which leaves their products as they were.
    """
    if config.rotary_dim == config.head_dim:
        return {}
    rows = torch.arange((config.heads + 2 * config.kv_heads) * config.head_dim).view(-1, config.head_dim)
    q_and_k, v = rows[: -config.kv_heads], rows[-config.kv_heads :]
    halves = [part.unflatten(1, (2, -1)) for part in q_and_k.tensor_split([config.rotary_dim], dim=1)]
    order = torch.cat([torch.cat(halves, dim=2).flatten(), v.flatten()])
    return {f"layers.{layer}.qkv.weight": order for layer in range(config.layers)}


def _reordered(weight: Stored, order: Tensor) -> Stored:
    return Computed(weight.shape, weight.dtype, lambda: weight.load()[order])


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"the weight {first}" + (f" and {len(others)} more" if others else "")
