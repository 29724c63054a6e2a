"""What a checkpoint's config says of its quantized weights, whichever library wrote it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

WHOLE = 0  # as the size of a block: all of that axis
EVERY_MATRIX = "Linear"


@dataclass(frozen=True)
class Codes:
    """What one matrix's numbers are, and how many of them share a scale."""

    format: str  # int4, int8 or fp8
    rows: int = 1
    columns: int = WHOLE
    zero_points: bool = False
    reordered: bool = False  # whether a group's inputs are scattered, as a tensor then says

    @property
    def bits(self) -> int:
        return 4 if self.format == "int4" else 8

    def __str__(self) -> str:
        if self.columns == WHOLE:
            return f"{self.format} with a scale for each {'matrix' if self.rows == WHOLE else 'row'}"
        blocks = f"groups of {self.columns}" if self.rows == 1 else f"blocks of {self.rows} by {self.columns}"
        return f"{self.format} in {blocks}"


@dataclass(frozen=True)
class Scheme:
    method: str  # as `quant_method` names it
    targets: Mapping[str, Codes]  # by a module's name, by "re:" and a pattern for names, or by its class
    zero_offset: int = 0  # added to each word of zero points. GPTQ's first format stores them less one, with borrows
    also_rounds: tuple[str, ...] = ()  # what its own runtime rounds besides the weights

    @property
    def kinds(self) -> list[Codes]:
        return list(dict.fromkeys(self.targets.values()))

    def codes_of(self, module: str) -> Codes | None:
        """As in compressed-tensors, a name wins over a pattern, and a pattern over a class."""
        names = (module, module.removeprefix("model."))  # the second for a model saved without its head
        patterns = (target for target in sorted(self.targets) if target.startswith("re:"))
        matching = (target for target in patterns if any(re.match(target[3:], name) for name in names))
        own_class = "Embedding" if module.endswith("embed_tokens") else EVERY_MATRIX
        return next((self.targets[target] for target in (*names, *matching, own_class) if target in self.targets), None)

    def __str__(self) -> str:
        return f"{' and '.join(map(str, self.kinds)) or 'no weights'} ({self.method})"
