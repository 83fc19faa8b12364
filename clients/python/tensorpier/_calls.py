"""The seam between the clients and the wire. A dialect writes and reads calls; a transport only moves them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from tensorpier.protocol import tensors
from tensorpier.protocol.addresses import join_address
from tensorpier.protocol.documents import ModelMetadata, ModelState, OpSchema, ServerStatus
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, UnavailableError
from tensorpier.protocol.tensors import Array, Buffer, Shape

Answer = TypeVar("Answer")
Converted = TypeVar("Converted")


class Call(NamedTuple, Generic[Answer]):
    """A request in one transport's form, and how to read that transport's reply to it."""

    request: Any
    read: Callable[[Any], Answer]

    def then(self, convert: Callable[[Answer], Converted]) -> "Call[Converted]":
        return Call(self.request, lambda reply: convert(self.read(reply)))


class OpCall(NamedTuple):
    op: str
    params: dict[str, Any]  # only what JSON can hold
    struct: bytes | None


class Endpoint(NamedTuple):
    host: str
    port: int
    path: str  # what an HTTP gateway puts before every route
    secure: bool
    headers: dict[str, str]

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)


class Dialect(Protocol):
    def status(self) -> Call[ServerStatus]: ...

    def models(self) -> Call[list[ModelState]]: ...

    def model_metadata(self, model: str, version: str) -> Call[ModelMetadata]: ...

    def load(self, model: str) -> Call[None]: ...

    def unload(self, model: str) -> Call[None]: ...

    def infer(
        self, model: str, version: str, inputs: Mapping[str, Array], outputs: Sequence[str], priority: int
    ) -> Call[dict[str, Array]]: ...

    def ops(self) -> Call[list[OpSchema]]: ...

    def run_op(self, call: OpCall, inputs: Sequence[Array], priority: int) -> Call[dict[str, Array]]: ...

    def op_shapes(self, call: OpCall, shapes: Sequence[Shape]) -> Call[list[Shape]]: ...

    def op_dtypes(self, call: OpCall, datatypes: Sequence[str]) -> Call[list[str]]: ...


class Transport(Protocol):
    """Raises only `OdlaError`."""

    def send(self, request: Any, timeout: float | None) -> Any: ...

    def close(self) -> None: ...


class AsyncTransport(Protocol):
    async def send(self, request: Any, timeout: float | None) -> Any: ...

    async def close(self) -> None: ...


class UnreachableError(UnavailableError):
    """No server answered at all."""


def unreachable(address: str, reason: object) -> OdlaError:
    return UnreachableError(Cause.UNAVAILABLE, f"cannot reach a server at {address}: {reason}")


def timed_out() -> OdlaError:
    return Cause.TIMEOUT.error("the call's timeout ran out")


def reported_error(status: str, infini_status: str, code: int | str, message: str) -> OdlaError:
    """The error that a server reported with these status names and this HTTP or gRPC code."""

    def likeness(cause: Cause) -> tuple[bool, ...]:
        return (
            cause.status.wire_name == status,
            cause.infini_status.wire_name == infini_status,
            code in (cause.http_code, cause.grpc_code),
            cause is Cause.INTERNAL,
        )

    return max(Cause, key=likeness).error(message)


def read_output(name: str, datatype: str, shape: Sequence[int], raw: Buffer) -> Array:
    # A copy, so that the caller gets an aligned array that it may write to.
    return tensors.from_raw(f"output {name!r}", ElementType.named(datatype), shape, raw).copy()
