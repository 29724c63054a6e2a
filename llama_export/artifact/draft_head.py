"""Where an artifact keeps its draft head: a second, small graph with its weights, in a folder of its own."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_export.artifact.manifest import DRAFT, Manifest, check_files
from llama_torch.config import Config

FOLDER = DRAFT
VOCABULARY = "vocabulary.json"  # the token id of each of the head's logits

_PREFIX = f"{FOLDER}/"


def is_heads(name: str) -> bool:
    return name.startswith(_PREFIX)


def head_manifest(manifest: Manifest) -> Manifest:
    """The head as if it were an artifact in `FOLDER`, which is how backends and the builder take it."""
    assert manifest.draft_head
    config = Config.from_dict(manifest.draft_head["config"])

    def own(by_name: dict[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(_PREFIX): value for name, value in by_name.items() if is_heads(name)}

    return replace(
        manifest,
        config=config,
        max_context=config.max_positions,
        max_batch=1,
        quantization=manifest.draft_head["quantization"],
        engine=manifest.draft_head["engine"],
        plugins=False,
        hidden_output=True,
        draft_head=None,
        files=own(manifest.files),
        sha256=own(manifest.sha256),
    )


def with_head_engine(manifest: Manifest, engine: dict[str, Any] | None) -> Manifest:
    return replace(manifest, draft_head=manifest.draft_head and manifest.draft_head | {"engine": engine})


def read_vocabulary(folder: Path, manifest: Manifest) -> list[int]:
    check_files(folder, manifest, _PREFIX + VOCABULARY)
    return json.loads((folder / FOLDER / VOCABULARY).read_bytes())
