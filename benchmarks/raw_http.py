"""A load generator that costs far less than the server: fixed bytes on raw sockets."""

import asyncio
import contextlib
import json
import re
import time

from tensorpier import ElementType

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_TIMEOUT_SECONDS = 60


def infer_request(address, key, model, arrays):
    """The bytes of a request with binary tensors, which asks for binary outputs."""
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": ElementType.of(array.dtype).name,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}, separators=(",", ":")).encode()
    body = b"".join([header, *(array.tobytes() for array in arrays.values())])
    lines = [
        f"POST /v2/models/{model}/infer HTTP/1.1",
        f"Host: {address}",
        *([f"Authorization: Bearer {key}"] if key else []),
        f"Inference-Header-Content-Length: {len(header)}",
        f"Content-Length: {len(body)}",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


@contextlib.asynccontextmanager
async def connect(address, requests):
    """Opens a connection for each request. Gives `repeat(seconds)`, which counts the answers on them all."""

    async def repeat(seconds):
        end = time.perf_counter() + seconds
        async with asyncio.timeout(seconds + _TIMEOUT_SECONDS):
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
