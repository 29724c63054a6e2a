"""A Hugging Face config.json, read as transformers reads it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.scaling import read_rope
from llama_torch.config import Config
from llama_torch.errors import Error

MAX_LAYERS = 1024
DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}

# What transformers assumes of a key that is absent. Configs saved as a difference from these leave such keys out.
_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_PHI3 = _LLAMA | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_SMOLLM3 = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layers": None,
}
_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "phi3": _PHI3,
    "smollm3": _SMOLLM3,
    "granite": _LLAMA | dict.fromkeys(_MULTIPLIERS, 1),
}
_OPTIONAL_BIASES = ("llama", "smollm3", "granite")

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "relu": "relu",
}

# Keys by which other architectures change the arithmetic, each with the value at which it changes nothing.
# A family whose defaults name one of them computes it.
_FOREIGN: dict[str, Any] = {
    **dict.fromkeys(("attention_chunk_size", "attention_multiplier", "query_pre_attn_scalar", "per_layer_config")),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "scale_depth", "no_rope_layers")),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"), 1),
    **dict.fromkeys(("num_local_experts", "num_experts", "rotary_pct", "rope_ratio"), 1),
    **dict.fromkeys(("rope_interleaved", "alibi", "use_parallel_residual"), False),
}
_CAUSAL = {"is_causal": True, "use_bidirectional_attention": False}
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering")


def parse_config(stated: Fields) -> Config:
    family = stated.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise stated.refuse("model_type", f"Only LLaMA-family models can be exported: {', '.join(_FAMILIES)}.")
    _refuse_foreign(stated, _FAMILIES[family])
    fields = stated.with_defaults(_FAMILIES[family])
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    layers = fields.count("num_hidden_layers", most=MAX_LAYERS)
    rope, max_positions = read_rope(fields, fields.count("max_position_embeddings"))
    if (activation := _ACTIVATIONS.get(fields.typed("hidden_act", str, "silu"))) is None:
        raise fields.refuse("hidden_act", f"The activations supported are {', '.join(_ACTIVATIONS)}.")
    attention_bias = family in (*_OPTIONAL_BIASES, "qwen3") and fields.flag("attention_bias")
    unrotated = _unrotated_layers(fields, layers) if family == "smollm3" else ()
    config = Config(
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden,
        ffn_size=fields.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", heads),
        head_dim=fields.count("head_dim", hidden // heads),
        max_positions=max_positions,
        family=family,
        dtype=DTYPE_NAMES.get(str(fields.get("dtype") or fields.get("torch_dtype")), "fp32"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope=rope,
        activation=activation,
        tied_head=fields.flag("tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family in _OPTIONAL_BIASES and fields.flag("mlp_bias"),
        qk_norm=family == "qwen3",
        windows=_windows(fields, family, layers, unrotated),
        unrotated_layers=unrotated,
    )
    if family == "granite":
        config = _with_multipliers(config, fields)
    return check_heads(config, fields.source)


def check_heads(config: Config, source: str) -> Config:
    if config.heads % config.kv_heads:
        raise Error(f"{source}: {config.heads} attention heads cannot share {config.kv_heads} key-value heads evenly.")
    if config.head_dim % 2:
        raise Error(f"{source}: RoPE rotates pairs of values, so head_dim must be even, not {config.head_dim}.")
    if config.rotary_dim % 2 or not 0 < config.rotary_dim <= config.head_dim:
        raise Error(
            f"{source}: `partial_rotary_factor` must leave an even number of each head's {config.head_dim} values "
            f"to rotate, not {config.rotary_dim}."
        )
    pairs, rope = config.rotary_dim // 2, config.rope
    if rope.scaling == "longrope" and not len(rope.divisors) == len(rope.long_divisors) == pairs:
        raise Error(f"{source}: `short_factor` and `long_factor` must each list {pairs} numbers, one a rotated pair.")
    return config


def _with_multipliers(config: Config, fields: Fields) -> Config:
    embedding, attention, residual, logits = map(fields.number, _MULTIPLIERS)
    return replace(
        config,
        embedding_scale=embedding,
        attention_scale=attention * math.sqrt(config.head_dim),
        residual_scale=residual,
        logit_scale=1 / logits,
    )


def _unrotated_layers(fields: Fields, layers: int) -> tuple[int, ...]:
    interval = fields.count("no_rope_layer_interval", 4)
    rotated = fields.typed("no_rope_layers", list, [(layer + 1) % interval != 0 for layer in range(layers)])
    if len(rotated) < layers or any(flag not in (0, 1) for flag in rotated):
        raise fields.refuse("no_rope_layers", f"It must list 1 (RoPE) or 0 (none) for each of the {layers} layers.")
    return tuple(layer for layer in range(layers) if not rotated[layer])


def _refuse_foreign(fields: Fields, own: dict[str, Any]) -> None:
    if any(str(name).endswith(_OTHER_HEADS) for name in fields.typed("architectures", list, [])):
        raise fields.refuse(
            "architectures", "Only models that generate, embed or classify a whole text can be exported."
        )
    for key, causal in _CAUSAL.items():
        if fields.get(key) not in (None, causal):
            raise fields.refuse(key, "That is bidirectional attention, and only causal attention can be exported.")
    for key, neutral in _FOREIGN.items():
        if key not in own and fields.get(key) not in (None, neutral):
            raise fields.refuse(
                key, "No model of this family computes that. Remove the key if the model does not depend on it."
            )


def _windows(fields: Fields, family: str, layers: int, unrotated: tuple[int, ...]) -> tuple[int, ...]:
    qwen = family.startswith("qwen")
    if family in ("llama", "granite") or fields.get("sliding_window") is None:
        return ()
    if qwen and not fields.flag("use_sliding_window"):
        return ()
    window, first = fields.count("sliding_window"), fields.count("max_window_layers", least=0) if qwen else 0
    sliding: Sequence[int] = range(first, layers)
    if family == "smollm3":
        sliding = unrotated if fields.flag("use_sliding_window") else ()
    sizes = {"full_attention": 0, "sliding_attention": window}
    kinds = fields.typed(
        "layer_types", list, ["sliding_attention" if i in sliding else "full_attention" for i in range(layers)]
    )
    if len(kinds) != layers or any(str(kind) not in sizes for kind in kinds):
        raise fields.refuse("layer_types", f"It must list {' or '.join(sizes)} for each of the {layers} layers.")
    return tuple(sizes[kind] for kind in kinds) if "sliding_attention" in kinds else ()
