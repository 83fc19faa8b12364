"""One-time tickets for the Unix socket, issued over the authenticated network API, so that no key crosses it."""

import secrets
import time
from collections import Counter
from typing import NamedTuple

from tensorpier.protocol.detached import STALL_SECONDS
from tensorpier.protocol.documents import LocalOffer
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.local import host_id
from tensorpier_server.tenants.tenant import Caller, Tenant

MAX_CONNECTIONS = 64  # of one tenant, counting tickets that are not used yet


class Pass(NamedTuple):
    """What a ticket grants: the caller that it was issued to, and the `proof` by which the client knows this server."""

    caller: Caller
    authorization: bytes  # checked again for each call, as a reload may take the key away
    proof: str
    expires_at: float


class LocalPasses:
    """Issues and redeems tickets, and bounds the local connections of each tenant."""

    def __init__(self) -> None:
        self.socket_name = ""  # while the front end is open
        self._host = host_id()
        self._unused: dict[str, Pass] = {}  # by ticket
        self._issued: Counter[Tenant] = Counter()

    def offer(self, caller: Caller, authorization: bytes, host: str) -> LocalOffer:
        """Issue a ticket, if the client is on this host. On another, anyone could listen under the socket's name."""
        if not (self.socket_name and host and host == self._host):
            return {"socket": "", "ticket": "", "proof": ""}
        if self._issued[caller.tenant] >= MAX_CONNECTIONS:
            raise Cause.QUEUE_FULL.error(
                f"tenant {caller.tenant.name!r} is at the limit of {MAX_CONNECTIONS} local connections"
            )
        ticket, proof = secrets.token_hex(16), secrets.token_hex(16)
        self._unused[ticket] = Pass(caller, authorization, proof, time.monotonic() + STALL_SECONDS)
        self._issued[caller.tenant] += 1
        return {"socket": self.socket_name, "ticket": ticket, "proof": proof}

    def redeem(self, ticket: str) -> Pass | None:
        """The pass for a ticket, which works once. Call `give_back` when its connection closes."""
        return self._unused.pop(ticket, None)

    def give_back(self, used: Pass) -> None:
        self._issued -= Counter([used.caller.tenant])

    def expire(self) -> None:
        now = time.monotonic()
        for ticket in [ticket for ticket, unused in self._unused.items() if unused.expires_at < now]:
            self.give_back(self._unused.pop(ticket))
