"""The NCCL communicator that a split engine's collectives run on. The declarations follow nccl.h.

It must outlive every execution context, so it is never destroyed: it ends with its rank's process.
"""

import ctypes
from functools import cache
from typing import Any

from llama_torch.errors import Error


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


@cache
def library() -> ctypes.CDLL:
    """Once it is loaded, TensorRT finds it too, by its name alone."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        nccl = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path or "libnccl.so.2")
    except (DynamicLibNotFoundError, OSError):
        raise Error("A split engine needs NCCL, which is not installed. Run: pip install nvidia-nccl-cu13") from None
    nccl.ncclGetUniqueId.argtypes = [ctypes.POINTER(_UniqueId)]
    nccl.ncclCommInitRank.argtypes = [ctypes.POINTER(ctypes.c_void_p), ctypes.c_int, _UniqueId, ctypes.c_int]
    nccl.ncclGetErrorString.argtypes, nccl.ncclGetErrorString.restype = [ctypes.c_int], ctypes.c_char_p
    return nccl


def _check(status: int) -> None:
    if status:
        reason = library().ncclGetErrorString(status).decode()
        raise Error(f"NCCL failed: {reason}. Set NCCL_DEBUG=WARN to see its own account.")


def unique_id() -> bytes:
    """For one rank to make and all to be given. That rank then listens for the others."""
    _check(library().ncclGetUniqueId(made := _UniqueId()))
    return bytes(made)


def communicator(group: bytes, ranks: int, rank: int) -> Any:
    """Join on the current GPU, once every rank has come. The result is the capsule that `set_communicator` takes."""
    _check(library().ncclCommInitRank(handle := ctypes.c_void_p(), ranks, _UniqueId.from_buffer_copy(group), rank))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(handle, b"ncclComm_t", None)
