"""The files in which sentence-transformers says how a model embeds, as its earlier and present versions write them."""

import json
from typing import Any

from llama_torch.checkpoint.fields import Fields
from llama_torch.checkpoint.folder import Folder
from llama_torch.checkpoint.tokenizer import SETTINGS
from llama_torch.errors import Error
from llama_torch.pooling import MODES, Pooling

MODULES = "modules.json"

_MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_FLAGGED_MODES = {f"pooling_mode_{flag}": mode for flag, mode in zip(_MODE_FLAGS, MODES, strict=True)}
_POOLING_KEYS = ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_FLAGGED_MODES)
_TRANSFORMER_KEYS = ("max_seq_length", "do_lower_case", "modality_config", "unpad_inputs")
_TRANSFORMER_VALUES = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
_NORMALIZE_VALUES = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


def embeds(folder: Folder) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(folder))


def read_sentence_files(folder: Folder, base: Folder, positions: int) -> Pooling:
    """`folder` is the model's, or an adapter's. `positions` is the model's own limit."""
    kinds, paths = zip(*_modules(folder), strict=True)
    if kinds not in (("Transformer", "Pooling"), ("Transformer", "Pooling", "Normalize")) or paths[0]:
        raise Error(
            f"{folder.path / MODULES} lists the modules {', '.join(kinds)}. Only a Transformer in the folder itself, "
            "then Pooling, and then perhaps Normalize can be exported."
        )
    pooling, *normalize = (folder.fields(f"{path}/config.json") for path in paths[1:])
    if not pooling.values:
        raise Error(f"{pooling.source} is missing, and {MODULES} names it. Download or copy the whole model.")
    transformer, model = folder.fields("sentence_bert_config.json"), folder.fields("config_sentence_transformers.json")
    _refuse_unknown(pooling, _POOLING_KEYS, {})
    _refuse_unknown(transformer, _TRANSFORMER_KEYS, _TRANSFORMER_VALUES)
    for fields in normalize:
        _refuse_unknown(fields, (), _NORMALIZE_VALUES)

    named = model.section("prompts")
    prompts = {"query": "", "document": ""} | {name: named.typed(name, str, "") for name in named.values}
    if (default := model.typed("default_prompt_name", str, "") or None) not in (None, *prompts):
        raise model.refuse("default_prompt_name", "It must be one of the `prompts`.")
    tokenizer = (folder if folder.find(SETTINGS) else base).fields(SETTINGS)
    if tokenizer.get("auto_map"):  # gte-Qwen2's does, and only that code adds the token that it pools
        raise tokenizer.refuse(
            "auto_map",
            "The tokenizer brings its own code, which may add the token that is pooled. Remove the key if "
            "tokenizer.json gives the same tokens.",
        )
    longest = int(min(tokenizer.number("model_max_length", positions), positions))
    return Pooling(
        modes=_modes(pooling),
        normalize=bool(normalize),
        dimensions=None if model.get("truncate_dim") is None else model.count("truncate_dim"),
        prompts=prompts,
        default_prompt=default,
        include_prompt=pooling.flag("include_prompt", True),
        as_chat=_reads_chats(transformer.section("modality_config")),
        lowercase=transformer.flag("do_lower_case"),
        max_tokens=transformer.count("max_seq_length", longest),
        cut_side="left" if tokenizer.get("truncation_side") == "left" else "right",
    )


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """Each one's class and folder. The library's own classes have moved between versions, so they lose their path."""
    if not (path := folder.find(MODULES)):
        return []
    try:
        listed = [(module["type"], str(module["path"])) for module in json.loads(path.read_bytes())]
        return [(k.rpartition(".")[2] if k.startswith("sentence_transformers.") else k, at) for k, at in listed]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError) as cause:
        raise Error(f"{path} is not a list of modules ({cause!r}). Mend it, or download it again.") from None


def _modes(pooling: Fields) -> list[str]:
    stated = pooling.get("pooling_mode") or [mode for key, mode in _FLAGGED_MODES.items() if pooling.flag(key)]
    modes = (stated if isinstance(stated, list) else [stated]) or ["mean"]
    if any(mode not in MODES for mode in modes):
        raise pooling.refuse("pooling_mode", f"The modes supported are {', '.join(MODES)}.")
    return modes


def _reads_chats(modalities: Fields) -> bool:
    for name in modalities.values:
        if name not in ("text", "message"):
            raise modalities.refuse(name, "Only a model that reads text can be exported.")
        usual = {"method": "forward", "method_output_name": "last_hidden_state", "format": "flat"}
        _refuse_unknown(modalities.section(name), (), usual)
    return "message" in modalities.values


def _refuse_unknown(fields: Fields, known: tuple[str, ...], usual: dict[str, Any]) -> None:
    for key, value in fields.values.items():
        if value and key not in known and value != usual.get(key):
            raise fields.refuse(key, "Export cannot follow that. Remove it if the embeddings do not depend on it.")
