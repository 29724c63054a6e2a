"""`llama-export train-draft`."""

from pathlib import Path
from typing import Annotated

import typer

from llama_export.cli.options import BackendName, Device, Threads


def train_draft(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="An artifact's folder. Several of one checkpoint share one training."),
    ],
    minutes: Annotated[float, typer.Option(help="The time for answering prompts and training. More is better.")] = 20,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Prompts like your users', as lines of text, JSON or CSV.",
            show_default="built-in ones",
        ),
    ] = None,
    backend: BackendName = "auto",
    device: Device = 0,
    threads: Threads = None,
) -> None:
    """Train a draft head on an artifact's own answers, and add it. Generation gets faster, with the same output."""
    from llama_export.draft.training import train_draft

    trials = train_draft(*folders, minutes=minutes, prompts=prompts, backend=backend, device=device, threads=threads)
    for folder, trial in zip(folders, trials, strict=True):
        print(f"{folder} has a draft head. On {trial.prompts} prompts that it was not trained on, {trial}.")
