"""The generation loop: which sequences take the next step, with which tokens, and in which cache slots."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import cast

import numpy as np

from llama_export.backends.protocol import Backend, Segment, Step
from llama_export.generation.draft_head import DraftHead, HeadDrafter
from llama_export.generation.draft_length import Pacer
from llama_export.generation.drafters import Drafter, Lookup, ModelDrafter
from llama_export.generation.request import Request
from llama_export.generation.results import Update
from llama_export.generation.slots import Slots, common_length
from llama_export.generation.waiting import Waiting
from llama_torch.config import GENERATE
from llama_torch.errors import Error

SHARED_CHUNK = 128  # prompt tokens in a step that other sequences generate in, or other callers wait for
_SCORED_CHUNK = 64  # prompt tokens in a step that returns logits for them all
_WORTH_WAITING = 16  # tokens: a prompt that shares more with one being read waits a step, and then reuses them


class Loop:
    """Any thread may submit, and any may step. The loop has no thread of its own."""

    def __init__(self, backend: Backend, draft: Backend | DraftHead | None = None) -> None:
        """`draft` is a smaller model or the artifact's draft head. Without either, prompt lookup drafts."""
        self.slots = Slots(backend)
        self.broken = False  # True from when the runtime fails a trial step, until a request advances again
        self.head = draft if isinstance(draft, DraftHead) else None
        draft = None if isinstance(draft, DraftHead) else draft
        self._draft = Slots(draft) if draft else None
        self._pacers: dict[int, Pacer] = {}  # by the number of sequences that generate
        self._drafts_share = backend.limits.mixed and not (draft and draft.limits.max_batch < backend.limits.max_batch)
        self._waiting = Waiting()
        self._cancelled: deque[Request] = deque()  # takes no lock: the garbage collector may cancel at any point
        self._running: dict[int, Request] = {}  # by slot
        self._callers: dict[int, Hashable] = {}  # of the running requests, by slot
        self._overtaken = False  # whether the oldest prompt had no part in the last step
        self._stepping = threading.Lock()
        self._queue = threading.Condition()  # guards _waiting and _closed, and is never held during a step
        self._closed = False

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, request: Request, deliver: Callable[[Update], None], caller: Hashable = None) -> None:
        """Queue a request. The thread that steps calls `deliver` with each update, so it must be quick.

        One caller's requests start in order. Different callers share the slots, and take turns.
        """
        with self._queue:
            if self._closed:
                raise Error("This model has been closed. Load it again.")
            if request.on_cancel:
                raise Error("This request has been submitted before. Prepare a new one.")
            request.start(deliver)
            self._waiting.add(request, caller)
            request.on_cancel = self._cancelled.append  # last: a step in another thread may act on it at once
            if request.cancelled:
                request.cancel()
            self._queue.notify()

    def warm_up(self) -> None:
        """Do now what would slow the first requests. Call it before any, from the thread that will step."""
        for backend in self._backends():
            backend.warm_up()

    def run_forever(self) -> None:
        """Step whenever there is work, until `close`: the body of a server's worker thread."""
        while True:
            with self._queue:
                self._queue.wait_for(lambda: self._closed or self._waiting or self._running)
                if self._closed:
                    return
            self.step()

    def step(self) -> None:
        """Advance every running request. If another thread is doing so, wait a moment for it instead."""
        if not self._stepping.acquire(timeout=0.005):
            return
        try:
            if not self._closed:
                self._retire()
                self._advance()
                self._retire()
        except BaseException as cause:  # such as Ctrl-C: it came at an unknown point, so no sequence can go on
            for slot, request in self._running.items():
                if isinstance(cause, Exception):
                    self._fail(slot, cause)
                else:
                    request.fail(Error("Generation was interrupted."))
            self._retire()
            if not isinstance(cause, Exception):
                raise
        finally:
            self._stepping.release()

    def close(self) -> None:
        """Cancel every request and release the backends."""
        with self._queue:
            if self._closed:
                return
            self._closed = True
            self._queue.notify_all()
        with self._stepping:
            for request in (*self._running.values(), *self._waiting):
                request.finish("cancelled")
            self._running.clear()
            self._waiting = Waiting()
            for backend in self._backends():
                backend.close()

    def _backends(self) -> list[Backend]:
        return [backend for backend in (self.slots, self._draft, self.head.backend if self.head else None) if backend]

    def _retire(self) -> None:
        while self._cancelled:
            if not (request := self._cancelled.popleft()).done:
                with self._queue:
                    self._waiting.discard(request)
                request.finish("cancelled")
        for slot, request in list(self._running.items()):
            if request.done:
                self._release(slot)

    def _release(self, slot: int) -> None:
        del self._callers[slot]
        self.slots.release(slot, keep=self._running.pop(slot).options.reuse_prefix)

    def _advance(self) -> None:
        """One step: a token and perhaps a draft for each sequence that generates, and about a chunk of prompts."""
        while self._admit(newcomers_only=True) is not None:
            pass
        generating = {slot: request for slot, request in self._running.items() if not _reading(request)}
        prompts = self._prompt_segments(SHARED_CHUNK if generating else self._lone_chunk())
        # Where a draft needs a pass of its own, only a lone request speculates.
        may_draft = len(generating) == 1 or self._drafts_share
        drafters = {slot: request.drafter for slot, request in generating.items() if request.drafter and may_draft}
        if self.head and drafters:  # it keeps its own account of the time that it takes
            self.head.guess(cast(dict[int, HeadDrafter], drafters), len(generating), self._pacer(len(generating)))
        started = perf_counter()
        drafts = self._drafts(generating, drafters) if drafters else {}
        segments = [
            Segment(slot, request.cached, [request.tokens[-1], *(draft := drafts.get(slot, ()))], len(draft) + 1)
            for slot, request in sorted(generating.items())
        ]
        # Where a prompt takes a pass of its own anyway, no token waits for the passes after it.
        steps = [segments + prompts] if self.slots.limits.mixed else [segments, *([prompt] for prompt in prompts)]
        for step in filter(None, steps):
            self._forward(step)
        if drafts and not prompts:
            self._pacer(len(generating)).record(sum(map(len, drafts.values())), perf_counter() - started)

    def _lone_chunk(self) -> int:
        """How many prompt tokens a step takes while nobody generates.

        A caller who comes meanwhile waits for it. So a server's steps stay short, where that cannot change a result.
        """
        callers, limits = set(self._callers.values()), self.slots.limits
        return SHARED_CHUNK if len(callers) > 1 or (limits.repeatable and None not in callers) else limits.max_chunk

    def _prompt_segments(self, budget: int) -> list[Segment]:
        segments, begun = [], self._reading_order()
        generates = self.slots.limits.task == GENERATE  # or a row is far shorter than a vocabulary
        while budget > 0 and (slot := begun.popleft() if begun else self._admit()) is not None:
            request = self._running[slot]
            scored = bool(request.read_prompt_logits)
            size = min(budget, self.slots.limits.max_chunk, _SCORED_CHUNK if scored and generates else budget)
            tokens = request.tokens[request.cached : request.cached + size]
            is_last = request.cached + size >= len(request.tokens)
            segments.append(Segment(slot, request.cached, tokens, len(tokens) if scored else int(is_last)))
            budget -= len(tokens)
        return segments

    def _reading_order(self) -> deque[int]:
        """First come, first served, except that every other step goes to the caller with the least left to read."""
        slots = [slot for slot, request in self._running.items() if _reading(request)]
        if self._overtaken or len(slots) < 2:
            self._overtaken = False
            return deque(slots)
        oldest, left = slots[0], Counter[Hashable]()
        for slot in slots:
            left[self._callers[slot]] += len(self._running[slot].tokens) - self._running[slot].cached
        slots.sort(key=lambda slot: left[self._callers[slot]])
        self._overtaken = slots[0] != oldest
        return deque(slots)

    def _next_caller(self, newcomers_only: bool) -> tuple[Hashable, Request] | None:
        """Of the callers who gain nothing by waiting, the one with the fewest slots. A newcomer has none."""
        shares = Counter(self._callers.values())
        if len(self._running) == self.slots.limits.max_batch and not (newcomers_only and max(shares.values()) > 1):
            return None
        heads = [head for head in self._waiting.heads() if not (newcomers_only and head[0] in shares)]
        heads.sort(key=lambda head: shares[head[0]])
        return next((head for head in heads if not self._prefix_is_coming(head[1])), None)

    def _preempt(self) -> None:
        """Free a slot of the caller with the most. Its shortest sequence waits, and is read again when it resumes."""
        shares = Counter(self._callers.values())
        slot = max(self._running, key=lambda slot: (shares[self._callers[slot]], -self._running[slot].cached))
        request = self._running[slot]
        if len(request.tokens) == request.prompt_tokens:
            request.prompt_logprobs.clear()
        else:
            request.read_prompt_logits = None
        self._waiting.add(request, self._callers[slot], first=True)
        self._release(slot)

    def _admit(self, newcomers_only: bool = False) -> int | None:
        """Give a waiting request a slot, and return that. A newcomer gets one even if the batch is full."""
        if not self._waiting:
            return None
        with self._queue:
            if not (head := self._next_caller(newcomers_only)):
                return None
            caller, request = head
            if len(self._running) == self.slots.limits.max_batch:
                self._preempt()
            idle = [slot for slot in range(self.slots.limits.max_batch) if slot not in self._running]
            shared = self.slots.shared(_reusable(request), request.options.cache_key)
            # Of the slots that are about to be taken, its own if it has one, so that it spoils no other's prefix.
            idle.remove(slot := max(idle[: len(self._waiting)], key=shared.__getitem__))
            self._callers[slot], self._running[slot] = caller, self._waiting.take(caller)
        spare = idle[len(self._waiting) :]  # the others are about to be taken
        request.cached = self.slots.claim(slot, _reusable(request), spare, request.options.cache_key)
        if len(request.tokens) == request.prompt_tokens:
            request.reused = request.cached
        if request.options.speculate:
            tokens, size = request.tokens, self.slots.limits.vocab_size
            if self.head:
                request.drafter = drafter = HeadDrafter(tokens)
                request.read_states = drafter.read_states
            else:
                request.drafter = ModelDrafter(tokens, self._draft, slot, size) if self._draft else Lookup(tokens)
            for pacer in self._pacers.values():
                pacer.restart()
        return slot

    def _prefix_is_coming(self, request: Request) -> bool:
        prefix = _reusable(request)
        return any(
            common_length(other.tokens, prefix) > other.cached + _WORTH_WAITING
            for other in self._running.values()
            if other.prefilling and other.options.cache_key == request.options.cache_key
        )

    def _pacer(self, sequences: int) -> Pacer:
        if sequences not in self._pacers:
            self._pacers[sequences] = Pacer(0.35 if self._draft else 0.13, sequences)
        return self._pacers[sequences]

    def _drafts(self, generating: dict[int, Request], drafters: dict[int, Drafter]) -> dict[int, list[int]]:
        chunk = self.slots.limits.max_chunk
        offers = [(drafter.odds(), min(generating[slot].room, chunk) - 1) for slot, drafter in drafters.items()]
        lengths = zip(drafters.items(), self._pacer(len(generating)).choose(offers), strict=True)
        return {slot: drafter.draft(length) if length else [] for (slot, drafter), length in lengths}

    def _forward(self, segments: list[Segment]) -> None:
        requests = [self._running[segment.slot] for segment in segments]
        try:
            wanted = any(request.needs_logits for request in requests), any(request.read_states for request in requests)
            choices, logits, hidden = self.slots.step(Step(segments, *wanted))
            chosen, size = choices.tolist(), self.slots.limits.vocab_size
            if logits is None and not all(0 < token < size for token in chosen):
                _, logits, hidden = self.slots.step(Step(segments, hidden=wanted[1]))  # an argmax makes that of NaN
        except Exception as error:
            if len(segments) == 1:
                return self._fail(segments[0].slot, error, min(len(segments[0].tokens), 2))
            for segment in segments:  # alone, so that only a request at fault fails
                self._forward([segment])
            return
        end, failures = 0, []
        for request, segment in zip(requests, segments, strict=True):
            rows = slice(end, end := end + segment.rows)
            try:
                own = (None if result is None else result[rows] for result in (logits, hidden))
                request.advance(list(segment.tokens), chosen[rows], *own)
                self.broken = False
            except Exception as error:
                self.slots.held[segment.slot].clear()
                unstarted = len(request.tokens) == request.prompt_tokens
                if unstarted and request.reused and logits is not None and not np.isfinite(logits[rows]).all():
                    request.cached = request.reused = 0  # another request's overflow may have spoilt the prefix
                else:
                    failures.append((segment.slot, error))
        for failure in failures:  # last, since a step overwrites the logits
            self._fail(*failure)

    def _fail(self, slot: int, error: Exception, tokens: int = 1) -> None:
        """End a slot's request, after a trial step there has shown whether the fault is its own or the runtime's.

        The error's class cannot tell: a GPU that has failed for good and one that lacked memory once raise the same.
        """
        start = min(len(self.slots.held[slot]), self.slots.limits.max_context - tokens)
        try:
            logits = self.slots.step(Step([Segment(slot, start, [0] * tokens)])).logits
            self.broken = logits is None or not np.isfinite(logits).all()
        except Exception:
            self.broken = True
        self._running[slot].fail(error)


def _reading(request: Request) -> bool:
    """Whether its slot lacks more than the last token generated: the prompt, or what it had when it was preempted."""
    return request.prefilling or request.cached < len(request.tokens) - 1


def _reusable(request: Request) -> list[int]:
    """The tokens that it may take from the cache. The last is always computed, for its logits."""
    return request.tokens[:-1] if request.options.reuse_prefix and not request.read_prompt_logits else []
