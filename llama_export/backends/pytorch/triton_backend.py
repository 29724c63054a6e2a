"""The PyTorch definition on our Triton kernels, with each recurring shape of short step replayed as one CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from subprocess import CalledProcessError

import numpy as np
import torch
import triton
from torch import Tensor

from llama_export.backends.cuda.graph_cache import GraphCache
from llama_export.backends.protocol import Floats, Ints, Limits, StepOutput
from llama_export.backends.pytorch.eager import ReadStored, TorchBackend, load_decoder
from llama_export.progress import log
from llama_ops.kernels.ops import FEW_ROWS, KernelOps
from llama_ops.kernels.weights import Weight, is_supported
from llama_ops.quantized import QuantizedWeight
from llama_ops.reference import Step
from llama_torch.config import Config
from llama_torch.errors import Error

_MOST_GRAPHS = 128

Run = Callable[[], tuple[Tensor, Tensor, Tensor]]  # to the logits, the greedy choices and the last block's states


def _to_device(weight: Weight, dtype: torch.dtype, device: torch.device) -> Weight:
    if isinstance(weight, QuantizedWeight):
        if not is_supported(weight):
            return weight.dequantized().to(device, dtype)
        zeros = None if weight.zeros is None else weight.zeros.to(device).contiguous()
        scales = weight.scales.to(device, dtype).contiguous()
        return replace(weight, codes=weight.codes.to(device).contiguous(), scales=scales, zeros=zeros)
    return weight.to(device, dtype).contiguous()


def _start_triton() -> None:
    try:
        triton.runtime.driver.active.get_current_target()  # builds its launcher, which is in C
    except (RuntimeError, CalledProcessError) as cause:
        raise Error(
            f"Triton cannot start ({cause}). It needs a C compiler and Python's headers: install both."
        ) from None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Destroying any CUDA graph, such as a dropped model's, ruins a capture that is under way."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


class _Graphs:
    """Captures into one memory pool, so a graph's results last only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(self, run: Run) -> Run:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # compiles and loads the kernels, which a capture cannot; a step done twice writes the same rows
        graph = torch.cuda.CUDAGraph()
        with _collector_paused(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = run()

        def replay() -> tuple[Tensor, Tensor, Tensor]:
            graph.replay()
            return results

        return replay


def _likeliest_shapes(slots: int, longest_draft: int) -> list[tuple[int, int, int, int]]:
    """Batch, tokens, first slot and rows kept. Steps from the first slot lead, and one-token steps lead drafts."""
    steps = [(batch, 1, first, 1) for first in range(slots) for batch in range(1, slots - first + 1)]
    drafts = [(1, count, slot, count) for slot in range(slots) for count in range(2, longest_draft + 1)]
    return sorted(steps + drafts, key=lambda shape: shape[2] > 0)


class KernelBackend(TorchBackend):
    """On the CPU, which takes Triton's interpreter, the same steps run without being captured."""

    def __init__(
        self, config: Config, read: ReadStored, limits: Limits, dtype: torch.dtype, device: torch.device
    ) -> None:
        on_gpu = device.type == "cuda"
        if on_gpu:
            _start_triton()
        decoder = load_decoder(config, KernelOps(device), lambda name: _to_device(read(name), dtype, device))
        super().__init__(decoder, limits)
        self.name = f"Triton kernels on {torch.cuda.get_device_name(device) if on_gpu else 'the CPU, interpreted'}"
        self._graphs = _Graphs(device) if on_gpu else None
        self._recorded: GraphCache[Run] = GraphCache(_MOST_GRAPHS)
        self._warm = False  # once set, no step captures a graph
        most = max(FEW_ROWS, limits.max_batch)
        self._rows = torch.arange(max(limits.max_context, FEW_ROWS), device=device)
        self._inputs = torch.zeros(2, most, dtype=torch.int64, device=device)  # token ids and positions
        self._states = torch.zeros(most, config.state_size, device=device)  # a draft head's
        self._host_inputs = torch.zeros(2, most, dtype=torch.int64, pin_memory=on_gpu)
        self._host_choices = torch.zeros(most, dtype=torch.int64, pin_memory=on_gpu)
        self._host_logits = torch.zeros(most, config.output_size, pin_memory=on_gpu)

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
        with torch.cuda.device_of(self.cache):
            if count > FEW_ROWS:
                return super().call(tokens, lengths, first_slot, keep, logits, hidden, states)
            staged = self._host_inputs.numpy()[:, : tokens.size]
            staged[0], staged[1] = tokens.ravel(), (lengths[:, None] + np.arange(count)).ravel()
            self._inputs.copy_(self._host_inputs, non_blocking=True)
            if states is not None:
                self._states[: tokens.size].copy_(torch.from_numpy(states).flatten(0, 1), non_blocking=True)
            scores, choices, last = self._runs(batch, count, first_slot, keep)()
            rows = batch * keep
            if logits:
                self._host_logits[:rows].copy_(scores, non_blocking=True)
            self._host_choices[:rows].copy_(choices)  # waits for all before it
            normed = self._hidden(last, self._rows[count - keep : count]) if hidden else None
        return StepOutput(
            self._host_choices.numpy()[:rows].reshape(batch, keep),
            self._host_logits.numpy()[:rows].reshape(batch, keep, -1) if logits else None,
            normed,
        )

    def warm_up(self) -> None:
        """Compile every kernel that a step can launch, and capture the likeliest shapes."""
        if not self._graphs:
            return
        log.info("Warming up %s", self.name)
        slots, context, chunk = self.limits.max_batch, self.limits.max_context, self.limits.max_chunk
        shapes = _likeliest_shapes(slots, min(FEW_ROWS, chunk))[:_MOST_GRAPHS]
        for shape in shapes:
            if not self._recorded.get(shape):
                self._inputs.zero_()
                with torch.cuda.device_of(self.cache):
                    self._recorded.add(shape, self._graphs.capture(self._prepare(*shape)))
        self._warm = True
        # Which kernels run depends on the rows, on the rows that are kept, and on whether a window hides keys.
        for batch in range(1, slots + 1):
            self.call(np.zeros((batch, 1), np.int64), np.zeros(batch, np.int64), logits=False, hidden=True)
        for count in {min(count, chunk) for count in (2, FEW_ROWS + 1, chunk)}:
            for keep in (1, count):
                self.call(np.zeros((1, count), np.int64), np.array([context - count]), 0, keep, logits=False)

    def _runs(self, batch: int, count: int, first_slot: int, keep: int) -> Run:
        """One-token steps always recur. A few tokens may be a draft, which does, or a prompt's tail, which does not."""
        shape = batch, count, first_slot, keep
        if known := self._recorded.get(shape):
            return known
        run = self._prepare(*shape)
        if self._graphs and not self._warm and (count == 1 or self._recorded.recurs(shape)):
            return self._recorded.add(shape, self._graphs.capture(run))
        return run

    def _prepare(self, batch: int, count: int, first_slot: int, keep: int) -> Run:
        """A step of this shape on whatever `_inputs` holds when it is called."""
        token_ids, positions = self._inputs[:, : batch * count].view(2, batch, count)
        step = Step(positions, self._rows, *self._tables)
        slots = self.cache[:, first_slot : first_slot + batch].unbind()
        given = self._states[: batch * count].unflatten(0, (batch, count)) if self.limits.state_size else None
        # `run` must not hold `self`, so that a model that is dropped gives its GPU memory back at once.
        decoder, rows = self._decoder, self._rows[count - keep : count]

        def run() -> tuple[Tensor, Tensor, Tensor]:
            states = decoder.states(token_ids, step, slots, given)
            scores = decoder.head(states, rows).flatten(0, 1)
            return scores, scores.argmax(-1), states

        return run

    def close(self) -> None:
        self._recorded.clear()
        super().close()
        torch.cuda.empty_cache()
