"""Moving weights from the checkpoint to the artifact one at a time."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir
import torch
from torch import Tensor

from llama_export.artifact.encoding import PARTS, encode, op_attributes
from llama_export.artifact.weights import WeightWriter
from llama_export.graph.quantized import use_quantized
from llama_ops.quantized import QuantizedWeight, Weight
from llama_torch.checkpoint.stored import allocate
from llama_torch.config import Config
from llama_torch.decoder import Read
from llama_torch.errors import Error
from llama_torch.streamed import Part, parts

_TILE = 1 << 20
_WRITES_AHEAD = 5  # with the one being added, a block's weights, which are held anyway


def converted(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Uses up `weight`: between the 16-bit types it is converted where it lies, sparing a copy's page faults."""
    if weight.dtype == dtype:
        return weight
    result = (
        weight.contiguous().view(dtype) if weight.dtype.itemsize == dtype.itemsize else allocate(weight.shape, dtype)
    )
    for old, new in zip(weight.reshape(-1).split(_TILE), result.view(-1).split(_TILE), strict=True):
        new.copy_(old.float())
        if dtype == torch.float16 and any(bound.isinf() for bound in new.aminmax()):
            raise Error(f"{name} holds values that fp16 cannot. Export with --dtype bf16.")
    return result


@contextmanager
def read_ahead(config: Config, read: Read) -> Iterator[Read]:
    """`read`, with the next part's weights fetched in a thread while the caller works on this part's."""
    stored = (list(part.stored_names.values()) for part in parts(config))
    following = {names[0]: after for names, after in pairwise(stored)}
    ahead: dict[str, Future[Tensor]] = {}

    def fetch(name: str) -> Tensor:
        weight = ahead.pop(name).result() if name in ahead else read(name)
        ahead.update({later: reader.submit(read, later) for later in following.pop(name, [])})
        return weight

    with _room_for_io(), ThreadPoolExecutor(max_workers=1) as reader:
        yield fetch


@contextmanager
def _room_for_io() -> Iterator[None]:
    """Leave two cores to the reader and the writer. PyTorch's threads wait for each other after every small op."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class WeightStream:
    """Writes weights to the artifact in a thread, while the caller computes with them."""

    def __init__(self, folder: Path, dtype: torch.dtype, writes_ahead: int = _WRITES_AHEAD) -> None:
        self._dtype, self._ahead = dtype, writes_ahead
        self.file = WeightWriter(folder)
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._written: dict[str, Future[ir.ExternalTensor]] = {}
        self._quantized: dict[str, dict[str, Any]] = {}  # the attributes of the ops that read each quantized weight

    def write_part(self, part: Part, weights: dict[str, Weight]) -> None:
        """Leaves `weights` as they are stored. Each is replaced in turn, so that a part is never held twice."""
        for local, name in part.stored_names.items():
            weights[local] = self.write(name, weights[local])

    def write(self, name: str, weight: Weight) -> Weight:
        """Uses up `weight`, and returns it in the artifact's type."""
        if isinstance(weight, QuantizedWeight):
            for part, tensor in encode(weight).items():
                self._append(f"{name}.{part}", tensor)
            self._quantized[name] = op_attributes(weight)
        else:
            weight = converted(name, weight, self._dtype)
            self._append(name, weight)
        return weight

    def _append(self, name: str, tensor: Tensor) -> None:
        if name not in self._written:  # a tied head is read twice and stored once
            for earlier in islice(reversed(self._written.values()), self._ahead, self._ahead + 1):
                earlier.result()  # a slow disk must not pile weights up in memory
            self._written[name] = self._writer.submit(self.file.append, name, tensor)

    def attach(self, traced: ir.Model) -> None:
        """Point the initializers of `traced` at what was written."""
        for name, value in list(traced.graph.initializers.items()):
            if name in self._quantized:
                written = {part: self._written.get(f"{name}.{part}") for part in PARTS}
                use_quantized(
                    value, {part: each.result() for part, each in written.items() if each}, self._quantized[name]
                )
            else:
                value.const_value = self._written[name].result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()
        self.file.close()
