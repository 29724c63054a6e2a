"""Partial RoPE, layers without RoPE and Granite's multipliers, through the kernels."""

from dataclasses import replace

import pytest

from llama_torch.config import Rope
from tests.ops.kernels.twins.samples import BF16, FP16, FP32
from tests.ops.kernels.twins.test_backend import TINY, backends, step_both

ONE = replace(TINY, layers=1, windows=())
LONGROPE = Rope(scaling="longrope", amplitude=1.2, divisors=(1.0, 1.5, 3.0), fraction=0.75)
SCALES = {"embedding_scale": 3.0, "attention_scale": 0.125, "residual_scale": 0.22, "logit_scale": 1 / 6}


@pytest.mark.parametrize(
    ("config", "dtype", "form", "tolerance"),
    [
        (replace(ONE, rope=LONGROPE), FP16, {}, 5e-3),
        (replace(ONE, unrotated_layers=(0,)), FP32, {}, 1e-5),
        (replace(ONE, out_bias=True, mlp_bias=True, **SCALES), FP32, {}, 1e-5),
        (replace(ONE, unrotated_layers=(0,), tied_head=True, **SCALES), BF16, {"bits": 8}, 4e-2),
    ],
    ids=["phi", "smollm3", "granite", "quantized"],
)
def test_prefill_and_decode(device, config, dtype, form, tolerance):
    pair = backends(device, config, dtype, **form)
    step_both(pair, tolerance, [list(range(17))], [0], keep=17)
    step_both(pair, tolerance, [[5]], [17])
