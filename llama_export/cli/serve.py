"""`llama-export serve`."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from llama_export import Error
from llama_export.cli.options import Artifact, BackendName, ChatTemplateFile, Device, MaxBatch, Threads, UseDraftHead

_EXTRAS = {"serve": ("fastapi", "uvicorn", "prometheus_client"), "ray": ("ray",)}


def serve(
    folder: Artifact,
    host: Annotated[str, typer.Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="What clients give as the model.", show_default="DIR's name")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The key that clients must send. Prefer setting LLAMA_EXPORT_API_KEY.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also answer to this host name. Repeatable.")
    ] = None,
    chat_template: ChatTemplateFile = None,
    max_batch: MaxBatch = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait for a place in the batch.")] = 128,
    share_prefixes: Annotated[
        bool,
        typer.Option("--share-prefixes", help="Reuse cached prompts between all clients, who can then probe them."),
    ] = False,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long calls may go on after SIGTERM.")] = 30,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run on Ray Serve: local (this machine), auto or a cluster's HOST:PORT."),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="With --ray.", show_default="one for each GPU, or else each machine")
    ] = None,
    draft_head: UseDraftHead = True,
    backend: BackendName = "auto",
    device: Device = 0,
    threads: Threads = None,
) -> None:
    """Serve an artifact through OpenAI's API."""
    from llama_export.artifact.manifest import TOKENIZER, read_manifest
    from llama_export.loading import batch_for_many, load
    from llama_export.serve.settings import Settings, read_key

    if replicas and not ray:
        raise Error("--replicas needs Ray. Add --ray local.")
    if device and ray:
        raise Error("Ray gives each replica its GPU. Leave out --device, and choose GPUs with CUDA_VISIBLE_DEVICES.")
    needed = (*_EXTRAS["serve"], *(_EXTRAS["ray"] if ray else ()))
    if missing := [module for module in needed if not find_spec(module)]:
        extra = "ray" if ray else "serve"
        raise Error(f"This needs {missing[0]}. Run: pip install 'llama-export[{extra}]'")

    folder = folder.expanduser().absolute()
    key = read_key(os.environ.get("LLAMA_EXPORT_API_KEY") if api_key is None else api_key)
    settings = Settings(
        name or folder.name, host, port, key, tuple(allow_host or ()), max_queue, share_prefixes, drain_seconds
    )
    manifest = read_manifest(folder)
    if TOKENIZER not in manifest.files:
        raise Error(f"{folder} has no tokenizer, and the API speaks text. Export a checkpoint that has one.")
    max_batch = max_batch or batch_for_many(folder, backend, device)
    template = _read_template(chat_template) if chat_template else None
    loader = partial(
        load,
        folder,
        backend=backend,
        device=device,
        threads=threads,
        max_batch=max_batch,
        chat_template=template,
        draft_head=draft_head,
    )
    if ray:
        from llama_export.backends.selection import rank_processes
        from llama_export.serve import cluster

        ranks = rank_processes(manifest, backend)
        gpu = None if ranks and backend == "torch" else manifest.spec.on_gpu or backend == "torch"
        cluster.serve(loader, settings, ray, replicas, threads, gpu, ranks or 1)
    else:
        from llama_export.serve import local

        local.serve(loader, settings)


def _read_template(path: Path) -> str:
    """A broken one stops the start, and not each call."""
    from llama_export.generation.chat import ChatTemplate
    from llama_export.generation.text_files import read_text

    source = read_text(path.expanduser())
    ChatTemplate(source, {})
    return source
