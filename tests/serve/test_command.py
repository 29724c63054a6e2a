"""`llama-export serve` as a process."""

import json
import shutil
import signal
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from typer.testing import CliRunner

import llama_export
from llama_export import Error
from llama_export.cli import app
from tests.generation.models import export_tiny
from tests.serve.servers import HELLO, command, eventually

TEXT = "/v1/completions"


def refused(*arguments):
    error = CliRunner().invoke(app, ["serve", *map(str, arguments)], env={"LLAMA_EXPORT_API_KEY": None}).exception
    assert isinstance(error, Error)
    return str(error)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--host", "0.0.0.0"], "LLAMA_EXPORT_API_KEY"),
        (["--host", ""], "LLAMA_EXPORT_API_KEY"),
        (["--api-key", " "], "API key must"),
        (["--allow-host", "https://llm.example"], "bare name"),
        (["--replicas", "2"], "--ray"),
    ],
)
def test_bad_options(tmp_path, arguments, words):
    assert words in refused(tmp_path, *arguments)


def test_a_taken_port_and_a_missing_tokenizer(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refused(tiny[0], "--port", taken.getsockname()[1])
    assert "no tokenizer" in refused(export_tiny(tmp_path, tokenizer=False)[0])


@pytest.mark.parametrize(("module", "arguments", "extra"), [("uvicorn", [], "serve"), ("ray", ["--ray=local"], "ray")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, arguments, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"llama-export[{extra}]" in refused(tmp_path, *arguments)


def test_a_chat_template_from_a_file(tiny, tmp_path):
    file = tmp_path / "chat.jinja"
    assert "Cannot read" in refused(tiny[0], "--chat-template", file)
    file.write_text("{% for m in messages %}")
    assert "template is broken" in refused(tiny[0], "--chat-template", file)
    file.write_bytes(b"\xef\xbb\xbf{% for m in messages %}\r\nQ: {{ m.content }}\r\n{% endfor %}A:\r\n")  # from Windows
    with command(tiny[0], "--threads", 1, "--chat-template", file, log=tmp_path / "log") as (_, server):
        tokens = server.call("/tokenize", {"messages": HELLO})[1]["tokens"]
        assert server.call("/detokenize", {"tokens": tokens})[1]["prompt"] == "Q: Hello\nA:"
        usage = server.call("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1})[1]["usage"]
        assert usage["prompt_tokens"] == len(tokens)


def events(response):
    *chunks, end = (event.removeprefix("data: ") for event in response.read().decode().strip().split("\n\n"))
    assert end == "[DONE]"
    return [json.loads(chunk)["choices"][0] for chunk in chunks]


def test_sigterm_drains_and_no_prompt_is_logged(tiny, tmp_path):
    log = tmp_path / "log"
    with command(tiny[0], "--threads", 1, log=log, key="sesame") as (process, server):
        listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
        assert server.call("/v1/models")[1]["data"][0]["id"] == tiny[0].name
        assert server.call("/v1/models?private", None, {"Authorization": "Bearer private"})[0] == 401
        assert server.call(TEXT, {"prompt": "private" * 99})[0] == 400
        call = {"prompt": "private", "max_tokens": 150, "n": 30, "ignore_eos": True, "stream": True}
        with closing(server.send(TEXT, call)) as connection:
            response = connection.getresponse()
            process.terminate()
            assert Counter(choice["finish_reason"] for choice in events(response))["length"] == 30
        assert process.wait(20) == 0
    assert not any(word in log.read_text() for word in ("private", "sesame", "Traceback"))


def test_a_default_artifact_is_served_in_a_batch(tiny, tmp_path):
    folder = llama_export.export(tiny[0].parent / "checkpoint", tmp_path / "default", target="cpu")
    with command(folder, "--threads", 1, log=tmp_path / "log") as (_, server):
        call = {"prompt": "a", "max_tokens": 40, "n": 2, "ignore_eos": True, "stream": True, "logprobs": 0}
        with closing(server.send(TEXT, call)) as connection:
            order = [choice["index"] for choice in events(connection.getresponse())]
    assert order != sorted(order)  # the second began before the first ended


def test_a_template_that_loops_fails_its_calls_and_sigterm_works(tiny, tmp_path):
    checkpoint = shutil.copytree(tiny[0].parent / "checkpoint", tmp_path / "checkpoint")
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (checkpoint / "chat_template.jinja").write_text("{% if messages[0].content == 'Hello' %}" + loop + "{% endif %}a")
    folder = llama_export.export(checkpoint, tmp_path / "looping", target="cpu")
    with command(folder, "--threads", 1, log=tmp_path / "log") as (process, server):
        for _ in range(3):
            status, body = server.call("/v1/chat/completions", {"messages": HELLO})
            assert status == 400 and "template" in body["error"]["message"]
        assert server.call(TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200
        process.terminate()
        assert process.wait(20) == 0


def test_a_second_ctrl_c_ends_the_calls_with_an_error(tiny, tmp_path):
    with command(tiny[0], "--threads", 1, log=(log := tmp_path / "log")) as (process, server):
        call = {"prompt": "a", "max_tokens": 150, "n": 64, "ignore_eos": True, "stream": True, "logprobs": 20}
        with closing(server.send(TEXT, call)) as connection:
            response = connection.getresponse()
            process.send_signal(signal.SIGINT)
            eventually(lambda: "Finishing" in log.read_text())
            process.send_signal(signal.SIGINT)
            assert b"shutting down" in response.read()
        assert process.wait(20) == 0
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
def test_soak(tiny, llm, tmp_path):
    """64 clients, and rounds of 1,000 requests of which four in ten misbehave."""
    prompts = [f"{number} is my number" for number in range(1000)]
    expected = llm.generate_batch(prompts, max_new_tokens=8, ignore_eos=True)
    assert len({result.text for result in expected}) > 100

    def client(number):
        call = {"prompt": prompts[number], "max_tokens": 8, "ignore_eos": True, "echo": True}
        text = prompts[number] + expected[number].text
        match number % 10:
            case 0:
                server.send(TEXT, call | {"max_tokens": 150}).close()
            case 1:
                with closing(server.send(TEXT, call | {"max_tokens": 150, "stream": True})) as connection:
                    assert connection.getresponse().readline().startswith(b"data: ")
            case 2:
                assert server.call(TEXT, {"prompt": "long " * 20_000})[0] == 400
            case 3:
                assert server.call(TEXT, json.dumps(call).encode()[: number % 37])[0] == 400
            case 4 | 5 | 6:
                assert server.call(TEXT, call)[1]["choices"][0]["text"] == text
            case _:
                with closing(server.send(TEXT, call | {"stream": True})) as connection:
                    assert "".join(choice["text"] for choice in events(connection.getresponse())) == text

    with command(tiny[0], "--threads", 1, log=tmp_path / "log") as (process, server), ThreadPoolExecutor(64) as clients:
        resident = []
        for _ in range(8):
            list(clients.map(client, range(1000)))
            eventually(lambda: not server.metric("sequences"))
            resident.append(psutil.Process(process.pid).memory_info().rss)
        statuses = {s.labels["status"] for s in server.samples() if s.name.endswith("responses_total")}
        assert statuses <= {"200", "400", "499"}
        # 800 left before any reply, and most of those never became sequences. 800 more left a stream, some too late.
        assert server.metric("responses_total", status="499") > 400
        assert server.metric("finished_total", reason="cancelled") > 100
    print("resident MB after each round:", [round(size / 1e6, 1) for size in resident])
    assert resident[-1] - resident[4] < 3e6  # the first five rounds add about 6 MB, and then it levels off
    assert (tmp_path / "log").read_text().count("\n") == 1
