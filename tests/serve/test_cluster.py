import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from llama_export import Error
from llama_export.serve import cluster
from llama_export.serve.cluster import placement
from llama_export.serve.settings import Settings, read_key

# No network but loopback, and a process tree that the kernel ends with its root: nothing of Ray outlives the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def test_placement():
    nodes = [{"CPU": 16.0, "GPU": 4.0}, {"CPU": 8.0, "GPU": 2.0}, {"memory": 1.0}]
    assert placement(nodes, None, gpu=True) == (6, 2)
    assert placement(nodes, None, gpu=False) == (2, 8)
    assert placement(nodes, 4, gpu=False) == (4, 4)
    with pytest.raises(Error, match="needs a GPU, and Ray has 6"):
        placement(nodes, 7, gpu=True)
    with pytest.raises(Error, match="needs a GPU, and Ray has 0"):
        placement([{"CPU": 2.0}], None, gpu=True)


@pytest.fixture
def ray(monkeypatch):
    """A stand-in for a cluster of two machines. Nothing listens."""
    ray = MagicMock()
    ray.exceptions.RayError = ray.serve.exceptions.RayServeException = type("RayError", (Exception,), {})
    names = socket.gethostname(), "other"
    ray.nodes.return_value = [{"Alive": True, "NodeManagerHostname": name, "Resources": {"CPU": 2.0}} for name in names]
    ray.available_resources.return_value = {"CPU": 4.0}
    ray.serve.status.return_value.proxies = ray.serve.status.return_value.applications = {}
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(cluster, "listen", MagicMock())
    monkeypatch.setattr(cluster, "environment", lambda _: {})
    monkeypatch.setattr(cluster, "_wait_for_signal", lambda: None)
    return ray


def serve(host="127.0.0.1"):
    cluster.serve(None, Settings("tiny", host, key_digest=read_key("a")), "auto", None, None, gpu=False)


def test_one_machines_address_is_refused_on_several(ray):
    with pytest.raises(Error, match=r"every machine.*--host 0\.0\.0\.0"):
        serve("192.0.2.1")
    assert not ray.serve.start.called
    for host in ("0.0.0.0", "::", "localhost"):
        serve(host)
    del ray.nodes.return_value[1]
    serve("192.0.2.1")
    assert ray.serve.run.call_count == 4


@pytest.mark.parametrize(
    ("failure", "words"),
    [(TimeoutError(), "in time.*ray status"), (RuntimeError(), "RuntimeError"), (OSError("a\nno room"), ": no room")],
)
def test_a_failed_start_is_explained_and_undone(ray, failure, words):
    ray.serve.start.side_effect = failure
    with pytest.raises(Error, match=words):
        serve()
    assert ray.serve.shutdown.called and ray.shutdown.called


def test_a_busy_cluster_is_refused(ray):
    ray.available_resources.return_value = {"CPU": 3.0}
    with pytest.raises(Error, match="need 4 of Ray's CPUs, and its other jobs leave 3"):
        serve()


@pytest.mark.slow
def test_two_replicas_outlive_the_loss_of_one(tiny):
    run_isolated("tests.serve.on_ray", tiny[0])


def run_isolated(scenario, artifact):
    if not shutil.which("unshare"):
        pytest.skip("Ray is tested only in a network namespace, and there is no `unshare` to make one")
    if (trial := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"Ray is tested only in a network namespace: {trial.stderr.strip()}")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for Ray's sockets
        run = subprocess.run(
            [*ISOLATED, sys.executable, "-m", scenario, artifact, folder],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HOME": folder},
            capture_output=True,
            text=True,
            timeout=400,
        )
        log = Path(folder, "log")
        assert run.returncode == 0, run.stderr + (log.read_text() if log.exists() else "")
