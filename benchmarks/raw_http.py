"""A load generator that costs far less than the server: fixed bytes on raw sockets."""

import asyncio
import contextlib
import re
import time

import tritonclient.http

from benchmarks import stock_client

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


def infer_request(address, key, model, arrays):
    body, json_size = tritonclient.http.InferenceServerClient.generate_request_body(
        stock_client.tensors("http", arrays)
    )
    lines = [
        f"POST /v2/models/{model}/infer HTTP/1.1",
        f"Host: {address}",
        f"Authorization: Bearer {key}",
        f"Inference-Header-Content-Length: {json_size}",
        f"Content-Length: {len(body)}",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


@contextlib.asynccontextmanager
async def connect(address, requests):
    """Opens a connection for each request. Gives `repeat(seconds)`, which counts the answers on them all."""

    async def repeat(seconds):
        end = time.perf_counter() + seconds
        async with asyncio.timeout(seconds + stock_client.TIMEOUT_SECONDS):
            return sum(await asyncio.gather(*(_repeat_until(end, *connection) for connection in connections)))

    connections = [(*await asyncio.open_connection(*address.split(":")), request) for request in requests]
    try:
        yield repeat
    finally:
        for _, writer, _ in connections:
            writer.close()


async def _repeat_until(end, reader, writer, request):
    answers = 0
    while time.perf_counter() < end:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(_CONTENT_LENGTH.search(head)[1]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the server answered {head + body!r}")
        answers += 1
    return answers
