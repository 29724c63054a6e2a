"""A prompt on its way through the loop to one vector: an embedding, or a classifier's scores."""

import numpy as np

from llama_export.backends.protocol import Floats, Limits
from llama_export.generation.options import Options
from llama_export.generation.pooled_prompts import PooledTokens
from llama_export.generation.request import Request
from llama_export.generation.sampling import check_finite
from llama_export.generation.text import Codec
from llama_torch.pooling import Pooling

_READ_ONLY = Options(max_new_tokens=0, speculate=False, reuse_prefix=False)


class PooledRequest(Request):
    """It pools each step's rows as they come, so it holds a few vectors however long its prompt is."""

    vector: Floats  # once it has a result

    def __init__(
        self, tokens: PooledTokens, pooling: Pooling, dimensions: int | None, codec: Codec, limits: Limits
    ) -> None:
        super().__init__(tokens.ids, _READ_ONLY, codec, limits)
        self._pooling, self._skipped, self._dimensions = pooling, tokens.skipped, dimensions
        self._pooled: dict[str, np.ndarray] = {}  # by mode
        if pooling.modes != ["lasttoken"]:
            self.read_prompt_logits = self._pool  # so that the loop asks for every row

    def advance(self, row: list[int], choices: list[int], logits: Floats | None, hidden: Floats | None = None) -> None:
        if not self.cached:  # it starts again if it had to give up its slot
            self._pooled.clear()
        self.cached += len(row)
        if logits is not None and len(logits):
            check_finite(logits)
            self._pool(self.cached - len(logits), logits)
        if not self.prefilling:
            self.vector = self._vector()
            self.finish("stop")

    def _pool(self, start: int, rows: Floats) -> None:
        rows, start = rows[max(self._skipped - start, 0) :], max(start, self._skipped)
        pooled = self._pooled
        for mode in set(self._pooling.modes) if len(rows) else ():
            if mode == "lasttoken":
                pooled[mode] = rows[-1].copy()
            elif mode == "cls":
                pooled.setdefault(mode, rows[0].copy())
            elif mode == "max":
                pooled[mode] = np.maximum(pooled.get(mode, -np.inf), rows.max(0))
            else:
                weights = self._weights(mode, np.arange(start, start + len(rows)))
                pooled[mode] = pooled.get(mode, 0) + (weights[:, None] * rows).sum(0)

    def _weights(self, mode: str, positions: np.ndarray) -> np.ndarray:
        count = self.prompt_tokens - self._skipped
        if mode == "weightedmean":
            return (positions + 1) / (count * (self._skipped + 1 + self.prompt_tokens) / 2)
        return np.full(len(positions), 1 / count if mode == "mean" else count**-0.5)

    def _vector(self) -> Floats:
        """The checkpoint's own cut comes after the norm, as in sentence-transformers. A caller's comes before it."""
        pooling = self._pooling
        vector = np.concatenate([self._pooled[mode] for mode in pooling.modes])[: self._dimensions]
        self._pooled.clear()
        if pooling.normalize:
            vector = vector / max(np.linalg.norm(vector), 1e-12)
        return vector[: self._dimensions or pooling.dimensions].astype(np.float32)
