"""A block in bf16, where a CPU is several times faster in it. It serves statistics, which that spares."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from llama_ops.quantized import Weight, dense
from llama_ops.reference import Ops, Step
from llama_torch.decoder import Block, assign
from llama_torch.rope import rope_tables

_QUERIES = 128  # attend together, to the keys before the last of them


@cache
def _has_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def quick(x: Tensor) -> Tensor:
    return x.to(torch.bfloat16 if x.is_cpu and _has_bf16() else torch.float32)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` of two matrices. In fp32 through oneDNN, since the default BLAS has no AVX-512 on AMD."""
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return nn.functional.linear(left.to_mkldnn(), right.T).to_dense()
    return left @ right


def quick_product(left: Tensor, right: Tensor) -> Tensor:
    return product(quick(left), quick(right))


class _QuickOps(Ops):
    """For whole sequences, so without a cache."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = quick_product(x.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1])
        return y if bias is None else y.add_(bias)

    def cached_attention(
        self, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """By plain products, since PyTorch's fused attention is no faster in bf16 on a CPU."""
        *_, positions, heads, kv_heads, head_dim, window = rest
        k = k - k.mean(1, keepdim=True)  # softmax ignores what all keys share, and a large bias would drown the rest
        keys, values = (each.unflatten(-1, (kv_heads, head_dim)).transpose(1, 2).contiguous() for each in (k, v))
        queries = (q * head_dim**-0.5).unflatten(-1, (kv_heads, -1, head_dim)).transpose(1, 2)  # [B, kv, S, group, D]
        age = positions[:, None, None] - positions
        mask = q.new_zeros(age.shape).masked_fill_((age < 0) | (age >= (window or len(age))), -torch.inf)
        outputs = []
        for start in range(0, len(age), _QUERIES):
            end = start + _QUERIES
            scores = queries[:, :, start:end].flatten(2, 3) @ keys[:, :, :end].mT
            scores.unflatten(2, (-1, heads // kv_heads)).add_(mask[start:end, :, :end])
            outputs.append((scores.softmax(-1) @ values[:, :, :end]).unflatten(2, (-1, heads // kv_heads)))
        return torch.cat(outputs, 2).transpose(1, 2).reshape(q.shape), k, v


class Branch(NamedTuple):
    """What a block adds to the states: a norm, a first matrix, attention or the gate, and a last matrix."""

    norm: str
    first: str
    last: str


BRANCHES = ATTENTION, MLP = (
    Branch("attention_norm", "qkv.weight", "out.weight"),
    Branch("mlp_norm", "gate_up.weight", "down.weight"),
)


class QuickBlock:
    """A block that runs up to one matrix at a time. States are fp32 [B, S, H], and a matrix's inputs [B * S, in]."""

    def __init__(self, block: Block, weights: Mapping[str, Tensor]) -> None:
        self._block = twin = Block(_QuickOps(), block.config, block.attention.window, block.attention.rotary)
        assign(twin, weights)
        self._matrices = {
            ATTENTION.first: twin.attention.qkv,
            ATTENTION.last: twin.attention.out,
            MLP.first: twin.mlp.gate_up,
            MLP.last: twin.mlp.down,
        }
        twin.set_submodule("attention.out", nn.Identity())
        twin.set_submodule("mlp.down", nn.Identity())
        for name in self._matrices:
            self.set(name, weights[name])

    def __call__(self, states: Tensor) -> Tensor:
        for branch in BRANCHES:
            inputs = self.last_inputs(branch, self.first_inputs(branch, states), states.shape[1])
            states = self.added(branch, states, inputs)
        return states

    def set(self, name: str, matrix: Weight) -> None:
        self._matrices[name].weight = nn.Parameter(quick(dense(matrix)), requires_grad=False)

    def first_inputs(self, branch: Branch, states: Tensor) -> Tensor:
        return quick(self._block.get_submodule(branch.norm)(states)).flatten(0, 1)

    def last_inputs(self, branch: Branch, first_inputs: Tensor, length: int) -> Tensor:
        if branch == MLP:
            return self._block.mlp(first_inputs)
        x = first_inputs.unflatten(0, (-1, length))
        with x.device:
            positions = torch.arange(length)
            step = Step(positions[None], positions, *rope_tables(self._block.config, length))
        return self._block.attention(x, step, None, None)[0].flatten(0, 1)

    def added(self, branch: Branch, states: Tensor, last_inputs: Tensor) -> Tensor:
        """The states after the branch."""
        outputs = self._matrices[branch.last](last_inputs).view_as(states)
        return states.add(outputs, alpha=self._block.config.residual_scale)
