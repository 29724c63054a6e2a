"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes: OpenAI has no such routes."""

from typing import Any

from llama_export.generation.errors import PromptTooLong
from llama_export.generation.llm import LLM
from llama_export.generation.options import Options
from llama_export.generation.prompt_limits import tokenize
from llama_export.serve.fields import Fields
from llama_export.serve.messages import read_messages
from llama_export.serve.parameters import read_chat_options
from llama_export.serve.refusals import Refusal
from llama_export.serve.settings import MAX_EXTRA_TOKENS


class Tokenizing:
    """It goes past the context, since a client may ask in order to learn how much to cut."""

    def __init__(self, llm: LLM) -> None:
        self._llm, manifest, limits = llm, llm.manifest, llm.backend.limits
        self._most = limits.max_context + MAX_EXTRA_TOKENS
        self._codec = llm.codec.with_context(self._most)
        self.info = {"eos_token": None, **manifest.text.special_tokens, "chat_template": manifest.text.chat_template}

    def tokenize(self, fields: Fields) -> dict[str, Any]:
        try:
            tokens = self._text_tokens(fields) if fields.peek("messages") is None else self._chat_tokens(fields)
        except PromptTooLong:
            raise self._too_long() from None
        if len(tokens) > self._most:
            raise self._too_long()
        return {"count": len(tokens), "max_model_len": self._llm.manifest.max_context, "tokens": tokens}

    def detokenize(self, fields: Fields) -> dict[str, Any]:
        tokens, skip = fields.take("tokens", list, required=True), bool(fields.take("skip_special_tokens", bool))
        fields.close()
        if len(tokens) > self._most:
            raise self._too_long()
        if any(type(token) is not int for token in tokens):
            raise fields.refuse("tokens", "must be a list of token ids")
        self._codec.check_ids(tokens)
        return {"prompt": self._codec.decode(tokens, skip)}

    def _text_tokens(self, fields: Fields) -> list[int]:
        text, special = fields.take("prompt", str, required=True), fields.take("add_special_tokens", bool) is not False
        fields.close()
        if text and special:  # as a completion reads it
            return self._codec.encode(text)
        assert self._codec.tokenizer
        return tokenize(self._codec.tokenizer, text, special, self._most).ids

    def _chat_tokens(self, fields: Fields) -> list[int]:
        messages, options = read_messages(fields), read_chat_options(fields, self._llm)
        if fields.take("add_special_tokens", bool):
            raise fields.refuse("add_special_tokens", "must be false with messages, as their template adds those")
        fields.close()
        return self._codec.encode(messages, Options.resolve(options, {}))

    def _too_long(self) -> Refusal:
        message = f"This route takes up to {self._most:,} tokens. Send them in parts."
        return Refusal(400, message, code="context_length_exceeded")
