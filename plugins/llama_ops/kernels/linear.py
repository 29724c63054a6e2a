"""Few-row matrix products, each with the norm before it and the operator after it in the same launch."""

from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from llama_ops.kernels.gemv import Product, multiply, multiply_pairs, plan
from llama_ops.kernels.launch import launch
from llama_ops.kernels.norm import NormLayer
from llama_ops.kernels.rope import rotate_and_store
from llama_ops.kernels.swiglu import activate
from llama_ops.quantized import Weight
from llama_ops.reference import Step


class LinearLayer(Protocol):
    weight: Weight
    bias: Tensor | None


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    p: Product, rows: tl.tensor, residual: tl.tensor, out: tl.tensor, SCALE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    features = tl.program_id(0) * p.features + tl.arange(0, p.features)
    y, tokens, live = multiply(p, rows, features, OVERLAP)
    places, live = tokens * p.w.outputs + features[None, :], live & (features[None, :] < p.w.outputs)
    if SCALE != 1:
        y *= SCALE
    if residual is not None:
        y += tl.load(residual + places, live, 0.0).to(tl.float32)
    tl.store(out + places, y, live)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    norm: NormLayer | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`residual + scale * (norm(x) @ weight.T + bias)`."""
    product, grid, options = plan(x, norm, weight, bias)
    out = x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype)
    launch(linear_kernel, grid, product, x.shape[:-1].numel(), residual, out, SCALE=scale, **options)
    return out


@triton.jit(do_not_specialize=["rows"])
def gated_kernel(p: Product, rows: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    gate, up, tokens, pair, live = multiply_pairs(p, rows, p.w.outputs // 2, OVERLAP)
    tl.store(out + tokens * (p.w.outputs // 2) + pair, activate(gate, ACTIVATION) * up, live)


def gated(x: Tensor, norm: NormLayer | None, gate_up: LinearLayer, activation: str) -> Tensor:
    """`swiglu(gate_up(norm(x)))`."""
    product, grid, options = plan(x, norm, gate_up.weight, gate_up.bias)
    out = x.new_empty(*x.shape[:-1], gate_up.weight.shape[0] // 2)
    launch(gated_kernel, grid, product, x.shape[:-1].numel(), out, ACTIVATION=activation, **options)
    return out


@triton.jit(do_not_specialize=["rows", "count"])
def qkv_kernel(
    p: Product,
    rows: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    count: tl.tensor,
    q: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CAPACITY: tl.constexpr,
    DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, second, tokens, pair, live = multiply_pairs(p, rows, DIM // 2, OVERLAP)
    head, index = pair // (DIM // 2), pair % (DIM // 2)
    rotate_and_store(
        first, second, tokens, head, index, live, cos, sin, positions, k_cache, v_cache, count, q,
        HEADS, KV_HEADS, CAPACITY, DIM,
    )  # fmt: skip


def project_and_cache(
    x: Tensor, norm: NormLayer | None, qkv: LinearLayer, step: Step, k_cache: Tensor, v_cache: Tensor, heads: int
) -> Tensor:
    """`rope.rope_and_cache` of `qkv(norm(x))`."""
    batch, count, _ = x.shape
    _, kv_heads, capacity, head_dim = k_cache.shape
    product, grid, options = plan(x, norm, qkv.weight, qkv.bias)
    q = x.new_empty(batch, count, heads * head_dim)
    arguments = (product, batch * count, step.cos, step.sin, step.positions, k_cache, v_cache, count, q)
    launch(qkv_kernel, grid, *arguments, HEADS=heads, KV_HEADS=kv_heads, CAPACITY=capacity, DIM=head_dim, **options)
    return q
