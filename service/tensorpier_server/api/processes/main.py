"""A front end's process. It does as the engine orders, and ends with it."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
from collections.abc import Coroutine
from typing import Any, cast

import uvloop

from tensorpier_server.api.frontend import FrontEnd
from tensorpier_server.api.ports import Ports
from tensorpier_server.api.processes import messages
from tensorpier_server.api.processes.engine_link import EngineLink
from tensorpier_server.api.processes.proxies import AdminProxy, EngineProxy, RegionsProxy
from tensorpier_server.api.regions import Regions
from tensorpier_server.api.tls import Certificates, Tls
from tensorpier_server.common.garbage_collection import tune_collector
from tensorpier_server.common.logs import configure_logging
from tensorpier_server.common.process_tuning import end_with_parent, tune_process
from tensorpier_server.common.running_time import running_time
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.settings import SettingsError
from tensorpier_server.tenants.tally import Tallies

# A signal that is sent to all of the server's processes reaches them within this time of each other.
_SIGNAL_SPREAD_SECONDS = 0.2

log = logging.getLogger("tensorpier_server.frontend")


class Orders:
    """What the engine can tell a front end's process to do. `open` comes first."""

    def __init__(self, descriptors: socket.socket) -> None:
        self.link = EngineLink(descriptors, lambda order: self._start(self._carry_out(order)))
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None

    async def open(self, setup: messages.Setup) -> None:
        link, config = self.link, setup.config
        link.arena = Arena(setup.arena, share=setup.share)
        self._engine = EngineProxy(link, config, Tallies(setup.tallies, setup.column))
        self._admin, self._regions = cast(Admin, AdminProxy(link)), RegionsProxy(link)
        self._tls = config.pem and Tls(Certificates.of(config.pem))
        ports = Ports(*(socket.socket(fileno=descriptor) for descriptor in setup.ports))
        proxies = cast(Engine, self._engine), self._admin, cast(Regions, self._regions)
        self._frontend = FrontEnd(*proxies, ports, self._tls, shared=True)
        tune_collector()
        await self._frontend.open()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, lambda: self._start(self._leave()))

    async def configure(self, config: messages.Config) -> None:
        self._engine.configure(config)
        self._regions.forget()
        if self._tls is not None and config.pem is not None:
            self._tls.current = Certificates.of(config.pem)

    async def forget_regions(self) -> None:
        self._regions.forget()

    async def report(self) -> None:
        self.link.report_ended()

    async def tidy(self) -> None:
        self.link.arena.trim()

    async def close(self, seconds: float) -> None:
        await self._begin_closing(seconds)
        self.link.report_ended()

    def _begin_closing(self, seconds: float) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._frontend.close(seconds))
        return self._closing

    async def _leave(self) -> None:
        """After a SIGTERM, it finishes the requests that it has, and the engine starts another.

        If the engine has had the signal too, the front end must serve the drain, and so waits for the order to close.
        """
        await asyncio.sleep(_SIGNAL_SPREAD_SECONDS)
        if not await self._admin.is_leaving():
            await self._begin_closing(self._engine.settings.drain_seconds)
            self.link.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)

    async def _carry_out(self, order: messages.Order) -> None:
        try:
            await getattr(self, order.method)(*pickle.loads(order.arguments))
        except Exception as failure:
            if not isinstance(failure, SettingsError):
                log.exception("the front end could not %s", order.method)
            self.link.send(messages.Obeyed(order.id, str(failure) or repr(failure)))
        else:
            self.link.send(messages.Obeyed(order.id))


async def _serve(channel: socket.socket, descriptors: socket.socket) -> None:
    running_time.keep_ticking()
    link = Orders(descriptors).link
    await link.channel.attach(channel)
    await link.channel.closed.wait()
    os._exit(0)  # a normal exit would wait for gRPC's threads


def main() -> None:
    parent, *ends = map(int, sys.argv[1:])
    end_with_parent(parent)
    tune_process()
    configure_logging()
    uvloop.run(_serve(*(socket.socket(fileno=end) for end in ends)))


if __name__ == "__main__":
    main()
