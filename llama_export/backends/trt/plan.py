"""An engine's plan: which kernels each kind of step runs, the bytes that they move, and what is wasteful in that.

The bytes are arithmetic on the listed tensors, each counted once for each kernel that reads or writes it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from llama_export.artifact.contract import CallShape
from llama_export.artifact.engine_form import BOTH, SLICES, WHOLE, EngineForm, can_fuse, rows_read
from llama_export.artifact.manifest import Manifest
from llama_export.backends.cuda.backend import bucket
from llama_export.backends.trt.kernels import Kernel, Operand, activation_bytes, kernels_by_profile
from llama_export.backends.trt.profiles import DECODE, PREFILL, WHOLE_DECODE, profile_for
from llama_export.progress import log
from llama_export.sizing import BITS, cache_values_read
from llama_torch.config import GENERATE, Config

DEQUANTIZE, CACHE_COPY, UNFUSED_ATTENTION = "stand-alone dequantize", "cache copy", "unfused attention"

_DRAFT_TOKENS = 5
_CONTEXTS = (256, 2048, 8192, 32_768)  # the bytes are given for these, and for the engine's own
# A kernel that serves several ops is listed under the first of these.
_OPS = ("Linear", "CachedAttention", "SwiGLU", "RoPE", "RMSNorm", "Embedding")

Plan = dict[str, Any]


def read_plan(lines: Sequence[str], manifest: Manifest, form: EngineForm, weights: int) -> Plan | None:
    """None unless the lines account for every product and every attention of every profile.

    `weights` is the bytes of them that a step must read.
    """
    profiles, capacity = kernels_by_profile(lines), manifest.max_context
    names = {PREFILL: "prefill", DECODE: "decode"}
    if form.cache_access == BOTH:
        names |= {DECODE: "short decode", WHOLE_DECODE: "decode"}
    if not all(_is_complete(profiles.get(index, []), manifest.config, weights) for index in names):
        return None

    def traffic(tokens: int, context: int) -> dict[str, int]:
        keys = bucket(context, capacity)
        keys = rows_read(form.cache_access, keys, capacity) if tokens == 1 else keys
        shape = CallShape(1, tokens, keys, tokens)
        moved = _bytes_moved(profiles[profile_for(shape, form.cache_access, capacity)], shape, manifest, form)
        least = weights + cache_values_read(manifest.config, context) * BITS[manifest.dtype] // 8
        return {"tokens": tokens, "context": context, "bytes": moved, "least_bytes": least}

    contexts = [*(context for context in _CONTEXTS if context < capacity), capacity]
    return {
        "profiles": {
            name: {"kernels": _by_op(profiles[index]), "waste": _waste(profiles[index], manifest.config)}
            for index, name in names.items()
        },
        "steps": [traffic(tokens, context) for tokens in (1, _DRAFT_TOKENS) for context in contexts],
        "activation_bytes": activation_bytes(lines),
    }


def avoidable_waste(plan: Plan, cache_access: str) -> dict[str, list[str]]:
    """By profile. A copy of the cache is not listed where TensorRT has no better way."""
    found = {}
    for name, profile in plan["profiles"].items():
        in_place = name == "decode" and cache_access in (WHOLE, BOTH)
        if waste := [kind for kind in profile["waste"] if kind != CACHE_COPY or in_place]:
            found[name] = waste
    return found


def warn_of_waste(plan: Plan | None, dtype: str, form: EngineForm) -> None:
    if plan is None:
        log.warning("The engine is built, but this TensorRT's list of kernels could not be read: its plan is unchecked")
    elif waste := avoidable_waste(plan, form.cache_access):
        found = "; ".join(f"{', '.join(kinds)} in {name}" for name, kinds in waste.items())
        cure = "Compare its speed with --target cuda"
        if dtype == "fp32":
            cure = "TensorRT fuses little in fp32: export with --dtype bf16 or fp16"
        log.warning("The engine's plan is wasteful: %s. `llama-export inspect` shows the cost. %s.", found, cure)


def _is_complete(kernels: list[Kernel], config: Config, weights: int) -> bool:
    ops = {"/".join(node.split("/")[:2]) for kernel in kernels for node in kernel.nodes}
    in_a_layer = ("CachedAttention_0", *(f"Linear_{index}" for index in range(4)))
    head = ["head/Linear_0"] if config.task == GENERATE else []  # a product with one label becomes a sum
    expected = {*head, *(f"layers.{layer}/{op}" for layer in range(config.layers) for op in in_a_layer)}
    caches = {operand.name[:7] for kernel in kernels for operand in kernel.inputs if operand.is_cache}
    constants = sum(operand.fixed_size * operand.bits // 8 for kernel in kernels for operand in kernel.constants)
    listed = len(caches) == 2 and constants >= 0.9 * weights and all(kernel.outputs for kernel in kernels)
    return listed and expected <= ops


def _by_op(kernels: list[Kernel]) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kernel in kernels:
        op = next((op for op in _OPS if any(f"/{op}_" in node for node in kernel.nodes)), "other")
        counts[op][re.sub(r".*/|_\d+( \[profile \d+\])?$", "", kernel.name)] += 1
    return {op: dict(counts[op]) for op in (*_OPS, "other") if op in counts}


def _is_attention(kernel: Kernel) -> bool:
    return "mha" in kernel.name.lower() or kernel.computes("GroupedAttention")


def _matrices_written(kernel: Kernel, config: Config) -> int:
    """How many whole matrices of floats it makes from codes, for another kernel to read."""
    reads_codes = any(operand.bits <= 8 for operand in kernel.constants) or kernel.computes("DequantizeLinear")
    return reads_codes * sum(
        -1 not in out.shape and sum(size >= config.head_dim for size in out.shape) > 1 and not out.is_cache
        for out in kernel.outputs
    )


def _waste(kernels: list[Kernel], config: Config) -> dict[str, int]:
    """How many matrices, or layers, suffer each."""
    fused = [kernel for kernel in kernels if _is_attention(kernel)]
    in_place = sum(sum(operand.is_cache for operand in kernel.inputs) >= 2 for kernel in fused)
    counts = {
        DEQUANTIZE: sum(_matrices_written(kernel, config) for kernel in kernels),
        CACHE_COPY: config.layers - in_place,
        UNFUSED_ATTENTION: config.layers - len(fused),
    }
    return {kind: count for kind, count in counts.items() if count > 0}


def _bytes_moved(kernels: list[Kernel], shape: CallShape, manifest: Manifest, form: EngineForm) -> int:
    """For one sequence. A size that varies counts the tokens, except in the cache and its copies."""
    config, total = manifest.config, 0
    copies: dict[str, int] = {}  # the values in each copy of a cache

    def size(operand: Operand, rows: int) -> int:
        values = operand.fixed_size * (shape.tokens if -1 in operand.shape else 1)
        if operand.is_cache:
            values = rows * config.kv_heads * config.head_dim
        return copies.get(operand.name, values) * operand.bits // 8

    for kernel in kernels:
        rows = _rows(kernel, shape, config, form)
        sources = [operand for operand in kernel.inputs if operand.is_cache or operand.name in copies]
        if sources and not (_is_attention(kernel) or kernel.computes("MatMul") or _updates(kernel)):
            # Repl is a copy for each head of a group, or else padding, where the graph has grouped the heads itself.
            repeats = "Repl" in kernel.name and can_fuse(config.head_dim, manifest.dtype)
            heads = config.heads if repeats else config.kv_heads
            wide = (out for out in kernel.outputs if config.head_dim in out.shape)
            copies |= {out.name: rows * heads * config.head_dim for out in wide}
        looks_up = "Gath" in kernel.name and not _matrices_written(kernel, config)  # a row of a table
        operands = {*kernel.inputs, *kernel.outputs, *([] if looks_up else kernel.constants)}
        total += sum(size(operand, rows) for operand in operands)
    return total


def _updates(kernel: Kernel) -> bool:
    return any(operand.is_cache for operand in kernel.outputs)


def _rows(kernel: Kernel, shape: CallShape, config: Config, form: EngineForm) -> int:
    """How many rows of a cache the kernel touches."""
    if _updates(kernel):
        return shape.tokens
    layers = [found[1] for operand in kernel.inputs if (found := re.match(r"[kv]_cache\.(\d+)", operand.name))]
    window = config.window(int(layers[0])) if layers and form.cache_access == SLICES else 0
    return min(shape.keys, window + shape.tokens - 1) if window else shape.keys
