"""Artifacts on Hugging Face. One is fetched into the hub's cache, checked, and linked into a folder of our own."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from llama_export.artifact.atomic import link_or_copy
from llama_export.artifact.draft_head import FOLDER, with_head_engine
from llama_export.artifact.manifest import (
    ENGINE,
    MANIFEST,
    MODEL,
    TRACED,
    WEIGHTS,
    check_files,
    rank_path,
    read_manifest,
)
from llama_export.user_cache import cache_folder
from llama_export.write_errors import writing
from llama_torch.errors import Error

_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


def locate(artifact: str | os.PathLike[str]) -> Path:
    """The folder of an artifact that is named by its path, its Hugging Face id, or id@revision."""
    if not (named := _as_id(artifact)):
        return Path(artifact).expanduser()
    repository = named["repository"]
    snapshot = _download(repository, named["revision"], [MANIFEST])
    if not (snapshot / MANIFEST).is_file():
        raise Error(
            f"{repository} is not an artifact: it has no {MANIFEST}. "
            f"If it is a checkpoint, make one with `llama-export export {repository} -o DIR`."
        )
    folder = _downloads() / named["owner"] / snapshot.name / Path(repository).name
    if not folder.exists():
        _install(repository, snapshot, folder)
    return folder


def preview(artifact: str, revision: str | None) -> Path | None:
    """A folder with the manifest and the graph of an artifact on Hugging Face. None if this names no such thing."""
    with suppress(Error):  # it is then opened as a checkpoint, which says what is wrong
        if named := _as_id(artifact):
            snapshot = _download(named["repository"], named["revision"] or revision, [MANIFEST, "config.json"])
            if (snapshot / MANIFEST).is_file() and not (snapshot / "config.json").exists():
                return _download(named["repository"], snapshot.name, [MODEL, rank_path(0, MODEL)])
    return None


def is_downloaded(folder: Path) -> bool:
    return folder.resolve().is_relative_to(_downloads().resolve())


def _downloads() -> Path:
    return cache_folder() / "hub"


def _as_id(artifact: str | os.PathLike[str]) -> re.Match[str] | None:
    """A mistyped artifacts/smol must not fetch a stranger's model, so no owner is that or a folder that exists."""
    named = _ID.fullmatch(artifact if isinstance(artifact, str) else Path(artifact).as_posix())
    return named if named and named["owner"] != "artifacts" and not Path(named["owner"]).exists() else None


def _download(repository: str, revision: str | None, names: list[str]) -> Path:
    from llama_torch.checkpoint.folder import download

    return download(repository, revision, names, large=any(name.endswith(WEIGHTS) for name in names))


def _install(repository: str, snapshot: Path, folder: Path) -> None:
    """An engine is a program, which TensorRT runs unchecked. So it stays behind, and `build` makes another."""
    manifest = read_manifest(snapshot)
    files = {name: size for name, size in manifest.files.items() if Path(name).name != ENGINE}
    hashes = {name: digest for name, digest in manifest.sha256.items() if name in files}
    manifest = with_head_engine(replace(manifest, engine=None, files=files, sha256=hashes), None)
    _download(repository, snapshot.name, list(files))
    graphs = [*manifest.paths(MODEL), *manifest.paths(TRACED)]
    graphs += [f"{FOLDER}/{name}" for name in (MODEL, TRACED) if manifest.draft_head]
    check_files(snapshot, manifest, *graphs, *files)
    for name in graphs:
        if outside := _data_files(snapshot / name) - {WEIGHTS}:
            raise Error(f"{name} of {repository} reads {min(outside)!r}, which is not its weights, so it is refused.")
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as work:
            (new := Path(work, "new")).mkdir()
            for name in files:
                (new / name).parent.mkdir(exist_ok=True)
                link_or_copy((snapshot / name).resolve(), new / name)
            (new / MANIFEST).write_text(manifest.to_json(), "utf-8")
            try:
                new.rename(folder)
            except OSError:
                if not folder.exists():  # else another process was first
                    raise


def _data_files(graph: Path) -> set[str]:
    """Every file that a tensor names, be it a weight, an attribute or part of a function."""
    import onnx
    from google.protobuf.message import DecodeError, Message

    def named(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from named(child)

    try:
        return set(named(onnx.ModelProto.FromString(graph.read_bytes())))
    except DecodeError:
        raise Error(f"The artifact is damaged: {graph} is not an ONNX graph. Export and upload it again.") from None
