"""The process that compiles schemas. It reads one from each line of a socket, and answers with a line of JSON."""

import contextlib
import json
import resource
import signal
import socket
import sys
import threading

MOST_SECONDS = 10  # of processor time, for each schema
_MOST_BYTES = 2 * 1024**3
# A quarter of a worker's, so that what passes here has room to spare there.
_STACK_BYTES = 2 * 1024**2
# Free white space lets a small model pad its JSON for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _compile(schema: str) -> tuple[str, str]:
    from llguidance import LLMatcher  # of the `transformers` extra

    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, _JSON_LAYOUT)  # type: ignore[arg-type]
        is_wrong, reasons = LLMatcher.validate_grammar_with_warnings(grammar)
    except (ValueError, OverflowError, RecursionError) as failure:
        return "", str(failure)
    return ("", reasons[0]) if is_wrong else (grammar, "")


def _serve(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as link, link.makefile("rb") as lines:
        for schema in lines:
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            link.sendall(json.dumps(_compile(schema.decode())).encode() + b"\n")


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload that is sent by name reaches us too
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # its limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[int(sys.argv[2])]).start()


if __name__ == "__main__":
    main()
