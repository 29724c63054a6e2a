"""What the GPU check runs, in order. A job imports only what it needs, and yields figures as it takes them."""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.published import PUBLISHED

Figures = Iterator[tuple[str, dict[str, Any]]]  # each with a name; it fails by an "error", or by "passed" being false

_TWINS = "tests/ops/kernels/twins"


def all_passed(figures: dict[str, dict[str, Any]]) -> bool:
    return bool(figures) and all(each.get("passed", "error" not in each) for each in figures.values())


def plan(present: Sequence[str], shapes: Sequence[str], gpus: int = 0) -> list[list[str]]:
    """What says most in the least time goes first. transformers, which compiles for minutes, goes last."""
    triton, runtimes = "triton" in present, [name for name in present if name != "triton"]
    jobs = [["twins"]] * triton + [["contract", name] for name in present]
    if triton:
        jobs += [*(["kernels", shape] for shape in shapes), ["attention"], ["calibration"], ["draft"]]
    for shape in shapes[:1]:  # the kernels have met the other shapes already, and an export takes a minute or more
        jobs += [["model", name, shape] for name in present]
        jobs += [["products", shape] if name == "cuda" else ["model", name, shape, "int8"] for name in runtimes]
    if gpus > 1:
        jobs += [["ranks", name, shape] for shape in shapes[:1] for name in present if name != "cuda"]
    elif gpus and triton:
        jobs.append(["ranks_on_one_gpu"])
    jobs += [["model", name, shape] for shape in shapes[1:] for name in runtimes]
    return jobs + [["transformers", shape] for shape in shapes if triton]


def _tests(work: Path, *arguments: str) -> Figures:
    """A skipped test has not passed."""
    import pytest

    junit = work / "tests.xml"
    junit.unlink(missing_ok=True)
    status = pytest.main([*arguments, "-q", f"--junitxml={junit}", f"--basetemp={work}/tests", "-pno:cacheprovider"])
    cases = list(ElementTree.parse(junit).iter("testcase"))
    not_passed = {case.get("name"): (outcome.text or "")[-1000:] for case in cases for outcome in case}
    yield "tests", {"passed": status == 0 and not not_passed, "tests": len(cases), "not_passed": not_passed}


def twins(work: Path) -> Figures:
    """Each kernel against PyTorch. Compiling is nearly all the time, so several processes share it."""
    workers = [f"-n{min(os.cpu_count() or 1, 8)}"] if find_spec("xdist") else []
    return _tests(work, _TWINS, f"--confcutdir={_TWINS}", f"--ignore={_TWINS}/test_benchmark.py", *workers)


def contract(work: Path, name: str) -> Figures:
    wanted = f"gpu_{name.replace('-', '_')}"
    return _tests(work, "tests/backends/test_contract.py", "-k", f"{wanted} and not {wanted}_")


def kernels(_: Path, shape: str) -> Figures:
    from benchmarks import gpu_kernels

    return gpu_kernels.figures(shape, PUBLISHED[shape])


def attention(_: Path) -> Figures:
    from benchmarks import gpu_attention

    return gpu_attention.figures()


def transformers(_: Path, shape: str) -> Figures:
    from benchmarks import gpu_kernels

    return gpu_kernels.transformers_figures(PUBLISHED[shape])


def model(work: Path, name: str, shape: str, quantize: str | None = None) -> Figures:
    from benchmarks import gpu_artifacts

    return gpu_artifacts.latency(work, name, shape, quantize)


def ranks(work: Path, name: str, shape: str) -> Figures:
    from benchmarks import gpu_artifacts

    return gpu_artifacts.on_two_gpus(work, name, shape)


def ranks_on_one_gpu(work: Path) -> Figures:
    from benchmarks import gpu_ranks

    return gpu_ranks.on_one_gpu(work)


def products(work: Path, shape: str) -> Figures:
    from benchmarks import gpu_artifacts

    return gpu_artifacts.provider_products(work, shape)


def calibration(work: Path) -> Figures:
    from benchmarks import gpu_calibration

    return gpu_calibration.figures(work)


def draft(work: Path) -> Figures:
    from benchmarks import gpu_draft

    return gpu_draft.figures(work)


JOBS: dict[str, Callable[..., Figures]] = {
    job.__name__: job
    for job in (
        twins,
        contract,
        kernels,
        attention,
        transformers,
        model,
        ranks,
        ranks_on_one_gpu,
        products,
        calibration,
        draft,
    )
}
