"""Changing an artifact's context. Only the cache's shape and the RoPE tables depend on it."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from llama_export.artifact import contract
from llama_export.artifact.checksums import probe_checksums
from llama_export.artifact.manifest import DTYPES, TRACED, WEIGHTS, Manifest
from llama_export.artifact.probe import read_probe, write_probe
from llama_export.artifact.weights import WeightWriter
from llama_export.graph.trace import ROPE_TABLES
from llama_torch.rope import rope_tables


def write_resized(folder: Path, manifest: Manifest, context: int, destination: Path) -> None:
    """Write the traced graphs, the weights and the probe that an export with this `context` would have."""
    for (place, own), (new_place, _) in zip(manifest.shares(folder), manifest.shares(destination), strict=True):
        _write_graph(place, own, context, new_place)
    probe = read_probe(folder, manifest)
    if probe.checksums.size:
        probe = probe._replace(checksums=probe_checksums(destination, manifest))
    write_probe(destination, probe)


def _write_graph(folder: Path, manifest: Manifest, context: int, destination: Path) -> None:
    traced = ir.load(folder / TRACED)
    caches = {name for pair in contract.cache_names(manifest.config) for name in pair}
    for value in (*traced.graph.inputs, *traced.graph.outputs):
        if value.name in caches:
            value.shape = ir.Shape(["batch", *contract.cache_shape(manifest.config, 1, context)[1:]])

    weights = traced.graph.initializers
    stored = {name: old for name, value in weights.items() if isinstance(old := value.const_value, ir.ExternalTensor)}
    with closing(WeightWriter(destination)) as writer, (folder / WEIGHTS).open("rb") as file:
        for name, table in zip(ROPE_TABLES, rope_tables(manifest.config, context), strict=True):
            weights[name].shape = ir.Shape(table.shape)
            weights[name].const_value = writer.append(name, table.to(getattr(torch, DTYPES[manifest.dtype])))
            del stored[name]
        for name, old in sorted(stored.items(), key=lambda item: item[1].offset or 0):
            file.seek(old.offset or 0)
            new = writer.append(name, torch.from_numpy(np.fromfile(file, np.uint8, old.nbytes)))
            weights[name].const_value = ir.ExternalTensor(
                WEIGHTS, new.offset, new.length, old.dtype, shape=old.shape, name=name
            )
    ir.save(traced, destination / TRACED)
