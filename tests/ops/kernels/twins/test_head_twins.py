"""The heads of models that embed and classify on the kernels, against the plain backend."""

from dataclasses import replace

import pytest

from tests.ops.kernels.twins.samples import FP32
from tests.ops.kernels.twins.test_backend import TINY, backends, step_both


@pytest.mark.parametrize(
    "head", [{"task": "embed"}, {"task": "classify", "labels": ("reward",)}], ids=["embed", "reward"]
)
def test_a_short_prompt_and_a_long_one(device, head):
    pair = backends(device, replace(TINY, layers=1, **head), FP32)
    step_both(pair, 1e-5, [[1, 2, 3]], [0], keep=3)
    step_both(pair, 1e-5, [list(range(17))], [3], keep=17)
