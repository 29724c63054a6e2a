"""`train-draft`, and what the other commands make of its artifact."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import onnx
import pytest
from typer.testing import CliRunner

import llama_export
from llama_export import Error
from llama_export.artifact.atomic import seal
from llama_export.artifact.hub import locate
from llama_export.artifact.manifest import read_manifest
from llama_export.cli import app
from llama_export.draft.prompts import Prompts, read_prompts
from llama_export.draft.writer import add_head
from llama_export.generation.draft_head import HeadDrafter
from llama_export.generation.draft_length import Pacer
from llama_export.generation.request import Request
from llama_export.verify.verification import verify
from tests.draft.heads import TRAINING, random_head
from tests.generation.models import export_tiny
from tests.model.test_hub import NEW, hub  # noqa: F401


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """Two artifacts that shared one training, and what the command printed."""
    folders = [shutil.copytree(tiny[0], tmp_path_factory.mktemp("trained") / "artifact") for _ in range(2)]
    (folders[1] / "notes.txt").write_text("mine")
    return *folders, command("train-draft", *folders, "--minutes", 0.03, "--threads", 1)


@pytest.fixture
def eager_to_draft(monkeypatch):
    """Beside so small a model, a head would rarely pay."""
    monkeypatch.setattr(HeadDrafter, "promise", lambda self, _: 1e9 * (len(self._guesses) < 2))
    monkeypatch.setattr(
        Pacer, "choose", lambda _, offers: [len([*islice(odds, min(room, 2))]) for odds, room in offers]
    )


def test_it_adds_a_head_to_each_and_changes_nothing_else(tiny, trained):
    first, second, printed = trained
    assert printed.count("were accepted") == printed.count("times plain decoding") == 2
    before, after = contents(tiny[0]), contents(first)
    assert {name for name in after if after[name] != before.get(name)} == {
        "manifest.json",
        *(f"draft/{name}" for name in ("traced.onnx", "model.onnx", "model.onnx.data", "vocabulary.json")),
    }
    assert contents(second) == after | {"notes.txt": b"mine"}


@pytest.mark.parametrize("backend", ["auto", "onnxruntime", "torch"])
def test_it_is_used_by_default_and_the_tokens_are_transformers_own(tiny, trained, eager_to_draft, backend):
    import torch

    expected = tiny[1].generate(torch.tensor([[1, 9, 8]]), max_new_tokens=30, do_sample=False)[0, 3:].tolist()
    with llama_export.load(trained[0], backend=backend) as llm:
        result = llm.generate([1, 9, 8], max_new_tokens=30)
        assert llm.loop.head and result.drafted_tokens > 10 and result.token_ids == expected
    with llama_export.load(trained[0], draft_head=False) as llm:
        assert not llm.loop.head


def test_running_it_imports_no_pytorch(trained):
    code = f"import sys, llama_export; llama_export.load({str(trained[0])!r}).generate('a', max_new_tokens=9)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_verify_passes_it_and_catches_a_guess_that_is_taken_unchecked(trained, eager_to_draft, monkeypatch, backend):
    options = {"prompts": ["Hi"], "new_tokens": 4, "context": 32, "backend": backend}
    report = verify(trained[0], **options)
    assert report.passed and report.draft_head.drafted_tokens and report.draft_head.same == report.draft_head.answers

    def credulous(self, row, choices, *rest, advance=Request.advance):
        advance(self, row, choices if self.prefilling else [*row[1:], choices[-1]], *rest)

    monkeypatch.setattr(Request, "advance", credulous)
    report = verify(trained[0], **options)
    assert not report.passed and "Speculation changes greedy output" in report.failures[0]


def test_verify_does_not_take_prompt_lookups_drafts_for_the_heads(trained, eager_to_draft, monkeypatch):
    monkeypatch.setattr(HeadDrafter, "promise", lambda *_: 0)
    report = verify(trained[0], prompts=["Hi"], new_tokens=4, context=32)
    assert report.passed and report.draft_head.drafted_tokens
    assert any("draft head was NOT checked" in note for note in report.notes)


@pytest.mark.parametrize("flags", [[], ["--no-draft-head"]])
def test_a_server_can_leave_it_unused(trained, monkeypatch, flags):
    loaders = []
    monkeypatch.setattr("llama_export.serve.local.serve", lambda load, _: loaders.append(load))
    command("serve", trained[0], *flags)
    with loaders[0]() as llm:
        assert (llm.loop.head is None) == bool(flags)


def test_an_export_over_it_warns_while_ctrl_c_still_keeps_the_head(tiny, trained, tmp_path, monkeypatch, caplog):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("llama_export.exporting._write_graphs", interrupted)
    folder = shutil.copytree(trained[0], tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        llama_export.export(tiny[0].with_name("checkpoint"), folder, target="cpu")
    assert "has a trained draft head" in caplog.text and contents(folder) == contents(trained[0])


def test_profile_inspect_and_package(trained, tmp_path):
    sweep = "--prompt-tokens", 4, "--new-tokens", 4, "--batch", 1, "--runs", 1
    assert "With its draft head" in command("profile", trained[0], *sweep)
    assert "guessing among 256 tokens" in command("inspect", trained[0])
    command("package", trained[0], "-o", tmp_path / "out", "--runtime", "genai")
    assert not any("draft" in name for name in contents(tmp_path / "out"))


def test_a_damaged_head_is_refused_by_name(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "a")
    data = folder / "draft/model.onnx.data"
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(Error, match=r"draft/model\.onnx\.data has changed.*train-draft \S+/a`"):
        llama_export.load(folder)
    assert "draft/model.onnx.data" in (failure := verify(folder).failures[0]) and "train-draft" in failure
    add_head(folder, manifest := read_manifest(folder), random_head(manifest.config), TRAINING)
    llama_export.load(folder).close()


def test_a_download_brings_its_head_unless_that_reads_another_file(hub, trained, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("llama_export.artifact.hub.cache_folder", lambda: tmp_path / "ours")
    shutil.copytree(trained[0], hub.root / "tiny" / NEW)
    with llama_export.load("me/tiny") as llm:
        assert llm.loop.head
    with pytest.raises(Error, match="Copy it to a folder of your own"):
        llama_export.train_draft(locate("me/tiny"))
    other = shutil.copytree(trained[0], hub.root / "other" / NEW)
    graph = onnx.load(other / "draft/model.onnx", load_external_data=False)
    graph.graph.initializer[0].external_data[0].value = "../tokenizer.json"
    (other / "draft/model.onnx").write_bytes(graph.SerializeToString())
    seal(other, read_manifest(other))
    with pytest.raises(Error, match="which is not its weights"):
        locate("me/other")


def test_a_kill_while_the_head_is_written_leaves_the_artifact_as_it_was(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "a")
    code = f"""if True:
        import os, pathlib
        from llama_export.draft import writer
        from tests.draft.heads import TRAINING, random_head
        writer._write_graphs = lambda folder, *_: ((folder / "model.onnx").write_text("half"), os._exit(9))
        manifest = writer.read_manifest(folder := pathlib.Path({str(folder)!r}))
        writer.add_head(folder, manifest, random_head(manifest.config), TRAINING)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert contents(folder) == contents(trained[0])
    add_head(folder, manifest := read_manifest(folder), random_head(manifest.config), TRAINING)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_the_users_prompts_come_first_and_those_held_out_never(tiny, tmp_path):
    chats = [[{"role": "user", "content": f"Q{n % 20}"}, {"role": "assistant", "content": "A"}] for n in range(40)]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    with llama_export.load(tiny[0], threads=1) as llm:
        prompts, own = Prompts(llm, read_prompts(path)), [llm.codec.encode(chat[:1]) for chat in chats[:20]]
        used = list(islice(prompts.for_training(llm), 80))
    assert len(prompts.held_out) == 2 and all(each in own and each not in used for each in prompts.held_out)
    assert [each in own for each in used] == [True] * 72 + [False] * 8


def test_mistakes_are_refused_before_any_training(tiny, tmp_path):
    folder, bare = shutil.copytree(tiny[0], tmp_path / "a"), export_tiny(tmp_path, seed=1, tokenizer=False)[0]
    old, taken = shutil.copytree(tiny[0], tmp_path / "old"), shutil.copytree(tiny[0], tmp_path / "taken")
    (old / "manifest.json").write_text(replace(read_manifest(old), format_version=1).to_json())
    (taken / "draft").mkdir()
    for name, text in {"empty.txt": "\n", "long.txt": "Hi\n" + "a" * 999, "other.jsonl": '{"question": "Hi"}'}.items():
        (tmp_path / name).write_text(text)
    for folders, options, message in [
        ([folder], {"minutes": 0}, "--minutes must be above 0"),
        ([folder], {"minutes": float("nan")}, "--minutes must be above 0"),
        ([folder, folder], {}, "each only once"),
        ([folder, bare], {}, "different models"),
        ([bare], {}, "no tokenizer.*--prompts"),
        ([old], {}, "format 1"),
        ([taken], {}, "Move it out"),
        ([folder], {"prompts": tmp_path / "empty.txt"}, "holds no prompts"),
        ([folder], {"prompts": tmp_path / "long.txt"}, "line 2: The prompt has"),
        ([folder], {"prompts": tmp_path / "other.jsonl"}, 'line 1: Give a "prompt"'),
    ]:
        with pytest.raises(Error, match=message):
            llama_export.train_draft(*folders, **options)
    assert contents(folder) == contents(tiny[0])


def test_what_would_waste_the_training_is_refused_before_the_first_answer(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("llama_export.draft.training._gather", lambda *_: pytest.fail("it began to answer"))
    folder, old = (shutil.copytree(tiny[0], tmp_path / name) for name in ("a", "old"))
    seal(old, replace(read_manifest(old), hidden_output=False))
    with pytest.raises(Error, match="old is from an earlier release"):
        llama_export.train_draft(folder, old, backend="onnxruntime", threads=1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    with pytest.raises(Error, match="no GPU 1"):
        llama_export.train_draft(folder, device=1)
    monkeypatch.setattr("os.access", lambda path, _: path != tmp_path)  # root may write anywhere
    with pytest.raises(Error, match=f"{tmp_path.name} is read-only"):
        llama_export.train_draft(folder)
