"""Refusals, the folder, sharding by itself, and `inspect`."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import llama_export
from benchmarks.published import PUBLISHED
from llama_export import Error, exporting
from llama_export.artifact.manifest import read_manifest
from llama_export.cli import app
from llama_export.profile import profile
from llama_ops.quantized import QuantizedWeight
from llama_torch.checkpoint.architecture import parse_config
from llama_torch.checkpoint.fields import Fields
from llama_torch.config import check_split, even_splits
from llama_torch.sharding import share
from tests.model.test_hub import NEW, hub  # noqa: F401
from tests.split.conftest import CONTEXT


def export(made, folder, **options):
    options = {"target": "onnx", "max_context": CONTEXT, "tensor_parallel": 2, **options}
    return llama_export.export(made.checkpoint, folder, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_parallel": 3}, "into 3 ranks: it has 4 heads. Choose --tensor-parallel from 2, 4"),
        ({"tensor_parallel": 0}, "from 1 up"),
        ({"tensor_parallel": 2.0}, "whole number"),
        ({"target": "cpu"}, "no collectives.*--target tensorrt or onnx"),
        ({"target": "cuda"}, "no collectives"),
        ({"target": "tensorrt", "plugins": True}, "cannot have TensorRT plugins"),
        ({"target": "tensorrt", "dtype": "fp16", "gpus": ["7.5"]}, "collectives need 8.0"),
    ],
)
def test_what_cannot_be_split_is_refused_before_anything_is_written(split, tmp_path, options, words):
    with pytest.raises(Error, match=words):
        export(split(), tmp_path / "artifact", **options)
    assert not any(tmp_path.iterdir())


def test_which_splits_are_even():
    config = parse_config(Fields(PUBLISHED["llama-3.1-70b"], "the shape"))
    assert even_splits(config, quantized=True) == [1, 2, 4, 8, 16, 32, 64]
    assert even_splits(replace(config, heads=24, ffn_size=24 * 16), quantized=False) == [1, 2, 4, 8, 24]
    with pytest.raises(Error, match=r"quantized blocks.*from 2, 4\.$"):
        check_split(replace(config, ffn_size=64 * 3), 8, quantized=True)


def test_a_cut_inside_a_block_changes_no_value():
    generator = torch.Generator().manual_seed(0)
    codes, zeros = (torch.randint(16, (6, width), generator=generator) for width in (384, 3))
    weight = QuantizedWeight.of(codes, torch.rand(6, 3, generator=generator), 4, zeros)
    shares = [share(None, 4, rank, "layers.0.down.weight", weight) for rank in range(4)]
    assert {each.block for each in shares} == {32}
    assert torch.equal(torch.cat([each.dequantized() for each in shares], dim=1), weight.dequantized())


def test_each_weight_is_read_once(split, tmp_path, monkeypatch):
    made, reads, real = split(ranks=4), Counter(), exporting.open_checkpoint

    def counting(*arguments):
        checkpoint = real(*arguments)
        return replace(checkpoint, read=lambda name: reads.update([name]) or checkpoint.read(name))

    monkeypatch.setattr(exporting, "open_checkpoint", counting)
    export(made, tmp_path / "artifact", tensor_parallel=4)
    assert set(reads.values()) == {1}


def test_a_users_file_in_a_ranks_folder_is_not_lost(split, tmp_path):
    folder = shutil.copytree(split().folder, tmp_path / "artifact")
    (folder / "rank1/notes.txt").write_text("mine")
    with pytest.raises(Error, match=r"also holds rank1/notes\.txt"):
        export(split(), folder)
    (folder / "rank1/notes.txt").unlink()
    export(split(), folder, tensor_parallel=4)
    assert sorted(path.name for path in folder.glob("rank*")) == ["rank0", "rank1", "rank2", "rank3"]


def test_a_split_artifact_downloads(split, hub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("llama_export.artifact.hub.cache_folder", lambda: tmp_path / "ours")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(split().folder, hub.root / "tiny" / NEW)
    assert inspect("me/tiny")["manifest"]["tensor_parallel"] == 2
    with llama_export.load("me/tiny", threads=1) as ours, llama_export.load(split().folder, threads=1) as theirs:
        assert (ours.logits([5, 6]) == theirs.logits([5, 6])).all()


def test_profile_takes_a_split_artifact(split):
    [measured] = profile(split().folder, prompt_tokens=[8], new_tokens=2, runs=1, ops=True, threads=1).profiles
    assert "2 ranks" in measured.runtime and "AllReduce" in {op.op for op in measured.ops}


def inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments), "--json"], catch_exceptions=False)
    assert CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).exit_code == 0
    return json.loads(result.stdout)


def test_inspect_gives_each_ranks_memory_and_the_fewest_that_fit(split, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["llama-3.1-70b"]))
    fewest = {fit["precision"]: fit["fewest_ranks"] for fit in inspect(tmp_path, "--gpu", "L40S")["gpu"]["precisions"]}
    assert fewest == {"bf16": 4, "int8": 2, "fp8": 2, "int4": 1}
    needs = inspect(tmp_path, "--tensor-parallel", 4)["needed_bytes"]
    assert set(needs) == {"tensorrt", "onnx"} and 141e9 / 4 < needs["tensorrt"]["run_gpu"] < 40e9
    with pytest.raises(Error, match="Choose --tensor-parallel from 2, 4, 8"):
        inspect(tmp_path, "--tensor-parallel", 3)
    [cache, *_] = (each for each in inspect(split().folder)["inputs"] if "cache" in each["name"])
    assert cache["shape"][1] == read_manifest(split().folder).config.kv_heads // 2
