"""Where a checkpoint's files are: a folder, or one commit of a Hugging Face repository fetched file by file."""

import glob
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import constants, errors, snapshot_download
from huggingface_hub.utils import tqdm

from llama_torch.checkpoint.fields import Fields
from llama_torch.errors import Error

CONFIG, PARAMS, ADAPTER_CONFIG = "config.json", "params.json", "adapter_config.json"

# A timeout of years stands for no limit, but the hub's HTTP client overflows past 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


@dataclass(frozen=True)
class Folder:
    path: Path
    repository: str | None = None  # if `path` is a snapshot in the hub's cache
    used: dict[str, Path] = field(default_factory=dict, compare=False)  # each file that was asked for and is there

    def __str__(self) -> str:
        return self.repository or str(self.path)

    @property
    def commit(self) -> str | None:
        return self.path.name if self.repository else None

    def find(self, name: str, large: bool = False) -> Path | None:
        self.fetch([name], large)
        return self.path / name if (self.path / name).is_file() else None

    def fields(self, name: str) -> Fields:
        """A JSON file's object; an empty one if there is no such file."""
        path = self.find(name)
        return Fields.read(path) if path else Fields({}, str(self.path / name))

    def fetch(self, names: list[str], large: bool = False) -> None:
        """Download those of the named files that the repository has, with a progress bar if they are `large`."""
        for name in names:
            if (parts := PureWindowsPath(name)).anchor or ".." in parts.parts:  # it knows both kinds of slash
                raise Error(f"{self} names the file {name}, outside its folder. A checkpoint must hold its own files.")
        missing = [glob.escape(name) for name in names if not (self.path / name).is_file()]
        if missing and self.repository:
            present = [name for name in (CONFIG, PARAMS, ADAPTER_CONFIG) if (self.path / name).is_file()]
            download(self.repository, self.commit, missing + present, large)  # the client warns if nothing matches
        self.used.update({name: self.path / name for name in names if (self.path / name).is_file()})


def open_folder(model: str, revision: str | None = None) -> Folder:
    """Of a repository, only the config is downloaded."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if revision:
            raise Error(f"{model} is a folder, and only a Hugging Face id has revisions. Leave out the revision.")
        return Folder(path.resolve())
    if path.is_file():
        raise Error(
            f"{model} is a file. Name the folder of a Hugging Face or Meta checkpoint, such as {path.resolve().parent}."
        )
    return Folder(download(model, revision, [CONFIG, ADAPTER_CONFIG], large=False), model)


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def download(repository: str, revision: str | None, patterns: list[str], large: bool) -> Path:
    try:
        progress = None if large else _NoProgress
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=progress))
    except Exception as cause:  # the client's own errors, and those of whichever HTTP library it stands on
        raise Error(_explain(cause, repository, revision)) from None


def _explain(error: Exception, model: str, revision: str | None) -> str:
    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, errors.HFValidationError):
        return f"There is no folder '{model}', and it is not a Hugging Face id (owner/name). Check its spelling."
    if isinstance(cause, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then {sign_in}."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{model} has no revision '{revision}'. Name one of its branches, tags or commits."
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        return (
            f"'{model}' is neither a folder nor a Hugging Face model that you can read. Check its spelling; "
            f"if it is private, {sign_in}."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return (
            f"'{model}' is neither a folder nor whole in the Hugging Face cache, and HF_HUB_OFFLINE is set. "
            "Check its spelling, or unset that to download it."
        )
    detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return f"'{model}' is not a folder, and downloading it failed ({detail}). Check its spelling and the connection."
