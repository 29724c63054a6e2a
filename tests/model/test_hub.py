"""The real Hugging Face client, against a small hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import transformers
from huggingface_hub import constants
from tokenizers import Tokenizer

from llama_torch.checkpoint import open_checkpoint, read_config
from llama_torch.errors import Error
from tests.checkpoints import SMOL_135M, tiny_model
from tests.model.parity import edit_json, error_against
from tests.model.test_lora import train

OLD, NEW = "a" * 40, "b" * 40
REVISIONS = {"v1": OLD, "main": NEW, OLD: OLD, NEW: NEW}


class Hub(BaseHTTPRequestHandler):
    """Serves me/NAME at a commit from ROOT/NAME/COMMIT."""

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").split("/", 5)
        _, _, name, action, revision, *file = parts
        commit = REVISIONS.get(revision)
        folder = self.server.root / name / str(commit)
        if not folder.parent.exists():
            return self.reply(404, **{"X-Error-Code": "RepoNotFound"})
        if not folder.exists():
            return self.reply(404, **{"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            if name == "gated":
                return self.reply(401, **{"X-Error-Code": "GatedRepo"})
            self.server.fetched.add(file[0])
            body = (folder / file[0]).read_bytes()
            return self.reply(200, body, ETag=hashlib.sha256(body).hexdigest(), **{"X-Repo-Commit": commit})
        files = [
            {"type": "file", "path": (inner := path.relative_to(folder).as_posix()), "rfilename": inner}
            | {"size": len(body := path.read_bytes()), "oid": hashlib.sha1(body).hexdigest()}
            for path in folder.rglob("*")
            if path.is_file()
        ]
        answer = files if action == "tree" else {"id": f"me/{name}", "sha": commit, "siblings": files}
        return self.reply(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path, set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_revision_is_pinned_and_only_needed_files_are_fetched(hub):
    old, new = tiny_model(seed=1), tiny_model(seed=2)
    old.save_pretrained(hub.root / "tiny" / OLD, max_shard_size="200KB")
    new.save_pretrained(hub.root / "tiny" / NEW)
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors", "params.json", "modeling.py"):
        (hub.root / "tiny" / NEW / unwanted).write_text("unwanted")

    read_config("me/tiny")
    assert hub.fetched == {"config.json"}
    assert error_against(new, open_checkpoint("me/tiny")) < 1e-4
    assert hub.fetched == {"config.json", "generation_config.json", "model.safetensors"}
    origin = open_checkpoint("me/tiny", "v1").origin
    assert (origin["model"], origin["revision"]) == ("me/tiny", OLD)
    assert error_against(old, open_checkpoint(**origin)) < 1e-4


def test_unsupported_model_is_refused_before_its_weights_download(hub):
    tiny_model().save_pretrained(hub.root / "other" / NEW)
    edit_json(hub.root / "other" / NEW / "config.json", model_type="gemma")
    with pytest.raises(Error, match="gemma"):
        open_checkpoint("me/other")
    assert hub.fetched == {"config.json"}


def test_offline_uses_the_cache(hub, monkeypatch):
    model = tiny_model()
    model.save_pretrained(hub.root / "tiny" / NEW)
    open_checkpoint("me/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert error_against(model, open_checkpoint("me/tiny")) < 1e-4
    with pytest.raises(Error, match="HF_HUB_OFFLINE"):
        open_checkpoint("me/uncached")


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("me/typo", None, "Check its spelling"),
        ("me/gated", "v9", "no revision 'v9'"),
        ("me/gated", None, "is gated.*HF_TOKEN"),
    ],
)
def test_hub_refusal_names_its_cure(hub, model, revision, message):
    tiny_model().config.save_pretrained(hub.root / "gated" / NEW)
    with pytest.raises(Error, match=message):
        open_checkpoint(model, revision)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_on_the_hub_pins_itself_and_its_base(hub):
    merged = train(hub.root)
    edit_json(hub.root / "adapter/adapter_config.json", base_model_name_or_path="me/tiny", revision="v1")
    for source, name, commit in [("base", "tiny", OLD), ("adapter", "tuned", NEW)]:
        (hub.root / name).mkdir()
        (hub.root / source).rename(hub.root / name / commit)
    origin = open_checkpoint("me/tuned").origin
    assert origin == {"model": "me/tiny", "revision": OLD, "lora": f"me/tuned@{NEW}", "rope_scaling": None}
    assert error_against(merged, open_checkpoint(**origin)) < 1e-4


@pytest.mark.hub
def test_real_checkpoints_text_matches_transformers():
    text, theirs = open_checkpoint(SMOL_135M).text, transformers.AutoTokenizer.from_pretrained(SMOL_135M)
    sample = "<|im_start|>user\ndef f():\n    return '你好 🦙', 2027<|im_end|>"
    assert Tokenizer.from_str(text.tokenizer_json).encode(sample).ids == theirs(sample).input_ids
    assert (text.chat_template, text.stop_token_ids) == (theirs.chat_template, (theirs.eos_token_id,))
