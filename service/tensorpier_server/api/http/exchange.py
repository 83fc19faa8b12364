"""One HTTP request and its reply, as the routes see them."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tensorpier.protocol import headers
from tensorpier.protocol.documents import ErrorBody
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.targets import Caller

Header = tuple[bytes, bytes]

ODLA_STATUS = headers.ODLA_STATUS.encode()
SUCCESS: Header = (ODLA_STATUS, OdlaStatus.SUCCESS.wire_name.encode())
# With a charset added, kserve drops the text of an error.
JSON: Header = (b"content-type", b"application/json")


class Request(NamedTuple):
    headers: dict[bytes, bytes]
    body: bytes
    caller: Caller


class Reply(NamedTuple):
    code: int
    headers: list[Header]
    parts: Sequence[Buffer]


def error_reply(error: OdlaError) -> Reply:
    body: ErrorBody = {
        "error": str(error).encode(errors="backslashreplace").decode(),
        "odla_status": error.status.wire_name,
        "odla_code": error.status.value,
        "infini_status": error.infini_status.wire_name,
    }
    status = (ODLA_STATUS, error.status.wire_name.encode())
    return Reply(error.cause.http_code, [JSON, status], [msgspec.json.encode(body)])
