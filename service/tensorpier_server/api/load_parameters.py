"""The parameters `config` and `file:PATH` of a load request, from either protocol."""

import base64
import io
from collections.abc import Mapping

from tensorpier.protocol import inference_pb
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.api.http import bodies, json_tensors
from tensorpier_server.api.http.bodies import FILE
from tensorpier_server.api.staging import on_heap
from tensorpier_server.registry.upload_files import require_few
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.turns import next_turn

_CONFIG = "config"
_DECODED_IN_A_TURN = 256 * 1024


async def from_http(body: bytes, reservation: ByteReservation) -> tuple[str | None, dict[str, bytes]]:
    """The config, and the files by path."""
    parameters = (await bodies.parse_optional(body, bodies.LoadRequest)).parameters or {}
    require_few(parameters)
    files = {}
    for key, raw in parameters.items():
        if key.startswith(FILE):
            files[key.removeprefix(FILE)] = await _from_base64(key, memoryview(raw), reservation)
    written = bytes(parameters.get(_CONFIG, b"null"))
    if written.startswith(b'"'):
        return await bodies.parse(written, str) or None, files
    # The object itself, as people write it by hand.
    return None if written == b"null" else written.decode(errors="replace"), files


def from_grpc(parameters: Mapping[str, inference_pb.ModelRepositoryParameter]) -> tuple[str | None, dict[str, bytes]]:
    require_few(parameters)
    config, files = None, {}
    for key, parameter in parameters.items():
        if key == _CONFIG:
            _require_kind(key, parameter, "string_param")
            config = parameter.string_param or None
        elif key.startswith(FILE):
            _require_kind(key, parameter, "bytes_param")
            files[key.removeprefix(FILE)] = parameter.bytes_param
    return config, files


async def _from_base64(key: str, string: memoryview, reservation: ByteReservation) -> bytes:
    reservation.grow(len(string) + len(string) * 3 // 4)  # the text without JSON's escapes, and the file
    content, rest = io.BytesIO(), b""
    try:
        text = (await json_tensors.decode(key, ElementType.BYTES, (), string, on_heap, lambda _: None)).item()
        for start in range(0, len(text), _DECODED_IN_A_TURN):
            rest += text[start : start + _DECODED_IN_A_TURN].translate(None, b"\r\n")  # tools wrap its lines
            whole = len(rest) // 4 * 4
            content.write(base64.b64decode(rest[:whole], validate=True))
            rest = rest[whole:]
            await next_turn()
        content.write(base64.b64decode(rest, validate=True))
    except (ValueError, OdlaError):
        raise Cause.BAD_REQUEST.error(f"the parameter {quoted(key)} must be a string in base64") from None
    reservation.shrink(len(string))
    return content.getvalue()


def _require_kind(key: str, parameter: inference_pb.ModelRepositoryParameter, kind: str) -> None:
    if parameter.WhichOneof("parameter_choice") != kind:
        raise Cause.BAD_REQUEST.error(f"the parameter {quoted(key)} must be a {kind}")
