"""Whole SDK calls over its own HTTP transport, and over a transport on each general HTTP library.

A library is spared the work that the SDK would still have to add: deadlines, cancellation and typed errors.
"""

import asyncio
import contextlib
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import httpx
import numpy as np
import urllib3

import tensorpier
from benchmarks import identity_models, shared_server
from benchmarks.measuring import in_turns, print_header, print_row, ratio
from tensorpier._http.bodies import Piece
from tensorpier.protocol import headers

_KEY = shared_server.key_of("sdk")
_CONNECTIONS = 16  # as many calls as a map has in flight
_OWN = "the SDK's own"


class _Case(NamedTuple):
    name: str
    elements: int
    mapped: bool = False


_CASES = (_Case("64 B", 16), _Case("64 B, map", 16, True), _Case("600 KB", 150_000), _Case("16 MiB", 4 * 2**20))


def _headers(request):
    sizes = {"content-length": sum(map(len, request.parts)), headers.JSON_LENGTH: request.json_length}
    return {"authorization": f"Bearer {_KEY}", **{name: str(size) for name, size in sizes.items()}}


def _received(request, reply_headers, data):
    (body := request.receiver()).add(Piece(reply_headers, data))
    return body


class _Urllib3:
    def __init__(self, url):
        self._pool = urllib3.connection_from_url(url, maxsize=_CONNECTIONS, retries=False)
        self.close = self._pool.close

    def send(self, request, headers, timeout, stop):
        # It writes parts one by one, which spares a large tensor a copy.
        body = request.parts if len(request.parts[-1]) > 2**16 else b"".join(request.parts)
        reply = self._pool.urlopen(request.method, request.path, body, _headers(request) | headers, timeout=timeout)
        return _received(request, reply.headers, reply.data)


class _Httpx:
    """Its transport, without the client that adds cookies, redirects and authentication."""

    def __init__(self, url):
        self._url, self._transport = url, httpx.HTTPTransport()
        self.close = self._transport.close

    def send(self, request, headers, timeout, stop):
        reply = self._transport.handle_request(_httpx_request(self._url, request, headers))
        return _received(request, reply.headers, reply.read())


class _AsyncHttpx:
    def __init__(self, url):
        self._url, self._transport = url, httpx.AsyncHTTPTransport()
        self.close = self._transport.aclose

    async def send(self, request, headers, timeout):
        reply = await self._transport.handle_async_request(_httpx_request(self._url, request, headers))
        return _received(request, reply.headers, await reply.aread())


def _httpx_request(url, request, headers):
    return httpx.Request(
        request.method, url + request.path, headers=_headers(request) | headers, content=b"".join(request.parts)
    )


class _Aiohttp:
    def __init__(self, url):
        self._session = aiohttp.ClientSession(
            url, cookie_jar=aiohttp.DummyCookieJar(), skip_auto_headers=["accept", "accept-encoding", "user-agent"]
        )
        self.close = self._session.close

    async def send(self, request, headers, timeout):
        body = aiohttp.BytesPayload(b"".join(request.parts))
        async with self._session.request(
            request.method, request.path, headers=_headers(request) | headers, data=body
        ) as reply:
            return _received(request, reply.headers, await reply.read())


def _client(kind, url, transport):
    pier = kind(url, _KEY, shared_memory=False)
    if transport is not None:
        pier._transport = transport(url)
    return pier


class _Turn:
    """The inputs of one contender's turn, given for so many seconds, and the turn's figures."""

    def __init__(self, case, seconds):
        self.inputs = {"x": np.random.default_rng(0).random((1, case.elements), np.float32)}
        self._seconds, self._calls = seconds, 0

    def __iter__(self):
        self._began = time.perf_counter(), time.process_time()
        while time.perf_counter() < self._began[0] + self._seconds:
            self._calls += 1
            yield self.inputs

    async def arriving(self):
        for inputs in self:
            yield inputs

    def figures(self, last_outputs):
        """Calls a second, and the client's CPU seconds for each."""
        wall, cpu = np.subtract((time.perf_counter(), time.process_time()), self._began)
        if not np.array_equal(last_outputs["y"], self.inputs["x"]):
            raise RuntimeError(f"the identity model gave {last_outputs}")
        return self._calls / wall, cpu / self._calls


def _blocking(url, transport, case, seconds):
    turn = _Turn(case, seconds)
    with _client(tensorpier.Client, url, transport) as pier:
        infer = partial(pier.infer, "identity")
        last = infer(turn.inputs)
        for outputs in pier.map("identity", turn, progress=False) if case.mapped else map(infer, turn):
            last = outputs
        return turn.figures(last)


def _awaiting(url, transport, case, seconds):
    async def take(turn):
        async with _client(tensorpier.AsyncClient, url, transport) as pier:
            last = await pier.infer("identity", turn.inputs)
            if case.mapped:
                async for outputs in pier.map("identity", turn.arriving(), progress=False):
                    last = outputs
            else:
                for inputs in turn:
                    last = await pier.infer("identity", inputs)
            return turn.figures(last)

    return asyncio.run(take(_Turn(case, seconds)))


_CLIENTS = {
    "`Client`": (_blocking, {_OWN: None, "urllib3": _Urllib3, "httpx": _Httpx}),
    "`AsyncClient`": (_awaiting, {_OWN: None, "aiohttp": _Aiohttp, "httpx": _AsyncHttpx}),
}


def run(rounds, seconds):
    with contextlib.ExitStack() as stack:
        identity_models.write(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        server = stack.enter_context(shared_server.start({"sdk": 1}, "--models", folder / "tensorpier"))
        url = f"http://{server.addresses['http']}"
        for client, (measure, transports) in _CLIENTS.items():
            title = f"{client}: calls a second, and the client's CPU time for each"
            print_header(title, "Case", *transports, "Over the faster library")
            for case in _CASES:
                turns = in_turns([partial(measure, url, each, case, seconds) for each in transports.values()], rounds)
                rates, costs = np.moveaxis(turns, -1, 0)
                cells = [f"{rate:.0f}/s, {1e6 * cost:.0f} µs" for rate, cost in np.median([rates, costs], -1).T]
                print_row(case.name, *cells, ratio(rates[0], max(rates[1:], key=statistics.median)))
