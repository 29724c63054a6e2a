"""GPTQ (Frantar et al., 2022): round one input's weights at a time, and let those not yet rounded make up for it."""

import torch
from torch import Tensor

from llama_export.quantize.quick_block import quick, quick_product
from llama_export.quantize.rounding import Grid, fit
from llama_export.quantize.triangular import factorize, solve
from llama_ops.quantized import QuantizedWeight, rotated
from llama_torch.errors import Error

# Damping is a share of each input's energy. The fewer tokens for each input, the more inputs seem correlated by chance.
_LEAST_DAMPING, _CHANCE = 0.05, 1.5
_ATTEMPTS = 12
_PANEL, _RUN = 256, 32  # inputs whose errors are passed on together: to the rest, and within a panel


def gptq(matrix: Tensor, grid: Grid, hessian: Tensor, tokens: int, drift: Tensor | None = None) -> QuantizedWeight:
    """Round `matrix` [out, in] so that its outputs change least on inputs X [tokens, in] whose `hessian` is X.T @ X.

    With `drift` = X.T @ D, aim at outputs that are greater by D: what the matrices before this one got wrong.
    The strongest inputs are rounded first. Blocks stay where they are, so nothing is reordered at run time.
    The Hessian is used up.
    """
    energy, rotation = hessian.diagonal(), grid.rotation
    energy += max(_LEAST_DAMPING, _CHANCE * len(energy) / tokens) * (energy + energy.median()) + 1e-12
    if rotation is not None:
        hessian = rotated(rotated(hessian, rotation).T.contiguous(), rotation)
    order = hessian.diagonal().argsort()
    factor = _factor(hessian, order)  # the loss of an error e is |factor.T @ e| ** 2
    del hessian, energy
    restore, pivots = order.argsort(), factor.diagonal().clone()

    matrix = rotated(matrix.float(), rotation)
    weights = _transposed(matrix).index_select(0, order)  # [in, out]
    if drift is None:
        aims = weights.clone()
    else:
        solve(factor, steps := rotated(drift.T, rotation).T.index_select(0, order))
        aims = steps.div_(pivots.unsqueeze(1)).add_(weights)
        matrix = _transposed(aims.index_select(0, restore))
    scales, zeros = fit(matrix, grid, pivots[restore].square())
    del matrix
    steps_and_zeros = scales.T.contiguous(), zeros.T.contiguous()
    _round_in_turn(factor.div_(pivots).T, weights, aims, order // grid.block, *steps_and_zeros, grid.top)
    codes = aims.to(torch.uint8).index_select(0, restore)
    if grid.bounded_pairs:  # the scales leave room for rounding, but not always for making up other errors
        first, second = codes[0::2].short() - 128, codes[1::2].short() - 128
        codes[1::2] = (first + second).clamp(-128, 128) - first + 128
    return grid.weight(_transposed(codes), scales, zeros)


def _transposed(matrix: Tensor) -> Tensor:
    """By strips, which is several times faster on a CPU than `.T.contiguous()`, and uses all its cores."""
    result = matrix.new_empty(matrix.T.shape)
    for columns, rows in zip(result.split(_PANEL, 1), matrix.split(_PANEL), strict=True):
        columns.copy_(rows.T)
    return result


def _round_in_turn(
    feedback: Tensor, errors: Tensor, aims: Tensor, blocks: Tensor, scales: Tensor, zeros: Tensor, top: int
) -> None:
    """From the last row up, turn `aims` [in, out] into codes, and `errors` from the weights into what those miss.

    Row j is rounded from its aim plus `feedback[j, i]` of each error i so far.
    """
    past = quick(errors)  # rows of errors, as they become known
    for last in range(len(aims), 0, -_PANEL):
        panel = slice(max(0, last - _PANEL), last)
        if last < len(aims):
            aims[panel] += quick_product(feedback[panel, last:], past[last:])
        near, values, misses = feedback[panel, panel].contiguous(), aims[panel], errors[panel]
        for end in range(len(near), 0, -_RUN):
            run = slice(max(0, end - _RUN), end)
            steps, offsets = (each.index_select(0, blocks[panel][run]) for each in (scales, zeros))
            misses[run] += offsets.mul_(steps)
            values[run].add_(offsets).addmm_(near[run, end:], misses[end:])
            _round_run(near[run, run], misses[run], values[run], steps, top)
        past[panel] = misses


def _round_run(feedback: Tensor, errors: Tensor, aims: Tensor, scales: Tensor, top: int) -> None:
    rows = zip(*(each.unbind() for each in (feedback, errors, aims, scales)), strict=True)
    for j, (shares, error, aim, scale) in reversed(list(enumerate(rows, 1))):
        aim.addmv_(errors[j:].T, shares[j:]).div_(scale).round_().clamp_(0, top)
        error.addcmul_(aim, scale, value=-1)


def _factor(damped: Tensor, order: Tensor) -> Tensor:
    """A Hessian of repetitive text that was summed through bf16 can be further from definite than the damping."""
    for _ in range(_ATTEMPTS):
        factor = damped.index_select(0, order)
        for rows in factor.split(_PANEL):
            rows.copy_(rows.gather(1, order.expand_as(rows)))
        if factorize(factor):
            return factor
        damped.diagonal().mul_(1.5)
    raise Error("The model's activations on the calibration text are not finite. Check the checkpoint and the text.")
