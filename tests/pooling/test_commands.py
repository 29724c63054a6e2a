"""run, verify, profile, inspect and serve, on models that embed and classify."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

import llama_export
from llama_export import Error
from llama_export.artifact.probe import read_probe
from llama_export.backends.selfcheck import replay_probe
from llama_export.cli import app
from llama_export.verify import verify
from tests.pooling import models
from tests.pooling.models import CHAT, TEXTS, assert_close, their_embeddings, their_scores
from tests.serve.servers import serving, valid
from tests.verify import faults
from tests.verify.pages import undocumented


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stdout
    return result.stdout


def floats(rows):
    return np.array(list(rows), np.float32)


def test_run_writes_a_line_for_each_prompt(embedder, classifier, tmp_path):
    (path := tmp_path / "in.jsonl").write_text("".join(json.dumps({"id": t, "prompt": t}) + "\n" for t in TEXTS))
    lines = command("run", embedder.artifact(), "--input", path, "--prompt-name", "query").splitlines()
    assert [json.loads(line)["id"] for line in lines] == TEXTS
    theirs = their_embeddings(embedder.checkpoint, prompt_name="query")
    assert_close(floats(json.loads(line)["embedding"] for line in lines), theirs)
    result, scores = json.loads(command("run", classifier.artifact(), TEXTS[0])), their_scores(classifier.checkpoint)[0]
    assert_close(floats(result["scores"]), scores)
    assert result["label"] == ["bad", "fair", "good"][scores.argmax()]
    for option in ("--temperature", "--dimensions"):
        with pytest.raises(Error, match=f"{option[2:]} does not apply"):
            command("run", classifier.artifact(), "a", option, 1)


def test_verify_passes_a_sound_artifact_and_places_a_fault(either, tmp_path):
    report = json.loads(command("verify", either.artifact(), "--context", 64, "--against", "transformers", "--json"))
    assert {check["stage"] for check in report["outputs"]} >= {"graph", "eager"}
    assert not undocumented(report, "verify.md")
    faults.wrong_theta(folder := shutil.copytree(either.artifact("onnx"), tmp_path / "a"), 1)
    report = verify(folder, context=64)
    assert not report.passed and not all(check.passed for check in report.outputs) and report.fault.layer == "layers.1"
    with pytest.raises(Error, match=r"--perplexity.*generates"):
        verify(folder, perplexity_text="a b")


def test_one_score_cannot_hide_a_fault_as_it_would_from_a_softmax(tmp_path):
    source = models.write_classifier(tmp_path / "reward", num_labels=1)
    faults.wrong_theta(folder := llama_export.export(source, tmp_path / "a", "onnx", max_context=models.CONTEXT), 1)
    assert not all(check.passed for check in verify(folder, context=64).outputs)
    with llama_export.load(folder) as llm:
        assert not replay_probe(llm.backend, read_probe(folder, llm.manifest), "fp32").passed


def test_they_quantize_and_verify(either, tmp_path):
    folder = either.artifact(quantize="int8")
    assert "should be" in command("verify", folder, "--context", 64, "--report", tmp_path / "page.html")
    with llama_export.load(folder) as llm:
        assert 0 < llm.manifest.quantization["error"] < 0.05


def test_profile_and_inspect(either, tmp_path):
    folder, sweep = either.artifact(), ("--prompt-tokens", 8, "--runs", 1)
    assert "Prompts/s" in command("profile", folder, *sweep, "--report", tmp_path / "page.html")
    (saved := tmp_path / "saved.json").write_text(command("profile", folder, *sweep, "--json"))
    assert "tokens/s, prompt 8, 0 new, batch 8" in command("profile", folder, "--baseline", saved, "--tolerance", 1e6)
    report = json.loads(command("inspect", either.checkpoint, "--json"))
    assert report["config"]["task"] in command("inspect", folder).split()
    stored = load_file(either.checkpoint / "model.safetensors")
    assert report["parameters"] == sum(weight.size for weight in stored.values())


def test_the_openai_client_embeds(embedder):
    source = embedder.checkpoint
    with serving(llama_export.load(embedder.artifact(), max_batch=2), max_queue=4) as server:

        def embed(texts, **options):
            return floats(
                each.embedding for each in server.client.embeddings.create(model="tiny", input=texts, **options).data
            )

        reply = valid(server.client.embeddings.create(model="tiny", input="abc", encoding_format="float"))
        assert reply.usage.prompt_tokens == 4
        theirs = their_embeddings(source)
        with ThreadPoolExecutor(3) as callers:  # the client asks for base64, and they outnumber the slots
            for ours in callers.map(embed, [TEXTS] * 3):
                assert_close(ours, theirs)
        assert_close(embed(TEXTS, dimensions=8), their_embeddings(source, truncate_dim=8, normalize_embeddings=True))
        assert_close(
            embed("a", extra_body={"prompt_name": "query"}), their_embeddings(source, ["a"], prompt_name="query")
        )
        assert_close(embed([[64, 65, 66, models.EOS]] * 300), floats([reply.data[0].embedding] * 300))
        with pytest.raises(openai.BadRequestError, match=r"input\[1\]") as refused:
            embed(["a", "b" * 700])
        assert refused.value.code == "context_length_exceeded"
        for bad in ([], [None], [[]], [[1, "a"]], [999], {"a": 1}, ["a"] * 2049, [CHAT]):
            assert server.call("/v1/embeddings", {"input": bad})[0] == 400
        for path, body in [("/classify", {"input": "a"}), ("/v1/chat/completions", {"messages": CHAT})]:
            status, refusal = server.call(path, body)
            assert status == 400 and "/v1/embeddings" in refusal["error"]["message"]


def test_classify_answers_in_vllms_shape(classifier):
    source = classifier.checkpoint
    with serving(llama_export.load(classifier.artifact())) as server:
        data, scores = server.call("/classify", {"model": "tiny", "input": TEXTS})[1]["data"], their_scores(source)
        assert_close(floats(each["probs"] for each in data), torch.tensor(scores).softmax(-1).numpy())
        labels = [(index, ["bad", "fair", "good"][best], 3) for index, best in enumerate(scores.argmax(-1))]
        assert [(each["index"], each["label"], each["num_classes"]) for each in data] == labels
        [raw] = server.call("/classify", {"messages": CHAT, "use_activation": False})[1]["data"]
        assert_close(floats([raw["probs"]]), their_scores(source, [CHAT]))
        assert server.call("/v1/embeddings", {"input": "a"})[0] == 400
