"""How a model that embeds or classifies turns a text into one vector."""

from dataclasses import dataclass, field

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")  # sentence-transformers' names


@dataclass(frozen=True)
class Pooling:
    modes: list[str] = field(default_factory=lambda: ["lasttoken"])  # their results stand side by side
    # Of a model that embeds:
    normalize: bool = False
    dimensions: int | None = None  # only this many of the first values are kept
    prompts: dict[str, str] = field(default_factory=dict)  # by name; one may go in front of a text
    default_prompt: str | None = None  # the name of the one that does, unless another is asked for
    include_prompt: bool = True  # whether its tokens are pooled too
    as_chat: bool = False  # whether a text goes through the chat template, as a user's message
    lowercase: bool = False
    max_tokens: int | None = None  # a longer text is cut
    cut_side: str = "right"
    # Of a classifier:
    pad_token_id: int | None = None  # it scores the last token that is not this one
    activation: str | None = None  # softmax or sigmoid: what makes probabilities of its scores
