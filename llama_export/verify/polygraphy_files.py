"""One prefill's inputs and the eager model's results for it, as files that Polygraphy loads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from llama_export.artifact import contract
from llama_export.artifact.manifest import Manifest
from llama_export.verify.texts import Tokens
from llama_torch.config import EMBED
from llama_torch.errors import Error

INPUTS, OUTPUTS = "inputs.json", "outputs.json"


def check_tensor_folder(place: Path, artifact: Path) -> None:
    if place.resolve().is_relative_to(artifact.resolve()):
        raise Error(f"{place} is in the artifact, which verify leaves as it is. Save the tensors elsewhere.")
    if place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise Error(f"{place} is already in use. Name a new or empty folder for the tensors.")


def save_tensors(
    place: Path, manifest: Manifest, tokens: Tokens, results: Mapping[str, Tensor], caches: Sequence[Tensor]
) -> None:
    """Every output of the graph is there, since Polygraphy pairs one that it cannot find with another by position."""
    from polygraphy.comparator import RunResults
    from polygraphy.json import save_json
    from polygraphy.logger import G_LOGGER

    *inner, logits = results
    inputs = contract.step_inputs(tokens, range(len(tokens)))
    outputs = {contract.LOGITS: results[logits].numpy(), contract.NEXT_TOKENS: results[logits].argmax(-1).numpy()}
    if manifest.config.task == EMBED:  # its last op is the norm
        outputs = {contract.HIDDEN: results[logits].numpy()}
    elif manifest.hidden_output:
        outputs[contract.HIDDEN] = results[inner[-1]].numpy()
    shape = contract.cache_shape(manifest.config, 1, manifest.max_context)
    empty = np.zeros(shape, np.float16 if manifest.dtype == "fp16" else np.float32)
    for (before, after), written in zip(contract.cache_names(manifest.config), caches, strict=True):
        inputs[before], outputs[after] = empty, empty.copy()
        outputs[after][:, :, : len(tokens)] = written.numpy()
    outputs |= {f"{op}:0": results[op].numpy() for op in inner}
    run = RunResults()
    run.add([outputs], runner_name="eager")
    place.mkdir(parents=True, exist_ok=True)
    with G_LOGGER.verbosity(G_LOGGER.ERROR):
        save_json([inputs], str(place / INPUTS))
        run.save(str(place / OUTPUTS))
