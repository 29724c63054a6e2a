"""A draft head through the kernels, against the plain backend."""

from dataclasses import replace

import numpy as np
import torch

from llama_export.backends.protocol import Limits
from llama_export.backends.pytorch.eager import TorchBackend, load_decoder
from llama_export.backends.pytorch.triton_backend import KernelBackend
from llama_torch.config import Config
from llama_torch.decoder import weight_shapes
from tests.ops.kernels.twins.samples import FP16, TWIN, matrix, wide

HEAD = replace(Config(24, 32, 16, 1, 2, 2, 8, 32), state_size=64, draft_vocab_size=16)
LIMITS = Limits(24, 32, 1, 32, state_size=64)


def test_a_prepared_step_reads_fresh_states(device):
    weights = {
        name: matrix("cpu", FP16, *shape, bits=8) if len(shape) == 2 else torch.rand(shape) + 0.5
        for name, shape in weight_shapes(HEAD).items()
    }
    kernels = KernelBackend(HEAD, weights.get, LIMITS, FP16, device)
    plain = TorchBackend(load_decoder(HEAD, TWIN, lambda name: wide(weights[name])), LIMITS)
    for tokens, length in [([20, 2, 3], 0), ([5], 3), ([5], 4)]:
        states = np.random.default_rng(length).standard_normal((1, len(tokens), 64), np.float32)
        arguments = np.array([tokens]), np.array([length])
        actual, expected = (backend.call(*arguments, hidden=True, states=states) for backend in (kernels, plain))
        assert abs(actual.logits - expected.logits).max() < 5e-3 * abs(expected.logits).max()
        assert abs(actual.hidden - expected.hidden).max() < 5e-3 * abs(expected.hidden).max()
