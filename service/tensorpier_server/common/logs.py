"""The log's two formats.

In JSON, standard output and error become a pipe that the server reads, and that its children inherit. So what a native
library, a plug-in or a dying worker prints becomes an object too, and lines from two processes never mix.
"""

import json
import logging
import os
import secrets
import sys
import threading
from datetime import UTC, datetime
from typing import IO, Any

from tensorpier_server.common import tracing

# Gives a child the mark to put before its records. It is random, as printed output may repeat a client's text.
_MARK_VARIABLE = "TENSORPIER_LOG_MARK"
_LONGEST_LINE = 1024 * 1024
_FLUSH_SECONDS = 1.0
_STREAMS = (1, 2)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """What the call gave as `extra={"fields": ...}`, and the id of the request that it was made for."""
    request_id = tracing.current_id()
    return ({"request_id": request_id} if request_id else {}) | getattr(record, "fields", {})


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        wanted = record.levelno > logging.INFO or hasattr(record, "fields")
        request_id = _fields(record).get("request_id") if wanted else None
        return f"{line} [request {request_id}]" if request_id else line


class _Json(logging.Formatter):
    def __init__(self, mark: str = "") -> None:
        super().__init__()
        self._mark = mark

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        } | _fields(record)
        return self._mark + json.dumps({name: value for name, value in entry.items() if value is not None})


class _Relay(threading.Thread):
    """Reads the pipe that replaces standard output and error, and logs each line."""

    def __init__(self) -> None:
        super().__init__(name="log-relay", daemon=True)
        self.mark = secrets.token_hex(8)
        self.destination = os.fdopen(os.dup(2), "w")
        self._pipe, inlet = os.pipe()
        for stream in _STREAMS:
            os.dup2(inlet, stream)
        os.close(inlet)

    def run(self) -> None:
        with os.fdopen(self._pipe, errors="backslashreplace") as pipe:
            while line := pipe.readline(_LONGEST_LINE):
                printed, _, record = line.partition(self.mark)
                for text, entry in ((printed, {}), (record, _parsed(record))):
                    if text := text.rstrip():
                        _printed.warning("%s", text, extra={"fields": {"pid": None} | entry})


_printed = logging.getLogger("tensorpier_server.output")
_relay: _Relay | None = None


def _parsed(record: str) -> dict[str, Any]:
    """A child's record, or an empty one if another process wrote into the middle of it."""
    try:
        return dict(json.loads(record))
    except ValueError:
        return {}


def _log_to(stream: IO[str], formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("tensorpier_server").setLevel(logging.INFO)


def configure_logging() -> None:
    mark = os.environ.get(_MARK_VARIABLE)
    _log_to(sys.stderr, _Json(mark) if mark else _Text("%(asctime)s %(levelname)s %(message)s"))
    logging.captureWarnings(bool(mark))


def switch_to_json() -> None:
    """Log in JSON from here on. Call it in the engine's process, before that starts any other."""
    global _relay
    if _relay is None:
        _relay = _Relay()
        _log_to(_relay.destination, _Json())
        logging.captureWarnings(True)
        os.environ[_MARK_VARIABLE] = _relay.mark
        _relay.start()


def is_json() -> bool:
    return _relay is not None


def flush() -> None:
    """Write out what is still in the pipe, before the process ends."""
    if _relay is not None:
        sys.stdout.flush()
        for stream in _STREAMS:
            os.dup2(_relay.destination.fileno(), stream)
        _relay.join(_FLUSH_SECONDS)
