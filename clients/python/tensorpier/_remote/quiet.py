"""Keeps the exporter's logs, warnings and printed graphs out of the terminal."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_LIBRARIES = ("torch", "onnxscript", "onnx_ir")


class _OtherThreads:
    """A stream that drops what one thread writes. An event loop goes on printing while its export runs."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.muted: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.muted or self._stream is None else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def quietly() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            # A log handler that is made meanwhile keeps the stream.
            stack.callback(setattr, filtered := _OtherThreads(stream), "muted", None)
            stack.enter_context(redirect(cast(TextIO, filtered)))
        for name in {*_LIBRARIES, *logging.root.manager.loggerDict}:
            if name.partition(".")[0] in _LIBRARIES and ((logger := logging.getLogger(name)).level or "." not in name):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL + 1)
        yield
