"""Tokenizers built from other files than tokenizer.json."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from llama_torch.checkpoint.fields import Fields

SPACE = "▁"

# The rule by which Llama 3 and Qwen cut text into words. They differ in how many digits make a word.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Llama 3 has 256 special tokens after those of its file. These have names.
_LLAMA_3_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
LLAMA_3_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
# Those of a tekken.json that lists none, as the first versions did not.
_TEKKEN_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_MOST_TEKKEN_SPECIAL = 100_000


def from_model_file(path: Path, renamed: dict[int, str], exact: bool) -> tuple[Tokenizer, dict[str, str]]:
    """A tokenizer.model of either kind, and its own special tokens. `renamed` is what the config calls added ids.

    Unless `exact`, spaces and user-defined symbols are treated as transformers treats them, not as SentencePiece does.
    """
    data = path.read_bytes()
    try:
        proto = ModelProto.FromString(data)
    except DecodeError:
        proto = ModelProto()
    return _from_sentencepiece(proto, exact) if proto.pieces else _from_tiktoken(data, renamed)


def from_vocab_and_merges(vocab: Path, merges: Path, qwen: bool) -> Tokenizer:
    tokenizer = _byte_level(models.BPE.from_file(str(vocab), str(merges)), _WORDS % 1 if qwen else None)
    if qwen:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def from_tekken(path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Mistral's file. Its special tokens take the first ids, and it lists more tokens than the model has."""
    fields = Fields.read(path)
    config, listed = fields.section("config"), fields.typed("special_tokens", list, [])
    if not listed and config.get("version") not in ("v1", "v2", "v3", "v7"):
        raise fields.refuse("special_tokens", "Every version after v7 lists them. Download the file again.")
    named = {token["rank"]: token["token_str"] for token in listed} or dict(enumerate(_TEKKEN_SPECIAL))
    first = config.count("default_num_special_tokens", least=len(named), most=_MOST_TEKKEN_SPECIAL)
    special, size = (
        [named.get(index, f"<SPECIAL_{index}>") for index in range(first)],
        config.count("default_vocab_size"),
    )
    ranks = _ranks((token["token_bytes"], token["rank"]) for token in fields.typed("vocab", list)[: size - first])
    vocab = {name: index for index, name in enumerate(special)} | {token: first + rank for token, rank in ranks.items()}
    if len(vocab) != size or sorted(vocab.values()) != list(range(size)):
        raise ValueError(f"it does not hold the {size:,} different tokens that it states")
    tokenizer = _byte_level(models.BPE(vocab, _merges(ranks), ignore_merges=True), config.typed("pattern", str))
    tokenizer.add_special_tokens(special)
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return tokenizer, {role: token for role, token in roles.items() if token in special}


def mark_spaces(tokenizer: Tokenizer, prefix: bool, after_special_tokens: bool) -> None:
    """Treat spaces as SentencePiece does. With `prefix`, a text is read as if it began with one."""
    scheme = "never" if not prefix else "always" if after_special_tokens else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix else steps)


def _from_sentencepiece(proto: ModelProto, exact: bool) -> tuple[Tokenizer, dict[str, str]]:
    spec, kinds = proto.trainer_spec, ModelProto.SentencePiece
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    symbols = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    # Markers such as <|user|> are added tokens. The others must see a text's first space, and those in themselves.
    markers = [symbol for symbol in symbols if not exact or re.fullmatch(r"[<\[][^▁]+[>\]]", symbol)]
    words = sorted({*symbols} - {*markers}, key=lambda word: (-len(word), word))
    if spec.model_type == TrainerSpec.UNIGRAM:
        tokenizer = Tokenizer(models.Unigram(pieces, spec.unk_id, spec.byte_fallback))
    elif spec.model_type == TrainerSpec.BPE:
        vocab = {text: index for index, (text, _) in enumerate(pieces)}
        ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
        unknown = {"unk_token": pieces[spec.unk_id][0], "fuse_unk": True, "byte_fallback": True}
        tokenizer = Tokenizer(models.BPE(vocab, _merges(ranks), ignore_merges=bool(words), **unknown))
    else:
        raise ValueError("its SentencePiece model is neither BPE nor unigram")
    if rules := proto.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(rules)
    mark_spaces(tokenizer, proto.normalizer_spec.add_dummy_prefix, after_special_tokens=False)
    if exact:
        _prepare_as_sentencepiece(tokenizer, proto, words)
    controls = [piece.piece for piece in proto.pieces if piece.type in (kinds.UNKNOWN, kinds.CONTROL)]
    tokenizer.add_special_tokens([AddedToken(name, normalized=False, special=True) for name in controls])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in markers])
    ids = {"unk_token": spec.unk_id, "bos_token": spec.bos_id, "eos_token": spec.eos_id}
    return tokenizer, {role: pieces[index][0] for role, index in ids.items() if index >= 0}


def _prepare_as_sentencepiece(tokenizer: Tokenizer, proto: ModelProto, words: list[str]) -> None:
    """All that SentencePiece does to a text before it looks for pieces. `words` stay whole."""
    spec = proto.normalizer_spec
    steps = [tokenizer.normalizer] if tokenizer.normalizer else []
    cuts = [tokenizer.pre_tokenizer]
    if spec.remove_extra_whitespaces:
        ends = r" \z" if spec.add_dummy_prefix else r"\A | \z"  # a first space that is left serves as the prefix
        steps += [normalizers.Replace(Regex(" +"), " "), normalizers.Replace(Regex(ends), "")]
    elif spec.add_dummy_prefix:
        # Metaspace adds no prefix to a text that starts with its mark. So the prefix is a space, once no other is left.
        steps.append(normalizers.Replace(" ", SPACE))
        cuts.insert(0, pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False))
    if words:
        cuts.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, words))), "isolated"))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)


def _ranks(tokens: Iterable[Sequence[Any]]) -> dict[str, int]:
    """From pairs of a token's bytes in base 64, and its rank."""
    # Byte-level tokenizers write a printable byte as itself, and the others as the characters from 256 on.
    printable = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet()}
    letters = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - printable))}
    return {base64.b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in tokens}


def _from_tiktoken(data: bytes, renamed: dict[int, str]) -> tuple[Tokenizer, dict[str, str]]:
    try:
        vocab = _ranks(line.split() for line in data.splitlines() if line.strip())
    except ValueError:
        vocab = {}
    if len(vocab) < 256:
        raise ValueError("it is neither a SentencePiece model nor a tiktoken vocabulary")
    tokenizer = _byte_level(models.BPE(vocab, _merges(vocab), ignore_merges=True), _WORDS % 3)
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    names = [f"<|{_LLAMA_3_NAMED.get(index) or next(reserved)}|>" for index in range(256)]
    names = [renamed.get(index, name) for index, name in enumerate(names, start=len(vocab))]
    tokenizer.add_special_tokens(names)
    return tokenizer, {"bos_token": names[0], "eos_token": names[1]}


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both formats join whichever two neighbours make the best token, so every way to cut a token in two is a merge.

    Of equally good joins they make the leftmost, and what has been joined before is on the left: so the longer first.
    """
    cuts = [(token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token))]
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    return sorted(merges, key=lambda pair: (ranks["".join(pair)], -len(pair[0]), -len(pair[1])))


def _byte_level(model: models.BPE, words: str | None) -> Tokenizer:
    """Without a pattern for `words`, they are cut as GPT-2 cuts them."""
    tokenizer = Tokenizer(model)
    steps = [pre_tokenizers.Split(Regex(words), "isolated")] if words else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not words)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
