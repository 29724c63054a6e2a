"""Each kernel against its byte floor, and batch-1 decode on the kernels beside transformers. Needs an NVIDIA GPU.

    python -m benchmarks.gpu_kernels

Weights are seeded random numbers made on the device. A decode rate counts only where `parity` has passed.
"""

import gc
import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from benchmarks.gpu_jobs import Figures, all_passed
from benchmarks.gpu_timing import mean_seconds
from benchmarks.published import PUBLISHED
from llama_export.artifact.probe import Probe
from llama_export.backends.protocol import Limits
from llama_export.backends.pytorch.eager import TorchBackend, load_decoder
from llama_export.backends.pytorch.triton_backend import KernelBackend
from llama_export.backends.selfcheck import replay_probe
from llama_export.profile.timing import step_seconds
from llama_ops.kernels import attention, linear, norm, rope, swiglu
from llama_ops.kernels.ops import KernelOps
from llama_ops.kernels.weights import dequantize
from llama_ops.quantized import QuantizedWeight, Weight, dense
from llama_ops.reference import Ops, Step
from llama_torch.checkpoint.architecture import parse_config
from llama_torch.checkpoint.fields import Fields
from llama_torch.config import Config
from llama_torch.decoder import Decoder, weight_shapes
from llama_torch.rope import rope_tables

DTYPE = torch.bfloat16
INT4_BLOCK = 128
SHAPES = {name: PUBLISHED[name] for name in ("llama-3.2-1b", "llama-3.1-8b")}
GOALS = {"llama-3.2-1b": {"bf16": 850}, "llama-3.1-8b": {"bf16": 170, "int4": 480}}  # tokens a second on an H100

DeviceWeights = dict[str, Weight]


class Sizes(NamedTuple):
    prompt: int = 128
    decoded: int = 256
    runs: int = 4  # the first warms up
    parity: int = 144  # enough for flash attention, and for attention to split its keys
    context: int = 8192  # of the attention kernel's timing
    prefill: int = 512  # rows in the timings of the kernels that only prefill uses
    copied: int = 1 << 30


SIZES = Sizes()


def config_of(fields: dict[str, Any]) -> Config:
    return parse_config(Fields(fields, "the shape"))


def random_weights(config: Config, form: str, device: torch.device) -> DeviceWeights:
    """In int4 the layers' matrices have blocks with zero points; the embedding and the head stay in 16 bits."""
    torch.manual_seed(0)

    def draw(name: str, shape: torch.Size) -> Weight:
        if len(shape) == 1:
            return torch.rand(shape, dtype=DTYPE, device=device) + 0.5
        if form == "bf16" or not name.startswith("layers"):
            return torch.randn(shape, dtype=DTYPE, device=device).mul_(shape[1] ** -0.5)
        blocks = (shape[0], max(shape[1] // INT4_BLOCK, 1))
        scales = (torch.rand(blocks, dtype=DTYPE, device=device) + 0.5) * (shape[1] ** -0.5 / 4.6)
        codes = torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8, device=device)
        return QuantizedWeight(codes, scales, 4, torch.randint(7, 9, blocks, dtype=torch.uint8, device=device))

    return {name: draw(name, shape) for name, shape in weight_shapes(config).items()}


def size(weight: Weight) -> int:
    parts = [weight] if isinstance(weight, Tensor) else vars(weight).values()
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


def bytes_per_token(config: Config, weights: DeviceWeights, context: int) -> int:
    """Every weight once, but only one row of an untied embedding; and the cache rows in use."""
    unread = 0 if config.tied_head else size(weights["embedding.weight"])
    cache = 2 * config.layers * config.kv_heads * config.head_dim * DTYPE.itemsize * context
    return sum(map(size, weights.values())) - unread + cache


def copy_rate(device: torch.device, count: int) -> float:
    """Bytes read and written each second by a large copy. It is a kernel's: a memcpy in a graph is a fifth slower."""
    source = torch.randint(256, (count // 4,), dtype=torch.int32, device=device)
    return 2 * count / mean_seconds([partial(torch.neg, source, out=torch.empty_like(source))], device)


def layer_calls(decoder: Decoder, index: int, sizes: Sizes) -> Iterator[tuple[str, Callable[[], object], int]]:
    """Each kernel on one layer's weights and on operands of its own, with the bytes that it must move."""
    config, block, device = decoder.config, decoder.layers[index], decoder.head.norm.weight.device
    noise = partial(torch.randn, dtype=DTYPE, device=device)
    x, q, gated = (
        noise(1, 1, width) for width in (config.hidden_size, block.attention.out.weight.shape[1], config.ffn_size)
    )
    cache = noise(2, 1, config.kv_heads, sizes.context, config.head_dim)
    rows = torch.arange(sizes.context, device=device)
    step = Step(rows[None, -1:], rows, *(table.to(device) for table in rope_tables(config, sizes.context)))
    arrivals = torch.zeros(attention.PROGRAMS, dtype=torch.int32, device=device)
    project = partial(
        linear.project_and_cache, x, block.attention_norm, block.attention.qkv, step, *cache, config.heads
    )
    gate = partial(linear.gated, x, block.mlp_norm, block.mlp.gate_up, config.activation)
    yield "norm, qkv, rope, cache write", project, size(block.attention.qkv.weight)
    yield "attention", partial(attention.attention, q, *cache, step.positions, 0, arrivals), cache.nbytes
    yield (
        "out, residual",
        partial(linear.linear, q, block.attention.out.weight, residual=x),
        size(block.attention.out.weight),
    )
    yield "norm, gate and up, swiglu", gate, size(block.mlp.gate_up.weight)
    weight = block.mlp.down.weight
    yield "down, residual", partial(linear.linear, gated, weight, residual=x), size(weight)
    yield "down, 8 rows", partial(linear.linear, noise(1, 8, config.ffn_size), weight), size(weight)
    if index == 0:
        head = decoder.head
        logits = partial(linear.linear, x, head.logits.weight, norm=head.norm, dtype=torch.float32)
        yield "norm, head", logits, size(head.logits.weight)
    if isinstance(weight, QuantizedWeight):
        yield "dequantize", partial(dequantize, weight, DTYPE), size(weight) + x.nbytes * config.ffn_size
        return
    widths = (config.hidden_size, config.hidden_size, block.attention.qkv.weight.shape[0], 2 * config.ffn_size)
    x, update, qkv, gate_up = (noise(1, sizes.prefill, width) for width in widths)
    step = step._replace(positions=rows[None, : sizes.prefill])
    yield "residual, norm", partial(norm.add_rms_norm, x, update, block.mlp_norm.weight, 1e-5), 4 * x.nbytes
    yield "rope, cache write", partial(rope.rope_and_cache, qkv, None, step, *cache, config.heads), 2 * qkv.nbytes
    yield "swiglu", partial(swiglu.swiglu, gate_up, config.activation), gate_up.nbytes * 3 // 2


def time_kernels(
    config: Config, weights: DeviceWeights, sizes: Sizes, rate: float, device: torch.device
) -> dict[str, Any]:
    """A kernel runs on every layer in turn, as in a step: on a single layer it would be reading the L2 cache."""
    decoder = load_decoder(config, KernelOps(device), weights.__getitem__)
    calls: dict[tuple[str, int], list[Callable[[], object]]] = {}
    for index in range(config.layers):
        for name, call, moved in layer_calls(decoder, index, sizes):
            calls.setdefault((name, moved), []).append(call)

    report = {}
    for (name, moved), each in calls.items():
        taken = mean_seconds(each, device)
        report[name] = {"bytes": moved, "microseconds": taken * 1e6, "times_the_floor": taken * rate / moved}
    return report


class _Plain(Ops):
    """The reference, computing in `dtype` on matrices that are widened one at a time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def embedding(self, token_ids: Tensor, table: Tensor) -> Tensor:
        return super().embedding(token_ids, table).to(self._dtype)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        return F.linear(x, dense(weight).to(x.dtype), bias)


def parity(backend: KernelBackend, config: Config, weights: DeviceWeights, length: int) -> dict[str, Any]:
    """The check that every artifact gets on a GPU: divergence from plain fp32, judged by what plain bf16 costs."""
    token_ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, length))

    def plain_logits(dtype: torch.dtype) -> np.ndarray:
        decoder = load_decoder(config, _Plain(dtype), weights.__getitem__)
        plain = TorchBackend(decoder, Limits(config.vocab_size, length, 1, length))
        plain.cache = plain.cache.to(dtype)
        return np.concatenate([plain.call(row[None], np.array([0]), keep=length).logits for row in token_ids])

    replay = replay_probe(backend, Probe(token_ids, plain_logits(torch.float32), plain_logits(DTYPE)), "bf16")
    return {**asdict(replay), "passed": replay.passed}


def decode_rate(generate: Callable[[], np.ndarray], runs: int) -> float:
    """Tokens a second, the median over the runs after the first. `generate` gives the seconds of each step.

    The first eighth of a run is left out: it holds the prefill, and torch.compile may record its graph again there.
    """
    _warm_up, *timed = (generate() for _ in range(runs))
    return statistics.median(1 / float(steps[len(steps) // 8 + 1 :].mean()) for steps in timed)


class _Streamer(list[float]):
    """When transformers handed over the prompt, and then each token."""

    def put(self, _: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_rate(fields: dict[str, Any], sizes: Sizes, device: torch.device) -> float:
    """On a GPU, `generate` with a static cache runs its decode step under torch.compile with CUDA graphs."""
    import transformers

    with device:
        config = transformers.AutoConfig.for_model(**fields | {"eos_token_id": None})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    prompt = torch.arange(sizes.prompt, device=device)[None]
    options = {"max_new_tokens": sizes.decoded, "do_sample": False, "cache_implementation": "static"}

    def generate() -> np.ndarray:
        model.generate(prompt, streamer=(times := _Streamer()), **options)
        return np.diff(times)

    try:
        return decode_rate(generate, sizes.runs)
    finally:
        torch.compiler.reset()  # or the next model's sizes would be compiled as dynamic


def measure(config: Config, form: str, sizes: Sizes, rate: float, device: torch.device) -> Figures:
    weights = random_weights(config, form, device)
    context = max(sizes.prompt + sizes.decoded, sizes.parity)
    moved = bytes_per_token(config, weights, sizes.prompt + sizes.decoded // 2)
    limits = Limits(config.vocab_size, context, 1, context)
    with closing(KernelBackend(config, weights.__getitem__, limits, DTYPE, device)) as backend:
        yield "parity", parity(backend, config, weights, sizes.parity)
        speed = decode_rate(partial(step_seconds, backend, range(sizes.prompt), sizes.decoded), sizes.runs)
    yield "decode", {"tokens_per_second": speed, "bytes_per_token": moved, "at_the_copy_rate": rate / moved}
    yield "kernels", time_kernels(config, weights, sizes, rate, device)


def _attempt(name: str, work: Figures) -> Figures:
    """Neither a small card nor a failure costs the figures that follow."""
    try:
        gc.collect()
        torch.cuda.empty_cache()  # it raises too, once a kernel has faulted
        yield from ((f"{name}: {part}", each) for part, each in work)
    except torch.OutOfMemoryError:
        yield name, {"skipped": "does not fit in this GPU's memory"}
    except Exception:
        yield name, {"error": traceback.format_exc(limit=-8)}


def figures(shape: str, fields: dict[str, Any], sizes: Sizes = SIZES, device: str = "cuda") -> Figures:
    config, place = config_of(fields), torch.device(device)
    rate = copy_rate(place, sizes.copied)
    yield (
        "setting",
        {
            "device": torch.cuda.get_device_name(place) if place.type == "cuda" else "CPU",
            "versions": {"torch": torch.__version__, "triton": triton.__version__},
            "sizes": sizes._asdict(),
            "copy_bytes_per_second": rate,
            "goals_on_an_h100": GOALS.get(shape),
        },
    )
    for form in ("bf16", "int4"):
        yield from _attempt(form, measure(config, form, sizes, rate, place))


def transformers_figures(fields: dict[str, Any], sizes: Sizes = SIZES, device: str = "cuda") -> Figures:
    def decode() -> Figures:
        yield "decode", {"tokens_per_second": transformers_rate(fields, sizes, torch.device(device))}

    return _attempt("transformers", decode())


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU, and a CUDA build of PyTorch.")
    results = {}
    for shape, fields in SHAPES.items():
        for name, each in chain(figures(shape, fields), transformers_figures(fields)):
            print(json.dumps(line := {f"{shape}, {name}": each}), flush=True)
            results |= line
    raise SystemExit(not all_passed(results))
