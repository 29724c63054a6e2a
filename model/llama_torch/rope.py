"""The cosine and sine tables of rotary position embeddings.

Every step is rounded to fp32 where transformers rounds it. That is how the models were trained, and at position
100,000 one last bit of a frequency is a hundredth of a radian.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_torch.config import Config, Rope


def rope_tables(config: Config, context: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines in fp32, each [context, head_dim / 2].

    They carry two variations, so that no runtime needs to know of either. Pairs that a model does not rotate come last,
    and turn by nothing. The attention scale is shared between Q and K, as its square root.
    """
    rope, still = config.rope, (0, (config.head_dim - config.rotary_dim) // 2)
    angles = torch.outer(
        torch.arange(context).float(), F.pad(_FREQUENCIES[rope.scaling](rope, config.rotary_dim), still)
    )
    lengths = F.pad(torch.full([config.rotary_dim // 2], rope.amplitude), still, value=1.0)
    lengths *= math.sqrt(config.attention_scale)
    return angles.cos().mul_(lengths), angles.sin_().mul_(lengths)


def _periods(theta: float, size: int) -> Tensor:
    """Positions per radian, for each pair of values in a head."""
    return theta ** (torch.arange(0, size, 2).float() / size)


def _plain(rope: Rope, size: int) -> Tensor:
    return 1.0 / _periods(rope.theta, size)


def _linear(rope: Rope, size: int) -> Tensor:
    return _plain(rope, size) / rope.factor


def _ntk(rope: Rope, size: int) -> Tensor:
    """Raise the base until the slowest frequency is divided by the factor; the fastest stays."""
    return 1.0 / _periods(rope.theta * rope.factor ** (size / max(size - 2, 1)), size)


def _llama3(rope: Rope, size: int) -> Tensor:
    plain = _plain(rope, size)
    turns = rope.original_positions / (2 * math.pi / plain)
    kept = ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
    return (1 - kept) * plain / rope.factor + kept * plain


def _yarn(rope: Rope, size: int) -> Tensor:
    first, last = (
        size * math.log(rope.original_positions / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    kept = 1 - ((torch.arange(size // 2).float() - first) / (last - first or 0.001)).clamp(0, 1)
    periods = _periods(rope.theta, size)
    return 1.0 / (rope.factor * periods) * (1 - kept) + 1.0 / periods * kept


def _longrope(rope: Rope, size: int) -> Tensor:
    return 1.0 / (torch.tensor(rope.divisors) * _periods(rope.theta, size))


_FREQUENCIES: dict[str, Callable[[Rope, int], Tensor]] = {
    "default": _plain,
    "dynamic": _plain,  # it starts to scale past the trained length, which `check_context` refuses
    "linear": _linear,
    "ntk": _ntk,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
