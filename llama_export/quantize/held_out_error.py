"""The original and the quantized model side by side, on text that calibration never saw."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from llama_export.divergence import kl, squared_error, top1_agreement
from llama_export.quantize.trial import run
from llama_ops.quantized import Weight
from llama_torch.config import GENERATE
from llama_torch.decoder import Head

_ROWS = 128  # of logits at a time


class HeldOutError:
    # Once the head has passed:
    measures: dict[str, float]
    kl_from_base: float | None = None  # the quantized model's, from the one that an adapter was merged into
    error_from_base: float | None = None  # likewise, for a model that embeds or classifies

    def __init__(self, token_ids: Tensor, task: str = GENERATE) -> None:
        self._task = task
        self._original = self._quantized = self._base = token_ids

    def advance(
        self, part: nn.Module, original: dict[str, Tensor], quantized: dict[str, Weight], base: dict[str, Tensor] | None
    ) -> None:
        """Give `base` for every part, or for none."""
        self._original = run(part, original, self._original)
        self._quantized = run(part, quantized, self._quantized)
        if base:
            self._base = run(part, base, self._base)
        if isinstance(part, Head) and self._task != GENERATE:
            self.measures = {"error": self._relative_error(self._original), "tokens": self._original.shape[:2].numel()}
            self.error_from_base = self._relative_error(self._base) if base else None
        elif isinstance(part, Head):
            nats, top1 = (self._mean(measure, self._original) for measure in (kl, top1_agreement))
            self.measures = {"kl": nats, "top1": top1, "tokens": self._original.shape[:2].numel()}
            self.kl_from_base = self._mean(kl, self._base) if base else None

    def _relative_error(self, reference: Tensor) -> float:
        return float(squared_error(reference.cpu().numpy(), self._quantized.cpu().numpy()).mean() ** 0.5)

    def _mean(self, measure: Callable[[np.ndarray, np.ndarray], np.ndarray], reference: Tensor) -> float:
        rows = (logits.flatten(0, 1).cpu().split(_ROWS) for logits in (reference, self._quantized))
        return float(np.concatenate([measure(a.numpy(), b.numpy()) for a, b in zip(*rows, strict=True)]).mean())
