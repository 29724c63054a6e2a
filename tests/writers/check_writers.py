"""Files that the real libraries wrote. `make test-writers` installs them and runs this file."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

import llama_export
from llama_export.verify import verify
from llama_torch.checkpoint import open_checkpoint
from tests.checkpoints import tiny_model, write_tiny
from tests.generation.models import VOCABULARY, byte_tokenizer
from tests.model.parity import edit_json
from tests.writers.checks import assert_read_as, exported, plain_model

PYTHON = Path(os.environ.get("WRITERS_PYTHON", ".peers/writers/bin/python")).absolute()
SCRIPTS = Path(__file__).with_name("libraries")
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": VOCABULARY}

# What the onnx target holds each case's matrices as; None for a case that is refused.
CASES = {
    "llmcompressor": {
        **{"W4A16": "int4", "W4A16_ASYM": "int4", "W8A16": "int8", "W8A8": "int8"},
        **{"FP8": "fp8", "FP8_DYNAMIC": "fp8", "FP8_BLOCK": "fp32", "NVFP4A16": None},
    },
    "modelopt": {"FP8_DEFAULT": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8"},
    "gptqmodel": {"gptq": "int4", "act-order": "int4", "v2": "int4", "bytes": "int8", "awq": "int4"},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def by(library):
        folder = tmp_path_factory.mktemp(library)
        tiny_model(**SHAPE).to(torch.float16 if library == "gptqmodel" else torch.float32).save_pretrained(
            folder / "in"
        )
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="</s>")
        tokenizer.save_pretrained(folder / "in")
        command = [PYTHON, SCRIPTS / f"with_{library}.py", folder / "in", folder, *CASES[library]]
        subprocess.run(command, cwd=folder, check=True)
        return folder

    return by


@pytest.mark.parametrize(("library", "case"), [(library, case) for library in CASES for case in CASES[library]])
def test_an_artifact_holds_the_weights_that_the_library_means(written, library, case):
    folder, format = written(library) / case, CASES[library][case]
    if not format:
        with pytest.raises(llama_export.Error, match="nvfp4"):
            open_checkpoint(str(folder))
        return
    oracle = plain_model(folder, load_file(folder.with_suffix(".safetensors")))
    assert exported(oracle, folder, "onnx")[1] == [format] * 4
    assert verify(exported(oracle, folder, "cpu")[0], new_tokens=4, context=20).passed


def test_modelopts_own_file_is_enough(written):
    folder = written("modelopt") / "FP8_DEFAULT"
    edit_json(folder / "config.json", drop=["quantization_config"])
    assert_read_as(plain_model(folder, load_file(folder.with_suffix(".safetensors"))), folder)


@pytest.mark.parametrize("name", ["tekken_240718.json", "tekken_240911.json"])
def test_tekken_gives_mistral_commons_tokens(tmp_path, name):
    write_tiny(tmp_path, "mistral", vocab_size=131072, tie_word_embeddings=True)
    docs = [path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].glob("docs/*.md"))]
    texts = [
        *docs,
        Path(json.__file__).read_text(),
        "你好, cafe\u0301 🦙! Привет, مرحبا नमस्ते\r\n\r\n  x\u00a0/\n/ ",
        "",
    ]
    user, reply = {"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}
    chats = [[user], [{"role": "system", "content": "Be brief."}, user, reply, user]]
    texts = [text.replace("<", "< ").replace("[", "[ ") for text in texts]  # it never reads a text as special tokens
    command, asked = [PYTHON, SCRIPTS / "with_mistral_common.py", name, tmp_path], {"texts": texts, "chats": chats}
    printed = subprocess.run(command, input=json.dumps(asked), stdout=subprocess.PIPE, text=True, check=True).stdout
    expected = json.loads(printed)

    artifact = llama_export.export(tmp_path, tmp_path / "artifact", "cpu")
    tokenizer = Tokenizer.from_file(str(artifact / "tokenizer.json"))
    assert [tokenizer.encode(text).ids for text in texts] == expected["texts"]
    assert tokenizer.decode_batch(expected["texts"]) == texts
    with llama_export.load(artifact) as llm:
        assert [list(llm.prepare(chat).tokens) for chat in chats] == expected["chats"]
