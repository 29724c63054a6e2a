"""Prompts to tokens, and tokens back to text."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from llama_export.artifact.text import Text
from llama_export.backends.protocol import Ints, Limits
from llama_export.generation.added_tokens import marker_tokens
from llama_export.generation.options import Options
from llama_export.generation.prompt_limits import tokenize, too_long, with_one_bos
from llama_export.generation.reply import ReplyPlan
from llama_export.generation.text_stream import TextStream
from llama_export.generation.tools import Calls
from llama_torch.errors import Error

if TYPE_CHECKING:
    from llama_export.generation.chat_format import ChatFormat
    from llama_export.generation.grammar import Vocabulary

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Ints

_DEFAULTS = Options()
_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")
_PROMPT_END = 16  # tokens: enough to hold a marker


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class Codec:
    """A model's tokenizer, chat template and stop tokens. Without a tokenizer it handles token ids alone."""

    def __init__(self, tokenizer: Tokenizer | None, setup: Text, limits: Limits, hidden_size: int = 0) -> None:
        if tokenizer:
            tokenizer.no_truncation()  # a fine-tune often saves its training settings
            tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(setup.stop_token_ids)
        self._setup = setup
        self._limits = limits
        self._hidden_size = hidden_size

    def with_context(self, context: int) -> "Codec":
        return Codec(self.tokenizer, self._setup, replace(self._limits, max_context=context), self._hidden_size)

    def encode(self, prompt: Prompt, options: Options | None = None) -> list[int]:
        """The tokens of a prompt that the model can take."""
        context, options = self._limits.max_context, options or _DEFAULTS
        for name in () if is_chat(prompt) else _CHAT_OPTIONS:
            if getattr(options, name):
                raise Error(f"{name} is for the chat template. Give the prompt as a list of messages.")
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if isinstance(prompt, list | tuple | range) and len(prompt) > context:
            raise too_long(f"{len(prompt):,} {'messages' if is_chat(prompt) else 'tokens'}", context)
        if isinstance(prompt, str):
            ids = with_one_bos(tokenize(self.require_tokenizer(), prompt, True, context))
        elif is_chat(prompt):
            ids = self._chat.encode(list(prompt), options)
        elif isinstance(prompt, list | tuple | range) and all(
            isinstance(id, Integral) and type(id) is not bool for id in prompt
        ):
            ids = [int(id) for id in prompt]
        else:
            raise Error("A prompt is a string, a list of chat messages or a list of token ids.")
        if not ids:
            raise Error("The prompt is empty. Give it at least one token.")
        if len(ids) > context:
            raise too_long(f"{len(ids):,} tokens", context)
        self.check_ids(ids)
        return ids

    def check_ids(self, ids: Iterable[int]) -> None:
        size = self._limits.vocab_size
        if (bad := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise Error(f"Token id {bad} is outside the model's vocabulary. Use ids from 0 to {size - 1}.")

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if not self.tokenizer:
            return ""
        if not (verbatim := self._verbatim) or verbatim.keys().isdisjoint(ids):
            return self.tokenizer.decode(ids, skip_special_tokens)
        runs = groupby(ids, verbatim.__contains__)
        return "".join(
            "".join(verbatim[id] for id in run) if added else self.decode([*run], skip_special_tokens)
            for added, run in runs
        )

    def token_bytes(self, token: int) -> bytes:
        """A token's own spelling, which may be part of a character."""
        if token not in self._vocabulary.hidden:
            return self._vocabulary.tokens.decode_bytes([token])
        if token in self._special_names:
            return self._special_names[token].encode()
        return self.decode([*self._lead_in, token])[len(self.decode(self._lead_in)) :].encode()

    def has_text(self, token: int) -> bool:
        return self.tokenizer is not None and token not in self._special_names

    def stream(
        self, stops: Sequence[str], after: Sequence[int], markers: Collection[str] = (), skip_special: bool = True
    ) -> TextStream:
        """Decode tokens that continue the text of `after`, or that start a new text if it has none."""
        specials = self._special_names if self.tokenizer and (stops or markers or not skip_special) else {}
        named = {id: name for id, name in specials.items() if any(name in stop for stop in stops)}
        named |= {self._markers[name]: name for name in markers if name in self._markers}
        # Some decoders drop a text's first space. A whole character in front keeps it; `after` may end in half.
        lead_in = self._lead_in if self.decode(after[-8:]) else []
        return TextStream(self, stops, named, {} if skip_special else specials, lead_in)

    def plan(self, prompt: Prompt, tokens: Sequence[int], options: Options) -> ReplyPlan | None:
        """What the reply to a prompt with these `tokens` may hold, unless that is just free text."""
        if not is_chat(prompt):
            plan, calls = ReplyPlan(), Calls.allowed((), options.tool_choice, False)
        else:
            end = prompt[-1].get("content") if options.continue_final_message else None  # type: ignore[union-attr]
            plan, calls = self._chat.plan(str(end or self.decode(tokens[-_PROMPT_END:], False)), options)
        if not calls and options.json_schema is None:
            return plan if plan.reasoning else None
        from llama_export.generation.reply_grammars import constrained

        return constrained(plan, calls, options.json_schema, self._vocabulary)

    def grammar(self, schema: dict[str, Any]) -> None:
        """Compile a schema ahead of its use. The first one also indexes the vocabulary, which takes a moment."""
        self._vocabulary.grammar(self._vocabulary.schema_source(schema))

    def require_tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise Error("This artifact has no tokenizer, so it cannot handle text. Give token ids (`run --ids`).")
        return self.tokenizer

    @cached_property
    def _special_names(self) -> dict[int, str]:
        added = self.require_tokenizer().get_added_tokens_decoder()
        return {id: token.content for id, token in added.items() if token.special}

    @cached_property
    def _verbatim(self) -> dict[int, str]:
        """Added tokens are plain text, but a byte-level decoder would read letters such as é in them as bytes."""
        tokenizer = self.require_tokenizer()
        if not tokenizer.decoder or tokenizer.decoder.decode(["Ã©"]) != "é":
            return {}
        return {
            id: token.content
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if not token.special
            and not token.content.isascii()
            and [piece.id for piece in tokenizer.model.tokenize(token.content)] != [id]  # else it does mean bytes
        }

    @cached_property
    def _lead_in(self) -> list[int]:
        return self.require_tokenizer().encode("a", add_special_tokens=False).ids

    @cached_property
    def _markers(self) -> dict[str, int]:
        return marker_tokens(self.require_tokenizer())

    @cached_property
    def _chat(self) -> "ChatFormat":
        from llama_export.generation.chat_format import ChatFormat

        return ChatFormat(self.require_tokenizer(), self._setup, self._limits.max_context, self._hidden_size)

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from llama_export.generation.grammar import Vocabulary

        return Vocabulary(self.require_tokenizer(), self._limits.vocab_size, self._setup.stop_token_ids)
