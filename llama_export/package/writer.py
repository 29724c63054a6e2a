"""`package`: an artifact becomes a folder for other runtimes."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from llama_export.artifact.atomic import staged
from llama_export.artifact.checksums import checksums
from llama_export.artifact.hub import locate
from llama_export.artifact.manifest import TOKENIZER, TRACED, WEIGHTS, check_files, cure_for, read_manifest
from llama_export.artifact.probe import read_probe
from llama_export.generation.tasks import require_task
from llama_export.loading import read_tokenizer
from llama_export.package.card import model_card
from llama_export.package.configs import config_files
from llama_export.package.graph import DATA, GRAPH, packaged_graph
from llama_export.package.probe import replay_padded
from llama_export.package.runtimes import NAMES, Runtime, check_runtimes, ignored_defaults
from llama_export.progress import log
from llama_torch.config import GENERATE
from llama_torch.errors import Error


def package(artifact: str | os.PathLike[str], output: str | os.PathLike[str], runtimes: Sequence[Runtime] = ()) -> Path:
    """Write a `cpu` or `cuda` artifact to `output`, a new or empty folder, and return that folder.

    It loads in each of `runtimes`: by default ONNX Runtime GenAI, optimum and transformers.js. Nothing is written
    unless the result passes the artifact's probe.
    """
    source, folder = locate(artifact), Path(output).expanduser()
    runtimes = list(dict.fromkeys(runtimes or NAMES))
    if folder.is_dir() and any(folder.iterdir()):
        raise Error(f"{folder} holds files, so it is left alone. Choose a new or empty folder, or delete it first.")
    manifest = read_manifest(source)
    require_task(manifest, GENERATE, "package")
    tokenizer = read_tokenizer(source, manifest)
    check_runtimes(runtimes, manifest, tokenizer)
    check_files(source, manifest, TRACED, WEIGHTS)
    probe = read_probe(source, manifest)
    # Format 1 has no hashes, and rounded activations could hide its damage from the probe.
    if manifest.quantization and not manifest.sha256 and list(checksums(source).values()) != probe.checksums.tolist():
        raise Error(f"The artifact is damaged: {source / WEIGHTS} has changed since export. {cure_for(source)}.")

    with staged(folder) as staging:
        log.info("Writing the graph and its weights")
        (staging / GRAPH).parent.mkdir()
        shutil.copyfile(source / WEIGHTS, staging / DATA)
        ir.save(packaged_graph(source, manifest.config), staging / GRAPH)
        if tokenizer:
            shutil.copyfile(source / TOKENIZER, staging / TOKENIZER)
        check_files(source, manifest, TRACED, WEIGHTS)  # a copy over them may have begun meanwhile
        for name, text in config_files(manifest, tokenizer, runtimes).items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text, "utf-8")

        log.info("Replaying the probe")
        replay = replay_padded(staging, manifest, probe)
        if not replay.passed:
            raise Error(
                f"The package gives wrong results, so it was not written: in {replay.worst_phase} it is "
                f"{replay.divergence:.2g} nats from the eager model, and rounding explains {replay.tolerance:.2g}. "
                f"Run `llama-export verify {source}` to find where."
            )
        (staging / "README.md").write_text(model_card(manifest, runtimes, replay), "utf-8")
    log.info(f"It is {replay.divergence:.2g} nats from the eager model, and up to {replay.tolerance:.2g} passes")
    if manifest.draft_head:
        log.info("The package has no draft head, which those runtimes could not use")
    for sentence in ignored_defaults(runtimes, manifest):
        log.warning(sentence)
    return folder
