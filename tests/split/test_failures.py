"""A rank that dies, hangs or fails, and a parent that does. Every process here is one that the test started."""

import gc
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import llama_export
from llama_export import LLM, Error
from llama_export.artifact.atomic import seal
from llama_export.backends.ranks.group import GroupBackend
from llama_export.backends.ranks.supervisor import TIMEOUT
from llama_export.loading import read_tokenizer
from llama_export.serve import cluster, ray_ranks
from tests.serve.servers import eventually, serving
from tests.serve.test_cluster import run_isolated
from tests.split.ranks import Idle
from tests.verify import faults

ORPHANING = """
import sys, pathlib
from llama_export.artifact.manifest import read_manifest
from llama_export.backends.ranks.group import GroupBackend
from tests.split.ranks import Idle
manifest = read_manifest(folder := pathlib.Path(sys.argv[1]))
group = GroupBackend(Idle(folder, manifest, 0, 1), manifest)
print(flush=True)
sys.stdin.read()
"""


def started_by(start):
    """What `start` returns, and the ranks that it left running."""
    before = set(psutil.Process().children())
    result = start()
    return result, sorted(set(psutil.Process().children()) - before, key=lambda child: child.cmdline()[-1])


@pytest.fixture
def idle(split, monkeypatch):
    monkeypatch.setenv(TIMEOUT, "2")
    made = split()
    return lambda: started_by(lambda: GroupBackend(Idle(made.folder, made.manifest, 0, 1), made.manifest))


def assert_gone(ranks):
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import os; os.kill(os.getpid(), 9)", "Rank 1 died of signal 9"),
        ("import time; time.sleep(600)", f"No answer came from rank 1 in 2 s.*{TIMEOUT}"),
        ("1 / 0", "Rank 1 failed.*ZeroDivisionError"),
    ],
)
def test_a_call_fails_and_ends_every_rank(idle, code, words):
    group, ranks = idle()
    for _ in ("this call", "every later one"):
        with pytest.raises(Error, match=words):
            group._all("run", 1, code)
    assert_gone(ranks)
    group.close()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_health_tells_of_a_lost_rank_before_any_request_does(idle, split, number):
    group, ranks = idle()
    made, group.warm_up = split(), lambda: None
    with serving(LLM(group, made.manifest, read_tokenizer(made.folder, made.manifest))) as server:
        assert server.call("/health")[0] == 200
        ranks[1].send_signal(number)
        eventually(lambda: server.call("/health")[0] == 503)
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 503
        assert_gone(ranks)


def test_ctrl_c_leaves_the_group_in_step_and_dropping_it_ends_it(idle):
    group, ranks = idle()
    for rank in ranks:
        rank.send_signal(signal.SIGINT)
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        group._all("run", 0, "import time; time.sleep(0.8)")
    assert group._all("ping") == [None, None] and group._all("run", 0, "") == [0, 1]
    del group
    gc.collect()
    assert_gone(ranks)


def test_a_killed_parent_takes_even_a_frozen_rank_with_it(split):
    command = [sys.executable, "-c", ORPHANING, split().folder]
    with psutil.Popen(command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        ranks = parent.children()
        ranks[0].suspend()
        parent.kill()

    def ended(rank):
        try:
            return rank.status() == psutil.STATUS_ZOMBIE  # a container may have nothing that reaps it
        except psutil.NoSuchProcess:
            return True

    assert len(ranks) == 2 and eventually(lambda: all(map(ended, ranks)))


def test_the_self_check_covers_the_last_rank(split, tmp_path):
    folder = shutil.copytree(split().folder, tmp_path / "artifact")
    faults.stored(folder / "rank1", "layers.1.down")[:] *= -1
    seal(folder, split().manifest)

    def load():
        with pytest.raises(Error, match="2 ranks gives wrong results"):
            llama_export.load(folder, backend="torch")

    assert not started_by(load)[1]


@pytest.mark.parametrize("text", ["soon", "0", "nan", "inf"])
def test_a_bad_timeout_is_refused(split, monkeypatch, text):
    monkeypatch.setenv(TIMEOUT, text)
    with pytest.raises(Error, match=f"{TIMEOUT} must be a number"):
        llama_export.load(split().folder, backend="torch")


def test_placement_on_ray():
    nodes = [{"CPU": 16.0, "GPU": 4.0}, {"CPU": 8.0, "GPU": 4.0}]
    assert [cluster.placement(nodes, None, True, ranks) for ranks in (2, 8)] == [(4, 2), (1, 2)]
    with pytest.raises(Error, match="needs 16 GPUs, one for each rank, and Ray has 8"):
        cluster.placement(nodes, None, True, 16)
    assert cluster.reservation(True, 2, 8)["placement_group_bundles"] == [{"GPU": 1}] * 8
    for addresses, listening in [(["192.0.2.1"] * 2, ["127.0.0.1"] * 2), (["192.0.2.1", "192.0.2.2"],) * 2]:
        assert [seat.address for seat in ray_ranks.seats(addresses)] == listening


def test_ray_replaces_a_replica_that_loses_a_rank(split):
    run_isolated("tests.split.on_ray", split().folder)
