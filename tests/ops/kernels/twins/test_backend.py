"""Tiny models generating through the kernels, against the plain backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from llama_export.backends.protocol import Limits, Segment, Step
from llama_export.backends.pytorch.eager import TorchBackend, load_decoder
from llama_export.backends.pytorch.triton_backend import KernelBackend, _to_device
from llama_torch.config import Config
from llama_torch.decoder import weight_shapes
from tests.ops.kernels.twins.samples import BF16, FP16, FP32, TWIN, matrix, wide

TINY = Config(24, 32, 16, 2, 2, 1, 8, 64, windows=(0, 5))
LIMITS = Limits(24, 32, 3, 32)


def backends(device, config, dtype, **form):
    weights = {
        name: matrix("cpu", dtype, *shape, **form) if len(shape) == 2 else torch.rand(shape) + 0.5
        for name, shape in weight_shapes(config).items()
    }
    kernels = KernelBackend(config, weights.get, LIMITS, dtype, device)
    kernels.cache.fill_(torch.nan)
    return kernels, TorchBackend(load_decoder(config, TWIN, lambda name: wide(weights[name])), LIMITS)


def step_both(pair, tolerance, tokens, lengths, **options):
    actual, expected = (backend.call(np.array(tokens), np.array(lengths), hidden=True, **options) for backend in pair)
    assert abs(actual.logits - expected.logits).max() < tolerance * abs(expected.logits).max()
    assert abs(actual.hidden - expected.hidden).max() < tolerance * abs(expected.hidden).max()
    assert np.array_equal(actual.next_tokens, actual.logits.argmax(-1))
    return actual.next_tokens, expected.next_tokens


@pytest.mark.parametrize(
    ("config", "dtype", "form", "tolerance"),
    [
        (TINY, BF16, {}, 4e-2),
        (replace(TINY, layers=1, qk_norm=True, qkv_bias=True, out_bias=True, mlp_bias=True), FP16, {"bits": 8}, 5e-3),
        (replace(TINY, layers=1, tied_head=True), FP32, {"bits": 4, "zeros": True}, 1e-5),
        (replace(TINY, layers=1), FP32, {"bits": 4, "block": 16}, 1e-5),  # no kernel reads it: dequantized at loading
    ],
)
def test_greedy_generation(device, config, dtype, form, tolerance):
    pair = backends(device, config, dtype, **form)
    tokens, length = [list(range(17))], 0
    for _ in range(3):
        chosen, expected = step_both(pair, tolerance, tokens, [length])
        assert np.array_equal(chosen, expected)
        tokens, length = chosen.copy(), length + len(tokens[0])


@pytest.mark.parametrize("part", [{"gains": torch.arange(32.0)}, {"rotation": torch.eye(4).flip(0)}], ids=" ".join)
def test_a_matrix_with_parts_that_no_kernel_reads_is_dequantized(device, part):
    weight = replace(matrix("cpu", FP32, 3, 32, bits=8), **part)
    assert torch.equal(_to_device(weight, FP32, device).cpu(), weight.dequantized())


def test_a_prepared_step_reads_fresh_tokens_lengths_and_slots(device):
    pair = backends(device, replace(TINY, layers=1), FP32)
    step_both(pair, 1e-5, [[1, 2, 3]], [0], first_slot=1, keep=3)
    step_both(pair, 1e-5, [[4, 5, 6]], [0], first_slot=2, keep=3)
    step_both(pair, 1e-5, [[7], [8]], [3, 1], first_slot=1)
    step_both(pair, 1e-5, [[9, 10, 11]], [2], first_slot=1, keep=3)
    for backend in pair:
        backend.copy_slot(1, 0, 5)
    step_both(pair, 1e-5, [[12, 13, 14]], [5], keep=2)
    _, expected = step_both(pair, 1e-5, [[15], [16]], [5, 2], first_slot=1)
    quiet = pair[0].call(np.array([[15], [16]]), np.array([5, 2]), first_slot=1, logits=False)
    assert quiet.logits is None
    assert np.array_equal(quiet.next_tokens, expected)
    pair[0].close()


@pytest.mark.parametrize(("token", "length"), [(24, 0), (-1, 0), (0, 32)])
def test_a_step_outside_the_table_or_the_cache_is_refused(device, token, length):
    kernels, _ = backends(device, TINY, FP16)
    with pytest.raises(ValueError, match=r"Token ids|outside the cache"):
        kernels.step(Step([Segment(0, length, [token])]))
