"""The draft head as it is trained: our own block, between inputs and outputs in a form that learns from little text.

A table of its own for every token could learn only the tokens that the answers hold. So the head learns small matrices
on the model's own tables, and `weights` multiplies them out.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_export.draft.answers import ANSWER_TOKENS
from llama_ops.reference import Ops, Step
from llama_torch.config import Config, Rope
from llama_torch.decoder import Block, weight_paths
from llama_torch.rope import rope_tables

MOST_DIRECTIONS = 1024  # of the model's states and tables, that the head learns from
_HEAD_DIM = 64
_VOCABULARY = 8192
_ROWS_AT_ONCE = 4096


def head_config(model: Config) -> Config:
    width = min(-(-model.hidden_size // 256) * 128, MOST_DIRECTIONS)
    heads = 4 if width < 768 else 8  # TensorRT has no fused attention for two or three
    return Config(
        vocab_size=model.vocab_size,
        hidden_size=width,
        ffn_size=2 * width,
        layers=1,
        heads=heads,
        kv_heads=heads,
        head_dim=_HEAD_DIM,
        max_positions=ANSWER_TOKENS,
        dtype="bf16",
        rope=Rope(theta=1000.0),
        state_size=model.hidden_size + width,
        draft_vocab_size=min(
            _VOCABULARY, model.vocab_size // 8 * 8
        ),  # kernels for quantized weights want that multiple
    )


class _AheadOps(Ops):
    """Each call of attention is one guess further ahead, from every position at once.

    A guess sees the real tokens up to where its draft began, and that draft's own earlier guesses.
    """

    def __init__(self) -> None:
        self.earlier: list[tuple[Tensor, Tensor]] = []  # the keys and values of each call

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, eps=epsilon)  # the weight stays at one: the next matrix can learn as much

    def cached_attention(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
        batch, length, _width = q.shape
        q, k, v = (x.unflatten(-1, (-1, _HEAD_DIM)).transpose(1, 2) for x in (q / math.sqrt(_HEAD_DIM), k, v))
        self.earlier.append((k, v))
        (real_k, real_v), *own = ((k[:batch, :, :length], v[:batch, :, :length]) for k, v in self.earlier)
        scores = [q @ real_k.mT + q.new_full((length, length), -math.inf).triu(1)]
        scores += [(q * k).sum(-1, keepdim=True).to(q.dtype) for k, _ in own]
        shares = torch.cat(scores, -1).softmax(-1).to(q.dtype)
        y = shares[..., :length] @ real_v
        for index, (_k, v) in enumerate(own, length):
            y = y + shares[..., index, None] * v
        return y.transpose(1, 2).flatten(2), rest[0], rest[1]


def _evening(rows: Tensor) -> Tensor:
    """A matrix to the main directions of `rows`, which it makes more alike in size, and together of size one."""
    rows = rows.float()
    sizes, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    sizes, directions = sizes[-MOST_DIRECTIONS:].clamp(min=0), directions[:, -MOST_DIRECTIONS:]
    scales = (sizes + sizes.mean() / 100 + 1e-12) ** -0.25
    return directions * scales / ((sizes * scales**2).mean() + 1e-12).sqrt()


class Network(nn.Module):
    def __init__(self, config: Config, embedding: Tensor, outputs: Tensor, tokens: Tensor, states: Tensor) -> None:
        """`embedding` is the model's, and `outputs` its output rows for the draft vocabulary, which is `tokens`.

        `states` is a sample of its hidden states. The head computes in their type, and on their device.
        """
        super().__init__()
        dice = torch.Generator().manual_seed(0)

        def matrix(outputs: int, inputs: int, size: float) -> nn.Parameter:
            values = torch.randn(outputs, inputs, generator=dice) * size / math.sqrt(inputs)
            return nn.Parameter(values.to(states.device))

        self.config, self._embedding = config, embedding
        self._from_states, self._from_tokens = (_evening(rows).to(states) for rows in (states, embedding[tokens]))
        centred = outputs.float() - outputs.float().mean(0)
        directions, width = self._from_states.shape[1], config.hidden_size
        self.outputs = (centred @ _evening(centred) * 2 / math.sqrt(directions)).to(states)
        self._tables = [table.to(states) for table in rope_tables(config, config.max_positions)]

        self.token, self.state, self.own_state = (matrix(width, size, 0.7) for size in (directions, directions, width))
        self.to_outputs = matrix(directions, width, 0.5)
        self._ops = _AheadOps()
        self.block = Block(self._ops, config, 0).to_empty(device=states.device)
        for path, weight in list(self.block.named_parameters()):
            if weight.ndim == 1:
                weight.fill_(1)
            else:
                size = 0.1 if path.endswith(("out.weight", "down.weight")) else 1
                self.block.get_submodule(path.removesuffix(".weight")).weight = matrix(
                    len(weight), weight.shape[1], size
                )

    def forward(self, tokens: Tensor, states: Tensor, batches: Sequence[int]) -> Iterator[Tensor]:
        """For each guess ahead, what `outputs` multiplies to give its logits, in as many sequences as `batches` says.

        The first guess at [b, s] is of token s + 1, the second of token s + 2, and so on.
        """
        self._ops.earlier.clear()
        embedded = F.linear(self._embedding[tokens] @ self._from_tokens, self.token)
        x, positions = states @ self._from_states, torch.arange(tokens.shape[1] - 1, device=tokens.device)
        for ahead, batch in enumerate(batches):
            x = F.linear(x[:batch, :-1], self.own_state if ahead else self.state) + embedded[:batch, ahead:-1]
            x, _, _ = self.block(x, Step(positions[None, ahead:], positions, *self._tables), None, None)
            x = F.rms_norm(x, x.shape[-1:], eps=self.config.norm_eps)
            yield F.linear(x, self.to_outputs)

    @torch.no_grad()
    def weights(self) -> dict[str, Tensor]:
        """Those of a `Decoder` with this config, by their stored names."""
        token = self._from_tokens.float() @ self.token.T
        block = self.block.state_dict()
        weights = {
            "embedding.weight": torch.cat([rows.float() @ token for rows in self._embedding.split(_ROWS_AT_ONCE)]),
            "embedding.states.weight": torch.cat([self.state @ self._from_states.float().T, self.own_state], 1),
            **{f"layers.0.{name}": block[path] for name, path in weight_paths(self.block).items()},
            "head.norm.weight": torch.ones(self.config.hidden_size),
            "head.logits.weight": self.outputs.float() @ self.to_outputs,
        }
        return {name: weight.to("cpu", torch.bfloat16) for name, weight in weights.items()}
