"""Kills a front end's process, and checks that only its own connections pay for it."""

import asyncio
import contextlib

import psutil

import tensorpier
from benchmarks.soak import resources
from benchmarks.soak.judging import RIGHT, NoAnswerError
from benchmarks.soak.models import triple
from tests.support.relays import Relay

KILLS, BYSTANDERS, TENSORS = KINDS = (
    "kills of a front end",
    "calls on other front ends' connections",
    "tensors read after a front end's death",
)
_PROTOCOLS = ("http", "grpc") * 3
# A gRPC channel whose connection was being made fails its calls until it tries again, within half a second.
_RECONNECT_SECONDS = 1.0


class Probe:
    """A client with one connection. That passes through a relay, so its port, and thus its front end, is known.

    Its calls belong to no act, so the judge excuses none of their failures.
    """

    def __init__(self, relay, protocol, tenant):
        self._relay, self._tenant, self._judge = relay, tenant, tenant.judge
        self.pier = tensorpier.AsyncClient(f"{protocol}://{relay.address}", tenant.key, timeout=None, retries=0)

    async def put(self):
        self._x = self._tenant.numbers(1, 8)
        self._resident = await self._judge.step(KILLS, self.pier.put(self._x))

    def is_among(self, ports):
        return not ports.isdisjoint(self._relay.source_ports)

    async def keep_calling(self, replacement):
        while not replacement.done():
            call = self.pier.infer("triple", {"x": self._resident})
            await self._judge.answers(BYSTANDERS, call, triple(self._x))
            await asyncio.sleep(0.05)

    async def read_back(self):
        await self._judge.answers(TENSORS, self._resident.numpy(), self._x)
        await self._judge.step(TENSORS, self._resident.free())


async def kill_one(server, tenant):
    """Returns once another process serves in its place."""
    judge, before = tenant.judge, resources.frontends(server.pid)
    async with contextlib.AsyncExitStack() as stack:
        probes = []
        for protocol in _PROTOCOLS:
            relay = stack.enter_context(Relay(_port(server, protocol)))
            probes.append(probe := Probe(relay, protocol, tenant))
            await stack.enter_async_context(probe.pier)
            await probe.put()
        victim = tenant.pick(before)
        its_clients = {each.raddr.port for each in victim.connections("tcp") if each.raddr}
        replacement = asyncio.create_task(_replace(server, judge, victim, len(before)))
        bystanders = [probe.keep_calling(replacement) for probe in probes if not probe.is_among(its_clients)]
        for outcome in await asyncio.gather(replacement, *bystanders, return_exceptions=True):
            if isinstance(outcome, Exception) and not isinstance(outcome, NoAnswerError):
                raise outcome
        for probe in probes:
            await probe.read_back()


async def _replace(server, judge, victim, count):
    await asyncio.sleep(0.1)  # so that the bystanders are calling
    with judge.dropping_connections():
        victim.kill()
        await judge.step(KILLS, resources.until(lambda: not victim.is_running()))
        await asyncio.sleep(_RECONNECT_SECONDS)
    await judge.step(KILLS, resources.until(lambda: _serving(server) == count))
    judge.note(KILLS, RIGHT)


def _port(server, protocol):
    return int(server.addresses[protocol].rpartition(":")[2])


def _serving(server):
    """How many front ends listen on the gRPC port, as each does with a socket of its own once it is up."""
    port = _port(server, "grpc")
    return sum(
        any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in process.connections("tcp"))
        for process in resources.frontends(server.pid)
    )
