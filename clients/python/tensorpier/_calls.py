"""The seam between the clients and the wire. A dialect writes and reads calls; a transport only moves them."""

import ipaddress
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from tensorpier._results import Outputs
from tensorpier._stops import Stop
from tensorpier._tls import TlsFiles
from tensorpier._work import Input, Work
from tensorpier.protocol import tensors
from tensorpier.protocol.addresses import join_address
from tensorpier.protocol.documents import (
    CreatedComputation,
    LocalOffer,
    ModelMetadata,
    ModelState,
    OpSchema,
    Renewal,
    ServerDevices,
    ServerStatus,
    UploadTicket,
    UsageReport,
)
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, UnavailableError
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.overview import Overview
from tensorpier.protocol.tensors import Array, Buffer, Shape

Result = TypeVar("Result")
Converted = TypeVar("Converted")
Headers = Mapping[str, str]


class Call(NamedTuple, Generic[Result]):
    """A request in one transport's form, and how to read that transport's reply to it."""

    request: Any
    read: Callable[[Any], Result]
    is_one_request: bool = True  # a pipeline is many, each of which the server gives an id

    def then(self, convert: Callable[[Result], Converted]) -> "Call[Converted]":
        return Call(self.request, lambda reply: convert(self.read(reply)))


class Kept(NamedTuple):
    """An output that stayed on the server."""

    id: str
    shape: Shape
    dtype: np.dtype[Any]
    lease_seconds: float


@dataclass(frozen=True)
class Endpoint:
    """A server's address, and what every call to it carries."""

    host: str
    port: int
    path: str  # what an HTTP gateway puts before every route
    tls: TlsFiles | None
    headers: dict[str, str] = field(repr=False)  # they hold the key

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def is_this_host(self) -> bool:
        """Whether the address is a loopback one, or 0.0.0.0, which leads there too."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.removesuffix(".").rpartition(".")[2] == "localhost"
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified

    def without_key(self, text: str) -> str:
        """A gateway may repeat the key that it refuses."""
        key = self.headers.get("authorization", "").removeprefix("Bearer ")
        return text.replace(key, "***") if key else text


class ResponseReader(Protocol):
    """Makes the responses of one stream from what its transport gives."""

    def feed(self, received: Any) -> Iterable[Outputs[Any]]: ...

    def require_ended(self) -> None:
        """Raises unless the last response was whole."""


class Dialect(Protocol):
    """Builds each call's request for one protocol, with the function that reads its reply. It does no I/O."""

    has_streams: bool

    def status(self) -> Call[ServerStatus]: ...

    def devices(self) -> Call[ServerDevices]: ...

    def models(self) -> Call[list[ModelState]]: ...

    def model_metadata(self, model: str, version: str) -> Call[ModelMetadata]: ...

    def load(self, model: str) -> Call[None]: ...

    def unload(self, model: str) -> Call[None]: ...

    def pin(self, model: str, version: str) -> Call[None]: ...

    def unpin(self, model: str) -> Call[None]: ...

    def carry(self, work: Work) -> Call[Outputs[Any]]:
        """A call with its inputs inside it. Its outputs may be of any size."""

    def transfer(self, work: Work) -> Call[Outputs[Any]] | None:
        """A call with its inputs in chunks, or None where `carry` takes any size."""

    def stream(self, work: Work) -> tuple[Any, Callable[[], ResponseReader]]:
        """A request for a transport's `stream`, and what makes a reader for each try."""

    def offer_local(self, host: str) -> Call[LocalOffer]: ...

    def ops(self) -> Call[list[OpSchema]]: ...

    def op_shapes(self, call: OpCall, shapes: Sequence[Shape]) -> Call[list[Shape]]: ...

    def op_dtypes(self, call: OpCall, datatypes: Sequence[str]) -> Call[list[str]]: ...

    def free_tensor(self, tensor_id: str) -> Call[None]: ...

    def renew_tensors(self, ids: Sequence[str]) -> Call[Renewal]: ...

    def create_computation(self, description: bytes, constants: Mapping[str, Input]) -> Call[CreatedComputation]: ...

    def free_computation(self, computation_id: str) -> Call[None]: ...

    def begin_upload(self, model: str, sizes: Mapping[str, int]) -> Call[UploadTicket]: ...

    def write_upload(self, upload_id: str, position: int, offset: int, chunk: bytes) -> Call[None]: ...

    def finish_upload(self, upload_id: str) -> Call[None]: ...

    def cancel_upload(self, upload_id: str) -> Call[None]: ...

    def overview(self) -> Call[Overview]: ...

    def usage(self, since: str, until: str) -> Call[list[UsageReport]]: ...


class Transport(Protocol):
    """Sends a request, with `headers` beside the endpoint's, and blocks for its reply. It raises only `OdlaError`."""

    def send(self, request: Any, headers: Headers, timeout: float | None, stop: Stop | None) -> Any: ...

    def stream(
        self, request: Any, headers: Headers, timeout: float | None, stop: Stop | None
    ) -> Generator[Any, None, None]:
        """The reply in pieces, read no faster than they are taken. Closing it cancels the request."""

    def close(self) -> None: ...


class AsyncTransport(Protocol):
    """`Transport` for asyncio."""

    async def send(self, request: Any, headers: Headers, timeout: float | None) -> Any: ...

    def stream(self, request: Any, headers: Headers, timeout: float | None) -> AsyncGenerator[Any, None]: ...

    async def close(self) -> None: ...


class UnreachableError(UnavailableError):
    """No server could be reached, as opposed to one that refused the call."""

    @classmethod
    def at(cls, address: str, reason: object) -> Self:
        return cls(Cause.UNAVAILABLE, f"cannot reach a server at {address}: {reason}")


class NoReplyError(UnavailableError):
    """A request went out and its reply did not come, so it may have run."""


class ConnectionLostError(UnreachableError, NoReplyError):
    """The connection broke during a call."""


def with_tls_hint(endpoint: Endpoint, reason: object) -> str:
    """Why a peer may have hung up. Under TLS 1.3, that may be all that a refused client certificate brings."""
    if endpoint.tls is None:
        return f"{reason}; if the server uses TLS, the URL needs grpcs:// or https://"
    if endpoint.tls.cert_file is None:
        return f"{reason}; the server may require a client certificate (cert_file)"
    return f"{reason}; the server may not accept the client certificate (cert_file)"


def tls_failed(address: str, reason: object) -> OdlaError:
    return Cause.UNAUTHENTICATED.error(f"TLS with {address} failed: {reason}")


def timed_out() -> OdlaError:
    return Cause.TIMEOUT.error("the call's timeout ran out")


def reported_error(
    status: str, infini_status: str, code: int | str, message: str, request_id: str = "", retry_after_ms: int | str = 0
) -> OdlaError:
    """The error that a server reported with these status names and this HTTP or gRPC code."""

    def likeness(cause: Cause) -> tuple[bool, ...]:
        return (
            cause.status.wire_name == status,
            cause.infini_status.wire_name == infini_status,
            code in (cause.http_code, cause.grpc_code),
            cause is Cause.INTERNAL,
        )

    error = max(Cause, key=likeness).error(message)
    error.request_id = request_id or None
    error.retry_after = int(retry_after_ms) / 1000 or None
    return error


def kept_output(tensor_id: str, datatype: str, shape: Sequence[int], lease_seconds: float) -> Kept:
    return Kept(tensor_id, tuple(shape), ElementType.named(datatype).dtype, lease_seconds)


def read_output(name: str, datatype: str, shape: Sequence[int], raw: Buffer) -> Array:
    # A copy, so that the caller gets an aligned array that it may write to.
    return tensors.from_raw(f"output {name!r}", ElementType.named(datatype), shape, raw).copy()
