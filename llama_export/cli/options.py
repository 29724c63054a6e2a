"""Arguments that several commands share, and the console on which progress goes."""

from pathlib import Path
from typing import Annotated

import typer

from llama_export.targets import BackendChoice


def _locate(artifact: Path) -> Path:
    from llama_export.artifact.hub import locate

    return locate(artifact)


Artifact = Annotated[
    Path, typer.Argument(metavar="DIR", callback=_locate, help="An artifact's folder, or its Hugging Face id.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
BackendName = Annotated[
    BackendChoice,
    typer.Option(
        "--backend",
        help="auto is the artifact's own runtime, which for the cpu target is our compiled kernels; "
        "torch runs its weights on Triton kernels.",
    ),
]
MaxBatch = Annotated[
    int | None, typer.Option(min=1, help="Requests that run at once.", show_default="the artifact's, or up to 8")
]
ChatTemplateFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A Jinja chat template.", show_default="the artifact's")
]
UseDraftHead = Annotated[bool, typer.Option(help="Use the artifact's draft head, if it has one.")]
Device = Annotated[int, typer.Option(min=0, help="Which GPU to use.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads.", show_default="one for each core")]
