from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings

import llama_export
from llama_export.artifact.manifest import ENGINE, MODEL, read_manifest
from llama_export.backends.ort.cpu import CpuBackend
from llama_export.graph.lowering import lower
from llama_export.graph.trace import trace
from llama_ops.definitions import DEFINITIONS
from llama_torch.config import Config
from tests.checkpoints import load_oracle, oracle_logits, relative_error, tiny_model, write_tiny
from tests.graph.stepping import SEQUENCES, assert_steps_match
from tests.model.cases import VARIANTS, slow_but, variants


def exported(folder, target, dtype="fp32", max_context=64):
    artifact = llama_export.export(folder / "checkpoint", folder / target, target, dtype, None, max_context, 2)
    return CpuBackend(artifact, read_manifest(artifact))


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_matches_transformers_in_both_lowerings(tmp_path, name):
    family, overrides = VARIANTS[name]
    oracle = write_tiny(tmp_path / "checkpoint", family, dtype=torch.bfloat16, **overrides)
    assert_steps_match(exported(tmp_path, "cpu"), oracle)
    assert_steps_match(exported(tmp_path, "onnx"), oracle)
    onnx.checker.check_model(tmp_path / "onnx" / MODEL, full_check=True)


@pytest.mark.parametrize("name", slow_but(VARIANTS, "qwen2-late-window", "granite", "smollm3"))
def test_each_variant_builds_an_engine_whose_graph_matches_transformers(tmp_path, name):
    """That graph is widened. It stores its RoPE tables in bf16, so the oracle rounds its own."""
    family, overrides = VARIANTS[name]
    oracle = write_tiny(tmp_path / "checkpoint", family, dtype=torch.bfloat16, **overrides)
    backend = exported(tmp_path, "tensorrt", "bf16")
    gain = read_manifest(tmp_path / "tensorrt").config.attention_scale ** 0.5  # which our tables carry
    oracle.model.rotary_emb.register_forward_hook(
        lambda _, __, tables: [(table * gain).bfloat16().float() / gain for table in tables]
    )
    assert_steps_match(backend, oracle)
    assert (tmp_path / "tensorrt" / ENGINE).stat().st_size > 2 * oracle.num_parameters()


@settings(max_examples=8)
@given(variants())
def test_drawn_configs_match_transformers_in_both_lowerings(tmp_path_factory, variant):
    folder = tmp_path_factory.mktemp("drawn")
    oracle = write_tiny(folder / "checkpoint", variant[0], **variant[1])
    for target in ("cpu", "onnx"):
        assert_steps_match(exported(folder, target), oracle)


@pytest.mark.parametrize(
    ("head_dim", "present", "absent"),
    [(16, "GroupQueryAttention", "RotaryEmbedding"), (24, "RotaryEmbedding", "Attention"), (20, "Attention", "MatMul")],
)
def test_the_cpu_lowering_fuses_as_much_as_the_head_size_allows(tmp_path, head_dim, present, absent):
    oracle = write_tiny(tmp_path / "checkpoint", head_dim=head_dim)
    assert_steps_match(exported(tmp_path, "cpu"), oracle)
    counts = Counter(node.op_type for node in ir.load(tmp_path / "cpu" / MODEL).graph)
    assert counts[present] and not counts[absent]


def test_an_op_without_a_lowering_is_an_error():
    traced = trace(Config(256, 64, 128, 1, 4, 2, 16, 64), torch.float32, 64)
    with pytest.raises(NotImplementedError, match="RoPE"):
        lower(traced, {name: row for name, row in DEFINITIONS.items() if name != "RoPE"})


@pytest.mark.parametrize("target", ["onnx", "cuda"])
def test_the_norm_survives_a_huge_residual_channel_in_fp16(tmp_path, target):
    model = tiny_model()
    model.model.embed_tokens.weight[:, 5] = 3000
    model.save_pretrained(tmp_path / "checkpoint")
    assert_steps_match(exported(tmp_path, target, "fp16"), load_oracle(tmp_path / "checkpoint"), tolerance=1e-2)


def test_rope_angles_stay_exact_at_far_positions_in_16_bits(tmp_path):
    """Attention depends only on distances, so the same tokens give the same logits at either end of the context."""
    oracle = write_tiny(tmp_path / "checkpoint", "mistral", sliding_window=2, max_position_embeddings=8192)
    backend, tokens = exported(tmp_path, "onnx", "fp16", max_context=8192), SEQUENCES[:1, :8]
    far = backend.call(tokens, np.array([8192 - 8]), keep=4).logits[0]
    assert relative_error(far, oracle_logits(oracle, tokens[0])[-4:]) < 1e-2
