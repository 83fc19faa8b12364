"""Errors in OpenAI's shape, since its clients show no other."""

from typing_extensions import TypedDict

from tensorpier.protocol.errors import Cause, InvalidRequestError, OdlaError
from tensorpier.protocol.headers import SHOULD_RETRY
from tensorpier_server.api.http import exchange
from tensorpier_server.api.http.exchange import Reply, header

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
# Without this, the client sends a request three times after a 429 or any 5xx.
_NO_RETRY = header(SHOULD_RETRY, "false")


class ErrorDetails(TypedDict):
    """`code` is the ODLA status, and `param` the field at fault, if that is known."""

    message: str
    type: str
    param: str | None
    code: str


class OpenAiErrorBody(TypedDict):
    """A failure on one of OpenAI's routes."""

    error: ErrorDetails
    odla_status: str
    odla_code: int
    infini_status: str


class _FieldError(InvalidRequestError):
    field: str | None = None


def bad_field(field: str, message: str) -> OdlaError:
    error = _FieldError(Cause.BAD_REQUEST, message)
    error.field = field
    return error


def error_body(error: OdlaError) -> OpenAiErrorBody:
    flat, code = exchange.error_body(error), error.cause.http_code
    is_servers = code >= 500 and not isinstance(error, InvalidRequestError)
    return {
        "error": {
            "message": flat["error"],
            "type": _TYPES.get(code, "server_error" if is_servers else "invalid_request_error"),
            "param": error.field if isinstance(error, _FieldError) else None,
            "code": flat["odla_status"],
        },
        "odla_status": flat["odla_status"],
        "odla_code": flat["odla_code"],
        "infini_status": flat["infini_status"],
    }


def error_reply(error: OdlaError) -> Reply:
    lines = exchange.error_headers(error) + (b"" if error.retryable else _NO_RETRY)
    return exchange.json_reply(error_body(error), error.cause.http_code, lines)
