"""The files from which the runtimes learn a model's shapes, special tokens and defaults."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from llama_export.artifact.manifest import Manifest
from llama_export.artifact.tokenizer_config import TOKENIZER_CONFIG, tokenizer_config
from llama_export.package import graph
from llama_export.package.runtimes import Runtime

Json = dict[str, Any]

# What sets these apart is in the graph, and a runtime that knew the family might apply it a second time.
_TYPES = {"ministral": "mistral"} | dict.fromkeys(("phi3", "smollm3", "granite"), "llama")
_RENAMED = {"min_tokens": "min_new_tokens", "stop": "stop_strings"}  # transformers' names for our options
_GENAI_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size")


def config_files(manifest: Manifest, tokenizer: Tokenizer | None, runtimes: Sequence[Runtime]) -> dict[str, str]:
    token_ids = _token_ids(manifest, tokenizer)
    defaults = _defaults(manifest)
    files = {"config.json": _model_config(manifest) | token_ids, "generation_config.json": defaults | token_ids}
    if "genai" in runtimes:
        files["genai_config.json"] = _genai_config(manifest, token_ids, defaults)
    if tokenizer:
        padding = tokenizer.id_to_token(token_ids["pad_token_id"])
        one_template = replace(manifest, text=replace(manifest.text, tool_template=None))  # GenAI takes no list
        own = {"pad_token": padding, "model_max_length": manifest.max_context}
        files[TOKENIZER_CONFIG] = tokenizer_config(one_template) | own
    return {name: json.dumps(values, indent=2) + "\n" for name, values in files.items()} | _templates(manifest)


def _templates(manifest: Manifest) -> dict[str, str]:
    """transformers finds a template for tools only among files, and then looks there for the default too."""
    text = manifest.text
    files = {"chat_template.jinja": text.chat_template, "additional_chat_templates/tool_use.jinja": text.tool_template}
    return {name: source for name, source in files.items() if source and text.tool_template}


def _token_ids(manifest: Manifest, tokenizer: Tokenizer | None) -> Json:
    """A batch needs a padding token. Where the model has no usable one, its first stop token serves."""
    text = manifest.text

    def of(role: str, otherwise: int | None) -> int | None:
        found = tokenizer.token_to_id(text.special_tokens.get(role, "")) if tokenizer else None
        return found if found is not None and found < manifest.config.vocab_size else otherwise

    found = {
        "bos_token_id": of("bos_token", None),
        "eos_token_id": text.stop_token_ids or None,
        "pad_token_id": of("pad_token", next(iter(text.stop_token_ids), 0)),
    }
    return {key: value for key, value in found.items() if value is not None}


def _defaults(manifest: Manifest) -> Json:
    stated = {_RENAMED.get(key, key): value for key, value in manifest.text.sampling.items()}
    if stated.get("temperature"):
        return {"do_sample": True, **stated}
    idle = ("temperature", "top_k", "top_p", "min_p")  # transformers refuses them beside greedy decoding
    return {"do_sample": False} | {key: value for key, value in stated.items() if key not in idle}


def _model_type(manifest: Manifest) -> str:
    return _TYPES.get(manifest.config.family, manifest.config.family)


def _model_config(manifest: Manifest) -> Json:
    """What sizes the cache. The rest of the architecture is in the graph."""
    config, kind = manifest.config, _model_type(manifest)
    return {
        "architectures": [f"{kind.capitalize()}ForCausalLM"],
        "model_type": kind,
        "vocab_size": config.vocab_size,
        "hidden_size": config.heads * config.head_dim,  # optimum ignores head_dim, and divides this by the heads
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": manifest.max_context,
        "use_cache": True,
        "transformers.js_config": {
            "dtype": "fp32",  # to it, that is the file whose name has no suffix
            "use_external_data_format": True,
        },
    }


def _genai_config(manifest: Manifest, token_ids: Json, defaults: Json) -> Json:
    config, context = manifest.config, manifest.max_context
    decoder = {
        "filename": graph.GRAPH,
        "session_options": {"provider_options": [{"cuda": {}}] if manifest.spec.on_gpu else []},
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_size": config.head_dim,
        "inputs": {
            **{name: name for name in (graph.INPUT_IDS, graph.MASK, graph.POSITION_IDS)},
            **{f"past_{kind}_names": graph.PAST + kind for kind in ("key", "value")},
        },
        "outputs": {
            graph.LOGITS: graph.LOGITS,
            **{f"present_{kind}_names": graph.PRESENT + kind for kind in ("key", "value")},
        },
    }
    search = {key: defaults[key] for key in (*_GENAI_SEARCH, "min_length") if key in defaults}
    search |= {"max_length": min(defaults.get("max_length", context), context), "past_present_share_buffer": True}
    model = {"type": _model_type(manifest), "vocab_size": config.vocab_size, "context_length": context}
    return {"model": {**model, **token_ids, "decoder": decoder}, "search": search}
