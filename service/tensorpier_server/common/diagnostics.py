"""The one place where an unexpected exception becomes something a client may see."""

import logging
import secrets

from tensorpier.protocol.errors import Cause, OdlaError

log = logging.getLogger(__name__)


def to_client_error(failure: Exception) -> OdlaError:
    """Known errors keep their text. Any other goes to the log, and the client gets only a reference to it."""
    if isinstance(failure, OdlaError):
        # Its frames hold the request's tensors in a cycle, which only a full collection would free.
        failure.__context__ = None
        return failure.with_traceback(None)
    if isinstance(failure, MemoryError):
        return Cause.TOO_LARGE.error("the server ran out of memory for this request")
    reference = secrets.token_hex(6)
    log.error("internal error %s", reference, exc_info=failure)
    return Cause.INTERNAL.error(f"internal error; the server's log has the details under {reference}")
