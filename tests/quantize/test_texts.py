import json
from dataclasses import replace

import pytest
import torch

from llama_export import Error
from llama_export.quantize.texts import CALIBRATION, HELD_OUT, calibration_text, held_out_tokens
from llama_torch.checkpoint import Checkpoint
from llama_torch.config import Config
from llama_torch.text import TextSetup
from tests.quantize.artifacts import BOS, byte_tokenizer

TEXT = "Größe und Maß.\n" * 20


@pytest.fixture(scope="module")
def checkpoint():
    tokenizer = byte_tokenizer()
    template = "<s>{% for message in messages %}{{ message.content }}{% endfor %}"
    return Checkpoint(Config(257, 32, 32, 1, 2, 2, 16, 64), TextSetup(tokenizer.to_str(), template), None, {})


def calibration_tokens(checkpoint, file):
    return calibration_text(checkpoint, file).tokens


def test_every_sequence_has_one_bos(checkpoint):
    for tokens in (calibration_tokens(checkpoint, None), held_out_tokens(checkpoint)):
        assert (tokens[:, 0] == BOS).all() and (tokens[:, 1:] != BOS).all()


@pytest.mark.parametrize(("repeats", "rows", "share"), [(1, 1, 4 / 132), (200, 64, 0.5), (2000, 128, 0.5)])
def test_a_users_text_joins_the_built_in_one_and_counts_for_half_at_most(checkpoint, tmp_path, repeats, rows, share):
    (tmp_path / "own.txt").write_text("twenty bytes a time." * repeats)
    built_in = calibration_text(checkpoint, None, 8192).tokens
    tokens, emphasis = calibration_text(checkpoint, str(tmp_path / "own.txt"), 8192, 8192)
    assert torch.equal(tokens[:-rows], built_in)
    assert byte_tokenizer().encode("twenty bytes a time.").ids == tokens[-rows, :21].tolist()
    assert sum(emphasis[-rows:]) / sum(emphasis) == pytest.approx(share)


def test_a_few_built_in_sequences_come_from_all_over_the_text(checkpoint):
    whole, few = (calibration_text(checkpoint, None, tokens).tokens for tokens in (10**6, 256))
    assert torch.equal(few, whole[torch.arange(4) * len(whole) // 4])


def test_the_gates_text_is_not_calibration_text():
    calibration = CALIBRATION.read_text("utf-8")
    assert not any(line[40:80] in calibration for line in HELD_OUT.read_text("utf-8").splitlines())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.txt", "\ufeff" + TEXT.replace("\n", "\r\n")),
        ("text.jsonl", f"\ufeff\r\n{json.dumps({'text': TEXT})}\r\n\r\n"),
        ("text.ndjson", json.dumps({"text": TEXT})),
        ("text.json", json.dumps([{"text": TEXT}], indent=2)),
        ("chat.jsonl", json.dumps({"messages": [{"role": "user", "content": TEXT}]})),
    ],
)
def test_files_of_every_kind_give_the_same_tokens(checkpoint, tmp_path, name, content):
    (tmp_path / "clean.txt").write_bytes(TEXT.encode())
    (tmp_path / name).write_bytes(content.encode())
    assert torch.equal(*(calibration_tokens(checkpoint, str(tmp_path / each)) for each in ("clean.txt", name)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b"\xef\xbb\xbf", "holds no text"),
        ("no_bom.txt", ("Plain words. " * 20).encode("utf-16-le"), "not UTF-8"),
        ("wide.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("bad.jsonl", b'{"text": "a"}\n{"other": "b"}', "line 2"),
        ("missing.txt", None, "Cannot read"),
    ],
)
def test_bad_files_are_refused(checkpoint, tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        calibration_tokens(checkpoint, str(tmp_path / name))


def test_a_template_that_refuses_the_built_in_chats_blocks_nothing(checkpoint):
    strict = replace(checkpoint, text=replace(checkpoint.text, chat_template="{{ raise_exception('No.') }}"))
    assert len(calibration_tokens(strict, None)) and len(held_out_tokens(strict))
