"""Refusing a call that is for another kind of model."""

from llama_export.artifact.manifest import Manifest
from llama_torch.config import CLASSIFY, EMBED, GENERATE
from llama_torch.errors import Error

_KINDS = {
    GENERATE: "a model that generates text",
    EMBED: "an embedding model (one with sentence-transformers' modules.json)",
    CLASSIFY: "a classifier (a ForSequenceClassification checkpoint or a SEQ_CLS adapter)",
}
_CALLS = {
    GENERATE: "llm.generate or /v1/chat/completions",
    EMBED: "llm.embed or /v1/embeddings",
    CLASSIFY: "llm.classify or /classify",
}


def require_task(manifest: Manifest, task: str, use: str) -> None:
    """`use` is what was asked for, as the subject of a sentence."""
    if (own := manifest.config.task) != task:
        raise Error(
            f"{use} needs {_KINDS[task]}, and this artifact is {_KINDS[own]}. "
            f"Export another model, or use this one through `llama-export run`, {_CALLS[own]}."
        )
