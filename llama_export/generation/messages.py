"""Chat messages as clients send them, put in the form that templates expect."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llama_export.generation.reply_formats import ToolFormat
from llama_export.generation.tools import NAME_RULE, function_of
from llama_torch.errors import Error

Message = dict[str, Any]

RESULT_TAGS = ("<tool_response>", "</tool_response>")  # for a template that has none

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_INSTRUCTIONS = """\
You are a helpful assistant. You have access to the following tools:
<tools>{tools}</tools>

Most messages need no tool: answer those yourself, in plain text. Only when a tool does exactly what the user asks, \
reply with this format and no other text:
{example}"""
_GO_ON = "Now answer my question in plain words, using this result."  # or SmolLM2 makes the same call again


class WithCalls(str):
    """A turn's content that ends in calls which we wrote out. Their tags, unlike a message's, may be control tokens."""

    marked: Callable[[Callable[[str], str]], str]


def tidied(messages: Sequence[Any]) -> list[Message]:
    """Copies, without null values. A key that the template does not know changes nothing."""
    return [_tidied(message, f"Message {number}") for number, message in enumerate(messages, 1)]


def _tidied(given: Any, place: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    role, content = message.get("role"), message.get("content")
    if role == "assistant":
        content = "" if content is None else content
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [None])]
        if (reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None)) is not None:
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    is_result = role in ("tool", "ipython") and content is not None  # which may be any JSON value
    if not isinstance(role, str) or not (isinstance(content, str) or is_result):
        raise Error(f'{place} must look like {{"role": "user", "content": "some text"}}.')
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _call(call: Any, place: str) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, and a template's are an object."""
    if not (function := function_of(call)):
        raise Error(
            f'{place}: tool_calls must be a list of {{"id": "1", "type": "function", "function": {{"name": "f", '
            f'"arguments": "{{}}"}}}}, each with a name of {NAME_RULE}'
        )
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise Error(f"{place}: the arguments of {function['name']} are not a JSON object. Mend or drop that call.")
    labels = {} if call.get("id") is None else {"id": call["id"]}
    return labels | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(m["role"] == "tool" or (m["role"] == "assistant" and "tool_calls" in m) for m in messages)


def shorten_ids(messages: Sequence[Message]) -> None:
    """Give each call an id of nine letters and digits. Equal ids stay equal."""
    for message in messages:
        holders = message.get("tool_calls", []) if message["role"] == "assistant" else []
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in holders)]:
            if key in holder and not _SHORT_ID.fullmatch(id := str(holder[key])):
                holder[key] = hashlib.sha256(ascii(id).encode()).hexdigest()[:9]


def as_plain_turns(messages: Sequence[Message], format: ToolFormat) -> list[Message]:
    """For a template that knows no tools: calls become the assistant's words, and each run of results the user's."""
    turns: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        turn = as_words(message, format)
        if message["role"] == "tool":
            result = turn["content"].join(RESULT_TAGS)
            earlier = turns.pop()["content"].removesuffix(_GO_ON) if before and before["role"] == "tool" else ""
            turns.append({"role": "user", "content": f"{earlier}{result}\n{_GO_ON}"})
        else:
            turns.append(turn)
    return turns


def as_words(message: Message, format: ToolFormat) -> Message:
    """For a template that writes only a turn's text: calls, and results that are not text, become that text."""
    if not isinstance(message["content"], str):
        return message | {"content": json.dumps(message["content"], ensure_ascii=False, default=str)}
    if message["role"] != "assistant" or "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    content = WithCalls(message["content"] + format.write(functions))
    content.marked = lambda mark: message["content"] + format.write(functions, mark)
    return {"role": "assistant", "content": content}


def with_instructions(messages: list[Message], tools: Sequence[Any], format: ToolFormat, system: bool) -> list[Message]:
    """Describe the tools in the system message, or before the first one if the template takes no `system`."""
    example = format.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
    text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
