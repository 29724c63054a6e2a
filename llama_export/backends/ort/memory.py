"""The memory that holds ONNX Runtime's weights: its own, and in huge pages, without retuning the host's malloc."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np
import onnxruntime as ort

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_BLOCK = 30 << 20  # under the 32 MB from which glibc always maps a block apart from its heap
_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MAPS = Path("/proc/self/maps")
_ONE_LOAD = Lock()


class OwnWeights:
    """ONNX Runtime maps the weights that it does not repack, and so would compute with whatever is copied over their
    file, or crash. On Linux those mappings become copies. Elsewhere it copies the whole file, which is slower.
    """

    def __init__(self, folder: Path, files: list[str], options: ort.SessionOptions) -> None:
        self._names = {bytes((folder / name).resolve()) for name in files}
        self._remaps = bool(_GLIBC) and _MAPS.exists()
        if not self._remaps:
            self._maps = [np.memmap(folder / name, mode="r") for name in files]  # `options` only points at them
            options.add_external_initializers_from_files_in_memory(
                files, self._maps, [len(each) for each in self._maps]
            )

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Open the session in this block."""
        with _ONE_LOAD:
            before = self._mappings()
            yield
            for start, end in self._mappings() - before:
                _replace_by_copy(start, end - start)

    def _mappings(self) -> set[tuple[int, int]]:
        lines = (line.split(maxsplit=5) for line in _MAPS.read_bytes().splitlines()) if self._remaps else ()
        spans = (line[0].split(b"-") for line in lines if line[-1] in self._names and line[1].endswith(b"p"))
        return {(int(start, 16), int(end, 16)) for start, end in spans}


def _replace_by_copy(start: int, size: int) -> None:
    assert _GLIBC
    _GLIBC.mmap.restype = _GLIBC.mremap.restype = ctypes.c_ssize_t
    length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
    copy = _GLIBC.mmap(None, length, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))
    if copy != -1:
        _GLIBC.madvise(ctypes.c_void_p(copy), length, mmap.MADV_HUGEPAGE)
        ctypes.memmove(copy, start, size)
        copy = _GLIBC.mremap(ctypes.c_void_p(copy), length, length, _MREMAP_TO_ADDRESS, ctypes.c_void_p(start))
    if copy == -1:
        raise MemoryError(f"There is no room for {size:,} bytes of weights")


@contextmanager
def huge_page_heap(size: int) -> Iterator[None]:
    """Have the next `size` bytes from malloc come in huge pages, where the C library is glibc.

    ONNX Runtime copies each weight into a block from malloc, and a step reads them all. Huge pages spare it a fault
    when loading, and a TLB miss when decoding, for every 4 kB. So the heap is grown, marked and freed again. `mallopt`
    would be simpler, but it ends glibc's own tuning for the whole process.
    """
    if size < _BLOCK or not (libc := _GLIBC):
        yield
        return
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.free(libc.malloc(_BLOCK + (1 << 20)))  # glibc now takes blocks up to that size from its heap
    *blocks, pin = [libc.malloc(_BLOCK) for _ in range(size // _BLOCK + 2)]  # the last keeps the heap from shrinking
    for block in filter(None, blocks):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), _BLOCK + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        libc.free(block)
    try:
        yield
    finally:
        libc.free(pin)
        trim_heap()


def trim_heap() -> None:
    """Hand the heap's free pages back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
