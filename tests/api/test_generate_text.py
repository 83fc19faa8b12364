"""Triton's `generate` routes, and tritonclient over gRPC, for a model that generates text."""

import json

import numpy as np
import pytest

from tests.support.text_server import CHAT, GREEDY, PROMPT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # of OpenAI's plain completions


@pytest.fixture(scope="module")
def due(text_server):
    return text_server.openai().completions.create(model="chat", prompt=PROMPT, **GREEDY).choices[0].text


def generate(server, body):
    reply = server.http("POST", "/v2/models/chat/generate", body)
    assert reply.code == 200, reply.body
    return reply.json()


def events(server, body):
    reply = server.http("POST", "/v2/models/chat/generate_stream", body)
    assert reply.code == 200, reply.body
    return [json.loads(event.removeprefix(b"data: ")) for event in reply.body.split(b"\n\n")[:-1]]


@pytest.mark.parametrize(
    "fields",
    [
        GREEDY,
        {"parameters": GREEDY},
        {"sampling_parameters": GREEDY},
        {"sampling_parameters": json.dumps(GREEDY), "exclude_input_in_output": True},
    ],
)
def test_generate_is_whole_and_generate_stream_streams(text_server, due, fields):
    body = {"text_input": PROMPT, "id": "7", **fields}
    whole = {"id": "7", "model_name": "chat", "model_version": "1", "text_output": due}
    assert generate(text_server, body) == generate(text_server, body | {"stream": True}) == whole
    assert len(pieces := events(text_server, body)) > 1
    assert "".join(piece["text_output"] for piece in pieces) == due
    assert events(text_server, body | {"stream": False}) == [whole]


def test_lists_and_objects_keep_their_types(text_server, due):
    stop = next(letter for letter in due[1:] if letter.isalpha())
    reply = generate(
        text_server, {"text_input": PROMPT, "parameters": {"stop": [stop], "return_finish_reason": True, **GREEDY}}
    )
    assert (reply["text_output"], reply["finish_reason"]) == (due.partition(stop)[0], "stop")
    answer = text_server.openai().chat.completions.create(model="chat", messages=CHAT, **GREEDY).choices[0].message
    assert generate(text_server, {"messages": CHAT, **GREEDY})["text_output"] == answer.content
    assert generate(text_server, {"text_input": PROMPT, "n": 2, **GREEDY})["index"] == [0, 1]
    for name, value in ("best_of", 2), ("exclude_input_in_output", False):
        refused = text_server.http("POST", "/v2/models/chat/generate_stream", {"messages": CHAT, name: value})
        assert (refused.code, name in refused.json()["error"]) == (400, True)


def test_an_output_repeats_its_prompt_if_asked(text_server, due):
    body = {"text_input": PROMPT, "exclude_input_in_output": False, **GREEDY}
    assert "".join(piece["text_output"] for piece in events(text_server, body)) == PROMPT + due
    texts = generate(text_server, body | {"text_input": ["Boats", PROMPT], "n": 2})["text_output"]
    assert ([each[:5] for each in texts[:2]], texts[2:]) == (["Boats"] * 2, [PROMPT + due] * 2)


def test_tritonclient_gets_a_whole_reply_or_tokens(text_server, due):
    from tests.support.stock_stream import StockStream

    key = {"authorization": f"Bearer {text_server.key}"}
    inputs = {"text_input": np.array([PROMPT], object), "sampling_parameters": np.array([json.dumps(GREEDY)], object)}
    inputs["exclude_input_in_output"] = np.array([True])
    with StockStream(text_server, **key) as stream:
        tensors = [stream.stock.tensor(name, array) for name, array in inputs.items()]
        assert stream.client.infer("chat", tensors, headers=key).as_numpy("text_output").tolist() == [due.encode()]
        for streams, empty_final in (True, False), (True, True), (False, False):
            stream.send("chat", inputs | {"stream": [streams]}, request_id="9", enable_empty_final_response=empty_final)
            pieces, is_final = [], False
            while not is_final:
                response = (result := stream.reply()).get_response()
                is_final = response.parameters["triton_final_response"].bool_param
                pieces += result.as_numpy("text_output").tolist()
                assert response.id == "9"
            assert (b"".join(pieces).decode(), len(pieces) > 1) == (due, streams)
