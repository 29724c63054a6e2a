"""What every quantized checkpoint is held to: the weights that its own library makes of it."""

import json

import torch
import transformers

from llama_export.artifact.manifest import read_manifest
from llama_export.artifact.weights import weight_reader
from llama_ops.quantized import QuantizedWeight
from llama_torch.checkpoint import open_checkpoint
from tests.checkpoints import oracle_logits, relative_error
from tests.model.parity import error_against
from tests.quantize.artifacts import TOKENS, export, graph_logits, stored_logits

MATRICES = ("qkv", "out", "gate_up", "down")


def plain_model(folder, weights):
    """transformers' unquantized model of this config, with these weights."""
    fields = json.loads((folder / "config.json").read_bytes())
    fields.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model.eval()


def assert_read_as(oracle, folder):
    assert error_against(oracle, open_checkpoint(str(folder))) < 1e-4


def exported(oracle, folder, target, **options):
    """Export, hold the graph to the oracle, and return the artifact and how its second layer's matrices are held."""
    artifact = export(folder, folder.parent / f"{folder.name}-{target}", target, **options)
    expected = oracle_logits(oracle, TOKENS[0])
    assert relative_error(graph_logits(artifact), expected) < 1e-4
    assert relative_error(stored_logits(artifact), expected) < 1e-4
    read = weight_reader(artifact, read_manifest(artifact))
    return artifact, [_format(read(f"layers.1.{name}.weight")) for name in MATRICES]


def _format(weight):
    if not isinstance(weight, QuantizedWeight):
        return "fp32"
    return "fp8" if weight.codes.is_floating_point() else f"int{weight.bits}"
