"""The manifest's `text`."""

from dataclasses import dataclass, field
from typing import Any, Self

from llama_torch.pooling import Pooling
from llama_torch.text import TextSetup


@dataclass(frozen=True)
class Text:
    """How generation treats text; see `llama_torch.text.TextSetup`."""

    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    stop_token_ids: list[int] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)
    tool_template: str | None = None
    pooling: Pooling | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        pooling: Any = fields.get("pooling") and Pooling(**fields["pooling"])
        return cls(**fields | {"pooling": pooling})

    @classmethod
    def of(cls, setup: TextSetup) -> Self:
        stops = list(setup.stop_token_ids)
        return cls(setup.chat_template, setup.special_tokens, stops, setup.sampling, setup.tool_template, setup.pooling)
