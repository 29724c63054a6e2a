"""The tokens that a model embeds or classifies, as sentence-transformers and transformers choose them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from llama_export.generation.options import Options
from llama_export.generation.prompt_limits import tokenize_cut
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
        if isinstance(prompt, str) and self.pooling.as_chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            return self._text(instruction, prompt, limit)
        if chat := is_chat(prompt):
            prompt = [{"role": "system", "content": instruction}, *prompt] if instruction else prompt  # type: ignore[list-item]
        ids = self.codec.encode(prompt, _WHOLE_CHAT if chat else None)
        if limit and len(ids) > limit:
            raise Error(f"The prompt has {len(ids):,} tokens, and only plain text is cut to {limit:,}. Shorten it.")
        return PooledTokens(self._unpadded(ids))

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
        return tokenize_cut(self.codec.require_tokenizer(), text, self.context, limit, self.pooling.cut_side)

    def _unpadded(self, ids: list[int]) -> list[int]:
        while len(ids) > 1 and ids[-1] == self.pooling.pad_token_id:
            ids.pop()
        return ids
