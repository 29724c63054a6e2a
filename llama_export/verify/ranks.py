"""Finding the first wrong op of a split artifact, and its rank: each rank's graph against that rank in PyTorch."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, BrokenBarrierError
from typing import Any

import torch
from torch import Tensor

from llama_export.artifact.manifest import rank_path
from llama_export.backends.protocol import Floats
from llama_export.verify.layers import Twin, compare_layers
from llama_export.verify.reference import Eager
from llama_export.verify.results import Layer, OpError
from llama_export.verify.texts import Tokens
from llama_ops.quantized import dense
from llama_torch.decoder import stored_name
from llama_torch.sharding import share


class _Meeting:
    """Where threads, one for each rank, show each other a value."""

    def __init__(self, ranks: int) -> None:
        self.barrier = Barrier(ranks)
        self._values: list[Any] = [None] * ranks

    def exchange(self, rank: int, value: Any) -> list[Any]:
        self._values[rank] = value
        self.barrier.wait()
        values = list(self._values)
        self.barrier.wait()
        return values


class _RankTwin(Twin):
    def __init__(self, observed: Mapping[str, Floats], dtype: torch.dtype, meeting: _Meeting, rank: int) -> None:
        super().__init__(observed, dtype)
        self._meeting, self._rank = meeting, rank

    def all_reduce(self, x: Tensor, ranks: int) -> Tensor:
        return self.after("AllReduce", torch.stack(self._meeting.exchange(self._rank, x)).sum(0))

    def all_gather(self, x: Tensor, ranks: int, size: int) -> Tensor:
        return self.after("AllGather", torch.cat(self._meeting.exchange(self._rank, x), dim=-1)[..., :size])


def compare_ranks(
    eager: Eager,
    ranks: int,
    tokens: Tokens,
    observed: Mapping[str, Floats],
    labels: Mapping[str, str],
    limit: Callable[[str], float],
) -> list[Layer]:
    """As `compare_layers`, with each op's error from the rank in which it is worst."""
    meeting = _Meeting(ranks)

    def compare(rank: int) -> list[Layer]:
        def read(name: str) -> Tensor:
            weight = meeting.exchange(rank, None if rank else eager.read(stored_name(eager.config, name)))[0]
            return dense(share(eager.config, ranks, rank, name, weight))

        own = {op: observed[name] for op in labels if (name := rank_path(rank, op)) in observed}
        model = replace(eager, config=eager.config.split(ranks), read=read)
        try:
            return compare_layers(model, tokens, own, labels, limit, _RankTwin(own, eager.dtype, meeting, rank))[0]
        except BrokenBarrierError:  # another rank has the cause
            return []
        except BaseException:
            meeting.barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as threads:
        try:
            by_rank = list(threads.map(compare, range(ranks)))
        finally:
            meeting.barrier.abort()  # so that Ctrl-C does not wait for them
    return [_worst(layers) for layers in zip(*by_rank, strict=True)]


def _worst(by_rank: tuple[Layer, ...]) -> Layer:
    found: dict[str, list[OpError]] = {}
    for rank, layer in enumerate(by_rank):
        for op in layer.ops:
            found.setdefault(op.name, []).append(replace(op, rank=rank))
    ops = [max(each, key=lambda op: (not op.passed, op.error)) for each in found.values()]
    peak = max(by_rank, key=lambda layer: layer.peak_activation)
    return replace(peak, error=max(layer.error for layer in by_rank), ops=ops, passed=all(op.passed for op in ops))
