"""A traced graph as a program. The graph says what the model is; this knows only single nodes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np

from llama_export.artifact import contract
from llama_export.backends.compiled.program import Program, Value
from llama_export.backends.compiled.traced_graph import Node, TracedGraph
from llama_export.backends.host import Arena
from llama_ops.cpu_kernels.packing import Panels, blocked_panels, plain_panels, signed_panels
from llama_ops.layouts import PACKED
from llama_torch.errors import Error

_MATRIX_READERS = ("Embedding", "Linear", "QuantizedEmbedding", "QuantizedLinear")
_VIEWS = ("Split", "Reshape", "Cast")  # their results share the memory of their first input


def pack_matrices(graph: TracedGraph, origin: str, panel: int, threads: int) -> dict[str, Panels]:
    """Each matrix by the name of its values or codes. A tied head is packed once. `origin` is the checkpoint's type."""
    allocate = Arena().zeros

    def pack(node: Node) -> Panels:
        stored, settings = [graph.tensors.get(name) for name in [*node.inputs[1:], "", ""]], node.attributes
        first, scales, zeros = stored[:3]
        assert first
        if "bits" not in settings:
            return plain_panels(first, origin, panel, allocate)
        assert scales
        if settings["layout"] == PACKED:
            return blocked_panels(first, scales, zeros, settings["bits"], panel, allocate)
        if (settings["bits"], settings["block"], zeros) != (8, settings["width"], None):
            raise _unknown(node)
        return signed_panels(first, scales, panel, allocate)

    readers = {node.inputs[1]: node for node in graph.nodes if node.op_type in _MATRIX_READERS}
    pool = ThreadPoolExecutor(threads)
    try:
        return dict(zip(readers, pool.map(pack, readers.values()), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def narrowed_matrices(graph: TracedGraph, origin: str) -> set[str]:
    """Those that `pack_matrices` holds in 16 bits, going by their first rows."""
    names = {
        node.inputs[1] for node in graph.nodes if node.op_type in _MATRIX_READERS and "bits" not in node.attributes
    }
    return {name for name in names if plain_panels(graph.tensors[name][:1], origin, 1).data.itemsize == 2}


def cache_type(graph: TracedGraph) -> type[np.floating]:
    """Beside inputs that are rounded to 8 bits, a cache in 16 adds no error that shows."""
    return np.float16 if any(node.attributes.get("input_bits") for node in graph.nodes) else np.float32


def lower(
    graph: TracedGraph,
    program: Program,
    matrices: dict[str, Panels],
    inputs: Mapping[str, np.ndarray | Value],
    kept: Sequence[str],
) -> list[Value]:
    """Append the graph to `program`, and return the values named in `kept`. A cache goes by the name of its K."""
    values: dict[str, Any] = {name: None for name in graph.tensors if name.endswith((".scales", ".zeros"))}  # packed
    values |= {contract.LOGIT_ROWS: contract.LOGIT_ROWS, **inputs, **matrices}
    nodes = _on_activations(graph, values, kept)
    owners: dict[str, str] = {}  # for each view, the value whose memory it shares
    for node in nodes:
        if node.op_type in _VIEWS:
            owners |= dict.fromkeys(node.outputs, owners.get(node.inputs[0], node.inputs[0]))
    last_readers = {owners.get(name, name): node for node in nodes for name in node.inputs}
    for name in kept:
        last_readers.pop(owners.get(name, name), None)

    for node in nodes:
        if node.op_type not in _LOWERINGS:
            raise _unknown(node)
        values |= {name: graph.tensors[name][:] for name in node.inputs if name in graph.tensors and name not in values}
        program.op = node.name
        try:
            results = _LOWERINGS[node.op_type](program, *map(values.get, node.inputs), **node.attributes)
        except NotImplementedError:
            raise _unknown(node) from None
        values |= zip(node.outputs, results if isinstance(results, list) else [results], strict=False)
        for name in {owners.get(name, name) for name in node.inputs}:
            if last_readers.get(name) is node and isinstance(values.get(name), Value):
                program.release(values[name])
    return [values[name] for name in kept]


def _on_activations(graph: TracedGraph, values: dict[str, Any], results: Sequence[str]) -> list[Node]:
    """The nodes that lead from the tokens to the `results`. Of the others, constants go into `values`."""
    needed, nodes = set(results), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs[:1] if node.op_type == "Reshape" else node.inputs)
            if node.op_type == "Constant":
                [value] = node.attributes.values()
                values[node.outputs[0]] = value
            else:
                nodes.append(node)
    return nodes[::-1]


def _unknown(node: Node) -> Error:
    return Error(f"Our CPU kernels cannot run {node.name}, a {node.op_type}. Use --backend onnxruntime.")


def _linear(program: Program, x: Value, weight: Panels, bias: np.ndarray | None = None, input_bits: int = 0) -> Value:
    y = program.linear(x, weight, input_bits)
    if bias is None:
        return y
    biased = program.add(y, bias)
    program.release(y)
    return biased


def _quantized_linear(program: Program, x: Value, weight: Panels, *parts: Any, input_bits: int, **_: Any) -> Value:
    return _linear(program, x, weight, parts[2] if len(parts) > 2 else None, input_bits)


def _attention(program: Program, q: Value, k: Value, v: Value, pages: np.ndarray, *_: Any, **sizes: int) -> Value:
    return program.cached_attention(q, k, v, pages, sizes["head_dim"], sizes["window"])


def _split(_: Program, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    starts = accumulate(map(int, sizes), initial=0)
    return [x.columns(start, int(size)) for start, size in zip(starts, sizes, strict=False)]


def _gather(program: Program, x: Value, indices: Any, axis: int) -> Value:
    return program.take_wanted(x) if indices is contract.LOGIT_ROWS else program.take_columns(x, indices)


def _rotation(program: Program, x: Value, matrix: np.ndarray) -> Value:
    """The only product with a small matrix is a quantized weight's rotation."""
    index = np.arange(len(matrix))
    if not np.allclose(matrix * np.sqrt(len(matrix)), (-1.0) ** np.bitwise_count(index & index[:, None])):
        raise NotImplementedError
    return program.hadamard(x, len(matrix))


# Tensors are rows of floats, whatever their shape in the graph, and a kernel that works on runs of them knows its size.
_LOWERINGS: dict[str, Callable[..., Value | list[Value]]] = {
    "Embedding": lambda program, _, table: program.embedding(table),
    "QuantizedEmbedding": lambda program, _, table, *__, **___: program.embedding(table),
    "Linear": _linear,
    "QuantizedLinear": _quantized_linear,
    "RMSNorm": Program.rms_norm,
    "RoPE": lambda program, x, cos, sin, *_, **__: program.rope(x, cos, sin),
    "CachedAttention": _attention,
    "Scale": lambda program, x, factor: program.multiply(x, np.full(x.width, factor, np.float32)),
    "SwiGLU": Program.swiglu,
    "Add": Program.add,
    "Mul": Program.multiply,
    "Gather": _gather,
    "MatMul": _rotation,
    "Split": _split,
    "Reshape": lambda _, x, *__, **___: x,
    "Cast": lambda _, x, **__: x,  # every float is fp32 already, and every integer int64
}
