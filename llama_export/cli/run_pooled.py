"""`llama-export run` on a model that embeds or classifies: a line of JSON for each prompt."""

from collections.abc import Callable
from typing import Any

from llama_export.generation.inputs import parse_ids
from llama_export.generation.llm import LLM
from llama_export.generation.pooled_request import PooledRequest
from llama_torch.config import EMBED
from llama_torch.errors import Error

_OPTIONS = {"prompt_name", "dimensions", "truncate_prompt_tokens"}


def preparer(llm: LLM, options: dict[str, Any], ids: bool) -> Callable[..., PooledRequest]:
    """`options` are the command's. A line of a file may have its own, and its other keys are refused."""
    task = llm.manifest.config.task

    def prepare(given: Any, /, **overrides: Any) -> PooledRequest:
        stated = {name: value for name, value in (options | overrides).items() if value is not None}
        if unknown := stated.keys() - (_OPTIONS if task == EMBED else {"truncate_prompt_tokens"}):
            raise Error(f"{min(unknown)} does not apply to a model that is made to {task}. Leave it out.")
        return llm.pooler.requests(**stated)(parse_ids(given) if ids and isinstance(given, str) else given)

    return prepare


def described(llm: LLM, request: PooledRequest) -> dict[str, Any]:
    vector, fields = request.vector, {"prompt_tokens": request.prompt_tokens}
    if llm.manifest.config.task == EMBED:
        return fields | {"embedding": vector.tolist()}
    probs = llm.pooler.probabilities(vector).tolist()
    return fields | {"label": llm.pooler.label(vector), "scores": vector.tolist(), "probs": probs}
