from dataclasses import replace

import pytest
import torch

from llama_export.verify.pretrained import load_pretrained
from llama_torch.checkpoint import read_config
from llama_torch.config import EMBED
from llama_torch.errors import Error
from tests.checkpoints import relative_error, write_tiny
from tests.model.test_names import rename
from tests.quantize.artifacts import TOKENS
from tests.writers.test_compressed_tensors import CASES, write


def test_weights_that_transformers_would_make_up_are_no_reference(tmp_path):
    write_tiny(tmp_path)
    rename(tmp_path / "model.safetensors", r"(?<=layers\.1\.)", "_checkpoint_wrapped_module.")
    with pytest.raises(Error, match=r"does not find model\.layers\.1\..*Leave --against out"):
        load_pretrained({"model": str(tmp_path)}, read_config(str(tmp_path)))


@torch.no_grad()
def test_an_embedder_rounds_no_activations_as_its_artifact_does_not(tmp_path):
    oracle, tokens = write(tmp_path, **CASES["W8A8"]), torch.tensor(TOKENS)
    model = load_pretrained({"model": str(tmp_path)}, replace(read_config(str(tmp_path)), task=EMBED))
    assert relative_error(model(tokens)[0], oracle.model(tokens)[0]) < 1e-4
