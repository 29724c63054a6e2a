"""The `llama-export` command. Each module here imports its heavy libraries only when its command runs."""

import gc
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from llama_export.cli.build import build
from llama_export.cli.export import export
from llama_export.cli.inspect import inspect
from llama_export.cli.package import package
from llama_export.cli.profile import profile
from llama_export.cli.run import run
from llama_export.cli.serve import serve
from llama_export.cli.train_draft import train_draft
from llama_export.cli.verify import verify
from llama_torch.errors import Error

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (export, build, train_draft, package, run, serve, verify, profile, inspect):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"llama-export {version('llama-export')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Export a LLaMA-family checkpoint to ONNX and TensorRT, then run, verify and profile it."""


def main() -> None:
    log = logging.getLogger("llama_export")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that half-written folders are removed
    gc.set_threshold(50_000)  # importing torch and tracing make a million objects, and little garbage
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's large tensors in huge pages: far fewer page faults
    try:
        app()
    except (Error, OSError) as error:
        if os.environ.get("LLAMA_EXPORT_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
