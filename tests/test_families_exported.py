"""Phi, SmolLM3 and Granite where a family's own arithmetic could be lost: in our kernels, and in quantizing."""

import pytest

import llama_export
from llama_export.artifact.manifest import read_manifest
from llama_export.backends.protocol import Segment, Step
from llama_export.verify import verify
from tests.checkpoints import oracle_logits, relative_error, write_tiny
from tests.model.cases import VARIANTS
from tests.quantize.artifacts import SHAPE, TOKENS, export

EACH = pytest.mark.parametrize("name", ["phi4-partial-longrope", "smollm3", "granite"])


def write(folder, name):
    family, overrides = VARIANTS[name]
    return write_tiny(folder, family, **SHAPE | overrides)


@EACH
def test_the_default_backend_matches_transformers(tmp_path, name):
    oracle, tokens = write(tmp_path / "model", name), TOKENS[0].tolist()
    expected = oracle_logits(oracle, tokens)
    with llama_export.load(export(tmp_path / "model", tmp_path / "out"), threads=1) as llm:
        for start, end in [(0, 23), (23, 24)]:
            logits = llm.backend.step(Step([Segment(0, start, tokens[start:end], end - start)])).logits
            assert relative_error(logits, expected[start:end]) < 1e-4


@EACH
def test_calibrating_beats_plain_rounding_and_verifies(tmp_path, name):
    write(tmp_path / "model", name)
    plain, calibrated = (
        read_manifest(export(tmp_path / "model", tmp_path / "out", "cpu", "int4", calibration=text)).quantization["kl"]
        for text in ("none", None)
    )
    assert calibrated < plain
    assert verify(tmp_path / "out", new_tokens=2, backend="onnxruntime").passed
