"""Tensors whose bytes travel apart from their message, one after another with nothing between them."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from tensorpier.protocol.tensors import Array, Buffer

# Well under the 4 MiB that gateways allow a message, and small enough to stay in the cache while it is copied.
CHUNK_BYTES = 1024 * 1024
# How long the server waits for a client that owes it bytes, or has some to fetch.
STALL_SECONDS = 20.0


class Filler:
    """Copies a run of bytes, which may come in any pieces, into several buffers in turn."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self._empty = deque(np.frombuffer(buffer, np.uint8) for buffer in buffers if len(buffer))
        self.missing = sum(map(len, self._empty))

    def add(self, *pieces: Buffer) -> None:
        """They must not be more than is `missing`. The copies release the GIL."""
        for piece in pieces:
            left: Array = np.frombuffer(piece, np.uint8)
            self.missing -= len(left)
            while len(left):
                room = self._empty.popleft()
                size = min(len(room), len(left))
                np.copyto(room[:size], left[:size])
                left = left[size:]
                if size < len(room):
                    self._empty.appendleft(room[size:])


def chunks(parts: Iterable[memoryview]) -> Iterator[bytes]:
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            yield bytes(part[start : start + CHUNK_BYTES])
