"""The Python API: a loaded model, whose calls submit requests to the loop and step it until they end."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
from tokenizers import Tokenizer

from llama_export.artifact.manifest import Manifest
from llama_export.backends.protocol import Backend, Floats
from llama_export.generation.batch_progress import counted
from llama_export.generation.draft_head import DraftHead
from llama_export.generation.keywords import GenerationOptions
from llama_export.generation.loop import Loop
from llama_export.generation.options import Options
from llama_export.generation.pooled_request import PooledRequest
from llama_export.generation.pooler import Pooler
from llama_export.generation.request import Request
from llama_export.generation.results import Result, Update
from llama_export.generation.tasks import require_task
from llama_export.generation.text import Codec, Prompt
from llama_torch.config import CLASSIFY, EMBED, GENERATE
from llama_torch.errors import Error

if TYPE_CHECKING:
    from llama_export.generation.async_updates import AsyncUpdates


def _each[AnyRequest: Request](
    call: str, prompts: Iterable[Prompt], prepare: Callable[[Prompt], AnyRequest]
) -> list[AnyRequest]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        cure = "Use generate for one." if call == "generate_batch" else "Put even one in a list."
        raise Error(f"{call} takes a list of prompts. {cure}")
    requests = []
    for index, prompt in enumerate(prompts):
        try:
            requests.append(prepare(prompt))
        except Error as cause:
            raise Error(f"prompts[{index}]: {cause}") from None
    return requests


class LLM:
    """A prompt is a string, a list of chat messages or a list of token ids. Keywords are `GenerationOptions`.

    Calls may overlap, in one thread, in several or in asyncio tasks, and then share the batch.
    """

    def __init__(
        self,
        backend: Backend,
        manifest: Manifest,
        tokenizer: Tokenizer | None = None,
        draft: Backend | DraftHead | None = None,
        chat_template: str | None = None,
    ) -> None:
        if chat_template is not None:
            if not isinstance(chat_template, str) or "{" not in chat_template:
                raise Error(f"The chat template must be the text of a Jinja template, not {chat_template!r:.80}.")
            manifest = replace(manifest, text=replace(manifest.text, chat_template=chat_template, tool_template=None))
        self.manifest = manifest
        self.codec = Codec(tokenizer, manifest.text, backend.limits, manifest.config.hidden_size)
        self.loop = Loop(backend, draft)
        self.backend: Backend = self.loop.slots

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        """Answer a chat or continue a text, until a stop, `max_new_tokens` or a full context."""
        [result] = self.results([self.prepare(prompt, **options)])
        return result

    def generate_batch(
        self, prompts: Iterable[Prompt], *, progress: bool = False, **options: Unpack[GenerationOptions]
    ) -> list[Result]:
        """Results in the order of the prompts, of which `max_batch` run at a time. All are checked before any runs.

        With `progress`, standard error shows how many are done.
        """
        require_task(self.manifest, GENERATE, "Generating")
        resolved, limits = Options.resolve(options, self.manifest.text.sampling), self.backend.limits
        requests = _each("generate_batch", prompts, lambda prompt: Request(prompt, resolved, self.codec, limits))
        with closing(self.results(requests)) as results:
            return list(counted(results, len(requests)) if progress else results)

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generator[str, None, None]:
        """Pieces of text that join to `generate`'s. Closing or dropping the iterator cancels the request."""
        updates = self.updates([self.prepare(prompt, **options)])

        def pieces() -> Generator[str, None, None]:
            with closing(updates):
                yield from (update.text for update in updates if update.text)

        return pieces()

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        [result] = [update.result async for update in self.aupdates(prompt, **options) if update.result]
        return result

    async def astream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> AsyncGenerator[str, None]:
        """`stream` for asyncio. The request is checked and begins when the first piece is awaited."""
        async with aclosing(self.aupdates(prompt, **options)) as updates:
            async for update in updates:
                if update.text:
                    yield update.text

    def aupdates(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> AsyncGenerator[Update, None]:
        """As `astream`, but whole updates: with reasoning and tool calls, and the result in the last."""
        return self._async.of(partial(self.prepare, prompt, **options))

    def logits(self, token_ids: Prompt) -> Floats:
        """The logits after each token: float32 [tokens, vocabulary]."""
        require_task(self.manifest, GENERATE, "logits")
        request = self.prepare(token_ids, max_new_tokens=0)
        logits = np.empty((request.prompt_tokens, self.backend.limits.vocab_size), np.float32)
        request.read_prompt_logits = lambda start, rows: np.copyto(logits[start : start + len(rows)], rows)
        [result] = self.results([request])
        if result.finish_reason == "cancelled":
            raise Error("The model was closed before the logits were complete.")
        return logits

    def embed(
        self,
        prompts: Iterable[Prompt],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        progress: bool = False,
    ) -> Floats:
        """float32 [prompts, dimensions], pooled and normalised as the checkpoint's sentence-transformers files say.

        `prompt`, or the checkpoint's prompt called `prompt_name`, goes in front of each text. `dimensions` keeps that
        many of the first values, and normalises those. `truncate_prompt_tokens` cuts texts, -1 to the context.
        """
        require_task(self.manifest, EMBED, "embed")
        request = self.pooler.requests(prompt_name, prompt, dimensions, truncate_prompt_tokens)
        return self._vectors(_each("embed", prompts, request), dimensions or self.pooler.width, progress)

    def classify(
        self, prompts: Iterable[Prompt], *, truncate_prompt_tokens: int | None = None, progress: bool = False
    ) -> Floats:
        """float32 [prompts, labels]: the scores, before any softmax. `manifest.config.labels` names the columns."""
        require_task(self.manifest, CLASSIFY, "classify")
        request = self.pooler.requests(truncate_prompt_tokens=truncate_prompt_tokens)
        return self._vectors(_each("classify", prompts, request), self.pooler.width, progress)

    @cached_property
    def pooler(self) -> Pooler:
        """Of a model that embeds or classifies."""
        return Pooler(self.manifest, self.codec, self.backend.limits)

    def _vectors(self, requests: list[PooledRequest], width: int, progress: bool) -> Floats:
        vectors = np.empty((len(requests), width), np.float32)
        with closing(self.results(requests)) as results:
            for index, result in enumerate(counted(results, len(requests)) if progress else results):
                if result.finish_reason == "cancelled":
                    raise Error("The model was closed before the results were complete.")
                vectors[index] = requests[index].vector
        return vectors

    def prepare(self, prompt: Prompt, /, **options: Unpack[GenerationOptions]) -> Request:
        """Check a request and tokenize its prompt, without queueing it."""
        require_task(self.manifest, GENERATE, "Generating")
        return Request(prompt, Options.resolve(options, self.manifest.text.sampling), self.codec, self.backend.limits)

    def updates(self, requests: Sequence[Request], raising: bool = True) -> Generator[Update, None, None]:
        """Run prepared requests together. Yield all the updates of the first, then of the second, and so on.

        A request's error is raised, which cancels the rest. Without `raising` it is yielded, and they go on.
        """
        inboxes: list[deque[Update]] = [deque() for _ in requests]
        try:
            for request, inbox in zip(requests, inboxes, strict=True):
                self.loop.submit(request, inbox.append)
            for inbox in inboxes:
                while True:
                    while not inbox:
                        self.loop.step()
                    update = inbox.popleft()
                    if update.error and raising:
                        raise update.error
                    yield update
                    if update.result or update.error:
                        break
        finally:
            for request in requests:
                request.cancel()

    def results(self, requests: Sequence[Request]) -> Generator[Result, None, None]:
        """As `updates`, but only the results."""
        with closing(self.updates(requests)) as updates:
            yield from (update.result for update in updates if update.result)

    def close(self) -> None:
        """Cancel every request and free the model's memory. Leaving a `with` block does this."""
        self.loop.close()

    @cached_property
    def _async(self) -> "AsyncUpdates":
        from llama_export.generation.async_updates import AsyncUpdates

        return AsyncUpdates(self.loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
