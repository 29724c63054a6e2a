"""Grouped attention over the cache rows in use, split along the keys so that one sequence can fill a GPU.

The grid does not depend on the lengths, which the kernel reads from `positions`: one CUDA graph serves them all.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from llama_ops.kernels.launch import await_inputs, launch

QUERIES = 16  # a program's (token, head) pairs, all of one KV head
PROGRAMS = 128  # keys are split until there are this many programs: about one for each multiprocessor of an H100
MOST_SPLITS = 64
SPLIT_STAGES = 3  # two buffers, so the next tile loads during the softmax: no other program is there to fill the wait
_TILE_BYTES = 16384
_MERGED_VALUES = 8192  # what a program's registers hold of the splits' results


@triton.jit
def _merge(
    partials: tl.tensor,  # [splits, QUERIES, BLOCK_DIM]
    log_totals: tl.tensor,  # [splits, QUERIES]
    splits: tl.tensor,
    query: tl.tensor,
    QUERIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> tl.tensor:
    """Average the splits' results, each by its share of the softmax. ".cg" reads past this multiprocessor's cache."""
    split = tl.arange(0, MOST_SPLITS)[:, None, None]
    slot = split * QUERIES + query[None, :, :]
    values = tl.load(partials + slot * BLOCK_DIM + tl.arange(0, BLOCK_DIM), split < splits, 0.0, cache_modifier=".cg")
    logs = tl.load(log_totals + slot, split < splits, float("-inf"), cache_modifier=".cg")
    shares = tl.exp2(logs - tl.max(logs, 0, keep_dims=True))
    return tl.sum(values * shares, 0) / tl.sum(shares, 0)


@triton.jit
def _places(query: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr) -> tl.tensor:
    """Where among all [B, S, HEADS] heads this program's queries are."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    sequence, kv_head = tl.program_id(1) // KV_HEADS, tl.program_id(1) % KV_HEADS
    return (sequence * count + query // GROUP) * HEADS + kv_head * GROUP + query % GROUP


@triton.jit(do_not_specialize=["count"])
def attention_kernel(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    positions: tl.tensor,
    scratch: tl.tuple,  # each split's result and log total, and each tile's count of finished splits; None if unsplit
    count: tl.tensor,  # tokens in each sequence
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CAPACITY: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    MERGED: tl.constexpr,  # queries whose splits are merged at once
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (tiles of queries, sequences * KV heads, splits)."""
    await_inputs(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first = tl.program_id(0) * QUERIES
    queries = tl.minimum(count * GROUP - first, QUERIES)
    query = tl.arange(0, QUERIES)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    live = (query < queries) & (dims < DIM)
    places = _places(first + query, count, HEADS, KV_HEADS) * DIM + dims
    q_tile = tl.load(q + places, live, 0.0)

    length = tl.load(positions + tl.program_id(1) // KV_HEADS * count).to(tl.int32)
    end = length + (first + queries - 1) // GROUP + 1
    begin = tl.maximum(length + first // GROUP + 1 - WINDOW, 0) if WINDOW else 0
    share = tl.cdiv(end - begin, KEYS * tl.num_programs(2)) * KEYS
    splits = tl.cdiv(end - begin, share)
    if tl.program_id(2) >= splits:
        return
    begin += tl.program_id(2) * share
    end = tl.minimum(begin + share, end)

    position = length + (first + query) // GROUP
    cache = tl.program_id(1).to(tl.int64) * CAPACITY * DIM
    peak = tl.full((QUERIES, 1), -1e30, tl.float32)  # finite: a query may see no key of this split
    total = tl.zeros((QUERIES, 1), tl.float32)
    result = tl.zeros((QUERIES, BLOCK_DIM), tl.float32)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        rows, in_use = key[:, None] * DIM + dims, (key[:, None] < end) & (dims < DIM)
        k_tile = tl.load(k_cache + cache + rows, in_use, 0.0)
        v_tile = tl.load(v_cache + cache + rows, in_use, 0.0)
        age = position - key[None, :]
        visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
        scores = tl.where(visible, tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee") * SCALE, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp2(scores - higher), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        result = tl.dot(weights.to(v_tile.dtype), v_tile, result * fade, input_precision="ieee")
        peak = higher
    total = tl.maximum(total, 1.0)  # the peak itself weighs 1, so this changes only a query that saw nothing
    result /= total

    if splits == 1:
        tl.store(out + places, result, live)
    elif scratch is not None:
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        partials = scratch[0] + tile * tl.num_programs(2) * QUERIES * BLOCK_DIM
        log_totals = scratch[1] + tile * tl.num_programs(2) * QUERIES
        slot = tl.program_id(2) * QUERIES + query
        tl.store(partials + slot * BLOCK_DIM + dims, result, live)
        tl.store(log_totals + slot, peak + tl.log2(total))
        tl.debug_barrier()  # every thread has stored before one of them announces it
        if tl.atomic_add(scratch[2] + tile, 1, sem="acq_rel", scope="gpu") == splits - 1:  # the last to finish merges
            tl.store(scratch[2] + tile, 0)
            for start in range(0, queries, MERGED):
                some = start + tl.arange(0, MERGED)[:, None]
                merged = _merge(partials, log_totals, splits, some, QUERIES, BLOCK_DIM, MOST_SPLITS)
                targets = _places(first + some, count, HEADS, KV_HEADS) * DIM + dims
                tl.store(out + targets, merged, (some < queries) & (dims < DIM))


def constants(
    heads: int, kv_heads: int, capacity: int, head_dim: int, window: int, itemsize: int, split: bool = False
) -> dict[str, Any]:
    block_dim = max(triton.next_power_of_2(head_dim), 16)
    # As many as one sequence takes, whatever the batch, so that a new size of batch compiles nothing.
    most_splits = min(triton.next_power_of_2(triton.cdiv(PROGRAMS, kv_heads)), MOST_SPLITS, _MERGED_VALUES // block_dim)
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "CAPACITY": capacity,
        "DIM": head_dim,
        "WINDOW": window,
        "SCALE": math.log2(math.e) / math.sqrt(head_dim),  # for powers of 2, not of e
        "QUERIES": QUERIES,
        "KEYS": min(max(_TILE_BYTES // (block_dim * itemsize), 16), 128),
        "BLOCK_DIM": block_dim,
        "MOST_SPLITS": most_splits,
        "MERGED": min(_MERGED_VALUES // (most_splits * block_dim), 4),
        "num_warps": 4,
        "num_stages": SPLIT_STAGES if split else 2,
        "maxnreg": 255,  # or the assembler spills a few registers to fit in more programs than there are
    }


def attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, positions: Tensor, window: int, arrivals: Tensor | None = None
) -> Tensor:
    """Attend to caches that hold the new tokens already.

    Keys are split only given `arrivals`: `PROGRAMS` int32 zeros, which the kernel counts in and leaves zero.
    """
    batch, count, width = q.shape
    _, kv_heads, capacity, head_dim = k_cache.shape
    heads = width // head_dim
    tiles = (triton.cdiv(count * heads // kv_heads, QUERIES), batch * kv_heads)
    wanted = 1 if arrivals is None else max(PROGRAMS // math.prod(tiles), 1)
    settings = constants(heads, kv_heads, capacity, head_dim, window, q.element_size(), split=wanted > 1)
    splits = min(wanted, settings["MOST_SPLITS"])
    scratch = None
    if splits > 1:
        log_totals = q.new_empty(*tiles, splits, QUERIES, dtype=torch.float32)
        scratch = (log_totals.new_empty(*log_totals.shape, settings["BLOCK_DIM"]), log_totals, arrivals)
    out = torch.empty_like(q)
    launch(attention_kernel, (*tiles, splits), q, k_cache, v_cache, positions, scratch, count, out, **settings)
    return out
