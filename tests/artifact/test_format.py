"""The format that docs/format.md describes. Changing what is written out here needs a new version and a migration."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import llama_export
from llama_export.artifact.manifest import read_manifest
from tests.checkpoints import oracle_logits, write_tiny
from tests.verify.pages import undocumented

PROMPT = [5, 9, 200, 31]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An artifact, and transformers' greedy continuation of the prompt."""
    folder = tmp_path_factory.mktemp("format")
    oracle, tokens = write_tiny(folder / "tiny"), list(PROMPT)
    for _ in range(8):
        tokens.append(int(oracle_logits(oracle, tokens)[-1].argmax()))
    return llama_export.export(folder / "tiny", folder / "artifact", "cpu", max_context=64), tokens[len(PROMPT) :]


def test_the_manifest_keeps_its_keys_and_its_documented_hash(exported):
    saved = json.loads((exported[0] / "manifest.json").read_bytes())
    assert (saved["format"], saved["format_version"]) == ("llama-export", 3)
    assert not undocumented(dict.fromkeys(saved), "format.md")
    own = saved.pop("manifest_sha256")
    assert own == hashlib.sha256(json.dumps(saved, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def test_files_weights_and_probe_keep_their_names(exported):
    folder, _ = exported
    assert set(read_manifest(folder).files) == {"model.onnx", "model.onnx.data", "traced.onnx", "probe.safetensors"}
    parts = ("attention_norm", "qkv", "out", "mlp_norm", "gate_up", "down")
    modules = ["embedding", *(f"layers.{n}.{part}" for n in (0, 1) for part in parts), "head.norm", "head.logits"]
    stored = {weight.name for weight in onnx.load(folder / "traced.onnx", load_external_data=False).graph.initializer}
    assert stored == {"rope.cos", "rope.sin", *(f"{module}.weight" for module in modules)}
    assert {name: np.shape(tensor) for name, tensor in load_file(folder / "probe.safetensors").items()} == {
        "token_ids": (2, 16),
        "logits": (2, 16, 256),
        "rounded_logits": (2, 16, 256),
        "states": (3, 2, 64),
        "checksums": (0,),
        "sources": (0,),
    }


def test_the_documented_program_drives_the_graph(exported):
    folder, expected = exported
    page = (Path(__file__).parents[2] / "docs/format.md").read_text("utf-8")
    program = {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], program)
    assert program["generate"](folder, PROMPT, 8) == expected
