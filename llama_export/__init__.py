"""Export a LLaMA-family checkpoint to ONNX and TensorRT, then run, verify and profile it.

`export` writes an artifact and `load` opens one. `verify.verify` and `profile.profile` return reports on one.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llama_torch.errors import Error

__all__ = [
    "LLM",
    "Error",
    "GenerationOptions",
    "Result",
    "ToolCall",
    "Update",
    "export",
    "load",
    "profile",
    "train_draft",
    "verify",
]

# Imported on first use: `export` needs torch, which a process that only runs an artifact never loads.
_HOMES = {
    "export": "exporting",
    "load": "loading",
    "train_draft": "draft.training",
    "LLM": "generation.llm",
    "GenerationOptions": "generation.keywords",
    **dict.fromkeys(("Result", "ToolCall", "Update"), "generation.results"),
}

if TYPE_CHECKING:
    from llama_export import profile, verify
    from llama_export.draft.training import train_draft
    from llama_export.exporting import export
    from llama_export.generation.keywords import GenerationOptions
    from llama_export.generation.llm import LLM
    from llama_export.generation.results import Result, ToolCall, Update
    from llama_export.loading import load
else:  # a type checker that saw this would take any misspelt name for a real one

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in __all__:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
