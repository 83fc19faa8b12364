"""The SDK reads a stream's frames alike however they are cut, and raises its own errors for spoiled ones."""

import json
from functools import partial

import numpy as np
import pytest

from tensorpier._http.bodies import FrameReader, Piece, TensorBody
from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, OdlaError
from tests.fuzz.mutations import fuzz, mutate_bytes, mutated_json

NUMBERS = {"name": "y", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": 8}}
WORD = {"name": "word", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 6}}
DATA = np.float32([1, 2]).tobytes() + b"\2\0\0\0hi"
RESPONSE = {"outputs": [NUMBERS, WORD], "parameters": {"queue_time_us": 5, "device_time_us": 7}, "final": True}
ERROR = {"error": "no", "odla_status": "ODLA_TIMEOUT", "infini_status": "x", "http_code": 504, "request_id": "r"}
WORDS = sorted({"resident", "INT8", "BF16"}.union(NUMBERS, RESPONSE, ERROR))


def frame(text, data):
    return len(text).to_bytes(headers.FRAME_LENGTH_BYTES, "little") + text + data


FIRST = frame(json.dumps(RESPONSE | {"final": False}).encode(), DATA)


def spoiled_stream(random):
    if random.random() < 0.3:
        return mutate_bytes(random, FIRST + frame(json.dumps(RESPONSE).encode(), DATA))
    return FIRST + frame(mutated_json(random, random.choice([RESPONSE] * 4 + [ERROR]), WORDS), DATA)


def pieces(data, size, fields):
    return [Piece(fields, data[at : at + size]) for at in range(0, len(data), size)]


def plain(outputs):
    return [(name, array.dtype, array.shape, repr(array.tolist())) for name, array in outputs.items()]


def check(read, reply):
    """Here an internal error is the server's, and so are the words of an error and the size of an output."""
    try:
        in_pieces = read(reply, 7)
    except (OdlaError, MemoryError):
        raise Cause.BAD_REQUEST.error("it is refused") from None
    assert in_pieces == read(reply, 2**20)


def test_frames():
    def read(stream, size):
        reader = FrameReader()
        responses = [plain(outputs) for piece in pieces(stream, size, {}) for outputs in reader.feed(piece)]
        reader.require_ended()
        return responses

    fuzz(spoiled_stream, partial(check, read), inputs=2000)


def test_a_reply_with_tensors():
    def read(text, size):
        body = TensorBody()
        for piece in pieces(text + DATA, size, {headers.JSON_LENGTH: str(len(text))}):
            body.add(piece)
        return plain(body.outputs())

    fuzz(lambda random: mutated_json(random, RESPONSE, WORDS), partial(check, read), inputs=1000)


def test_bytes_after_a_whole_reply_are_refused():
    body, fields = TensorBody(), {headers.JSON_LENGTH: "15"}
    body.add(Piece(fields, b'{"outputs": []}'))
    with pytest.raises(OdlaError, match="longer than its outputs"):
        body.add(Piece(fields, b"x"))
