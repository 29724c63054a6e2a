"""The ranks' own graphs side by side as one, so that a CPU can run them. Each collective becomes a sum or a join.

The result has the usual inputs and outputs, and the cache of a model with every rank's layers in turn.
"""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from llama_export.artifact import contract
from llama_export.artifact.manifest import MODEL, Manifest, rank_path
from llama_export.backends.ort.widen import widened
from llama_ops.definitions import COLLECTIVE, collective_attributes
from llama_torch.errors import Error


def for_cpu(folder: Path, manifest: Manifest, graph: str) -> bytes:
    """Any artifact's graph as ONNX Runtime's CPU provider can run it. Its weights are named from `folder`."""
    return widened(
        ir.from_proto(_joined(folder, manifest)) if manifest.tensor_parallel > 1 else ir.load(folder / graph)
    )


def _joined(folder: Path, manifest: Manifest) -> onnx.ModelProto:
    """A value of rank 1 is named "rank1/" and its own name. The results are rank 0's, as they are on GPUs."""
    models = [onnx.load(place / MODEL, load_external_data=False) for place, _ in manifest.shares(folder)]
    graphs = [model.graph for model in models]
    own, stacked = (
        [name for pair in contract.cache_names(config) for name in pair]
        for config in (manifest.config, contract.stacked(manifest.config, len(graphs)))
    )
    for rank, graph in enumerate(graphs):
        shared = {name: name for name in ("", *contract.STEP_INPUTS)}
        _rename(graph, rank, shared | dict(zip(own, stacked[rank * len(own) :], strict=False)))
    _replace_collectives(graphs)

    first = graphs[0]
    for value in (value for value in first.output if value.name not in stacked):
        result = value.name.partition("/")[2]
        first.node.append(helper.make_node("Identity", [value.name], [result], f"result/{result}"))
        value.name = result
    for graph in graphs[1:]:
        first.node.extend(graph.node)
        first.initializer.extend(graph.initializer)
        first.value_info.extend(graph.value_info)
        first.input.extend(value for value in graph.input if value.name in stacked)
        first.output.extend(value for value in graph.output if value.name in stacked)
    return models[0]


def _rename(graph: onnx.GraphProto, rank: int, names: dict[str, str]) -> None:
    def renamed(name: str) -> str:
        return names.get(name, rank_path(rank, name))

    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = renamed(value.name)
    for entry in (entry for tensor in graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = rank_path(rank, entry.value)
    for node in graph.node:
        node.name = node.name and rank_path(rank, node.name)
        node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)


def _replace_collectives(graphs: list[onnx.GraphProto]) -> None:
    """As in NCCL, collectives meet by their order alone, so the ranks must agree on every one."""
    by_rank = [[node for node in graph.node if node.op_type == COLLECTIVE] for graph in graphs]
    if len(counts := {len(nodes) for nodes in by_rank}) > 1:
        short = next(rank for rank, nodes in enumerate(by_rank) if len(nodes) < max(counts))
        raise Error(f"Rank {short}'s graph lacks a collective, so the others would wait for ever. Export it again.")
    for nodes in zip(*by_rank, strict=True):
        inputs, gathers = [node.input[0] for node in nodes], "/AllGather_" in nodes[0].name
        expected = collective_attributes("all_gather" if gathers else "all_reduce", len(graphs))
        for node in nodes:
            found = {each.name: each.s.decode() if each.s else each.i for each in node.attribute}
            if found != expected:
                raise Error(f"{node.name} is not the collective that it should be: it has {found}. Export it again.")
            settings: dict[str, Any] = {"axis": 0} if gathers else {}
            node.CopyFrom(helper.make_node("Concat" if gathers else "Sum", inputs, node.output, node.name, **settings))
