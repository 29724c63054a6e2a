"""What every backend owes the step protocol. `-k gpu_` selects the real GPU runs; the stand-ins are not among them."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gpu_backends
from llama_export import Error
from llama_export.artifact.probe import read_probe
from llama_export.backends.protocol import Segment, Step
from llama_export.backends.selection import open_backend
from llama_export.backends.selfcheck import replay_probe
from llama_export.divergence import kl
from tests.backends import standins
from tests.checkpoints import oracle_logits

SEQUENCES = np.random.default_rng(0).integers(0, 256, (3, 600))

# At any one position. The eager model, computing wholly in a 16-bit type, reaches a fifth of this.
MOST_NATS = {"fp32": 1e-8, "fp16": 8e-4, "bf16": 5e-2}

ON_THE_CPU = {
    "cpu": ("cpu", "fp32", "auto"),
    "cpu_onnxruntime": ("cpu", "fp32", "onnxruntime"),
    "onnx": ("onnx", "fp32", "auto"),
    "plain_torch": ("onnx", "fp32", "torch"),
    "standin_tensorrt": ("tensorrt", "bf16", "auto"),
    "standin_cuda": ("cuda", "bf16", "auto"),
}
ON_A_GPU = {f"gpu_{name.replace('-', '_')}": name for name in gpu_backends.GPU_BACKENDS}


def part(sequence, start, end, slot=0, rows=None):
    return Segment(slot, start, SEQUENCES[sequence, start:end].tolist(), end - start if rows is None else rows)


@pytest.fixture(scope="module")
def expected(tiny):
    return np.stack([oracle_logits(tiny.oracle, tokens) for tokens in SEQUENCES])


@pytest.fixture(scope="module", params=[*ON_THE_CPU, *ON_A_GPU])
def subject(request, tiny, expected, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if name := ON_A_GPU.get(request.param):
            if reason := gpu_backends.why_absent(name):
                pytest.skip(reason)
            if name == "tensorrt" and "tensorrt_rtx" in sys.modules:
                pytest.skip("this process has loaded tensorrt-rtx; benchmarks/gpu_check.py gives each its own")
            options, kind = gpu_backends.export_options(name), gpu_backends.GPU_BACKENDS[name].backend
            folder, manifest = tiny.artifact(options["target"], options["dtype"], tuple(options["gpus"]))
        else:
            target, dtype, kind = ON_THE_CPU[request.param]
            folder, manifest = tiny.artifact(target, dtype)
            patch.setattr("torch.cuda.is_available", lambda: False)
            if request.param.startswith("standin"):
                machine = standins.install_gpu(patch, tmp_path_factory.mktemp("cache"))
                standins.install_runtime(patch, machine, folder, manifest)

        def feed(sequence, start, end, slot):
            """Step one sequence in one slot, and hold every position to transformers."""
            assert_right(backend.step(Step([part(sequence, start, end, slot)])), expected[sequence, start:end])

        def assert_right(output, reference):
            assert output.logits.shape == reference.shape and output.logits.dtype == np.float32
            assert kl(reference, output.logits).max() < MOST_NATS[manifest.dtype]
            assert (
                np.take_along_axis(output.logits, output.next_tokens[..., None], -1)[..., 0] == output.logits.max(-1)
            ).all()

        with closing(open_backend(folder, manifest, kind, threads=1, self_check=False)) as backend:
            yield SimpleNamespace(
                backend=backend, kind=kind, folder=folder, manifest=manifest, feed=feed, assert_right=assert_right
            )


def test_the_probe_passes(subject):
    replay = replay_probe(subject.backend, read_probe(subject.folder, subject.manifest), subject.manifest.dtype)
    assert replay.passed and list(replay.phases) == ["prefill", "cached steps", "batch"]


def test_chunks_and_single_tokens_cross_length_buckets_up_to_the_last_row(subject):
    edges = [0, 1, 3, 254, 255, 256, 257, 258, 511, 512, 513, 598, 599, 600]
    for start, end in pairwise(edges):
        subject.feed(0, start, end, slot=1)


def test_the_longest_chunk_gives_logits_for_the_rows_asked_for(subject, expected):
    count = subject.backend.limits.max_chunk
    for keep in (1, 5, count):
        output = subject.backend.step(Step([part(0, 0, count, rows=keep)]))
        subject.assert_right(output, expected[0, count - keep : count])


def test_a_ragged_batch_equals_its_solo_runs_as_its_size_and_place_change(subject, expected):
    lengths = np.array([1, 17, 254])
    for slot, length in enumerate(lengths):
        subject.feed(slot, 0, int(length), slot)
    for slots in [[0, 1, 2], [0, 1], [1, 2], [2], [0, 2], [2, 1, 0], [0, 1], [2, 0], [0], [0, 1, 2]]:
        output = subject.backend.step(Step([part(slot, lengths[slot], lengths[slot] + 1, slot) for slot in slots]))
        subject.assert_right(output, expected[slots, lengths[slots]])
        lengths[slots] += 1


def test_prompts_drafts_and_single_tokens_share_a_step(subject, expected):
    output = subject.backend.step(Step([part(2, 0, 1, 2), part(1, 0, 40, 1, rows=0), part(0, 0, 9, 0, rows=2)]))
    subject.assert_right(output, expected[[2, 0, 0], [0, 7, 8]])
    output = subject.backend.step(Step([part(0, 9, 10, 0), part(1, 40, 43, 1), part(2, 1, 2, 2)]))
    subject.assert_right(output, expected[[0, 1, 1, 1, 2], [9, 40, 41, 42, 1]])
    assert subject.backend.step(Step([part(1, 43, 50, 1, rows=0)])).logits.shape == (0, 256)
    subject.feed(1, 50, 52, slot=1)


def test_a_full_slot_between_two_that_step_is_left_as_it_is(subject, expected):
    subject.feed(1, 0, 300, slot=1)
    subject.feed(1, 300, 600, slot=1)
    before = subject.backend.read_cache(1, 600)
    subject.assert_right(subject.backend.step(Step([part(0, 0, 1, 0), part(2, 0, 1, 2)])), expected[[0, 2], 0])
    assert before.shape == (4, 2, 600, 16) and np.array_equal(subject.backend.read_cache(1, 600), before)


def test_a_shorter_length_rolls_back_and_a_reused_slot_forgets(subject):
    subject.feed(0, 0, 10, slot=0)
    subject.backend.step(Step([part(1, 10, 40)]))  # a rejected draft
    subject.feed(0, 10, 11, slot=0)
    subject.feed(0, 11, 14, slot=0)
    for at in range(3):
        subject.feed(2, at, at + 1, slot=0)


def test_a_copied_slot_continues_and_its_neighbours_are_untouched(subject):
    for slot in range(3):
        subject.feed(slot, 0, 30, slot)
    subject.backend.copy_slot(2, 0, 20)
    subject.feed(2, 20, 24, slot=0)
    subject.feed(1, 30, 31, slot=1)
    subject.feed(2, 30, 31, slot=2)


def test_the_greedy_choice_needs_no_logits(subject):
    for count in (6, 1):
        segments = [part(0, 0, count, rows=1)]
        chosen = subject.backend.step(Step(segments)).next_tokens.copy()
        assert subject.backend.step(Step([part(1, 0, count, rows=1)])).next_tokens != chosen
        assert (subject.backend.step(Step(segments, logits=False)).next_tokens == chosen).all()


def test_hidden_states_are_what_the_head_multiplies(subject, tiny, expected):
    head = tiny.oracle.lm_head.weight.detach().float().numpy()
    for segments, places in [
        ([part(0, 0, 9, rows=3)], ([0, 0, 0], [6, 7, 8])),
        ([part(2, 0, 1, 2), part(1, 0, 40, 1, rows=2), part(0, 9, 10)], ([2, 1, 1, 0], [0, 38, 39, 9])),
    ]:
        _, logits, hidden = subject.backend.step(Step(segments, logits=False, hidden=True))
        assert logits is None and hidden.dtype == np.float32
        assert kl(expected[places], hidden @ head.T).max() < MOST_NATS[subject.manifest.dtype]
    assert subject.backend.step(Step([part(0, 0, 5, rows=0)], hidden=True)).hidden.shape == (0, 64)
    assert subject.backend.step(Step([part(0, 0, 5)])).hidden is None


def test_ops_are_timed_step_by_step_and_the_cache_carries_on(subject):
    if subject.kind == "torch":
        with pytest.raises(Error, match="cannot time its ops"), subject.backend.timing_ops():
            pass
        return
    subject.feed(0, 0, 4, slot=0)
    with subject.backend.timing_ops() as steps:
        subject.feed(0, 4, 7, slot=0)
        subject.backend.step(Step([part(1, 0, 3, 1), part(2, 0, 3, 2)]))
    subject.feed(0, 7, 8, slot=0)
    one, two = steps
    assert one and len(two) == len(one) * (1 if subject.backend.limits.mixed else 2)
    assert max(op.start for op in one) < min(op.start for op in two)


def test_a_step_may_come_from_another_thread(subject):
    subject.feed(1, 0, 4, slot=0)
    subject.feed(1, 4, 5, slot=0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(subject.feed, 1, 5, 6, 0).result()
        thread.submit(subject.feed, 1, 6, 9, 0).result()


@pytest.mark.parametrize(
    "segments",
    [
        [],
        [Segment(0, 599, [0, 0])],
        [Segment(0, -1, [0])],
        [Segment(3, 0, [0])],
        [Segment(0, 0, [0] * 513)],
        [Segment(0, 0, [256])],
        [Segment(0, 0, [0], rows=2)],
        [Segment(1, 0, [0]), Segment(1, 1, [0])],
    ],
)
def test_a_step_outside_the_limits_is_refused(subject, segments):
    with pytest.raises(ValueError):
        subject.backend.step(Step(segments))
