"""What tells one LLaMA-family model from another."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from llama_torch.errors import Error

GENERATE, EMBED, CLASSIFY = "generate", "embed", "classify"


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: str = "default"  # or linear, ntk, dynamic, llama3, yarn, longrope
    factor: float = 1.0
    original_positions: int = 0  # llama3, yarn and longrope: the trained length before scaling
    fast_turns: float = 0.0  # llama3 and yarn: a frequency that turns this often in that length is left as it is,
    slow_turns: float = 0.0  # and one that turns this seldom is divided by the whole factor
    truncate: bool = True  # yarn: whether the ramp between those two starts and ends on whole dimensions
    amplitude: float = 1.0  # yarn and longrope: multiplies cosines and sines
    divisors: tuple[float, ...] = ()  # longrope: one for each frequency
    long_divisors: tuple[float, ...] = ()  # longrope: those that the model takes up past the trained length
    fraction: float = 1.0  # of each head's values that are rotated

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**_with_tuples(fields))


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int  # the longest context that the model may be exported with
    family: str = "llama"
    dtype: str = "fp32"  # of the checkpoint: fp32, fp16 or bf16
    norm_eps: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    activation: str = "silu"  # a key of llama_ops.reference.ACTIVATIONS
    tied_head: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int, ...] = ()  # each layer's sliding window, 0 for none; empty if no layer has one
    unrotated_layers: tuple[int, ...] = ()  # those with no RoPE
    embedding_scale: float = 1.0
    attention_scale: float = 1.0  # multiplies the scores, beyond 1 / sqrt(head_dim)
    residual_scale: float = 1.0  # multiplies what attention and the MLP add to the residual stream
    logit_scale: float = 1.0
    task: str = GENERATE
    labels: tuple[str, ...] = ()  # of a classifier
    ranks: int = 1  # above 1, this is one rank of a split model, and the heads and the MLP are its share
    state_size: int = 0  # a draft head's: of the hidden state that it takes with each token
    draft_vocab_size: int = 0  # a draft head's: how many of the tokens it has logits for

    @property
    def head_rows(self) -> int:
        """Of the output head. A rank's share is padded to a size for which every kernel is fused."""
        return self.output_size if self.ranks == 1 else -(-self.output_size // (8 * self.ranks)) * 8

    def split(self, ranks: int) -> Self:
        """The config of each of that many ranks. `sharding` deals out the weights."""
        if ranks == 1:
            return self
        heads, kv_heads, ffn_size = self.heads // ranks, max(self.kv_heads // ranks, 1), self.ffn_size // ranks
        return replace(self, ranks=ranks, heads=heads, kv_heads=kv_heads, ffn_size=ffn_size, tied_head=False)

    @property
    def output_size(self) -> int:
        """What the head gives for a token: a logit for each of the vocabulary or the labels, or else its state."""
        return {
            GENERATE: self.draft_vocab_size or self.vocab_size,
            CLASSIFY: len(self.labels),
            EMBED: self.hidden_size,
        }[self.task]

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.fraction)

    def rotates(self, layer: int) -> bool:
        return layer not in self.unrotated_layers

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, also after a trip through JSON."""
        return cls(**_with_tuples({**fields, "rope": Rope.from_dict(fields["rope"])}))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def check_context(config: Config, context: int) -> None:
    """Refuse a context longer than the model's positions serve."""
    limit = config.max_positions
    if context <= limit:
        return
    factor = -(-context // limit)
    cause = f"A context of {context:,} tokens is longer than this model's {limit:,}"
    cure = f"Use --max-context {limit} or less"
    if config.rope.scaling == "dynamic":
        raise Error(
            f"{cause}, and past that length its dynamic NTK scaling gives results that depend on how a prompt is "
            f"chunked. {cure}, or use static NTK scaling: --rope-scaling ntk:{factor}."
        )
    if config.rope.divisors != config.rope.long_divisors:
        raise Error(
            f"{cause}, and past that length longrope changes every frequency, so results depend on how a prompt is "
            f"chunked. {cure}, or export with --rope-scaling longrope, which uses the long frequencies at every "
            f"length, for up to {round(limit * config.rope.factor):,} tokens."
        )
    if config.rope.scaling == "default":
        cure += f", or extend the model with --rope-scaling yarn:{factor}"
    raise Error(f"{cause}. {cure}.")


def even_splits(config: Config, quantized: bool) -> list[int]:
    """The numbers of ranks that the model divides into, from 1 up."""
    most = config.heads if config.task == GENERATE else 1
    return [ranks for ranks in range(1, most + 1) if not _why_uneven(config, ranks, quantized)]


def check_split(config: Config, ranks: int, quantized: bool) -> None:
    if ranks > 1 and config.task != GENERATE:
        raise Error("Only a model that generates text can be split. Leave --tensor-parallel out.")
    if reason := _why_uneven(config, ranks, quantized):
        others = ", ".join(map(str, even_splits(config, quantized)[1:]))
        cure = f"Choose --tensor-parallel from {others}" if others else "No number does, so leave --tensor-parallel out"
        raise Error(f"This model does not split into {ranks} ranks: {reason}. {cure}.")


def _why_uneven(config: Config, ranks: int, quantized: bool) -> str | None:
    if config.heads % ranks:
        return f"it has {config.heads} heads"
    if config.kv_heads % ranks and ranks % config.kv_heads:
        return f"its {config.kv_heads} KV heads can be neither divided nor repeated evenly"
    if config.ffn_size % ranks:
        return f"its MLP has {config.ffn_size:,} units"
    widths = config.heads * config.head_dim, config.ffn_size
    if quantized and any(width % 16 == 0 and width // ranks % 16 for width in widths):
        return "that would cut through quantized blocks, of which the smallest has 16 weights"
    return None
