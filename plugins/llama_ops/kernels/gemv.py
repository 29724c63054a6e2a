"""The inner loop of GEMV and its few-row kin: a few rows of activations against some rows of a weight.

Reading the weight is nearly all the work. One row is multiplied in the thread that loads the weight, with no pass
through shared memory; several go to the tensor cores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from llama_ops.kernels.launch import await_inputs, capability
from llama_ops.kernels.norm import NormLayer, inverse_rms, rms_norm
from llama_ops.kernels.weights import (
    REMAINDER,
    Matrix,
    as_matrix,
    denormals,
    in_runs,
    load_tile,
    load_values,
    units,
    zeros_of,
)
from llama_ops.quantized import Weight

_WARPS_TO_FILL = 2048  # 16 for each multiprocessor of an H100
_SMALL_SHARED_MEMORY = (86, 89, 120, 121)  # a program may have 99 KB there


class Tile(NamedTuple):
    """One program's share of a product, and how it goes through it."""

    features: int
    width: int  # columns in each turn of the loop
    warps: int
    splits: int = 1  # of those columns among the warps, where the features are too few to divide
    stages: int = 1  # turns whose loads are under way at once


class Product(NamedTuple):
    """`norm(x) @ w.T + bias`, and the tile of it that one program computes. The numbers are `tl.constexpr`."""

    x: Tensor
    gain: Tensor | None  # the norm's weight
    w: Matrix
    bias: Tensor | None
    epsilon: Any
    tokens: Any
    features: Any
    width: Any
    splits: Any
    run: Any  # columns in one thread's 16-byte load


def choose_tile(rows: int, outputs: int, inputs: int, run: int, quantized: bool, itemsize: int) -> Tile:
    """From timing whole layers on an H100. A kernel timed alone misleads, since it overlaps its neighbours."""
    whole = max(triton.next_power_of_2(inputs), 32)
    if rows == 1:
        features, warps = (8 if quantized else 2 if inputs > outputs else 4), 8
        if run == 32 and inputs <= outputs:  # 4-bit codes are bound by arithmetic, and each warp adds a sum to it
            warps = min(triton.next_power_of_2(_WARPS_TO_FILL * features // outputs + 1) // 2, warps)
        warps = max(min(warps, whole // (32 * run)), 1)
        return Tile(features, 32 * warps * run, warps)
    less = itemsize // 2 * (2 if capability() in _SMALL_SHARED_MEMORY else 1)
    if not quantized:
        return Tile(64, min(128 // less, whole), 4, stages=7)
    if outputs > 4096 or whole < 128:
        return Tile(64, min(512 // itemsize, whole), 4, stages=3)
    return Tile(16, min(1024 // less, whole), 4, splits=4, stages=3)


def plan(
    x: Tensor, norm: NormLayer | None, weight: Weight, bias: Tensor | None
) -> tuple[Product, tuple[int, int], dict[str, int]]:
    """A product with its grid and its launch options."""
    outputs, inputs = weight.shape
    rows = x.numel() // inputs
    run = 16 // weight.element_size() if isinstance(weight, Tensor) else 128 // weight.bits
    if rows > 1 and norm is not None:  # once, not in every program: it would cost as much as the product
        x, norm = rms_norm(x, norm.weight, norm.epsilon), None
    tile = choose_tile(rows, outputs, inputs, run, not isinstance(weight, Tensor), x.element_size())
    tokens = 1 if rows == 1 else 16
    gain, epsilon = (None, 0.0) if norm is None else (norm.weight, norm.epsilon)
    sizes = map(tl.constexpr, (epsilon, tokens, tile.features, tile.width, tile.splits, run))
    grid = triton.cdiv(outputs, tile.features), triton.cdiv(rows, tokens)
    return Product(x, gain, as_matrix(weight), bias, *sizes), grid, {"num_warps": tile.warps, "num_stages": tile.stages}


@triton.jit
def _load_runs(vector: tl.tensor, starts: tl.tensor, RUN: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """The `RUN` values from each of `starts` as one fp32 row. Loads of 16 bytes keep a whole run in one thread."""
    if RUN * vector.dtype.element_ty.primitive_bitwidth <= 128:
        columns = starts[:, None] + tl.arange(0, RUN)[None, :]
        runs = tl.load(vector + columns, columns < LENGTH, 0.0).to(tl.float32)
    else:
        low = _load_runs(vector, starts, RUN // 2, LENGTH)
        high = _load_runs(vector, starts + RUN // 2, RUN // 2, LENGTH)
        runs = tl.permute(tl.join(in_runs(low, RUN // 2), in_runs(high, RUN // 2)), (0, 1, 3, 2))
    return tl.reshape(runs, (1, starts.shape[0] * RUN))


@triton.jit
def _add_products(sums: tl.tensor, w: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Add to each column of `sums` the products of its run of `w` and `x`.

    Taking runs apart, unlike `tl.sum`, holds each in the thread that loaded it, and costs one instruction a product.
    """
    if w.shape[1] == sums.shape[1]:
        sums += w * x
    else:
        w_even, w_odd = tl.split(in_runs(w, 2))
        x_even, x_odd = tl.split(in_runs(x, 2))
        sums = _add_products(_add_products(sums, w_even, x_even), w_odd, x_odd)
    return sums


@triton.jit
def _one_row(p: Product, features: tl.tensor, OVERLAP: tl.constexpr) -> tl.tensor:
    tile = load_tile(p.w, features, 0, p.width, p.run)  # on its way while the kernel before this one finishes
    await_inputs(OVERLAP)
    sums = tl.zeros((p.features, p.width // p.run), tl.float32)
    squares = tl.zeros((1, p.width // p.run), tl.float32)
    for start in range(0, p.w.inputs, p.width):
        starts = start + tl.arange(0, p.width // p.run) * p.run
        x = _load_runs(p.x, starts, p.run, p.w.inputs)
        if p.gain is not None:
            squares = _add_products(squares, x, x)
            x *= _load_runs(p.gain, starts, p.run, p.w.inputs)
        if p.w.bits == 0:
            sums = _add_products(sums, tile[0].to(tl.float32), x)
        else:
            x_sums = _add_products(tl.zeros_like(squares), tl.full(x.shape, 1.0, tl.float32), x)
            terms = _add_products(tl.zeros_like(sums), denormals(tile[0], p.w.bits), x * units(p.width, p.w.bits))
            sums += (terms * REMAINDER - zeros_of(p.w, tile) * x_sums) * tile[1].to(tl.float32)
        if p.width < p.w.inputs:
            tile = load_tile(p.w, features, start + p.width, p.width, p.run)
    y = tl.sum(sums, 1)
    if p.gain is not None:  # the norm's divisor is the same in every term
        y *= inverse_rms(tl.sum(squares), p.w.inputs, p.epsilon)
    return y[None, :]


@triton.jit
def _several_rows(p: Product, tokens: tl.tensor, features: tl.tensor, OVERLAP: tl.constexpr) -> tl.tensor:
    await_inputs(OVERLAP)
    SHARE: tl.constexpr = p.width // p.splits
    y = tl.zeros((p.features, p.tokens) if p.splits == 1 else (p.splits, p.features, p.tokens), tl.float32)
    for start in range(0, p.w.inputs, p.width):
        w = load_values(p.w, features, start, p.width).to(p.x.dtype.element_ty)  # type: ignore[attr-defined]
        if p.splits == 1:
            columns = start + tl.arange(0, p.width)[None, :]
            x = tl.trans(tl.load(p.x + tokens * p.w.inputs + columns, columns < p.w.inputs, 0.0))
        else:  # Triton gives each product of a batch to one warp
            w = tl.permute(in_runs(w, SHARE), (1, 0, 2))
            columns = start + tl.arange(0, p.splits)[:, None, None] * SHARE + tl.arange(0, SHARE)[None, :, None]
            x = tl.load(p.x + tl.trans(tokens)[None] * p.w.inputs + columns, columns < p.w.inputs, 0.0)
        y = tl.dot(w, x, y, input_precision="ieee")
    if p.splits > 1:
        y = tl.sum(y, 0)
    return tl.trans(y)


@triton.jit
def multiply(p: Product, rows: tl.tensor, features: tl.tensor, OVERLAP: tl.constexpr) -> tl.tuple:
    """This program's tile in fp32, [tokens, features]; which tokens those are; and which of them exist.

    Tokens and features past the last repeat it.
    """
    wanted = tl.program_id(1) * p.tokens + tl.arange(0, p.tokens)[:, None]
    tokens, features = tl.minimum(wanted, rows - 1), tl.minimum(features, p.w.outputs - 1)
    y = _one_row(p, features, OVERLAP) if p.tokens == 1 else _several_rows(p, tokens, features, OVERLAP)
    if p.bias is not None:
        y += tl.load(p.bias + features[None, :]).to(tl.float32)
    return y, tokens, wanted < rows


@triton.jit
def multiply_pairs(p: Product, rows: tl.tensor, APART: tl.constexpr, OVERLAP: tl.constexpr) -> tl.tuple:
    """As `multiply`, for features that are used in pairs, `APART` from each other. Also gives the pairs' numbers."""
    slots = tl.arange(0, p.features)
    pairs = tl.program_id(0) * (p.features // 2) + slots // 2
    y, tokens, live = multiply(p, rows, pairs + (pairs // APART + slots % 2) * APART, OVERLAP)
    first, second = tl.split(in_runs(y, 2))
    pair = tl.program_id(0) * (p.features // 2) + tl.arange(0, p.features // 2)[None, :]
    return first, second, tokens, pair, live & (pair < p.w.outputs // 2)
