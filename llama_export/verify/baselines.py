"""Which models an artifact is compared with, given what can be found of its checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from llama_export.artifact.hashes import sha256
from llama_export.artifact.hub import is_downloaded
from llama_export.artifact.manifest import Manifest
from llama_export.verify import reference
from llama_export.verify.reference import Eager
from llama_torch.checkpoint import Checkpoint, open_checkpoint
from llama_torch.checkpoint.adapter import Adapter
from llama_torch.errors import Error

Source = Mapping[str, str | None]  # keywords of `open_checkpoint`

_SHAPE = ("task", "labels", "vocab_size", "hidden_size", "ffn_size", "layers", "heads", "kv_heads", "head_dim")


@dataclass(frozen=True)
class Baselines:
    """What narrow weights cost would hide a fault in the arithmetic, so each of the two has its own baseline."""

    checkpoint: Checkpoint | None
    stored: Eager  # on the artifact's own weights
    original: Eager | None  # on the checkpoint's
    same_weights: Eager  # from which only arithmetic may differ; it is `original` itself where export lost nothing
    notes: list[str]


def source_of(manifest: Manifest, checkpoint: str | None, lora: str | None) -> Source:
    """What it was exported from, at any new places that the user names."""
    source = dict(manifest.source) | ({"lora": str(lora)} if lora else {})
    if checkpoint and str(checkpoint) != source["model"]:
        source |= {"model": str(checkpoint), "revision": None}
    return source


def open_baselines(folder: Path, manifest: Manifest, source: Source, required: bool, given: Source) -> Baselines:
    """`given` is the part of `source` that the user named."""
    stored = reference.from_artifact(folder, manifest)
    try:
        if is_downloaded(folder):
            _require_named(source, given)
        checkpoint = _open(source, manifest)
    except Error as cause:
        if required:
            raise
        return Baselines(None, stored, None, stored, [f"The checkpoint was NOT compared, nor its tokenizer. {cause}"])
    original = Eager("the checkpoint", checkpoint.config, checkpoint.read)
    if manifest.quantization:
        same_weights = stored
    else:
        same_weights = original if manifest.dtype == "fp32" else original.rounded_like(manifest)
    return Baselines(checkpoint, stored, original, same_weights, [])


def changed_sources(manifest: Manifest, checkpoint: Checkpoint) -> Iterator[str]:
    """Other bytes may hold the same model, as after resharding, so these explain a failure and do not make one."""
    for kind, then in manifest.source_sha256.items():
        now = checkpoint.files.get(kind, {})
        if changed := [name for name, digest in then.items() if name not in now or sha256(now[name]) != digest]:
            yield f"These files of the {kind} are not the ones that were exported: {', '.join(changed)}."


def _require_named(source: Source, given: Source) -> None:
    """A stranger's manifest may name any folder on this machine, or any repository."""
    for key, option in (("model", "--checkpoint"), ("lora", "--lora")):
        if source[key] and not given[key]:
            raise Error(f"This download says that it came from {source[key]!r}. To open that, name it with {option}.")


def _open(source: Source, manifest: Manifest) -> Checkpoint:
    try:
        checkpoint = open_checkpoint(**source)  # type: ignore[arg-type]
        for name in _SHAPE:
            if (theirs := getattr(checkpoint.config, name)) != (ours := getattr(manifest.config, name)):
                raise Error(f"{source['model']} is another model: its {name} is {theirs}, and the artifact's {ours}.")
    except Error as cause:
        raise Error(" ".join(_missing(source)) or f"{cause} Name the right one with --checkpoint.") from None
    return checkpoint


def _missing(source: Source) -> Iterator[str]:
    """For the checkpoint and for the adapter, if it does not open by itself: why, and the option that names it."""
    try:
        open_checkpoint(str(source["model"]), source["revision"])
    except Error as cause:
        yield f"{cause} If the checkpoint has moved, give its place with --checkpoint."
    try:
        if source["lora"]:
            Adapter.named(source["lora"]).modules()
    except (Error, OSError) as cause:
        yield f"{cause} If the adapter has moved, give its place with --lora."
