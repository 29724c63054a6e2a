"""Tokenizing a prompt with work that is bounded by the context, however long the prompt is."""

from tokenizers import Encoding, Tokenizer

from llama_export.generation.errors import PromptTooLong
from llama_torch.errors import Error

_CHARACTERS_PER_TOKEN = 6  # more than prose has, so a prompt that fits is usually tokenized once
_CUT_TOKENS = 256  # far more than cutting a text in mid-word can add


def tokenize(tokenizer: Tokenizer, text: str, add_special_tokens: bool, context: int | None) -> Encoding:
    check_unicode(text)
    size = len(text) if context is None else (context + _CUT_TOKENS) * _CHARACTERS_PER_TOKEN
    while True:
        # `encode` would hold the GIL.
        [encoding] = tokenizer.encode_batch([text[:size]], add_special_tokens=add_special_tokens)
        if context is None or size >= len(text):
            return encoding
        longest = max(
            (len(token.content.encode()) for token in tokenizer.get_added_tokens_decoder().values()), default=0
        )
        if len(encoding) > context + _CUT_TOKENS + longest:  # the cut may fall inside an added token
            raise too_long(f"{len(text):,} characters", context)
        size *= 2


def tokenize_cut(tokenizer: Tokenizer, text: str, context: int, limit: int | None, side: str) -> Encoding:
    """With a `limit`, tokens past it are dropped from that `side`, but never those that the tokenizer adds."""
    if limit is None:
        return tokenize(tokenizer, text, True, context)
    _, encoding = enough_of(tokenizer, text, limit, side)
    encoding.truncate(max(limit - tokenizer.num_special_tokens_to_add(False), 0), direction=side)
    return tokenizer.post_process(encoding)


def enough_of(tokenizer: Tokenizer, text: str, limit: int, side: str) -> tuple[str, Encoding]:
    """The text and its own tokens; of a long one, a part that gives the same `limit` tokens when `side` is cut."""
    check_unicode(text)
    size = (limit + _CUT_TOKENS) * _CHARACTERS_PER_TOKEN
    while True:
        part = text[:size] if side == "right" else text[-size:]
        [encoding] = tokenizer.encode_batch([part], add_special_tokens=False)
        if size >= len(text) or len(encoding) > limit + _CUT_TOKENS:
            return part, encoding
        size *= 2


def with_one_bos(encoding: Encoding) -> list[int]:
    """The mask marks what the tokenizer added: leave out its BOS if the text brought one."""
    ids = encoding.ids
    return ids[1:] if len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0] else ids


def too_long(size: str, context: int) -> PromptTooLong:
    return PromptTooLong(
        f"The prompt has {size}, but the context holds {context:,} tokens. "
        "Shorten it, or export the model with a larger --max-context."
    )


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        place = text[max(cause.start - 10, 0) : cause.start + 1]
        raise Error(f"The prompt is not valid Unicode at {place!r}. Give it as UTF-8.") from None
