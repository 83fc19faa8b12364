"""Callers of OpenAI's routes on raw sockets, which cost far less than the `openai` client on the servers' cores."""

import asyncio
import base64
import contextlib
import itertools
import random
import statistics
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import httptools
import msgspec
import numpy as np
import uvloop

from benchmarks import servers
from benchmarks.measuring import Span

_TIMEOUT_SECONDS = 300


class Endpoint(NamedTuple):
    """A model on a server."""

    server: servers.Running
    model: str
    key: str | None = None
    fields: dict | None = None  # for every request's body

    def request(self, path, **fields):
        body = msgspec.json.encode({"model": self.model, **(self.fields or {}), **fields})
        lines = [
            f"POST {path} HTTP/1.1",
            f"Host: {self.server.addresses['http']}",
            *([f"Authorization: Bearer {self.key}"] if self.key else []),
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
        ]
        return "\r\n".join([*lines, "", ""]).encode() + body


class _Connection(asyncio.Protocol):
    """Has one request under way at a time."""

    def __init__(self):
        self._parser, self._ended = httptools.HttpResponseParser(self), None

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, _):
        if self._ended and not self._ended.done():
            self._ended.set_exception(ConnectionError("the server hung up"))

    def on_body(self, part):
        self._parts.append((time.perf_counter(), part))

    def on_message_complete(self):
        if not self._ended.done():
            self._ended.set_result(self._parser.get_status_code())

    async def call(self, request, parts):
        """Adds the body to `parts` as it comes, each with its time."""
        self._parts, self._ended = parts, asyncio.get_running_loop().create_future()
        self._transport.write(request)
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            if (status := await self._ended) != 200:
                raise RuntimeError(f"the server answered {status}: {_body(parts)[:500]!r}")


@contextlib.asynccontextmanager
async def _connect(endpoint):
    host, _, port = endpoint.server.addresses["http"].partition(":")
    transport, connection = await asyncio.get_running_loop().create_connection(_Connection, host, int(port))
    with contextlib.closing(transport):
        yield connection


def _body(parts):
    return b"".join(part for _, part in parts)


@dataclass
class Stream:
    """A streamed chat completion, which may be under way. It is parsed only when it is read."""

    began: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    parts: list = field(default_factory=list)

    def _events(self):
        rest = b""
        for arrived, part in self.parts:
            *events, rest = (rest + part).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    if "error" in (decoded := msgspec.json.decode(event.removeprefix(b"data: "))):
                        raise RuntimeError(f"a stream failed: {decoded['error']}")
                    yield arrived, decoded

    def _texts(self):
        for arrived, event in self._events():
            for choice in event["choices"]:
                if text := choice["delta"].get("content"):
                    yield arrived, text

    @property
    def text(self):
        return "".join(text for _, text in self._texts())

    @property
    def arrivals(self):
        """When each piece of text came."""
        return [arrived for arrived, _ in self._texts()]

    @property
    def first_token(self):
        """From the request to its first text, or None before that."""
        return next((Span(self.began, arrived) for arrived, _ in self._texts()), None)

    @property
    def usage(self):
        return [event["usage"] for _, event in self._events() if event.get("usage")][-1]


async def chat(endpoint, messages, tokens, streams=None):
    """Greedy. The stream joins `streams` as it begins."""
    options = {"max_tokens": tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    request = endpoint.request("/v1/chat/completions", messages=messages, **options)
    async with _connect(endpoint) as connection:
        stream = Stream()
        if streams is not None:
            streams.append(stream)
        await connection.call(request, stream.parts)
    stream.ended = time.perf_counter()
    return stream


class Turn(NamedTuple):
    """Chats that began together. Tokens are as their replies count them."""

    texts: list[str]
    prompt_tokens: float  # the mean
    output_tokens: int  # of all
    seconds: float  # until the last has ended
    first_token_seconds: float  # the median

    @property
    def tokens_per_second(self):
        return self.output_tokens / self.seconds


def chat_at_once(endpoint, chats, tokens):
    async def gather():
        return await asyncio.gather(*(chat(endpoint, messages, tokens) for messages in chats))

    streams = uvloop.run(gather())
    usages = [stream.usage for stream in streams]
    if any((usage.get("prompt_tokens_details") or {}).get("cached_tokens") for usage in usages):
        raise RuntimeError("a prefix cache had a part of a prompt")
    return Turn(
        [stream.text for stream in streams],
        statistics.mean(usage["prompt_tokens"] for usage in usages),
        sum(usage["completion_tokens"] for usage in usages),
        max(stream.ended for stream in streams) - min(stream.began for stream in streams),
        statistics.median(stream.first_token.seconds for stream in streams),
    )


async def keep_chatting(endpoint, chats, tokens, streams):
    for messages in chats:
        await chat(endpoint, messages, tokens, streams)


def embedding_request(endpoint, texts):
    """In base64, as the `openai` client asks."""
    return endpoint.request("/v1/embeddings", input=texts, encoding_format="base64")


async def embed(endpoint, texts):
    async with _connect(endpoint) as connection:
        await connection.call(embedding_request(endpoint, texts), parts := [])
    rows = msgspec.json.decode(_body(parts))["data"]
    return np.stack([np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in rows])


async def keep_embedding(endpoint, requests, spans, pace=None, until=np.inf):
    """Goes round `requests` from any of them, at most `pace` times a second."""
    async with _connect(endpoint) as connection:
        for request in itertools.islice(itertools.cycle(requests), random.randrange(len(requests)), None):
            if (began := time.perf_counter()) > until:
                return
            await connection.call(request, [])
            spans.append(Span(began, time.perf_counter()))
            if pace:
                # Jitter keeps the calls from falling into step with the server's runs.
                await asyncio.sleep(random.uniform(0.5, 1.5) / pace - spans[-1].seconds)


async def embedding_calls_per_second(endpoint, requests, callers, seconds):
    began, spans = time.perf_counter(), []
    await asyncio.gather(*(keep_embedding(endpoint, requests, spans, until=began + seconds) for _ in range(callers)))
    return len(spans) / (spans[-1].ended - began)


@contextlib.asynccontextmanager
async def meanwhile(callers):
    """Runs these coroutines during the block, and then hangs up on them."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(caller) for caller in callers]
        yield
        for task in tasks:
            task.cancel()


async def wait(seconds):
    began = time.perf_counter()
    await asyncio.sleep(seconds)
    return Span(began, time.perf_counter())


async def wait_until(condition):
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
