"""Carrying the matrices of a GPTQ or AWQ checkpoint into an artifact with their values unchanged."""

from dataclasses import replace

import torch

from llama_export.artifact.manifest import DTYPES
from llama_export.progress import log
from llama_export.quantize.plan import Plan
from llama_export.sizing import largest_block
from llama_ops.layouts import SIGNED
from llama_ops.quantized import QuantizedWeight
from llama_torch.checkpoint.prequantized import Prequantized
from llama_torch.errors import Error


def carried_format(source: Prequantized, plan: Plan) -> str:
    return f"int{source.bits}"


def check_carriable(source: Prequantized, plan: Plan, calibration: str | None) -> None:
    held = f"This {source.method.upper()} checkpoint is int{source.bits} already, and is not quantized a second time"
    if plan.format not in (None, carried_format(source, plan)):
        raise Error(f"{held}. Leave --quantize out, or export the unquantized model.")
    if calibration:
        raise Error(f"{held}. Leave --calibration out.")
    if plan.dtype not in (torch.float32, getattr(torch, DTYPES[source.dtype])):
        log.warning(f"The checkpoint's scales are {source.dtype}, and --dtype rounds them. Leave it out to keep them.")


def carried(weight: QuantizedWeight | None, plan: Plan) -> QuantizedWeight | None:
    """The same matrix in blocks that the target has kernels for; None if there are no such blocks."""
    if weight is None:
        return None
    whole_rows = plan.layout == SIGNED and weight.bits == 8 and weight.block == weight.shape[1]
    if not (block := weight.block if whole_rows else largest_block(weight.block)):
        return None
    if plan.layout == SIGNED and (weight.scales <= 0).any():
        weight = _with_positive_scales(weight)
    repeats = weight.block // block
    zeros = None if weight.zeros is None else weight.zeros.repeat_interleave(repeats, 1)
    weight = replace(weight, scales=weight.scales.repeat_interleave(repeats, 1).to(plan.dtype), zeros=zeros)
    return replace(weight, layout=plan.layout, input_bits=plan.input_bits)


def _with_positive_scales(weight: QuantizedWeight) -> QuantizedWeight:
    """As TensorRT demands. A block with a negative scale is mirrored; one with none gets codes that mean zero."""
    scales, top = weight.scales.unsqueeze(-1), 2**weight.bits - 1
    codes = weight.unpacked().unflatten(1, (-1, weight.block))
    zeros = torch.full_like(codes[..., :1], weight.middle) if weight.zeros is None else weight.zeros.unsqueeze(-1)
    codes, zeros = (
        torch.where(scales < 0, top - numbers, numbers).where(scales != 0, weight.middle) for numbers in (codes, zeros)
    )
    positive = weight.scales.abs().where(weight.scales != 0, 1)
    return QuantizedWeight.of(codes.flatten(1), positive, weight.bits, zeros.squeeze(-1), weight.order)
