"""What a connection to either protocol may take."""

import heapq
import resource
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol, TypeVar

MAX_HEAD_BYTES = 64 * 1024
HANDSHAKE_SECONDS = 10
_MOST_CONNECTIONS = 16384
# Choosing looks at every connection, so several go each time: this part of the limit, but few enough for one turn.
_DROPPED_PART, _MOST_DROPPED = 16, 64


class _Connection(Protocol):
    @property
    def tenant(self) -> str:
        """Its name, or "" for all connections that have shown no key."""

    @property
    def busy(self) -> bool: ...

    @property
    def active_at(self) -> float: ...


_Kind = TypeVar("_Kind", bound=_Connection)


# What clients can keep open has a part of the limit on open files each. With all of them full, descriptors are left to
# restart a worker or load a model.


def most_connections() -> int:
    """The limit for HTTP, and for gRPC."""
    return min(_MOST_CONNECTIONS, _open_files() * 3 // 8)


def most_regions() -> int:
    """Each takes up to two descriptors, and a mapping, of which Linux allows a process some 65,000."""
    return min(_MOST_CONNECTIONS, _open_files() // 16)


def most_local_connections() -> int:
    """The limit for those with a ticket, which take two descriptors each, and for those that have yet to show one."""
    return _open_files() // 64


def _open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def largest_crowd(connections: Iterable[_Kind]) -> list[_Kind]:
    """The connections of the tenant that has most."""
    by_tenant = defaultdict(list)
    for connection in connections:
        by_tenant[connection.tenant].append(connection)
    return max(by_tenant.values(), key=len, default=[])


def connections_to_drop(connections: Iterable[_Kind], limit: int) -> list[_Kind]:
    """Those that make way at the limit: the quietest of the tenant that has most, and idle ones first."""
    crowd = largest_crowd(connections)
    count = 1 + min(_MOST_DROPPED, min(limit, len(crowd)) // _DROPPED_PART)
    return heapq.nsmallest(count, crowd, key=lambda one: (one.busy, one.active_at))
