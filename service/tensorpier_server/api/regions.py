"""The system shared-memory regions that clients have registered."""

from collections.abc import Hashable

from typing_extensions import TypedDict

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api.connection_limits import most_regions
from tensorpier_server.api.region import Region
from tensorpier_server.tenants.tenant import Caller, Tenant

_LONGEST_NAME = 256
_MOST_OF_A_PRINCIPAL = 1024
_MOST_OF_A_TENANT = 2048  # which binds only callers without a key, who choose their own names
_HELD_FOR_EACH_FREE = 7  # so that a tenant always leaves some of the server's to the others
_MOST_BYTES_OF_A_TENANT = 64 * 1024**3


class RegionStatus(TypedDict):
    """A registered region, as Triton's status call lists it."""

    name: str
    key: str
    offset: int
    byte_size: int


class Regions:
    """The registered regions, by principal and name.

    Names are a principal's own, so that one load generator without a key does not clear another's.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._registered: dict[Tenant, dict[Hashable, dict[str, Region]]] = {}

    async def register(self, caller: Caller, name: str, key: str, offset: int, size: int) -> None:
        self._require_enabled()
        if not 0 < len(name) <= _LONGEST_NAME:
            raise Cause.BAD_REQUEST.error(f"a region's name has 1 to {_LONGEST_NAME} characters, not {len(name)}")
        if name in self._own(caller):
            raise Cause.ALREADY_EXISTS.error(
                f"the shared-memory region {quoted(name)} is already registered; unregister it first"
            )
        if size <= 0:
            raise Cause.BAD_REQUEST.error("a region needs a byte_size above 0")
        self._require_room(caller, size)
        region = Region(name, key, offset, size)
        for tenant in self._registered.keys() - {caller.tenant}:
            if any(other.identity == region.identity for other in self._all_of(tenant)):
                raise Cause.NOT_PERMITTED.error(f"another tenant has registered the key {quoted(key)}; use another key")
        self._registered.setdefault(caller.tenant, {}).setdefault(caller.principal, {})[name] = region

    async def unregister(self, caller: Caller, name: str) -> None:
        """No name means all of the caller's."""
        own = self._own(caller)
        own.pop(name, None)
        if not name or not own:
            self._registered.get(caller.tenant, {}).pop(caller.principal, None)

    async def find(self, caller: Caller, name: str) -> Region:
        self._require_enabled()
        if (region := self._own(caller).get(name)) is None:
            raise Cause.NOT_FOUND.error(f"{caller.label} has registered no shared-memory region {quoted(name)}")
        return region

    async def status(self, caller: Caller, name: str) -> list[RegionStatus]:
        """No name means all of the caller's."""
        return [
            {"name": region.name, "key": region.key, "offset": region.offset, "byte_size": region.size}
            for region in ([await self.find(caller, name)] if name else self._own(caller).values())
        ]

    def expire(self) -> None:
        """Drop the regions of tenants that a reload has removed, or all if it has turned the feature off."""
        for tenant in [tenant for tenant in self._registered if tenant.removed or not self.enabled]:
            del self._registered[tenant]

    def _own(self, caller: Caller) -> dict[str, Region]:
        return self._registered.get(caller.tenant, {}).get(caller.principal, {})

    def _all_of(self, tenant: Tenant) -> list[Region]:
        return [region for own in self._registered.get(tenant, {}).values() for region in own.values()]

    def _require_enabled(self) -> None:
        if not self.enabled:
            raise Cause.NOT_OFFERED.error(
                "system shared memory is not enabled on this server; its operator can set system_shared_memory = true"
            )

    def _require_room(self, caller: Caller, size: int) -> None:
        tenant, held = f"tenant {caller.tenant.name!r}", self._all_of(caller.tenant)
        everyones = sum(len(own) for principals in self._registered.values() for own in principals.values())
        for holder, count, limit in (
            (caller.label, len(self._own(caller)), _MOST_OF_A_PRINCIPAL),
            (tenant, len(held), _MOST_OF_A_TENANT),
            ("the server", everyones, most_regions()),
            (tenant, len(held), max(len(held), _HELD_FOR_EACH_FREE * (most_regions() - everyones))),
        ):
            if count >= limit:
                raise Cause.OVER_QUOTA.error(f"{holder} has {count} shared-memory regions; the limit is {limit}")
        if (total := size + sum(region.size for region in held)) > _MOST_BYTES_OF_A_TENANT:
            raise Cause.OVER_QUOTA.error(
                f"the regions of {tenant} would be {total} bytes together; the limit is {_MOST_BYTES_OF_A_TENANT}"
            )
