"""RoPE scaling, as a config or the user spells it."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llama_torch.checkpoint.fields import Fields
from llama_torch.config import Config, Rope
from llama_torch.errors import Error

_STATIC = ("linear", "ntk", "llama3", "yarn")
_ORIGINAL = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_KEYS = {
    *("type", "rope_type", "rope_theta", _PARTIAL, "factor", _ORIGINAL),
    *("low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor"),
    *("finetuned", "attn_factor"),  # published configs have these two, and transformers ignores them
}


def read_rope(config: Fields, positions: int) -> tuple[Rope, int]:
    """A config.json's RoPE, and the longest context that it serves. `positions` is the length that it states."""
    # As in transformers: the old section wins over the new, and a section's values over the top level's, but for one.
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    section = section.with_defaults({key: config.get(key) for key in ("rope_theta", _PARTIAL)})
    if config.get(_ORIGINAL) is not None:
        section = replace(section, values=section.values | {_ORIGINAL: config.count(_ORIGINAL)})
    if config.get("model_type") != "phi3":
        if section.number(_PARTIAL, 1) != 1:
            raise section.refuse(_PARTIAL, "Only phi3 models rotate part of each head.")
        return _parse(section, positions)
    if section.get(key := _kind_key(section)) in ("su", "yarn"):  # Phi-3's first names for it
        section = replace(section, values=section.values | {key: "longrope"})
    rope, positions = _parse(section, positions)
    return replace(rope, fraction=section.number(_PARTIAL, 1)), positions


def extend(config: Config, option: str | None) -> Config:
    """Apply an option such as "yarn:4", "yarn:4,beta_fast=16" or "longrope"."""
    if option is None:
        return config
    if config.rope.scaling == "longrope":
        return _lengthened(config, option)
    head, *settings = option.replace(" ", "").split(",")
    kind, _, factor = head.lower().partition(":")
    if kind == "longrope":
        raise Error("--rope-scaling longrope needs a model that was trained with it. For this one, try yarn:4.")
    if kind not in _STATIC or not factor:
        raise Error(f"--rope-scaling takes TYPE:FACTOR, such as yarn:4, not '{option}'. Types: {', '.join(_STATIC)}.")
    if config.rope.scaling in _STATIC:
        raise Error(
            f"This model already has {config.rope.scaling} RoPE scaling, and serves {config.max_positions:,} tokens. "
            "Scalings do not stack: leave out --rope-scaling."
        )
    pairs = [setting.partition("=") for setting in (f"factor={factor}", *settings)]
    values = {"rope_type": kind, "rope_theta": config.rope.theta} | {key: _value(text) for key, _, text in pairs}
    fields = Fields(values, "--rope-scaling")
    fields.number("factor", above=1)
    if _PARTIAL in values:
        raise fields.refuse(_PARTIAL, "Only the model's config can set that.")
    rope, positions = _parse(fields, config.max_positions)
    if kind == "llama3":
        positions = max(positions, int(rope.factor * rope.original_positions))
    return replace(config, rope=replace(rope, fraction=config.rope.fraction), max_positions=positions)


def _lengthened(config: Config, option: str) -> Config:
    rope = config.rope
    positions = round(rope.factor * rope.original_positions)
    if option.strip().lower() != "longrope":
        raise Error(
            f"This model has longrope scaling, and scalings do not stack. For up to {positions:,} tokens, "
            "use --rope-scaling longrope, with no factor."
        )
    return replace(config, rope=replace(rope, divisors=rope.long_divisors), max_positions=positions)


def llama3_rope(theta: float, factor: float, original: int = 8192, fast: float = 4.0, slow: float = 1.0) -> Rope:
    return Rope(theta, "llama3", factor, original, fast, slow)


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _kind_key(fields: Fields) -> str:
    return "rope_type" if fields.get("rope_type") else "type"


def _parse(fields: Fields, positions: int) -> tuple[Rope, int]:
    kind_key = _kind_key(fields)
    kind = fields.typed(kind_key, str, "default")
    if kind not in ("default", "dynamic", "longrope", *_STATIC):
        raise fields.refuse(kind_key, f"The RoPE scalings supported are dynamic, longrope, {', '.join(_STATIC)}.")
    for key in fields.values:
        if key not in _KEYS and fields.get(key) is not None:
            raise fields.refuse(key, "That RoPE parameter is unknown. Remove it if the model does not depend on it.")

    theta = fields.number("rope_theta", Rope.theta, above=1)
    if kind == "default":
        return Rope(theta), positions
    original = fields.count(_ORIGINAL, positions)
    if kind == "longrope":
        rope = _longrope(fields, theta, positions / original, original)
        return rope, positions if rope.divisors == rope.long_divisors else min(positions, original)
    if kind == "yarn":
        rope = _yarn(fields, theta, fields.number("factor", positions / original), original)
        return rope, max(positions, int(rope.factor * original))
    factor = fields.number("factor")
    if kind == "llama3":
        slow = fields.number("low_freq_factor", 1)
        return llama3_rope(theta, factor, original, fields.number("high_freq_factor", 4, above=slow), slow), positions
    return Rope(theta, kind, factor), positions if kind == "dynamic" else max(positions, int(factor * original))


def _longrope(fields: Fields, theta: float, stretch: float, original: int) -> Rope:
    def divisors(key: str) -> tuple[float, ...]:
        values = fields.typed(key, list)
        if not all(type(value) in (int, float) and 0 < value < 1e38 for value in values):
            raise fields.refuse(key, "It must be a list of numbers above 0.")
        return tuple(map(float, values))

    growth = math.log(max(fields.number("factor", stretch), 1)) / math.log(max(original, 2))
    return Rope(
        theta,
        "longrope",
        stretch,
        original,
        amplitude=fields.number("attention_factor", math.sqrt(1 + growth)),
        divisors=divisors("short_factor"),
        long_divisors=divisors("long_factor"),
    )


def _yarn(fields: Fields, theta: float, factor: float, original: int) -> Rope:
    def stated(key: str) -> float:  # transformers takes a zero for an absent value
        return fields.number(key) if fields.get(key) else 0.0

    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    rate, all_rate = stated("mscale"), stated("mscale_all_dim")
    amplitude = fields.number("attention_factor", growth(rate) / growth(all_rate) if rate and all_rate else growth(1))
    truncate = fields.flag("truncate", "truncate" not in fields.values)
    return Rope(
        theta, "yarn", factor, original, stated("beta_fast") or 32.0, stated("beta_slow") or 1.0, truncate, amplitude
    )
