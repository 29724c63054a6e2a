"""One POST call, from its body to the last byte of its reply.

These are ASGI endpoints, since a plain route function ends before its reply is sent and never hears of a disconnect.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llama_export.generation.llm import LLM
from llama_export.generation.text import Codec
from llama_export.serve.fields import Fields
from llama_export.serve.intake import Prepared, Reader, Work
from llama_export.serve.pooling import PooledCall
from llama_export.serve.refusals import CLIENT_LEFT, Refusal, to_json
from llama_export.serve.replies import Reply
from llama_export.serve.settings import MAX_BODY_BYTES, MAX_CHOICES, STALL_SECONDS
from llama_export.serve.worker import Progress, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


@dataclass(frozen=True)
class Immediate:
    """A route that needs no step of the model."""

    worker: Worker
    answer: Callable[[Fields], dict[str, Any]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await _take_in(self.worker, scope, receive, lambda fields, _: _json(self.answer(fields)))
        await response(scope, receive, send)


@dataclass(frozen=True)
class Generating:
    worker: Worker
    read: Reader
    reply: Callable[[Prepared, Codec, str], Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prepared = await _take_in(self.worker, scope, receive, partial(self.worker.intake.prepare, self.read))
        with self.worker.places(len(prepared.requests)):
            watching = asyncio.create_task(_cancel_on_disconnect(receive, *(r.cancel for r in prepared.requests)))
            try:
                await self._answer(prepared, scope, receive, send)
            finally:
                watching.cancel()

    async def _answer(self, prepared: Prepared, scope: Scope, receive: Receive, send: Send) -> None:
        worker, call = self.worker, prepared.call
        reply = self.reply(prepared, worker.llm.codec, worker.settings.name)
        async with aclosing(worker.run(prepared.requests, call.stream)) as progress:
            if call.stream:
                with suppress(OSError):  # the client has left or stalled
                    await _stream(reply, progress, send)
            else:
                response = await _collect(reply, progress, large="logprobs" in call.options)
                await response(scope, receive, send)


@dataclass(frozen=True)
class Pooled:
    """A route that embeds or classifies. Its texts are many and quick, so several share a place in the queue."""

    worker: Worker
    read: Callable[[LLM, Fields, Callable[[], None]], PooledCall]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker = self.worker
        call = await _take_in(worker, scope, receive, partial(self.read, worker.llm))
        with worker.places(min(-(-len(call.requests) // MAX_CHOICES), worker.llm.backend.limits.max_batch)):
            watching = asyncio.create_task(_cancel_on_disconnect(receive, *(r.cancel for r in call.requests)))
            try:
                async with aclosing(worker.run([*call.requests], stream=False)) as progress:
                    async for _ in progress:
                        pass
                reply = await asyncio.to_thread(call.reply, worker.settings.name)
                await Response(reply, media_type="application/json")(scope, receive, send)
            finally:
                watching.cancel()


async def _take_in[T](worker: Worker, scope: Scope, receive: Receive, work: Work[T]) -> T:
    with worker.intake.body_room() as make_room:
        body = await _read_body(HttpRequest(scope, receive), make_room)
        with worker.places(1):
            return await _unless_client_leaves(asyncio.create_task(worker.intake.run(body, work)), receive)


async def _read_body(request: HttpRequest, make_room: Callable[[int], None]) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the body as JSON, with `Content-Type: application/json`.")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for part in request.stream():
                body += part
                _check_size(len(body))
                make_room(len(body))
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {STALL_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise Refusal(CLIENT_LEFT, "The body is incomplete.") from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")


async def _unless_client_leaves[T](task: asyncio.Task[T], receive: Receive) -> T:
    watching = asyncio.create_task(_cancel_on_disconnect(receive, task.cancel))
    try:
        await asyncio.wait([task])
        if watching.done():  # even if the task has ended too: Ray reports a disconnect only once
            raise Refusal(CLIENT_LEFT, "Cancelled.")
        return task.result()
    finally:
        watching.cancel()
        if not task.cancel() and not task.cancelled():
            task.exception()  # or asyncio would log it, and it may quote the prompt
        del task, watching  # or a refusal and its traceback form a cycle, which keeps the body until a full collection


async def _cancel_on_disconnect(receive: Receive, *cancels: Callable[[], object]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    for cancel in cancels:
        cancel()


async def _collect(reply: Reply, progress: AsyncGenerator[Progress, None], large: bool) -> Response:
    results = {index: update.result async for updates in progress for index, update in updates if update.result}

    def respond() -> Response:
        return _json(reply.whole(results))

    return await asyncio.to_thread(respond) if large else respond()


def _json(value: dict[str, Any]) -> Response:
    return Response(to_json(value), media_type="application/json")


async def _stream(reply: Reply, progress: AsyncGenerator[Progress, None], send: Send) -> None:
    async def write(events: str, more: bool = True) -> None:
        if events or not more:
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

    def events_of(updates: Progress) -> str:
        return "".join(reply.events(index, update) for index, update in updates)

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write(reply.opening())
    try:
        async for updates in progress:
            large = any(reply.scores_prompt(index) for index, _ in updates)
            await write(await asyncio.to_thread(events_of, updates) if large else events_of(updates))
        ending = reply.ending()
    except Refusal as refusal:
        ending = reply.failure(refusal)
    await write(ending, more=False)
