"""An op that is missing from the catalog, from a lowering table or from the op-by-op pass fails here."""

import inspect

import onnx
import torch

from llama_export.artifact.manifest import TRACED
from llama_export.graph.lowering import TABLES
from llama_export.graph.plugins import PLUGINS
from llama_export.verify import verify
from llama_ops.catalog import OP_TYPES, Hooked
from llama_ops.definitions import DOMAIN
from llama_ops.reference import Ops
from llama_ops.traced import TracedOps
from tests.model.cases import MULTIPLIERS
from tests.verify import tiny


def test_every_op_is_listed_traced_and_lowered():
    methods = {name for name, _ in inspect.getmembers(Ops, inspect.isfunction) if not name.startswith("_")}
    assert methods == set(OP_TYPES) <= set(vars(TracedOps))
    for table in (*TABLES.values(), PLUGINS):
        assert set(OP_TYPES.values()) <= set(table)


def test_every_traced_op_is_compared_with_its_twin(tmp_path):
    tiny.write_checkpoint(tmp_path / "checkpoint", family="granite", **MULTIPLIERS)  # which uses every op
    folder = tiny.export(tmp_path / "checkpoint", tmp_path / "artifact", "onnx")
    nodes = [node for node in onnx.load(folder / TRACED, load_external_data=False).graph.node if node.domain == DOMAIN]
    compared = {op.name for layer in verify(folder, layers=True, context=2, new_tokens=1).layers for op in layer.ops}
    assert {node.op_type for node in nodes} == set(OP_TYPES.values()) - {"AllReduce", "AllGather"}  # see tests/split
    assert {node.name for node in nodes} <= compared


def test_the_hook_replaces_a_result():
    class Negated(Hooked, Ops):
        def after(self, op_type, y):
            return -y if op_type == "SwiGLU" else y

    assert Negated().swiglu(torch.tensor([2.0, 3.0]), activation="relu").tolist() == [-6]
