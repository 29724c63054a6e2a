"""One prompt on its way to a result: how far it has come, and when it ends."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from time import perf_counter
from typing import Any, Self

from llama_export.backends.protocol import Floats, Limits
from llama_export.generation.drafters import Drafter
from llama_export.generation.options import Options
from llama_export.generation.results import FinishReason, Logprob, Result, Update
from llama_export.generation.sampling import check_finite, logprob
from llama_export.generation.text import Codec, Prompt, is_chat
from llama_export.generation.token_choice import TokenChooser
from llama_export.generation.transcript import Transcript
from llama_torch.errors import Error


def _wanted_tokens(options: Options, prompt_tokens: int) -> int | None:
    if options.max_new_tokens is not None or options.max_length is None:
        return options.max_new_tokens
    if prompt_tokens >= options.max_length:
        raise Error(
            f"The prompt has {prompt_tokens:,} tokens, and max_length, which the checkpoint may have set, is "
            f"{options.max_length:,}. Say how many new tokens you want (--max-new-tokens)."
        )
    return options.max_length - prompt_tokens


class Request:
    """Making one checks the prompt and the options against the model. It is submitted once.

    It keeps the counts that the loop schedules by. A `TokenChooser` samples for it, and a `Transcript` makes its text
    and its updates.
    """

    def __init__(self, prompt: Prompt, options: Options, codec: Codec, limits: Limits) -> None:
        self._codec, self._context = codec, limits.max_context
        self._starts_text = is_chat(prompt) and not options.continue_final_message
        tokens = codec.encode(prompt, options)
        self._plan = codec.plan(prompt, tokens, options)
        self._begin(tokens, options)

    def sibling(self, **changes: Any) -> Self:
        """A new request for the same prompt, which is not tokenized again. `changes` to the options are not checked."""
        other = copy(self)
        other._begin(self.tokens[: self.prompt_tokens], replace(self.options, **changes))
        return other

    def _begin(self, prompt: list[int], options: Options) -> None:
        self.options = options
        self.tokens = prompt  # then the output
        self.prompt_tokens = len(self.tokens)
        self.prompt_logprobs: list[Logprob] = []  # complete by the first update
        self.done = self.cancelled = False

        # What the loop keeps for it.
        self.on_cancel: Callable[[Request], None] | None = None
        self.cached = 0  # how many of the tokens its slot holds
        self.reused = 0
        self.drafter: Drafter | None = None
        # If set, this is given the logits after every prompt token: the first row's position, and the rows.
        self.read_prompt_logits: Callable[[int, Floats], None] | None = None
        # If set, this is given the hidden states that new tokens were chosen from, and any logits of theirs.
        self.read_states: Callable[[Floats, Floats | None], None] | None = None
        self.always_needs_logits = False
        if options.prompt_logprobs is not None:
            self.read_prompt_logits = self._score_prompt

        wanted = _wanted_tokens(options, self.prompt_tokens)
        most = max(self._context - self.prompt_tokens, 1)  # a full context still predicts a token
        fits = wanted is not None and wanted <= most
        self._end = self.prompt_tokens + ((wanted or 0) if fits else most)
        self._end_reason: FinishReason = "length" if fits else "context"
        self._transcript = Transcript(options, self._codec, [] if self._starts_text else self.tokens, self._plan)
        self._chooser = TokenChooser(options, self._codec, self.tokens)
        self._drafted = self._accepted = 0
        self._first_token_seconds: float | None = None

    def cancel(self) -> None:
        """End the request before its next step. Any thread may call it, at any time, even before `submit`."""
        self.cancelled = True
        if self.on_cancel and not self.done:
            self.on_cancel(self)

    @property
    def prefilling(self) -> bool:
        return self.cached < self.prompt_tokens

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self._end - len(self.tokens)

    @property
    def needs_logits(self) -> bool:
        """Whether the backend's greedy choice is not enough. The first token's logits are always checked."""
        if self.always_needs_logits:
            return True
        return self._chooser.needs_logits or self.cached < self.prompt_tokens or bool(self._transcript.constraint)

    def start(self, deliver: Callable[[Update], None]) -> None:
        self._deliver = deliver
        self._started = perf_counter()

    def advance(self, row: list[int], choices: list[int], logits: Floats | None, hidden: Floats | None = None) -> None:
        """Take a step's outcome: `row` went into the cache, and the rest is for its last tokens.

        Each token is chosen as it would be without a draft. A drafted token that equals it only proves that the next
        logits are the right ones, so speculation cannot change the result.
        """
        start, known = self.cached, len(self.tokens)
        if logits is not None and self.read_prompt_logits and self.prefilling:
            check_finite(logits)
            self.read_prompt_logits(start, logits)
        if start + len(row) < known:
            self.cached += len(row)
            return
        draft = row[known - start :]
        first = len(choices) - len(draft) - 1
        self._drafted += len(draft)
        reason = None if known < self._end else self._end_reason
        for index, guess in enumerate([*draft, None], first):
            if reason:
                break
            reason = self._append(choices[index], None if logits is None else logits[index])
            if self.tokens[-1] != guess or (logits is None and self._transcript.constraint):  # a call has just begun
                break
            self._accepted += 1
        self.cached = len(self.tokens) - 1
        if self.read_states and hidden is not None:
            used = slice(first, first + len(self.tokens) - known)
            self.read_states(hidden[used], None if logits is None else logits[used])
        if reason:
            self.finish(reason)
        else:
            self._send()

    def finish(self, reason: FinishReason) -> None:
        transcript, options = self._transcript, self.options
        text = transcript.close()
        if transcript.met_stop_string:
            reason = "stop"
        elif reason == "stop" and transcript.tool_calls:
            reason = "tool_calls"
        result = Result(
            text=text,
            token_ids=transcript.token_ids,
            finish_reason=reason,
            prompt_tokens=self.prompt_tokens,
            reused_tokens=self.reused,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            first_token_seconds=self._first_token_seconds,
            seconds=perf_counter() - self._started,
            logprobs=None if options.logprobs is None else transcript.logprobs,
            prompt_logprobs=None if options.prompt_logprobs is None else self.prompt_logprobs,
            reasoning_content=transcript.reasoning,
            reasoning_tokens=transcript.reasoning_tokens,
            tool_calls=transcript.tool_calls,
        )
        self._send(result)

    def fail(self, error: Exception) -> None:
        if not self.done:
            self._send(error=error)

    def _append(self, token: int, logits: Floats | None) -> FinishReason | None:
        scored = None
        if logits is not None:
            constraint = self._transcript.constraint
            token, scored = self._chooser.choose(token, logits, constraint.allowed() if constraint else None)
        if self._first_token_seconds is None:
            self._first_token_seconds = perf_counter() - self._started
        self.tokens.append(token)
        if self._transcript.add(token, scored):
            return "stop"
        return None if len(self.tokens) < self._end else self._end_reason

    def _score_prompt(self, start: int, logits: Floats) -> None:
        following = self.tokens[start + 1 : start + 1 + len(logits)]
        for row, token in zip(logits, following, strict=False):
            self.prompt_logprobs.append(logprob(row, token, self.options.prompt_logprobs or 0))

    def _send(self, result: Result | None = None, error: Exception | None = None) -> None:
        update = self._transcript.update(result, error)
        if result or error:
            self.done = True
            self.drafter = self.read_states = None  # its owner may keep the request for long
            self._chooser.release()
            self._transcript.release()
        try:
            self._deliver(update)
        except Exception:  # whoever listened has gone
            self.cancel()
