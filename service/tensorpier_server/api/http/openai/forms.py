"""Reads a multipart form a piece at a time."""

import io
import logging

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api.http.exchange import Request
from tensorpier_server.tenants.turns import next_turn

_MOST_PARTS = 32
_PIECE_BYTES = 64 * 1024
_LONGEST_CONTENT_TYPE = 1024

# It warns of each malformed body, with which a caller could fill the log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


class _Parts:
    """Collects the parser's pieces into the form's values."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self.has_ended = False
        self._count = 0
        self._name = self._header = self._header_value = b""
        self._data = io.BytesIO()

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = parse_options_header(self._header_value)[1].get(b"name", b"")
        self._header = self._header_value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._data.write(data[start:end])

    def on_part_end(self) -> None:
        name, self._count = self._name.decode("latin-1"), self._count + 1
        if self._count > _MOST_PARTS:
            raise Cause.TOO_LARGE.error(f"the form has over {_MOST_PARTS} parts")
        if name in self.values and not name.endswith("[]"):
            raise Cause.BAD_REQUEST.error(f"the form has the field {quoted(name)} twice")
        self.values[name] = self._data.getvalue()
        self._name, self._data = b"", io.BytesIO()

    def on_end(self) -> None:
        self.has_ended = True


async def read_form(request: Request) -> dict[str, bytes]:
    """Each part's bytes by its name. Of a list's items, which are named `NAME[]`, only the last is kept."""
    kind, options = parse_options_header(request.head.headers.get(b"content-type", b"")[:_LONGEST_CONTENT_TYPE])
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise Cause.BAD_REQUEST.error("the request's Content-Type must be multipart/form-data, with a boundary")
    parts, body = _Parts(), request.body
    try:
        parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": parts.on_header_field,
                "on_header_value": parts.on_header_value,
                "on_header_end": parts.on_header_end,
                "on_part_data": parts.on_part_data,
                "on_part_end": parts.on_part_end,
                "on_end": parts.on_end,
            },
        )
        for start in range(0, len(body), _PIECE_BYTES):
            parser.write(body[start : start + _PIECE_BYTES])
            await next_turn()
    except FormParserError as failure:
        raise Cause.BAD_REQUEST.error(f"the request is not a valid form: {str(failure)[:200]}") from None
    if not parts.has_ended:
        raise Cause.BAD_REQUEST.error("the request is not a valid form: it ends before its last boundary")
    return parts.values
