"""A relay on loopback that delays bytes as a long link does, without limiting how many are on their way."""

import asyncio
import contextlib
import threading


class _End(asyncio.Protocol):
    """Passes what it reads to its peer, in order and late."""

    def __init__(self, seconds, peer=None, port=None):
        self._seconds, self._port = seconds, port
        self._arriving = asyncio.Queue()
        self.peer = peer

    def connection_made(self, transport):
        self.transport = transport
        self._delivery = asyncio.create_task(self._deliver())

    def data_received(self, data):
        self._arriving.put_nowait((asyncio.get_running_loop().time() + self._seconds, data))

    def connection_lost(self, _):
        self.data_received(b"")

    async def _deliver(self):
        loop = asyncio.get_running_loop()
        if self.peer is None:
            _, self.peer = await loop.create_connection(lambda: _End(self._seconds, self), "127.0.0.1", self._port)
        with contextlib.closing(self.peer.transport):
            while (next_up := await self._arriving.get())[1]:
                await asyncio.sleep(next_up[0] - loop.time())
                self.peer.transport.write(next_up[1])


@contextlib.contextmanager
def delayed(port, round_trip_seconds):
    """Gives an address that leads to this port of loopback."""
    with asyncio.Runner() as runner:
        loop, stop = runner.get_loop(), asyncio.Event()
        relay = runner.run(loop.create_server(lambda: _End(round_trip_seconds / 2, port=port), "127.0.0.1", 0))
        (thread := threading.Thread(target=loop.run_until_complete, args=(stop.wait(),))).start()
        try:
            yield f"127.0.0.1:{relay.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            relay.close()
