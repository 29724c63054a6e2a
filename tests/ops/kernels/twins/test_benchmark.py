import json

import pytest
import torch

from benchmarks import gpu_attention, gpu_kernels
from benchmarks.gpu_jobs import all_passed
from llama_export.backends.protocol import Limits
from llama_export.backends.pytorch.triton_backend import KernelBackend
from llama_ops.kernels import attention

SHAPE = gpu_kernels.SHAPES["llama-3.2-1b"] | {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "intermediate_size": 8,
    "vocab_size": 8,
}


def test_the_benchmark_runs_at_a_tiny_shape(device):
    sizes = gpu_kernels.Sizes(prompt=2, decoded=3, runs=2, parity=2, context=8, prefill=2, copied=64)
    report = dict(gpu_kernels.figures("tiny", SHAPE, sizes, device.type))
    report = json.loads(json.dumps(report | dict(gpu_kernels.transformers_figures(SHAPE, sizes, device.type))))
    assert all_passed(report)
    forms = ("bf16", "int4", "transformers")
    assert all(report[f"{form}: decode"]["tokens_per_second"] > 0 for form in forms)
    assert len(report["bf16: kernels"] | report["int4: kernels"]) == 11


def test_a_failure_costs_neither_the_figures_before_it_nor_those_after(device, monkeypatch):
    def measure(config, form, *_):
        yield "parity", {"passed": True}
        yield "decode", {"tokens_per_second": 7 / (form == "int4")}

    monkeypatch.setattr(gpu_kernels, "measure", measure)
    report = dict(gpu_kernels.figures("tiny", SHAPE, gpu_kernels.Sizes(copied=64), device.type))
    assert report["bf16: parity"]["passed"] and "ZeroDivisionError" in report["bf16"]["error"]
    assert report["int4: decode"]["tokens_per_second"] == 7 and not all_passed(report)


def test_attention_is_timed_in_each_form_and_a_wrong_one_fails(device, monkeypatch):
    grids, launch = set(), attention.launch

    def noting(kernel, grid, *arguments, **options):
        grids.add((grid[2], options["num_stages"]))
        launch(kernel, grid, *arguments, **options)

    def run():
        return dict(gpu_attention.figures({"tiny": (2, 1, 16)}, [130], 1, device.type))

    monkeypatch.setattr(attention, "launch", noting)
    report = run()
    assert grids == {(splits, stages) for splits in (16, 32, 64) for stages in (2, 3)} and all_passed(report)
    assert [name for name, each in report.items() if each["default"]] == ["tiny, 64 splits, 3 stages"]
    monkeypatch.setattr(attention, "attention", lambda q, *_: q)
    assert not any(each["passed"] for each in run().values())


def test_its_parity_check_fails_on_other_weights(device):
    config = gpu_kernels.config_of(SHAPE)
    weights = gpu_kernels.random_weights(config, "bf16", device)
    other = weights | {"layers.0.out.weight": -weights["layers.0.out.weight"]}
    backend = KernelBackend(config, other.get, Limits(8, 4, 1, 4), torch.bfloat16, device)
    assert not gpu_kernels.parity(backend, config, weights, 2)["passed"]


@pytest.mark.parametrize(
    ("name", "form", "megabytes"),
    [("llama-3.2-1b", "bf16", 2472), ("llama-3.1-8b", "bf16", 15010), ("llama-3.1-8b", "int4", 4704)],
)
def test_bytes_per_token_are_as_documented(name, form, megabytes):
    config = gpu_kernels.config_of(gpu_kernels.SHAPES[name])
    weights = gpu_kernels.random_weights(config, form, torch.device("meta"))
    assert round(gpu_kernels.bytes_per_token(config, weights, 0) / 1e6) == megabytes
