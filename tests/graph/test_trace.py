import json
from collections import Counter

import onnx
import onnx_ir as ir
import pytest
import torch

import llama_export
from llama_export.artifact.manifest import MODEL, TRACED, WEIGHTS, read_manifest
from llama_export.backends.ort.cpu import CpuBackend
from llama_export.graph.lowering import TABLES, lower
from llama_export.graph.trace import ROPE_TABLES, trace
from llama_export.sizing import parameters
from llama_export.targets import TARGETS
from llama_ops.definitions import DOMAIN
from llama_torch.checkpoint import read_config
from tests.checkpoints import write_tiny
from tests.graph.stepping import assert_steps_match
from tests.model.cases import PUBLISHED, slow_but


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    oracle = write_tiny(folder / "checkpoint", tie_word_embeddings=True)
    return llama_export.export(folder / "checkpoint", folder / "artifact", "cpu", max_context=64, max_batch=2), oracle


def test_the_traced_graph_keeps_our_ops_whole(exported):
    model = onnx.load(exported[0] / TRACED, load_external_data=False)
    ours = Counter(node.op_type for node in model.graph.node if node.domain == DOMAIN)
    assert ours == {"Embedding": 1, "RMSNorm": 5, "RoPE": 4, "CachedAttention": 2, "SwiGLU": 2, "Linear": 9}


def test_the_traced_graph_runs_by_its_own_function_definitions(exported):
    folder, oracle = exported
    onnx.checker.check_model(folder / TRACED, full_check=True)
    assert_steps_match(CpuBackend(folder, read_manifest(folder), graph=TRACED), oracle)


def test_both_graphs_and_a_tied_head_share_one_copy_of_the_weights(exported):
    folder, oracle = exported
    traced, lowered = (
        {name: (value.const_value.location, value.const_value.offset) for name, value in graph.initializers.items()}
        for graph in (ir.load(folder / name).graph for name in (TRACED, MODEL))
    )
    assert traced == lowered
    assert {location for location, _ in traced.values()} == {WEIGHTS}
    assert "head.logits.weight" not in traced
    assert (folder / WEIGHTS).stat().st_size < 4 * oracle.num_parameters() + 4096 * len(traced)


def test_a_graph_holds_no_path_of_the_machine_that_made_it(exported):
    assert all(b".py" not in (exported[0] / name).read_bytes() for name in (TRACED, MODEL))


@pytest.mark.parametrize("name", slow_but(PUBLISHED, "llama-1-7b", "llama-3.2-1b", "llama-3.1-8b"))
def test_published_shapes_trace_and_lower_without_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    config = read_config(str(tmp_path))
    traced = trace(config, torch.bfloat16, 2048)
    for target, attention in [("tensorrt", "Attention"), ("cuda", "GroupQueryAttention")]:
        graph = lower(traced, TABLES[TARGETS[target].lowering]).graph
        assert sum(node.op_type == attention for node in graph) == config.layers
        assert not any(node.domain == DOMAIN for node in graph)
        weights = [value for key, value in graph.initializers.items() if key not in ROPE_TABLES]
        assert all(value.const_value is None for value in weights)
        assert sum(torch.Size(value.shape.numpy()).numel() for value in weights) == parameters(config)
