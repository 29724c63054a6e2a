"""The shapes that an engine accepts."""

from llama_export.artifact import contract
from llama_export.artifact.contract import CallShape
from llama_export.artifact.engine_form import BOTH, SLICES, EngineForm
from llama_export.artifact.manifest import Manifest

PREFILL, DECODE, WHOLE_DECODE = 0, 1, 2  # the profiles' indices; only an engine that reads both ways has the last

_TYPICAL_KEYS = 2048

Shapes = dict[str, tuple[int, ...]]


def profile_for(shape: CallShape, cache_access: str, capacity: int) -> int:
    if shape.tokens > 1:
        return PREFILL
    return WHOLE_DECODE if cache_access == BOTH and shape.keys == capacity else DECODE


def profile_shapes(manifest: Manifest, form: EngineForm) -> list[tuple[Shapes, Shapes, Shapes]]:
    """The smallest, the typical and the largest inputs of each profile."""
    config, context, slots, chunk = manifest.config, manifest.max_context, manifest.max_batch, form.max_chunk
    typical = min(context, _TYPICAL_KEYS)
    # Only the kernel for several tokens takes any number of keys, and TensorRT chooses it only if there may be several.
    most_tokens = 2 if form.cache_access == SLICES and not form.decomposable else 1

    def shapes(batch: int, tokens: int, keys: int, rows: int = 1) -> Shapes:
        call = CallShape(batch, tokens, keys, rows)
        cache = {name: contract.cache_shape(config, batch, context) for name, _ in contract.cache_names(config)}
        return {port.name: port.shape(call, config) for port in contract.inputs(config)} | cache

    profiles = [
        (shapes(1, 1, 1), shapes(1, chunk, typical), shapes(1, chunk, context, chunk)),
        (shapes(1, 1, 1), shapes(slots, 1, typical), shapes(form.max_batch, most_tokens, context)),
        (shapes(1, 1, context), shapes(slots, 1, context), shapes(form.max_batch, 1, context)),
    ]
    return profiles if form.cache_access == BOTH else profiles[:WHOLE_DECODE]
