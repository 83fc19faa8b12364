"""What OpenAI's routes answer without a Hugging Face model: the list of models, and refusals."""

import gzip
import json

import pytest

from tests.support.metrics import Growth

CHAT = {"model": "scale", "messages": [{"role": "user", "content": "Hello"}]}
EMBED = {"model": "scale", "input": "a text"}
RERANK = {"model": "scale", "query": "q", "documents": ["a"]}
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
LONG = 100_000  # over what is parsed in one step


def form(**fields):
    parts = (
        f'--edge\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n' for name, value in fields.items()
    )
    return "".join(parts) + "--edge--\r\n"


def error_of(reply, code):
    body = reply.json()
    assert reply.code == code, body
    assert set(body["error"]) == {"message", "type", "param", "code"}
    assert reply.headers["odla-status"] == body["error"]["code"] == body["odla_status"]
    assert reply.headers["x-should-retry"] == "false"
    assert reply.headers["x-request-id"]
    return body["error"]


def test_models_are_listed_and_found(server):
    listed = server.http("GET", "/v1/models").json()
    ready = {state["name"] for state in server.http("POST", "/v2/repository/index", {"ready": True}).json()}
    assert listed["object"] == "list"
    assert [card["id"] for card in listed["data"]] == sorted(ready)
    assert server.http("GET", "/v1/models/sc%61le").json() in listed["data"]
    for name in "a%2Fb", "scale%2Finfer":
        assert name.replace("%2F", "/") in error_of(server.http("GET", f"/v1/models/{name}"), 404)["message"]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", EMBED, "model", "not a Hugging Face model, but /v1/embeddings needs a model for embedding"),
        ("/v1/embeddings", EMBED | {"input": ["a" * LONG, "1" * LONG]}, "model", "Hugging Face"),
        ("/v1/embeddings", EMBED | {"input": [[1, 2] * LONG, [3]]}, "model", "Hugging Face"),
        ("/v1/embeddings", {"input": "a"}, "model", "lacks"),
        ("/v1/embeddings", EMBED | {"input": None, "user": "a" * LONG}, "input", "lacks"),
        ("/v1/embeddings", EMBED | {"input": []}, "input", "one or more"),
        ("/v1/embeddings", EMBED | {"input": ["a", 1]}, "input", "malformed"),
        ("/v1/embeddings", EMBED | {"input": [[1], 2]}, "input", "only such lists"),
        ("/v1/embeddings", EMBED | {"input": [2**40]}, None, "INT32"),
        ("/v1/embeddings", EMBED | {"encoding_format": "int8"}, "encoding_format", "int8"),
        ("/v1/embeddings", EMBED | {"dimension": 3}, "dimension", "unknown"),
        ("/v2/rerank", RERANK, "model", "rerank"),
        ("/v1/rerank", RERANK | {"documents": [{"image": "a"}]}, "documents", "image"),
        ("/v1/rerank", RERANK | {"top_n": 0}, "top_n", ">= 1"),
        ("/v2/rerank", RERANK | {"max_tokens_per_doc": 9}, "max_tokens_per_doc", "not supported"),
        ("/v1/chat/completions", CHAT | {"stream": True}, "model", "text-generation"),
        ("/v1/chat/completions", CHAT | {"messages": [{"content": "1" * LONG}]}, "model", "text-generation"),
        ("/v1/chat/completions", CHAT | {"tools": [], "audio": None, "store": False, "user": "u"}, "model", "Hugging"),
        ("/v1/chat/completions", CHAT | {"tools": [{"type": "function"}]}, "tools", "not supported"),
        ("/v1/chat/completions", CHAT | {"tool_choice": "auto"}, "tool_choice", 'send "none"'),
        ("/v1/chat/completions", CHAT | {"store": True}, "store", "not supported"),
        ("/v1/chat/completions", CHAT | {"stream": "yes"}, "stream", "bool"),
        ("/v1/completions", {"model": "scale", "prompt": "a", "echo": True}, "echo", "not supported"),
        ("/v1/completions", {"model": "scale", "prompt": "a", "best_of": 2}, "best_of", "not supported"),
        ("/v1/completions", {"model": "scale", "prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        ("/v1/completions", "{", None, "not valid JSON"),
        ("/v1/chat/completions", '{"messages":' + "[" * 30_000, None, "nested too deeply"),
        ("/v1/chat/completions", '{"messages":' + "[" * LONG, None, "nested too deeply"),
        ("/v1/audio/transcriptions", form(model="scale", file="a" * LONG), "model", "automatic-speech-recognition"),
        ("/v1/audio/transcriptions", form(model="scale"), "file", "lacks"),
        ("/v1/audio/transcriptions", form(model="m", file="a", response_format="srt"), "response_format", "'srt'"),
        ("/v1/audio/transcriptions", form(model="m", file="a", prompt="Ada"), "prompt", "not supported"),
        ("/v1/audio/transcriptions", form(model="m", file="a")[:-12], None, "ends before"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(server, path, body, param, words):
    error = error_of(server.http("POST", path, body, FORM if "audio" in path else {}), 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param), error
    assert words in error["message"]


def test_refusals_before_the_handler_have_the_same_shape(server, strict_server):
    assert "not found" in error_of(server.http("POST", "/v1/embeddings", EMBED | {"model": "none"}), 404)["message"]
    for path in "/v1/responses", "/chat/completions":
        assert "/v1/chat/completions" in error_of(server.http("POST", path, CHAT), 404)["message"]
    error_of(reply := server.http("GET", "/v1/completions"), 405)
    assert reply.headers["allow"] == "POST"
    error_of(server.http("POST", "/v1/rerank", RERANK, {"Origin": "http://elsewhere.test"}), 403)
    error_of(server.http("GET", "/v1/models?a", None, {f"h{count}": "1" for count in range(300)}), 413)
    error_of(strict_server.http("POST", "/v1/embeddings", EMBED | {"input": "a" * 2**21}), 413)
    error_of(server.http("POST", "/v1/chat/completions", CHAT | {"messages": ["a" * 5 * 2**20]}), 413)
    assert isinstance(server.http("POST", "/v1/models/none/infer", {"inputs": []}).json()["error"], str)


def test_a_compressed_request_is_read_and_counted_for_its_model(server):
    growth, body = Growth(server), gzip.compress(json.dumps(EMBED).encode())
    assert error_of(server.http("POST", "/v1/embeddings", body, {"Content-Encoding": "gzip"}), 400)["param"] == "model"
    assert growth(target="scale", status="ODLA_INVALID_PARAM") == 1
