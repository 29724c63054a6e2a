"""The PyTorch definition behind the step protocol."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from llama_export.artifact.contract import cache_shape
from llama_export.backends.protocol import Floats, Ints, Limits, StepOutput
from llama_export.backends.rectangular import RectangularBackend
from llama_ops.quantized import QuantizedWeight, Weight
from llama_ops.reference import Ops, Step
from llama_torch.config import Config
from llama_torch.decoder import Decoder, stored_name
from llama_torch.rope import rope_tables

ReadStored = Callable[[str], Weight]


class TorchBackend(RectangularBackend):
    name = "PyTorch"

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        """`decoder` is filled; it computes in the type, and on the device, of its embedding."""
        super().__init__(decoder.config, replace(limits, hidden=True))
        self._decoder = decoder
        table = decoder.embedding.weight
        like = table.scales if isinstance(table, QuantizedWeight) else table
        self._tables = [table.to(like.device) for table in rope_tables(decoder.config, limits.max_context)]
        shape = cache_shape(decoder.config, limits.max_batch, limits.max_context)
        self.cache = like.new_zeros(2 * decoder.config.layers, *shape)

    def call(
        self,
        tokens: Ints,
        lengths: Ints,
        first_slot: int = 0,
        keep: int = 1,
        logits: bool = True,
        hidden: bool = False,
        states: Floats | None = None,
    ) -> StepOutput:
        batch, count = tokens.shape
        span = int(lengths.max()) + count
        device = self.cache.device
        rows = torch.arange(span, device=device)
        if states is None and self.limits.state_size:
            states = np.zeros((batch, count, self.limits.state_size), np.float32)
        step = Step(torch.tensor(lengths, device=device).unsqueeze(1) + rows[:count], rows, *self._tables)
        slots = self.cache[:, first_slot : first_slot + batch]
        given = None if states is None else torch.tensor(states, device=device)
        last = self._decoder.states(torch.tensor(tokens, device=device), step, slots, given)
        kept = rows[count - keep : count]
        scores = self._decoder.head(last, kept)
        return StepOutput(
            scores.argmax(-1).cpu().numpy(),
            scores.cpu().numpy() if logits else None,
            self._hidden(last, kept) if hidden else None,
        )

    def _hidden(self, states: torch.Tensor, rows: torch.Tensor) -> Floats:
        return self._decoder.head.hidden(states, rows).cpu().numpy()

    def _copy_rows(self, source: int, destination: int, length: int) -> None:
        self.cache[:, destination, :, :length] = self.cache[:, source, :, :length]

    def _zero_rows(self, slot: int, start: int, end: int) -> None:
        self.cache[:, slot, :, start:end] = 0

    def read_cache(self, slot: int, length: int) -> Floats:
        return self.cache[:, slot, :, :length].to("cpu", torch.float32, copy=True).numpy()

    def close(self) -> None:
        del self._decoder, self.cache


def load_decoder(config: Config, ops: Ops, read: ReadStored) -> Decoder:
    """A decoder that holds what `read` gives. Unlike with `fill`, that need not be a tensor."""
    decoder, read_once = Decoder(config, ops), cache(read)
    for name in list(decoder.state_dict()):
        path, _, attribute = name.rpartition(".")
        layer = decoder.get_submodule(path)
        delattr(layer, attribute)
        setattr(layer, attribute, read_once(stored_name(config, name)))
    return decoder
