"""Choosing the cheapest grid that each matrix of a block tolerates, by trying each on a few tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from llama_export.quantize.plan import Plan
from llama_export.quantize.rounding import Grid, nearest, round_inputs
from llama_export.quantize.trial import MATRICES, Tap, run
from llama_export.sizing import WIDENED_SHARE
from llama_torch.decoder import Block

# The disturbance that each way of rounding may cause.
_FOUR_BITS, _INPUTS = 1e-2, 1e-4
_FIRST_TOKEN = 6e-3  # of inputs: its small values drown long before any other token's


@dataclass
class _Trial:
    block: Block
    weights: dict[str, Tensor]
    states: Tensor

    def __post_init__(self) -> None:
        self.expected = run(self.block, self.weights, self.states)

    def disturbance(self, weights: dict[str, Tensor], taps: dict[str, Tap], rescalable: slice) -> Tensor:
        """For each position, the squared error of a token's state, over a typical token's squared size.

        A sequence's first token carries huge values that later layers cancel, so an error that is small beside them
        still counts. At the `rescalable` positions, an error that only rescales a state does not: the norms undo it.
        """
        error = run(self.block, self.weights | weights, self.states, taps) - self.expected
        along = F.normalize(self.expected[:, rescalable], dim=-1)
        error[:, rescalable] -= along * (along * error[:, rescalable]).sum(-1, keepdim=True)
        return error.square().sum(-1).mean(0) / self.expected.square().sum(-1).median()

    def bears_inputs(self, grids: dict[str, Grid]) -> bool:
        taps: dict[str, Tap] = {
            name: partial(round_inputs, block=grid.block, rotation=grid.rotation) for name, grid in grids.items()
        }
        errors = self.disturbance({}, taps, slice(1, None))  # huge values that are rescaled no longer cancel
        return bool(errors[0] <= _FIRST_TOKEN and errors[1:].mean() <= _INPUTS)

    def bears_weights(self, grids: dict[str, Grid]) -> bool:
        rounded = {name: nearest(self.weights[name], grid).dequantized() for name, grid in grids.items()}
        return bool(self.disturbance(rounded, {}, slice(None)).mean() <= _FOUR_BITS)


def _failing(bears: Callable[[dict[str, Grid]], bool], grids: dict[str, Grid]) -> list[str]:
    """Disturbances add up, so where a block bears them all at once, as most do, none is tried by itself."""
    if not grids or bears(grids):
        return []
    return [name for name, grid in grids.items() if len(grids) == 1 or not bears({name: grid})]


class Chooser:
    """Call it on each block in turn."""

    def __init__(self, plan: Plan, states: Tensor) -> None:
        self._plan, self._states = plan, states
        self._widened = 0

    def __call__(self, block: Block, weights: dict[str, Tensor]) -> dict[str, Grid]:
        trial = _Trial(block, weights, self._states)
        self._states = trial.expected
        plan, widths = self._plan, {name: weights[name].shape[1] for name in MATRICES}
        grids = self._four_bits(trial, widths) if plan.format == "int4" else {}
        for name, width in widths.items():
            if name not in grids and (grid := self._eight_bits(width)):
                grids[name] = grid
        for name in _failing(trial.bears_inputs, grids) if plan.target.rounds_inputs else ():
            grids[name] = replace(grids[name], input_bits=16)
        return grids

    def _four_bits(self, trial: _Trial, widths: dict[str, int]) -> dict[str, Grid]:
        grids = {name: grid for name, width in widths.items() if (grid := self._plan.grid(width, 4))}
        affordable = {name: grid for name, grid in grids.items() if self._can_widen(trial, trial.weights[name])}
        for name in _failing(trial.bears_weights, affordable):
            if self._can_widen(trial, trial.weights[name]):
                self._widened += trial.weights[name].numel()
                del grids[name]
        return grids

    def _eight_bits(self, width: int) -> Grid | None:
        if not self._plan.target.rounds_inputs:
            return self._plan.grid(width, 8)
        return None if width % 2 else self._plan.integer_product(width)  # its codes are bounded in pairs

    def _can_widen(self, trial: _Trial, matrix: Tensor) -> bool:
        total = trial.block.config.layers * sum(trial.weights[name].numel() for name in MATRICES)
        return self._widened + matrix.numel() <= WIDENED_SHARE * total
