"""The list of operators, and a way to see each one's result. It imports no PyTorch."""

from collections.abc import Callable
from typing import Any

OP_TYPES = {  # each method of `reference.Ops`, and the type of its node in a traced graph
    "embedding": "Embedding",
    "linear": "Linear",
    "rms_norm": "RMSNorm",
    "rope": "RoPE",
    "cached_attention": "CachedAttention",
    "scale": "Scale",
    "swiglu": "SwiGLU",
    "all_reduce": "AllReduce",
    "all_gather": "AllGather",
}


class Hooked:
    """Put this before an `Ops` class among the bases, and every op's result passes through `after`."""

    def after(self, op_type: str, y: Any) -> Any:
        """What to return in place of `y`. Of an op with several results, `y` is the first, and the rest are caches."""
        raise NotImplementedError


def _hooked(method: str, op_type: str) -> Callable[..., Any]:
    def run(self: Hooked, *arguments: Any, **named: Any) -> Any:
        result = getattr(super(Hooked, self), method)(*arguments, **named)
        if isinstance(result, tuple):
            return self.after(op_type, result[0]), *result[1:]
        return self.after(op_type, result)

    return run


for _method, _op_type in OP_TYPES.items():
    setattr(Hooked, _method, _hooked(_method, _op_type))
