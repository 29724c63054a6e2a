"""X.T @ X of a matrix's inputs X, which says how much an error in its weights changes its outputs."""

from torch import Tensor

from llama_export.quantize.quick_block import product, quick

_LEAST, _MOST = 256, 1024  # rows of the upper half that are computed at a time


class Hessian:
    """Summed a batch at a time."""

    def __init__(self, matrix: Tensor) -> None:
        width = matrix.shape[1]
        self._upper, self._strip = matrix.new_zeros(width, width), min(max(_LEAST, width // 512 * 64), _MOST)

    def add(self, inputs: Tensor, emphasis: float) -> None:
        x = quick(inputs).T.contiguous()
        for at in range(0, len(x), self._strip):
            rows = slice(at, at + self._strip)
            self._upper[rows, at:].add_(product(x[rows], x[at:].T), alpha=emphasis)

    def total(self) -> Tensor:
        """Nothing can be added afterwards."""
        for at in range(self._strip, len(self._upper), self._strip):
            rows = slice(at, at + self._strip)
            self._upper[rows, :at] = self._upper[:at, rows].T
        return self._upper
