"""Widening a bf16 graph to fp32, since ONNX Runtime's CPU provider cannot compute in bf16."""

import onnx_ir as ir

_NARROW, _WIDE = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def widened(model: ir.Model) -> bytes:
    """The same graph with fp32 in place of bf16. Its weights stay in their file, each behind a Cast."""
    graph = model.graph
    for node in graph:
        if node.op_type == "Cast" and node.attributes.get_int("to") == _NARROW:
            node.attributes["to"] = ir.AttrInt64("to", _WIDE)
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.dtype == _NARROW:
            value.type = ir.TensorType(_WIDE)
    for name, weight in graph.initializers.items():
        if weight.dtype == _NARROW:
            cast = ir.node("Cast", [None], {"to": _WIDE}, outputs=[ir.val(f"{name}.wide")], name=f"{name}/Cast")
            weight.replace_all_uses_with(cast.outputs[0])
            cast.replace_input_with(0, weight)
            graph.insert_before(graph[0], cast)
    return ir.to_proto(model).SerializeToString()
