"""Writing an artifact so that its folder holds either the earlier artifact or the whole new one."""

import ctypes
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from llama_export.artifact import hashes
from llama_export.artifact.manifest import FORMAT_VERSION, MANIFEST, Manifest, parse_manifest
from llama_export.write_errors import cannot_write, writing
from llama_torch.errors import Error

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(folder: Path, keep_foreign: bool = False) -> None:
    """Refuse a destination whose replacement would lose anything but an artifact's own files."""
    cure = "Choose another output folder"
    if not folder.exists():
        return
    if not folder.is_dir():
        raise Error(f"{folder} is a file. {cure}.")
    if os.path.ismount(folder) or folder.samefile(Path.cwd()):
        raise Error(
            f"{folder} is the current folder or a mount point, so it cannot be replaced. Choose a folder inside it."
        )
    if not os.access(folder, os.W_OK):
        raise Error(f"{folder} is read-only, so it is left alone. {cure}, or allow writing to it.")
    if not any(folder.iterdir()):
        return
    try:
        foreign = _foreign(folder)
    except Error:
        raise Error(f"{folder} holds files and is not a llama-export artifact, so it is left alone. {cure}.") from None
    if foreign and not keep_foreign:
        raise Error(
            f"{folder} also holds {', '.join(foreign)}, which an export would delete. {cure}, or move that out."
        )


def check_rewritable(folder: Path) -> None:
    """Refuse an artifact that cannot be changed where it is."""
    if folder.is_mount() or folder.samefile(Path.cwd()):
        raise Error(
            f"This replaces {folder} as a whole, so that it is never half done. "
            "Work from, or mount, the folder above it."
        )
    real = folder.resolve()
    if closed := next((place for place in (real, real.parent) if not os.access(place, os.W_OK)), None):
        raise Error(
            f"This replaces {folder} as a whole, and {closed} is read-only. "
            "Allow writing to that, or copy the artifact to a folder of your own."
        )
    check_replaceable(folder, keep_foreign=True)


def _foreign(folder: Path) -> list[str]:
    """What an artifact's folder holds beside the artifact."""
    files = {MANIFEST, *parse_manifest(folder)[0].files}
    ranks = {name.partition("/")[0] for name in files if "/" in name}
    entries = [*folder.iterdir(), *(entry for rank in ranks for entry in (folder / rank).glob("*"))]
    return sorted({entry.relative_to(folder).as_posix() for entry in entries} - files - ranks)


def seal(folder: Path, manifest: Manifest, known: Mapping[str, str] | None = None) -> None:
    """Write the manifest, listing the files now in `folder`. Until then, nothing takes the folder for an artifact.

    `known` has the SHA-256 of files that were hashed as they were written.
    """
    known, paths = known or {}, {path.relative_to(folder).as_posix(): path for path in _files(folder)}
    paths.pop(MANIFEST, None)
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    digests = {name: known.get(name) or hashes.sha256(path, reread=True) for name, path in paths.items()}
    for name, digest in known.items():
        hashes.remember_sha256(hashes.stamp(folder / name), digest, time.time_ns())
    sealed = replace(manifest, files=sizes, sha256=digests, format_version=FORMAT_VERSION)
    (folder / MANIFEST).write_text(sealed.to_json(), "utf-8")


def _files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _work_folder(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.partial")


def leftover_bytes(destination: Path) -> int:
    """What a killed export left beside `destination`, which the next one deletes first."""
    return sum(path.stat().st_size for path in _files(_work_folder(destination.resolve()) / "new"))


@contextmanager
def staged(destination: Path, keep_foreign: bool = False) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `destination` if the block ends without an exception.

    It gets the owner and permissions of what it replaces. `keep_foreign` carries over what is not the artifact's.
    """
    destination = destination.resolve()
    work = _work_folder(destination)
    new, old = work / "new", work / "old"
    check_replaceable(destination, keep_foreign)
    with writing(destination):
        work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Error(f"Another export is writing {destination}. Wait for it, or choose another output folder.") from None

    def tidy() -> None:
        if old.exists() and not destination.exists():  # stopped between the two renames of `_swap`
            old.rename(destination)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)

    try:
        tidy()
        new.mkdir()
        if destination.exists():  # first, so that a private model is never open to others
            _copy_access(destination, new)
        yield new
        check_replaceable(destination, keep_foreign)
        if destination.exists():
            _take_over(new, destination, keep_foreign)
            _swap(new, destination, old)
        else:
            new.rename(destination)
    except OSError as cause:
        if cause.filename and not Path(cause.filename).resolve().is_relative_to(work):
            raise
        raise cannot_write(destination / Path(cause.filename or _last_written(new)).name, cause) from None
    finally:
        tidy()
        lock.release()
        shutil.rmtree(work, ignore_errors=True)


def _last_written(folder: Path) -> Path:
    """A failed write names no file."""
    return max(_files(folder), key=lambda path: path.stat().st_mtime_ns, default=Path())


def _take_over(new: Path, destination: Path, keep_foreign: bool) -> None:
    """Make `new` ready to be the only copy: on the disk, and with what the user had set up at `destination`."""
    for rank in filter(Path.is_dir, new.iterdir()):
        if (destination / rank.name).is_dir():
            _copy_access(destination / rank.name, rank)
    for path in _files(new):
        with path.open("r+b" if sys.platform == "win32" else "rb") as file:
            os.fsync(file.fileno())
        models = (destination / name for name in (path.relative_to(new), path.name, MANIFEST))
        if earlier := next(filter(Path.exists, models), None):
            _copy_access(earlier, path)
    for name in _foreign(destination) if keep_foreign else ():
        if (path := destination / name).is_symlink():
            (new / name).symlink_to(path.readlink())
        elif path.is_dir():
            shutil.copytree(path, new / name, symlinks=True, copy_function=link_or_copy)
        elif not (new / name).exists():
            link_or_copy(path, new / name)
        else:
            raise Error(f"{path} is not the artifact's, and would be replaced. Move it out.")


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # a file system without hard links
        shutil.copy2(source, destination)


def _copy_access(source: Path, destination: Path) -> None:
    """The owner, as far as this user may give it, the mode and any access control list.

    What is alike already is left, since any change makes the next load hash the file again.
    """
    theirs, ours = source.stat(), destination.stat()
    if (theirs.st_uid, theirs.st_gid) != (ours.st_uid, ours.st_gid):
        with suppress(OSError):
            os.chown(destination, -1, theirs.st_gid)
            os.chown(destination, theirs.st_uid, -1)
    for name in ("system.posix_acl_access", "system.posix_acl_default"):
        with suppress(AttributeError, OSError):  # it has none
            os.setxattr(destination, name, os.getxattr(source, name))
    if theirs.st_mode != destination.stat().st_mode:
        destination.chmod(stat.S_IMODE(theirs.st_mode))


def _swap(new: Path, destination: Path, old: Path) -> None:
    """One atomic exchange on Linux; two renames on systems and file systems without it."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if not exchange or exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(destination), _RENAME_EXCHANGE):
        destination.rename(old)
        new.rename(destination)
