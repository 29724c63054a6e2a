"""Real processes over gloo, and the ranks' own graphs, against transformers and against unsplit twins."""

from contextlib import closing
from ipaddress import ip_address

import numpy as np
import psutil
import pytest
import torch

import llama_export
from llama_export import LLM, Error
from llama_export.artifact.manifest import read_manifest
from llama_export.backends.protocol import Segment, Step
from llama_export.backends.ranks.group import GroupBackend
from llama_export.backends.selection import open_backend
from llama_export.verify.reference import from_artifact
from llama_torch.decoder import weight_shapes
from tests.checkpoints import SMOL_135M, load_oracle, oracle_logits, write_tiny
from tests.quantize import test_prequantized as imported
from tests.quantize.artifacts import SHAPE
from tests.split.conftest import MODELS
from tests.split.ranks import Reusable

TOKENS = np.random.default_rng(0).integers(3, 256, 40).tolist()


@pytest.fixture(scope="module")
def on_ranks(split):
    """`on_ranks(folder)` runs it on processes that all artifacts of as many ranks share."""
    groups = {}

    def switch(folder):
        manifest = read_manifest(folder)
        if (ranks := manifest.tensor_parallel) not in groups:
            first = split(ranks=ranks)
            groups[ranks] = GroupBackend(Reusable(first.folder, first.manifest, 0, 1), first.manifest)
        group = groups[ranks]
        group._all("change", folder, manifest)
        group._config = manifest.config
        group.limits = type(group.limits).of(manifest)
        return group

    yield switch
    for group in groups.values():
        group.close()


def stepped(backend):
    """Two chunks, and then single tokens from a copy of the slot."""
    logits = [backend.step(Step([Segment(0, at, TOKENS[at : at + 17], 17)])).logits.copy() for at in (0, 17)]
    backend.copy_slot(0, 1, 34)
    logits += [backend.step(Step([Segment(1, at, [TOKENS[at]])])).logits.copy() for at in range(34, 40)]
    return np.concatenate(logits)


def greedy(oracle, prompt, count):
    return oracle.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("model", MODELS)
def test_the_ranks_give_transformers_logits_cache_and_tokens(split, on_ranks, model, ranks):
    made = split(model, ranks)
    expected = oracle_logits(made.oracle, TOKENS)
    with torch.no_grad():
        first = made.oracle(torch.tensor([TOKENS]), use_cache=True).past_key_values.layers[0].values[0].numpy()
    with closing(open_backend(made.folder, made.manifest, threads=1)) as graphs:
        for backend in (on_ranks(made.folder), graphs):
            assert abs(stepped(backend) - expected).max() < 1e-4
            assert abs(backend.read_cache(1, 40)[1, :, -first.shape[1] :] - first).max() < 1e-4
            result = LLM(backend, made.manifest).generate(TOKENS, max_new_tokens=24, temperature=0)
            assert result.token_ids == greedy(made.oracle, TOKENS, 24)


def test_the_ranks_listen_on_loopback_alone(split, on_ranks):
    on_ranks(split().folder)
    ranks = [child for child in psutil.Process().children() if child.cmdline()[-1:] in (["rank0"], ["rank1"])]
    listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
    assert len(listening) >= 3  # gloo in each, and the store
    assert all(ip_address(address).is_loopback for address in listening), listening


def test_a_refusal_leaves_the_group_sound(split, on_ranks):
    group = on_ranks(split().folder)
    with pytest.raises(ValueError, match="Token ids"):
        group.step(Step([Segment(0, 0, [256])]))
    with pytest.raises(Error, match="cannot time its ops"), group.timing_ops():
        pass
    assert group.step(Step([Segment(0, 0, [1])], hidden=True)).hidden.shape == (1, 64)


@pytest.mark.parametrize("case", ["int8", "fp8", "int4", "gptq", "act-order", "rows", "awq"])
def test_a_quantized_split_matches_its_unsplit_twin(tmp_path, on_ranks, case):
    options = {"max_context": 64, "max_batch": 2, "dtype": "fp32"}
    if case in imported.CASES:
        imported.write(tmp_path / "checkpoint", imported.CASES[case])
    else:
        write_tiny(tmp_path / "checkpoint", **SHAPE)
        options |= {"quantize": case, "calibration": "none"}
    twin, folder = (
        llama_export.export(tmp_path / "checkpoint", tmp_path / str(ranks), "onnx", tensor_parallel=ranks, **options)
        for ranks in (1, 2)
    )
    with llama_export.load(twin, threads=1) as llm:
        expected = stepped(llm.backend)
    with llama_export.load(folder, threads=1) as llm:
        assert abs(stepped(llm.backend) - expected).max() < 1e-4
    assert abs(stepped(on_ranks(folder)) - expected).max() < 1e-4
    if case != "act-order":  # whose MLP has its units in another order
        whole, joined = (from_artifact(each, read_manifest(each)) for each in (twin, folder))
        assert all(torch.equal(whole.read(name), joined.read(name)) for name in weight_shapes(whole.config))


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_at_three_ranks(tmp_path):
    folder = llama_export.export(SMOL_135M, tmp_path / "artifact", "onnx", max_context=64, tensor_parallel=3)
    oracle = load_oracle(SMOL_135M)
    with llama_export.load(folder, backend="torch") as llm:
        prompt = llm.prepare([{"role": "user", "content": "Name three rivers."}]).tokens
        assert abs(llm.logits(prompt) - oracle_logits(oracle, prompt)).max() < 1e-4
        assert llm.generate(prompt, max_new_tokens=12, temperature=0).token_ids == greedy(oracle, prompt, 12)
