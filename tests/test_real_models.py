import numpy as np
import pytest
import torch
import transformers

import llama_export
from tests.checkpoints import SMOL_135M, SMOL_360M, load_oracle, oracle_logits

MESSAGES = [{"role": "user", "content": "Explain how a refrigerator works, step by step."}]


@pytest.mark.hub
@pytest.mark.parametrize("model", [SMOL_135M, pytest.param(SMOL_360M, marks=pytest.mark.slow)])
def test_the_cpu_artifact_is_transformers_in_fp32(tmp_path, model):
    prompt = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(MESSAGES, add_generation_prompt=True)
    prompt = prompt["input_ids"]
    oracle = load_oracle(model)
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)[0].tolist()
    assert len(expected) == len(prompt) + 64

    with llama_export.load(llama_export.export(model, tmp_path / "a", "cpu")) as llm:
        assert llm.generate(MESSAGES, max_new_tokens=64, temperature=0).token_ids == expected[len(prompt) :]
        assert np.abs(llm.logits(expected) - oracle_logits(oracle, expected)).max() < 1e-3
