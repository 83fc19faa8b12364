"""The memory that the server shares with local clients. It makes every buffer itself, and takes no descriptor."""

import mmap
import os

from tensorpier.protocol.local import MARK
from tensorpier_server.common.memory_files import create_memory_file, seal_size
from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.tenant import Tenant

_SMALLEST_BYTES = 1024 * 1024
# The parts of max_bytes_in_flight that may stay filled between calls: one tenant's, and everyone's.
_TENANTS_PART, _WHOLE_PART = 16, 4


class SharedBuffer:
    """The memory that one local connection shares with its client, for both requests and responses."""

    def __init__(self, descriptor: int, needed: int) -> None:
        """Size the file to a power of two over `needed`. It is sparse, so the spare room costs nothing."""
        os.ftruncate(descriptor, size := max(_SMALLEST_BYTES, 1 << needed.bit_length()) + len(MARK))
        seal_size(descriptor)
        self._mapping = mmap.mmap(descriptor, size)
        self._mapping[: len(MARK)] = MARK
        self.room = memoryview(self._mapping)[len(MARK) :]

    def empty(self) -> None:
        """Free its pages, even if the client keeps its descriptor."""
        self._mapping[: len(MARK)] = bytes(len(MARK))
        self._mapping.madvise(mmap.MADV_REMOVE)


def create_file() -> int:
    return create_memory_file("tensorpier-local", sealable=True)


class KeptBytes:
    """Bounds the memory of buffers between calls. During a call, the request's byte reservation does."""

    def __init__(self, in_flight: BytesInFlight) -> None:
        self._in_flight = in_flight
        self._kept = in_flight.tallies.named("local buffer bytes")

    def take(self, tenant: Tenant, size: int) -> bool:
        limit = self._in_flight.limit
        self._kept.add(tenant, size)
        if not (fits := self._kept.of(tenant) <= limit // _TENANTS_PART and self._kept.total <= limit // _WHOLE_PART):
            self.give_back(tenant, size)
        return fits

    def give_back(self, tenant: Tenant, size: int) -> None:
        self._kept.add(tenant, -size)
