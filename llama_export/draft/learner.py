"""Teaching a head the model's own probabilities for its next tokens."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llama_export.draft.answers import Answers
from llama_export.draft.muon import Muon
from llama_export.draft.network import Network
from llama_export.draft.writer import TrainedHead
from llama_torch.config import Config

_BATCHES = (16, 6, 3)  # the sequences of a step in which the first guess is trained, the second and the third
_RATE = 0.02
_WARM_UP_STEPS = 10
_SAMPLE = 16_000  # states, to find their main directions
_ROWS_AT_ONCE = 256  # on a CPU, where their logits then stay in the cache
_SCORED, _COMMONEST = 2048, 512  # of the vocabulary, for those rows
_LEAST_CHANCE = 0.01


def _fast_type(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


class Learner:
    def __init__(
        self, config: Config, answers: Answers, embedding: Tensor, outputs: Tensor, device: torch.device
    ) -> None:
        """`embedding` and `outputs` are the model's two tables."""
        self._answers, self._device, self._dtype = answers, device, _fast_type(device)
        self._dice = np.random.default_rng(0)
        self._length = min(config.max_positions, answers.size)
        self._starts: list[int] = []
        self._steps = 0
        self.epochs = 0.0

        used = slice(answers.size)
        expected = np.bincount(answers.likeliest[used].ravel(), answers.chances[used].ravel(), config.vocab_size)
        self._vocabulary = torch.from_numpy(np.argsort(-expected, stable=True)[: config.draft_vocab_size])
        places = torch.full((config.vocab_size,), -1)
        places[self._vocabulary] = torch.arange(len(self._vocabulary))
        self._places = places.to(device)

        sample = self._states(answers.states[: answers.size : -(-answers.size // _SAMPLE)])
        self._state_sizes = sample.float().square().mean(0).sqrt().cpu()
        tables = embedding.to(device, self._dtype), outputs[self._vocabulary].to(device)
        self._network = Network(config, *tables, self._vocabulary.to(device), sample)
        matrices = [weight for weight in self._network.parameters() if weight.requires_grad]
        self._optimizer = Muon(matrices, self._dtype)

    def step(self, progress: float) -> None:
        """`progress` is the share of the training that is over."""
        self._steps += 1
        answers, rows = self._answers, self._next_rows()
        tokens, places, likeliest = (
            self._ints(each[rows]) for each in (answers.tokens, answers.places, answers.likeliest)
        )
        wanted = self._places[likeliest]
        chances = torch.from_numpy(answers.chances[rows]).to(self._device, torch.float32)
        chances *= (wanted >= 0) & (chances > _LEAST_CHANCE)
        chances /= chances.sum(-1, keepdim=True).clamp(min=1e-9)
        with self._autocast():
            guesses = list(self._network(tokens, self._states(answers.states[rows]), _BATCHES))
        gradients = []
        for ahead, guess in enumerate(guesses, 1):
            targets = slice(len(guess)), slice(ahead, None)
            in_answer = places[targets][..., None] >= ahead  # else the draft began in the answer before
            gradients.append(self._gradient(guess, wanted[targets].clamp(min=0), chances[targets] * in_answer))
        torch.autograd.backward(guesses, gradients)
        self._optimizer.step(_RATE * min(self._steps / _WARM_UP_STEPS, 1, (1 - progress) / 0.7))

    @torch.no_grad()
    def first_guesses(self, answers: Answers) -> float:
        """The share of these answers' tokens that the head guesses from the one before."""
        starts = [*np.flatnonzero(answers.places[: answers.size] == 0), answers.size]
        right = 0
        for rows in (slice(start, stop) for start, stop in pairwise(starts) if stop - start > 1):
            tokens = self._ints(answers.tokens[None, rows])
            with self._autocast():
                [guess] = self._network(tokens, self._states(answers.states[None, rows]), [1])
            right += int(((guess @ self._network.outputs.T).argmax(-1) == self._places[tokens[:, 1:]]).sum())
        return right / max(answers.size - answers.count, 1)

    def head(self) -> TrainedHead:
        config = self._network.config
        sizes = torch.cat(
            [self._state_sizes.clamp(min=self._state_sizes.median() + 1e-6), torch.ones(config.hidden_size)]
        )
        return TrainedHead(config, self._network.weights(), self._vocabulary.tolist(), sizes)

    def _next_rows(self) -> np.ndarray:
        """Each pass cuts the answers anew, since a head may start anywhere in one."""
        size, length = self._answers.size, self._length
        while len(self._starts) < _BATCHES[0]:
            offset = self._dice.integers(min(length, size - length + 1))
            self._starts += self._dice.permutation(np.arange(offset, size - length + 1, length)).tolist()
        starts, self._starts = self._starts[: _BATCHES[0]], self._starts[_BATCHES[0] :]
        self.epochs += len(starts) * length / size
        return np.add.outer(starts, np.arange(length))

    @torch.no_grad()
    def _gradient(self, guess: Tensor, places: Tensor, chances: Tensor) -> Tensor:
        """Of the cross-entropy with `chances` at `places`. Autograd would hold several copies of all the logits."""
        at_once, parts = _ROWS_AT_ONCE if guess.is_cpu else guess.numel(), []
        for rows, where, wanted in zip(
            *(x.flatten(0, 1).split(at_once) for x in (guess, places, chances)), strict=True
        ):
            scored, weights = self._sample(where[wanted > 0])
            outputs, columns = self._network.outputs[scored], torch.zeros_like(self._places)
            columns[scored] = torch.arange(len(scored), device=self._device)
            excess = F.linear(rows, outputs, weights.log().to(rows.dtype)).softmax(-1)
            excess.scatter_add_(1, columns[where], -wanted.to(rows.dtype))
            parts.append(excess @ outputs * (wanted.sum(-1, keepdim=True) > 0))
        return torch.cat(parts).view_as(guess) / (_BATCHES[0] * self._length)

    def _sample(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Places in the vocabulary to score, and how many each stands for. Scoring all would take half of the time.

        They are the wanted ones, the commonest, and a random sample of the others.
        """
        size = len(self._vocabulary)
        certain = torch.arange(size, device=self._device) < _COMMONEST
        certain[wanted] = True
        count = int(certain.sum())
        ranks = torch.from_numpy(self._dice.random(size, np.float32)).to(self._device) + 2 * certain
        scored = ranks.topk(min(max(_SCORED, count + _COMMONEST), size)).indices
        return scored, torch.where(certain[scored], 1.0, (size - count) / max(len(scored) - count, 1))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)

    def _ints(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device, torch.int64)

    def _states(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(self._device, self._dtype)
