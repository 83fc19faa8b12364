"""What takes a successful reply's body, piece by piece."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from tensorpier._arriving import Announced, ArrivingOutputs
from tensorpier._calls import ConnectionLostError, kept_output, read_output, reported_error
from tensorpier._results import Outputs
from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause

# What reading JSON of another form raises, such as a gateway's own page.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class Piece(NamedTuple):
    """The next bytes of a reply's body, with the reply's headers by their names in lower case."""

    headers: Mapping[str, str]
    data: bytes


class Body(Protocol):
    """The receiver of one reply's body."""

    def add(self, piece: Piece) -> None: ...


class JsonBody:
    """A body that is one JSON document, or nothing."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def add(self, piece: Piece) -> None:
        self._parts.append(piece.data)

    def document(self) -> Any:
        return _parse(b"".join(self._parts))


class TensorBody:
    """JSON and then binary tensors. These go into their arrays as they come, so a large reply is never held twice."""

    def __init__(self) -> None:
        self._start = bytearray()
        self._request_id: str | None = None
        self._outputs: Outputs[Any] | None = None
        self._arriving: ArrivingOutputs | None = None

    def add(self, piece: Piece) -> None:
        if self._outputs is not None:
            (self._arriving or ArrivingOutputs(self._outputs, ())).add(piece.data)
            return
        self._start += piece.data
        length, self._request_id = piece.headers.get(headers.JSON_LENGTH), piece.headers.get(headers.REQUEST_ID)
        if length is None or (head := _read_head(self._start, 0, length, self._request_id)) is None:
            return
        self._outputs, announced = head.outputs, head.announced
        rest, self._start = memoryview(self._start)[head.end :], bytearray()
        if len(rest) == sum([each[-1] for each in announced]):  # a small reply comes whole, and is cheaper to copy
            for name, datatype, shape, size in announced:
                self._outputs[name], rest = read_output(name, datatype, shape, rest[:size]), rest[size:]
        else:
            self._arriving = ArrivingOutputs(self._outputs, announced)
            self._arriving.add(rest)

    def outputs(self) -> Outputs[Any]:
        if self._outputs is None:  # the body is only JSON, or it broke off there
            head = _read_head(self._start, 0, len(self._start), self._request_id)
            assert head is not None
            return ArrivingOutputs(head.outputs, head.announced).outputs()
        return self._outputs if self._arriving is None else self._arriving.outputs()


class FrameReader:
    """The `ResponseReader` for a stream's frames: each is the length of its JSON, that JSON, and its tensors."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._arriving: ArrivingOutputs | None = None
        self._is_final = False

    def feed(self, received: Piece) -> Iterator[Outputs[Any]]:
        unread = self._unread
        unread += received.data
        while (arriving := self._arriving or self._begin_frame(received.headers.get(headers.REQUEST_ID))) is not None:
            arriving.add(data := unread[: arriving.filler.missing])
            del unread[: len(data)]
            self._arriving = arriving if arriving.filler.missing else None
            if self._arriving is not None:
                return
            if outputs := arriving.outputs():
                yield outputs

    def require_ended(self) -> None:
        if self._arriving is not None or not self._is_final:
            raise ConnectionLostError(Cause.UNAVAILABLE, "the stream ended before its last response")

    def _begin_frame(self, request_id: str | None) -> ArrivingOutputs | None:
        unread, start = self._unread, headers.FRAME_LENGTH_BYTES
        length = int.from_bytes(unread[:start], "little")
        if (head := _read_head(unread, start, length, request_id, is_frame=True)) is None:
            return None
        del unread[: head.end]
        self._is_final = head.is_final
        return ArrivingOutputs(head.outputs, head.announced)


class _Head(NamedTuple):
    """What the JSON before a response's tensors says, and where it ends."""

    outputs: Outputs[Any]
    announced: list[Announced]
    is_final: bool
    end: int


def _read_head(
    data: bytearray, start: int, length: int | str, request_id: str | None, is_frame: bool = False
) -> _Head | None:
    """Reads the `length` bytes of JSON at `start`, or gives None until they have all come."""
    try:
        if (end := start + int(length)) > len(data):
            return None
        document = _parse(data[start:end])
        if is_frame and "error" in document:
            statuses = document["odla_status"], document["infini_status"], document["http_code"]
            raise reported_error(*statuses, document["error"], document["request_id"])
        return _Head(*_described_by(document, request_id), not is_frame or document["final"], end)
    except _MALFORMED as failure:
        raise Cause.INTERNAL.error(f"the reply is malformed ({type(failure).__name__}: {failure!s:.200})") from None


def _parse(text: bytes | bytearray) -> Any:
    try:
        return json.loads(text.decode())
    # A proxy may pass a reply on without its length, and then only this shows that it broke off.
    except (ValueError, RecursionError):
        raise ConnectionLostError(Cause.UNAVAILABLE, "the reply's JSON is incomplete") from None


def _described_by(document: Any, request_id: str | None) -> tuple[Outputs[Any], list[Announced]]:
    """A reply's times and resident outputs, and the outputs whose bytes follow."""
    outputs: Outputs[Any] = Outputs()
    outputs.request_id = request_id
    parameters = document.get("parameters", {})  # a put or a read is not timed
    outputs.queue_seconds = parameters.get("queue_time_us", 0) / 1e6
    outputs.device_seconds = parameters.get("device_time_us", 0) / 1e6
    outputs._stackable = parameters.get("stackable", 0)
    announced: list[Announced] = []
    for output in document["outputs"]:
        name, datatype, shape = output["name"], output["datatype"], output["shape"]
        if "resident" in output:
            outputs[name] = kept_output(output["resident"], datatype, shape, parameters["lease_seconds"])
        else:
            announced.append(_announced(name, datatype, shape, output["parameters"]["binary_data_size"]))
    return outputs, announced


def _announced(name: object, datatype: object, shape: object, size: Any) -> Announced:
    """JSON may hold anything, and arrays are about to be made from these."""
    if not (isinstance(name, str) and isinstance(datatype, str) and isinstance(shape, list)):
        raise TypeError("an output's name and datatype must be strings, and its shape a list")
    for number in (*shape, size):
        if type(number) is not int or not 0 <= number <= sys.maxsize:
            raise ValueError(f"output {name!r} has {number!r} as a size")
    return name, datatype, shape, size
