"""What a PASS takes: limits that the artifact cannot move, and comparisons that a job can require."""

import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from tokenizers import Tokenizer

from llama_export import Error
from llama_export.artifact.atomic import seal
from llama_export.artifact.manifest import ENGINE, MANIFEST, read_manifest
from llama_export.artifact.probe import read_probe, write_probe
from llama_export.verify import layout, reference, thresholds, verify
from llama_export.verify.comparison import Expected, compare
from llama_export.verify.scenarios import Observation
from llama_export.verify.stages import Run
from llama_export.verify.verdict import verdict
from llama_export.verify.weights import check_weights
from llama_torch.checkpoint import open_checkpoint
from tests.checkpoints import load_oracle
from tests.verify import faults, tiny

QUICK = {"new_tokens": 8, "context": 20, "backend": "onnxruntime"}


@pytest.fixture(scope="module")
def int4(checkpoint, tmp_path_factory):
    return tiny.export(checkpoint, tmp_path_factory.mktemp("int4") / "a", quantize="int4", calibration="none")


def test_the_score_that_export_recorded_moves_no_limit(int4, tmp_path):
    manifest = read_manifest(folder := shutil.copytree(int4, tmp_path / "a"))
    seal(folder, replace(manifest, quantization=manifest.quantization | {"kl": 5.0, "top1": 0.3}))
    honest, lenient = ([each.thresholds for each in verify(f, **QUICK).comparisons] for f in (int4, folder))
    assert honest == lenient


def test_nor_can_its_probe_widen_one_without_end(export):
    manifest = read_manifest(folder := export("onnx", dtype="fp16"))
    probe = read_probe(folder, manifest)
    write_probe(folder, probe._replace(rounded_logits=-probe.logits))
    seal(folder, manifest)
    assert all(each.thresholds.kl <= 0.01 for each in verify(folder, **QUICK).comparisons)


@pytest.mark.parametrize("in_memory", [True, False])
def test_the_checkpoints_answers_are_transformers_own(int4, checkpoint, monkeypatch, in_memory):
    monkeypatch.setattr(reference, "available_ram", lambda: 10**9 * in_memory)
    prompts = [tiny.PROMPT, tiny.PROMPT[:3], tiny.PROMPT[5:12]]
    report = verify(int4, prompts=prompts, **QUICK | {"new_tokens": 16})
    oracle, tokenizer = load_oracle(checkpoint), Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    right = [oracle.generate(torch.tensor([p]), max_new_tokens=16)[0, len(p) :].tolist() for p in prompts]
    assert [answer.expected for answer in report.answers] == tokenizer.decode_batch(right)
    assert not any(answer.same for answer in report.answers)


def test_differing_answers_follow_the_verdict_and_can_fail_it(int4, export):
    report = verify(int4, **QUICK)
    first, _, answers, *_ = layout.blocks(report)
    assert report.passed and "differ from the checkpoint's" in " ".join(first.details)
    odd = next(answer for answer in report.answers if not answer.same)
    assert [cell.text for cell in answers.rows[0][1:3]] == [odd.expected, odd.output]
    assert "An answer differs" in verdict(verify(int4, require=["same-answers"], **QUICK)).text
    assert verify(export(), require=["same-answers"], **QUICK).passed


def test_a_choice_that_the_checkpoint_is_sure_of_must_be_followed():
    """At a divergence that int4 may have, and whatever happens where two tokens are all but tied."""

    def passes(right):
        seen = Observation("prefill", (0,) * 50, range(50), np.tile(np.log([0.3, 0.4, 0.3]), (50, 1)))
        run = Run("graph", "", [], [seen])
        expected = Expected("the checkpoint", lambda _: [np.tile(np.log(right), (50, 1))], [run])
        comparison = compare(run, expected, thresholds._QUANTIZED["int4"], prompts=[], show=str)
        assert comparison.checks[0].passed
        return comparison.passed

    assert passes([0.4, 0.35, 0.25]) and not passes([0.6, 0.2, 0.2])


@pytest.mark.parametrize(("length", "wrong", "passes"), [(5, 0, True), (5, 1, False), (5, 4, False), (1, 0, False)])
def test_rounded_weights_may_move_the_first_position_unless_the_answer_starts_there(int4, length, wrong, passes):
    right = np.tile([20.0, 0.0], (length, 1))
    logits = right.copy()
    logits[wrong] = [0, 20]
    run = Run("graph", "", [], [Observation("prefill", (0,) * length, range(length), logits)])
    expected = Expected("the checkpoint", lambda _: [right], [run])
    probe = read_probe(int4, manifest := read_manifest(int4))
    assert compare(run, expected, thresholds.overall(manifest, probe, None), prompts=[], show=str).passed == passes
    assert not compare(run, expected, thresholds.arithmetic(manifest, probe, True), prompts=[], show=str).passed


def test_max_kl_holds_on_a_few_positions(int4):
    few = QUICK | {"prompts": [tiny.PROMPT[:3]], "new_tokens": 1}
    [check] = verify(int4, **few).comparisons[1].checks
    assert check.positions == 2 and not verify(int4, max_kl=0.9 * check.kl, **few).passed
    assert verify(int4, max_kl=1.1 * check.kl, **few).passed


def test_a_quantized_product_that_is_a_fifth_off_fails(int4, tmp_path):
    faults.scale_product(folder := shutil.copytree(int4, tmp_path / "a"), "layers.2/Linear_1", 1.2)
    fault = verify(folder, **QUICK).fault
    assert (fault.layer, fault.op) == ("layers.2", "Linear (out)")


def test_quantization_does_not_hide_another_config(int4, checkpoint, tmp_path):
    config = shutil.copytree(checkpoint, tmp_path / "checkpoint") / "config.json"
    config.write_text(config.read_text().replace("10000.0", "10500.0"))
    report = verify(int4, checkpoint=str(config.parent), **QUICK)
    assert not report.passed and "rope" in report.fault.detail
    assert report.remarks == ["These files of the checkpoint are not the ones that were exported: config.json."]


@pytest.mark.parametrize(
    "change",
    [
        {"unrotated_layers": (1,)},
        *({f"{part}_scale": 1.01} for part in ("embedding", "attention", "residual", "logit")),
    ],
)
def test_nor_another_multiplier_or_a_layer_without_rope(int4, checkpoint, change):
    manifest = read_manifest(int4)
    original = reference.Eager("it", replace(manifest.config, **change), open_checkpoint(str(checkpoint)).read)
    check = check_weights(int4, manifest, read_probe(int4, manifest), reference.from_artifact(int4, manifest), original)
    assert len(check.faults) == 1 and next(iter(change)) in str(check.faults[0])


@pytest.mark.parametrize("setting", [{"mlp_bias": True}, {"tie_word_embeddings": True}])
def test_nor_a_checkpoint_with_more_or_fewer_tensors(int4, checkpoint, tmp_path, setting):
    other, weights = tiny.write_checkpoint(tmp_path, **setting), load_oracle(checkpoint).state_dict()
    for name, weight in other.named_parameters():
        weight.data.copy_(weights.get(name, torch.tensor(1e-3)))
    other.save_pretrained(tmp_path)
    report = verify(int4, checkpoint=str(tmp_path), max_kl=100, **QUICK)
    assert not report.passed and "is False, and the checkpoint's True" in report.fault.detail


def test_what_has_moved_is_named_with_the_option_that_finds_it(checkpoint, tmp_path):
    base, adapter = shutil.copytree(checkpoint, tmp_path / "base"), tmp_path / "pirate"
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(load_oracle(base), config).save_pretrained(adapter)
    folder = tiny.export(base, tmp_path / "a", lora=adapter)

    def advised():
        report = verify(folder, **QUICK)
        assert verdict(report).text.startswith("PASS, in part") and "adapter pirate" in layout.title(report)
        return [flag for flag in ("--checkpoint", "--lora") if flag in report.notes[0]]

    places = {"lora": str(adapter.rename(tmp_path / "moved adapter"))}
    assert advised() == ["--lora"]
    places["checkpoint"] = str(base.rename(tmp_path / "moved base"))
    assert advised() == ["--checkpoint", "--lora"]
    for options in ({"require": ["checkpoint"]}, {"require": ["same-answers"]}, {"checkpoint": places["checkpoint"]}):
        with pytest.raises(Error, match="--lora"):
            verify(folder, **options)
    report = verify(folder, require=["checkpoint"], **places, **QUICK)
    assert report.passed and report.weights.against == "checkpoint" and not report.remarks


def test_an_engine_of_zeros_fails_without_a_gpu(export):
    faults.zero((folder := export("tensorrt", dtype="fp16", gpus=["8.9"])) / ENGINE)
    assert verdict(verify(folder)).text.startswith("FAIL: model.engine has changed since export. Rebuild it")


@pytest.mark.parametrize("name", [MANIFEST, "model.onnx", "model.onnx.data", "traced.onnx", "probe.safetensors"])
def test_any_changed_file_fails_by_name(int4, tmp_path, name):
    path = shutil.copytree(int4, tmp_path / "a") / name
    data = path.read_bytes()
    path.write_bytes(data.replace(b"640", b"641", 1) if name == MANIFEST else data[:-1] + bytes([data[-1] ^ 1]))
    report = verify(path.parent, **QUICK)
    assert not report.passed and verdict(report).text.startswith(f"FAIL: {name} has changed")
