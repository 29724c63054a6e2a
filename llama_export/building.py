"""`build`: giving an artifact a new engine, from its own traced graph and weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from llama_export.artifact.atomic import check_rewritable, link_or_copy, seal, staged
from llama_export.artifact.checksums import checksums
from llama_export.artifact.draft_head import FOLDER, head_manifest, is_heads, with_head_engine
from llama_export.artifact.manifest import ENGINE, MODEL, PROBE, TRACED, WEIGHTS, Manifest, check_files, read_manifest
from llama_export.artifact.probe import read_probe
from llama_export.backends.cuda.driver_version import check_driver
from llama_export.backends.trt.build import build_engine, check_buildable
from llama_export.graph import engine_attention, plugins
from llama_export.graph.lowering import TABLES, lower
from llama_export.graph.rewrite import Table
from llama_export.progress import log
from llama_export.sizing import check_resources
from llama_torch.config import check_context
from llama_torch.errors import Error


def rebuild(
    folder: Path,
    gpus: Sequence[str] = (),
    device: int = 0,
    max_context: int | None = None,
    max_batch: int | None = None,
    cache_access: str | None = None,
) -> None:
    """The folder holds either its earlier artifact or the whole new one, whatever stops the build.

    `cache_access` overrides the choice of `artifact.engine_form`, so that a benchmark can time each.
    """
    before = read_manifest(folder)
    if not before.spec.standard_ops:
        raise Error(
            f"{folder} is a {before.target} artifact, whose graph holds ONNX Runtime's own operators. "
            "Export the model with --target tensorrt."
        )
    context, batch = max_context or before.max_context, max_batch or before.max_batch
    manifest = replace(before, target="tensorrt", max_context=context, max_batch=batch)
    resized = context != before.max_context
    kept = [name for name in before.files if Path(name).name not in (ENGINE, MODEL)]
    _check(folder, before, manifest, kept)
    check_driver(manifest.spec, for_this_machine=not gpus)
    check_buildable(manifest, gpus, device)
    sizes = context, batch, folder, 0 if resized else before.size(WEIGHTS), before.tensor_parallel
    check_resources(manifest.config, manifest.spec, manifest.dtype, manifest.quantized, *sizes)
    attention = partial(engine_attention.cached_attention, access=cache_access)
    standard: Table = {**TABLES["engine"], "CachedAttention": attention}
    table = plugins.lowering_table() if manifest.plugins else standard

    with staged(folder, keep_foreign=True) as staging:
        if read_manifest(folder) != before:  # from here on the lock keeps other writers out
            raise Error(f"{folder} changed as the build began. Build again.")
        places = [place for place, _ in manifest.shares(staging)]
        for place in places:
            place.mkdir(exist_ok=True)
        if resized:
            from llama_export.graph.capacity import write_resized  # it needs PyTorch

            write_resized(folder, before, context, staging)
            kept = [name for name in kept if is_heads(name) or Path(name).name not in (TRACED, WEIGHTS, PROBE)]
        for name in kept:
            (staging / name).parent.mkdir(exist_ok=True)
            link_or_copy((folder / name).resolve(), staging / name)
        for place in places:
            ir.save(lower(ir.load(place / TRACED), table), place / MODEL)
        engine = build_engine(staging, manifest, gpus, device, cache_access)
        if manifest.draft_head:
            ir.save(lower(ir.load(staging / FOLDER / TRACED), TABLES["engine"]), staging / FOLDER / MODEL)
            manifest = with_head_engine(manifest, build_engine(staging / FOLDER, head_manifest(manifest), gpus, device))
        known = {name: before.sha256[name] for name in kept if name in before.sha256}
        seal(staging, replace(manifest, engine=engine), known)
    if not before.spec.has_engine:
        log.info("%s is now a tensorrt artifact, and runs on a GPU", folder)


def _check(folder: Path, before: Manifest, manifest: Manifest, kept: list[str]) -> None:
    check_context(manifest.config, manifest.max_context)
    check_files(folder, before, *kept)
    probe = read_probe(folder, before)
    # Format 1 has no hashes, and the new ones would vouch for any damage.
    if before.quantization and not before.sha256 and list(checksums(folder).values()) != probe.checksums.tolist():
        raise Error(f"The artifact is damaged: {folder / WEIGHTS} has changed since export. Copy or export it again.")
    if manifest.max_context < (least := probe.token_ids.shape[1]):
        raise Error(f"The artifact's self-check runs {least} tokens. Use a --max-context of at least that.")
    check_rewritable(folder)
