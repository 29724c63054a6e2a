"""Replaying the artifact's probe on a package, fed as the other runtimes feed it."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from llama_export.artifact.manifest import Manifest
from llama_export.artifact.probe import Probe
from llama_export.backends.ort.widen import widened
from llama_export.backends.selfcheck import Replay
from llama_export.divergence import kl
from llama_export.package import graph
from llama_export.verify import thresholds
from llama_export.verify.stages import cpu_options


def replay_padded(folder: Path, manifest: Manifest, probe: Probe) -> Replay:
    """On the CPU, whatever the target."""
    options = cpu_options(manifest, threads=None)
    if not manifest.quantization:  # the weights then stay in their file; quantized ones would take other kernels
        options.add_session_config_entry("session.disable_prepacking", "1")
    model: Path | bytes = folder / graph.GRAPH
    if manifest.dtype == "bf16":
        model = widened(ir.load(folder / graph.GRAPH))
        weights = (folder / graph.DATA).parent
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    length = probe.token_ids.shape[1]
    prompt = length // 2 + 1
    short = np.arange(prompt) <= prompt // 2
    masks = {
        "a batch padded on the right": [short | True, short],
        "a batch padded on the left": [short[::-1], short | True],
    }
    nats = {name: _divergence(session, manifest, probe, np.array(mask, np.int64)) for name, mask in masks.items()}
    # As on a GPU, even where bf16 is widened: the probe's RoPE tables were not rounded, and the package's are.
    return Replay(nats, thresholds.arithmetic(manifest, probe, on_cpu=False).kl)


def _divergence(session: ort.InferenceSession, manifest: Manifest, probe: Probe, mask: np.ndarray) -> float:
    """The mean over the real tokens of a prompt with this mask, and of the cached steps that follow it."""
    config, (batch, count) = manifest.config, mask.shape
    names = graph.cache_names(graph.PAST, config)
    empty = np.zeros(
        (batch, config.kv_heads, 0, config.head_dim), np.float16 if manifest.dtype == "fp16" else np.float32
    )
    cache, rows, nats = [empty] * len(names), np.arange(batch)[:, None], []
    while mask.shape[1] <= probe.token_ids.shape[1]:
        real, positions = mask[:, -count:] == 1, (mask.cumsum(1) - 1).clip(0)[:, -count:]
        token_ids = np.where(real, probe.token_ids[rows, positions], 0)
        feeds = {graph.INPUT_IDS: token_ids, graph.MASK: mask, graph.POSITION_IDS: positions}
        logits, *cache = session.run(None, feeds | dict(zip(names, cache, strict=True)))
        nats.append(kl(probe.logits[rows, positions], logits)[real])
        mask, count = np.pad(mask, ((0, 0), (0, 1)), constant_values=1), 1
    return float(np.concatenate(nats).mean())
