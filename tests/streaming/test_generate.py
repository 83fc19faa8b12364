"""Triton's routes `generate` and `generate_stream`."""

import contextlib
import http.client
import json

import pytest

from tests.support.server import wait_until
from tests.support.streaming_models import events_from, log_lines


def generate(server, model, body):
    return server.http("POST", f"/v2/models/{model}/generate", body)


def test_fields_are_inputs_or_else_parameters(streaming):
    body = {"id": "a", "text_input": "é\n", "stream": False, "parameters": {"grid": [1, 2, 3, 4], "top_p": 0.5}}
    reply = generate(streaming, "echo/versions/1", body).json()
    seen = json.loads(reply.pop("seen"))
    assert reply == {"id": "a", "model_name": "echo", "model_version": "1", "text_output": "é\n"}
    assert seen == {
        "id": "a",
        "parameters": {"stream": False, "top_p": 0.5},
        "shapes": {"text_input": [1], "grid": [1, 2, 2]},
    }


def test_any_model_takes_lists_of_any_length(streaming):
    assert generate(streaming, "scale", {"x": [[1, 2], [3, 4]]}).json()["y"] == [2, 4, 6, 8]
    texts = [f"[{number}]: {{" for number in range(20_000)]
    reply = generate(streaming, "echo", {"grid": [[[1, 2]], [[3, 4]]], "parameters": {"text_input": texts}}).json()
    assert (reply["text_output"], json.loads(reply["seen"])["shapes"]["grid"]) == (texts, [2, 1, 2])


@pytest.mark.parametrize("length", [2, 40_000])
def test_undeclared_inputs_are_typed_by_their_values(streaming, length):
    body = {"text": "1.5", "flag": False, "counts": [[1], [-2]], "scores": [1] * length + [0.5], "priority": 1}
    reply = generate(streaming, "plain", body).json()
    assert reply["types"] == ["|O (1,)", "|b1 (1,)", "<i8 (2, 1)", f"<f4 ({length + 1},)"]
    assert (reply["text"], reply["flag"], reply["scores"]) == ("1.5", False, body["scores"])


def test_an_undeclared_output_can_be_classified(streaming):
    tensor = {"name": "x", "datatype": "INT32", "shape": [2], "data": [[1, 7]]}
    body = {"inputs": [tensor], "outputs": [{"name": "x", "parameters": {"classification": 1}}]}
    assert streaming.http("POST", "/v2/models/plain/infer", body).json()["outputs"][0]["data"] == ["7:1"]


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("model", "body", "code", "phrase"),
    [
        ("absent", {}, 404, "unknown model"),
        ("echo/versions/9", {}, 404, "9"),
        ("echo", {"text_input": None}, 400, "'text_input' is missing"),
        ("echo", {"text_input": 1}, 400, "must be strings"),
        ("echo", {"text_input": "a", "grid": [1, 2, 3]}, 400, "cannot fill its shape"),
        ("echo", {"text_input": "a", "parameters": 1}, 400, "must be an object"),
        ("echo", {"text_input": "a", "timeout": "soon"}, 400, "timeout"),
        ("echo", {"text_input": "a", "seed": 2**64}, 400, "64 bits"),
        ("echo", [], 400, "object"),
        ("echo", "{", 400, "JSON"),
    ],
)
def test_an_early_failure_has_its_status(streaming, route, model, body, code, phrase):
    reply = streaming.http("POST", f"/v2/models/{model}/{route}", body)
    assert (reply.code, phrase in reply.json()["error"]) == (code, True), reply.body


def test_generate_takes_exactly_one_response(streaming):
    assert generate(streaming, "count", {"count": 1}).json()["number"] == 0
    for count in (0, 2, -1):
        reply = generate(streaming, "count", {"count": count})
        assert (reply.code, "generate_stream" in reply.json()["error"]) == (400, True)


def test_events_come_as_they_are_made_and_a_late_failure_is_one(streaming, gate):
    with events_from(streaming.address("http"), {"count": 2, "gate": str(gate), "ending": "error"}) as events:
        assert next(events) == {"model_name": "count", "model_version": "1", "number": 0, "data": []}
        gate.unlink()
        second, failure = events
    assert (second["number"], "out of words" in failure["error"]) == (1, True)


def test_a_hang_up_cancels_the_request(streaming, tmp_path):
    log = tmp_path / "log"
    with events_from(streaming.address("http"), {"count": -1, "pause": 0.005, "log": str(log)}) as events:
        next(events)
    wait_until(lambda: "ended" in log_lines(log))


def test_a_connection_serves_on_after_a_stream(streaming):
    with contextlib.closing(http.client.HTTPConnection(streaming.address("http"), timeout=60)) as connection:
        for count in (0, 3, 3):
            connection.request("POST", "/v2/models/count/generate_stream", json.dumps({"count": count}))
            assert connection.getresponse().read().count(b"data: ") == count
