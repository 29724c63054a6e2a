"""A replica of two ranks on Ray, which test_failures.py runs in namespaces of its own."""

import sys
from pathlib import Path

import psutil

import llama_export
from tests.serve.on_ray import answering, check_ports, raise_loopback
from tests.serve.servers import command, eventually


def ranks(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return {child for child in children if child.name().startswith("ray::RankActor") and child.status() != "zombie"}


def main(artifact, folder):
    raise_loopback()
    with llama_export.load(artifact, threads=1) as llm:
        expected = llm.generate("Hello", max_new_tokens=8, temperature=0).text
    options = "--ray", "local", "--backend", "torch"
    with command(artifact, *options, log=folder / "log", key="sesame", seconds=180) as (process, server):

        def answer():
            status, reply = server.call("/v1/completions", {"prompt": "Hello", "max_tokens": 8, "temperature": 0})
            assert status in (200, 503), reply
            return reply["choices"][0]["text"] if status == 200 else None

        assert answer() == expected
        check_ports(process)
        replica, before = answering(server), ranks(process)
        assert len(before) == 2
        next(iter(before)).kill()
        assert eventually(answer, 120) == expected
        assert server.call("/health")[0] == 200 and answering(server).isdisjoint(replica)
        assert len(after := ranks(process)) == 2 and after.isdisjoint(before)

        started = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0
        assert not psutil.wait_procs(started, 20)[1]


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
