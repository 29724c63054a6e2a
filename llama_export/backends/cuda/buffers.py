"""The binder's blocks on a GPU, and the copies to, from and within them. All of it is allocated once."""

from collections.abc import Iterator

import numpy as np

from llama_export.artifact import contract
from llama_export.artifact.manifest import Manifest
from llama_export.backends.binder import CONSTANTS, ELEMENTS, INPUTS, RESULTS, Binder
from llama_export.backends.cuda.driver import Device
from llama_export.backends.protocol import Floats


class Buffers:
    def __init__(self, manifest: Manifest, binder: Binder, device: Device) -> None:
        """The cache starts as zeros: a masked row that held NaN would still spoil attention."""
        self._manifest, self._binder, self._device = manifest, binder, device
        self._row = manifest.config.head_dim * ELEMENTS[manifest.dtype].itemsize  # bytes, as is the next
        self._head = self._row * manifest.max_context
        self._at = {block: device.zeros(size) for block, size in binder.sizes.items()}
        host = {block: device.pinned(binder.sizes[block]) for block in (CONSTANTS, INPUTS, RESULTS)}
        self._on_host = {block: array.ctypes.data for block, array in host.items()}
        binder.place(host, self._at)
        self.upload(CONSTANTS)
        device.synchronize()

    def upload(self, block: str = INPUTS) -> None:
        self._device.upload(self._at[block], self._on_host[block], self._binder.sizes[block])

    def download(self, span: slice) -> None:
        """Fetch these bytes of the results."""
        start, size = span.start, span.stop - span.start
        self._device.download(self._on_host[RESULTS] + start, self._at[RESULTS] + start, size)

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        """A head at a time: the driver's strided copy may refuse a pitch that it did not choose."""
        for to, origin in zip(self._heads(destination), self._heads(source), strict=True):
            self._device.copy(to, origin, length * self._row)

    def zero_from(self, slot: int, length: int) -> None:
        for head in self._heads(slot):
            self._device.zero(head + length * self._row, self._head - length * self._row)

    def read_slot(self, slot: int, length: int) -> Floats:
        shape = contract.cache_shape(self._manifest.config, 1, self._manifest.max_context)[1:]
        whole, tensors = np.empty(shape, ELEMENTS[self._manifest.dtype]), []
        for address in self._binder.slot_addresses(slot):
            self._device.download(whole.ctypes.data, address, whole.nbytes)
            self._device.synchronize()
            tensors.append(whole[:, :length].astype(np.float32))
        return np.stack(tensors)

    def _heads(self, slot: int) -> Iterator[int]:
        for address in self._binder.slot_addresses(slot):
            yield from range(address, address + self._manifest.config.kv_heads * self._head, self._head)
