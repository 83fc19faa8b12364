"""The HTTP front end's decoders, called without a server or an event loop."""

import contextlib
from unittest import mock

from tensorpier_server.api.http import bodies, json_tensors, json_text, tensor_codec
from tensorpier_server.api.staging import on_heap
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import NOBODY


def steps_of(coroutine):
    """Its result, and in how many turns of the event loop it came."""
    for steps in range(1, 10**9):
        try:
            coroutine.send(None)
        except StopIteration as end:
            return end.value, steps
    raise AssertionError


def finish(coroutine):
    return steps_of(coroutine)[0]


def parse(text, kind):
    return finish(bodies.parse(text, kind))


def decode_tensor(label, element, shape, text):
    return finish(json_tensors.decode(label, element, shape, memoryview(text), on_heap, lambda _: None))


def encode_tensor(array):
    return b"".join(json_tensors.encode("x", array))


def decoding(text, binary, kind, open_protocol):
    return tensor_codec.decode(text, binary, kind, open_protocol, on_heap, RequestContext(NOBODY, 0.0), 2**28)


def decode_body(*arguments):
    return finish(decoding(*arguments))


@contextlib.contextmanager
def in_pieces_of(size):
    """Short texts are then read as long ones are."""
    with mock.patch.object(json_text, "PIECE_BYTES", size), mock.patch.object(bodies, "PARSED_AT_ONCE_BYTES", size):
        yield
