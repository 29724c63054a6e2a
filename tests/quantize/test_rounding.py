import pytest
import torch

from llama_export.quantize.gptq import gptq
from llama_export.quantize.hessian import Hessian
from llama_export.quantize.rounding import Grid, nearest
from llama_export.quantize.smoothing import smooth
from llama_export.quantize.trial import MATRICES, run
from llama_export.quantize.triangular import factorize, solve
from llama_ops.reference import Ops
from llama_torch.config import Config
from llama_torch.decoder import Block, weight_paths

FOUR = Grid(4, 32, torch.float16, zero_points=True)


@pytest.fixture
def problem():
    """A matrix, and inputs that are strongly correlated."""
    torch.manual_seed(0)
    return torch.randn(48, 160), torch.randn(2000, 20) @ torch.randn(20, 160) + 0.5 * torch.randn(2000, 160)


def miss(weight, x, wanted):
    return (x @ weight.dequantized().T - wanted).square().mean()


@pytest.mark.parametrize("grid", [FOUR, Grid(4, 32, torch.bfloat16), Grid(8, 160, torch.float32, bounded_pairs=True)])
def test_gptq_makes_up_for_its_rounding(problem, grid):
    matrix, x = problem
    assert miss(gptq(matrix, grid, x.T @ x, len(x)), x, x @ matrix.T) < 0.3 * miss(
        nearest(matrix, grid), x, x @ matrix.T
    )


def test_gptq_follows_a_drift(problem):
    matrix, x = problem
    drift = x @ (0.2 * torch.randn_like(matrix)).T
    steered, plain = (gptq(matrix, FOUR, x.T @ x, len(x), each) for each in (x.T @ drift, None))
    assert miss(steered, x, x @ matrix.T + drift) < 0.2 * miss(plain, x, x @ matrix.T + drift)


def test_no_pair_of_products_can_saturate_16_bits(problem):
    matrix, x = problem
    matrix[:8] = matrix[:8].sign()
    grid = Grid(8, 160, torch.float32, bounded_pairs=True)
    for weight in (nearest(matrix, grid), gptq(matrix, grid, x.T @ x, len(x))):
        pairs = (weight.codes.int() - 128).view(-1, 2)
        assert 255 * pairs.sum(1).abs().max() <= 32767


@pytest.mark.parametrize("grid", [FOUR, Grid(8, 32, torch.float16), Grid(8, 64, torch.bfloat16, fp8=True)])
def test_rows_of_zeros_get_positive_scales(grid):
    weight = nearest(torch.zeros(4, 64), grid)
    assert (weight.scales > 0).all() and not weight.dequantized().any()


def test_smoothing_changes_the_weights_and_not_the_block():
    torch.manual_seed(0)
    block = Block(Ops(), Config(16, 32, 48, 1, 4, 2, 8, 16, qkv_bias=True, mlp_bias=True), 0)
    weights = {name: torch.randn(block.get_parameter(path).shape) / 4 for name, path in weight_paths(block).items()}
    before, states = {name: value.clone() for name, value in weights.items()}, torch.randn(2, 8, 32)
    smooth(block.config, weights, {name: (4 * torch.randn(weights[name].shape[1])).exp() for name in MATRICES}, bits=8)
    assert not any(torch.allclose(weights[name], before[name], rtol=0.5) for name in MATRICES)
    torch.testing.assert_close(run(block, weights, states), run(block, before, states))


def test_gptq_takes_a_hessian_that_rounding_left_indefinite():
    torch.manual_seed(0)
    matrix, x = torch.randn(8, 64), torch.ones(1, 64)
    hessian = x.T @ x + 0.3 * (noise := torch.randn(64, 64).tril(-1)) + 0.3 * noise.T
    assert miss(gptq(matrix, FOUR, hessian, 2000), torch.eye(64), matrix.T) < 0.1


def test_a_wide_hessian_is_summed_factorized_and_solved_with():
    torch.manual_seed(0)
    x, right = torch.randn(2000, 901), torch.randn(901, 7)
    hessian = Hessian(torch.empty(1, 901))
    hessian.add(x[:1000], 1.0)
    hessian.add(x[1000:], 3.0)
    expected = x.T @ x + 2 * x[1000:].T @ x[1000:]
    factor = hessian.total()
    assert (factor - expected).norm() < 0.01 * expected.norm()

    assert factorize(factor.copy_(expected))
    torch.testing.assert_close(factor, torch.linalg.cholesky(expected), atol=1e-3, rtol=1e-4)
    solve(factor, solution := right.clone())
    torch.testing.assert_close(factor @ solution, right, atol=1e-4, rtol=1e-4)
    expected[-1, -1] = 0
    assert not factorize(expected)


def test_gptq_passes_errors_on_from_panel_to_panel():
    torch.manual_seed(0)
    matrix, x = torch.randn(32, 608), torch.randn(8000, 304).repeat(1, 2)
    x[:, 304:] *= 10  # so that twins are rounded far apart
    errors = (miss(each, x, x @ matrix.T) for each in (gptq(matrix, FOUR, x.T @ x, len(x)), nearest(matrix, FOUR)))
    assert next(errors) < 0.7 * next(errors)
