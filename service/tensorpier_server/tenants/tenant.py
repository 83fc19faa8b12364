"""Tenants, their policies, and the callers that send their requests."""

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.tenants.rate_limit import TokenBucket

ANONYMOUS = "anonymous"

_numbers = itertools.count()


class TenantPolicy(NamedTuple):
    """A tenant's weight, limits and rights, with the server's defaults filled in. A reload replaces it."""

    max_queue: int
    max_queue_bytes: int
    weight: float = 1.0
    memory: int | None = None
    models: tuple[str, ...] | None = None  # names or glob patterns; None permits all
    upload: bool = False
    admin: bool = False
    rate_limit: float | None = None  # requests a second


@dataclass(eq=False, slots=True)
class Tenant:
    """The holder of one key, with its policy and its usage."""

    name: str
    policy: TenantPolicy
    keyed: bool = True
    number: int = field(default_factory=_numbers.__next__)  # the same in every process, and never used again
    removed: bool = False
    requests: int = 0
    failures: int = 0
    device_seconds: float = 0.0
    queue_seconds: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    memory_bytes: int = 0
    page_bytes: int = 0  # the part of that which its sequences' keys and values take
    bucket: TokenBucket = field(default_factory=TokenBucket)
    # Caches that count in `memory_bytes`, each with the call that gives it up.
    caches: dict[Hashable, Callable[[], None]] = field(default_factory=dict)

    def may_call(self, model: str) -> bool:
        permitted = self.policy.models
        return permitted is None or model in permitted or any(fnmatchcase(model, glob) for glob in _globs(permitted))

    @property
    def memory_left(self) -> float:
        return math.inf if self.policy.memory is None else self.policy.memory - self.memory_bytes

    def free_caches_for(self, size: int) -> bool:
        """Whether its quota has room for `size` more bytes, once it has given up the caches that were in the way."""
        while self.caches and size > self.memory_left:
            self.caches.popitem()[1]()
        return size <= self.memory_left

    def take_memory(self, what: str, size: int, replacing: int = 0) -> None:
        """Count `size` bytes against the quota. `replacing` is what they will free if all goes well."""
        if not self.free_caches_for(size - replacing):
            raise Cause.OVER_QUOTA.error(
                f"{what} needs {size} bytes, but tenant {self.name!r} holds {self.memory_bytes} "
                f"and its quota is {self.policy.memory} (memory)"
            )
        self.memory_bytes += size

    def return_memory(self, size: int) -> None:
        self.memory_bytes -= size


@lru_cache(1024)
def _globs(permitted: tuple[str, ...]) -> list[str]:
    """The patterns among these names. A listing checks every model, so plain names must not be matched one by one."""
    return [name for name in permitted if not set(name).isdisjoint("*?[")]


class Caller(NamedTuple):
    """Who sent a request. A tenant's time is shared equally among its clients, who name themselves."""

    tenant: Tenant
    client: str

    @property
    def principal(self) -> Hashable:
        """Whom limits and penalties apply to: the tenant or, for callers without a key, each client separately."""
        return self.tenant if self.tenant.keyed else self

    @property
    def label(self) -> str:
        return f"tenant {self.tenant.name!r}" if self.tenant.keyed else f"client {quoted(self.client)}"

    def require_queue_room(self, waiting: int) -> None:
        if waiting >= (limit := self.tenant.policy.max_queue):
            raise Cause.QUEUE_FULL.error(
                f"the queue of {self.label} is full: the limit is {limit} waiting requests (max_queue)"
            )


# The caller of a request that is not authenticated: it is new, was refused, or needs no key.
NOBODY = Caller(Tenant("", TenantPolicy(0, 0, memory=0, models=())), "")
