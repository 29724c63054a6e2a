from collections import Counter
from importlib.util import find_spec

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import llama_export
from llama_export.artifact import contract
from llama_export.graph.lowering import lower
from llama_export.graph.plugins import PLUGIN_DOMAIN, PLUGINS
from llama_export.graph.trace import ROPE_TABLES, trace
from llama_ops.reference import Ops
from llama_torch.config import Config
from llama_torch.decoder import weight_shapes
from llama_torch.rope import rope_tables
from llama_torch.streamed import eager_logits
from tests.checkpoints import relative_error

CONFIG = Config(32, 16, 16, 2, 4, 2, 8, 16, qk_norm=True, windows=(0, 3))


def twin(name, compute):
    """A plugin node as its kernel's PyTorch twin."""

    def run(_, *inputs, plugin_namespace, aot, **attributes):
        return (compute(*map(torch.tensor, inputs), **attributes).numpy(),)

    return type(name, (OpRun,), {"op_domain": PLUGIN_DOMAIN, "_run": run})


def attend(q, k_cache, v_cache, positions, heads, window):
    _, kv_heads, capacity, head_dim = k_cache.shape
    k, v = (cache[0, :, positions[0]].transpose(0, 1).flatten(1)[None] for cache in (k_cache, v_cache))
    keys = torch.arange(capacity)
    return Ops().cached_attention(q, k, v, k_cache, v_cache, positions, keys, heads, kv_heads, head_dim, window)[0]


def test_the_plugin_graph_computes_the_model():
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) / 2 for name, shape in weight_shapes(CONFIG).items()}
    weights |= zip(ROPE_TABLES, rope_tables(CONFIG, 16), strict=True)
    traced = trace(CONFIG, torch.float32, 16)
    for name, value in traced.graph.initializers.items():
        value.const_value = ir.tensor(weights[name].numpy(), name=name)
    model = lower(traced, PLUGINS)

    used = Counter(node.op_type for node in model.graph if node.domain == PLUGIN_DOMAIN)
    assert used == {"RMSNorm": 9, "RoPE": 4, "GroupedAttention": 2}
    assert not {"Attention", "RMSNormalization", "RotaryEmbedding"} & {node.op_type for node in model.graph}
    assert all(value.uses() for value in model.graph.inputs)
    assert {value.producer().op_type for value in model.graph.outputs[2:-1]} == {"TensorScatter"}

    twins = [twin("RMSNorm", Ops().rms_norm), twin("RoPE", Ops().rope), twin("GroupedAttention", attend)]
    evaluator = ReferenceEvaluator(ir.to_proto(model), new_ops=twins)
    tokens = torch.randint(32, (1, 8))
    expected = eager_logits(CONFIG, weights.get, tokens).numpy()
    cache = np.ones((4, *contract.cache_shape(CONFIG, 1, 16)), np.float32)
    for start, end in [(0, 7), (7, 8)]:
        step = [tokens.numpy()[:, start:end], np.arange(start, end)[None], np.arange(end), np.arange(end - start)]
        logits, _, *cache, _ = evaluator.run(None, dict(zip(evaluator.input_names, [*step, *cache], strict=True)))
        assert relative_error(logits, expected[:, start:end]) < 1e-5


@pytest.mark.skipif(find_spec("tensorrt") is not None, reason="the tensorrt package is installed")
def test_plugins_are_refused_with_only_tensorrt_rtx(tmp_path):
    with pytest.raises(llama_export.Error, match=r"tensorrt-rtx has no tensorrt\.plugin"):
        llama_export.export(tmp_path / "never read", tmp_path / "out", target="tensorrt", plugins=True)
    assert not list(tmp_path.iterdir())
