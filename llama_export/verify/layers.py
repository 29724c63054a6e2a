"""Finding the first op whose result in the graph differs from its own in PyTorch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from llama_export.backends.protocol import Floats
from llama_export.verify.reference import Eager, StoredTables
from llama_export.verify.results import Fault, Layer, OpError
from llama_export.verify.texts import Tokens
from llama_ops.catalog import Hooked
from llama_torch.streamed import filled_parts, run_part


def relative_distance(actual: Tensor, right: Tensor) -> float:
    """The worst token's error, as a share of its vector's length. A short vector counts as the median one."""
    lengths = right.flatten(2 if right.ndim > 2 else 1).norm(dim=-1)
    errors = (actual - right).flatten(2 if right.ndim > 2 else 1).norm(dim=-1)
    return float((errors / lengths.clamp(min=max(float(lengths.median()), 1e-30))).max())


class Twin(Hooked, StoredTables):
    """Runs one sequence twice, as a batch. Row 0 is the plain eager model.

    In row 1 each result is compared with the graph's and then replaced by it. Every op there gets the input that the
    graph's op got, so its error is its own, and not handed down from an earlier one.
    """

    def __init__(self, observed: Mapping[str, Floats], dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._observed = observed
        self.begin("")

    def begin(self, part: str) -> None:
        self._part = part
        self._counts: Counter[str] = Counter()
        self.errors: dict[str, float] = {}
        self.results: dict[str, Tensor] = {}  # of row 0

    def after(self, op_type: str, y: Tensor) -> Tensor:
        name = f"{self._part}/{op_type}_{self._counts[op_type]}"  # as tracing numbers them
        self._counts[op_type] += 1
        y = y.float()
        self.results[name] = y[:1]
        if name in self._observed:
            theirs = torch.from_numpy(self._observed[name])
            self.errors[name] = relative_distance(theirs, y[1:])
            y[1:] = theirs
        return y

    def end_block(self, y: Tensor) -> Tensor:
        self._counts["Add"] = 1  # the second residual sum
        return self.after("Add", y)


def compare_layers(
    eager: Eager,
    tokens: Tokens,
    observed: Mapping[str, Floats],
    labels: Mapping[str, str],
    limit: Callable[[str], float],
    twin: Twin | None = None,
) -> tuple[list[Layer], dict[str, Tensor]]:
    """Each part's errors and range, and the eager model's result for each op that was observed."""
    twin, layers = twin or Twin(observed, eager.dtype), []
    results: dict[str, Tensor] = {}
    x = torch.tensor([tokens, tokens])
    for name, part in filled_parts(eager.config, eager.read, twin):
        twin.begin(name)
        x = run_part(part, x)
        if name.startswith("layers."):
            x = twin.end_block(x)
        peak, where = max((float(y.abs().max()), op) for op, y in twin.results.items())
        ops = [OpError(op, labels[op], error, limit(labels[op])) for op, error in twin.errors.items()]
        passed = all(op.passed for op in ops)
        layers.append(Layer(name, relative_distance(x[1:], x[:1]), peak, labels[where], ops, passed))
        results |= {op: twin.results[op] for op in twin.errors}
    return layers, results


def first_fault(layers: Sequence[Layer]) -> Fault | None:
    for layer in layers:
        for op in layer.ops:
            if not op.passed:
                detail = (
                    f"given the same input, {op.name} is {op.error:.2g} away from PyTorch's, and {op.limit:g} may pass"
                )
                if op.op == "CachedAttention" and all(other.op != "RoPE" for other in layer.ops):
                    detail += " (this graph folds RoPE into that op)"
                return Fault(layer.name, op.op, detail, op.rank)
    return None
