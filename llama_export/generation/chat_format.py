"""What a model's template does with tools and reasoning, found by rendering a sample; and chats encoded to suit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from llama_export.artifact.text import Text
from llama_export.generation.chat import ChatEncoder, checked_json
from llama_export.generation.messages import (
    RESULT_TAGS,
    as_plain_turns,
    as_words,
    shorten_ids,
    tidied,
    uses_tools,
    with_instructions,
)
from llama_export.generation.options import Options
from llama_export.generation.reply import ReplyPlan
from llama_export.generation.reply_formats import (
    FALLBACK,
    MARKER,
    REASONING_MARKERS,
    TOOL_FORMATS,
    UNDECLARED,
    ToolFormat,
    squeezed,
)
from llama_export.generation.spelt_tags import SpeltTags
from llama_export.generation.tools import Calls
from llama_torch.errors import Error

_NAME, _ID, _WORDS = "sample_function", "a1b2c3d4e", "sample words"
_SCHEMA = {"type": "object", "properties": {"sample": {"type": "string", "description": "a"}}, "required": ["sample"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "a", "parameters": _SCHEMA}}]
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"sample": _WORDS}}}
_ASKED = [{"role": "user", "content": "a"}]
_INSTRUCTED = [{"role": "system", "content": _WORDS}, *_ASKED]
_CHATTED = [*_ASKED, {"role": "assistant", "content": "a"}, *_ASKED]
_ANSWERED = [
    *_ASKED,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": "a"},
]


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, setup: Text, context: int, hidden_size: int) -> None:
        self._tokenizer, self._setup, self._context, self._hidden_size = tokenizer, setup, context, hidden_size
        self._plain = ChatEncoder(tokenizer, setup, context)
        self._source = setup.chat_template or ""
        self._reasoning = next((pair for pair in REASONING_MARKERS if pair[1] in self._source), None)

    def encode(self, given: Sequence[Any], options: Options) -> list[int]:
        messages, calls = tidied(given), self._calls(options)
        variables: dict[str, Any] = {**options.chat_template_kwargs, "add_generation_prompt": options.starts_turn}
        if not (calls or uses_tools(messages)):
            return self._plain.encode(messages, options.continue_final_message, **variables)
        checked_json([messages, options.tools])
        messages, tools = [*map(self._tags.escaped_in, messages)], self._tags.escaped(options.tools)
        if self._tool_format.short_ids:
            shorten_ids(messages)
        if self._lists_tools:  # a template that is only for tools may go through them unchecked
            variables["tools"] = tools if calls else [] if self._setup.tool_template else None
            if self._drops_calls:
                messages = [as_words(message, self._tool_format) for message in messages]
        elif not self._writes_calls and any("tool_calls" in message for message in messages):
            messages = as_plain_turns(messages, self._tool_format)
        if calls and not self._lists_tools:
            system = _WORDS in self._render(_INSTRUCTED)
            messages = with_instructions(messages, tools, self._tool_format, system)
        return self._with_tools.encode(messages, options.continue_final_message, **variables)

    def plan(self, prompt_end: str, options: Options) -> tuple[ReplyPlan, Calls | None]:
        """The parts that a reply may have. The template may have begun its reasoning, or ended it in advance."""
        plan = ReplyPlan()
        if self._reasoning:
            (opening, closing), end = self._reasoning, prompt_end.rstrip()
            if options.continue_final_message:
                begun = end.rfind(opening) > end.rfind(closing)
                plan = ReplyPlan(self._reasoning if begun else None, begun)
            elif not end.endswith(closing):
                plan = ReplyPlan(self._reasoning, end.endswith(opening))
        if calls := self._calls(options):
            plan = replace(plan, format=self._tool_format, names=(*calls.functions,))
        return plan, calls

    def _calls(self, options: Options) -> Calls | None:
        """Those that this model may make. One that knows no tools makes a call only when it must."""
        calls = Calls.allowed(options.tools, options.tool_choice, options.parallel_tool_calls)
        if not calls or calls.required or self._own_format:
            return calls
        if self._lists_tools:
            raise Error(
                "This model writes tool calls in a format that llama-export cannot read. Set tool_choice to "
                '"required", "none" or a name, or load it with another chat template.'
            )
        return None

    @property
    def _tool_format(self) -> ToolFormat:
        return self._own_format or FALLBACK

    @cached_property
    def _own_format(self) -> ToolFormat | None:
        if self._lists_tools:
            sample = squeezed(self._sample)
            return next((format for format in TOOL_FORMATS if format.sign.replace("NAME", _NAME) in sample), None)
        found = (
            row for (words, size), row in UNDECLARED.items() if words in self._source and size == self._hidden_size
        )
        return next(found, None)

    @cached_property
    def _with_tools(self) -> ChatEncoder:
        setup = replace(self._setup, chat_template=self._setup.tool_template or self._source)
        return ChatEncoder(self._tokenizer, setup, self._context, tools=True)

    @cached_property
    def _lists_tools(self) -> bool:
        return _NAME in self._render(_ASKED, tools=_TOOLS)

    @cached_property
    def _drops_calls(self) -> bool:
        """SmolLM3's and Granite's list the tools, but write only the content of the assistant's turns."""
        answered = self._render(_ANSWERED, tools=_TOOLS)
        return bool(answered) and _WORDS not in answered

    @property
    def _writes_calls(self) -> bool:
        return self._lists_tools or _WORDS in self._sample

    @cached_property
    def _tags(self) -> SpeltTags:
        """Those of turns, calls and results that the model reads as letters, and so cannot tell from a forgery."""
        chats = "".join(self._render(chat, add_generation_prompt=False) for chat in (_INSTRUCTED, _CHATTED))
        calls = [tag for tag in MARKER.findall(self._sample) if "tool_" in tag.lower()] + self._tool_format.markers
        spelt = {*MARKER.findall(chats), *calls} - self._with_tools.guarded
        return SpeltTags(spelt if self._writes_calls else {*spelt, *self._tool_format.markers, *RESULT_TAGS})

    @cached_property
    def _sample(self) -> str:
        return self._render(_ANSWERED, tools=_TOOLS) or self._render(_ASKED, tools=_TOOLS)

    def _render(self, messages: Sequence[Any], **variables: Any) -> str:
        with suppress(Error):
            return self._with_tools.template.render(messages, **variables)
        return ""
