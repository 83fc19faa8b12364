"""An HTTP request and reply, apart from any library that sends them."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from tensorpier._calls import Endpoint, reported_error
from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, quoted

# What a gateway in front of the server means when it answers by itself.
_GATEWAY_CAUSES = {
    401: Cause.NOT_PERMITTED,
    403: Cause.NOT_PERMITTED,
    413: Cause.TOO_LARGE,
    429: Cause.QUEUE_FULL,
    502: Cause.UNAVAILABLE,
    503: Cause.UNAVAILABLE,
    504: Cause.TIMEOUT,
}


class Request(NamedTuple):
    method: str
    path: str
    body: bytes | None = None
    json_length: int | None = None

    def headers(self, endpoint: Endpoint) -> dict[str, str]:
        if self.json_length is None:
            return endpoint.headers
        return {**endpoint.headers, headers.JSON_LENGTH: str(self.json_length)}


class Reply(NamedTuple):
    body: bytes
    json_length: int


def base_url(endpoint: Endpoint) -> str:
    return f"{'https' if endpoint.secure else 'http'}://{endpoint.address}"


def checked_reply(code: int, received: Mapping[str, str], body: bytes) -> Reply:
    if headers.ODLA_STATUS not in received:
        text = quoted(body[:200].decode(errors="replace"))
        raise _GATEWAY_CAUSES.get(code, Cause.NOT_FOUND).error(
            f"something other than tensorpier answered, with HTTP {code}: {text}"
        )
    if code != 200:
        error = json.loads(body)
        raise reported_error(error["odla_status"], error["infini_status"], code, error["error"])
    return Reply(body, int(received.get(headers.JSON_LENGTH, len(body))))
