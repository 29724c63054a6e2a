"""The probe's tolerance passes real 16-bit arithmetic, and fails the faults that engines have shipped with."""

import numpy as np
import pytest
import torch

import llama_export
from llama_export.artifact.manifest import DTYPES, read_manifest
from llama_export.artifact.probe import read_probe
from llama_export.artifact.weights import weight_reader
from llama_export.backends.protocol import Limits
from llama_export.backends.pytorch.eager import TorchBackend, load_decoder
from llama_export.backends.selfcheck import replay_probe
from llama_export.divergence import kl, top1_agreement
from llama_ops.reference import Ops
from tests.checkpoints import SMOL_135M


class Faulty(Ops):
    fault = None

    def cached_attention(self, q, k, v, k_cache, v_cache, positions, key_positions, *sizes):
        single, batch = q.shape[1] == 1, len(q) > 1
        match self.fault:
            case "no mask":
                key_positions = torch.zeros_like(key_positions)
            case "sees one row too many":
                key_positions = torch.arange(len(key_positions) + 1) - 1
            case "mask aligned to the first key":
                key_positions = key_positions + positions[:, :1].min()
            case "batch shares one length" if batch:
                key_positions = torch.zeros_like(key_positions)
            case "no scale":
                q = q * sizes[2] ** 0.5
            case "half the scale":
                q = q / 2
            case "steps leave the cache stale" if single:
                k_cache, v_cache = k_cache.clone(), v_cache.clone()
            case "batch leaves the cache stale" if batch:
                k_cache, v_cache = k_cache.clone(), v_cache.clone()
        return super().cached_attention(q, k, v, k_cache, v_cache, positions, key_positions, *sizes)


FAULTS = [
    "no mask",
    "sees one row too many",
    "mask aligned to the first key",
    "batch shares one length",
    "no scale",
    "half the scale",
    "steps leave the cache stale",
    "batch leaves the cache stale",
]


def replayer(folder):
    """Replays the probe on the eager model, computing in the artifact's own type."""
    manifest, ops = read_manifest(folder), Faulty()
    decoder, probe = load_decoder(manifest.config, ops, weight_reader(folder, manifest)), read_probe(folder, manifest)
    assert decoder.embedding.weight.dtype == getattr(torch, DTYPES[manifest.dtype])

    def replay(fault=None, wrap=lambda backend: backend):
        ops.fault = fault
        return replay_probe(wrap(TorchBackend(decoder, Limits.of(manifest))), probe, manifest.dtype)

    return replay


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_passes_and_each_fault_fails(tiny, dtype):
    replay = replayer(tiny.artifact("onnx", dtype)[0])
    assert replay().passed
    assert [fault for fault in FAULTS if replay(fault).passed] == []


@pytest.mark.hub
@pytest.mark.slow
def test_the_same_on_a_trained_model_in_bf16(tmp_path):
    replay = replayer(llama_export.export(SMOL_135M, tmp_path / "smol", "onnx", "bf16", max_context=32, max_batch=2))
    assert replay().passed
    for fault in ("sees one row too many", "half the scale", "steps leave the cache stale"):
        assert not replay(fault).passed


@pytest.mark.parametrize(
    "spoil", [lambda output: output.logits.fill(np.nan), lambda output: output.next_tokens.fill(-1)]
)
def test_nan_and_a_wrong_greedy_choice_fail(tiny, spoil):
    def wrap(backend):
        step = backend.step
        backend.step = lambda *arguments, **named: (output := step(*arguments, **named), spoil(output))[0]
        return backend

    assert replayer(tiny.artifact("onnx")[0])(wrap=wrap).divergence == np.inf


def test_kl_is_pytorchs_and_ignores_a_shift():
    reference, other = 5 * np.random.default_rng(0).standard_normal((2, 3, 4, 50))
    p, q = (torch.distributions.Categorical(logits=torch.tensor(logits)) for logits in (reference, other))
    np.testing.assert_allclose(kl(reference, other + 1000), torch.distributions.kl_divergence(p, q))
    assert top1_agreement(np.array([[1, 2], [4, 3]]), np.array([[0, 9], [0, 9]])).tolist() == [True, False]
