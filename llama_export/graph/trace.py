"""Tracing the decoder to ONNX on the meta device: each distinct part once, then one copy for each layer."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from onnxscript.optimizer import fold_constants
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from llama_export.artifact import contract
from llama_export.graph.rewrite import make_model, replay
from llama_ops.builder import Builder
from llama_ops.definitions import OPSET
from llama_ops.traced import TRANSLATIONS, TracedOps
from llama_torch.config import EMBED, Config
from llama_torch.decoder import Block, Head, Step, embedding_of, stored_name

ROPE_TABLES = ("rope.cos", "rope.sin")

_Kind = tuple[int, bool]  # what tells blocks apart: the sliding window, and whether there is RoPE


def trace(config: Config, dtype: torch.dtype, capacity: int) -> ir.Model:
    """The whole model with our ops as single nodes. Its initializers have names and shapes but no values yet."""
    embedding, blocks, head = _trace_parts(config, dtype, capacity)
    element = from_torch_dtype(dtype)
    op = Builder()
    weights = {name: ir.val(name, element, [capacity, config.head_dim // 2]) for name in ROPE_TABLES}

    def call(part: str, graph: ir.Graph, *arguments: ir.Value) -> list[ir.Value]:
        op.scope = part
        values = dict(zip(graph.inputs, arguments, strict=True))
        for local, value in sorted(graph.initializers.items()):  # they come in an order that varies from run to run
            name = stored_name(config, f"{part}.{local.split('.', 2)[2]}")  # from "parts.1.attention.qkv.weight"
            values[value] = weights.setdefault(name, ir.val(name, element, value.shape))
        return replay(op, graph, values)

    inputs = [ir.val(name, ir.DataType.INT64, shape) for name, shape in contract.STEP_INPUTS.items()]
    if config.state_size:
        inputs.append(ir.val(contract.STATES, ir.DataType.FLOAT, ["batch", "tokens", config.state_size]))
    token_ids, positions, key_positions, logit_rows, *states = inputs
    step = [positions, key_positions, *weights.values()]
    cache_shape: list[int | str] = ["batch", *contract.cache_shape(config, 1, capacity)[1:]]
    cache = [ir.val(name, element, cache_shape) for name, _ in contract.cache_names(config)]
    updated: list[ir.Value] = []

    (x,) = call("embedding", embedding, token_ids, *states)
    for layer in range(config.layers):
        x, *pair = call(f"layers.{layer}", blocks[_kind(config, layer)], x, *step, *cache[2 * layer : 2 * layer + 2])
        updated += pair
    (logits,) = call("head", head, x, logit_rows)
    next_tokens = op("ArgMax", logits, axis=-1, keepdims=0)
    final_norm = next(node for node in reversed(op.nodes) if node.op_type == "RMSNorm")
    hidden = op("Cast", final_norm.outputs[0], to=ir.DataType.FLOAT)

    if config.task != EMBED:
        _declare(logits, contract.LOGITS, ir.DataType.FLOAT, ["batch", "rows", config.output_size])
        _declare(next_tokens, contract.NEXT_TOKENS, ir.DataType.INT64, ["batch", "rows"])
    _declare(hidden, contract.HIDDEN, ir.DataType.FLOAT, ["batch", "rows", config.hidden_size])
    for value, (_, name) in zip(updated, contract.cache_names(config), strict=True):
        _declare(value, name, element, cache_shape)
    choices = [] if config.task == EMBED else [logits, next_tokens]
    return make_model(op, inputs + cache, [*choices, *updated, hidden], weights.values())


def _kind(config: Config, layer: int) -> _Kind:
    return config.window(layer), config.rotates(layer)


def _declare(value: ir.Value, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> None:
    value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)


class _SideBySide(nn.Module):
    """Unconnected parts as one module, since the exporter's cost is for each call, not for each node."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, arguments: list[tuple[Any, ...]]) -> list[Any]:
        return [part(*inputs) for part, inputs in zip(self.parts, arguments, strict=True)]


@lru_cache(maxsize=32)
def _trace_parts(config: Config, dtype: torch.dtype, capacity: int) -> tuple[ir.Graph, dict[_Kind, ir.Graph], ir.Graph]:
    """The graphs of the embedding, of one block of each kind, and of the head."""

    def ints(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int64, device="meta")

    def floats(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def block_arguments() -> tuple[Any, ...]:
        step = Step(ints(2, 3), ints(5), *(floats(capacity, config.head_dim // 2) for _ in ROPE_TABLES))
        return (
            floats(2, 3, config.hidden_size),
            step,
            *(floats(*contract.cache_shape(config, 2, capacity)) for _ in "kv"),
        )

    ops = TracedOps()
    kinds = sorted({_kind(config, layer) for layer in range(config.layers)})
    first, both = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    block_shapes = (both, Step._make([both, first, None, None]), first, first)
    states = [floats(2, 3, config.state_size).float()] if config.state_size else []
    parts, arguments, shapes, output_counts = zip(
        (embedding_of(ops, config), (ints(2, 3), *states), (both,) * (1 + len(states)), 1),
        *((Block(ops, config, *kind), block_arguments(), block_shapes, 3) for kind in kinds),
        (Head(ops, config), (floats(2, 3, config.hidden_size), ints(4)), (both, first), 1),
        strict=True,
    )
    whole = _export(_SideBySide(parts).to(dtype).eval(), list(arguments), list(shapes))
    inputs, outputs = iter(whole.inputs), iter(whole.outputs)
    embedding, *blocks, head = (
        ir.convenience.extract(whole, list(islice(inputs, len(tree_leaves(example)))), list(islice(outputs, count)))
        for example, count in zip(arguments, output_counts, strict=True)
    )
    return embedding, dict(zip(kinds, blocks, strict=True)), head


def _export(module: nn.Module, arguments: list[Any], shapes: list[Any]) -> ir.Graph:
    with _quiet():
        program = torch.onnx.export(
            module,
            (arguments,),
            dynamic_shapes=(shapes,),
            custom_translation_table=TRANSLATIONS,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    for weight in program.model.graph.initializers.values():
        weight.const_value = None  # a meta tensor, which constant folding would try to read
    fold_constants(program.model)
    return program.model.graph


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals and about torchvision being absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
