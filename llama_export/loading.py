"""From an artifact on disk to a model that generates."""

from contextlib import ExitStack, closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from llama_export.artifact.draft_head import FOLDER, head_manifest, read_vocabulary
from llama_export.artifact.engine_form import USUAL_BATCH, EngineForm
from llama_export.artifact.hub import locate
from llama_export.artifact.manifest import TOKENIZER, WEIGHTS, Manifest, check_files, read_manifest
from llama_export.backends.cuda import driver
from llama_export.backends.host import default_threads
from llama_export.backends.protocol import Backend, Limits
from llama_export.backends.selection import has_kernels, open_backend
from llama_export.generation.draft_head import DraftHead
from llama_export.generation.llm import LLM
from llama_export.generation.tasks import require_task
from llama_export.sizing import artifact_gpu_bytes, available_ram, cache_bytes
from llama_export.targets import BackendChoice
from llama_torch.config import GENERATE
from llama_torch.errors import Error

if TYPE_CHECKING:
    from llama_export.backends.ranks.supervisor import Launch


def load(
    folder: str | PathLike[str],
    *,
    backend: BackendChoice = "auto",
    device: int = 0,
    threads: int | None = None,
    draft: str | PathLike[str] | None = None,
    max_batch: int | None = None,
    chat_template: str | None = None,
    draft_head: bool = True,
    launch: "Launch | None" = None,
) -> LLM:
    """Open an artifact. `draft` is a smaller one with the same tokenizer, which then drafts for speculation.

    `max_batch` requests run at once; by default, as many as the artifact was exported with. `chat_template` is the
    text of a Jinja template, to use in place of the artifact's. `launch` is how a server starts a split model's ranks
    on Ray; without it they are child processes, on the GPUs from `device` on. `draft_head=False` leaves the artifact's
    draft head unused.
    """
    for name, count in (("threads", threads), ("max_batch", max_batch)):
        if count is not None and not (isinstance(count, int) and count > 0):
            raise Error(f"{name} must be a whole number from 1 up, not {count!r}.")
    if not (isinstance(device, int) and device >= 0):
        raise Error(f"device must be a GPU's number, from 0 up, not {device!r}. A cpu artifact needs none.")
    folder = locate(folder)
    manifest = read_manifest(folder)
    tokenizer = read_tokenizer(folder, manifest)
    if manifest.config.task != GENERATE:  # short texts are quick only if they share a pass
        max_batch = max_batch or batch_for_many(folder, backend, device)
    sized = _with_slots(folder, manifest, max_batch or manifest.max_batch, backend)
    with ExitStack() as on_failure:
        drafter: Backend | DraftHead | None = None
        if draft is not None:
            small = read_manifest(draft := locate(draft))
            require_task(manifest, GENERATE, "Using a draft")
            require_task(small, GENERATE, f"Drafting with {draft}")
            if small.tensor_parallel > 1:
                raise Error(f"{draft} is split, which would slow a draft. Export it without --tensor-parallel.")
            if _vocabulary(read_tokenizer(draft, small), small) != _vocabulary(tokenizer, manifest):
                raise Error(f"{draft} cannot draft for {folder}: their tokenizers differ. Use a model of its family.")
            small = replace(small, max_batch=min(sized.max_batch, _most_slots(small) or sized.max_batch))
            drafter = open_backend(draft, small, backend, device, threads)
            on_failure.callback(drafter.close)
        opened = open_backend(folder, sized, backend, device, threads, launch=launch)
        on_failure.callback(opened.close)
        if manifest.draft_head and draft_head and draft is None and opened.limits.hidden:
            drafter = _open_head(folder, manifest, opened.limits, backend, device, threads)
            on_failure.callback(drafter.backend.close)
        llm = LLM(opened, manifest, tokenizer, drafter, chat_template)
        on_failure.pop_all()
    return llm


def _open_head(
    folder: Path, manifest: Manifest, limits: Limits, backend: str, device: int, threads: int | None
) -> DraftHead:
    """It needs no self-check, since the model checks every guess. On our kernels a second thread gains it 5%."""
    head = replace(head_manifest(manifest), max_batch=limits.max_batch if limits.mixed else 1)
    vocabulary = read_vocabulary(folder, manifest)
    if backend != "torch":  # whose threads are the whole process's
        threads = min(threads or default_threads(), 2) if backend == "auto" and has_kernels(head) else 1
    opened = open_backend(folder / FOLDER, head, backend, device, threads, self_check=False)
    return DraftHead(opened, vocabulary, manifest.config.hidden_size)


def batch_for_many(folder: Path, backend: str, device: int = 0) -> int:
    """The `max_batch` for a server or a file of prompts, where the user names none.

    It is the artifact's own if that is above 1. Otherwise it is as many as fit, full, in half of the memory that the
    model leaves free, and as its engine takes.
    """
    manifest = read_manifest(folder.expanduser())
    if manifest.max_batch > 1 or backend == "torch":
        return manifest.max_batch
    slot = cache_bytes(manifest.rank(0).config, manifest.dtype, manifest.max_context)
    if manifest.spec.on_gpu:
        spare = _free_gpu_memory(device) - sum(artifact_gpu_bytes(manifest).values()) + slot
    else:
        spare = (available_ram() - manifest.size(WEIGHTS)) // manifest.tensor_parallel
    return min(max(spare // 2 // slot, 1), USUAL_BATCH, _most_slots(manifest) or USUAL_BATCH)


def _free_gpu_memory(device: int) -> int:
    try:
        with closing(driver.Device(driver.find_gpu(device))) as gpu:
            return gpu.free_memory()
    except driver.NoGpu:  # loading says so
        return 0


def _most_slots(manifest: Manifest) -> int | None:
    return EngineForm.recorded(manifest.engine, manifest.max_batch).max_batch if manifest.engine else None


def _with_slots(folder: Path, manifest: Manifest, slots: int, backend: str) -> Manifest:
    if (most := _most_slots(manifest)) and slots > most and backend != "torch":
        raise Error(
            f"The engine in {folder} was built for a batch of at most {most}. "
            f"Ask for no more, or run `llama-export build {folder} --max-batch {slots}`."
        )
    return replace(manifest, max_batch=slots)


def read_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer | None:
    if TOKENIZER not in manifest.files:
        return None
    check_files(folder, manifest, TOKENIZER)
    try:
        return Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as cause:  # the library raises nothing narrower
        raise Error(f"{folder / TOKENIZER} cannot be read ({cause}). Export the model again.") from None


def _vocabulary(tokenizer: Tokenizer | None, manifest: Manifest) -> dict[str, int] | int:
    return tokenizer.get_vocab() if tokenizer else manifest.config.vocab_size
