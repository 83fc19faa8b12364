"""The HTTP transports hand a reply over as it comes. The test plays the server, so that it decides when bytes come."""

import asyncio
import contextlib
import itertools
import json
import socket
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorpier
from tensorpier._calls import Endpoint
from tensorpier._http.bodies import TensorBody
from tensorpier._http.messages import Link, ReplyReader, Request
from tensorpier._stops import Stop
from tests.support.arrays import assert_same_bits
from tests.support.either_client import KINDS, client_of

SUCCESS = b"HTTP/1.1 200 OK\r\nodla-status: ODLA_SUCCESS\r\n"
CHUNKED = b"transfer-encoding: chunked\r\n\r\n"
EVENTS = Request("GET", "/events")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(30)
        yield listening


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def accept(listener, response):
    peer, _ = listener.accept()
    peer.settimeout(30)
    assert peer.recv(2**16).startswith(b"GET ")
    peer.sendall(response)
    return peer


def was_hung_up_on(peer):
    with contextlib.suppress(ConnectionResetError):
        return peer.recv(1) == b""
    return True


@pytest.fixture(params=KINDS)
def stream(request, listener):
    """Opens a stream of `EVENTS` with a timeout, as a blocking generator."""
    with client_of(request.param, url_of(listener)) as pier:
        if request.param == "sync":
            yield lambda timeout: pier._transport.stream(EVENTS, {}, timeout, None)
        else:
            yield lambda timeout: pier._iterate(pier._wrapped._transport.stream(EVENTS, {}, timeout))


def test_each_piece_comes_before_the_next_is_sent_and_the_connection_is_kept(listener, stream, threads):
    accepted, pieces = threads.submit(accept, listener, SUCCESS + CHUNKED + chunk(b"one")), stream(30)
    assert next(pieces).data == b"one"
    with accepted.result() as peer:
        peer.sendall(chunk(b"two"))
        assert next(pieces).data == b"two"
        peer.sendall(chunk(b""))
        assert list(pieces) == []
        again = threads.submit(list, stream(30))
        assert peer.recv(2**16).startswith(b"GET /events")
        peer.sendall(SUCCESS + b"content-length: 5\r\n\r\nthree")
        assert [piece.data for piece in again.result()] == [b"three"]


def test_a_stream_that_is_closed_early_hangs_up(listener, stream, threads):
    accepted = threads.submit(accept, listener, SUCCESS + CHUNKED + chunk(b"one"))
    next(pieces := stream(30))
    pieces.close()
    with accepted.result() as peer:
        assert was_hung_up_on(peer)


def test_so_does_one_that_passes_its_deadline(listener, stream, threads):
    accepted = threads.submit(accept, listener, SUCCESS + CHUNKED + chunk(b"one"))
    with pytest.raises(tensorpier.DeadlineError):
        list(stream(0.3))
    with accepted.result() as peer:
        assert was_hung_up_on(peer)


def test_a_stream_without_its_last_chunk_fails(listener, stream, threads):
    threads.submit(lambda: accept(listener, SUCCESS + CHUNKED + chunk(b"one")).close())
    pieces = stream(30)
    assert next(pieces).data == b"one"
    with pytest.raises(tensorpier.UnavailableError, match="before the reply was complete"):
        next(pieces)


def test_another_thread_stops_a_stream(listener, threads):
    accepted, stop = threads.submit(accept, listener, SUCCESS + CHUNKED + chunk(b"one")), Stop()
    with tensorpier.Client(url_of(listener)) as pier:
        next(pieces := pier._transport.stream(EVENTS, {}, None, stop))
        waiting = threads.submit(next, pieces)
        stop.request()
        assert isinstance(waiting.exception(30), tensorpier.DeadlineError)
    with accepted.result() as peer:
        assert was_hung_up_on(peer)


def test_a_cancelled_stream_hangs_up_and_frees_its_place_in_the_pool(listener, threads, monkeypatch):
    monkeypatch.setattr("tensorpier._http.transports._ASYNC_CONNECTIONS", 1)

    async def scenario():
        async with tensorpier.AsyncClient(url_of(listener)) as pier:
            for _ in range(2):
                accepted = threads.submit(accept, listener, SUCCESS + CHUNKED + chunk(b"one"))
                await anext(pieces := pier._transport.stream(EVENTS, {}, 30))
                with pytest.raises(tensorpier.DeadlineError):
                    await pier.status(timeout=0.01)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(pieces), 0.01)
                with accepted.result() as peer:
                    assert await asyncio.to_thread(was_hung_up_on, peer)

    asyncio.run(scenario())


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_without_a_length_must_be_whole(listener, threads, kind):
    def serve():
        for body in (b'{"ready": tr', b'{"ready": true}'):
            accept(listener, SUCCESS + b"\r\n" + body).close()

    threads.submit(serve)
    with client_of(kind, url_of(listener), retries=1) as pier:
        assert pier.status() == {"ready": True}


ARRAYS = {"a": np.arange(5, dtype=np.int16), "none": np.zeros((0, 2), np.float32), "b": np.array(2.5)}
LINK = Link(Endpoint("localhost", 8000, "", None, {}))
DATATYPES = {"a": "INT16", "none": "FP32", "b": "FP64"}


@given(st.lists(st.integers(1, 60), min_size=1), st.lists(st.integers(1, 200), min_size=1))
def test_tensors_are_read_however_their_reply_is_divided(chunk_sizes, read_sizes):
    def divided(data, sizes):
        for size in itertools.cycle(sizes):
            if not data:
                return
            yield data[:size]
            data = data[size:]

    described = [
        {"name": name, "datatype": DATATYPES[name], "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        for name, x in ARRAYS.items()
    ]
    document = json.dumps({"outputs": described}).encode()
    content = document + b"".join(x.tobytes() for x in ARRAYS.values())
    head = SUCCESS + b"Inference-Header-Content-Length: %d\r\n" % len(document) + CHUNKED
    reader, body = ReplyReader(LINK), TensorBody()
    for data in divided(head + b"".join(map(chunk, [*divided(content, chunk_sizes), b""])), read_sizes):
        if piece := reader.feed(data):
            body.add(piece)
    assert reader.done
    outputs = body.outputs()
    assert list(outputs) == list(ARRAYS)
    for name, x in ARRAYS.items():
        assert_same_bits(outputs[name], x)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_result_is_held_only_once(server, kind):
    with client_of(kind, server.url("http"), shared_memory=False) as pier:
        tracemalloc.start()
        try:
            y = pier.infer("fill", {"shape": np.array([2**22])})["y"]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (y.size, y.flags.writeable) == (2**22, True)
    assert peak < 1.25 * y.nbytes
