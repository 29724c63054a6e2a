"""A checkpoint's tokenizer as one `tokenizers` object, with what transformers adds from the files around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, processors

from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.folder import Folder
from llama_torch.checkpoint.vocabularies import SPACE, from_model_file, from_tekken, from_vocab_and_merges, mark_spaces
from llama_torch.errors import Error

SETTINGS = "tokenizer_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")  # the first that is there counts

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "CodeLlamaTokenizerFast")


def read_tokenizer(folder: Folder, family: str, embeds: bool = False) -> tuple[Tokenizer, dict[str, str]] | None:
    """The tokenizer and its special tokens by role, such as bos_token; None if the folder has no vocabulary."""
    path = next(filter(None, map(folder.find, VOCABULARY_FILES)), None)
    if path is None:
        return None
    settings = folder.fields(SETTINGS)
    if settings.get("added_tokens_decoder") is None:  # the older layout, in three files
        settings = Fields(settings.values | folder.fields("special_tokens_map.json").values, settings.source)
    roles = {
        key: text for key, value in settings.values.items() if key.endswith("_token") and (text := _content(value))
    }

    with _reading(path):
        added = _added_tokens(folder, settings)
        tokenizer, own_roles = _open_vocabulary(folder, path, settings, family, added)
        roles = own_roles | roles
        listed = [*_listed(settings.get("additional_special_tokens")), *_listed(settings.get("extra_special_tokens"))]
        _add_tokens(tokenizer, added, special=[*roles.values(), *listed])
        if path.name != "tokenizer.json":  # which says for itself what surrounds a text
            bos = settings.flag("add_bos_token", default=path.name != "vocab.json")
            eos = settings.flag("add_eos_token")
            _surround(tokenizer, roles.get("bos_token") if bos else None, roles.get("eos_token") if eos else None)
        elif embeds and settings.flag("add_eos_token") and settings.get("tokenizer_class") in _LLAMA_CLASSES:
            # e5-mistral's two files disagree. It was trained to pool this token, which transformers 4 added.
            bos = settings.flag("add_bos_token", default=True)
            _surround(tokenizer, roles.get("bos_token") if bos else None, roles.get("eos_token"))
    tokenizer.no_truncation()  # left over from training, these would cut and pad prompts
    tokenizer.no_padding()
    return tokenizer, roles


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as cause:  # `tokenizers` raises nothing narrower
        raise Error(f"The tokenizer in {path} cannot be read ({cause}). Download or save it again.") from None


def _open_vocabulary(
    folder: Folder, path: Path, settings: Fields, family: str, added: dict[int, AddedToken]
) -> tuple[Tokenizer, dict[str, str]]:
    if path.name == "tekken.json":
        return from_tekken(path)
    if path.name == "vocab.json":
        if not (merges := folder.find("merges.txt")):
            raise ValueError("merges.txt is missing")
        qwen = family.startswith("qwen")
        return from_vocab_and_merges(path, merges, qwen), {"eos_token": "<|endoftext|>"}
    # A tokenizer.model is read as SentencePiece reads it, unless it comes with transformers' settings for spaces.
    exact = not settings.values.keys() & {"tokenizer_class", "legacy", "add_prefix_space"}
    if path.name == "tokenizer.model":
        tokenizer, roles = from_model_file(path, {index: token.content for index, token in added.items()}, exact)
    else:
        tokenizer, roles = Tokenizer.from_str(path.read_text("utf-8-sig")), {}
        if family != "llama" or settings.get("tokenizer_class") not in _LLAMA_CLASSES or not _has_spaces(tokenizer):
            return tokenizer, roles
        # Under these class names transformers takes the vocabulary from the file, and its spaces from the settings.
        roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        roles = {role: token for role, token in roles.items() if tokenizer.token_to_id(token) is not None}
    if _has_spaces(tokenizer) and not exact:
        prefix = settings.flag(
            "add_prefix_space", default=tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
        )
        if path.name == "tokenizer.json":
            tokenizer.normalizer = None
        code = str(settings.get("tokenizer_class")).startswith("CodeLlama")
        mark_spaces(tokenizer, prefix, after_special_tokens=settings.flag("legacy") and not code)
    return tokenizer, roles


def _has_spaces(tokenizer: Tokenizer) -> bool:
    """Whether this is a SentencePiece vocabulary. A byte-level one is often labelled LlamaTokenizer too."""
    return isinstance(tokenizer.model, models.BPE | models.Unigram) and tokenizer.model.token_to_id(SPACE) is not None


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _listed(tokens: Any) -> list[str]:
    return list(filter(None, map(_content, tokens.values() if isinstance(tokens, dict) else tokens or [])))


def _added_tokens(folder: Folder, settings: Fields) -> dict[int, AddedToken]:
    if settings.get("added_tokens_decoder") is None:
        return {index: AddedToken(text) for text, index in folder.fields("added_tokens.json").values.items()}
    return {
        int(index): AddedToken(token["content"], **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token})
        for index, token in settings.section("added_tokens_decoder").values.items()
    }


def _add_tokens(tokenizer: Tokenizer, added: dict[int, AddedToken], special: list[str]) -> None:
    for token in added.values():
        token.special = token.special or token.content in special
    tokenizer.add_tokens([added[index] for index in sorted(added)])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in special if token not in known])


def _surround(tokenizer: Tokenizer, bos: str | None, eos: str | None) -> None:
    marks = [(token, tokenizer.token_to_id(token)) for token in (bos, eos) if token]
    single = [piece for piece in (bos, "$A", eos) if piece]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=marks)
