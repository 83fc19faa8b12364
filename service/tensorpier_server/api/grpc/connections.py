"""The gRPC front end's connections: whose each is, which calls it carries, and the limit on their number."""

import asyncio
import time
from typing import TYPE_CHECKING

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api.connection_limits import connections_to_drop, most_connections
from tensorpier_server.api.grpc.sockets import LibrarySocket, Peer, SocketFinder, count_descriptors, peer_named
from tensorpier_server.tenants.offloading import LOOP_BYTES
from tensorpier_server.tenants.tenant import NOBODY, Caller, Tenant

if TYPE_CHECKING:
    from tensorpier_server.api.grpc.calls import Call

_CENSUS_SECONDS, _CROWDED_CENSUS_SECONDS = 5, 1
UNKNOWN_BYTES = 2 * LOOP_BYTES  # a connection's `usual_bytes` before its first message
_MOST_CALLS = 16384  # of one tenant
_CALLS_ALWAYS_ALLOWED = 4  # on a connection, so that a crowd without keys cannot keep a health check out


def too_much_buffered() -> OdlaError:
    return Cause.QUEUE_FULL.error(
        "unfinished and unread gRPC messages are over their limit (max_bytes_in_flight plus max_request), and this "
        "connection has most of them"
    )


class Connection:
    """One client's connection, known from the peer of a call or from its socket."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.names: list[str] = []  # the library's names for its peer
        self.sockets: list[LibrarySocket] = []  # one peer can connect to several addresses of this host
        self.tenant = ""  # of its latest call that had a key
        self.calls: dict[Call, None] = {}  # the open ones, oldest first
        self.accounted_bytes = 0  # of those received, the ones that the library is known not to hold
        self.unstarted = 0  # calls that wait in the intake, and are not in `calls` yet
        self.unary_reads = 0  # unary calls that are reading their message, or waiting to
        self.has_read = False  # a whole message, since its bytes were last measured
        # Its bytes received as of that message, and when they were measured; None once many more have come.
        self.at_rest: tuple[int, float] | None = None
        self.barred: Caller | None = None  # whose new calls are refused while it holds too many bytes
        self.usual_bytes = UNKNOWN_BYTES  # the size of its recent messages; a large one is forgotten slowly
        self.active_at = time.monotonic()

    @property
    def busy(self) -> bool:
        return bool(self.calls or self.unstarted)

    def received_bytes(self) -> int:
        return sum(traffic.received_bytes for each in self.sockets if (traffic := each.traffic()))

    def shut_down(self) -> None:
        for each in self.sockets:
            each.shut_down()


class Connections:
    """The open connections and their calls. The library reports neither, so they are found by a census of sockets."""

    def __init__(self, port: int) -> None:
        self.limit = most_connections()
        self.active: set[Connection] = set()  # those that have had a call since they were last found idle
        self._finder = SocketFinder(port)
        self._by_name: dict[str, Connection] = {}
        self._by_peer: dict[Peer, Connection] = {}
        self._calls = dict[Tenant, int]()
        self._counting = asyncio.Lock()
        self._census_at = 0.0
        self._other_descriptors = 0  # at the last census

    def named(self, peer_name: str) -> Connection:
        if (connection := self._by_name.get(peer_name)) is None:
            connection = self._by_name[peer_name] = self._of(peer_named(peer_name))
            connection.names.append(peer_name)
        return connection

    def enter(self, call: "Call") -> None:
        """Count a new call until `leave`, even if it is refused here."""
        tenant, connection = call.caller.tenant, call.connection
        connection.calls[call] = None
        self.active.add(connection)
        if tenant is not NOBODY.tenant:
            connection.tenant = tenant.name
        count = self._calls[tenant] = self._calls.get(tenant, 0) + 1
        if count > _MOST_CALLS and len(connection.calls) > _CALLS_ALWAYS_ALLOWED:
            raise Cause.QUEUE_FULL.error(f"the limit is {_MOST_CALLS} open gRPC calls for a tenant")
        if connection.barred is not None and connection.barred.principal == call.caller.principal:
            raise too_much_buffered()

    def leave(self, call: "Call", _: object = None) -> None:
        del call.connection.calls[call]
        if (count := self._calls.pop(tenant := call.caller.tenant)) > 1:
            self._calls[tenant] = count - 1

    async def keep_to_limit(self) -> None:
        """Take a census if one is due or there may be too many, and drop those of the tenant that has most."""
        age, descriptors = time.monotonic() - self._census_at, count_descriptors()
        due = _CROWDED_CENSUS_SECONDS if descriptors > self.limit else _CENSUS_SECONDS
        if descriptors - self._other_descriptors <= self.limit and age < due:
            return
        await self.take_census()
        connections = [connection for connection in self._by_peer.values() if connection.sockets]
        if (count := sum(len(connection.sockets) for connection in connections)) <= self.limit:
            return
        for index, connection in enumerate(connections):
            if traffic := connection.sockets[0].traffic():
                connection.active_at = time.monotonic() - traffic.quiet_seconds
            if not index % 128:
                await asyncio.sleep(0)
        while count > self.limit:
            dropped = set(connections_to_drop(connections, self.limit))
            for connection in dropped:
                connection.shut_down()
                count -= len(connection.sockets)
            connections = [connection for connection in connections if connection not in dropped]
            await asyncio.sleep(0)

    async def take_census(self) -> None:
        """Give each connection its sockets, and forget those that have closed."""
        async with self._counting:
            await self._take_census()

    async def _take_census(self) -> None:
        before, found = list(self._by_peer.values()), dict[Peer, list[LibrarySocket]]()
        for each in (sockets := await self._finder.find()):
            found.setdefault(each.peer, []).append(each)
        for connection in before:
            if connection.peer not in found:
                connection.sockets = []
                if not connection.busy:
                    self._forget(connection)
        for peer, own in found.items():
            connection = self._of(peer)
            if connection.sockets and connection.sockets[0] not in own:  # a new connection from the same port
                connection.accounted_bytes = 0
            connection.sockets = own
        self._census_at, self._other_descriptors = time.monotonic(), count_descriptors() - len(sockets)

    def _of(self, peer: Peer) -> Connection:
        if (connection := self._by_peer.get(peer)) is None:
            connection = self._by_peer[peer] = Connection(peer)
        return connection

    def _forget(self, connection: Connection) -> None:
        del self._by_peer[connection.peer]
        self.active.discard(connection)
        for name in connection.names:
            del self._by_name[name]
