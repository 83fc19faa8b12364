"""What a connection to either front end may take."""

import resource

MAX_HEAD_BYTES = 64 * 1024
HANDSHAKE_SECONDS = 10
# Longer than client pools keep an idle connection, so that they close it and we do not.
IDLE_SECONDS = 120
_MOST_CONNECTIONS = 16384


def most_connections() -> int:
    """The limit for one front end. With both full, descriptors are left to restart a worker or load a model."""
    return min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 8)
