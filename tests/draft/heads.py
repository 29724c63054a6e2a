"""A head with random weights, and what our eager definition makes of it."""

import numpy as np
import torch

from llama_export.backends.protocol import Limits
from llama_export.backends.pytorch.eager import TorchBackend, load_decoder
from llama_export.draft.network import head_config
from llama_export.draft.writer import TrainedHead
from llama_ops.reference import Ops
from llama_torch.decoder import weight_shapes

TRAINING = {"minutes": 1, "tokens": 1000, "first_guesses": {"1.0": 0.5}}


def random_head(model):
    config, dice = head_config(model), torch.Generator().manual_seed(0)
    weights = {
        name: (torch.randn(shape, generator=dice) / shape[-1] ** 0.5 + (len(shape) == 1)).bfloat16()
        for name, shape in weight_shapes(config).items()
    }
    return TrainedHead(config, weights, list(range(config.output_size)), torch.linspace(0.8, 1.2, config.state_size))


def eager(config, weights):
    limits = Limits(config.vocab_size, config.max_positions, 3, config.max_positions, state_size=config.state_size)
    return TorchBackend(load_decoder(config, Ops(), lambda name: weights[name].float()), limits)


def random_states(config, count):
    return np.random.default_rng(count).standard_normal((count, config.state_size), np.float32)
