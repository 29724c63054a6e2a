"""With no GPU, `verify` runs the ranks' own graphs together, and names the rank and the layer of a fault."""

import shutil

import onnx
import pytest

import llama_export
from llama_export import Error
from llama_export.artifact.atomic import seal
from llama_export.artifact.manifest import MODEL, TRACED, read_manifest
from llama_export.verify import verify
from llama_export.verify.verdict import verdict
from llama_ops.definitions import DOMAIN
from tests.split.conftest import CONTEXT
from tests.verify import faults

QUICK = {"new_tokens": 2, "context": 24, "threads": 1}


@pytest.fixture
def plant(split, tmp_path, monkeypatch):
    """Plant one of `faults` in one rank of a copy of an artifact of four."""
    folder = shutil.copytree(split(ranks=4).folder, tmp_path / "artifact")

    def in_rank(rank, fault, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(faults, "read_manifest", lambda _: read_manifest(folder).rank(rank))
            patch.setattr(faults, "seal", lambda *_: seal(folder, read_manifest(folder)))
            fault(folder / f"rank{rank}", *arguments)
        return folder

    return in_rank


def test_a_sound_artifact_passes_with_every_op_compared(split):
    made = split("multi-head, biases", 4)
    report = verify(made.folder, layers=True, **QUICK)
    assert report.passed and not report.remarks and "4 ranks" in report.comparisons[0].runtime
    nodes = onnx.load(made.folder / "rank3" / TRACED, load_external_data=False).graph.node
    assert {node.name for node in nodes if node.domain == DOMAIN} <= {
        op.name for each in report.layers for op in each.ops
    }


@pytest.mark.parametrize(
    ("rank", "fault", "arguments", "op"),
    [
        (3, faults.swap_k_and_v, [1], "CachedAttention"),
        (0, faults.wrong_theta, [1], "RoPE"),
        (2, faults.scale_product, ["layers.1/Linear_3", 1.1], "Linear (down)"),
        (1, faults.scale_product, ["layers.1/AllReduce_0", 1.1], "AllReduce"),
        (2, faults.corrupt_weight, [1], "Linear (down)"),
    ],
)
def test_a_fault_is_placed_in_its_rank_and_layer(plant, rank, fault, arguments, op):
    report = verify(plant(rank, fault, *arguments), **QUICK)
    assert not report.passed and (report.fault.rank, report.fault.layer, report.fault.op) == (rank, "layers.1", op)
    assert f"first in layers.1 of rank {rank}" in verdict(report).text


def test_a_damaged_copy_of_what_every_rank_holds_is_found(plant):
    def damage(folder):
        faults.stored(folder, "embedding")[-1] += 1

    folder = plant(2, damage)
    report = verify(folder, **QUICK)
    assert not report.passed and [(each.rank, each.layer) for each in report.weights.faults] == [(2, "embedding")]
    with pytest.raises(Error, match=r"rank2/model\.onnx\.data has changed"):
        llama_export.load(folder)


def test_a_damaged_quantized_weight_is_placed(split, tmp_path):
    options = {"quantize": "int8", "max_context": CONTEXT, "tensor_parallel": 2}
    folder = llama_export.export(split().checkpoint, tmp_path / "artifact", "onnx", **options)
    assert verify(folder, **QUICK).passed
    faults.corrupt_weight(folder / "rank1", 2)
    fault = verify(folder, **QUICK).fault
    assert (fault.rank, fault.layer) == (1, "layers.2")


@pytest.mark.parametrize(("change", "words"), [("op_type", "Rank 1's graph lacks"), ("nb_rank", "rank1/layers.0/AllR")])
def test_collectives_that_would_not_meet_are_refused(plant, change, words):
    def spoil(folder):
        with faults.lowered(folder) as graph:
            node = next(node for node in graph.node if node.op_type == "DistCollective")
            if change == "op_type":
                node.op_type = "Identity"
            else:
                next(each for each in node.attribute if each.name == change).i = 2

    folder = plant(1, spoil)
    assert (folder / "rank1" / MODEL).exists()
    with pytest.raises(Error, match=words):
        verify(folder, **QUICK)
