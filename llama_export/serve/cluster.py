"""The app as a Ray Serve deployment. Ray routes the calls, places the replicas and replaces those that die."""

import logging
import math
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import FastAPI

from llama_export.backends.host import default_threads
from llama_export.generation.llm import LLM
from llama_export.progress import log
from llama_export.serve.app import create_app
from llama_export.serve.local import freeze_heap, listen
from llama_export.serve.ray_ranks import Actors
from llama_export.serve.settings import Settings, as_address, is_loopback
from llama_export.serve.worker import Worker
from llama_torch.errors import Error

_APPLICATION = "llama-export"
_ONGOING = 10_000  # Ray hands every call to a replica at once, so that the queue and its 429 are ours


class Replica:
    def __init__(
        self, load: Callable[..., LLM], settings: Settings, threads: int | None, cores: int, ranks: int
    ) -> None:
        from ray import serve, util

        if ranks > 1:
            load = partial(load, launch=partial(Actors, util.get_current_placement_group()))
        llm = load(threads=threads or ranks * min(cores, default_threads()))
        self._worker = Worker(llm, settings, serve.get_replica_context().replica_id.unique_id)
        freeze_heap()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._worker)

    def check_health(self) -> None:
        if not self._worker.healthy:
            raise RuntimeError(self._worker.llm.loop.slots.failure or "The model's runtime has failed.")


def serve(
    load: Callable[..., LLM],
    settings: Settings,
    address: str,
    replicas: int | None,
    threads: int | None,
    gpu: bool | None,
    ranks: int = 1,
) -> None:
    """Until SIGTERM or Ctrl-C. `address` is a running cluster's, or "local" for a private Ray on this machine.

    `gpu` is None for a model that takes GPUs if the cluster has any. A replica of several `ranks` is a placement group.
    """
    with listen(settings) as listener:  # Ray reports a taken port only after minutes of trying
        port = listener.getsockname()[1]
    os.environ.update(environment(address))
    import ray  # it reads the environment now
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    failures = OSError, RuntimeError, ValueError, ray.exceptions.RayError, serve.exceptions.RayServeException
    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        nodes = [node for node in ray.nodes() if node["Alive"]]
        names = [node["NodeManagerHostname"] for node in nodes]
        check_host(settings.host, names)
        if not is_loopback(settings.host):  # a call to one machine may be answered on another
            settings = replace(settings, allowed_hosts=(*settings.allowed_hosts, *names))
        if serve.status().proxies:  # it would keep its own address, and this would replace what it serves
            raise Error("Ray Serve is already running on this cluster. Stop it first, as with `serve shutdown`.")
        resources = [node["Resources"] for node in nodes]
        gpu = any(node.get("GPU") for node in resources) if gpu is None else gpu
        count, cores = placement(resources, replicas, gpu, ranks)
        check_room(ray.available_resources(), *(("GPU", count * ranks) if gpu else ("CPU", count * ranks * cores)))
        quiet = {"enable_access_log": False, "log_level": "WARNING"}
        deployment = serve.deployment(
            serve.ingress()(Replica),
            num_replicas=count,
            **reservation(gpu, cores, ranks),
            max_ongoing_requests=_ONGOING,
            max_constructor_retry_count=3,
            health_check_period_s=2,
            graceful_shutdown_timeout_s=settings.drain_seconds,
            graceful_shutdown_wait_loop_s=0.5,
            logging_config=quiet,
        )
        try:
            serve.start(http_options={"host": settings.host, "port": port}, logging_config=quiet)
            serve.run(deployment.bind(load, settings, threads, cores, ranks), name=_APPLICATION)
            log.info("Serving %s at %s from %d replicas", settings.name, settings.url(port), count)
            _wait_for_signal()
            log.info("Finishing the calls in hand, for up to %g s.", settings.drain_seconds)
        finally:
            with suppress(*failures):  # the failure to report is the one that came first
                if _APPLICATION in serve.status().applications:
                    serve.delete(_APPLICATION)
                if not serve.status().applications:  # after a failed start too, or the next would find it running
                    serve.shutdown()
    except TimeoutError as cause:
        raise Error(
            f"Ray did not start the server in time ({_last_line(cause)}). Check with `ray status` that every machine "
            f"is up, and that port {port} is free on each."
        ) from None
    except failures as cause:
        raise Error(f"Ray could not serve the model: {_last_line(cause)}") from None
    finally:
        ray.shutdown()


def environment(address: str) -> dict[str, str]:
    """Whoever reaches one of Ray's own ports can run code, so they get a token, and stay on loopback if they can."""
    if address != "local":
        return {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, Ray's one switch for loopback on any system
    }


def check_host(host: str, machines: list[str]) -> None:
    """Ray listens at one and the same address on each of its machines, which are given by name."""
    address = as_address(host)
    if not (
        is_loopback(host) or not host or (address and address.is_unspecified) or machines == [socket.gethostname()]
    ):
        raise Error(
            f"Ray listens on every machine of its cluster, and --host {host} is an address of this one alone. "
            "Use --host 0.0.0.0, or 127.0.0.1 behind a proxy."
        )


def check_room(free: dict[str, float], resource: str, need: int) -> None:
    """Ray would wait without end, and without a word, for what another job holds."""
    if free.get(resource, 0) < need:
        raise Error(
            f"The replicas need {need} of Ray's {resource}s, and its other jobs leave {free.get(resource, 0):g}. "
            "End them, or add machines."
        )


def placement(nodes: list[dict[str, Any]], replicas: int | None, gpu: bool, ranks: int = 1) -> tuple[int, int]:
    """How many replicas, and the cores of each rank: by default a rank for each GPU, or else for each machine."""
    resource = "GPU" if gpu else "CPU"
    nodes = [node for node in nodes if node.get(resource, 0) >= 1]
    available = sum(int(node[resource]) for node in nodes)
    count = replicas or max((available if gpu else len(nodes)) // ranks, 1)
    if count * ranks > available:
        need = f"a {resource}" if ranks == 1 else f"{ranks} {resource}s, one for each rank"
        raise Error(f"Each replica needs {need}, and Ray has {available}. Add some, or lower --replicas.")
    return count, max(1, int(min(node.get("CPU", 1) for node in nodes)) // math.ceil(count * ranks / len(nodes)))


def reservation(gpu: bool, cores: int, ranks: int) -> dict[str, Any]:
    """What Ray holds for a replica. Its ranks are packed on as few machines as will take them."""
    if ranks == 1:
        return {"ray_actor_options": {"num_gpus": 1} if gpu else {"num_cpus": cores}}
    return {
        "ray_actor_options": {"num_cpus": 0},  # it only schedules and samples, beside its first rank
        "placement_group_bundles": [{"GPU": 1} if gpu else {"CPU": cores} for _ in range(ranks)],
        "placement_group_strategy": "PACK",
    }


def _last_line(cause: Exception) -> str:
    return str(cause).strip().rpartition("\n")[2] or type(cause).__name__


def _wait_for_signal() -> None:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    while not stop.wait(0.5):  # a signal that lands on one of Ray's threads would not end an endless wait
        pass
