"""Starts the front ends' processes, replaces those that die or hang, and keeps them in step with the engine."""

import asyncio
import contextlib
import itertools
import logging
import pickle
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from typing import Any

from tensorpier_server.api.ports import Ports
from tensorpier_server.api.processes.frontend_link import FrontEndLink, Services
from tensorpier_server.api.processes.messages import Config, Setup
from tensorpier_server.common.backoff import Backoff
from tensorpier_server.common.process_tuning import spawn
from tensorpier_server.common.running_time import running_time
from tensorpier_server.common.tracing import fault
from tensorpier_server.ipc.exits import interpret
from tensorpier_server.settings import SettingsError
from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.tally import Tallies, TallyFile

MODULE = "tensorpier_server.api.processes.main"
_FEWEST_CORES = 6
_MEMORY_FOR_EACH = 2 * 1024**3  # one takes about a fifteenth of this
_MOST_BY_DEFAULT = 8  # these can keep the engine's process busy
# A process has hung once it has left this many checks unanswered. They are counted and not timed, so that a pause of
# the whole server is held against nobody.
_CHECK_SECONDS = 1.0
_CHECKS_MISSED, _CHECKS_MISSED_AT_THE_START = 10, 120
# The others do not wait longer than this for one that is stuck. It gets its orders first when it goes on.
_STRAGGLER_SECONDS = 2.0
# One that dies sooner has not really started.
_SETTLED_SECONDS = 1.0
_FIRST_TRIES = 3  # of each front end, before the server gives up its start

log = logging.getLogger(__name__)


def count_frontends(setting: int | str, cores: int, memory: int) -> int:
    """With few cores, a second process costs each request more than it gains."""
    if isinstance(setting, int):
        return setting
    return 1 if cores < _FEWEST_CORES else max(1, min(cores // 2, memory // _MEMORY_FOR_EACH, _MOST_BY_DEFAULT))


def tally_file_for(count: int) -> TallyFile:
    """Each front end writes to a column of its own, and the engine to a second one on its behalf."""
    try:
        return TallyFile.create(2 * count)
    except OSError as failure:
        raise SettingsError(f"frontends: {count} of them need a file in shared memory: {failure.strerror}") from None


class FrontEndPool:
    """Front ends in processes of their own, on the same ports. It opens and closes as one `FrontEnd` does."""

    def __init__(
        self, services: Services, ports: Ports, tallies: TallyFile, config: Callable[[], Config], pids: set[int]
    ) -> None:
        """It keeps in `pids` the processes that serve."""
        self._count = tallies.columns // 2
        self._pids = pids
        self._services = services
        self._ports = ports
        self._tallies = tallies
        self._config = config
        self._links: dict[FrontEndLink, asyncio.Future[None]] = {}  # with the order that opens each
        self._supervisors: list[asyncio.Task[None]] = []
        self._closing = False

    async def open(self) -> None:
        """Returns once all of them serve, and fails if one will not start."""
        up = [asyncio.get_running_loop().create_future() for _ in range(self._count)]
        self._supervisors = [asyncio.create_task(self._supervise(*each)) for each in enumerate(up)]
        await asyncio.gather(*up)

    async def reconfigure(self) -> None:
        config = self._config()
        for link in self._links:
            link.in_flight.limit = config.bytes_in_flight
        await self._order_all("configure", config)

    async def close(self, seconds: float) -> None:
        """Stop listening, and give replies that are still being written this long."""
        self._closing = True
        self._ports.http.close()
        closed = [link.order("close", seconds) for link, opened in self._links.items() if opened.done()]
        if closed:
            await asyncio.wait(closed, timeout=seconds + _STRAGGLER_SECONDS)
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.wait(self._supervisors)

    async def _order_all(self, method: str, *arguments: object) -> None:
        """One that is still starting gets the order too, but serves nobody before it has, so it is not waited for."""
        pickled = pickle.dumps(arguments)  # once, as a config may have thousands of tenants
        orders = {link.order_pickled(method, pickled): opened.done() for link, opened in self._links.items()}
        if awaited := [order for order, is_open in orders.items() if is_open]:
            await asyncio.wait(awaited, timeout=_STRAGGLER_SECONDS)

    async def _supervise(self, slot: int, first_up: asyncio.Future[None]) -> None:
        backoff, tries = Backoff(), 0
        while not self._closing:
            up_since, tries = None, tries + 1
            try:
                async with self._front_end_in(slot) as (process, link):
                    await _while_it_answers(process, link, self._links[link], _CHECKS_MISSED_AT_THE_START)
                    if not link.channel.closed.is_set():
                        log.info("front end %d is up", process.pid)
                        self._pids.add(process.pid)
                        up_since = running_time()
                        if not first_up.done():
                            first_up.set_result(None)
                    while not link.channel.closed.is_set():
                        await _while_it_answers(process, link, link.order("tidy"), _CHECKS_MISSED)
                        await _closed_within(link, _CHECK_SECONDS)
                ending = f"front end {process.pid} ended ({interpret(process.returncode)[1]})"
            except (OSError, MemoryError, SettingsError) as failure:
                ending, tries = f"a front end would not start: {failure}", _FIRST_TRIES
            if not first_up.done() and tries >= _FIRST_TRIES:
                first_up.set_exception(SettingsError(ending))
                return
            if not self._closing:
                log.error("%s; starting another", ending, extra=fault("frontend_death"))
                if up_since is not None and running_time() - up_since > _SETTLED_SECONDS:
                    backoff.reset()
                else:
                    await asyncio.sleep(backoff.after_failure())

    @contextlib.asynccontextmanager
    async def _front_end_in(self, slot: int) -> AsyncIterator[tuple[subprocess.Popen[bytes], FrontEndLink]]:
        """A process that has been told to open. When the block ends it is gone, and holds nothing."""
        arena, own_column, engines_column = self._services.arena, 2 * slot, 2 * slot + 1
        async with contextlib.AsyncExitStack() as cleanup:
            columns = Tallies(self._tallies, own_column), Tallies(self._tallies, engines_column)
            for column in columns:
                cleanup.callback(column.clear)
            share, inputs = arena.lend(self._count)
            ours, theirs = socket.socketpair()
            our_descriptors, their_descriptors = socket.socketpair(type=socket.SOCK_SEQPACKET)
            cleanup.enter_context(our_descriptors).setblocking(False)
            ports = self._ports.http.fileno(), self._ports.grpc.fileno()
            with theirs, their_descriptors:
                ends = theirs.fileno(), their_descriptors.fileno()
                process = spawn(MODULE, ends, (*ports, arena.descriptor, self._tallies.descriptor))
            cleanup.push_async_callback(asyncio.to_thread, process.wait)
            cleanup.callback(process.kill)
            cleanup.callback(self._pids.discard, process.pid)
            in_flight = BytesInFlight(0, columns[1])  # what the engine reserves for this front end's requests
            link = FrontEndLink(self._services, our_descriptors, inputs, in_flight, self._order_all)
            del inputs
            await link.channel.attach(ours)
            config = self._config()  # only after the last wait, or a reload during it would miss this front end
            in_flight.limit = config.bytes_in_flight
            self._links[link] = link.order(
                "open", Setup(config, ports, arena.descriptor, share, self._tallies, own_column)
            )
            cleanup.callback(self._links.pop, link)
            cleanup.callback(link.abandon)
            cleanup.callback(link.channel.abort)
            yield process, link


async def _while_it_answers(
    process: subprocess.Popen[bytes], link: FrontEndLink, order: asyncio.Future[None], checks: int
) -> None:
    """Wait until the order is obeyed or the process ends, and end the process if it has hung."""
    closed: asyncio.Future[Any] = asyncio.create_task(link.channel.closed.wait())
    try:
        for missed in itertools.count(1):
            if (await asyncio.wait([order, closed], timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                break
            if missed == checks:
                log.error("front end %d does not answer; killing it", process.pid)
                process.kill()
    finally:
        closed.cancel()
    if order.done():
        order.result()


async def _closed_within(link: FrontEndLink, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await link.channel.closed.wait()
