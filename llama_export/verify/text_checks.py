"""Whether an artifact turns text into ids and back, frames a chat and stops as its checkpoint does.

Logits are compared on ids, so they can show none of this.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from llama_export.artifact.manifest import Manifest
from llama_export.artifact.text import Text
from llama_export.backends.protocol import Limits
from llama_export.generation.text import Codec
from llama_export.verify.reference import Transformers
from llama_export.verify.texts import BUILT_IN
from llama_torch.checkpoint import Checkpoint
from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.folder import CONFIG
from llama_torch.errors import Error

_TEXTS = (
    *BUILT_IN,
    "Ünïcödé, cafe\u0301, ﬁne, 東京の天気, Привет, مرحبا, 🙂",
    "It's 1,234.56 - we'LL SEE!\tTabs,  two spaces,\r\nand\n\n\nlines",
)
_USER, _REPLY = {"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}
_CHATS = ([_USER], [{"role": "system", "content": "Be brief."}, _USER], [_USER, _REPLY, _USER])
_RUN = 64  # tokens of the vocabulary that make one text
_LENGTHS = ("max_new_tokens", "max_length")  # format 1 kept neither, and they change no token


def differences(
    tokenizer: Tokenizer | None, manifest: Manifest, checkpoint: Checkpoint, oracle: Transformers | None
) -> list[str]:
    """A sentence for each. transformers judges our own reading of the checkpoint, so it is asked once that is equal."""
    if found := _against_checkpoint(tokenizer, manifest, checkpoint):
        return [f"{sentence} Export it again." for sentence in found]
    return _against_transformers(tokenizer, manifest, checkpoint, oracle) if oracle and tokenizer else []


def _against_checkpoint(tokenizer: Tokenizer | None, manifest: Manifest, checkpoint: Checkpoint) -> list[str]:
    ours, theirs = manifest.text, Text.of(checkpoint.text)
    right = Tokenizer.from_str(source) if (source := checkpoint.text.tokenizer_json) else None
    found = list(_tokenizer_differences(tokenizer, right))
    if ours.pooling != theirs.pooling:
        found.append("The pooling settings are not the checkpoint's.")
    if ours.chat_template != theirs.chat_template:
        found.append("The chat template is not the checkpoint's.")
    if ours.tool_template != theirs.tool_template and manifest.source_sha256:  # format 1 kept none
        found.append("The chat template for tools is not the checkpoint's.")
    found += _unequal("The template's", ours.special_tokens, theirs.special_tokens)
    # Only what was exported in format 1 lacks these hashes, and it still does after `build` has raised its format.
    defaults = {key: value for key, value in theirs.sampling.items() if manifest.source_sha256 or key not in _LENGTHS}
    found += _unequal("The default", ours.sampling, defaults)
    harmless = set() if manifest.source_sha256 else _special_stops_of_config(checkpoint, right)
    return found + _stop_differences(ours.stop_token_ids, theirs.stop_token_ids, harmless, right, "the checkpoint")


def _against_transformers(
    tokenizer: Tokenizer, manifest: Manifest, checkpoint: Checkpoint, transformers: Transformers
) -> list[str]:
    _, oracle, end_ids = transformers
    codec = Codec(tokenizer, manifest.text, replace(Limits.of(manifest), max_context=1 << 16, vocab_size=1 << 31))

    def their_chat(messages: Any) -> Any:
        return oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def their_text(ids: Any) -> str:
        return oracle.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    found = [
        *_first_difference("The text", _TEXTS, codec.encode, oracle.encode, "transformers"),
        *_first_difference("The ids", map(oracle.encode, _TEXTS), codec.decode, their_text, "transformers"),
        *_first_difference("The chat", _CHATS, codec.encode, their_chat, "transformers"),
    ]
    # A tokenizer class may bring an end token that no file of the checkpoint names, and that `generate` ignores.
    optional = {oracle.eos_token_id, *_special_stops_of_config(checkpoint, tokenizer)}
    wanted = [token for token in end_ids if token < manifest.config.vocab_size]
    return found + _stop_differences(manifest.text.stop_token_ids, wanted, optional, tokenizer, "transformers")


def _tokenizer_differences(ours: Tokenizer | None, theirs: Tokenizer | None) -> Iterator[str]:
    """By behaviour, since one tokenizer can be written down in several ways."""
    if not ours or not theirs:
        if ours or theirs:
            yield f"The checkpoint has {'a' if theirs else 'no'} tokenizer, unlike the artifact."
        return
    if ours.to_str() == theirs.to_str():
        return
    vocabulary = theirs.get_vocab()
    if moved := _unequal("The id of the token", ours.get_vocab(), vocabulary):
        yield moved[0]
        return
    ids = sorted(vocabulary.values())
    runs = [ids[start : start + _RUN] for start in range(0, len(ids), _RUN)]
    yield from _first_difference("The ids", runs, ours.decode, theirs.decode, "the checkpoint")
    # Each token's own text needs every merge that makes it.
    words = theirs.decode_batch([[token] for token in ids], skip_special_tokens=False)
    texts = [*_TEXTS, *(f"a{space}{word} a" for word in words for space in ("", " "))]
    pairs = zip(texts, ours.encode_batch_fast(texts), theirs.encode_batch_fast(texts), strict=True)
    odd = (text for text, one, other in pairs if one.ids != other.ids)
    yield from _first_difference(
        "The text", odd, lambda text: ours.encode(text).ids, lambda text: theirs.encode(text).ids, "the checkpoint"
    )


def _first_difference(
    what: str, samples: Iterable[Any], ours: Callable[[Any], Any], theirs: Callable[[Any], Any], whose: str
) -> Iterator[str]:
    for sample in samples:
        if (got := _outcome(ours, sample)) != (right := _outcome(theirs, sample)):
            at = next((at for at, (a, b) in enumerate(zip(got, right, strict=False)) if a != b), 0)
            yield (
                f"{what} {sample!r:.60} gives {got[at : at + 12]!r}, where {whose} gives {right[at : at + 12]!r} "
                f"(from place {at} on)."
            )
            return


def _outcome(convert: Callable[[Any], Any], sample: Any) -> Any:
    """A template may refuse a chat, and a model may have none. Both sides must then agree on that."""
    try:
        return convert(sample)
    except (Error, TemplateError, ValueError):
        return "an error"


def _unequal(what: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return [
        f"{what} {key!r} is {ours.get(key)!r:.60}, not the checkpoint's {theirs.get(key)!r:.60}."
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    ]


def _special_stops_of_config(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> set[int]:
    """Format 1 stops at config.json's end tokens too. That cuts no text short where they are special tokens."""
    path = checkpoint.files["checkpoint"].get(CONFIG)
    stated = Fields.read(path).get("eos_token_id") if path else None
    added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
    return {
        token for token in (stated if isinstance(stated, list) else [stated]) if token in added and added[token].special
    }


def _stop_differences(
    ours: Sequence[int], theirs: Sequence[int], optional: set[int], tokenizer: Tokenizer | None, whose: str
) -> list[str]:
    def named(token: int) -> str:
        return f"token {token}" + (f" ({tokenizer.decode([token], skip_special_tokens=False)!r})" if tokenizer else "")

    return [
        *(f"It stops at {named(token)}, and {whose} does not." for token in sorted({*ours} - {*theirs} - optional)),
        *(f"It does not stop at {named(token)}, and {whose} does." for token in sorted({*theirs} - {*ours})),
    ]
