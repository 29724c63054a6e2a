"""Gathering a `TextSetup` from the files in which checkpoints keep its parts."""

from collections.abc import Sequence

from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.folder import CONFIG, PARAMS, Folder
from llama_torch.checkpoint.generation_config import read_defaults
from llama_torch.checkpoint.tokenizer import SETTINGS, read_tokenizer
from llama_torch.checkpoint.vocabularies import LLAMA_3_STOPS
from llama_torch.config import EMBED, Config
from llama_torch.errors import Error
from llama_torch.text import TextSetup

_DEFAULT_STOPS = {"phi3": 32000, "smollm3": 128001}  # transformers', where they are not LLaMA's


def read_text_setup(config: Config, base: Folder, adapter: Folder | None = None) -> TextSetup:
    """An adapter's own files win over its base's: training often adds tokens or changes the template."""
    folders = [adapter, base] if adapter else [base]
    meta = not base.find(CONFIG) and base.find(PARAMS)
    # Meta ships LLaMA 1 and 2 with one tokenizer.model beside the folders of all sizes.
    beside = [Folder(base.path.parent)] if meta and (base.path.parent / "tokenizer.model").is_file() else []
    tokenizers = (read_tokenizer(folder, config.family, config.task == EMBED) for folder in folders + beside)
    found = next(filter(None, tokenizers), None)
    tokenizer, special_tokens = found or (None, {})

    model = base.fields(CONFIG)
    settings = [f for folder in folders if (f := folder.fields("generation_config.json")).values] + [model]
    stops = [*next(filter(None, map(_token_ids, settings)), ())]
    if tokenizer:
        ends = [special_tokens.get("eos_token"), *(LLAMA_3_STOPS if meta else ())]
        stops += [token_id for token in ends if token and (token_id := tokenizer.token_to_id(token)) is not None]
    if not stops and "eos_token_id" not in model.values and not config.family.startswith("qwen") and not meta:
        stops = [_DEFAULT_STOPS.get(config.family, 2)]

    templated = next(filter(_chat_template, folders), base)
    return TextSetup(
        tokenizer_json=tokenizer.to_str() if tokenizer else None,
        chat_template=_chat_template(templated),
        tool_template=_chat_template(templated, "tool_use"),
        special_tokens=special_tokens,
        stop_token_ids=tuple(token_id for token_id in dict.fromkeys(stops) if 0 <= token_id < config.vocab_size),
        sampling=read_defaults(settings[0], model.count("max_position_embeddings", config.max_positions)),
    )


def _token_ids(fields: Fields) -> Sequence[int]:
    stated = fields.get("eos_token_id")
    token_ids = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if any(type(token_id) is not int for token_id in token_ids):
        raise fields.refuse("eos_token_id", "It must be a token id, or a list of them.")
    return token_ids


def _chat_template(folder: Folder, kind: str = "default") -> str | None:
    """If there are template files, the settings are not read."""
    default = folder.find("additional_chat_templates/default.jinja") or folder.find("chat_template.jinja")
    path = default if kind == "default" else folder.find(f"additional_chat_templates/{kind}.jinja")
    if default and not path:
        return None
    if path:
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    for name in (SETTINGS, "chat_template.json"):
        fields = folder.fields(name)
        template = fields.get("chat_template")
        if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
            template = {str(entry.get("name")): entry.get("template") for entry in template}
        if isinstance(template, dict):
            template = template.get(kind)
        elif kind != "default":
            continue
        if template is not None and not isinstance(template, str):
            raise fields.refuse("chat_template", "It must be a template, or a list of named templates.")
        if template:
            return template
    return None
