"""The parameters `config` and `file:PATH` of a load request, from either front end."""

import base64
import re
from collections.abc import Iterator, Mapping

import msgspec

from tensorpier.protocol import inference_pb
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api.http import bodies
from tensorpier_server.registry.upload_files import require_few

_CONFIG = "config"
_FILE = "file:"
# Decoding holds the GIL, so a JSON string is taken at most a MiB at a time, and never cut within an escape.
_PIECE = re.compile(rb"(?:[^\\]{1,1024}+|\\u....|\\.){1,1024}+")


def from_http(body: bytes) -> tuple[str | None, dict[str, bytes]]:
    """The config, and the files by path."""
    parameters = bodies.parse(body.strip() or b"{}", bodies.LoadRequest, has_floats=False).parameters or {}
    require_few(parameters)
    files = {
        key.removeprefix(_FILE): _from_base64(key, raw) for key, raw in parameters.items() if key.startswith(_FILE)
    }
    written = bytes(parameters.get(_CONFIG, b"null"))
    if written.startswith(b'"'):
        return bodies.parse(written, str) or None, files
    # The object itself, as people write it by hand.
    return None if written == b"null" else written.decode(errors="replace"), files


def from_grpc(parameters: Mapping[str, inference_pb.ModelRepositoryParameter]) -> tuple[str | None, dict[str, bytes]]:
    require_few(parameters)
    config, files = None, {}
    for key, parameter in parameters.items():
        if key == _CONFIG:
            _require_kind(key, parameter, "string_param")
            config = parameter.string_param or None
        elif key.startswith(_FILE):
            _require_kind(key, parameter, "bytes_param")
            files[key.removeprefix(_FILE)] = parameter.bytes_param
    return config, files


def _from_base64(key: str, raw: msgspec.Raw) -> bytes:
    try:
        return b"".join(base64.b64decode(piece, validate=True) for piece in _whole_quartets(memoryview(raw)))
    except (ValueError, msgspec.DecodeError):
        raise Cause.BAD_REQUEST.error(f"the parameter {quoted(key)} must be a string in base64") from None


def _whole_quartets(string: memoryview) -> Iterator[str]:
    if bytes(string[:1]) != b'"':
        raise ValueError
    text = ""
    for piece in _PIECE.finditer(string[1:-1]):
        text += msgspec.json.decode(b'"%b"' % piece[0]).replace("\n", "").replace("\r", "")  # tools wrap its lines
        whole = len(text) // 4 * 4
        yield text[:whole]
        text = text[whole:]
    yield text


def _require_kind(key: str, parameter: inference_pb.ModelRepositoryParameter, kind: str) -> None:
    if parameter.WhichOneof("parameter_choice") != kind:
        raise Cause.BAD_REQUEST.error(f"the parameter {quoted(key)} must be a {kind}")
