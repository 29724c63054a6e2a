"""Kernel calls, and their machine code: compiled once by another process, kept in the user's cache, and loaded here.

So a process that runs a model never imports Numba, which would cost it time at each start and memory for good.
"""

import hashlib
import itertools
import json
import os
import struct
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from llama_export.backends.host import default_threads
from llama_export.progress import log
from llama_export.user_cache import cache_path, recall, remember
from llama_ops import cpu_kernels
from llama_ops.cpu_kernels.isa import CHOICE, InstructionSet
from llama_torch.errors import Error

_MOST_COMPILERS = 4
_DIGEST_BYTES = 32

Variant = tuple[
    str, tuple[str | int, ...]
]  # a kernel and its parameters, as `llama_ops.cpu_kernels.compiler` takes them


class BuiltIn(int):
    """A number that is compiled into the kernel, whose branches on it then cost nothing."""


class Call(NamedTuple):
    """A kernel and its arguments. An array of one axis is passed as a pointer, and one of two as rows."""

    kernel: str
    arguments: Sequence[np.ndarray | int | float]

    @property
    def variant(self) -> Variant:
        return self.kernel, tuple(map(_parameter, self.arguments))

    def packed(self) -> bytes:
        return b"".join(map(_packed, self.arguments))


def _parameter(argument: Any) -> str | int:
    if isinstance(argument, np.ndarray):
        return _STORED[argument.dtype.type] + "*" * argument.ndim
    return int(argument) if isinstance(argument, BuiltIn) else "float" if isinstance(argument, float) else "int"


_STORED = {kind: kind.__name__ for kind in (np.float32, np.float16, np.int8, np.int32, np.int64)} | {
    np.uint16: "bfloat16"
}


def _packed(argument: Any) -> bytes:
    if isinstance(argument, np.ndarray):
        return struct.pack(f"{argument.ndim}q", argument.ctypes.data, *argument.strides[:-1])
    return b"" if isinstance(argument, BuiltIn) else struct.pack("d" if isinstance(argument, float) else "q", argument)


_loaded: dict[tuple[InstructionSet, Variant], int] = {}
_loading = threading.Lock()
_library_numbers = itertools.count()


def addresses(isa: InstructionSet, variants: Iterable[Variant]) -> dict[Variant, int]:
    """Where each variant's function is. The code stays loaded until the process ends."""
    wanted = list(dict.fromkeys(variants))
    with _loading:
        paths = {
            variant: cache_path("cpu-kernels", _sources(), llvmlite.__version__, isa.name, variant)
            for variant in wanted
            if (isa, variant) not in _loaded
        }
        objects = {variant: _if_whole(recall(path)) for variant, path in paths.items()}
        if missing := [variant for variant, code in objects.items() if not code]:
            log.info("Compiling CPU kernels for %s. This takes some seconds, and only the first time", isa.name)
            for variant, code in _compile(isa, missing).items():
                objects[variant] = code
                remember(paths[variant], hashlib.sha256(code).digest() + code)
            if not (path := paths[missing[0]]).exists():
                log.warning("Cannot write %s, so every start will compile. Set XDG_CACHE_HOME to keep it.", path.parent)
        for variant, code in objects.items():
            _loaded[isa, variant] = _link(code)
        return {variant: _loaded[isa, variant] for variant in wanted}


@cache
def _sources() -> str:
    files = sorted(Path(cpu_kernels.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _if_whole(entry: bytes) -> bytes:
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else b""


def _compile(isa: InstructionSet, variants: list[Variant]) -> dict[Variant, bytes]:
    count = min(default_threads(), _MOST_COMPILERS, len(variants))
    shares = [sorted(variants, key=str)[first::count] for first in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return {variant: code for share in pool.map(partial(_compile_share, isa), shares) for variant, code in share}


def _compile_share(isa: InstructionSet, variants: list[Variant]) -> Iterable[tuple[Variant, bytes]]:
    # Numba's own optimizer would go over each part again for every function that uses it.
    settings = {CHOICE: isa.name, "NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, "-P", "-m", f"{cpu_kernels.__name__}.compiler"]
    run = subprocess.run(command, input=json.dumps(variants), capture_output=True, text=True, env=inherited | settings)
    if run.returncode:
        log.debug(run.stderr)
        cause = run.stderr.strip().rpartition("\n")[2] or f"its process ended with {run.returncode}"
        raise Error(f"Numba could not compile the CPU kernels ({cause}). Upgrade numba, or use --backend onnxruntime.")
    return zip(variants, map(bytes.fromhex, run.stdout.split()), strict=True)


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps code and constants apart, and aborts if they land over 2 GB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _link(code: bytes) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("kernel")
    library = builder.link(_linker(), f"kernel {next(_library_numbers)}")
    address = library["kernel"]
    library.detach()  # never unloaded
    return address
