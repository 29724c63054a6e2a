"""The bridge from the event loop to the thread that steps."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

from llama_export.generation.errors import BadSchema
from llama_export.generation.llm import LLM
from llama_export.generation.request import Request
from llama_export.generation.results import Update
from llama_export.progress import log
from llama_export.serve.intake import Intake
from llama_export.serve.metrics import Metrics
from llama_export.serve.refusals import CLIENT_LEFT, Refusal
from llama_export.serve.settings import Settings
from llama_torch.errors import Error

Progress = list[tuple[int, Update]]  # each update with the index of its choice


class Worker:
    """Owns the model: closing it closes that."""

    def __init__(self, llm: LLM, settings: Settings, replica: str = "local") -> None:
        self.llm = llm
        self.settings = settings
        self.metrics = Metrics(llm.loop, replica)
        self._closed = False
        self._free = llm.backend.limits.max_batch + settings.max_queue
        self.intake = Intake(llm, settings, self._free)
        with suppress(Error):  # the first schema indexes the vocabulary, which would stall everyone
            llm.codec.grammar({})
        warm: Future[None] = Future()
        self._stepper = threading.Thread(target=self._step, args=(warm,), name="step", daemon=True)
        self._stepper.start()
        warm.result()

    @property
    def healthy(self) -> bool:
        return not (self.llm.loop.broken or self.llm.loop.slots.failure) and self._stepper.is_alive()

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold room for `count` choices, until the reply has been sent: that bounds what slow clients can pile up."""
        if count > self._free:
            raise Refusal(429, "The server's queue is full. Try again shortly.", code="queue_full")
        self._free -= count
        try:
            yield
        finally:
            self._free += count

    async def run(self, requests: list[Request], stream: bool) -> AsyncGenerator[Progress, None]:
        """Yield all that has come since the last time, so a slow reader gets fewer, larger parts and holds up no step.

        Unless `stream`, only each request's last update comes.
        """
        events, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Update]]()

        def deliver(index: int, update: Update) -> None:
            if update.error:  # judged now, since the next step may change the runtime's health
                update = update._replace(error=self._refusal(update.error))
            if update.result:
                self.metrics.count(update.result)
            if stream or update.result or update.error:
                events.call_soon_threadsafe(inbox.put_nowait, (index, update))

        try:
            if self._closed:
                raise self._cancellation()
            for index, request in enumerate(requests):
                self.llm.loop.submit(request, partial(deliver, index), caller=inbox)
            unfinished = len(requests)
            while unfinished:
                progress = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                unfinished -= sum(self._ends(update) for _, update in progress)
                yield progress
        finally:
            for request in requests:
                request.cancel()

    def close(self) -> None:
        self._closed = True
        self.intake.close()
        self.llm.close()

    def _step(self, warm: Future[None]) -> None:
        try:
            self.llm.loop.warm_up()  # here, since ONNX Runtime keeps its CUDA graphs by thread
        except Exception as error:
            return warm.set_exception(error)
        warm.set_result(None)
        self.llm.loop.run_forever()

    def _refusal(self, error: Exception) -> Refusal:
        """Whose fault a failure is: the runtime's, the client's, or just this request's."""
        if self.llm.loop.broken:
            log.error("The runtime has failed: %s", error, exc_info=None if isinstance(error, Error) else error)
            return Refusal(503, "The model's runtime failed, and does not recover. The server's log has the cause.")
        if isinstance(error, BadSchema):
            return Refusal.of(error)
        if isinstance(error, Error):
            log.error("A request failed: %s", error)
            return Refusal(500, str(error))
        log.error("A request failed.", exc_info=error)
        return Refusal(500, "The model's runtime failed on this request. The server's log has the cause.")

    def _ends(self, update: Update) -> bool:
        """Whether this is a request's last update. Raises if that request came to no proper end."""
        if update.error:
            raise update.error
        if update.result and update.result.finish_reason == "cancelled":
            raise self._cancellation()
        return update.result is not None

    def _cancellation(self) -> Refusal:
        return Refusal(503, "The server is shutting down.") if self._closed else Refusal(CLIENT_LEFT, "Cancelled.")
