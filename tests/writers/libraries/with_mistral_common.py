"""Copies a real tekken.json to a folder, with its chat template, and prints the tokens of the texts and chats given."""

import json
import shutil
import sys
from importlib.resources import files
from pathlib import Path

from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

name, folder, asked = sys.argv[1], Path(sys.argv[2]), json.load(sys.stdin)
path = shutil.copy(files("mistral_common") / "data" / name, folder / "tekken.json")
(folder / "chat_template.jinja").write_text(convert_tokenizer_to_chat_template(path))
tokenizer = MistralTokenizer.from_file(path)
texts = [tokenizer.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False) for text in asked["texts"]]
chats = [tokenizer.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens for chat in asked["chats"]]
print(json.dumps({"texts": texts, "chats": chats}))
