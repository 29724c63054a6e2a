"""The GPU check's own bookkeeping: what it runs, and what a failure costs."""

import json
import os
from types import SimpleNamespace

import pytest

from benchmarks import gpu_artifacts, gpu_backends, gpu_check, gpu_jobs
from benchmarks.published import PUBLISHED
from llama_export.artifact.manifest import read_manifest
from tests.backends import standins

# Python imports this at its start, but only if the caller's PYTHONPATH reaches the job.
ADDED_JOBS = """
import os, time
from benchmarks.gpu_jobs import JOBS

def job(work, ending):
    yield "first", {"rate": 7}
    if ending == "hangs":
        time.sleep(60)
    if ending == "crashes":
        os._exit(3)
    yield "second", {"passed": ending != "fails"}

JOBS["job"] = job
"""


@pytest.fixture
def added_jobs(monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(ADDED_JOBS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_the_twins_go_first_and_transformers_last():
    assert [" ".join(job) for job in gpu_jobs.plan(["triton"], ["small", "large"])] == [
        *("twins", "contract triton", "kernels small", "kernels large", "attention", "calibration", "draft"),
        *("model triton small", "transformers small", "transformers large"),
    ]
    assert [" ".join(job) for job in gpu_jobs.plan(["tensorrt", "cuda"], ["small", "large"])[2:]] == [
        *("model tensorrt small", "model cuda small", "model tensorrt small int8", "products small"),
        *("model tensorrt large", "model cuda large"),
    ]


def test_two_gpus_run_a_split_model():
    jobs = gpu_jobs.plan(["tensorrt", "cuda", "triton"], ["small", "large"], gpus=2)
    assert [" ".join(job) for job in jobs if "ranks" in job[0]] == ["ranks tensorrt small", "ranks triton small"]
    assert ["ranks_on_one_gpu"] in gpu_jobs.plan(["triton"], ["small"], gpus=1)


@pytest.mark.parametrize("ending", ["passes", "fails", "crashes"])
def test_one_failure_fails_the_check_and_costs_no_figure(added_jobs, monkeypatch, tmp_path, ending):
    monkeypatch.setattr(gpu_backends, "why_absent", lambda name: "" if name == "triton" else "not installed")
    monkeypatch.setattr(gpu_check, "plan", lambda *_: [["job", ending], ["job", "follows"]])
    options = SimpleNamespace(minutes=2, shapes=[], output=tmp_path / "report.json")
    gpu_check.check(options, tmp_path)
    report = json.loads(options.output.read_text())
    first, second = report["results"].values()
    assert report["passed"] == first["passed"] == (ending == "passes") and second["passed"]
    assert first["figures"]["first"] == {"rate": 7} and first.get("status") == (3 if ending == "crashes" else None)
    assert list(report["absent"]) == ["tensorrt", "tensorrt-rtx", "cuda"]


def test_a_figure_is_there_while_its_job_runs_and_after_it_runs_out_of_time(added_jobs, monkeypatch, tmp_path):
    entries = gpu_check.in_own_process(["job", "hangs"], tmp_path, 50)
    running = next(entry for entry in entries if entry["figures"])
    assert running == {"passed": False, "error": "not finished", "figures": {"first": {"rate": 7}}}
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: 1e12))
    *_, last = entries
    assert not last["passed"] and "out of time" in last["error"] and last["figures"] == running["figures"]


def test_a_job_that_raises_leaves_its_traceback(tmp_path):
    *_, last = gpu_check.in_own_process(["no such job"], tmp_path, 60)
    assert not last["passed"] and "KeyError: 'no such job'" in last["error"]


def test_the_providers_jobs_run_on_the_stand_in(machine, monkeypatch, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setitem(PUBLISHED, "tiny", PUBLISHED["llama-3.2-1b"] | sizes | heads)
    monkeypatch.setattr(gpu_artifacts, "NEW_TOKENS", 2)
    export = gpu_artifacts._export

    def export_to_the_stand_in(*arguments, **options):
        folder = export(*arguments, **options)
        standins.install_runtime(monkeypatch, machine, folder, read_manifest(folder))
        return folder

    monkeypatch.setattr(gpu_artifacts, "_export", export_to_the_stand_in)
    report = dict(gpu_jobs.model(tmp_path, "cuda", "tiny")) | dict(gpu_jobs.products(tmp_path, "tiny"))
    assert gpu_jobs.all_passed(json.loads(json.dumps(report)))
    assert report["as exported"]["decode_ms_per_token"] > 0
    assert all(
        len(report[f"int{bits}, {kind}"]["step_ms"]) == 5 for bits in (4, 8) for kind in ("ordinary", "weight-only")
    )
