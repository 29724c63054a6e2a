"""What a checkpoint says about text: its tokenizer, chat template, stop tokens and sampling defaults."""

from dataclasses import dataclass, field
from typing import Any

from llama_torch.pooling import Pooling


@dataclass(frozen=True)
class TextSetup:
    tokenizer_json: str | None = None  # for the `tokenizers` library; its post-processor adds BOS where the model does
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # the template's variables, such as bos_token
    stop_token_ids: tuple[int, ...] = ()
    sampling: dict[str, Any] = field(default_factory=dict)  # defaults of generation's options, such as temperature
    tool_template: str | None = None  # in place of chat_template, for a chat with tools
    pooling: Pooling | None = None  # of a model that embeds or classifies
