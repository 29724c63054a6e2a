"""`Ops` on the kernels. A few rows take the fused GEMV kernels; many take cuBLAS and PyTorch's flash attention."""

import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llama_ops.kernels import attention, linear, rope, swiglu
from llama_ops.kernels.deferred import FEW_ROWS, Heads, Norm, Normed, Projected, Summed, computed
from llama_ops.kernels.weights import dequantize
from llama_ops.quantized import Weight
from llama_ops.reference import Ops, Step

# PyTorch prefers cuDNN on an H100, and cuDNN builds a new plan for every length of prompt.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_NO_TABLES: Any = (None, None)  # of a layer without RoPE


def _flash_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, span: int) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right  # it imports the compiler, which takes seconds

    by_head = q.unflatten(-1, (-1, k_cache.shape[-1])).transpose(1, 2)
    mask = causal_lower_right(q.shape[1], span)
    with sdpa_kernel(_WITHOUT_CUDNN):
        y = F.scaled_dot_product_attention(by_head, k_cache[:, :, :span], v_cache[:, :, :span], mask, enable_gqa=True)
    return y.transpose(1, 2).flatten(2).contiguous()


def _check_fusable(q: Heads, k: Heads, v: Heads) -> None:
    in_order = all(each.source is q.source and each.piece == piece for piece, each in enumerate((q, k, v)))
    rotated_alike = all(map(operator.is_, q.tables or _NO_TABLES, k.tables or _NO_TABLES))
    normed_alike = (q.norm and q.norm.epsilon) == (k.norm and k.norm.epsilon)
    if not (in_order and rotated_alike and normed_alike and not (v.norm or v.tables)):
        raise NotImplementedError("The kernels take Q, K and V from one product, and treat only Q and K, both alike")


class KernelOps(Ops):
    """Ops fuse by handing each other `deferred` results. Matrices may be `QuantizedWeight`s.

    One instance serves one stream at a time.
    A step of one sequence and more than `FEW_ROWS` tokens must end its `key_positions` at its last position.
    """

    def __init__(self, device: torch.device) -> None:
        self._arrivals = torch.zeros(attention.PROGRAMS, dtype=torch.int32, device=device)

    def embedding(self, token_ids: Tensor, table: Weight) -> Tensor:
        """A quantized table gives rows in the type of its scales."""
        if isinstance(table, Tensor):
            return super().embedding(token_ids, table)
        return dequantize(table, table.scales.dtype, token_ids.contiguous())

    def linear(self, x: Any, weight: Weight, bias: Tensor | None) -> Any:
        if isinstance(x, Normed):
            return Projected(x.x, x.norm, weight, bias)
        return Projected(computed(x), None, weight, bias)

    def rms_norm(self, x: Any, weight: Tensor, epsilon: float) -> Any:
        norm = Norm(weight, epsilon)
        return x.normed(norm) if isinstance(x, Summed | Heads) else Normed(computed(x), norm)

    def rope(self, x: Any, cos: Tensor, sin: Tensor, positions: Tensor, heads: int) -> Any:
        if isinstance(x, Heads):
            return replace(x, tables=(cos, sin))
        return rope.rope(computed(x), cos, sin, positions.contiguous(), heads)

    def scale(self, x: Any, factor: float) -> Any:
        return replace(x, scale=x.scale * factor) if isinstance(x, Projected) else computed(x) * factor

    def swiglu(self, gate_up: Any, activation: str) -> Tensor:
        if isinstance(gate_up, Projected) and gate_up.few_rows:
            return linear.gated(gate_up.x, gate_up.norm, gate_up, activation)
        return swiglu.swiglu(computed(gate_up), activation)

    def all_reduce(self, x: Any, ranks: int) -> Tensor:
        return super().all_reduce(computed(x), ranks)

    def cached_attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        k_cache: Tensor,
        v_cache: Tensor,
        positions: Tensor,
        key_positions: Tensor,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        _check_fusable(q, k, v)
        qkv, step = q.source, Step(positions.contiguous(), key_positions, *(q.tables or _NO_TABLES))
        if qkv.few_rows and not q.norm:  # a head's norm needs more features than one program has
            q = linear.project_and_cache(qkv.x, qkv.norm, qkv, step, k_cache, v_cache, heads)
        else:
            q = rope.rope_and_cache(qkv.compute(), q.norm and (q.norm, k.norm), step, k_cache, v_cache, heads)
        batch, count, _ = q.shape
        span = len(key_positions)
        if batch == 1 and count > FEW_ROWS and not 0 < window < span and q.dtype != torch.float32:
            return _flash_attention(q, k_cache, v_cache, span), k_cache, v_cache
        return attention.attention(q, k_cache, v_cache, step.positions, window, self._arrivals), k_cache, v_cache
