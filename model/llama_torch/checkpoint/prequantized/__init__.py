"""Checkpoints that are quantized already. Each matrix reads as its exact values in fp32, or as its codes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from llama_ops.quantized import QuantizedWeight
from llama_torch.checkpoint.architecture import DTYPE_NAMES
from llama_torch.checkpoint.layout import EMBEDDING, HEAD, sources
from llama_torch.checkpoint.prequantized.matrices import GptqMatrix, Matrix, ScaledMatrix, stacked
from llama_torch.checkpoint.prequantized.scheme import Scheme
from llama_torch.checkpoint.stored import StoredTensors
from llama_torch.config import Config
from llama_torch.errors import Error

# How another runtime would round the activations and the cache. The weights mean the same without them.
_RUN_TIME_SCALES = re.compile(
    r".+\.(?:(?:input|output|activation|q|k|v|kv|prob|prob_output)_(?:scale|zero_point)|input_scale_ub)"
)


@dataclass(frozen=True)
class Prequantized:
    scheme: Scheme
    scale_dtype: str
    # By the decoder's names. None from one whose fused pieces do not make one quantized matrix.
    matrices: Mapping[str, Callable[[], QuantizedWeight | None]]

    @property
    def method(self) -> str:
        return self.scheme.method


def adopt(config: Config, weights: StoredTensors, scheme: Scheme, source: str) -> StoredTensors:
    """Check each quantized module, and put one matrix in the place of its parts."""
    weights = {name: tensor for name, tensor in weights.items() if not _RUN_TIME_SCALES.fullmatch(name)}
    kind = GptqMatrix if scheme.method in ("gptq", "awq") else ScaledMatrix
    expected = {name: shape for _, pieces in sources(config) for name, shape in pieces.items()}
    for name, shape in (expected | {HEAD: expected[EMBEDDING]}).items():
        module = name.removesuffix(".weight")
        parts = {part: weights[f"{module}.{part}"] for part in kind.PARTS if f"{module}.{part}" in weights}
        plain = parts.keys() <= {"weight"} and all(part.dtype.itemsize > 1 for part in parts.values())
        if plain or len(shape) != 2 or not (codes := scheme.codes_of(module)):
            continue
        matrix = kind(shape, torch.float32, scheme, codes, parts)
        if fault := matrix.fault():
            raise Error(
                f"{source} is a malformed {scheme.method} checkpoint: {module}.{fault}. "
                "Check that its quantization config belongs to these weights, or download it again."
            )
        for part in parts:
            del weights[f"{module}.{part}"]
        weights[name] = matrix
        bias = f"{module}.bias"  # AutoGPTQ gave every module one, of zeros
        if bias in weights and bias not in expected and not weights[bias].load().any():
            del weights[bias]
    if scheme.targets and not any(isinstance(weight, Matrix) for weight in weights.values()):
        raise Error(f"{source} has a quantization config and no quantized weights. Remove that config if it is stale.")
    return weights


def gather(config: Config, weights: StoredTensors, scheme: Scheme) -> tuple[Config, Prequantized]:
    """Of checked weights. The model takes the type of its scales if they have 16 bits, and otherwise of its norms."""
    matrices = {}
    for name, pieces in sources(config):
        # Not every target can look tokens up in every kind of codes, so an embedding is dequantized.
        if EMBEDDING not in pieces and any(isinstance(weights[piece], Matrix) for piece in pieces):
            matrices[name] = partial(stacked, [weights[piece] for piece in pieces])
    scales = {_name(each.parts[each.scales].dtype) for each in weights.values() if isinstance(each, Matrix)}
    scale_dtype = scales.pop() if len(scales) == 1 else "fp32"
    dtype = _name(weights["model.norm.weight"].dtype) if scale_dtype == "fp32" else scale_dtype
    return replace(config, dtype=dtype), Prequantized(scheme, scale_dtype, matrices)


def _name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(str(dtype).removeprefix("torch."), "fp32")  # which holds the powers of two of E8M0 too
