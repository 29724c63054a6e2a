import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_export.serve.settings import MAX_BODY_BYTES, MAX_EXTRA_TOKENS, MAX_SCHEMA_BYTES, MAX_TOOLS_BYTES, read_key
from tests.serve.servers import HELLO, chanting_llm, serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES = "/v1/responses"
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "a", "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
DEEP = json.loads('{"a":' * 101 + "1" + "}" * 101)


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def refusal(server, *call):
    status, body = server.call(*call)
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return status, body["error"]


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"tools": [{"name": "f", "description": "x" * MAX_TOOLS_BYTES}]}, "tools"),
        ({"tools": [{"name": "f", "parameters": DEEP}]}, "tools"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template_kwargs": {"a": "x" * MAX_TOOLS_BYTES}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"stop_token_ids": [5] * 1025}, "stop_token_ids"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"verbosity": "low"}, "verbosity"),
        ({"web_search_options": {"search_context_size": "low"}}, "web_search_options"),
        ({"temprature": 1}, "temprature"),
        ({"echo": True}, "echo"),
        ({"reuse_prefix": True}, "reuse_prefix"),
        ({"stream_options": {"continuous": True}}, "stream_options.continuous"),
        ({"stream": "yes"}, "stream"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 0}, "n"),
        ({"n": 65}, "n"),
        ({"messages": None}, "messages"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"messages": [{"role": "function", "content": "1"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function.name"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        (schema_format({"const": "x" * MAX_SCHEMA_BYTES}), "response_format.json_schema.schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_parameter_is_named(server, extra, param):
    assert_named(server, CHAT, {"messages": HELLO} | extra, param)


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"reasoning": {"effort": "extreme"}}, "reasoning.effort"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"metadata": DEEP}, "metadata"),
        ({"input": None}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "f", "description": "x" * MAX_TOOLS_BYTES}]}, "tools"),
        ({"text": {"format": {"type": "json_schema", "schema": {"const": "x" * 40_000}}}}, "text.format.schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_parameter_of_a_response_is_named(server, extra, param):
    assert_named(server, RESPONSES, {"input": "a"} | extra, param)


def assert_named(server, path, body, param):
    status, error = refusal(server, path, body)
    assert (status, error["param"]) == (400, param)
    assert error["message"].startswith(param)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (TEXT, b"", 400, "not valid JSON"),
        (TEXT, b'{"prompt": "\xe9"}', 400, "not valid JSON"),
        (TEXT, b"[" * 100_000, 400, "nested too deeply"),
        (TEXT, b"[]", 400, "JSON object"),
        (TEXT, {"prompt": "\ud800"}, 400, "Unicode"),
        (TEXT, {"prompt": [999]}, 400, "vocabulary"),
        (TEXT, {"prompt": HELLO}, 400, CHAT),
        (TEXT, {"prompt": "a", "model": "gpt-4"}, 404, "has 'tiny'"),
        (CHAT, {"messages": []}, 400, "empty"),
        (CHAT, {"messages": HELLO} | schema_format({"type": "nothing"}), 400, "schema"),
        (CHAT, {"messages": HELLO, "logit_bias": {"999": 1}}, 400, "vocabulary"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "no tools"),
        (RESPONSES, {"input": "a" * 300, "stream": True}, 400, "context holds"),
        (RESPONSES, {"input": []}, 400, "empty"),
        ("/tokenize", {"prompt": "\ud800", "add_special_tokens": False}, 400, "Unicode"),
        ("/tokenize", {"prompt": "a" * 4_000_000}, 400, "in parts"),
        ("/tokenize", {"prompt": "a" * (MAX_EXTRA_TOKENS + 201), "add_special_tokens": False}, 400, "in parts"),
        ("/detokenize", {"tokens": [5] * (MAX_EXTRA_TOKENS + 201)}, 400, "in parts"),
        ("/detokenize", {"tokens": [-1]}, 400, "vocabulary"),
        ("/detokenize", {"tokens": ["a"]}, 400, "token ids"),
        (CHAT, None, 405, "POST"),
        ("/v1/moderations", {}, 404, CHAT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_explained(server, path, body, status, words):
    got, error = refusal(server, path, body)
    assert got == status and words in error["message"]


def test_a_long_prompt_has_openais_code(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.completions.create(model="tiny", prompt="x" * 300, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_body_size(server):
    call = b'\xef\xbb\xbf{"prompt": "a",\r\n"max_tokens": 1}'  # as a Windows editor saves it
    assert server.call(TEXT, call.ljust(MAX_BODY_BYTES))[0] == 200
    assert refusal(server, TEXT, call.ljust(MAX_BODY_BYTES + 1))[0] == 413
    assert refusal(server, TEXT, iter([call, b" " * MAX_BODY_BYTES]))[0] == 413  # chunked, so with no length
    assert refusal(server, TEXT, b"", {"Content-Length": str(10**12)})[0] == 413  # without waiting for it


@pytest.mark.parametrize("path", BODIES)
def test_every_route_has_the_same_guards(path):
    with serving(chanting_llm()[0], "secret", key_digest=read_key("secret")) as server:
        body = BODIES[path]
        headers = [{}, {"Authorization": ""}, {"Host": "other.example"}, {"Origin": "null"}, {"Content-Type": "text/a"}]
        assert [server.call(path, body, extra)[0] for extra in headers] == [200, 401, 403, 403, 415]
        assert server.call(path, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
        assert server.call(path, body | {"model": "gpt-4"})[0] == 404
        assert server.call(path, body | {"temprature": 1})[0] == server.call(path, b"[" * 100_000)[0] == 400


NAMES = """prompt messages n stop seed stream_options logprobs echo response_format top_k type role content text user
tools tool_choice tool_calls tool function name arguments parameters assistant required logit_bias stop_token_ids 5
chat_template_kwargs continue_final_message input instructions format reasoning function_call output include tokens"""
names = st.sampled_from(NAMES.split())
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | names,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=400)
@given(path=st.sampled_from([*BODIES]), extra=st.dictionaries(names, values, min_size=1, max_size=2))
def test_no_body_is_a_server_error(server, path, extra):
    assert server.call(path, BODIES[path] | extra)[0] in (200, 400)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Sec-Fetch-Site": "none"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "[::1"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
    ids=str,
)
def test_hosts_and_pages(server, headers, status):
    assert server.call(TEXT, {"prompt": "a", "max_tokens": 1}, headers)[0] == status


def test_a_public_server():
    public = {"host": "0.0.0.0", "key_digest": read_key("secret\r\n"), "allowed_hosts": ("LLM.example",)}
    with serving(chanting_llm()[0], "secret", **public) as server:
        assert server.client.completions.create(model="tiny", prompt="a", max_tokens=2).choices[0].text == "aa"
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secre").models.list()
        for key in ("", "Basic secret", "Bearer é"):
            statuses = [
                server.call(path, None, {"Authorization": key})[0]
                for path in ("/metrics", "/tokenizer_info", TEXT, "/health")
            ]
            assert statuses == [401, 401, 401, 200]
        hosts = ("llm.example:443", "192.0.2.1:8000", "other.example")
        assert [server.call("/v1/models", None, {"Host": host})[0] for host in hosts] == [200, 200, 403]
