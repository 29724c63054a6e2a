"""How far an honest artifact of each precision may be from the eager model in fp32.

No limit depends on how well the artifact scored. docs/verify.md has the sound runs that they were set from.
"""

import math
from dataclasses import replace

from llama_export.artifact.manifest import Manifest
from llama_export.artifact.probe import Probe
from llama_export.backends.selfcheck import rounding_tolerance
from llama_export.verify.results import Thresholds

FP32 = Thresholds(kl=1e-6, max_kl=1e-5, relative_error=1e-3, top1=0.98, cache_error=1e-3)
OP_ERROR = {"fp32": 1e-3, "fp16": 2e-2}
_CACHE_ERROR = {"fp16": 2e-2, "bf16": 0.1}

_WORST_TO_MEAN, _ONE_TO_MEAN = 20, 4
_FEW = 16  # positions
_ROUNDING_CEILING = {"fp16": 0.01, "bf16": 0.05}
_ROUNDED_INPUTS = {
    "int8": Thresholds(kl=0.015, kl_of_one=0.1, max_kl=0.25, top1=0.85, cache_error=0.1),
    "int4": Thresholds(kl=0.03, kl_of_one=0.2, max_kl=0.5, top1=0.85, cache_error=0.15),
}
_ROUNDED_PRODUCT_ERROR = 0.07
_QUANTIZED = {
    "int8": Thresholds(kl=0.02, kl_of_one=0.13, sure_top1=0.95),
    "fp8": Thresholds(kl=0.1, kl_of_one=0.4, sure_top1=0.9),
    "int4": Thresholds(kl=0.6, kl_of_one=2.0, sure_top1=0.8),
}
# A checkpoint's own codes are kept, so only the two ends' 8 bits and the rounded inputs are left to pay for.
_IMPORTED_INT4 = Thresholds(kl=0.05, kl_of_one=0.33, sure_top1=0.95)


def rounds_inputs(manifest: Manifest) -> bool:
    """The CPU's quantized kernels round the activations to 8 bits too, unless a checkpoint was only carried over."""
    return manifest.spec.rounds_inputs and bool(manifest.quantization and not manifest.quantization.get("exact"))


def computes_in(manifest: Manifest, on_cpu: bool) -> str:
    return "fp32" if on_cpu and manifest.dtype == "bf16" else manifest.dtype


def _rounding(manifest: Manifest, probe: Probe) -> Thresholds:
    """What 16 bits cost differs from model to model, and the probe has measured it.

    One logit can move by more than 1 in honest bf16, so the distributions are judged and not the largest error.
    """
    kl = min(rounding_tolerance(probe, manifest.dtype), _ROUNDING_CEILING[manifest.dtype])
    return Thresholds(
        kl, _WORST_TO_MEAN * kl, top1=0.95 if manifest.dtype == "fp16" else 0.85, kl_of_one=_ONE_TO_MEAN * kl
    )


def arithmetic(manifest: Manifest, probe: Probe, on_cpu: bool) -> Thresholds:
    """Against the eager model on the same weights."""
    if rounds_inputs(manifest):
        return _ROUNDED_INPUTS[manifest.precision]
    if computes_in(manifest, on_cpu) == "fp32":
        return FP32
    return replace(_rounding(manifest, probe), cache_error=_CACHE_ERROR[manifest.dtype])


def overall(manifest: Manifest, probe: Probe, max_kl: float | None) -> Thresholds:
    """Against the original.

    A sequence's first token carries huge values that later layers cancel, so rounded weights can move its logits far
    more than others. No token is chosen from them if the prompt goes on, and they would swamp a short one's mean.
    """
    if not manifest.quantization:
        return _rounding(manifest, probe)
    if max_kl is not None:
        limits = Thresholds(kl=max_kl)
    elif manifest.quantization.get("exact"):  # the checkpoint's own codes, and nothing else rounded
        return replace(FP32, cache_error=None) if manifest.dtype == "fp32" else _rounding(manifest, probe)
    elif manifest.precision == "int4" and manifest.quantization.get("imported"):
        limits = _IMPORTED_INT4
    else:
        limits = _QUANTIZED[manifest.precision]
    return replace(limits, skips_first=True)


def mean_kl(limits: Thresholds, positions: int) -> float:
    """A mean over few positions scatters more, as one over their number's root."""
    return max(limits.kl, (limits.kl_of_one or 0) / math.sqrt(positions)) if positions < _FEW else limits.kl


def op_error(manifest: Manifest, op: str) -> float:
    """For one op of the graph on the CPU, given the same input as its eager twin."""
    if rounds_inputs(manifest) and op.startswith("Linear"):
        return _ROUNDED_PRODUCT_ERROR
    return OP_ERROR[computes_in(manifest, on_cpu=True)]
