"""Rounding the blocks of a model in turn, so that its output on calibration text changes least."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from torch import Tensor

from llama_export.quantize.gptq import gptq
from llama_export.quantize.hessian import Hessian
from llama_export.quantize.plan import Plan
from llama_export.quantize.quick_block import BRANCHES, MLP, Branch, QuickBlock, quick_product
from llama_export.quantize.rounding import nearest
from llama_export.quantize.sensitivity import Chooser
from llama_export.quantize.smoothing import smooth
from llama_export.quantize.trial import MATRICES
from llama_ops.quantized import Weight
from llama_torch.decoder import Block

SAMPLE = slice(4), slice(64)  # of the sequences and their tokens: what grids are chosen on
_STEERING = 0.6  # how much of the drift is corrected: all of it would fit the text's noise too
_BATCH = 1024  # tokens


class _Stream:
    """The calibration text on its way through the model, in batches."""

    def __init__(self, states: Tensor, emphasis: Sequence[float] | None = None) -> None:
        """`emphasis` is how much each sequence counts."""
        self.length, self.tokens = states.shape[1], states.shape[:2].numel()
        self.batches: list[Tensor] = []
        self.emphasis: list[float] = []
        for each, rows in groupby(range(len(states)), lambda row: emphasis[row] if emphasis else 1.0):
            batches = states[list(rows)].split(max(1, _BATCH // self.length))
            self.batches += batches
            self.emphasis += [each] * len(batches)

    def advance(
        self, block: QuickBlock, branches: Sequence[Branch] = BRANCHES, hessians: Mapping[str, Hessian] = {}
    ) -> dict[str, Tensor]:
        """Move on, adding to `hessians`. Returns each matrix's sum of squares for each input."""
        sums: dict[str, Tensor] = {}
        for branch in branches:
            for index, (states, emphasis) in enumerate(zip(self.batches, self.emphasis, strict=True)):
                first = block.first_inputs(branch, states)
                last = block.last_inputs(branch, first, self.length)
                self.batches[index] = block.added(branch, states, last)
                for name, x in ((branch.first, first), (branch.last, last)):
                    sums[name] = x.square().sum(0).float().mul_(emphasis).add_(sums.get(name, 0))
                    if name in hessians:
                        hessians[name].add(x, emphasis)
        return sums


class Nearest:
    """Uncalibrated: each weight goes to the nearest point of its grid."""

    def __init__(self, plan: Plan, states: Tensor) -> None:
        self._stream, self._smooths = _Stream(states[SAMPLE]), plan.format == "int8"
        self._choose = Chooser(plan, states[SAMPLE])

    def __call__(self, block: Block, weights: dict[str, Tensor]) -> dict[str, Weight]:
        if self._smooths:  # rotated, even a weight of zero gets an error, which a huge input would multiply
            smooth(block.config, weights, self._stream.advance(QuickBlock(block, weights)), bits=8)
        grids = self._choose(block, weights)
        return {**weights, **{name: nearest(weights[name], grid) for name, grid in grids.items()}}


class EightBits:
    """Smoothing, then GPTQ on the original model's inputs, but for the MLP's last matrix.

    That one has the most inputs, so it would cost the most, and the least correlated, so it would gain the least.
    """

    def __init__(self, plan: Plan, states: Tensor, emphasis: Sequence[float]) -> None:
        self._choose, self._stream = Chooser(plan, states[SAMPLE]), _Stream(states, emphasis)

    def __call__(self, block: Block, weights: dict[str, Tensor]) -> dict[str, Weight]:
        """`weights` are fp32, and are used up."""
        hessians = {name: Hessian(weights[name]) for name in MATRICES if name != MLP.last}
        energies = self._stream.advance(QuickBlock(block, weights), hessians=hessians)
        divisors = smooth(block.config, weights, energies, bits=8)
        chosen: dict[str, Weight] = {**weights}
        for name, grid in self._choose(block, weights).items():
            if name in hessians:
                hessian = hessians.pop(name).total().div_(divisors[name]).div_(divisors[name].unsqueeze(1))
                chosen[name] = gptq(weights[name], grid, hessian, self._stream.tokens)
            else:
                chosen[name] = nearest(weights[name], grid)
        return chosen


class FourBits:
    """Smoothing, then GPTQ on the rounded model's inputs. A branch's last matrix steers towards the original."""

    def __init__(self, plan: Plan, states: Tensor, emphasis: Sequence[float]) -> None:
        self._choose = Chooser(plan, states[SAMPLE])
        self._exact, self._rounded = _Stream(states, emphasis), _Stream(states, emphasis)

    def __call__(self, block: Block, weights: dict[str, Tensor]) -> dict[str, Weight]:
        """`weights` are fp32, and are used up."""
        twin, goals = QuickBlock(block, weights), {}
        squares: dict[str, Tensor] = {}
        for branch in BRANCHES:
            squares |= self._exact.advance(twin, [branch])
            goals[branch] = list(self._exact.batches)
        smooth(block.config, weights, squares, bits=4)
        twin, grids = QuickBlock(block, weights), self._choose(block, weights)
        chosen: dict[str, Weight] = {**weights}
        ours = self._rounded
        for branch in BRANCHES:
            inputs = [twin.first_inputs(branch, states) for states in ours.batches]
            if grid := grids.get(name := branch.first):
                chosen[name] = gptq(weights[name], grid, self._hessian(weights[name], inputs), ours.tokens)
                twin.set(name, chosen[name])
            inputs = [twin.last_inputs(branch, x, ours.length).bfloat16() for x in inputs]
            if grid := grids.get(name := branch.last):
                drift = self._drift(twin, branch, inputs, goals.pop(branch)).div_(block.config.residual_scale)
                chosen[name] = gptq(weights[name], grid, self._hessian(weights[name], inputs), ours.tokens, drift)
                twin.set(name, chosen[name])
            ours.batches = [twin.added(branch, states, x) for states, x in zip(ours.batches, inputs, strict=True)]
        return chosen

    def _hessian(self, matrix: Tensor, inputs: list[Tensor]) -> Tensor:
        hessian = Hessian(matrix)
        for x, emphasis in zip(inputs, self._rounded.emphasis, strict=True):
            hessian.add(x, emphasis)
        return hessian.total()

    def _drift(self, twin: QuickBlock, branch: Branch, inputs: list[Tensor], goals: list[Tensor]) -> Tensor:
        """X.T @ D, for the last matrix's `inputs` X in the rounded model, and a share D of the way to the `goals`.

        GPTQ makes a ridge regression of D on X, which cannot lengthen D as long as X.T @ X is of the same X.
        The original model's Hessian will not do: whatever part of X it has not met is divided by the damping alone, so
        the step overshoots, the next block's X strays further, and the drift grows without bound.
        """
        drift = goals[0].new_zeros(inputs[0].shape[1], goals[0].shape[-1])
        for x, goal, states, emphasis in zip(inputs, goals, self._rounded.batches, self._rounded.emphasis, strict=True):
            missed = (goal - twin.added(branch, states, x)).flatten(0, 1)
            drift.add_(quick_product(x.T, missed), alpha=_STEERING * emphasis)
        return drift
