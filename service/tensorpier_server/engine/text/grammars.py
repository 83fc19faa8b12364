"""Makes a grammar of a client's JSON schema, in a process of its own: some schemas overflow llguidance's stack."""

import contextlib
import json
import signal
import socket
from collections import deque
from functools import lru_cache
from typing import Any

import msgspec

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.process_tuning import spawn
from tensorpier_server.engine.text.grammar_main import MOST_SECONDS

_MODULE = "tensorpier_server.engine.text.grammar_main"
_GRAMMARS_KEPT = 128
_LONGEST_REASON = 300
_TOO_COMPLEX = "it nests or refers too deeply, is too large, or has a number out of range"
_ENDINGS = {
    -signal.SIGSEGV: _TOO_COMPLEX,
    -signal.SIGABRT: _TOO_COMPLEX,
    -signal.SIGPROF: f"it takes over {MOST_SECONDS} s to compile",
}


class _Compiler:
    """One process. It ends when its socket closes."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = spawn(_MODULE, [theirs.fileno()])
            self._lines = ours.makefile("rwb")

    def compile(self, schema: bytes) -> tuple[str, str]:
        """The grammar, or else the reason why there is none."""
        try:
            self._lines.write(schema + b"\n")
            self._lines.flush()
            grammar, reason = json.loads(self._lines.readline())
        except (OSError, ValueError):
            if ending := _ENDINGS.get(self.process.wait()):
                raise _unsupported(ending) from None
            raise Cause.UNAVAILABLE.error("the process that compiles schemas has ended") from None
        return grammar, reason


# Each thread that compiles takes one out, so there are no more than there are such threads.
_idle: deque[_Compiler] = deque()


def grammar_for(tenant: str, schema: dict[str, Any]) -> str:
    """It blocks, without the GIL."""
    own = {key: value for key, value in schema.items() if key != "x-guidance"}  # which could have keywords ignored
    return _compiled(tenant, msgspec.json.encode(own))


@lru_cache(_GRAMMARS_KEPT)
def _compiled(tenant: str, schema: bytes) -> str:
    """Hits show in timing, so each tenant has its own entries."""
    compiler = _take_compiler()
    grammar, reason = compiler.compile(schema)
    _idle.append(compiler)
    if reason:
        raise _unsupported(repr(reason.partition("\n")[0][:_LONGEST_REASON]))
    return grammar


def _take_compiler() -> _Compiler:
    with contextlib.suppress(IndexError):  # none is idle
        while (compiler := _idle.pop()).process.poll() is not None:  # it was killed while idle
            pass
        return compiler
    return _Compiler()


def _unsupported(reason: str) -> OdlaError:
    return Cause.BAD_REQUEST.error(f"the schema of response_format is not supported: {reason}")
