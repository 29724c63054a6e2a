"""From a call's body to its requests, on threads where a large call holds up no small one."""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llama_export.generation.llm import LLM
from llama_export.generation.request import Request
from llama_export.generation.tasks import require_task
from llama_export.serve.fields import Fields
from llama_export.serve.offsets import Echo, echo
from llama_export.serve.parameters import Call, check_model
from llama_export.serve.refusals import CLIENT_LEFT, Refusal
from llama_export.serve.settings import MAX_BODY_BYTES, MAX_HELD_BYTES, SMALL_BODY_BYTES, Settings
from llama_torch.config import GENERATE
from llama_torch.errors import Error

_LANES = {SMALL_BODY_BYTES: 2, 8 * SMALL_BODY_BYTES: 1, MAX_BODY_BYTES: 1}  # each one's largest body, and its threads

Reader = Callable[[Fields, LLM, Settings], Call]
type Work[T] = Callable[[Fields, Callable[[], None]], T]  # its second argument raises once the work is not wanted


class Prepared(NamedTuple):
    call: Call  # without its prompts, which may be large
    requests: list[Request]  # one for each choice
    echoes: list[Echo]  # one for each prompt, if the call asks for them


class Intake:
    def __init__(self, llm: LLM, settings: Settings, capacity: int) -> None:
        """`capacity` is how many choices the server holds."""
        self._llm, self._settings, self._capacity = llm, settings, capacity
        self._lanes = [ThreadPoolExecutor(threads, "read") for threads in _LANES.values()]
        self._held = 0  # bytes
        self._closed = False

    @contextmanager
    def body_room(self) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with a body's size as it grows. Only bytes that have come count."""
        mine = 0

        def make_room(size: int) -> None:
            nonlocal mine
            if size > SMALL_BODY_BYTES:
                self._held, mine = self._held + size - mine, size
                if self._held > MAX_HELD_BYTES:
                    raise Refusal(429, "The server is reading too many large calls. Try again shortly.")

        try:
            yield make_room
        finally:
            self._held -= mine

    async def run[T](self, body: bytes, work: Work[T]) -> T:
        """Cancelling this drops the work: all of it if it has not begun, and otherwise from its next check on."""
        lane, abandoned = self._lanes[bisect_left(list(_LANES), len(body))], threading.Event()
        check_wanted = partial(self._check_wanted, abandoned)

        def parse_and_work() -> T:
            check_wanted()
            fields = Fields.parse(body)
            check_model(fields.take("model", str), self._settings)
            return work(fields, check_wanted)

        try:
            return await asyncio.wrap_future(lane.submit(parse_and_work))
        except Error as mistake:
            raise Refusal.of(mistake) from None
        except RecursionError:
            raise Refusal(400, "The body is nested too deeply.") from None
        finally:
            abandoned.set()

    def close(self) -> None:
        self._closed = True

    def prepare(self, read: Reader, fields: Fields, check_wanted: Callable[[], None]) -> Prepared:
        require_task(self._llm.manifest, GENERATE, "This route")
        llm, call = self._llm, read(fields, self._llm, self._settings)
        if len(call.prompts) * call.n > self._capacity:
            raise Refusal(400, f"This server holds {self._capacity} choices at a time. Ask for fewer in one call.")
        if scored := "logprobs" in call.options:
            llm.codec.token_bytes(0)  # a tokenizer that cannot spell its tokens is refused now
        prepared = Prepared(replace(call, prompts=[]), [], [])
        for prompt in call.prompts:
            check_wanted()
            first = llm.prepare(prompt, **call.options)
            seeds = (None if first.options.seed is None else first.options.seed + choice for choice in range(1, call.n))
            prepared.requests.extend([first, *(first.sibling(seed=seed) for seed in seeds)])
            if call.echo:
                prepared.echoes.append(echo(llm.codec, prompt, first.tokens, scored))
        return prepared

    def _check_wanted(self, abandoned: threading.Event) -> None:
        if self._closed:
            raise Refusal(503, "The server is shutting down.")
        if abandoned.is_set():
            raise Refusal(CLIENT_LEFT, "Cancelled.")
