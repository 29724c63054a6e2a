"""Chat templates, rendered as transformers renders them. A template comes with a download, so it runs in a sandbox."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from tokenizers import Tokenizer

from llama_export.artifact.text import Text
from llama_export.generation.added_tokens import renamed
from llama_export.generation.control_tokens import Marks, unmarked
from llama_export.generation.messages import WithCalls, tidied
from llama_export.generation.prompt_limits import check_unicode, tokenize
from llama_export.generation.template_budget import BUDGET, Budget, MeteredEnvironment, OverBudget
from llama_torch.errors import Error

_STEPS, _STEPS_PER_MESSAGE = 50_000, 2000  # and one for each character of the messages
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_PLAIN_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)  # Jinja's own escapes HTML


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], names: Collection[str] = ()) -> None:
        """`names` are those of the control tokens, which only the template itself may write."""
        self._marks = Marks(names)
        jinja = MeteredEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(
            {role: self._marks.mark(token) for role, token in special_tokens.items()},
            raise_exception=_refuse,
            strftime_now=lambda layout: datetime.now().strftime(unmarked(layout)),
        )
        try:
            self._marks.mark_template(tree := jinja.parse(source))
            self._template = jinja.from_string(jinja.meter(tree))
        except (TemplateError, RecursionError, SyntaxError) as cause:  # the last two, if it is nested too deeply
            raise Error(f"The model's chat template is broken ({cause}). Use a raw prompt, or mend it.") from None

    def render(self, messages: Sequence[Any], /, **variables: Any) -> str:
        return "".join(self.parts(messages, **variables))

    def parts(self, messages: Sequence[Any], /, **variables: Any) -> list[str]:
        """Text and the names of control tokens, by turns. `variables` are further ones, such as tools."""
        messages = tidied(messages)
        values = {"tools": None, "documents": None, "add_generation_prompt": True, **variables, "messages": messages}
        budget = Budget(_STEPS + _STEPS_PER_MESSAGE * len(messages) + len(checked_json(values)))
        for message in messages:
            if isinstance(message["content"], WithCalls):
                message["content"] = message["content"].marked(self._marks.mark)
        try:
            rendered = self._template.render({**values, BUDGET: budget})
        except (OverBudget, RecursionError, MemoryError):
            raise Error(
                "The model's chat template loops, or makes far more text than the messages hold. "
                "Use a raw prompt, or mend the template and export again."
            ) from None
        except Exception as cause:  # a template is a program, and can fail in any way
            raise Error(f"The model's chat template refused these messages: {unmarked(str(cause))}") from None
        return self._marks.split(rendered, {message["role"].lower() for message in messages})


def checked_json(values: Any) -> str:
    """Every string must be valid, however deep it lies: that is what keeps a message from holding a mark."""
    try:
        text = json.dumps(values, ensure_ascii=False, default=lambda v: dict(v) if isinstance(v, Mapping) else str(v))
    except (ValueError, TypeError, RecursionError) as cause:
        raise Error(f"Messages, tools and chat_template_kwargs must be plain JSON values ({cause}).") from None
    check_unicode(text)
    return text


class ChatEncoder:
    """Messages to tokens: transformers' own, except that a control token's name in a message is text."""

    def __init__(self, tokenizer: Tokenizer, setup: Text, context: int | None = None, tools: bool = False) -> None:
        """A chat that is far longer than `context` tokens is refused. `tools` also guards such as <tool_call>."""
        if not setup.chat_template:
            raise Error(
                "This model has no chat template, so it cannot take messages. Give a plain prompt, or --chat-template."
            )
        self._tokenizer, self._context = tokenizer, context
        # Some vocabularies do not call their turn markers special, but the plainest chat gives those away.
        plain = ""
        with suppress(Error):
            template = ChatTemplate(setup.chat_template, setup.special_tokens)
            plain = template.render(_PLAIN_CHAT, add_generation_prompt=False)
        self._controls = {
            id: token.content
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special
            or (
                _BRACKETED.fullmatch(token.content)
                and (
                    token.content in plain or id in setup.stop_token_ids or (tools and "tool" in token.content.lower())
                )
            )
        }
        self.guarded = {*self._controls.values()}  # names that only the template can write as tokens
        self.template = ChatTemplate(setup.chat_template, setup.special_tokens, self.guarded)

    def encode(self, messages: Sequence[Any], unfinished: bool = False, /, **variables: Any) -> list[int]:
        """If `unfinished`, the tokens end where the last message's content does."""
        parts = (self._unfinished if unfinished else self.template.parts)(messages, **variables)
        ids = tokenize(self._tokenizer, "".join(parts), False, self._context).ids
        if [self._controls[id] for id in ids if id in self._controls] == parts[1::2]:
            return ids
        tokenizer, aliases = self._renamed
        parts[1::2] = [aliases[name] for name in parts[1::2]]
        return tokenize(tokenizer, "".join(parts), False, self._context).ids

    def _unfinished(self, messages: Sequence[Any], /, **variables: Any) -> list[str]:
        *earlier, last = messages
        tag = secrets.token_hex(16)
        parts = self.template.parts([*earlier, {**last, "content": f"{last['content']}{tag} "}], **variables)
        for index in reversed(range(0, len(parts), 2)):
            before, found, after = parts[index].rpartition(tag)
            if found:  # a template that trims the tag's space would have trimmed the content's
                return [*parts[:index], before if after.startswith(" ") else before.rstrip()]
        raise Error("The chat template does not write the last message as it is, so that cannot be continued.")

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[str, str]]:
        """The text is still tokenized whole, as what follows a special token is not tokenized as a text's start is."""
        fields, aliases = renamed(self._tokenizer, self._controls.values())
        return Tokenizer.from_str(fields), aliases
