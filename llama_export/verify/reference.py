"""The logits that an artifact is held to: our eager model's in fp32, and transformers' for that model itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llama_export.artifact.manifest import DTYPES, Manifest
from llama_export.artifact.weights import weight_reader
from llama_export.backends.protocol import Floats
from llama_export.progress import track
from llama_export.sizing import available_ram
from llama_export.verify.pretrained import load_pretrained, loading
from llama_export.verify.texts import Tokens
from llama_ops.quantized import dense
from llama_ops.reference import Ops
from llama_torch.checkpoint.adapter import Adapter
from llama_torch.checkpoint.tokenizer import VOCABULARY_FILES
from llama_torch.config import Config
from llama_torch.decoder import Block, Head, Read, Step, weight_shapes
from llama_torch.rope import rope_tables
from llama_torch.sharding import whole
from llama_torch.streamed import eager_logits, filled_parts, run_part

Rows = Mapping[Tokens, Sequence[int]]  # for each sequence, the positions whose logits are wanted

_ANSWERS_AT_ONCE = 8


class StoredTables(Ops):
    """fp32 arithmetic, with RoPE's tables rounded to the type in which an artifact keeps them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, heads: int) -> Tensor:
        return super().rope(x, cos.to(self._dtype).float(), sin.to(self._dtype).float(), positions, heads)


@dataclass(frozen=True)
class Eager:
    name: str  # of where its weights come from
    config: Config
    read: Read
    dtype: torch.dtype = torch.float32  # of its RoPE tables; it always computes in fp32

    def rounded_like(self, manifest: Manifest) -> "Eager":
        """With weights and tables rounded as export rounds them, so that only arithmetic is left to differ."""
        dtype = getattr(torch, DTYPES[manifest.dtype])
        return Eager(f"{self.name} in {manifest.dtype}", self.config, lambda name: self.read(name).to(dtype), dtype)

    def logits(self, wanted: Rows) -> Iterator[Floats]:
        """Each sequence's in turn, from one pass over the weights that holds a single part's at a time."""
        states = [torch.tensor([tokens[: max(rows) + 1]]) for tokens, rows in wanted.items()]
        parts = filled_parts(self.config, self.read, StoredTables(self.dtype))
        for _, part in track(parts, f"Running PyTorch on {self.name}", self.config.layers + 2):
            if isinstance(part, Head):
                for x, rows in zip(states, wanted.values(), strict=True):
                    yield run_part(part, x, torch.tensor(rows))[0].numpy()
            else:
                states = [run_part(part, x) for x in states]

    def greedy(self, wanted: Sequence[tuple[Tokens, int]]) -> list[Tokens]:
        """That many more tokens after each sequence. The weights are kept between tokens if they fit with ease."""
        fits = 4 * sum(shape.numel() for shape in weight_shapes(self.config).values()) < available_ram() / 2
        read = cache(lambda name: self.read(name).float()) if fits else self.read
        unfinished = list(dict.fromkeys(each for each in wanted if each[1]))
        found: dict[tuple[Tokens, int], list[int]] = {}
        for start in range(0, len(unfinished), _ANSWERS_AT_ONCE):
            sequences, counts = zip(*(group := unfinished[start : start + _ANSWERS_AT_ONCE]), strict=True)
            found |= dict(zip(group, self._greedy_batch(read, sequences, max(counts)).tolist(), strict=True))
        return [tuple(found.get(each, [])[: each[1]]) for each in wanted]

    def _greedy_batch(self, read: Read, sequences: Sequence[Tokens], count: int) -> Tensor:
        """Shorter sequences are padded on the right, and each new token takes the place of a pad."""
        config, rows = self.config, torch.arange(len(sequences))
        x = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens in sequences], batch_first=True)
        positions, last = torch.arange(x.shape[1]).expand(x.shape), torch.tensor([len(s) - 1 for s in sequences])
        tables = rope_tables(config, capacity := x.shape[1] + count)
        caches = torch.zeros(config.layers, 2, len(rows), config.kv_heads, capacity, config.head_dim)
        chosen = []
        for _ in track(range(count), f"Generating the answers of {self.name}", count):
            step, layers = Step(positions, torch.arange(int(positions.max()) + 1), *tables), iter(caches)
            for _, part in filled_parts(config, read, StoredTables(self.dtype)):
                if isinstance(part, Block):
                    x = part(x, step, *next(layers))[0]
                else:
                    x = run_part(part, x[rows, last, None] if isinstance(part, Head) else x)
            chosen.append(x := x.argmax(-1))
            positions, last = positions[rows, last, None] + 1, torch.zeros_like(last)
        return torch.cat(chosen, dim=1)

    def caches(self, tokens: Tokens) -> list[Tensor]:
        """K and V of each layer in turn, [1, kv_heads, tokens, head_dim], for a sequence of one chunk."""
        caches: list[Tensor] = []

        class Keeping(StoredTables):
            def cached_attention(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
                results = super().cached_attention(*arguments)
                caches.extend(results[1:])
                return results

        eager_logits(self.config, self.read, torch.tensor([tokens]), torch.tensor([0]), Keeping(self.dtype))
        return caches


def from_artifact(folder: Path, manifest: Manifest) -> Eager:
    readers = [weight_reader(*each) for each in manifest.shares(folder)]

    def read(name: str) -> Tensor:
        if len(readers) == 1:
            return dense(readers[0](name))
        return whole(manifest.config, len(readers), name, lambda rank: dense(readers[rank](name)))

    dtype = getattr(torch, DTYPES[manifest.dtype])
    return Eager("the stored weights", manifest.config, read, dtype)


class Transformers(NamedTuple):
    model: Any  # whole and in fp32, with any adapter merged by PEFT
    tokenizer: Any
    end_ids: list[int]


def open_transformers(source: Mapping[str, str | None], config: Config, has_tokenizer: bool) -> Transformers:
    model = load_pretrained(source, config)
    from transformers import AutoTokenizer, GenerationConfig  # only now is it known to be installed

    place, revision, generation = str(source["model"]), source.get("revision"), model.generation_config
    with loading(place):
        if lora := source.get("lora"):
            adapter = Adapter.named(lora).folder
            if any(map(adapter.find, VOCABULARY_FILES)):
                place, revision = str(adapter.path), None
            if adapter.find("generation_config.json"):
                generation = GenerationConfig.from_pretrained(adapter.path)
        ends = [] if generation.eos_token_id is None else torch.tensor(generation.eos_token_id).flatten().tolist()
        tokenizer = (
            AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=False) if has_tokenizer else None
        )
    return Transformers(model, tokenizer, ends)


@torch.no_grad()
def transformers_logits(model: torch.nn.Module, wanted: Rows) -> Iterator[Floats]:
    for tokens, rows in wanted.items():
        token_ids = torch.tensor([tokens[: max(rows) + 1]])
        yield model(token_ids, logits_to_keep=torch.tensor(rows), use_cache=False).logits[0].numpy()
