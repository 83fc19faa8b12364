"""The tenants of the current config, and which of them a key belongs to."""

import hashlib
import hmac
import secrets
from collections.abc import Iterator, Mapping

from tensorpier.protocol.errors import Cause
from tensorpier_server.settings import Settings
from tensorpier_server.tenants.config import TenantSettings
from tensorpier_server.tenants.tenant import ANONYMOUS, NOBODY, Tenant, TenantPolicy


class TenantRegistry:
    """Authenticates requests, and keeps each tenant's object across reloads of the config."""

    def __init__(self) -> None:
        self._tenants: dict[str, Tenant] = {}
        self.numbered = {NOBODY.tenant.number: NOBODY.tenant}
        self._keys: dict[bytes, tuple[bytes, Tenant]] = {}
        self._anonymous: Tenant | None = None
        self._salt = secrets.token_bytes(16)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._tenants.values())

    @property
    def has_keys(self) -> bool:
        return bool(self._keys)

    def configure(self, settings: Settings, numbers: Mapping[str, int] | None = None) -> None:
        """Applies these settings. Tenants that keep their name keep their usage counters and memory.

        A front end in another process passes the `numbers` that the engine has given them.
        """
        configured = settings.all_tenants()
        before, self._tenants, self._keys = self._tenants, {}, {}
        for name, given in configured.items():
            policy = _policy(given, settings)
            tenant = self._tenants[name] = before.pop(name) if name in before else Tenant(name, policy)
            tenant.policy, tenant.keyed = policy, given.key is not None
            if numbers is not None:
                tenant.number = numbers[name]
            if given.key is not None:
                key = given.key.get_secret_value().encode()
                self._keys[self._slot(key)] = key, tenant
        self._anonymous = self._tenants.get(ANONYMOUS)
        self.numbered = {tenant.number: tenant for tenant in (NOBODY.tenant, *self)}
        for tenant in before.values():
            tenant.removed = True

    def identify(self, authorization: bytes) -> Tenant:
        """The tenant for the value of an Authorization header, which may be empty."""
        if self._anonymous is not None and not (authorization and self._keys):
            return self._anonymous
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not (key := key.strip()):
            raise Cause.UNAUTHENTICATED.error(
                "this server needs a key, in the header 'Authorization: Bearer KEY' "
                "(the SDK's key, and the command's --key)"
            )
        known = self._keys.get(self._slot(key))
        if known is None or not hmac.compare_digest(known[0], key):
            raise Cause.UNAUTHENTICATED.error("the key is not one of this server's")
        return known[1]

    def _slot(self, key: bytes) -> bytes:
        """A key's index in the table: a salted hash, so that the lookup's time says nothing about how close a guess
        came.
        """
        return hashlib.blake2b(key, digest_size=16, key=self._salt).digest()


def _policy(given: TenantSettings, settings: Settings) -> TenantPolicy:
    return TenantPolicy(
        given.max_queue or settings.max_queue,
        given.max_queue_bytes or settings.max_queue_bytes,
        given.weight,
        given.memory,
        given.models,
        given.upload,
        given.admin,
        given.rate_limit,
    )
