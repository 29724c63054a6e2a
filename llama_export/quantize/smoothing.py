"""Evening out the inputs of a block's matrices, as SmoothQuant and AWQ do, with no change to what it computes."""

import torch
from torch import Tensor

from llama_export.quantize.rounding import tiles
from llama_torch.config import Config

# Each matrix, and the layer whose last outputs its inputs are proportional to.
_FEEDERS = {"out.weight": "qkv", "qkv.weight": "attention_norm", "gate_up.weight": "mlp_norm", "down.weight": "gate_up"}
_MOST_DOUBLINGS = 6
_UNSEEN = 0.3  # of a typical energy: an input that is quiet on this text may not be on another


def _column_energy(matrix: Tensor) -> Tensor:
    return torch.stack([tile.float().square().sum(0) for tile in tiles(matrix)]).sum(0)


def _balance(energy: Tensor, weight_energy: Tensor, bits: int) -> Tensor:
    """At 8 bits inputs and weights share the unevenness. At 4 bits the weights, being coarser, take a quarter of it."""
    sizes = torch.stack([energy + _UNSEEN * energy.median(), weight_energy]).clamp(min=1e-30).log2() / 2
    doublings = (sizes[0] - sizes[1]) * bits / 16
    return (doublings - doublings.median()).clamp(-_MOST_DOUBLINGS, _MOST_DOUBLINGS).exp2()


def divisors(matrix: Tensor, energy: Tensor, bits: int) -> Tensor:
    """A factor for each input, given its mean square: divide the input by it, and multiply its weights."""
    return _balance(energy, _column_energy(matrix), bits)


def smooth(config: Config, weights: dict[str, Tensor], energies: dict[str, Tensor], bits: int) -> dict[str, Tensor]:
    """Fold each matrix's divisors into the layer before it, and return them. Changes the fp32 `weights` in place."""
    found = {}
    columns = {name: _column_energy(weights[name]) for name in _FEEDERS}
    for name, feeder in _FEEDERS.items():
        # The heads that read the same values have to share their divisors.
        shape = (config.kv_heads, -1, config.head_dim) if feeder == "qkv" else (1, 1, -1)
        energy, weight_energy = energies[name].view(shape), columns[name].view(shape)
        by = _balance(energy.sum(1, keepdim=True), weight_energy.sum(1, keepdim=True), bits)
        found[name] = by.expand_as(energy).flatten()
        weights[name] *= found[name]
        for kind in ("weight", "bias"):
            if (source := weights.get(f"{feeder}.{kind}")) is not None:
                source[-by.numel() :].movedim(0, -1).div_(by.flatten())
    return found
