"""Running a copy of the graph in which every op's result is an output."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from llama_export.artifact import contract
from llama_export.artifact.manifest import Manifest
from llama_export.backends.ort.widen import widened
from llama_export.backends.protocol import Floats
from llama_export.verify.scenarios import short_steps
from llama_export.verify.texts import Tokens
from llama_torch.config import EMBED


def tap(
    graph: Path, manifest: Manifest, options: ort.SessionOptions, ops: Collection[str], tokens: Tokens
) -> tuple[dict[str, Floats], Floats]:
    """The result of each of `ops` that lowering kept, [1, tokens, ...], and the cache as `cache_after` gives it."""
    model = onnx.load_from_string(widened(graph))
    made = {name for node in model.graph.node for name in node.output}
    values = {op: f"{op}:0" for op in ops if f"{op}:0" in made}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values.values())
    if manifest.config.task != EMBED:
        values.setdefault("head/Linear_0" if manifest.config.logit_scale == 1 else "head/Scale_0", contract.LOGITS)

    before, after = zip(*contract.cache_names(manifest.config), strict=True)
    shape = contract.cache_shape(manifest.config, 1, min(manifest.max_context, len(tokens) + 1))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.name in before + after:  # unbound, a cache is copied at each step
            value.type.tensor_type.shape.dim[2].dim_value = shape[2]
    noise = np.random.default_rng(0).standard_normal(shape)  # in rows that attention must not read
    cache = [noise.astype(np.float16 if manifest.dtype == "fp16" else np.float32)] * len(before)

    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.parent))
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    steps = []
    for rows in short_steps(len(tokens)):
        feed = contract.step_inputs(tokens, rows) | dict(zip(before, cache, strict=True))
        results = session.run([*after, *values.values()], feed)
        cache = results[: len(after)]
        steps.append(results[len(after) :])
    by_op = zip(values, zip(*steps, strict=True), strict=True)
    observed = {op: np.concatenate(pieces, axis=1).astype(np.float32) for op, pieces in by_op}
    return observed, np.concatenate(cache)[:, :, : len(tokens)].astype(np.float32)
