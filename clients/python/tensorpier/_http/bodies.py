"""What takes a successful reply's body, piece by piece."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from tensorpier._arriving import Announced, ArrivingOutputs
from tensorpier._calls import ConnectionLostError, kept_output, read_output, reported_error
from tensorpier._results import Outputs
from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, OdlaError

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
        try:
            self._add(piece)
        except _MALFORMED as failure:
            raise _malformed(failure) from None

    def _add(self, piece: Piece) -> None:
        if self._outputs is not None:
            (self._arriving or ArrivingOutputs(self._outputs, ())).add(piece.data)
            return
        self._start += piece.data
        length, self._request_id = piece.headers.get(headers.JSON_LENGTH), piece.headers.get(headers.REQUEST_ID)
        if length is None or (end := int(length)) > len(self._start):
            return
        self._outputs, announced = _described_by(_parse(self._start[:end]), self._request_id)
        rest, self._start = memoryview(self._start)[end:], bytearray()
        if len(rest) == sum([each[-1] for each in announced]):  # a small reply comes whole, and is cheaper to copy
            for name, datatype, shape, size in announced:
                self._outputs[name], rest = read_output(name, datatype, shape, rest[:size]), rest[size:]
        else:
            self._arriving = ArrivingOutputs(self._outputs, announced)
            self._arriving.add(rest)

    def outputs(self) -> Outputs[Any]:
        if self._outputs is None:  # the body is only JSON, or it broke off there
            try:
                return ArrivingOutputs(*_described_by(_parse(self._start), self._request_id)).outputs()
            except _MALFORMED as failure:
                raise _malformed(failure) from None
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
        if len(unread) < (end := start + int.from_bytes(unread[:start], "little")):
            return None
        frame = _parse(unread[start:end])
        del unread[:end]
        try:
            if "error" in frame:
                statuses = frame["odla_status"], frame["infini_status"], frame["http_code"]
                raise reported_error(*statuses, frame["error"], frame["request_id"])
            self._is_final = frame["final"]
            return ArrivingOutputs(*_described_by(frame, request_id))
        except _MALFORMED as failure:
            raise _malformed(failure) from None


def _malformed(failure: Exception) -> OdlaError:
    return Cause.INTERNAL.error(f"the reply is malformed ({type(failure).__name__}: {failure!s:.200})")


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
            announced.append((name, datatype, shape, output["parameters"]["binary_data_size"]))
    return outputs, announced
