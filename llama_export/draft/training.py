"""`train-draft`: the artifact answers prompts, a head learns from those answers, and the artifact gets the head."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from llama_export import sizing
from llama_export.artifact.manifest import WEIGHTS, Manifest, read_manifest
from llama_export.artifact.weights import weight_reader
from llama_export.draft.answers import Answers
from llama_export.draft.learner import Learner
from llama_export.draft.network import MOST_DIRECTIONS, head_config
from llama_export.draft.prompts import Prompts, Tokens, read_prompts
from llama_export.draft.trial import Trial, run_trial
from llama_export.draft.writer import add_head, check_addable
from llama_export.generation.llm import LLM
from llama_export.loading import batch_for_many, load
from llama_export.progress import log
from llama_export.targets import BackendChoice
from llama_ops.quantized import dense
from llama_torch.config import Config
from llama_torch.decoder import stored_name
from llama_torch.errors import Error

_MOST_MINUTES = 24 * 60
_MOST_SLOTS = 48
_MOST_BYTES, _HELD_OUT_BYTES = 8 << 30, 64 << 20  # of answers
_MOST_EPOCHS = 8  # more would learn the answers by heart
_TEMPERATURE = 0.7
_TRAINING_COST = 24  # for one token of the answers, as a multiple of running the head on it
_REPORTS = 10  # in each stage


def train_draft(
    *artifacts: str | os.PathLike[str],
    minutes: float = 20,
    prompts: str | os.PathLike[str] | None = None,
    backend: BackendChoice = "auto",
    device: int = 0,
    threads: int | None = None,
) -> list[Trial]:
    """Train a draft head for `minutes`, add it to each artifact, and return what it gains there.

    Several artifacts, such as the int8 and the int4 one, must be of one checkpoint. `prompts` is a file.
    """
    if not (isinstance(minutes, int | float) and 0 < minutes <= _MOST_MINUTES):
        raise Error(f"--minutes must be above 0 and at most {_MOST_MINUTES}, not {minutes!r}.")
    started, seconds = monotonic(), 60 * minutes
    folders = [Path(artifact).expanduser() for artifact in artifacts]
    manifests = _checked_manifests(folders, device)
    given = read_prompts(Path(prompts).expanduser()) if prompts is not None else []
    opener = partial(load, backend=backend, device=device, threads=threads)
    place = _training_place(device)

    def answerer(index: int) -> LLM:
        folder = folders[index]
        llm = opener(folder, max_batch=_slots(folder, manifests[index], backend, device), draft_head=False)
        if not llm.backend.limits.hidden:
            llm.close()
            raise Error(f"{folder} is from an earlier release, and gives no hidden states here. Export it again.")
        return llm

    for later in range(1, len(folders)):  # one that cannot answer would waste the time of those before it
        answerer(later).close()
    model = manifests[0].config
    on_gpu = manifests[0].spec.on_gpu or backend == "torch"
    answering = _answering_share(model, place.type == "cuda" and not on_gpu) * seconds
    answers, held_out, trial_prompts = _gather(answerer, folders, model, given, started, answering)
    if threads:
        torch.set_num_threads(threads)
    try:
        learner = Learner(head_config(model), answers, *_tables(folders[0], manifests[0]), place)
        curve = _train(learner, held_out, started, seconds, place)
        head = learner.head()
    except torch.OutOfMemoryError:
        raise Error("The GPU has too little free memory to train the head. Free some, and try again.") from None
    training = {"minutes": round((monotonic() - started) / 60, 2), "tokens": answers.size, "first_guesses": curve}
    del learner, answers
    torch.cuda.empty_cache()

    for folder, manifest in zip(folders, manifests, strict=True):
        log.info("Adding the head to %s", folder)
        add_head(folder, manifest, head, training, device)
    trials = []
    for folder in folders:
        log.info("Timing %s with and without speculation", folder)
        with opener(folder) as llm:
            trials.append(run_trial(llm, trial_prompts, min(seconds / 20, 30)))
    return trials


def _checked_manifests(folders: Sequence[Path], device: int) -> list[Manifest]:
    """Refuse now whatever would stop the head from being added."""
    if not folders or len({folder.resolve() for folder in folders}) < len(folders):
        raise Error("Name at least one artifact, and each only once.")
    manifests = [read_manifest(folder) for folder in folders]
    for folder, manifest in zip(folders, manifests, strict=True):
        if (manifest.config, manifest.source_sha256) != (manifests[0].config, manifests[0].source_sha256):
            raise Error(f"{folder} and {folders[0]} are of different models. Train a head for each on its own.")
        check_addable(folder, manifest, device)
    return manifests


def _training_place(device: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if device not in range(count := torch.cuda.device_count()):
        raise Error(f"There is no GPU {device} to train on: PyTorch sees {count}. Choose another --device.")
    return torch.device("cuda", device)


def _slots(folder: Path, manifest: Manifest, backend: str, device: int) -> int:
    slot = sizing.cache_bytes(manifest.config, manifest.dtype, manifest.max_context)
    if backend == "torch" and torch.cuda.is_available():
        spare = torch.cuda.mem_get_info(device)[0] - manifest.files[WEIGHTS]
    elif manifest.spec.on_gpu and backend != "torch":
        return batch_for_many(folder, backend, device)
    else:
        spare = sizing.available_ram() - manifest.files[WEIGHTS]
    return min(max(spare // 2 // slot, 1), _MOST_SLOTS)


def _answering_share(model: Config, only_training_on_gpu: bool) -> float:
    """Of the time. Answering and training both take it in proportion to the weights that they multiply."""
    head = head_config(model)
    directions = min(model.hidden_size, MOST_DIRECTIONS)
    training = _TRAINING_COST * (sizing.parameters(replace(head, vocab_size=0)) + head.output_size * directions)
    return 0.9 if only_training_on_gpu else min(max(1 / (1 + training / sizing.parameters(model)), 0.4), 0.9)


def _gather(
    answerer: Callable[[int], LLM],
    folders: Sequence[Path],
    model: Config,
    given: Sequence[tuple[str, Any]],
    started: float,
    seconds: float,
) -> tuple[Answers, Answers, list[Tokens]]:
    """The answers to learn from, and the held-out answers and prompts. Each artifact has an equal share of the time."""
    answers = Answers(model.hidden_size, min(sizing.available_ram() // 4, _MOST_BYTES))
    held_out, prompts = Answers(model.hidden_size, _HELD_OUT_BYTES), None
    reported = 0.0

    def go_on(until: float) -> bool:
        nonlocal reported
        if (passed := monotonic() - started) > reported + max(seconds / _REPORTS, 5):
            log.info(f"  {(reported := passed) / 60:.1f} min: {answers.size:,} tokens in {answers.count:,} answers")
        return passed < until

    for index, folder in enumerate(folders):
        with answerer(index) as llm:
            until = seconds * (index + 1) / len(folders)
            log.info(f"Answering prompts with {folder}, until minute {until / 60:.1f}")
            if not prompts:
                prompts = Prompts(llm, given)
                held_out.record(llm, iter(prompts.held_out), 0, partial(go_on, until / 4))
            answers.record(llm, prompts.for_training(llm), _TEMPERATURE, partial(go_on, until))
    assert prompts
    return answers, held_out, prompts.held_out


def _tables(folder: Path, manifest: Manifest) -> tuple[Tensor, Tensor]:
    """The model's embedding and its output rows."""
    read = weight_reader(folder, manifest)
    names = "embedding.weight", stored_name(manifest.config, "head.logits.weight")
    tables = {name: dense(read(name)).bfloat16() for name in set(names)}
    return tables[names[0]], tables[names[1]]


def _train(
    learner: Learner, held_out: Answers, started: float, seconds: float, place: torch.device
) -> dict[str, float]:
    """Return the share of right first guesses, by the minute."""
    log.info(f"Training on the {'GPU' if place.type == 'cuda' else 'CPU'}, until minute {seconds / 60:.1f}")
    begun, curve, progress, reported = monotonic(), {}, 0.0, 0
    while progress < 1:
        learner.step(progress)
        progress = max((monotonic() - begun) / max(started + seconds - begun, 1e-9), learner.epochs / _MOST_EPOCHS)
        if progress * _REPORTS >= reported + 1:
            reported, minute = math.floor(progress * _REPORTS), f"{(monotonic() - started) / 60:.1f}"
            curve[minute] = round(learner.first_guesses(held_out), 3)
            log.info(f"  {minute} min: it guesses {curve[minute]:.1%} of next tokens in held-out answers")
    return curve
