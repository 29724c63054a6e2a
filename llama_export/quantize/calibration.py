"""Rounding the blocks of a model in turn, so that its output on calibration text changes least."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from llama_export.quantize.gptq import gptq
from llama_export.quantize.plan import Plan
from llama_export.quantize.quick_ops import QuickOps, quick, quick_product
from llama_export.quantize.rounding import Grid, nearest
from llama_export.quantize.sensitivity import Chooser
from llama_export.quantize.smoothing import smooth
from llama_export.quantize.trial import MATRICES, Tap, run
from llama_ops.quantized import Weight, dense
from llama_torch.decoder import Block

SAMPLE = slice(4), slice(64)  # of the sequences and their tokens: what grids are chosen on
_LAST = MATRICES[-1]
_STEERING = 0.5  # how much of the drift is corrected: all of it would fit the text's noise too
_STRIPS = 6  # in which the upper half of a symmetric product is computed


def _summing_squares(sums: list[Tensor]) -> Tap:
    return lambda x: sums.append(x.float().square().sum((0, 1)))


class Nearest:
    """Uncalibrated: each weight goes to the nearest point of its grid."""

    def __init__(self, plan: Plan, states: Tensor) -> None:
        self._states, self._smooths = states[SAMPLE], plan.format == "int8"
        self._choose = Chooser(plan, self._states)

    def __call__(self, block: Block, weights: dict[str, Tensor]) -> dict[str, Weight]:
        if self._smooths:  # rotated, even a weight of zero gets an error, which a huge input would multiply
            squares: dict[str, list[Tensor]] = {name: [] for name in MATRICES}
            taps = {name: _summing_squares(each) for name, each in squares.items()}
            self._states = run(block, weights, self._states, taps)
            smooth(weights, {name: torch.stack(each).sum(0) for name, each in squares.items()}, bits=8)
        grids = self._choose(block, weights)
        return {**weights, **{name: nearest(weights[name], grid) for name, grid in grids.items()}}


class _Hessian:
    """X.T @ X of a matrix's inputs X, summed a sequence at a time, each with its own emphasis."""

    def __init__(self, matrix: Tensor, emphasis: Sequence[float]) -> None:
        self._upper, self._emphasis = matrix.new_zeros(2 * matrix.shape[1:]), iter(emphasis)

    def add(self, inputs: Tensor) -> None:
        x, emphasis = quick(inputs.flatten(0, -2)), next(self._emphasis)
        step = -(-x.shape[1] // _STRIPS)
        for at in range(0, x.shape[1], step):
            self._upper[at : at + step, at:].add_(x[:, at : at + step].T @ x[:, at:], alpha=emphasis)

    def total(self) -> Tensor:
        return self._upper.triu_().add_(self._upper.triu(1).T)


def _run_quickly(block: Block, weights: Mapping[str, Weight], states: Tensor, taps: dict[str, Tap]) -> Tensor:
    matrices = {name: quick(dense(weights[name])) for name in MATRICES}
    twin = Block(QuickOps(), block.config, block.attention.window, block.attention.rotary)
    return run(twin, {**weights, **matrices}, states, taps, singly=True)


class Calibrated:
    """Smoothing, then GPTQ. At 4 bits a block's last matrix also steers the model back towards the original."""

    def __init__(self, plan: Plan, states: Tensor, emphasis: Sequence[float]) -> None:
        """`emphasis` is how much each sequence of `states` counts."""
        self._choose = Chooser(plan, states[SAMPLE])
        self._bits = 4 if plan.format == "int4" else 8
        self._exact = self._rounded = states
        self._emphasis, self._tokens = emphasis, states.shape[:2].numel()

    def __call__(self, block: Block, weights: dict[str, Tensor]) -> dict[str, Weight]:
        """`weights` are fp32, and are used up."""
        steers = self._bits == 4
        hessians, energies = self._observe(block, weights, MATRICES[:-1] if steers else MATRICES)
        for name, by in smooth(weights, energies, self._bits).items():
            if name in hessians:
                hessians[name].div_(by).div_(by.unsqueeze(1))
        grids = self._choose(block, weights)
        chosen: dict[str, Weight] = {**weights}
        for name in [name for name in hessians if name in grids]:
            chosen[name] = gptq(weights[name], grids[name], hessians.pop(name), self._tokens)
        if steers:
            inputs: list[Tensor] = []
            self._rounded = _run_quickly(
                block, chosen, self._rounded, {_LAST: lambda x: inputs.append(x[0].bfloat16())}
            )
            if _LAST in grids:
                chosen[_LAST] = self._steer(weights[_LAST], grids[_LAST], inputs)
        return chosen

    def _observe(
        self, block: Block, weights: dict[str, Tensor], names: Sequence[str]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Run the original block. Returns the Hessians of `names`, and each matrix's sum of squares for each input."""
        sums = {name: _Hessian(weights[name], self._emphasis) for name in names}
        squares: list[Tensor] = []
        taps: dict[str, Tap] = {_LAST: _summing_squares(squares)}
        self._exact = _run_quickly(block, weights, self._exact, taps | {name: each.add for name, each in sums.items()})
        hessians = {name: each.total() for name, each in sums.items()}
        energies = {name: hessian.diagonal() for name, hessian in hessians.items()}
        if squares:
            energies[_LAST] = squares[0].new_tensor(self._emphasis) @ torch.stack(squares)
        return hessians, energies

    def _steer(self, matrix: Tensor, grid: Grid, inputs: list[Tensor]) -> Weight:
        """Round the last matrix, whose `inputs` in the rounded model are X, so that it undoes some of the drift D.

        That is a ridge regression of D on X, which cannot lengthen D as long as X.T @ X and X.T @ D are of the same X.
        The original model's Hessian will not do: whatever part of X it has not met is divided by the damping alone, so
        the step overshoots, the next block's X strays further, and the drift grows without bound.
        """
        hessian, drift = _Hessian(matrix, self._emphasis), matrix.new_zeros(matrix.T.shape)
        for x, exact, ours, emphasis in zip(inputs, self._exact, self._rounded, self._emphasis, strict=True):
            hessian.add(x)
            drift.add_(quick_product(x.T, exact - ours), alpha=_STEERING * emphasis)
        weight = gptq(matrix, grid, hessian.total(), self._tokens, drift)
        change = quick(weight.dequantized() - matrix).T
        for state, x in zip(self._rounded, inputs, strict=True):  # linear in this matrix: the block need not run again
            state += quick_product(x, change)
        return weight
