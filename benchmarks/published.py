"""The config.json of published models, as far as it decides their shape."""


def _shape(layers, hidden, heads, kv_heads, ffn, vocabulary, positions, theta=None, dtype="bfloat16", **rest):
    """A config.json in the spelling of its day. The oldest name neither theta nor KV heads."""
    optional = {"num_key_value_heads": kv_heads, "rope_theta": theta}
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "torch_dtype": dtype,
        **{key: value for key, value in optional.items() if value},
        **rest,
    }


def _llama3(factor):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "factor": factor, **bands, "original_max_position_embeddings": 8192}


def _longrope(pairs):
    """The published divisors, for which these stand in, change no shape."""
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1.0 + pair for pair in range(pairs)]}
    return {"rope_scaling": {"type": "longrope", **factors}, "sliding_window": 262144}


_PHI4_MINI = {"model_type": "phi3", "partial_rotary_factor": 0.75, **_longrope(48)}
_GRANITE = {
    "model_type": "granite",
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.015625,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}
_LINEAR = {"type": "linear", "factor": 4.0}
_TIED = {"tie_word_embeddings": True}

PUBLISHED = {
    "llama-1-7b": _shape(32, 4096, 32, None, 11008, 32000, 2048, dtype="float16"),
    "llama-2-7b": _shape(32, 4096, 32, 32, 11008, 32000, 4096, dtype="float16"),
    "llama-2-13b": _shape(40, 5120, 40, 40, 13824, 32000, 4096, dtype="float16"),
    "llama-1-33b": _shape(60, 6656, 52, None, 17920, 32000, 2048, dtype="float16"),
    "llama-1-65b": _shape(80, 8192, 64, None, 22016, 32000, 2048, dtype="float16"),
    "llama-2-70b": _shape(80, 8192, 64, 8, 28672, 32000, 4096, dtype="float16"),
    "llama-3-8b": _shape(32, 4096, 32, 8, 14336, 128256, 8192, 5e5),
    "llama-3.1-8b": _shape(32, 4096, 32, 8, 14336, 128256, 131072, 5e5, rope_scaling=_llama3(8.0)),
    "llama-3.1-70b": _shape(80, 8192, 64, 8, 28672, 128256, 131072, 5e5, rope_scaling=_llama3(8.0)),
    "llama-3.1-405b": _shape(126, 16384, 128, 8, 53248, 128256, 131072, 5e5, rope_scaling=_llama3(8.0)),
    "llama-3.2-1b": _shape(16, 2048, 32, 8, 8192, 128256, 131072, 5e5, rope_scaling=_llama3(32.0), **_TIED),
    "llama-3.2-3b": _shape(28, 3072, 24, 8, 8192, 128256, 131072, 5e5, rope_scaling=_llama3(32.0), **_TIED),
    "codellama-7b": _shape(32, 4096, 32, 32, 11008, 32016, 16384, 1e6),
    "vicuna-7b-16k": _shape(32, 4096, 32, 32, 11008, 32000, 4096, dtype="float16", rope_scaling=_LINEAR),
    "mistral-7b-v0.1": _shape(32, 4096, 32, 8, 14336, 32000, 32768, 1e4, model_type="mistral", sliding_window=4096),
    "qwen2.5-0.5b": _shape(24, 896, 14, 2, 4864, 151936, 32768, 1e6, model_type="qwen2", **_TIED),
    "qwen3-0.6b": _shape(28, 1024, 16, 8, 3072, 151936, 40960, 1e6, model_type="qwen3", head_dim=128, **_TIED),
    "phi-3-mini-4k": _shape(32, 3072, 32, 32, 8192, 32064, 4096, 1e4, model_type="phi3", sliding_window=2047),
    "phi-4-mini": _shape(32, 3072, 24, 8, 8192, 200064, 131072, 1e4, **_PHI4_MINI, **_TIED),
    "smollm3-3b": _shape(36, 2048, 16, 4, 11008, 128256, 65536, 5e6, model_type="smollm3", **_TIED),
    "granite-3.3-2b": _shape(40, 2048, 32, 8, 8192, 49159, 131072, 1e7, **_GRANITE, **_TIED),
    "yi-6b": _shape(32, 4096, 32, 4, 11008, 64000, 4096, 5e6),
    "deepseek-coder-1.3b": _shape(24, 2048, 16, 16, 5504, 32256, 16384, 1e5, rope_scaling=_LINEAR),
}
