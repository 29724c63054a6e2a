"""RoPE with the cache write: from the output of the QKV product to rotated queries and new cache rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from llama_ops.kernels.launch import await_inputs, launch
from llama_ops.kernels.norm import NormLayer, inverse_rms
from llama_ops.reference import Step

HEADS_PER_PROGRAM = 8


@triton.jit
def _store_pair(places: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> None:
    tl.store(places, first, mask)
    tl.store(places + DIM // 2, second, mask)


@triton.jit
def rotate_and_store(
    first: tl.tensor,  # value `index` of a head; heads count through Q, K and V
    second: tl.tensor,  # value `index + DIM / 2`
    token: tl.tensor,
    head: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    cos: tl.tensor,  # None in a layer without RoPE, as is `sin`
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
) -> None:
    position = tl.load(positions + token)
    low, high = first, second
    if cos is not None:
        cosine = tl.load(cos + position * (DIM // 2) + index, index < DIM // 2, 0.0).to(tl.float32)
        sine = tl.load(sin + position * (DIM // 2) + index, index < DIM // 2, 0.0).to(tl.float32)
        low, high = first * cosine - second * sine, second * cosine + first * sine
    _store_pair(q + (token * HEADS + head) * DIM + index, low, high, live & (head < HEADS), DIM)
    if KV_HEADS > 0:
        kv_head = (token // count).to(tl.int64) * KV_HEADS + head % KV_HEADS  # KV_HEADS divides HEADS
        row = (kv_head * CAPACITY + position) * DIM + index
        _store_pair(k_cache + row, low, high, live & (head >= HEADS) & (head < HEADS + KV_HEADS), DIM)
        _store_pair(v_cache + row, first, second, live & (head >= HEADS + KV_HEADS), DIM)


@triton.jit
def _gains(norms: tl.tuple, is_query: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(norms[0] + index, inside, 0.0), tl.load(norms[1] + index, inside, 0.0)).to(
        tl.float32
    )


@triton.jit(do_not_specialize=["count"])
def rope_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    norms: tl.tuple,  # the weights of Q's and K's head norms, or None
    k_cache: tl.tensor,  # None where KV_HEADS is 0, as are the next two
    v_cache: tl.tensor,
    count: tl.tensor,  # tokens in each sequence
    q: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CAPACITY: tl.constexpr,
    DIM: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    index = tl.arange(0, BLOCK_PAIRS)[None, :]
    inside = index < DIM // 2
    live = inside & (head < HEADS + 2 * KV_HEADS)
    places = x + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + index
    first = tl.load(places, live, 0.0).to(tl.float32)
    second = tl.load(places + DIM // 2, live, 0.0).to(tl.float32)
    if norms is not None:
        factor = inverse_rms(tl.sum(first * first + second * second, 1, keep_dims=True), DIM, EPSILON)
        is_value = head >= HEADS + KV_HEADS
        first *= tl.where(is_value, 1.0, factor * _gains(norms, head < HEADS, index, inside))
        second *= tl.where(is_value, 1.0, factor * _gains(norms, head < HEADS, index + DIM // 2, inside))
    rotate_and_store(
        first, second, token, head, index, live, cos, sin, positions, k_cache, v_cache, count, q,
        HEADS, KV_HEADS, CAPACITY, DIM,
    )  # fmt: skip


def constants(heads: int, head_dim: int, kv_heads: int = 0, capacity: int = 0, epsilon: float = 0.0) -> dict[str, Any]:
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "CAPACITY": capacity,
        "DIM": head_dim,
        "EPSILON": epsilon,
        "BLOCK_HEADS": HEADS_PER_PROGRAM,
        "BLOCK_PAIRS": triton.next_power_of_2(head_dim // 2),
        "num_warps": 2,
    }


def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, heads: int) -> Tensor:
    out = x.new_empty(x.shape)
    grid = (positions.numel(), triton.cdiv(heads, HEADS_PER_PROGRAM))
    launch(rope_kernel, grid, x, cos, sin, positions, None, None, None, None, out, **constants(heads, 2 * cos.shape[1]))
    return out


def rope_and_cache(
    qkv: Tensor, norms: tuple[NormLayer, NormLayer] | None, step: Step, k_cache: Tensor, v_cache: Tensor, heads: int
) -> Tensor:
    """Write K, rotated, and V into the caches. Returns Q, rotated."""
    batch, count, _ = qkv.shape
    _, kv_heads, capacity, head_dim = k_cache.shape
    q = qkv.new_empty(batch, count, heads * head_dim)
    gains, epsilon = ((norms[0].weight, norms[1].weight), norms[0].epsilon) if norms else (None, 0.0)
    grid = (batch * count, triton.cdiv(heads + 2 * kv_heads, HEADS_PER_PROGRAM))
    arguments = (qkv, step.cos, step.sin, step.positions, gains, k_cache, v_cache, count, q)
    launch(rope_kernel, grid, *arguments, **constants(heads, head_dim, kv_heads, capacity, epsilon))
    return q
