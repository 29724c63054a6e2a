"""Checking what a call to embed or classify asks for, and making its requests."""

from collections.abc import Callable

import numpy as np

from llama_export.artifact.manifest import Manifest
from llama_export.backends.protocol import Floats, Limits
from llama_export.divergence import log_softmax
from llama_export.generation.errors import PromptTooLong
from llama_export.generation.pooled_prompts import PooledPrompts
from llama_export.generation.pooled_request import PooledRequest
from llama_export.generation.text import Codec, Prompt, is_chat
from llama_torch.config import EMBED
from llama_torch.errors import Error


class Pooler:
    def __init__(self, manifest: Manifest, codec: Codec, limits: Limits) -> None:
        assert manifest.text.pooling
        self._pooling, self._codec, self._limits = manifest.text.pooling, codec, limits
        self._prompts = PooledPrompts(codec, self._pooling, limits.max_context, manifest.config.task == EMBED)
        self._labels = manifest.config.labels
        self._whole = manifest.config.output_size * len(self._pooling.modes)
        self.width = min(self._whole, self._pooling.dimensions or self._whole)

    def requests(
        self,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Callable[[Prompt], PooledRequest]:
        """A function from each prompt to its request, for the options of `LLM.embed`."""
        instruction, limit = self._prompts.instruction(prompt_name, prompt), self._prompts.limit(truncate_prompt_tokens)
        if dimensions is not None and not (type(dimensions) is int and 1 <= dimensions <= self._whole):
            raise Error(f"dimensions must be a whole number from 1 to {self._whole:,}, not {dimensions!r:.40}.")

        def request(given: Prompt) -> PooledRequest:
            if instruction and (prompt_name or prompt) and not (isinstance(given, str) or is_chat(given)):
                raise Error("Token ids are read as they are, so no prompt can go in front of them. Give text.")
            try:
                tokens = self._prompts.encode(given, instruction, limit)
            except PromptTooLong as cause:
                cure = " To have it cut, set truncate_prompt_tokens to -1." if isinstance(given, str) else ""
                raise PromptTooLong(f"{cause}{cure}") from None
            return PooledRequest(tokens, self._pooling, dimensions, self._codec, self._limits)

        return request

    def label(self, scores: Floats) -> str:
        return self._labels[int(scores.argmax())]

    def probabilities(self, scores: Floats) -> Floats:
        """A regression's scores stay as they are."""
        if self._pooling.activation == "softmax":
            return np.exp(log_softmax(scores)).astype(np.float32)
        return np.exp(-np.logaddexp(0, -scores)) if self._pooling.activation == "sigmoid" else scores
