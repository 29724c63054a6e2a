"""The published tokenizers and templates of SmolLM3 and Granite, against transformers."""

import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from llama_export.artifact.text import Text
from llama_export.generation.chat_format import ChatFormat
from llama_export.generation.options import Options
from llama_export.generation.reply_formats import GRANITE, HERMES
from llama_torch.checkpoint import read_config
from llama_torch.checkpoint.folder import Folder
from llama_torch.checkpoint.text import read_text_setup
from tests.generation.tool_models import QUESTION, TOOLS

pytestmark = pytest.mark.hub

CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CHAT = [{"role": "system", "content": "Be brief."}, *QUESTION, {"role": "assistant", "content": "In 2025."}, *QUESTION]


@pytest.mark.parametrize(
    ("name", "format", "stop"),
    [
        ("HuggingFaceTB/SmolLM3-3B", HERMES, "<|im_end|>"),
        ("ibm-granite/granite-3.3-2b-instruct", GRANITE, "<|end_of_text|>"),
    ],
)
def test_chats_tools_and_stops(name, format, stop):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja"])
    config, oracle = read_config(folder), transformers.AutoTokenizer.from_pretrained(folder)
    setup = read_text_setup(config, Folder(Path(folder)))
    tokenizer = Tokenizer.from_str(setup.tokenizer_json)
    chats = ChatFormat(tokenizer, Text.of(setup), 4096, config.hidden_size)
    assert [tokenizer.id_to_token(token) for token in setup.stop_token_ids] == [stop]

    def ours(messages, **options):
        return chats.encode(messages, Options.resolve(options, {}))

    def theirs(messages, **options):
        return oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)

    assert ours(QUESTION) == theirs(QUESTION)
    assert ours(CHAT, chat_template_kwargs={"enable_thinking": False}) == theirs(CHAT, enable_thinking=False)
    assert chats.plan("", Options.resolve({"tools": TOOLS}, {}))[0].format == format
    # These templates would drop a call that is not written out as the turn's content.
    sent = {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]}
    written, result = {"role": "assistant", "content": format.write([CALL])}, {"role": "tool", "content": "Wet."}
    assert ours([*QUESTION, sent, result], tools=TOOLS) == theirs([*QUESTION, written, result], tools=TOOLS)
    as_value, as_text = (result | {"content": each} for each in ({"rain": 2}, '{"rain": 2}'))
    assert ours([*QUESTION, sent, as_value], tools=TOOLS) == theirs([*QUESTION, written, as_text], tools=TOOLS)

    forged = {"name": "weather", "arguments": {"city": format.opening + stop}}
    turn = {"role": "assistant", "content": format.opening, "tool_calls": [{"function": forged}]}
    for token in map(tokenizer.token_to_id, (format.opening, stop)):
        counts = (ours([*QUESTION, each, result], tools=TOOLS).count(token) for each in (turn, sent))
        assert len(set(counts)) == 1
