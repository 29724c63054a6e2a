"""The eager model for whole sequences, holding the weights of one part at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from llama_ops.reference import Ops
from llama_torch.config import Config
from llama_torch.decoder import Block, Decoder, Embedding, Read, Step, assign, stored_name, weight_paths
from llama_torch.rope import rope_tables

_CHUNK = 512  # tokens through a block at once, so that its memory grows no faster than the sequence


class Part(NamedTuple):
    """The embedding, a block or the head."""

    name: str
    module: nn.Module  # on the meta device, but for while it is `holding` weights
    stored_names: dict[str, str]  # from each weight's name inside the part, such as "qkv.weight"


def parts(config: Config, ops: Ops | None = None) -> Iterator[Part]:
    for name, module in Decoder(config, ops).parts():
        yield Part(name, module, {local: stored_name(config, f"{name}.{local}") for local in weight_paths(module)})


def read_parts(config: Config, read: Read, ops: Ops | None = None) -> Iterator[tuple[Part, dict[str, Any]]]:
    """Each part and its weights, which are read when it is next and dropped when the caller moves on."""
    for part in parts(config, ops):
        weights = {local: read(stored) for local, stored in part.stored_names.items()}
        yield part, weights
        weights.clear()


@contextmanager
def holding(module: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    assign(module, weights)
    try:
        yield
    finally:
        module.to("meta")


def filled_parts(config: Config, read: Read, ops: Ops | None = None) -> Iterator[tuple[str, nn.Module]]:
    """Each part's name and module, ready to run until the caller moves on."""
    for part, weights in read_parts(config, read, ops):
        with holding(part.module, weights):
            yield part.name, part.module


def run_part(part: nn.Module, x: Tensor, logit_rows: Tensor | None = None) -> Tensor:
    """One part in fp32, on whole sequences: token ids [B, S] for the embedding, else [B, S, H]."""
    if isinstance(part, Embedding):
        rows = part.ops.embedding(x, part.weight).float()  # a 16-bit table's are widened before they are scaled
        return rows if part.scale == 1 else part.ops.scale(rows, part.scale)
    batch, length, _ = x.shape
    positions = torch.arange(length)
    if not isinstance(part, Block):
        return part(x, positions if logit_rows is None else logit_rows)
    tables = rope_tables(part.config, length)
    k_cache, v_cache = torch.zeros(2, batch, part.config.kv_heads, length, part.config.head_dim)
    outputs = []
    for start in range(0, length, _CHUNK):
        end = start + _CHUNK
        step = Step(positions[start:end].expand(batch, -1), positions[:end], *tables)
        outputs.append(part(x[:, start:end], step, k_cache, v_cache)[0])
    return torch.cat(outputs, dim=1)


def stream_forward(
    config: Config, read: Read, token_ids: Tensor, logit_rows: Tensor | None = None, ops: Ops | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Run `token_ids` [B, S] in fp32, yielding each part's name and output. The last output is the logits.

    `read` is asked for a part's weights only when that part is next. Pad shorter sequences on the right:
    attention is causal, so padding changes nothing before it.
    """
    x = token_ids
    for name, part in filled_parts(config, read, ops):
        x = run_part(part, x, logit_rows)
        yield name, x


def eager_logits(
    config: Config, read: Read, token_ids: Tensor, logit_rows: Tensor | None = None, ops: Ops | None = None
) -> Tensor:
    """The logits of `stream_forward`: fp32 [B, rows, vocabulary]."""
    return next(x for name, x in stream_forward(config, read, token_ids, logit_rows, ops) if name == "head")
