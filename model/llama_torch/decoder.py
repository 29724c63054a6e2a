"""The LLaMA decoder. Shapes: B sequences, S new tokens each, H hidden values, D values a head.

Modules are born on the meta device and hold no memory until `fill` hands them their weights.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from llama_ops.reference import Ops, Step
from llama_torch.config import EMBED, Config

Read = Callable[[str], Tensor]  # a weight's stored name, such as "layers.0.qkv.weight", to its values


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def _scaled(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)


class Linear(nn.Module):
    def __init__(self, ops: Ops, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.ops = ops
        self.weight = _parameter(outputs, inputs)
        self.bias = _parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


class SummedLinear(Linear):
    """Back to the hidden size. In a split model each rank has some of the inputs, so their results are added up."""

    def __init__(self, ops: Ops, config: Config, inputs: int, bias: bool) -> None:
        super().__init__(ops, inputs, config.hidden_size, bias)
        self.ranks = config.ranks

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y if self.ranks == 1 else self.ops.all_reduce(y, self.ranks)


class RMSNorm(nn.Module):
    def __init__(self, ops: Ops, size: int, epsilon: float) -> None:
        super().__init__()
        self.ops, self.epsilon = ops, epsilon
        self.weight = _parameter(size)

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.epsilon)


class Embedding(nn.Module):
    def __init__(self, ops: Ops, config: Config) -> None:
        super().__init__()
        self.ops, self.scale = ops, config.embedding_scale
        self.weight = _parameter(config.vocab_size, config.hidden_size)

    def forward(self, token_ids: Tensor) -> Tensor:
        return _scaled(self.ops, self.ops.embedding(token_ids, self.weight), self.scale)  # [B, S, H]


class StateEmbedding(Embedding):
    """A draft head's: each token's row, plus a projection of the hidden state that the token was chosen from."""

    def __init__(self, ops: Ops, config: Config) -> None:
        super().__init__(ops, config)
        self.states = Linear(ops, config.state_size, config.hidden_size)

    def forward(self, token_ids: Tensor, states: Tensor) -> Tensor:  # type: ignore[override]
        x = super().forward(token_ids)
        return x + self.states(states.to(x.dtype))


def embedding_of(ops: Ops, config: Config) -> Embedding:
    return (StateEmbedding if config.state_size else Embedding)(ops, config)


class Attention(nn.Module):
    """Causal grouped-query attention. Q, K and V are one matrix."""

    def __init__(self, ops: Ops, config: Config, sliding_window: int, rotary: bool = True) -> None:
        super().__init__()
        self.ops, self.config, self.window, self.rotary = ops, config, sliding_window, rotary
        self.widths = [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
        self.qkv = Linear(ops, config.hidden_size, sum(self.widths), config.qkv_bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(ops, config.head_dim, config.norm_eps)
            self.k_norm = RMSNorm(ops, config.head_dim, config.norm_eps)
        self.out = SummedLinear(ops, config, self.widths[0], config.out_bias)

    def forward(self, x: Tensor, step: Step, k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, kv_heads, head_dim = self.config.heads, self.config.kv_heads, self.config.head_dim
        q, k, v = self.qkv(x).split(self.widths, dim=-1)  # [B, S, heads * D], and twice [B, S, kv_heads * D]
        if self.config.qk_norm:
            q = self.q_norm(q.unflatten(-1, (heads, head_dim))).flatten(2)
            k = self.k_norm(k.unflatten(-1, (kv_heads, head_dim))).flatten(2)
        if self.rotary:
            q = self.ops.rope(q, step.cos, step.sin, step.positions, heads)
            k = self.ops.rope(k, step.cos, step.sin, step.positions, kv_heads)
        y, k_cache, v_cache = self.ops.cached_attention(
            q, k, v, k_cache, v_cache, step.positions, step.key_positions, heads, kv_heads, head_dim, self.window
        )
        return self.out(y), k_cache, v_cache


class MLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`. Gate and up are one matrix."""

    def __init__(self, ops: Ops, config: Config) -> None:
        super().__init__()
        self.ops, self.activation = ops, config.activation
        self.gate_up = Linear(ops, config.hidden_size, 2 * config.ffn_size, config.mlp_bias)
        self.down = SummedLinear(ops, config, config.ffn_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.ops.swiglu(self.gate_up(x), self.activation))


class Block(nn.Module):
    def __init__(self, ops: Ops, config: Config, sliding_window: int, rotary: bool = True) -> None:
        super().__init__()
        self.ops, self.config = ops, config
        self.attention_norm = RMSNorm(ops, config.hidden_size, config.norm_eps)
        self.attention = Attention(ops, config, sliding_window, rotary)
        self.mlp_norm = RMSNorm(ops, config.hidden_size, config.norm_eps)
        self.mlp = MLP(ops, config)

    def forward(self, x: Tensor, step: Step, k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The caches are returned too, since a traced graph has no side effects."""
        attended, k_cache, v_cache = self.attention(self.attention_norm(x), step, k_cache, v_cache)
        x = x + _scaled(self.ops, attended, self.config.residual_scale)
        x = x + _scaled(self.ops, self.mlp(self.mlp_norm(x)), self.config.residual_scale)
        return x, k_cache, v_cache


class Head(nn.Module):
    def __init__(self, ops: Ops, config: Config) -> None:
        super().__init__()
        self.ops, self.config = ops, config
        self.norm = RMSNorm(ops, config.hidden_size, config.norm_eps)
        self.logits = nn.Identity() if config.task == EMBED else Linear(ops, config.hidden_size, config.head_rows)

    def hidden(self, x: Tensor, rows: Tensor) -> Tensor:
        return self.norm(x.index_select(1, rows)).float()  # [B, rows, H]

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        ops, config = self.ops, self.config
        y = _scaled(ops, self.logits(self.norm(x.index_select(1, rows))), config.logit_scale).float()
        return y if config.ranks == 1 else ops.all_gather(y, config.ranks, config.vocab_size)  # [B, rows, vocabulary]


class Decoder(nn.Module):
    def __init__(self, config: Config, ops: Ops | None = None) -> None:
        super().__init__()
        ops = ops or Ops()
        self.config = config
        self.embedding = embedding_of(ops, config)
        self.layers = nn.ModuleList(
            Block(ops, config, config.window(index), config.rotates(index)) for index in range(config.layers)
        )
        self.head = Head(ops, config)

    def forward(self, token_ids: Tensor, step: Step, cache: Sequence[Tensor], logit_rows: Tensor) -> Tensor:
        """`cache` holds each layer's K and then its V, [B, kv_heads, capacity, D], and is updated in place."""
        return self.head(self.states(token_ids, step, cache), logit_rows)

    def states(
        self, token_ids: Tensor, step: Step, cache: Sequence[Tensor] | Tensor, given: Tensor | None = None
    ) -> Tensor:
        """What the last block hands to the head: [B, S, H]. A draft head is `given` states, [B, S, state_size]."""
        x = self.embedding(token_ids) if given is None else self.embedding(token_ids, given)
        for index, block in enumerate(self.layers):
            x, _, _ = block(x, step, cache[2 * index], cache[2 * index + 1])
        return x

    def parts(self) -> Iterator[tuple[str, nn.Module]]:
        """The pieces that are traced and streamed one at a time, in the order they run."""
        yield "embedding", self.embedding
        yield from ((f"layers.{index}", block) for index, block in enumerate(self.layers))
        yield "head", self.head


def _short(path: str) -> str:
    return re.sub(r"\b(attention|mlp)\.", "", path)


def stored_name(config: Config, path: str) -> str:
    """The name under which a parameter is kept: "layers.0.qkv.weight" for "layers.0.attention.qkv.weight".

    A tied head is the embedding.
    """
    return "embedding.weight" if config.tied_head and path == "head.logits.weight" else _short(path)


def weight_shapes(config: Config) -> dict[str, torch.Size]:
    """Each weight by its stored name, in the order that they are stored."""
    return {stored_name(config, path): weight.shape for path, weight in Decoder(config).named_parameters()}


def weight_paths(module: nn.Module) -> dict[str, str]:
    """From the name of each weight inside a module, such as "qkv.weight" in a block, to its parameter's path."""
    return {_short(path): path for path in module.state_dict()}


def assign(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a module its weights, by their names inside it, without copying them."""
    module.load_state_dict({path: weights[name] for name, path in weight_paths(module).items()}, assign=True)


def fill(decoder: Decoder, config: Config, read: Read) -> None:
    """Give a whole decoder its weights. A tied head is read and held once."""
    values = {name: read(name) for name in weight_shapes(config)}
    assign(decoder, {name: values[stored_name(config, name)] for name in weight_paths(decoder)})
