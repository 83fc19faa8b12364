"""Ends a call early, from another thread or task."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator


class Stop:
    """A request to end a call, which interrupts whatever the call is waiting for."""

    def __init__(self) -> None:
        self.requested = False
        self._way: Callable[[], object] | None = None
        self._lock = threading.RLock()

    def request(self) -> None:
        with self._lock:
            self.requested = True
            way, self._way = self._way, None
            if way is not None:
                way()

    @contextlib.contextmanager
    def by(self, way: Callable[[], object]) -> Iterator[None]:
        """`way` interrupts the wait inside this block. It is never called once the block has ended."""
        with self._lock:
            self._way = way
            if self.requested:
                self.request()
        try:
            yield
        finally:
            with self._lock:
                self._way = None


_UNSTOPPABLE = contextlib.nullcontext()


def stopped_by(stop: Stop | None, way: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    return _UNSTOPPABLE if stop is None else stop.by(way)


def hang_up(peer: socket.socket) -> None:
    """Shut a socket down. Unlike a close, this wakes a thread that waits on it, and acts despite forked copies."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(peer, socket.SHUT_RDWR)  # a TLS socket's own would pull its state from under a read
