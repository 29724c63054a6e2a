"""The CRC-32 of each stored tensor. A file's hash tells that it is damaged; these tell where."""

import zlib
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from llama_export.artifact.manifest import TRACED, WEIGHTS, Manifest


def checksums(folder: Path) -> dict[str, int]:
    """By name, in the file's order."""
    tensors = (value.const_value for value in ir.load(folder / TRACED).graph.initializers.values())
    places = sorted((t.offset or 0, t.nbytes, str(t.name)) for t in tensors if isinstance(t, ir.ExternalTensor))
    with (folder / WEIGHTS).open("rb") as file:
        sums = {}
        for offset, size, name in places:
            file.seek(offset)
            sums[name] = zlib.crc32(file.read(size))
    return sums


def probe_checksums(folder: Path, manifest: Manifest) -> NDArray[np.uint32]:
    """As the probe keeps them: each rank's in turn."""
    return np.array([each for place, _ in manifest.shares(folder) for each in checksums(place).values()], np.uint32)
