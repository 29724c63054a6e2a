"""What a step would launch on a GPU, and what the compiler makes of it."""

import math
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from llama_export.backends.protocol import Limits
from llama_export.backends.pytorch.triton_backend import KernelBackend
from llama_torch.config import Config
from tests.ops.kernels.offline import (
    LLAMA_1B,
    LLAMA_8B,
    cuobjdump,
    meta_decoder,
    meta_step,
    meta_weights,
    on_the_cpu,
    recorded_launches,
    resources,
)

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # the most that one program may have
PRODUCTS = {"qkv_kernel", "linear_kernel", "gated_kernel"}
OTHERS = {"attention_kernel", "rms_norm_kernel", "rope_kernel", "swiglu_kernel"}


@pytest.mark.parametrize(
    ("sm", "config", "form"),
    [
        (80, LLAMA_8B, {"dtype": torch.float16}),
        pytest.param(80, LLAMA_1B, {"bits": 4, "block": 64}, marks=pytest.mark.slow),
        (89, LLAMA_1B, {"dtype": torch.float16}),
        pytest.param(89, LLAMA_8B, {"bits": 8}, marks=pytest.mark.slow),
        (90, LLAMA_1B, {}),
        pytest.param(90, LLAMA_8B, {"bits": 4, "block": 128, "zeros": True}, marks=pytest.mark.slow),
        (120, LLAMA_8B, {}),
        pytest.param(
            120, LLAMA_1B, {"dtype": torch.float16, "bits": 4, "block": 32, "zeros": True}, marks=pytest.mark.slow
        ),
    ],
    ids=lambda value: f"hidden{value.hidden_size}" if hasattr(value, "hidden_size") else str(value),
)
def test_decode_draft_and_prefill_compile_without_spills(sm, config, form):
    decoder = meta_decoder(replace(config, layers=1, windows=(100,) if sm == 89 else ()), **form)
    with recorded_launches(sm) as launches:
        for count in (1, 5, 512):
            meta_step(decoder, count)
        kernels = {launch.compile() for launch in launches}
    assert {kernel.name for kernel in kernels} == PRODUCTS | OTHERS | (
        {"dequantize_kernel"} if "bits" in form else set()
    )
    for kernel in kernels:
        used = resources(kernel)
        assert (used["STACK"], used["LOCAL"]) == (0, 0), kernel.name
        assert kernel.metadata.shared <= SHARED_MEMORY[sm], kernel.name
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == kernel.metadata.launch_pdl == (sm >= 90)


@pytest.mark.parametrize(("config", "form"), [(LLAMA_1B, {}), (LLAMA_8B, {"bits": 4, "block": 128, "zeros": True})])
def test_decode_products_load_weights_early_and_keep_them_in_registers(config, form):
    with recorded_launches(90) as launches:
        meta_step(meta_decoder(replace(config, layers=1), **form), 1)
        products = [(launch, launch.compile()) for launch in launches if launch.kernel.__name__ in PRODUCTS]
    assert len(products) == 5
    for launch, kernel in products:
        before_waiting, _, after = cuobjdump(kernel, "-sass").partition("ACQBULK")
        assert len(re.findall(r"LDG\.E\.128", before_waiting)) >= launch.arguments[0].features.value  # a whole tile
        assert "STG" not in before_waiting and "STG" in after
        assert ".FTZ" not in "".join(re.findall(r"FFMA\S*", after))  # codes are multiplied as denormals
        assert kernel.metadata.shared <= 256  # the warps' sums and no more


@pytest.mark.parametrize("config", [LLAMA_8B, replace(LLAMA_8B, heads=28, kv_heads=4)], ids=["llama", "qwen"])
def test_decode_attention_of_one_sequence_fills_an_h100_with_two_buffers(config):
    with recorded_launches(90) as launches:
        meta_step(meta_decoder(replace(config, layers=1)), 1)
        (launch,) = (launch for launch in launches if launch.kernel.__name__ == "attention_kernel")
        kernel = launch.compile()
    assert 132 / 2 < math.prod(launch.grid) <= 132
    assert kernel.metadata.shared <= SHARED_MEMORY[90] and resources(kernel)["STACK"] == 0
    assert len(re.findall(r"local_alloc.*memdesc<2x", kernel.asm["ttgir"])) == 2  # of K and of V


@pytest.mark.parametrize("form", [{}, {"bits": 4, "block": 32}], ids=["bf16", "int4"])
def test_after_the_warm_up_no_step_captures_or_needs_another_kernel(form):
    config = Config(16, 32, 32, 2, 4, 4, 8, 128, windows=(0, 100))
    weights = {name: on_the_cpu(weight) for name, weight in meta_weights(config, **form).items()}
    backend = KernelBackend(config, weights.get, Limits(16, 128, 68, 128), torch.bfloat16, torch.device("cpu"))
    captured = []
    backend._graphs = SimpleNamespace(capture=lambda run: captured.append(run()) or run)
    with recorded_launches(90) as launches:
        backend.warm_up()
        compiled, graphs = {launch.variant() for launch in launches}, len(captured)
        launches.clear()
        calls = [(batch, 1, 9, 1) for batch in (1, 2, 16, 17, 65)]
        calls += [(1, count, 60, keep) for count in (2, 16, 17, 32, 64, 65) for keep in (1, 2, count)]
        for batch, count, length, keep in [*calls, (1, 100, 0, 1), (1, 17, 111, 1), (1, 110, 5, 1)] * 2:
            backend.call(np.zeros((batch, count), np.int64), np.full(batch, length), 3, keep)
        assert {launch.variant() for launch in launches} <= compiled
    assert len(captured) == graphs == 128


def test_a_long_prefill_keeps_off_cudnn(monkeypatch):
    allowed = []

    def attend(q, *_, **__):
        allowed.append((torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.cudnn_sdp_enabled()))
        return q

    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", attend)
    with recorded_launches(90):
        meta_step(meta_decoder(replace(LLAMA_1B, layers=1)), 512)
    assert allowed == [(True, False)]


class TorchLaunches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name())
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("config", "form", "count", "expected"),
    [
        (LLAMA_1B, {}, 1, 83),
        (LLAMA_8B, {}, 1, 163),
        (LLAMA_8B, {"bits": 4, "block": 128, "zeros": True}, 1, 163),
        (LLAMA_1B, {}, 8, 116),
        (LLAMA_8B, {}, 8, 228),
        (LLAMA_8B, {"bits": 4, "block": 128, "zeros": True}, 8, 228),
    ],
)
def test_launches_in_a_step_are_as_documented(config, form, count, expected):
    decoder = meta_decoder(config, **form)
    with recorded_launches(90) as launches, TorchLaunches() as others:
        meta_step(decoder, count)
    assert set(others.names) <= {"aten::embedding", "aten::index_select"}
    assert len(launches) + len(others.names) == expected
