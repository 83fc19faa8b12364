"""Why a call fails: the one table of causes, and the exceptions that carry them.

OdlaError
    InvalidRequestError   fix the request
    NotFoundError         fix the name
    TooLargeError         send less
    DeadlineError         the time ran out
    UnavailableError      try again; the SDK does
"""

from enum import Enum, unique
from typing import Any

from tensorpier.protocol.statuses import InfiniStatus as Infini
from tensorpier.protocol.statuses import OdlaStatus as Odla


@unique
class Cause(Enum):
    """A kind of failure, with its ODLA status, InfiniCore status, HTTP code and gRPC code."""

    BAD_REQUEST = (Odla.INVALID_PARAM, Infini.BAD_PARAM, 400, "INVALID_ARGUMENT")
    BAD_SHAPE = (Odla.INVALID_PARAM, Infini.BAD_TENSOR_SHAPE, 400, "INVALID_ARGUMENT")
    BAD_STRIDES = (Odla.INVALID_PARAM, Infini.BAD_TENSOR_STRIDES, 400, "INVALID_ARGUMENT")
    BAD_DTYPE = (Odla.UNSUPPORTED_DATATYPE, Infini.BAD_TENSOR_DTYPE, 400, "INVALID_ARGUMENT")
    ALREADY_EXISTS = (Odla.INVALID_PARAM, Infini.BAD_PARAM, 400, "ALREADY_EXISTS")
    BAD_METHOD = (Odla.INVALID_PARAM, Infini.BAD_PARAM, 405, "UNIMPLEMENTED")
    NOT_FOUND = (Odla.FILE_NOT_EXIST, Infini.BAD_PARAM, 404, "NOT_FOUND")
    UNKNOWN_OP = (Odla.UNSUPPORTED_OP, Infini.NOT_IMPLEMENTED, 404, "NOT_FOUND")
    NOT_OFFERED = (Odla.UNSUPPORTED_OP, Infini.NOT_IMPLEMENTED, 501, "UNIMPLEMENTED")
    UNSUPPORTED_DEVICE = (Odla.UNSUPPORTED_DEVICE_TYPE, Infini.DEVICE_TYPE_NOT_SUPPORTED, 501, "UNIMPLEMENTED")
    TOO_LARGE = (Odla.MEM_ERROR, Infini.INSUFFICIENT_WORKSPACE, 413, "RESOURCE_EXHAUSTED")
    OVER_QUOTA = (Odla.MEM_ERROR, Infini.INSUFFICIENT_WORKSPACE, 429, "RESOURCE_EXHAUSTED")
    TIMEOUT = (Odla.TIMEOUT, Infini.INTERNAL_ERROR, 504, "DEADLINE_EXCEEDED")
    UNAVAILABLE = (Odla.RECOVERABLE_ERR, Infini.DEVICE_NOT_INITIALIZED, 503, "UNAVAILABLE")
    QUEUE_FULL = (Odla.RECOVERABLE_ERR, Infini.INSUFFICIENT_WORKSPACE, 429, "RESOURCE_EXHAUSTED")
    WORKER_LOST = (Odla.PARTITION_RESET, Infini.INTERNAL_ERROR, 500, "ABORTED")
    EVICTED = (Odla.PARTITION_RESET, Infini.BAD_PARAM, 410, "FAILED_PRECONDITION")
    STALE_HANDLE = (Odla.FULL_RESET, Infini.BAD_PARAM, 410, "FAILED_PRECONDITION")
    OUT_OF_SERVICE = (Odla.UNRECOVERABLE_ERR, Infini.INTERNAL_ERROR, 503, "UNAVAILABLE")
    LIBRARY_FAILED = (Odla.DL_ERROR, Infini.INTERNAL_ERROR, 500, "INTERNAL")
    INTERNAL = (Odla.INTERNAL_LOGIC_ERR, Infini.INTERNAL_ERROR, 500, "INTERNAL")
    NOT_PERMITTED = (Odla.FAILURE, Infini.BAD_PARAM, 403, "PERMISSION_DENIED")
    UNAUTHENTICATED = (Odla.FAILURE, Infini.BAD_PARAM, 401, "UNAUTHENTICATED")

    def __init__(self, status: Odla, infini_status: Infini, http_code: int, grpc_code: str) -> None:
        self.status = status
        self.infini_status = infini_status
        self.http_code = http_code
        self.grpc_code = grpc_code

    @property
    def retryable(self) -> bool:
        return self.status is Odla.RECOVERABLE_ERR

    def error(self, message: str) -> "OdlaError":
        """The exception to raise, of the class that fits this cause's status."""
        return _CLASS_BY_STATUS.get(self.status, OdlaError)(self, message)


class OdlaError(Exception):
    """A failed call. `str(error)` names the cause and `status` classifies it."""

    index: int | None = None
    """Which item of a map failed, counting from 0."""
    request_id: str | None = None
    """What the server's log calls the request, if it may have reached the server."""
    retry_after: float | None = None
    """The seconds to wait before another try, if the tenant is over its rate limit."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    @property
    def status(self) -> Odla:
        return self.cause.status

    @property
    def infini_status(self) -> Infini:
        return self.cause.infini_status

    @property
    def retryable(self) -> bool:
        return self.cause.retryable

    def __reduce__(self) -> tuple[Any, ...]:
        carried = {"index": self.index, "request_id": self.request_id, "retry_after": self.retry_after}
        return type(self), (self.cause, str(self)), carried


class InvalidRequestError(OdlaError):
    """The request is malformed, or asks for a type, op or device that is not supported."""


class NotFoundError(OdlaError):
    """No such model, version, tensor or route."""


class TooLargeError(OdlaError):
    """The request, its result or its model is over a size limit or a quota."""


class DeadlineError(OdlaError):
    """The call's timeout, or the server's limit on one run, passed."""


class UnavailableError(OdlaError):
    """The server is busy, draining or out of reach."""


_CLASS_BY_STATUS: dict[Odla, type[OdlaError]] = {
    Odla.INVALID_PARAM: InvalidRequestError,
    Odla.UNSUPPORTED_DATATYPE: InvalidRequestError,
    Odla.UNSUPPORTED_DEVICE_TYPE: InvalidRequestError,
    Odla.UNSUPPORTED_OP: InvalidRequestError,
    Odla.FILE_NOT_EXIST: NotFoundError,
    Odla.MEM_ERROR: TooLargeError,
    Odla.TIMEOUT: DeadlineError,
    Odla.RECOVERABLE_ERR: UnavailableError,
}


def quoted(text: str, limit: int = 100) -> str:
    """A caller's text, made safe to repeat in a message or a log line: escaped and cut short."""
    return repr(text) if len(text) <= limit else f"{text[:limit]!r}..."
