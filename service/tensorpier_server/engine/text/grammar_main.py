"""The process that compiles schemas. It reads one from each line of a socket, and answers with a line of JSON."""

import contextlib
import json
import resource
import signal
import socket
import sys
import threading
from typing import Any

# Of processor time. A worker compiles each schema that passes once more, while its other sequences wait.
MOST_SECONDS = 1
_MOST_BYTES = 512 * 1024**2
# A long pattern may compile at once, and then cost a worker the square of its length at one token, in time and memory.
_LONGEST_PATTERN = 4096
# A quarter of a worker's, so that what passes here has room to spare there.
_STACK_BYTES = 2 * 1024**2
# Free white space lets a small model pad its JSON for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _with_short_patterns(node: dict[str, Any]) -> dict[str, Any]:
    keyed = node.get("patternProperties")
    for pattern in (node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
        if isinstance(pattern, str) and len(pattern) > _LONGEST_PATTERN:
            raise ValueError(f"a pattern has {len(pattern)} characters; the limit is {_LONGEST_PATTERN}")
    return node


def _compile(schema: str) -> tuple[str, str]:
    from llguidance import LLMatcher  # of the `transformers` extra

    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        json.loads(schema, object_hook=_with_short_patterns)
        grammar = LLMatcher.grammar_from_json_schema(schema, _JSON_LAYOUT)  # type: ignore[arg-type]
        is_wrong, reasons = LLMatcher.validate_grammar_with_warnings(grammar)
    except (ValueError, OverflowError, RecursionError) as failure:
        return "", str(failure)
    return ("", reasons[0]) if is_wrong else (grammar, "")


def _serve(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as link, link.makefile("rb") as lines:
        for schema in lines:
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
