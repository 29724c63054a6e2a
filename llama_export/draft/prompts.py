"""The prompts that a head is trained and measured on: the user's, and built-in ones that the model varies."""

import random
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count, cycle
from pathlib import Path
from typing import Any

from llama_export.generation.llm import LLM
from llama_export.generation.options import GREEDY
from llama_export.generation.text import is_chat
from llama_export.generation.text_files import TEXT_KEYS, file_name, read_records
from llama_torch.errors import Error

Tokens = list[int]

_MOST_HELD_OUT = 24
_MOST_ANSWERS = 4  # to one prompt of the user's. More would be much alike
_OPENING_TOKENS = 32  # that the model may add to an opening
_OPENINGS_AT_ONCE = 96
_VARIED: dict[str, Any] = GREEDY | {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0, "speculate": False}


@cache
def _built_in() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def read_prompts(path: Path) -> list[tuple[str, Any]]:
    """Each prompt and its place. A chat loses the assistant's last turn, so a fine-tune's own data set will do."""
    prompts = []
    for place, _, fields in read_records(path):
        prompt = next((fields[key] for key in TEXT_KEYS if key in fields), None)
        if prompt is None:
            raise Error(f'{place}: Give a "prompt", a "text" or chat "messages".')
        while is_chat(prompt) and isinstance(prompt[-1], dict) and prompt[-1].get("role") == "assistant":
            prompt = prompt[:-1]
        prompts.append((place, prompt))
    if not prompts:
        raise Error(f"{file_name(path)} holds no prompts. Give it some, or leave --prompts out.")
    return prompts


def _as_request(llm: LLM, prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) and _chats(llm) else prompt


def _chats(llm: LLM) -> bool:
    return bool(llm.manifest.text.chat_template)


def _fitted(llm: LLM, texts: Sequence[str]) -> list[Tokens]:
    """Those that the model takes, with room for an answer."""
    prompts, cause = [], "They leave no room for an answer."
    for text in texts:
        try:
            prompts.append(llm.codec.encode(_as_request(llm, text)))
        except Error as error:
            cause = str(error)
    if not (prompts := [tokens for tokens in prompts if len(tokens) < llm.manifest.max_context - 1]):
        raise Error(f"This model cannot take the built-in prompts. {cause} Give your own with --prompts FILE.")
    return prompts


def open_ended(llm: LLM, most: int = _MOST_HELD_OUT) -> list[Tokens]:
    """Built-in prompts that no head is trained on. A model that cannot take them gets random tokens."""
    try:
        return _fitted(llm, _built_in()["held_out"])[:most]
    except Error:
        dice, length = random.Random(0), min(8, llm.manifest.max_context // 2)
        return [dice.choices(range(llm.manifest.config.vocab_size), k=length) for _ in range(most)]


class Prompts:
    """A tenth of the user's prompts is held out, up to 24. The others come first, and built-in ones after them."""

    def __init__(self, llm: LLM, given: Sequence[tuple[str, Any]]) -> None:
        self._dice = random.Random(0)
        distinct: dict[tuple[int, ...], None] = {}
        for place, prompt in given:
            try:
                distinct[tuple(llm.codec.encode(_as_request(llm, prompt)))] = None
            except Error as cause:
                raise Error(f"{place}: {cause}") from None
        own = [list(tokens) for tokens in distinct]
        self._dice.shuffle(own)
        held = min(len(own) // 10, _MOST_HELD_OUT)
        self.held_out, own = own[:held] or open_ended(llm), own[held:]
        self._own = iter(own * _MOST_ANSWERS)
        try:
            _fitted(llm, _built_in()["held_out"])
        except Error:
            if not own:
                raise
            self._own = cycle(own)

    def for_training(self, llm: LLM) -> Iterator[Tokens]:
        """Without end. It goes on from where the last call stopped, in which `llm` may have been another."""
        for prompt in self._own:  # noqa: UP028 - `yield from` would close it
            yield prompt
        for size in (min(2**doubling, _OPENINGS_AT_ONCE) for doubling in count(2)):
            texts = [*self._finished_openings(llm, size), *(self._filled_form() for _ in range(size // 2))]
            self._dice.shuffle(texts)
            yield from _fitted(llm, [text for text in texts if text not in _built_in()["held_out"]])

    def _filled_form(self) -> str:
        lists = _built_in()
        blanks = {name: self._dice.choice(lists[name]) for name in ("subject", "job", "program")}
        return self._dice.choice(lists["forms"]).format(**blanks, other=self._dice.choice(lists["subject"]))

    def _finished_openings(self, llm: LLM, size: int) -> list[str]:
        """The model writes the user's turn, from its first words on."""
        openings = self._dice.choices(_built_in()["openings"], k=size)
        options: Any = _VARIED | {
            "max_new_tokens": _OPENING_TOKENS,
            "stop": "\n",
            "continue_final_message": _chats(llm),
        }
        try:
            requests = [
                llm.prepare(_as_request(llm, opening), **options, seed=self._dice.getrandbits(32))
                for opening in openings
            ]
        except Error:  # a template need not allow that
            return []
        return [opening + result.text for opening, result in zip(openings, llm.results(requests), strict=True)]
