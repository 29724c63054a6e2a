"""Running one part of the decoder on trial weights, while watching what goes into its matrices."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from llama_export.quantize.rounding import round_inputs
from llama_ops.quantized import QuantizedWeight, Weight, dense
from llama_torch.decoder import weight_paths
from llama_torch.streamed import holding, run_part

Tap = Callable[[Tensor], Tensor | None]  # sees a matrix's input, and may replace it

MATRICES = ("qkv.weight", "out.weight", "gate_up.weight", "down.weight")
_BATCH = 1024  # tokens


def _rounded(weight: QuantizedWeight, x: Tensor) -> Tensor:
    gains = 1 if weight.gains is None else weight.gains
    if weight.order is None:
        return round_inputs(x * gains, weight.block, weight.rotation) / gains
    return round_inputs(x[..., weight.order], weight.block)[..., weight.order.argsort()]


def run(part: nn.Module, weights: Mapping[str, Weight], states: Tensor, taps: Mapping[str, Tap] = {}) -> Tensor:
    """The part's output for each sequence of `states`, with inputs rounded wherever the runtime would round them."""
    roundings = {
        name: partial(_rounded, held)
        for name, held in weights.items()
        if isinstance(held, QuantizedWeight) and held.input_bits == 8 and states.is_floating_point()
    }
    paths = weight_paths(part)
    with holding(part, {name: dense(held) for name, held in weights.items()}), ExitStack() as stack:
        for name, tap in [*roundings.items(), *taps.items()]:
            layer = part.get_submodule(paths[name].removesuffix(".weight"))
            stack.enter_context(layer.register_forward_pre_hook(lambda _, inputs, tap=tap: tap(*inputs)))
        with states.device:
            batches = states.split(max(1, _BATCH // states.shape[1]))
            outputs = [run_part(part, batch) for batch in batches]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]  # logits are worth not copying
