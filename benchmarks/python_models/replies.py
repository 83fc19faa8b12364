"""Calls each model of the repository through stock tritonclient, and gives the replies as plain data."""

import json
import queue
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

REPOSITORY = Path(__file__).with_name("repository")
# What Triton 2.51 replied. The benchmark writes it, and a test holds us to it.
TRITONS = Path(__file__).with_name("triton_replies.json")
# The servers word their errors differently, and must agree on the status and on these.
_PHRASES = ("negative", "too much", "it ran out", "START flag", "correlation ID", "Request for unknown model")


def _tensors(library, arrays):
    inputs = [library.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)) for name, each in arrays.items()]
    return [tensor.set_data_from_numpy(array) for tensor, array in zip(inputs, arrays.values(), strict=True)]


def _plain(reply):
    if isinstance(reply, InferenceServerException):
        return {"status": reply.status(), "says": [each for each in _PHRASES if each in reply.message()]}
    response = reply.get_response()
    names = (
        [each["name"] for each in response["outputs"]]
        if isinstance(response, dict)
        else [each.name for each in response.outputs]
    )
    arrays = {name: reply.as_numpy(name) for name in names}
    return {
        name: json.loads(array.flat[0]) if name == "facts" else [str(array.dtype), repr(array.tolist())]
        for name, array in arrays.items()
    }


def _unary(library, address):
    def call(model, arrays, outputs=(), **options):
        try:
            wanted = list(map(library.InferRequestedOutput, outputs)) or None
            return _plain(client.infer(model, _tensors(library, arrays), outputs=wanted, **options))
        except InferenceServerException as error:
            return _plain(error)

    def step(sequence, x, start=False, end=False):
        return call("sequence", {"x": np.int32([[x]])}, sequence_id=sequence, sequence_start=start, sequence_end=end)

    x, words = np.float32([[1, 2, 3], [4, 5, 6]]), np.array([["zoë".encode(), b""], [b"a\0b", b"c"]], object)
    with library.InferenceServerClient(address) as client:
        yield (
            "plain",
            call("plain", {"x": x, "words": words}, request_id="first", parameters={"a": 1, "b": "c", "d": True}),
        )
        yield "plain", call("plain", {"x": x}, ["sum", "facts"])
        yield "plain", call("plain", {"x": -x})
        yield "plain", call("plain", {"x": 1000 * x})
        yield "plain", call("plain", {"x": np.ones((9, 1), np.float32)})
        yield "plain", call("absent", {"x": x})
        yield "calling", call("calling", {"x": x[:1]})
        yield "calling", call("calling", {"x": -x[:1]})
        for arguments in [(7, 1, True), (8, 10, True), (8, 20), (7, 2), (7, 3, False, True), (8, 30), (7, 4), (0, 1)]:
            yield "sequence", step(*arguments)
        for arguments in [(9, 5, True), (8, 1, True), (9, 5, False, True), (8, 1, False, True)]:
            yield "sequence", step(*arguments)


def _streamed(address):
    replies = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for count in (3, 0, -2, 1):
            inputs = _tensors(tritonclient.grpc, {"count": np.int32([count])})
            client.async_stream_infer("decoupled", inputs, request_id=str(count), enable_empty_final_response=True)
            while not isinstance(reply := replies.get(timeout=60), Exception):
                response = reply.get_response()
                is_final = response.parameters["triton_final_response"].bool_param
                yield "decoupled", [response.id, is_final, _plain(reply)]
                if is_final:
                    break
            else:
                yield "decoupled", _plain(reply)


def collect(addresses):
    """By protocol and kind of model."""
    found = {}
    for protocol, replies in (
        ("http", _unary(tritonclient.http, addresses["http"])),
        ("grpc", _unary(tritonclient.grpc, addresses["grpc"])),
        ("grpc", _streamed(addresses["grpc"])),
    ):
        for kind, reply in replies:
            found.setdefault(f"{kind} over {protocol}", []).append(reply)
    return found
