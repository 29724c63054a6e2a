"""How far one model's predictions are from another's. Logits are [..., vocabulary]; results are for each position."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llama_torch.config import GENERATE

Logits = NDArray[np.floating]
Measure = Callable[[Logits, Logits], NDArray[np.float64]]


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl(reference_logits: Logits, logits: Logits) -> NDArray[np.float64]:
    """KL(reference || other) in nats. It is infinite where either holds a NaN or an infinity."""
    with np.errstate(invalid="ignore"):
        reference = log_softmax(reference_logits)
        nats = (np.exp(reference) * (reference - log_softmax(logits))).sum(-1)
    return np.where(np.isfinite(nats), np.maximum(nats, 0), np.inf)


def squared_error(reference: Logits, values: Logits) -> NDArray[np.float64]:
    """Over the reference's mean square at all positions, since one score alone may be near zero. NaN is infinite."""
    with np.errstate(all="ignore"):
        exact = reference.astype(np.float64)
        errors = np.square(values - exact).mean(-1) / max(np.square(exact).mean(), 1e-30)
    return np.where(np.isfinite(errors), errors, np.inf)


def measure_for(task: str) -> Measure:
    """States and rewards are no distributions. Like KL, their measure grows with the square of a small error."""
    return kl if task == GENERATE else squared_error


def top1_agreement(reference_logits: Logits, logits: Logits) -> NDArray[np.bool_]:
    """Whether both would choose the same token greedily."""
    return reference_logits.argmax(-1) == logits.argmax(-1)
