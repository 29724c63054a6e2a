"""Tensor parallelism: which part of each weight a rank holds. `Config.split` gives the rank's sizes.

A rank has some heads, some of the MLP's units and some of the vocabulary. The matrices that make those are split by
rows. The two that read them, `out` and `down`, are split by columns, so their results are summed over the ranks.
Every rank holds the embedding and the norms whole.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llama_ops.quantized import QuantizedWeight, Weight
from llama_torch.config import Config

_SUMMED = ("out", "down")


def share(config: Config, ranks: int, rank: int, name: str, weight: Weight) -> Weight:
    """One rank's part of a weight of the model `config`. `name` is the rank's for it, such as "layers.0.qkv.weight"."""
    module, kind = ["", *name.split(".")][-2:]
    if module not in _SUMMED:
        rows = _rows(config, ranks, rank, module)
        return weight if rows is None else _take_rows(weight, rows)
    if kind == "bias":  # it must be in the sum once
        assert isinstance(weight, Tensor)
        return torch.zeros_like(weight) if rank else weight
    width = weight.shape[1] // ranks
    return _take_columns(weight, rank * width, (rank + 1) * width)


def whole(config: Config, ranks: int, name: str, read: Callable[[int], Tensor]) -> Tensor:
    """The inverse of `share`. `read` gives a rank's part. Of what several hold, the first's is taken."""
    module, kind = name.split(".")[-2:]
    if module in _SUMMED:
        parts = [read(rank) for rank in range(ranks)]
        return torch.stack(parts).sum(0) if kind == "bias" else torch.cat(parts, dim=1)
    rows = [each for rank in range(ranks) if (each := _rows(config, ranks, rank, module)) is not None]
    if not rows:
        return read(0)
    held, order = torch.cat(rows).sort(stable=True)
    firsts = order[held.diff(prepend=torch.tensor([-1])) > 0]
    return torch.cat([read(rank) for rank in range(ranks)])[firsts]


def make_splittable(weights: dict[str, Weight]) -> bool:
    """Restate, in place, a block whose codes are in an order of their own, as GPTQ's act-order leaves them.

    Their blocks would straddle the ranks. The MLP's units can take that order. Heads cannot, so `out` is
    dequantized, and the result says whether it was.
    """
    down, out = weights.get("down.weight"), weights.get("out.weight")
    if isinstance(down, QuantizedWeight) and down.order is not None:
        rows = torch.cat([down.order, down.order + len(down.order)])
        weights |= {name: _take_rows(each, rows) for name, each in weights.items() if name.startswith("gate_up.")}
        weights["down.weight"] = replace(down, order=None)
    if isinstance(out, QuantizedWeight) and out.order is not None:
        weights["out.weight"] = out.dequantized()
    return weights.get("out.weight") is not out


def _rows(config: Config, ranks: int, rank: int, module: str) -> Tensor | None:
    own, size = config.split(ranks), config.head_dim
    if module == "qkv":
        queries = torch.arange(own.heads * size) + rank * own.heads * size
        keys = torch.arange(own.kv_heads * size) + (config.heads + rank * config.kv_heads // ranks) * size
        return torch.cat([queries, keys, keys + config.kv_heads * size])
    if module == "gate_up":
        units = torch.arange(own.ffn_size) + rank * own.ffn_size
        return torch.cat([units, units + config.ffn_size])
    if module == "logits":  # the last row pads, and its repeats are cut from the logits
        return (torch.arange(own.head_rows) + rank * own.head_rows).clamp(max=config.vocab_size - 1)
    return None


def _take_rows(weight: Weight, rows: Tensor) -> Weight:
    return weight[rows] if isinstance(weight, Tensor) else weight.rows(rows)


def _take_columns(weight: Weight, start: int, stop: int) -> Weight:
    """If the cut falls inside a block, the blocks become smaller ones with the same scales, so no value changes."""
    if isinstance(weight, Tensor):
        return weight[:, start:stop]
    assert weight.order is None and weight.gains is None and weight.rotation is None
    blocks = torch.arange(start, stop, math.gcd(weight.block, stop - start)) // weight.block
    codes = weight.codes[:, start * weight.bits // 8 : stop * weight.bits // 8]
    zeros = None if weight.zeros is None else weight.zeros[:, blocks]
    return replace(weight, codes=codes, scales=weight.scales[:, blocks], zeros=zeros)
