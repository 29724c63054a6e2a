"""Replacing our ops by what a target runs, or by ONNX functions that define them."""

import onnx_ir as ir

from llama_export.graph import engine_attention, fused
from llama_export.graph.quantized import gathered_embedding
from llama_export.graph.rewrite import Table, as_sequence, attributes, make_model, replay
from llama_ops.builder import Builder
from llama_ops.definitions import DEFINITIONS, DOMAIN, DOMAIN_VERSION, OPSET

TABLES: dict[str, Table] = {
    "engine": {**DEFINITIONS, "CachedAttention": engine_attention.cached_attention},
    "portable": {**DEFINITIONS, "QuantizedEmbedding": gathered_embedding},
    "fused": fused.FUSED,
}


def lower(traced: ir.Model, table: Table) -> ir.Model:
    """A new model, sharing the weights of `traced`, with each of our ops replaced by its row of `table`."""
    graph = traced.graph
    inputs = {value: ir.val(value.name, type=value.type, shape=value.shape) for value in graph.inputs}
    weights = {
        value: ir.val(name, type=value.type, shape=value.shape, const_value=value.const_value)
        for name, value in graph.initializers.items()
    }
    op = Builder()
    outputs = replay(op, graph, inputs | weights, table)
    return make_model(op, list(inputs.values()), outputs, weights.values())


def define_functions(traced: ir.Model) -> None:
    """Give each of our ops its standard definition as a function, so that any ONNX runtime can run the traced graph.

    Attributes shape the definitions, so each combination in use is an overload of its own.
    """
    for node in traced.graph:
        if node.domain != DOMAIN:
            continue
        settings = attributes(node)
        given = [index for index, value in enumerate(node.inputs) if value is not None]
        node.overload = "_".join(
            [f"inputs{''.join(map(str, given))}", *(f"{key}{value}" for key, value in settings.items())]
        )
        if node.op_identifier() not in traced.functions:
            op = Builder()
            op.scope = node.op_type
            inputs = [ir.Value(name=f"input_{index}") for index in range(len(node.inputs))]
            arguments = [value if index in given else None for index, value in enumerate(inputs)]
            outputs = as_sequence(DEFINITIONS[node.op_type](op, *arguments, **settings))
            opsets = {each.domain: DOMAIN_VERSION for each in op.nodes} | {"": OPSET}
            traced.opset_imports.update(opsets)
            body = ir.Graph(inputs, outputs, nodes=op.nodes, opset_imports=opsets)
            declared = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
            traced.functions[node.op_identifier()] = ir.Function(
                DOMAIN, node.op_type, node.overload, graph=body, attributes=declared
            )
