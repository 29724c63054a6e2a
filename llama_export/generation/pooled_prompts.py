"""The tokens that a model embeds or classifies, as sentence-transformers and transformers choose them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from llama_export.generation.options import Options
from llama_export.generation.prompt_limits import enough_of, tokenize_cut, with_one_bos
from llama_export.generation.slots import common_length
from llama_export.generation.text import Codec, Prompt, is_chat
from llama_torch.errors import Error
from llama_torch.pooling import Pooling

_WHOLE_CHAT = Options(add_generation_prompt=False)


class PooledTokens(NamedTuple):
    ids: list[int]
    skipped: int = 0  # how many of the first are not pooled


@dataclass(frozen=True)
class PooledPrompts:
    codec: Codec
    pooling: Pooling
    context: int
    embeds: bool

    def instruction(self, name: Any, text: Any) -> str:
        """What goes in front of each text: `text`, or the checkpoint's prompt of that name, or its default one."""
        prompts = self.pooling.prompts
        if text is not None:
            if name is not None or not isinstance(text, str):
                raise Error("prompt must be a string, and cannot go with prompt_name.")
            return text
        if name is not None and not (isinstance(name, str) and name in prompts):
            raise Error(f"This model has no prompt named {name!r:.80}. Choose from {', '.join(prompts)}.")
        return prompts.get(name or self.pooling.default_prompt, "")  # type: ignore[arg-type]

    def limit(self, asked: Any) -> int | None:
        """Where a text is cut. One that the checkpoint would read further than the context holds is refused instead."""
        own = self.pooling.max_tokens
        if asked is None:
            return own if own and own <= self.context else None
        if type(asked) is not int or not (asked == -1 or 1 <= asked <= self.context):
            raise Error(
                f"truncate_prompt_tokens must be from 1 to {self.context:,}, or -1 for that, not {asked!r:.40}."
            )
        return min(self.context if asked == -1 else asked, own or self.context)

    def encode(self, prompt: Prompt, instruction: str, limit: int | None) -> PooledTokens:
        if isinstance(prompt, str):
            return (self._text_as_chat if self.pooling.as_chat else self._text)(instruction, prompt, limit)
        if not is_chat(prompt):
            ids = self.codec.encode(prompt)
        elif self.embeds and not self.pooling.as_chat:  # it has its base's template, which lacks the token it pools
            raise Error("This model was made to embed plain text, not chat messages. Give it a string.")
        else:
            ids = _chat_ids(self.codec, instruction, list(prompt))
        if limit and len(ids) > limit:
            raise Error(
                f"The prompt has {len(ids):,} tokens, and the limit is {limit:,}. Messages and token ids are never "
                "cut, so shorten it."
            )
        return PooledTokens(self._unpadded(ids))

    def _text_as_chat(self, instruction: str, text: str, limit: int | None) -> PooledTokens:
        """A long text is cut, and keeps what the template writes after it."""

        def ids_of(content: str) -> list[int]:
            codec = self._unbounded if limit else self.codec
            return _chat_ids(codec, instruction, [{"role": "user", "content": content}])

        if not limit:
            return PooledTokens(ids_of(text))
        ids = ids_of(enough_of(self.codec.require_tokenizer(), text, limit, self.pooling.cut_side)[0])
        if len(ids) <= limit or self.pooling.cut_side == "left":
            return PooledTokens(ids[-limit:])
        sample = ids_of("1")
        ending = min(common_length(sample[::-1], ids_of("2 3")[::-1]), limit)
        return PooledTokens(ids[: limit - ending] + sample[len(sample) - ending :])

    @cached_property
    def _unbounded(self) -> Codec:
        return self.codec.with_context(1 << 31)

    def _text(self, instruction: str, text: str, limit: int | None) -> PooledTokens:
        ids = self.codec.encode(self._ids(instruction + text, limit))
        if self.pooling.include_prompt or not instruction:
            return PooledTokens(self._unpadded(ids))
        alone = self._ids(instruction, limit)
        skipped = len(alone) - (not self.codec.has_text(alone[-1]))  # an end token comes after the text
        if skipped >= len(ids):
            raise Error("The text is empty, and this model pools nothing of its prompt. Give it at least one token.")
        return PooledTokens(ids, skipped)

    def _ids(self, text: str, limit: int | None) -> list[int]:
        text = text.lower() if self.pooling.lowercase else text
        encoding = tokenize_cut(self.codec.require_tokenizer(), text, self.context, limit, self.pooling.cut_side)
        # A reward model is often given a chat that its template has already written out, BOS and all.
        return encoding.ids if self.embeds else with_one_bos(encoding)

    def _unpadded(self, ids: list[int]) -> list[int]:
        while len(ids) > 1 and ids[-1] == self.pooling.pad_token_id:
            ids.pop()
        return ids


def _chat_ids(codec: Codec, instruction: str, messages: list[Any]) -> list[int]:
    opening = [{"role": "system", "content": instruction}] if instruction else []
    return codec.encode([*opening, *messages], _WHOLE_CHAT)
