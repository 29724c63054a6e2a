"""How model families write tool calls and reasoning. A new format is a new row."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # a vocabulary may have a token for one

_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening`, `lead`, each call with `between` between them, and `end`. White space may differ."""

    sign: str  # in a sample chat that calls the tool NAME, as the template renders it and without its white space
    opening: str
    lead: str = ""
    calls: tuple[str, ...] = (_JSON_CALL,)  # the spellings of one call, the usual one first
    between: str | None = None  # None: a reply has one call at most
    end: str = ""
    bare: bool = False  # whether a reply that starts with a call may leave out the opening
    short_ids: bool = False  # whether the template insists on ids of nine letters and digits

    @property
    def markers(self) -> list[str]:
        return MARKER.findall("".join((self.opening, self.lead, *self.calls, self.between or "", self.end)))

    def write(self, functions: Iterable[Mapping[str, Any]], mark: Callable[[str], str] = str) -> str:
        """As the model would. The format's own text around the calls goes through `mark`."""
        before, _, after = self.calls[0].partition("ARGUMENTS")
        calls = (
            before.replace("NAME", function["name"]) + json.dumps(function["arguments"], ensure_ascii=False) + after
            for function in functions
        )
        return mark(self.opening + self.lead) + mark(self.between or "").join(calls) + mark(self.end)


HERMES = ToolFormat(  # and Qwen and SmolLM3
    '<tool_call>{"name":', "<tool_call>", "\n", between="\n</tool_call>\n<tool_call>\n", end="\n</tool_call>"
)
SMOLLM2 = ToolFormat('<tool_call>[{"name":', "<tool_call>", "[", between=", ", end="]</tool_call>")
MISTRAL = ToolFormat('[TOOL_CALLS][{"name":', "[TOOL_CALLS]", "[", between=", ", end="]", short_ids=True)
MISTRAL_2025 = ToolFormat(
    "[TOOL_CALLS]NAME[", "[TOOL_CALLS]", calls=("NAME[ARGS]ARGUMENTS",), between="[TOOL_CALLS]", short_ids=True
)
LLAMA_3 = ToolFormat(  # its template takes back only one call in a turn
    '{"name":"NAME","parameters":{"sample"',
    "<|python_tag|>",
    calls=(
        '{"name": "NAME", "parameters": ARGUMENTS}',
        '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}',
    ),
    bare=True,
)
GRANITE = ToolFormat("<|tool_call|>followedbyaJSONlist", "<|tool_call|>", "[", between=", ", end="]")
TOOL_FORMATS = (HERMES, SMOLLM2, MISTRAL, MISTRAL_2025, LLAMA_3, GRANITE)

# Models that were trained to call tools, though their templates take none: words of the template, and the hidden size.
# SmolLM2's smaller sizes have the same template, and no such training.
UNDECLARED = {("named SmolLM", 2048): SMOLLM2}
FALLBACK = SMOLLM2  # for a call that is forced on any other model

REASONING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def squeezed(text: str) -> str:
    return "".join(text.split())
