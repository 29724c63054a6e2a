"""The step protocol on a GPU: one copy in, the model, one copy out, one wait. A runner supplies the model."""

from abc import abstractmethod
from contextlib import suppress

import numpy as np

from llama_export.artifact.contract import Call, CallShape
from llama_export.artifact.manifest import Manifest
from llama_export.backends.binder import Binder
from llama_export.backends.cuda import driver
from llama_export.backends.cuda.buffers import Buffers
from llama_export.backends.protocol import Floats, Ints, Limits, StepOutput
from llama_export.backends.rectangular import RectangularBackend
from llama_export.progress import log
from llama_export.sizing import readable
from llama_torch.errors import Error

_SMALLEST_BUCKET = 256


def bucket(span: int, capacity: int) -> int:
    """Round a length up to 256, 512, 768, 1024, 1536, 2048, 3072...: few shapes, and at most a third masked."""
    stride = max(_SMALLEST_BUCKET, (1 << (span - 1).bit_length()) // 4)
    return min(-(-span // stride) * stride, capacity)


def buckets(capacity: int) -> list[int]:
    return sorted({bucket(span, capacity) for span in range(1, capacity + 1, _SMALLEST_BUCKET)})


class GpuBackend(RectangularBackend):
    _closed = True  # until there is something to release
    _warm = False  # once set, a step may neither capture a graph nor compile
    _graph_limit = 128  # the most graphs that `warm_up` captures

    def __init__(self, manifest: Manifest, limits: Limits, gpu: driver.Gpu, weights: int) -> None:
        """Refuse a model that cannot fit, before loading any of it; then `_load` it."""
        super().__init__(manifest.config, limits)
        self._binder = Binder(manifest.config, limits, manifest.dtype)
        self.device = driver.Device(gpu)
        self._closed = False
        try:
            self._require_memory({"weights": weights, "the cache and buffers": sum(self._binder.sizes.values())})
            self._buffers = Buffers(manifest, self._binder, self.device)
            self._load()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _load(self) -> None: ...

    @abstractmethod
    def _enqueue(self, shape: CallShape) -> None:
        """Put the model on the device's stream, without waiting for it."""

    @abstractmethod
    def _unload(self) -> None:
        """Undo `_load`, however far it got."""

    def _keys(self, tokens: int, span: int) -> int:
        """How many cache rows attention is given. Those past a token's position are masked."""
        return bucket(span, self.limits.max_context)

    def _require_memory(self, parts: dict[str, int]) -> None:
        if (need := sum(parts.values())) > (free := self.device.free_memory()):
            shares = ", ".join(f"{readable(size)} for {part}" for part, size in parts.items())
            raise Error(
                f"The model needs {readable(need)} of GPU memory ({shares}), and the {self.device.gpu.name} has "
                f"{readable(free)} free. Close other programs that use it, choose another GPU with --device, or "
                "export with --quantize, a smaller --max-context or --max-batch, or a larger --tensor-parallel."
            )

    def _activate(self) -> None:
        if self._closed:  # the addresses may be another model's by now
            raise Error("This model has been closed. Load it again.")
        self.device.activate()

    def call(
        self,
        tokens: Ints,
        lengths: Ints,
        first_slot: int = 0,
        keep: int = 1,
        logits: bool = True,
        hidden: bool = False,
        states: Floats | None = None,
    ) -> StepOutput:
        (batch, count), buffers = tokens.shape, self._buffers
        shape = CallShape(batch, count, self._keys(count, int(lengths.max()) + count), keep, first_slot)
        self._activate()
        self._binder.write_inputs(Call(shape, tokens, lengths, states))
        output = self._binder.results(shape, logits, hidden)
        try:
            buffers.upload()
            self._enqueue(shape)
            for span in self._binder.result_spans(shape, logits, hidden):
                buffers.download(span)
        finally:  # after Ctrl-C too, or the next step would overwrite inputs that are still being read
            self.device.synchronize()
        return output

    def warm_up(self) -> None:
        """Run one full chunk, and each shape of one-token step that will have a graph."""
        log.info("Warming up %s", self.name)
        chunk = self.limits.max_chunk
        for shape in (CallShape(1, chunk, chunk, 1), *self._decode_shapes()[: self._graph_limit]):
            self._rehearse(shape)
        self._warm = True

    def _rehearse(self, shape: CallShape) -> None:
        tokens = np.zeros((shape.batch, shape.tokens), np.int64)
        self.call(tokens, np.full(shape.batch, shape.keys - shape.tokens), shape.first_slot)

    def _decode_shapes(self) -> list[CallShape]:
        """Commonest first: a lone request, then batches from the first slot, and short contexts before long ones."""
        slots, sizes = self.limits.max_batch, {self._keys(1, span) for span in buckets(self.limits.max_context)}
        ranges = [(first, batch) for first in range(slots) for batch in range(1, slots - first + 1)]
        shapes = [CallShape(batch, 1, keys, 1, first) for first, batch in ranges for keys in sizes]
        return sorted(shapes, key=lambda shape: (shape.first_slot > 0, shape.batch > 1, shape.keys))

    def _copy_rows(self, source: int, destination: int, length: int) -> None:
        self._activate()
        if length:
            self._buffers.copy_slot(source, destination, length)  # the stream puts it before the next step

    def _zero_rows(self, slot: int, start: int, end: int) -> None:
        self._activate()
        self._buffers.zero_from(slot, start)

    def read_cache(self, slot: int, length: int) -> Floats:
        self._activate()
        self.limits.check_rows(length, slot)
        return self._buffers.read_slot(slot, length)

    def close(self) -> None:
        if not self._closed:
            self._activate()
            self._closed = True
            try:
                self._unload()
            finally:
                self.device.close()

    def __del__(self) -> None:
        """A model that is dropped gives its GPU memory back, as one on the CPU does."""
        with suppress(Exception):  # at exit, the driver may have gone first
            self.close()
