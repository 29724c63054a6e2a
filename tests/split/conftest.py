from functools import cache
from types import SimpleNamespace

import pytest

import llama_export
from llama_export.artifact.manifest import read_manifest
from tests.model.cases import MULTIPLIERS
from tests.verify.tiny import write_checkpoint

BIASES = {"attention_bias": True, "mlp_bias": True}
MODELS = {
    "multi-head, biases": {"family": "granite", "num_key_value_heads": 4, **BIASES, **MULTIPLIERS},
    "grouped, window": {
        "family": "qwen3",
        "head_dim": 16,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 0,
    },
    "one KV head, tied, odd vocabulary": {"num_key_value_heads": 1, "tie_word_embeddings": True, "vocab_size": 301},
}
CONTEXT = 96


@pytest.fixture(scope="session")
def split(tmp_path_factory):
    """`split(model, ranks)` is an fp32 artifact that is exported once, with its checkpoint and its oracle."""

    @cache
    def checkpoint(model):
        folder = tmp_path_factory.mktemp("checkpoint")
        return folder, write_checkpoint(folder, **MODELS[model])

    @cache
    def artifact(model="grouped, window", ranks=2):
        source, oracle = checkpoint(model)
        folder = tmp_path_factory.mktemp("split") / "artifact"
        llama_export.export(source, folder, "onnx", max_context=CONTEXT, max_batch=3, tensor_parallel=ranks)
        return SimpleNamespace(folder=folder, manifest=read_manifest(folder), checkpoint=source, oracle=oracle)

    return artifact


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
