"""What ties a call to the server's log and to the caller's trace."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cache

from tensorpier._calls import NoReplyError
from tensorpier.protocol.errors import Cause, DeadlineError, OdlaError
from tensorpier.protocol.headers import REQUEST_ID


def call_headers(with_id: bool = True) -> dict[str, str]:
    """For one try of a call. The id is made here, so that a call which gets no reply has one too."""
    headers = {REQUEST_ID: os.urandom(8).hex()} if with_id else {}
    if "opentelemetry.trace" in sys.modules:  # otherwise the program has no span
        _injector()(headers)
    return headers


def with_request_id(error: OdlaError, headers: Mapping[str, str]) -> OdlaError:
    """Name the request in an error that is not the server's, if the server may have seen that request."""
    if error.request_id is None and isinstance(error, DeadlineError | NoReplyError):
        error.request_id = headers.get(REQUEST_ID)
    return error


def not_retried(message: str, cause: OdlaError) -> OdlaError:
    """The error for a call that may have run, and so is not tried again after `cause`."""
    error = Cause.WORKER_LOST.error(message)
    error.request_id = cause.request_id
    return error


@cache
def _injector() -> Callable[[dict[str, str]], None]:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().inject
