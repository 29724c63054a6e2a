"""Carrying the matrices of a quantized checkpoint into an artifact with their values unchanged."""

from dataclasses import replace

import torch

from llama_export.artifact.manifest import DTYPES
from llama_export.progress import log
from llama_export.quantize.plan import Plan
from llama_export.sizing import largest_block, readable, weight_bytes
from llama_export.targets import Target
from llama_ops.layouts import SIGNED
from llama_ops.quantized import QuantizedWeight
from llama_torch.checkpoint import Checkpoint
from llama_torch.checkpoint.prequantized import Prequantized
from llama_torch.checkpoint.prequantized.scheme import WHOLE, Scheme
from llama_torch.errors import Error


def kept_format(scheme: Scheme, target: Target, wanted: str | None) -> str | None:
    """The format of an artifact that keeps the checkpoint's codes; None if it is made from their values instead.

    Of several, fp8 names it, since that decides which GPUs it runs on; and otherwise the narrowest.
    """
    formats = {codes.format for codes in scheme.kinds if codes.format != "fp8" or codes.columns == WHOLE}
    formats &= {*target.formats} - ({"fp8"} if wanted not in (None, "fp8") else set())
    return next((format for format in ("fp8", "int4", "int8") if format in formats), None)


def carried_format(source: Prequantized, plan: Plan) -> str:
    format = kept_format(source.scheme, plan.target, plan.format)
    assert format
    return format


def settle_import(checkpoint: Checkpoint, plan: Plan, dtype: str) -> Checkpoint:
    """Say what becomes of a quantized checkpoint. One whose codes cannot be kept goes on as an ordinary model."""
    if not (source := checkpoint.prequantized):
        return checkpoint
    scheme, target = source.scheme, plan.target
    if scheme.also_rounds:
        log.info(f"The checkpoint's rounding of the {' and the '.join(scheme.also_rounds)} is left out.")
    if source.matrices and kept_format(scheme, target, plan.format):
        log.info(f"Keeping the checkpoint's codes: {scheme}")
        return checkpoint
    if scheme.targets and plan.format:
        log.warning(
            f"The checkpoint is {scheme}, and is rounded a second time, to {plan.format}. "
            "The error below is on top of its own; the unquantized model would give a better result."
        )
    elif scheme.targets:
        size, before = (readable(weight_bytes(checkpoint.config, each)) for each in (dtype, scheme.kinds[0].format))
        values = "exactly" if dtype == "fp32" else f"and rounded to {dtype}"
        merged = checkpoint.origin.get("lora")
        cause = "whose codes cannot hold an adapter" if merged else f"for which the {target.name} target has no kernel"
        log.warning(
            f"The checkpoint is {scheme}, {cause}. "
            f"It is dequantized {values}: the weights take {size} instead of about {before}, and run no faster than "
            "the unquantized model's. "
            "--quantize int8 makes them small and fast again, by rounding them a second time."
        )
    return replace(checkpoint, prequantized=None)


def check_carriable(source: Prequantized, plan: Plan, calibration: str | None) -> None:
    format = carried_format(source, plan)
    held = f"This {source.method} checkpoint is {format} already, and is not quantized a second time"
    if plan.format not in (None, format):
        raise Error(f"{held}. Leave --quantize out, or export the unquantized model.")
    if calibration:
        raise Error(f"{held}. Leave --calibration out.")
    if plan.dtype not in (torch.float32, getattr(torch, DTYPES[source.scale_dtype])):
        rounded = f"The checkpoint's scales are {source.scale_dtype}, and are rounded to the artifact's type."
        if source.scale_dtype == "fp32":
            log.info(rounded)
        else:
            log.warning(f"{rounded} Leave --dtype out to keep them.")


def carried(weight: QuantizedWeight | None, plan: Plan) -> QuantizedWeight | None:
    """The same matrix in blocks that the target has kernels for; None if there are no such blocks."""
    if weight is None:
        return None
    whole_rows = plan.layout == SIGNED and weight.bits == 8 and weight.block == weight.shape[1]
    if weight.codes.is_floating_point() and not (whole_rows and plan.format in (None, "fp8")):
        return None
    if not (block := weight.block if whole_rows else largest_block(weight.block)):
        return None
    weight = replace(weight, scales=weight.scales.to(plan.dtype))
    if plan.layout == SIGNED and (weight.scales <= 0).any():
        weight = _with_positive_scales(weight)
    repeats = weight.block // block
    zeros = None if weight.zeros is None else weight.zeros.repeat_interleave(repeats, 1)
    weight = replace(weight, scales=weight.scales.repeat_interleave(repeats, 1), zeros=zeros)
    return replace(weight, layout=plan.layout, input_bits=plan.input_bits)


def _with_positive_scales(weight: QuantizedWeight) -> QuantizedWeight:
    """As TensorRT demands. A block with a negative scale is mirrored; one with none gets codes that mean zero."""
    positive = weight.scales.abs().where(weight.scales != 0, 1)
    if weight.codes.is_floating_point():  # with one scale a row
        return replace(weight, codes=(weight.codes.float() * weight.scales.sign()).to(weight.codes), scales=positive)
    scales, top = weight.scales.unsqueeze(-1), 2**weight.bits - 1
    codes = weight.unpacked().unflatten(1, (-1, weight.block))
    zeros = torch.full_like(codes[..., :1], weight.middle) if weight.zeros is None else weight.zeros.unsqueeze(-1)
    codes, zeros = (
        torch.where(scales < 0, top - numbers, numbers).where(scales != 0, weight.middle) for numbers in (codes, zeros)
    )
    return QuantizedWeight.of(codes.flatten(1), positive, weight.bits, zeros.squeeze(-1), weight.order)
