"""A small tekken.json. `make test-writers` holds the real ones to mistral-common."""

import base64
import json
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from llama_torch.checkpoint import read_config
from llama_torch.checkpoint.folder import Folder
from llama_torch.checkpoint.text import read_text_setup
from llama_torch.errors import Error
from tests.model.parity import write_json

CORPUS = Path(json.__file__).read_text().splitlines()
PATTERN, SPECIAL, SIZE = r" ?\p{Lu}*\p{Ll}+|\p{N}|\s+|[^\s\p{N}]", 30, 500


def trained(size):
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(PATTERN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet))
    return tokenizer


def read(folder, config=None, **fields):
    """Like the real files, this one lists more tokens than the model has."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(bytes(map(byte_of.get, token))).decode(), "token_str": None}
        for token, rank in sorted(trained(SIZE + 50).get_vocab().items(), key=lambda pair: pair[1])
    ]
    sizes = {"default_vocab_size": SPECIAL + SIZE, "default_num_special_tokens": SPECIAL}
    config = {"pattern": PATTERN, "version": "v3", **sizes} | (config or {})
    write_json(folder / "tekken.json", {"config": config, "vocab": vocab} | fields)
    write_json(folder / "config.json", {"model_type": "mistral", "eos_token_id": None})
    setup = read_text_setup(read_config(str(folder)), Folder(folder))
    return setup, Tokenizer.from_str(setup.tokenizer_json)


def test_it_gives_the_tokens_of_the_vocabulary_that_it_was_made_from(tmp_path):
    (setup, ours), theirs = read(tmp_path), trained(SIZE)
    assert ours.get_vocab_size() == SPECIAL + SIZE and setup.stop_token_ids == (2,)
    for text in [*CORPUS[:100], "你好, café 🦙!"]:
        assert ours.encode(text).ids == [1, *(SPECIAL + token for token in theirs.encode(text).ids)]
        assert ours.decode(ours.encode(text).ids) == text
    assert ours.encode("[INST][/INST][TOOL_CALLS]<SPECIAL_25></s>").ids == [1, 3, 4, 9, 25, 2]


def test_later_versions_list_their_special_tokens(tmp_path):
    names = ["<unk>", "<s>", "</s>", "[THINK]"]
    listed = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    assert read(tmp_path, {"version": "v13"}, special_tokens=listed)[1].encode("[THINK]<SPECIAL_4>").ids == [1, 3, 4]


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        ({"version": "v13"}, {}, "`special_tokens` is missing"),
        ({"default_vocab_size": 10**9}, {}, "1,000,000,000 different tokens"),
        ({"default_num_special_tokens": 10**9}, {}, "`default_num_special_tokens`"),
        ({"pattern": "("}, {}, "cannot be read"),
        ({}, {"vocab": [1]}, "cannot be read"),
    ],
)
def test_a_broken_file_is_named(tmp_path, config, fields, message):
    with pytest.raises(Error, match=rf"tekken\.json.*{message}"):
        read(tmp_path, config, **fields)
