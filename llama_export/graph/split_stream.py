"""Moving weights from the checkpoint to the ranks of a split artifact."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch

from llama_export.graph.weight_stream import WeightStream, converted
from llama_export.progress import log
from llama_ops.quantized import Weight
from llama_torch.config import Config
from llama_torch.decoder import stored_name
from llama_torch.sharding import make_splittable, share
from llama_torch.streamed import Part


class SplitStream:
    """A `WeightStream` for each rank, which is given its share of every weight."""

    def __init__(self, folders: list[Path], dtype: torch.dtype, config: Config) -> None:
        self._dtype, self._config, self._warned = dtype, config, False
        for folder in folders:
            folder.mkdir()
        with ExitStack() as opened:
            # Shares are copies, so none waits behind another: at most one matrix is held twice.
            self.streams = [opened.enter_context(WeightStream(folder, dtype, writes_ahead=0)) for folder in folders]
            self._opened = opened.pop_all()

    def write_part(self, part: Part, weights: dict[str, Weight]) -> None:
        """Leaves `weights` whole, with the values that are stored."""
        if make_splittable(weights) and not self._warned:
            self._warned = True
            log.warning(
                "This checkpoint's act-order groups mix the heads of different ranks, so attention's output matrices "
                "are stored dequantized, and are larger and slower."
            )
        own = self._config.split(len(self.streams))
        for local in part.stored_names:
            weights[local] = self.write(stored_name(own, f"{part.name}.{local}"), weights[local])

    def write(self, name: str, weight: Weight) -> Weight:
        weight = converted(name, weight, self._dtype) if isinstance(weight, torch.Tensor) else weight
        for rank, stream in enumerate(self.streams):
            stream.write(name, share(self._config, len(self.streams), rank, name, weight))
        return weight

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()
