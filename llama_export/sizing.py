"""How large a model is, and what exporting and running it need, from its config alone. Sizes are in bytes."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from llama_export.artifact.contract import longest_chunk
from llama_export.artifact.engine_form import COPY_COST, SLICES, WHOLE, EngineForm, best_cache_access
from llama_export.artifact.manifest import ENGINE, MODEL, WEIGHTS, Manifest
from llama_export.targets import Target
from llama_torch.config import EMBED, Config
from llama_torch.errors import Error

GB = 10**9
BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4, "fp8": 8}
BLOCKS = (128, 64, 32, 16)  # quantized inputs that share a scale: those that every target has kernels for
WIDENED_SHARE = 0.05  # of an int4 model's matrices, the most that may take 8 bits
DEFAULT_CONTEXT = 2048

_EXPORT_LIBRARIES = 600 * 10**6  # PyTorch, ONNX and the tracer
_RUN_LIBRARIES = 300 * 10**6
_GPU_LIBRARIES = GB  # in RAM
_CUDA_CONTEXT = 600 * 10**6  # with its kernels and graphs; no builder reports it
_NCCL_BUFFERS = GB  # for a rank; a guess
_FIXED_WORKSPACE = 8 << 20
_SCORE_BYTES = 8  # for each score of unfused attention, before and after the softmax
_CALIBRATION_TOKENS = 16_000  # in the built-in text
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Needs:
    export_ram: int
    disk: int  # the artifact
    run_ram: int
    run_gpu: int  # for each rank; 0 where the target runs on the CPU


def _table(config: Config) -> int:
    """Values in the embedding, and in an untied head."""
    return config.vocab_size * config.hidden_size


def _tables(config: Config) -> int:
    head = 0 if config.tied_head or config.task == EMBED else config.head_rows * config.hidden_size
    return _table(config) + head


def _qkv_rows(config: Config) -> int:
    return (config.heads + 2 * config.kv_heads) * config.head_dim


def _layer_matrices(config: Config) -> int:
    return config.hidden_size * (_qkv_rows(config) + config.heads * config.head_dim + 3 * config.ffn_size)


def _vectors(config: Config) -> int:
    """Values in all norms and biases."""
    layer = (
        2 * config.hidden_size
        + config.qk_norm * 2 * config.head_dim
        + config.qkv_bias * _qkv_rows(config)
        + config.out_bias * config.hidden_size
        + config.mlp_bias * (2 * config.ffn_size + config.hidden_size)
    )
    return config.layers * layer + config.hidden_size


def parameters(config: Config) -> int:
    return _tables(config) + config.layers * _layer_matrices(config) + _vectors(config)


def largest_block(width: int) -> int | None:
    return next((block for block in BLOCKS if width % block == 0), None)


def weight_bytes(config: Config, precision: str, dtype: str = "fp16") -> int:
    """Exact for fp32, fp16 and bf16. For a quantized model that computes in `dtype`, close to the most it can take."""
    if BITS[precision] > 8:
        return parameters(config) * BITS[precision] // 8
    scale = BITS[dtype] / (largest_block(config.hidden_size) or 1)  # each weight's share
    bits = 4 + 4 * WIDENED_SHARE + 1.25 * scale if precision == "int4" else 8 + scale  # zero points too
    matrices = config.layers * _layer_matrices(config)
    return int(matrices * bits + _tables(config) * (8 + scale) + _vectors(config) * BITS[dtype]) // 8


def cache_bytes(config: Config, dtype: str, context: int, batch: int = 1) -> int:
    return 2 * config.layers * batch * config.kv_heads * context * config.head_dim * int(BITS[dtype]) // 8


def cache_values_read(config: Config, context: int) -> int:
    """The least of one sequence's cache that a step must read."""
    rows = sum(min(context, config.window(layer) or context) for layer in range(config.layers))
    return 2 * rows * config.kv_heads * config.head_dim


def weights_read(folder: Path, config: Config) -> dict[str, int]:
    """The size of each stored weight that a step reads whole: all but the tables of which it looks up a row."""
    import onnx_ir as ir

    tables = ("rope.",) if config.tied_head else ("rope.", "embedding.")
    stored = ir.load(folder / MODEL).graph.initializers.items()
    return {name: each.const_value.nbytes for name, each in stored if each.const_value and not name.startswith(tables)}


def decode_step_bytes(config: Config, dtype: str, quantize: str | None, context: int) -> int:
    """About what an engine's plan moves for one token, with a cache of `context` rows that is full."""
    head_alone = replace(config, tied_head=True, vocab_size=config.head_rows)  # the embedding is only looked up
    weights = weight_bytes(head_alone, quantize or dtype, dtype)
    if best_cache_access(context, config.head_dim, dtype) == SLICES:
        return weights + COPY_COST * cache_values_read(config, context) * BITS[dtype] // 8
    return weights + cache_bytes(config, dtype, context)


def activation_bytes(config: Config, dtype: str, context: int, batch: int) -> int:
    """An engine's workspace, as TensorRT's builder reports it. The tests hold this to the builder."""
    form, element = EngineForm.of(config, dtype, context, batch), BITS[dtype] // 8
    if form.cache_access == SLICES and config.windows and all(config.windows):  # no layer copies more than its window
        context = min(context, max(config.windows) + form.max_chunk)
    copy = cache_bytes(config, dtype, context) // config.layers  # of one layer's K and V
    masks = len({config.window(layer) for layer in range(config.layers)})
    scores = context * (masks * element + form.decomposable * config.heads * _SCORE_BYTES)  # for each token
    products = element * max(3 * config.ffn_size + 2 * config.hidden_size, config.output_size)
    in_products = _FIXED_WORKSPACE + form.max_chunk * (products + masks * element * context)
    prefill = max(copy + form.max_chunk * scores, in_products)
    copies = 0 if form.cache_access == WHOLE else 1 + form.decomposable
    return max(prefill, form.max_batch * (copies * copy + scores + products))


def gpu_bytes(config: Config, dtype: str, context: int, batch: int, weights: int, activations: int) -> dict[str, int]:
    return {
        "weights": weights,
        "cache": cache_bytes(config, dtype, context, batch),
        "activations": activations,
        "logits": 4 * config.output_size * max(longest_chunk(context), batch),
        "CUDA context (estimated)": _CUDA_CONTEXT,
    } | ({"NCCL's buffers (estimated)": _NCCL_BUFFERS} if config.ranks > 1 else {})


def artifact_gpu_bytes(manifest: Manifest) -> dict[str, int]:
    """For each rank: by the artifact's own files, and by the builder's figure where it has one."""
    manifest = manifest.rank(0)
    sizes = manifest.config, manifest.dtype, manifest.max_context, manifest.max_batch
    planned = ((manifest.engine or {}).get("plan") or {}).get("activation_bytes")
    weights = manifest.files[ENGINE if manifest.engine else WEIGHTS]
    return gpu_bytes(*sizes, weights, planned or activation_bytes(*sizes))


def grouping_saves(config: Config, dtype: str, context: int, batch: int = 1) -> int:
    """How much larger the cache would be if each query head had its own K and V."""
    return cache_bytes(config, dtype, context, batch) * (config.heads // config.kv_heads - 1)


def build_ram(weights: int) -> int:
    """What TensorRT's builder holds at its peak, for a graph with this many bytes of weights."""
    return int(1.05 * weights) + 700 * 10**6 + _EXPORT_LIBRARIES  # measured: 0.67 GB beyond 0.27, 0.65 beyond 13.48


def default_context(config: Config) -> int:
    return min(DEFAULT_CONTEXT, config.max_positions)


def needs(
    config: Config, target: Target, dtype: str, quantize: str | None, max_context: int, max_batch: int, ranks: int = 1
) -> Needs:
    own = config.split(ranks)
    weights = weight_bytes(own, quantize or dtype, dtype)  # of one rank
    resident = ranks * (weights + cache_bytes(own, dtype, max_context, max_batch))
    # Export holds about three parts at a time: one as it is stored, and two converted. Quantizing works in fp32.
    largest_part = max(_table(config), _layer_matrices(config))
    copies = 1 if ranks > 1 and not quantize else 2  # a split export does not read ahead
    bits = BITS[config.dtype] + copies * BITS["fp32" if quantize else dtype]
    export_ram = _EXPORT_LIBRARIES + int(largest_part * bits) // 8
    if target.calibrates(quantize):
        export_ram += 4 * 4 * config.ffn_size**2  # calibration's correlations, and their factors
        export_ram += _CALIBRATION_TOKENS * (4 * 4 * config.hidden_size + 2 * config.ffn_size)
    disk = ranks * weights
    if target.has_engine:
        export_ram, disk = max(export_ram, build_ram(weights)), 2 * disk  # the graph's weights and the engine's
    if target.on_gpu:
        sizes = own, dtype, max_context, max_batch
        on_gpu = sum(gpu_bytes(*sizes, weights, activation_bytes(*sizes)).values())
        return Needs(export_ram, disk, run_ram=ranks * (_RUN_LIBRARIES + _GPU_LIBRARIES), run_gpu=on_gpu)
    return Needs(export_ram, disk, run_ram=_RUN_LIBRARIES + resident, run_gpu=0)


def check_resources(
    config: Config,
    target: Target,
    dtype: str,
    quantize: str | None,
    max_context: int,
    max_batch: int,
    destination_parent: Path,
    written: int = 0,
    ranks: int = 1,
) -> None:
    """Refuse an export for which this machine lacks the disk or the RAM. The folder need not exist yet.

    `written` is how much of the artifact is on disk already.
    """
    need = needs(config, target, dtype, quantize, max_context, max_batch, ranks)
    folder = destination_parent.resolve()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if need.disk - written > free:
        raise Error(
            f"The artifact needs {readable(need.disk - written)} of disk, and {folder} has {readable(free)} free. "
            "Free some space, write to another disk with -o, or shrink the model with --quantize."
        )
    if need.export_ram > (available := available_ram()):
        cure = "Close other programs or add swap"
        if target.has_engine:
            less = "--quantize or a larger --tensor-parallel" + " or --target cuda" * (ranks == 1)
            cure += f". TensorRT's builder holds all of an engine's weights at once: {less} needs less"
        raise Error(
            f"This export needs about {readable(need.export_ram)} of RAM, and {readable(available)} is free. {cure}."
        )


def available_ram() -> int:
    """What this process could hold, counting swap and what it holds already."""
    ram = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
        ram = min(ram, int(_CGROUP_LIMIT.read_bytes()))
    return ram + psutil.swap_memory().free


def readable(size: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", GB), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
