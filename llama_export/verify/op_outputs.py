"""Running a copy of the graph in which every op's result is an output."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from llama_export.artifact import contract
from llama_export.artifact.manifest import Manifest, rank_path
from llama_export.backends.ort.joined import for_cpu
from llama_export.backends.protocol import Floats
from llama_export.verify.scenarios import short_steps
from llama_export.verify.texts import Tokens
from llama_torch.config import EMBED


def tap(
    folder: Path, graph: str, manifest: Manifest, options: ort.SessionOptions, ops: Collection[str], tokens: Tokens
) -> tuple[dict[str, Floats], Floats]:
    """The result of each of `ops` that lowering kept, [1, tokens, ...], and the cache as `cache_after` gives it.

    Of a split artifact, each rank's result is there, named as in "rank1/head/Linear_0".
    """
    model, ranks = onnx.load_from_string(for_cpu(folder, manifest, graph)), manifest.tensor_parallel
    ops = [name for op in ops for name in manifest.paths(op)]
    made = {name for node in model.graph.node for name in node.output}
    values = {op: f"{op}:0" for op in ops if f"{op}:0" in made}
    if ranks > 1:
        values |= {rank_path(rank, "head/AllGather_0"): rank_path(rank, contract.LOGITS) for rank in range(ranks)}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values.values())
    if manifest.config.task != EMBED and ranks == 1:
        values.setdefault("head/Linear_0" if manifest.config.logit_scale == 1 else "head/Scale_0", contract.LOGITS)

    stacked = contract.stacked(manifest.config, ranks)
    before, after = zip(*contract.cache_names(stacked), strict=True)
    shape = contract.cache_shape(stacked, 1, min(manifest.max_context, len(tokens) + 1))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.name in before + after:  # unbound, a cache is copied at each step
            value.type.tensor_type.shape.dim[2].dim_value = shape[2]
    noise = np.random.default_rng(0).standard_normal(shape)  # in rows that attention must not read
    cache = [noise.astype(np.float16 if manifest.dtype == "fp16" else np.float32)] * len(before)

    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    steps = []
    for rows in short_steps(len(tokens)):
        feed = contract.step_inputs(tokens, rows) | dict(zip(before, cache, strict=True))
        results = session.run([*after, *values.values()], feed)
        cache = results[: len(after)]
        steps.append(results[len(after) :])
    by_op = zip(values, zip(*steps, strict=True), strict=True)
    observed = {op: np.concatenate(pieces, axis=1).astype(np.float32) for op, pieces in by_op}
    by_rank = np.split(np.concatenate(cache)[:, :, : len(tokens)], ranks)
    return observed, contract.whole_cache(manifest.config, by_rank).astype(np.float32)
