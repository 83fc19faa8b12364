"""One-time tickets for the Unix socket, issued over the authenticated network API, so that no key crosses it."""

import secrets
from functools import partial
from typing import NamedTuple

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.documents import LocalOffer
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.local import host_id
from tensorpier_server.api.connection_limits import most_local_connections
from tensorpier_server.api.stalls import StallTimer
from tensorpier_server.tenants.tally import Tally
from tensorpier_server.tenants.tenant import Caller

MAX_CONNECTIONS = 64  # of one tenant, counting tickets that are not used yet


class Pass(NamedTuple):
    """What a ticket grants: the caller that it was issued to, and the `proof` by which the client knows this server."""

    caller: Caller
    authorization: bytes  # checked again for each call, as a reload may take the key away
    proof: str


class LocalPasses:
    """Issues and redeems tickets, and bounds the local connections of each tenant."""

    def __init__(self, issued: Tally) -> None:
        self.socket_name = ""  # while the front end is open
        self._host = host_id()
        self._unused: dict[str, Pass] = {}  # by ticket
        self._issued = issued

    def offer(self, caller: Caller, authorization: bytes, host: str) -> LocalOffer:
        """Issue a ticket, if the client is on this host. On another, anyone could listen under the socket's name."""
        if not (self.socket_name and host and host == self._host):
            return {"socket": "", "ticket": "", "proof": ""}
        self._issued.add(caller.tenant, 1)
        for holder, count, limit in (
            (f"tenant {caller.tenant.name!r}", self._issued.of(caller.tenant), MAX_CONNECTIONS),
            ("the server", self._issued.total, most_local_connections()),
        ):
            if count > limit:
                self._issued.add(caller.tenant, -1)
                raise Cause.QUEUE_FULL.error(f"{holder} is at the limit of {limit} local connections")
        ticket, proof = secrets.token_hex(16), secrets.token_hex(16)
        self._unused[ticket] = Pass(caller, authorization, proof)
        StallTimer(STALL_SECONDS, partial(self._expire, ticket))
        return {"socket": self.socket_name, "ticket": ticket, "proof": proof}

    def redeem(self, ticket: str) -> Pass | None:
        """The pass for a ticket, which works once. Call `give_back` when its connection closes."""
        return self._unused.pop(ticket, None)

    def give_back(self, used: Pass) -> None:
        self._issued.add(used.caller.tenant, -1)

    def _expire(self, ticket: str) -> None:
        if (unused := self.redeem(ticket)) is not None:
            self.give_back(unused)
