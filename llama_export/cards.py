"""Common NVIDIA GPUs by name, and what of a model fits each. Memory and bandwidth are the maker's figures."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from llama_export import sizing
from llama_export.targets import TARGETS
from llama_torch.config import Config, even_splits
from llama_torch.errors import Error

Capability = tuple[int, int]

_MOST_BATCH = 1024


@dataclass(frozen=True)
class Card:
    name: str
    capability: Capability
    memory_gb: int
    bandwidth_gb: int  # a second

    def ceiling(self, bytes_a_token: int) -> float:
        """Tokens a second for one sequence, if a step did nothing but move these bytes at the full bandwidth."""
        return round(self.bandwidth_gb * sizing.GB / bytes_a_token, 1)


CARDS = (
    Card("T4", (7, 5), 16, 320),
    Card("A10", (8, 6), 24, 600),
    Card("A10G", (8, 6), 24, 600),
    Card("A40", (8, 6), 48, 696),
    Card("A100-40GB", (8, 0), 40, 1555),
    Card("A100-80GB", (8, 0), 80, 2039),
    Card("L4", (8, 9), 24, 300),
    Card("L40", (8, 9), 48, 864),
    Card("L40S", (8, 9), 48, 864),
    Card("H100", (9, 0), 80, 3350),
    Card("H100-PCIe", (9, 0), 80, 2000),
    Card("H200", (9, 0), 141, 4800),
    Card("B200", (10, 0), 180, 7700),
    Card("RTX-3060", (8, 6), 12, 360),
    Card("RTX-3080", (8, 6), 10, 760),
    Card("RTX-3090", (8, 6), 24, 936),
    Card("RTX-4060", (8, 9), 8, 272),
    Card("RTX-4070", (8, 9), 12, 504),
    Card("RTX-4080", (8, 9), 16, 717),
    Card("RTX-4090", (8, 9), 24, 1008),
    Card("RTX-5070", (12, 0), 12, 672),
    Card("RTX-5080", (12, 0), 16, 960),
    Card("RTX-5090", (12, 0), 32, 1792),
    Card("RTX-A6000", (8, 6), 48, 768),
    Card("RTX-6000-Ada", (8, 9), 48, 960),
    Card("RTX-PRO-6000", (12, 0), 96, 1792),
)


def _key(name: str) -> str:
    """As people type it, or nvidia-smi prints it: "NVIDIA GeForce RTX 4090", "4090", "NVIDIA A100-SXM4-80GB"."""
    return re.sub(r"nvidia|geforce|tesla|rtx|generation|sxm\d?|80gb hbm3|[\W_]", "", name.lower())


def known_card(name: str) -> Card | None:
    key = {"a100": "a10040gb"}.get(_key(name), _key(name))  # the smaller, so that what fits will fit either
    return next((card for card in CARDS if _key(card.name) == key), None)


def find_card(name: str) -> Card:
    if card := known_card(name):
        return card
    raise Error(f"There are no figures for a GPU named {name!r}. Choose {', '.join(card.name for card in CARDS)}.")


def lacks(capability: Capability, dtype: str, quantize: str | None, ranks: int = 1) -> str | None:
    """Why TensorRT cannot run such a model on such a GPU, and the cure."""
    if capability < (7, 5):
        return "TensorRT needs 7.5 or later. Export with --target cpu"
    if ranks > 1 and capability < (8, 0):
        return "TensorRT's collectives need 8.0 or later. Export without --tensor-parallel"
    if quantize and capability < (8, 0):
        return f"{quantize} weights need {8.9 if quantize == 'fp8' else 8.0} or later. Export without --quantize"
    if quantize == "fp8" and capability < (8, 9):
        return "fp8 needs 8.9 or later. Export with --quantize int8"
    if dtype == "bf16" and capability < (8, 0):
        return "bf16 needs 8.0 or later. Export with --dtype fp16"
    return None


@dataclass(frozen=True)
class Fit:
    """An estimate for one precision's engine on one card, around a given context and batch."""

    precision: str
    unsupported: str | None
    needed_bytes: int  # on each card
    fits: bool
    fewest_ranks: int | None  # the smallest --tensor-parallel that fits, if any does
    fewest_ranks_bytes: int | None  # what each of those needs
    longest_context: int  # at the given batch, as a multiple of 256 or the model's limit; 0 if none fits
    largest_batch: int  # at the given context
    ceiling_tokens_a_second: float  # with the context full


def fit(card: Card, config: Config, dtype: str, quantize: str | None, context: int, batch: int, ranks: int = 1) -> Fit:
    def needed(context: int, batch: int, ranks: int = ranks) -> int:
        return sizing.needs(config, TARGETS["tensorrt"], dtype, quantize, context, batch, ranks).run_gpu

    def most(choices: list[int], size: Callable[[int], int]) -> int:
        return [0, *choices][bisect_right(choices, memory, key=size)]

    splits = (each for each in even_splits(config, bool(quantize)) if not lacks(card.capability, dtype, quantize, each))
    fewest = next((each for each in splits if needed(context, batch, each) <= card.memory_gb * sizing.GB), None)
    unsupported = lacks(card.capability, dtype, quantize, ranks)
    memory = 0 if unsupported else card.memory_gb * sizing.GB
    contexts = [*range(256, config.max_positions, 256), config.max_positions]
    return Fit(
        precision=quantize or dtype,
        unsupported=unsupported,
        needed_bytes=needed(context, batch),
        fits=needed(context, batch) <= memory,
        fewest_ranks=fewest,
        fewest_ranks_bytes=fewest and needed(context, batch, fewest),
        longest_context=most(contexts, lambda each: needed(each, batch)),
        largest_batch=most(list(range(1, _MOST_BATCH + 1)), lambda each: needed(context, each)),
        ceiling_tokens_a_second=card.ceiling(sizing.decode_step_bytes(config.split(ranks), dtype, quantize, context)),
    )
