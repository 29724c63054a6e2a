"""The fused graph behind the inputs and outputs that other runtimes expect.

They pad a batch, GenAI on the right and the others on the left, and the fused attention takes no mask. So the graph
moves each row's real tokens to its front, keeps the cache without gaps, and moves the results back.
"""

from pathlib import Path

import onnx_ir as ir
from onnx_ir import Value

from llama_export.artifact import contract
from llama_export.artifact.manifest import TRACED
from llama_export.graph.fused import FUSED
from llama_export.graph.quantized import MICROSOFT
from llama_export.graph.rewrite import make_model, replay
from llama_ops.builder import Builder
from llama_torch.config import Config

GRAPH, DATA = "onnx/model.onnx", "onnx/model.onnx_data"  # where transformers.js looks
INPUT_IDS, MASK, POSITION_IDS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
PAST, PRESENT = "past_key_values.%d.", "present.%d."

_BATCH, _NEW, _HELD, _TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
_END = 2**63 - 1


def cache_names(pattern: str, config: Config) -> list[str]:
    return [pattern % layer + kind for layer in range(config.layers) for kind in ("key", "value")]


def packaged_graph(artifact: Path, config: Config) -> ir.Model:
    """Its weights lie in `DATA` as they do in the artifact's file."""
    traced = ir.load(artifact / TRACED).graph
    ours = {str(value.name): value for value in traced.inputs}
    _pick_rows_by_sequence(ours[contract.LOGIT_ROWS])
    caches = [ours[name] for name, _ in contract.cache_names(config)]

    def cache_shape(length: str) -> ir.Shape:
        return ir.Shape([_BATCH, config.kv_heads, length, config.head_dim])

    # The positions follow from the mask, but callers expect to feed them.
    lengths = {INPUT_IDS: _NEW, MASK: _TOTAL, POSITION_IDS: _NEW}
    token_ids, mask, _ = inputs = [ir.val(name, ir.DataType.INT64, [_BATCH, axis]) for name, axis in lengths.items()]
    past = [ir.val(name, caches[0].dtype, cache_shape(_HELD)) for name in cache_names(PAST, config)]
    weights = {value: _relocated(value) for value in traced.initializers.values()}

    op = Builder()
    op.scope = "padding"
    step = {ours[name]: value for name, value in _unpadded(op, token_ids, mask).items()}
    results = replay(op, traced, step | dict(zip(caches, past, strict=True)) | weights, FUSED)
    by_name = {value.name: value for value in results}
    logits, present = by_name[contract.LOGITS], [by_name[name] for _, name in contract.cache_names(config)]
    logits.name, logits.shape = LOGITS, ir.Shape([_BATCH, _NEW, config.vocab_size])
    for value, name in zip(present, cache_names(PRESENT, config), strict=True):
        value.name, value.shape = name, cache_shape(_TOTAL)
    model = make_model(op, inputs + past, [logits, *present], weights.values())
    if past[0].dtype == ir.DataType.FLOAT:  # in 16 bits, the fused kernel's sum of squares may overflow
        _fuse_residuals(model.graph)
    return model


def _unpadded(op: Builder, token_ids: Value, mask: Value) -> dict[str, Value]:
    """Our graph's inputs. Padding goes after the real tokens, which cannot see it, and the next step overwrites it."""
    zero, one, last_axis = op.constant(0), op.constant(1), op.constant([1])

    def columns(x: Value, start: Value, end: int = _END) -> Value:
        return op("Slice", x, start, op.constant([end]), last_axis)

    count = op("Shape", token_ids, start=1)
    index = op("Range", zero, op("Squeeze", count), one)  # [S]
    real, so_far = (columns(each, op("Neg", count)) for each in (mask, op("CumSum", mask, one)))  # [B, S]
    held = columns(op("Sub", so_far, real), op.constant([0]), 1)  # [B, 1]: the real tokens in the cache
    rank = op("Sub", so_far, held)  # the real tokens of this step, up to and with each column
    behind = op("Add", columns(rank, op.constant([-1])), op("Sub", index, rank))
    places = op("Where", op("Cast", real, to=ir.DataType.BOOL), op("Sub", rank, one), behind)
    return {
        contract.INPUT_IDS: op("ScatterElements", token_ids, places, token_ids, axis=1),
        contract.POSITIONS: op("Add", held, index),
        contract.KEY_POSITIONS: op("Gather", mask, zero),  # the fused attention reads only its length
        contract.LOGIT_ROWS: op("Unsqueeze", places, op.constant([2])),
    }


def _pick_rows_by_sequence(logit_rows: Value) -> None:
    """The head picks the same rows [R] of every sequence. Make it take each sequence's own, as [B, R, 1]."""
    (node,) = logit_rows.consumers()
    while node.op_type != "Gather":
        (node,) = node.outputs[0].consumers()
    node.op_type = "GatherND"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("batch_dims", 1))
    node.replace_input_with(1, logit_rows)


def _fuse_residuals(graph: ir.Graph) -> None:
    """One node for each residual sum and the norm that follows it. The sum is its fourth output."""
    for norm in list(graph):
        x = norm.inputs[0] if norm.op_type == "RMSNormalization" else None
        if x and (add := x.producer()) and add.op_type == "Add":
            inputs, settings = [*add.inputs, norm.inputs[1]], {"epsilon": norm.attributes["epsilon"]}
            fused = ir.node("SkipSimplifiedLayerNormalization", inputs, settings, domain=MICROSOFT, num_outputs=4)
            y, mean, deviation, total = fused.outputs
            ir.convenience.replace_nodes_and_values(graph, add, [add, norm], [fused], [*norm.outputs, x], [y, total])
            fused.name, mean.name, deviation.name = norm.name, "", ""


def _relocated(weight: Value) -> Value:
    old = weight.const_value
    assert isinstance(old, ir.ExternalTensor)
    new = ir.ExternalTensor(Path(DATA).name, old.offset, old.length, old.dtype, shape=old.shape, name=old.name)
    return ir.val(weight.name, type=weight.type, shape=weight.shape, const_value=new)
