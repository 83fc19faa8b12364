"""Whatever a body for OpenAI's routes holds, it is refused with a reason, or its texts reach the engine unchanged."""

from types import SimpleNamespace

import numpy as np
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.http.exchange import Head, Request
from tensorpier_server.api.http.openai.routes import POSTS
from tensorpier_server.api.scope import RequestScope
from tests.fuzz.mutations import fuzz, mutate_bytes, mutated_json
from tests.fuzz.readings import read_json
from tests.support.http_codec import finish, in_pieces_of

TEXTS = ["Boats", ['a "text", [1]', "Grüße 🌊" * 9], [5, 6, 7], [[1, 2, 3], [4], [5, 6]]]
BODIES = [
    *(("/v1/embeddings", {"input": texts, "encoding_format": "base64", "dimensions": 8}) for texts in TEXTS),
    *(("/v1/completions", {"prompt": texts, "logprobs": 2, "echo": False, "stop": ["a"]}) for texts in TEXTS),
    ("/v1/rerank", {"query": "q", "documents": ["a", {"text": "b"}], "top_n": 1, "priority": 1}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "tools": [], "stream_options": {}}),
]
WORDS = sorted({"model", "user", "truncate"}.union(*(body for _, body in BODIES)))
PART = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
FORM = PART % (b"model", b"m") + PART % (b"language", b"en") + PART % (b"file", b"RIFF\r\n--ed\0") + b"--edge--\r\n"


class Reached(Exception):
    """Stops a request at the engine, and holds its inputs."""


def inputs_for(path, body):
    async def infer(request, _):
        raise Reached(dict(request.inputs))

    def stream(*_):
        raise Cause.NOT_OFFERED.error("a stream needs an event loop")

    settings = SimpleNamespace(access_log=False)
    engine = SimpleNamespace(max_request=2**28, infer=infer, stream=stream, is_traced=False, settings=settings)
    head = Head("POST", path, {b"content-type": b"multipart/form-data; boundary=edge"})
    request = Request(head, RequestScope(engine, "http", path), engine.max_request)
    request.body = body
    try:
        finish(POSTS[path](engine, request))
    except Reached as reached:
        return reached.args[0]
    raise AssertionError("it was answered without the engine")


def spoiled_body(random):
    path, body = random.choice(BODIES)
    return path, mutated_json(random, {"model": "m", **body}, WORDS)


def check_body(given):
    inputs, body = inputs_for(*given), read_json(given[1])
    if "documents" in inputs:
        documents = [each["text"] if isinstance(each, dict) else each for each in body["documents"]]
        assert [each.decode() for each in inputs["documents"]] == documents
        return
    texts = body.get("input" if given[0] == "/v1/embeddings" else "prompt")
    if "messages" in inputs:
        assert read_json(inputs["messages"][0]) == body["messages"]
    elif "text_input" in inputs:
        assert [each.decode() for each in inputs["text_input"]] == ([texts] if isinstance(texts, str) else texts)
    elif "input_lengths" in inputs:
        rows = np.split(inputs["input_ids"], np.cumsum(inputs["input_lengths"])[:-1])
        assert [row.tolist() for row in rows] == [list(map(float, row)) for row in texts]
    else:
        assert inputs["input_ids"].tolist() == list(map(float, texts))


@pytest.mark.parametrize("piece_bytes", [40, 4096])
def test_json_bodies(piece_bytes):
    with in_pieces_of(piece_bytes):
        fuzz(spoiled_body, check_body, inputs=1500)


def test_forms():
    def check(body):
        assert b"\r\n\r\n%b\r\n--edge" % inputs_for("/v1/audio/transcriptions", body)["audio"][0] in body

    fuzz(lambda random: mutate_bytes(random, FORM), check, inputs=1500)
