"""Each operator in standard ONNX (opset 24), in the form that TensorRT compiles correctly.

The signatures mirror `reference.Ops`: tensors are the node's inputs, and keywords its attributes.
"""

from collections.abc import Callable, Sequence

from onnx_ir import DataType, Value

from llama_ops.builder import Builder
from llama_ops.quantized_definitions import quantized_embedding, quantized_linear, with_bias

DOMAIN = "llama_export"
DOMAIN_VERSION = 1
OPSET = 24
COLLECTIVE, COLLECTIVE_DOMAIN = "DistCollective", "trt"  # TensorRT's own operator, since ONNX has no collectives

Definition = Callable[..., Value | Sequence[Value]]


def embedding(op: Builder, token_ids: Value, table: Value) -> Value:
    return op("Gather", table, token_ids)


def linear(op: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return with_bias(op, op("MatMul", x, op("Transpose", weight, perm=[1, 0])), bias)


def rms_norm(op: Builder, x: Value, weight: Value, *, epsilon: float) -> Value:
    return op("RMSNormalization", x, weight, axis=-1, epsilon=epsilon, stash_type=1)


def rope(op: Builder, x: Value, cos: Value, sin: Value, positions: Value, *, heads: int) -> Value:
    return op("RotaryEmbedding", x, cos, sin, positions, num_heads=heads)


def by_head(op: Builder, x: Value, heads: int, head_dim: int) -> Value:
    return op("Transpose", op("Reshape", x, op.constant([0, 0, heads, head_dim])), perm=[0, 2, 1, 3])


def by_token(op: Builder, x: Value, width: int) -> Value:
    return op("Reshape", op("Transpose", x, perm=[0, 2, 1, 3]), op.constant([0, 0, width]))


def updated(op: Builder, cache: Value, new: Value, positions: Value, heads: int, head_dim: int) -> Value:
    lengths = op("Gather", positions, op.constant(0), axis=1)
    return op("TensorScatter", cache, by_head(op, new, heads, head_dim), lengths, axis=-2, mode="linear")


def first_rows(op: Builder, cache: Value, key_positions: Value) -> Value:
    return op("Slice", cache, op.constant([0]), op("Shape", key_positions), op.constant([2]))


def visible_keys(op: Builder, positions: Value, key_positions: Value, window: int) -> Value:
    """The mask, [B, 1, S, L]."""
    query_positions = op("Unsqueeze", positions, op.constant([1, 3]))
    visible = op("LessOrEqual", key_positions, query_positions)
    if window:
        visible = op("And", visible, op("Greater", key_positions, op("Sub", query_positions, op.constant(window))))
    return visible


def cached_attention(
    op: Builder,
    q: Value,
    k: Value,
    v: Value,
    k_cache: Value,
    v_cache: Value,
    positions: Value,
    key_positions: Value,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int,
) -> Sequence[Value]:
    """The mask is explicit because TensorRT drops `nonpad_kv_seqlen`, and aligns `is_causal` to the first key."""
    k_cache = updated(op, k_cache, k, positions, kv_heads, head_dim)
    v_cache = updated(op, v_cache, v, positions, kv_heads, head_dim)
    mask = visible_keys(op, positions, key_positions, window)
    q = by_head(op, q, heads, head_dim)
    y = op("Attention", q, first_rows(op, k_cache, key_positions), first_rows(op, v_cache, key_positions), mask)
    return by_token(op, y, heads * head_dim), k_cache, v_cache


def scale(op: Builder, x: Value, *, factor: float) -> Value:
    return op("CastLike", op("Mul", op("Cast", x, to=DataType.FLOAT), op.constant(factor, "float32")), x)


def halves(op: Builder, x: Value) -> Sequence[Value]:
    return op.node("Split", [x], {"axis": -1, "num_outputs": 2}, 2)


def swiglu(op: Builder, gate_up: Value, *, activation: str) -> Value:
    """In fp32, or TensorRT fuses it into the product for one profile alone and stores that weight twice."""
    gate, up = halves(op, op("Cast", gate_up, to=DataType.FLOAT))
    activations = {
        "silu": lambda: op("Mul", gate, op("Sigmoid", gate)),
        "gelu": lambda: op("Gelu", gate),
        "gelu_tanh": lambda: op("Gelu", gate, approximate="tanh"),
        "relu": lambda: op("Relu", gate),
    }
    return op("CastLike", op("Mul", activations[activation](), up), gate_up)


def collective_attributes(operation: str, ranks: int) -> dict[str, int | str]:
    """No root and a group of size 0 mean that every rank takes part alike."""
    reduction = "sum" if operation == "all_reduce" else "none"
    return {"collective_operation": operation, "reduce_op": reduction, "root": -1, "group_size": 0, "nb_rank": ranks}


def _collective(op: Builder, x: Value, operation: str, ranks: int) -> Value:
    return op.node(COLLECTIVE, [x], collective_attributes(operation, ranks), 1, COLLECTIVE_DOMAIN)[0]


def all_reduce(op: Builder, x: Value, *, ranks: int) -> Value:
    return _collective(op, x, "all_reduce", ranks)


def all_gather(op: Builder, x: Value, *, ranks: int, size: int) -> Value:
    """TensorRT joins along the first axis, so the ranks get one of their own."""
    by_rank = _collective(op, op("Unsqueeze", x, op.constant([0])), "all_gather", ranks)
    padded = op("Reshape", op("Transpose", by_rank, perm=[1, 2, 0, 3]), op.constant([0, 0, -1]))
    return op("Slice", padded, op.constant([0]), op.constant([size]), op.constant([2]))


DEFINITIONS: dict[str, Definition] = {
    "Embedding": embedding,
    "Linear": linear,
    "RMSNorm": rms_norm,
    "RoPE": rope,
    "CachedAttention": cached_attention,
    "Scale": scale,
    "SwiGLU": swiglu,
    "AllReduce": all_reduce,
    "AllGather": all_gather,
    "QuantizedEmbedding": quantized_embedding,
    "QuantizedLinear": quantized_linear,
}
