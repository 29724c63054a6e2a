"""Every operator in plain PyTorch: the definition that graphs, engines and kernels are held to."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}

# A narrow weight is widened this many values at a time, so the wide copy stays in the CPU's cache.
_WIDENING_TILE = 1 << 20


class Step(NamedTuple):
    """Where in their sequences the tokens of one forward pass stand."""

    positions: Tensor  # [B, S]
    key_positions: Tensor  # [L]: 0 .. L-1, the cache rows that attention may read
    cos: Tensor  # [context, D/2]
    sin: Tensor


class Ops:
    """Shapes: B sequences, S new tokens each, L cache rows attended to, D values a head."""

    def embedding(self, token_ids: Tensor, table: Tensor) -> Tensor:
        return F.embedding(token_ids, table)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` in the type of `x`. `weight` is [out, in] and may be narrower."""
        if x.is_cpu and x.dtype == torch.float32:
            # oneDNN, since the default BLAS is several times slower on AMD processors
            rows = x.to_mkldnn() if torch.backends.mkldnn.is_available() else x
            tiles = weight.split(max(1, _WIDENING_TILE // weight.shape[1]))
            y = torch.cat([F.linear(rows, tile.float()).to_dense() for tile in tiles], dim=-1)
        else:
            y = F.linear(x, weight.to(x.dtype))
        return y if bias is None else y + bias.to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalise the last axis. The statistics are fp32: squares overflow fp16 from 256 upward."""
        wide = x.float()
        normal = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        return normal.to(x.dtype) * weight.to(x.dtype)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, heads: int) -> Tensor:
        """Rotate value i of each head with value i + D/2. `x` is [B, S, heads * D], the tables [context, D/2]."""
        first, second = x.unflatten(-1, (heads, -1)).chunk(2, dim=-1)  # [B, S, heads, D/2]
        cos, sin = cos[positions].unsqueeze(2), sin[positions].unsqueeze(2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(2).to(x.dtype)

    def cached_attention(
        self,
        q: Tensor,  # [B, S, heads * D]
        k: Tensor,  # [B, S, kv_heads * D]
        v: Tensor,
        k_cache: Tensor,  # [B, kv_heads, capacity, D]
        v_cache: Tensor,
        positions: Tensor,  # [B, S], consecutive in each row
        key_positions: Tensor,  # [L]: 0 .. L-1, where L is past every position
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int,  # the sliding window: how many positions a token sees, its own included; 0 for all
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Write `k` and `v` into the caches in place, then attend causally. Returns the result and both caches."""
        sequence = torch.arange(q.shape[0], device=q.device).unsqueeze(1)
        k_cache[sequence, :, positions] = k.unflatten(-1, (kv_heads, head_dim))
        v_cache[sequence, :, positions] = v.unflatten(-1, (kv_heads, head_dim))
        age = positions[:, None, :, None] - key_positions  # [B, 1, S, L]
        visible = (age >= 0) & (age < window) if window else age >= 0
        span = key_positions.shape[0]
        y = F.scaled_dot_product_attention(
            q.unflatten(-1, (heads, head_dim)).transpose(1, 2),
            k_cache[:, :, :span],
            v_cache[:, :, :span],
            attn_mask=visible,
            enable_gqa=True,
        )
        return y.transpose(1, 2).flatten(2), k_cache, v_cache

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """`x * factor`. The factor is not rounded to the type of `x`."""
        return x * factor

    def swiglu(self, gate_up: Tensor, activation: str) -> Tensor:
        """`activation(gate) * up`, where the last axis holds the gate and then the up projection."""
        gate, up = gate_up.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def all_reduce(self, x: Tensor, ranks: int) -> Tensor:
        """The sum of every rank's `x`, over torch.distributed's default group. It may use up `x`."""
        dist.all_reduce(x := x.contiguous())
        return x

    def all_gather(self, x: Tensor, ranks: int, size: int) -> Tensor:
        """Every rank's `x` in turn along the last axis, which is then cut to `size`."""
        pieces = x.new_empty(ranks, *x.shape)
        dist.all_gather(list(pieces), x.contiguous())
        return pieces.movedim(0, -2).flatten(-2)[..., :size].contiguous()
