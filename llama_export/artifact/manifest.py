"""manifest.json: what an artifact is, where it came from and which files it holds."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from llama_export.artifact.hashes import sha256
from llama_export.artifact.text import Text
from llama_export.targets import TARGETS, Target
from llama_torch.config import Config
from llama_torch.errors import Error

FORMAT = "llama-export"
FORMAT_VERSION = 3

MANIFEST = "manifest.json"
TRACED = "traced.onnx"
MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
ENGINE = "model.engine"
TOKENIZER = "tokenizer.json"
PROBE = "probe.safetensors"
DRAFT = "draft"  # the folder of a draft head

_OWN_HASH = "manifest_sha256"
_SUBFOLDER = rf"rank\d+|{DRAFT}"

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # as NumPy and PyTorch name them


def rank_path(rank: int, name: str = "") -> str:
    """A split artifact has graphs, weights and an engine in a folder for each rank."""
    return f"rank{rank}/{name}"


def artifact_folder(folder: Path) -> Path:
    """The one to name in a command, where `folder` may be a rank's or the draft head's."""
    is_inner = re.fullmatch(_SUBFOLDER, folder.name) and not (folder / MANIFEST).exists()
    return folder.parent if is_inner else folder


@dataclass(frozen=True)
class Manifest:
    source: dict[str, str | None]  # keywords of `open_checkpoint`
    config: Config
    target: str
    dtype: str
    max_context: int
    max_batch: int
    text: Text
    quantization: dict[str, Any] | None = None
    plugins: bool = False
    tensor_parallel: int = 1  # the number of ranks; `config` is the whole model's
    hidden_output: bool = False  # whether the graph gives hidden states; those of formats 1 and 2 do not
    engine: dict[str, Any] | None = None  # the library, version and GPUs that the engine was built with and for
    draft_head: dict[str, Any] | None = None  # its config, quantization, engine and training; see `draft_head.py`
    versions: dict[str, str] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)  # each file's size in bytes
    # Format 1 has no hashes.
    sha256: dict[str, str] = field(default_factory=dict)  # of each of `files`
    source_sha256: dict[str, dict[str, str]] = field(default_factory=dict)  # of the "checkpoint" and "adapter" files
    format_version: int = FORMAT_VERSION

    @property
    def spec(self) -> Target:
        """Its target's row of the table."""
        return TARGETS[self.target]

    @property
    def quantized(self) -> str | None:
        return self.quantization["format"] if self.quantization else None

    @property
    def precision(self) -> str:
        return self.quantized or self.dtype

    def rank(self, index: int) -> Self:
        """One rank's folder, described as an artifact of a smaller model. An unsplit artifact is its own rank 0."""
        if self.tensor_parallel == 1:
            return self

        def own(by_name: dict[str, Any]) -> dict[str, Any]:
            prefix = rank_path(index)
            return {name.removeprefix(prefix): each for name, each in by_name.items() if name.startswith(prefix)}

        config = self.config.split(self.tensor_parallel)
        return replace(self, config=config, tensor_parallel=1, files=own(self.files), sha256=own(self.sha256))

    def shares(self, folder: Path) -> list[tuple[Path, Self]]:
        """Each rank's folder and manifest."""
        return [(folder / path, self.rank(index)) for index, path in enumerate(self.paths(""))]

    def paths(self, name: str) -> list[str]:
        """Where each rank has a file, as `files` names it."""
        ranks = self.tensor_parallel
        return [rank_path(index, name) for index in range(ranks)] if ranks > 1 else [name]

    def size(self, name: str) -> int:
        """The bytes of that file, over all ranks."""
        return sum(self.files[path] for path in self.paths(name))

    def to_dict(self) -> dict[str, Any]:
        fields = {"format": FORMAT, "format_version": self.format_version, **asdict(self)}
        if self.format_version == 1:
            return {key: value for key, value in fields.items() if not key.endswith("sha256")}
        return fields | {_OWN_HASH: _own_hash(json.loads(json.dumps(fields)))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


def _own_hash(fields: dict[str, Any]) -> str:
    """Of the values and not of the bytes, which Git or an editor may change harmlessly."""
    others = {key: value for key, value in fields.items() if key != _OWN_HASH}
    return hashlib.sha256(json.dumps(others, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    manifest, intact = parse_manifest(folder)
    if not intact:
        raise Error(f"The artifact is damaged: {folder / MANIFEST} has changed since export. {cure_for(folder)}.")
    return manifest


def parse_manifest(folder: Path) -> tuple[Manifest, bool]:
    """The manifest as it stands, and whether that is as it was written."""
    try:
        saved = json.loads((folder / MANIFEST).read_bytes())
        fields = {key: value for key, value in saved.items() if key not in ("format", _OWN_HASH)}
        if saved["format"] != FORMAT:
            raise ValueError("its format is another program's")
        if (version := saved["format_version"]) > FORMAT_VERSION:
            raise Error(f"{folder} has artifact format {version}, from a newer llama-export. Upgrade llama-export.")
        if fields["target"] not in TARGETS:
            raise ValueError(f"there is no target {fields['target']}")
        for name in fields.get("files", {}):
            if name.lower() == MANIFEST or not re.fullmatch(rf"(({_SUBFOLDER})/)?\w[\w.-]*", name):
                raise ValueError(f"{name} is no name for one of an artifact's files")
        if type(ranks := fields.get("tensor_parallel", 1)) is not int or not 0 < ranks <= fields["config"]["heads"]:
            raise ValueError(f"the model cannot have {ranks} ranks")
        fields |= {"config": Config.from_dict(fields["config"]), "text": Text.from_dict(fields["text"])}
        return Manifest(**fields), version == 1 or saved.get(_OWN_HASH) == _own_hash(saved)
    except (FileNotFoundError, NotADirectoryError):
        raise Error(
            f"{folder} is not an artifact: it has no {MANIFEST}. Make one with `llama-export export MODEL -o DIR`."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as cause:
        raise Error(
            f"{folder / MANIFEST} is not a llama-export manifest ({cause!r}). Export the model again."
        ) from None


def check_files(folder: Path, manifest: Manifest, *names: str) -> None:
    """Refuse a named file that is not as export wrote it. A file that has not been touched is not read again."""
    for name in names:
        if found := damage(folder, manifest, name):
            raise Error(f"The artifact is damaged: {folder / name} {found}. {cure_for(folder, name)}.")


def damage(folder: Path, manifest: Manifest, name: str, reread: bool = False) -> str | None:
    """What is wrong with one file, as the rest of a sentence."""
    if not (path := folder / name).is_file() or name not in manifest.files:
        return "is missing"
    if (size := path.stat().st_size) != manifest.files[name]:
        return f"has {size:,} bytes, not {manifest.files[name]:,}"
    if name in manifest.sha256 and sha256(path, reread) != manifest.sha256[name]:
        return "has changed since export"
    return None


def cure_for(folder: Path, name: str = MANIFEST) -> str:
    if Path(name).name == ENGINE:
        return f"Rebuild it with `llama-export build {artifact_folder(folder)}`"
    place = (folder / name).parent
    if place.name == DRAFT and artifact_folder(place) != place:
        return f"Copy it again, or train a new draft head with `llama-export train-draft {place.parent}`"
    return "Copy or export it again"
