"""The names of the HTTP headers and gRPC metadata that the protocol uses, and how a client's name is written in one."""

import string
from urllib.parse import quote, unquote_to_bytes

ODLA_STATUS = "odla-status"
INFINI_STATUS = "infini-status"
CLIENT = "tensorpier-client"
TIMEOUT = "tensorpier-timeout"  # HTTP's counterpart of a gRPC deadline, in microseconds
REQUEST_ID = "x-request-id"
TRACEPARENT, TRACESTATE = "traceparent", "tracestate"  # of the W3C's Trace Context
RETRY_AFTER = "retry-after"  # in whole seconds
RETRY_AFTER_MS = "retry-after-ms"  # the same wait, more exactly, as OpenAI's clients read it
SHOULD_RETRY = "x-should-retry"  # also for OpenAI's clients
JSON_LENGTH = "inference-header-content-length"
FRAME_LENGTH_BYTES = 4  # each response on an HTTP stream starts with its own JSON's length, little-endian

_UNESCAPED = string.punctuation.replace("%", "")
_LONGEST_CLIENT_BYTES = 2048  # more than the longest name that a server keeps, with every byte escaped


def encode_client(name: str) -> str:
    """gRPC's metadata is ASCII, so a name is percent-encoded UTF-8."""
    return quote(name, safe=_UNESCAPED)


def decode_client(value: bytes) -> str:
    """Over HTTP a name also comes unescaped: as UTF-8 from curl, and as Latin-1 from browsers and `http.client`."""
    if b"%" in value:
        value = unquote_to_bytes(value[:_LONGEST_CLIENT_BYTES])
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
