"""The token sequences that calibrate a model, and those that judge it."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from llama_export.artifact.text import Text
from llama_export.generation.chat import ChatEncoder
from llama_export.generation.text_files import read_documents
from llama_torch.checkpoint import Checkpoint
from llama_torch.errors import Error

CALIBRATION, HELD_OUT = (Path(__file__).with_name(name) for name in ("calibration.jsonl", "held_out.jsonl"))

_LENGTH, _MOST_TOKENS = 256, 65536
_MOST_EMPHASIS = 4.0  # on a short text of the user's
_HELD_OUT_LENGTH = 128
_RANDOM_SEQUENCES = 4  # for a model without a tokenizer
_MOST_CHARACTERS = 8 * _MOST_TOKENS  # read from a file: more than its sequences can hold


class Calibration(NamedTuple):
    tokens: Tensor  # [sequences, tokens]: the built-in text's, and then the user's
    emphasis: list[float]  # how much each sequence counts


def calibration_text(
    checkpoint: Checkpoint, file: str | None, built_in: int = _MOST_TOKENS, most: int = _MOST_TOKENS
) -> Calibration:
    """Up to `built_in` tokens from all over the built-in text, and the first `most` of `file`, documents end to end.

    Rounding moves its errors to wherever the text does not look, so a narrow text never stands alone, and never counts
    for more than the built-in one.
    """
    length = min(_LENGTH, checkpoint.config.max_positions)
    general_rows, own_rows = built_in // length, most // length
    if not checkpoint.text.tokenizer_json:
        if file:
            raise Error("This checkpoint has no tokenizer, so it cannot read text. Leave --calibration out.")
        return Calibration(_random(checkpoint, length, seed=1), [1.0] * _RANDOM_SEQUENCES)
    start, documents = _tokenize(checkpoint, CALIBRATION)
    general, length = list(chain(*documents)), length - len(start)
    own = list(chain(*_tokenize(checkpoint, Path(file).expanduser())[1])) if file else []
    if file and not own:
        raise Error(f"The calibration file {file} holds no text. Give it some, or leave --calibration out.")

    whole = len(general) // length
    count, padded = min(whole, general_rows), own + general[-length:]  # built-in text fills the user's last sequence
    first = [start + general[row * whole // count * length :][:length] for row in range(count)]
    second = [start + padded[at : at + length] for at in range(0, min(len(own), own_rows * length), length)]
    emphasis = [min(_MOST_EMPHASIS, len(first) / len(second)) for _ in second]
    return Calibration(torch.tensor(first + second), [1.0] * len(first) + emphasis)


def held_out_tokens(checkpoint: Checkpoint) -> Tensor:
    """[sequences, tokens]: the start of each built-in document."""
    length = min(_HELD_OUT_LENGTH, checkpoint.config.max_positions)
    if not checkpoint.text.tokenizer_json:
        return _random(checkpoint, length, seed=2)
    start, documents = _tokenize(checkpoint, HELD_OUT)
    rows = [start + document for document in documents if document]
    length = min(length, *map(len, rows))
    return torch.tensor([row[:length] for row in rows])


def _random(checkpoint: Checkpoint, length: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(checkpoint.config.vocab_size, (_RANDOM_SEQUENCES, length), generator=generator)


def _tokenize(checkpoint: Checkpoint, path: Path) -> tuple[list[int], list[list[int]]]:
    """What starts a sequence (BOS, if the model has one), and each document's tokens without it."""
    assert checkpoint.text.tokenizer_json
    tokenizer = Tokenizer.from_str(checkpoint.text.tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    sample = tokenizer.encode("a")
    start = sample.ids[:1] if sample.special_tokens_mask[:1] == [1] else []
    size, documents = checkpoint.config.vocab_size, _documents(checkpoint, tokenizer, path)
    return start, [[token for token in each if token < size and token not in start] for each in documents]


def _documents(checkpoint: Checkpoint, tokenizer: Tokenizer, path: Path) -> Iterator[list[int]]:
    chats = ChatEncoder(tokenizer, Text.of(checkpoint.text)) if checkpoint.text.chat_template else None
    for place, document in read_documents(path, _MOST_CHARACTERS):
        try:
            yield _encode(document, tokenizer, chats)
        except Error as cause:
            if path not in (CALIBRATION, HELD_OUT):
                raise Error(f"{place}: {cause}") from None
            yield _encode(document, tokenizer, None)  # a template may demand what the built-in chats lack


def _encode(document: str | list[Any], tokenizer: Tokenizer, chats: ChatEncoder | None) -> list[int]:
    if isinstance(document, list):
        if chats:
            return chats.encode(document)
        try:
            document = "\n\n".join(message["content"] for message in document)
        except (KeyError, TypeError):
            raise Error('Give each message a "content" that is text.') from None
    return tokenizer.encode(document, add_special_tokens=False).ids
