"""The architectures that every target is held to: tiny variants to run, and published shapes to trace."""

import pytest
from hypothesis import strategies as st

from benchmarks.published import PUBLISHED as PUBLISHED


def rope(kind, theta=10_000.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


# The original lengths are short, so that scaling shows within a few dozen tokens.
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
ALTERNATING = ["sliding_attention", "full_attention"]
MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 6,
}


def longrope(pairs, original=256, **parameters):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.3, 2.0))
    scaling = rope("longrope", short_factor=short, long_factor=long, **parameters)
    return {"original_max_position_embeddings": original, **scaling}


# name: (family, overrides), for `tests.checkpoints.write_tiny`
VARIANTS = {
    "llama-multi-head": ("llama", {"num_key_value_heads": 4}),
    "llama-multi-query-tied": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama-head-dim": ("llama", {"hidden_size": 32, "head_dim": 16}),
    "llama-odd-vocabulary-gelu": ("llama", {"vocab_size": 301, "hidden_act": "gelu", **rope("default", 1e6)}),
    "rope-linear": ("llama", rope("linear", factor=4.0)),
    "rope-dynamic": ("llama", rope("dynamic", factor=2.0)),
    "rope-llama3": ("llama", rope("llama3", 5e5, factor=8.0, **LLAMA3)),
    "rope-yarn": ("qwen2", rope("yarn", **YARN)),
    "mistral-window": ("mistral", {"sliding_window": 4}),
    "ministral-alternating": ("ministral", {"sliding_window": 4, "layer_types": ALTERNATING, "head_dim": 16}),
    "qwen2-late-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "phi3-window": ("phi3", {"sliding_window": 7}),
    "phi4-partial-longrope": ("phi3", {"hidden_size": 128, **longrope(12, partial_rotary_factor=0.75)}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": True}),
    "granite": ("granite", {**MULTIPLIERS, "tie_word_embeddings": True}),
}

_FACTORS = st.sampled_from([1.5, 4.0, 32.0])
_THETAS = st.sampled_from([1e3, 1e4, 5e5])
_YARN_OPTIONS = {
    "beta_fast": st.sampled_from([8.0, 32.0]),
    "beta_slow": st.sampled_from([1.0, 2.0]),
    "attention_factor": st.just(0.9),
    "mscale": st.just(0.7),
    "mscale_all_dim": st.just(1.2),
    "truncate": st.booleans(),
}
ROPES = st.one_of(
    st.builds(rope, st.just("default"), _THETAS),
    st.builds(rope, st.sampled_from(["linear", "dynamic"]), _THETAS, factor=_FACTORS),
    st.builds(lambda theta, factor: rope("llama3", theta, factor=factor, **LLAMA3), _THETAS, _FACTORS),
    st.builds(
        lambda theta, options: rope("yarn", theta, **YARN, **options),
        _THETAS,
        st.fixed_dictionaries({}, optional=_YARN_OPTIONS),
    ),
)


@st.composite
def variants(draw):
    """A further (family, overrides), with a vocabulary of 256 or more."""
    family = draw(st.sampled_from(["llama", "mistral", "qwen2", "qwen3"]))
    kv_heads, group, layers = (draw(st.integers(1, 3)) for _ in range(3))
    window = draw(st.none() | st.integers(2, 9))
    overrides = {
        "vocab_size": draw(st.sampled_from([256, 259])),
        "hidden_size": kv_heads * group * draw(st.sampled_from([16, 24])),
        "intermediate_size": draw(st.sampled_from([40, 96])),
        "num_hidden_layers": layers,
        "num_attention_heads": kv_heads * group,
        "num_key_value_heads": kv_heads,
        "head_dim": draw(st.sampled_from([16, 32])),
        "hidden_act": draw(st.sampled_from(["silu", "gelu", "gelu_pytorch_tanh", "relu"])),
        "rms_norm_eps": draw(st.sampled_from([1e-6, 1e-2])),
        "tie_word_embeddings": draw(st.booleans()),
        **draw(ROPES),
    }
    if family in ("llama", "qwen3"):
        overrides["attention_bias"] = draw(st.booleans())
    if family == "llama":
        overrides["mlp_bias"] = draw(st.booleans())
    else:
        overrides["sliding_window"] = window
    if family.startswith("qwen"):
        overrides |= {"use_sliding_window": draw(st.booleans()), "max_window_layers": draw(st.integers(0, layers))}
    return family, overrides


def slow_but(names, *quick):
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
