"""Whole artifacts on the compiled kernels. test_contract.py and test_lowering.py hold them to transformers too."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import cache

import numpy as np
import psutil
import pytest
import torch

import llama_export
from llama_export import Error
from llama_export.backends.compiled import machine_code
from llama_export.backends.compiled.batch import MOST_TOKENS, passes
from llama_export.backends.protocol import Segment, Step
from llama_export.divergence import kl
from llama_export.profile.machine import decode_bytes
from llama_ops.cpu_kernels import isa
from tests.checkpoints import oracle_logits, relative_error, write_tiny

pytestmark = pytest.mark.skipif(not isa.supported(), reason="there are no kernels for this processor")

SEQUENCES = np.random.default_rng(0).integers(0, 256, (3, 330)).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    home = tmp_path_factory.mktemp("compiled")
    oracle = write_tiny(home / "tiny", dtype=torch.bfloat16)

    @cache
    def artifact(quantize=None):
        options = {"quantize": quantize, "calibration": "none"} if quantize else {}
        return llama_export.export(home / "tiny", home / str(quantize), "cpu", max_context=330, **options)

    artifact.oracle = oracle
    return artifact


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("llama-export")]


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_logits_have_the_same_bits_however_steps_are_cut_shared_and_threaded(model, quantize):
    with llama_export.load(model(quantize), threads=1) as llm:
        assert llm.backend.name.startswith("Compiled kernels") and llm.backend.limits.repeatable
        alone = [llm.backend.step(Step([Segment(0, 0, tokens, len(tokens))])).logits.copy() for tokens in SEQUENCES]
    for threads in 2, 5:
        dice, held = random.Random(threads), [0, 0, 0]
        with llama_export.load(model(quantize), threads=threads, max_batch=4) as llm:
            slots = [3, 0, 1]
            while sequences := [index for index in range(3) if held[index] < 330]:
                if dice.random() < 0.2:  # as a reused prefix
                    [spare] = {0, 1, 2, 3} - set(slots)
                    llm.backend.copy_slot(slots[0], spare, held[0])
                    slots[0] = spare
                sequences = dice.sample(sequences, dice.randint(1, len(sequences)))
                parts = [SEQUENCES[i][held[i] : held[i] + dice.choice([1, 1, 1, 3, 6, 20, 150])] for i in sequences]
                wrong = [
                    [7] * min(dice.choice([0, 2]), 330 - held[i] - len(part))
                    for i, part in zip(sequences, parts, strict=True)
                ]
                segments = [
                    Segment(slots[i], held[i], part + draft, len(part + draft))
                    for i, part, draft in zip(sequences, parts, wrong, strict=True)
                ]
                logits = llm.backend.step(Step(segments)).logits
                for i, part, segment in zip(sequences, parts, segments, strict=True):
                    assert np.array_equal(logits[: len(part)], alone[i][held[i] : held[i] + len(part)])
                    held[i], logits = held[i] + len(part), logits[segment.rows :]


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_quantized_model_is_as_near_its_weights_as_on_onnx_runtime(model, quantize):
    def logits(backend):
        with llama_export.load(model(quantize), backend=backend) as llm:
            return llm.logits(SEQUENCES[0])

    exact = logits("torch")
    assert 0 < kl(exact, logits("auto")).mean() < 1.2 * kl(exact, logits("onnxruntime")).mean()


@pytest.mark.parametrize("instructions", isa.supported(), ids=lambda each: each.name.split()[0])
def test_16_bit_weights_lose_nothing_and_hidden_states_are_the_heads_input(model, monkeypatch, instructions):
    monkeypatch.setenv(isa.CHOICE, instructions.name.split()[0].lower())
    with llama_export.load(model()) as llm:
        assert instructions.name in llm.backend.name
        _, logits, hidden = llm.backend.step(Step([Segment(0, 0, SEQUENCES[0], 330)], hidden=True))
        ours, theirs = (decode_bytes(model(), llm.manifest, backend).weights for backend in ("auto", "onnxruntime"))
    assert ours < 0.51 * theirs
    assert relative_error(logits, oracle_logits(model.oracle, SEQUENCES[0])) < 1e-5
    with torch.no_grad():
        assert relative_error(hidden, model.oracle.model(torch.tensor(SEQUENCES[:1]))[0][0].numpy()) < 1e-5


def test_a_processor_without_kernels_gets_onnx_runtime(model, monkeypatch):
    monkeypatch.setattr(isa, "supported", lambda: ())
    with llama_export.load(model()) as llm:
        assert llm.backend.name.startswith("ONNX Runtime")


def test_passes_keep_every_token_and_wanted_row():
    segments = [Segment(0, 9, range(300), 60), Segment(1, 0, [5], 1), Segment(2, 4, range(400), 0)]

    def spelt(segments):
        return [
            (s.slot, s.start + at, t, at >= len(s.tokens) - s.rows) for s in segments for at, t in enumerate(s.tokens)
        ]

    cut = passes(segments)
    assert [row for part in cut for row in spelt(part)] == spelt(segments)
    assert len(cut) == 3 and max(len(spelt(part)) for part in cut) <= MOST_TOKENS


def test_idle_threads_sleep_and_end_with_the_model(model):
    before = our_threads()
    with llama_export.load(model(), threads=3) as llm:
        llm.generate([1], max_new_tokens=2)
        ids = {thread.native_id for thread in our_threads() if thread not in before}
        deadline = time.monotonic() + 30
        while {psutil.Process(id).status() for id in ids} != {psutil.STATUS_SLEEPING}:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert len(ids) == 2 and llm.generate([1], max_new_tokens=2).finish_reason == "length"
    assert our_threads() == before
    llama_export.load(model(), threads=3).generate([1], max_new_tokens=2)  # dropped without being closed
    gc.collect()
    assert our_threads() == before


def test_ctrl_c_ends_a_step_and_the_next_one_is_right(model, monkeypatch):
    monkeypatch.setattr("llama_export.backends.compiled.thread_pool._PATIENCE", 1000)  # as if every phase were long
    step = Step([Segment(0, 0, SEQUENCES[0], 4)])
    with closing(llama_export.load(model(), threads=2)) as llm:
        right = llm.backend.step(step).logits.copy()
        for delay in 0.001, 0.002, 0.005:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                for _ in range(10**6):
                    llm.backend.step(step)
            assert np.array_equal(llm.backend.step(step).logits, right)


def test_a_warm_start_compiles_nothing_and_imports_no_compiler(model):
    llama_export.load(model()).close()
    script = (
        "import logging, sys, llama_export; logging.basicConfig(level='INFO');"
        f"llama_export.load({str(model())!r}).generate([1], max_new_tokens=2);"
        "print({'numba', 'onnx', 'onnxruntime', 'torch', 'ml_dtypes'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "set()\n" and "Compiling" not in run.stderr


def test_the_first_use_says_why_it_waits_and_a_damaged_or_read_only_cache_only_costs_time(
    monkeypatch, tmp_path, caplog
):
    def load():
        caplog.clear()
        monkeypatch.setattr(machine_code, "_loaded", {})
        assert machine_code.addresses(isa.chosen(), [variant])[variant]
        return caplog.text

    variant = "rowwise.add", ("float32**",) * 3 + ("int",)
    monkeypatch.setattr(machine_code.log, "propagate", True)
    caplog.set_level("INFO", "llama_export")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "only the first time" in load() and not load()
    [entry] = tmp_path.glob("llama-export/*/*")
    entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    assert "Compiling" in load() and not load()
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # a file: not even root can write below it
    assert "Set XDG_CACHE_HOME" in load()


LINKING_AMONG_HOLES = """
import mmap
from llama_export.backends.compiled import machine_code
from llama_ops.cpu_kernels import isa
held = []
for _ in range(20):  # one free page on one side of 3 GB, and the next on the other
    machine_code._loaded.clear()
    machine_code.addresses(isa.chosen(), [("rowwise.add", ("float32**",) * 3 + ("int",))])
    held += [mmap.mmap(-1, size, prot=0) for size in [4096] * 2000 + [3 << 30] + [4096] * 10]
    held.pop(-20).close()
"""


def test_kernels_link_wherever_the_free_pages_lie():
    subprocess.run([sys.executable, "-c", LINKING_AMONG_HOLES], check=True)


def test_a_compiler_that_fails_names_the_way_out():
    with pytest.raises(Error, match=r"no attribute 'absent'.*--backend onnxruntime"):
        machine_code.addresses(isa.chosen(), [("rowwise.absent", ())])
