"""Ends the worker, the front ends and Python models' instances again and again."""

import asyncio
import contextlib
import itertools
import math
import time

import numpy as np

from benchmarks.soak import frontend_kills, resources
from benchmarks.soak.judging import RIGHT, NoAnswerError, caused_by
from tensorpier.protocol.errors import Cause

KILLS, CRASHES, INSTANCE_KILLS = KINDS = "kills of the worker", "requests that crash it", "kills of a Python instance"
# The manual's bound on how often one request brings the worker down before it is found out.
_DEATHS_FOR_A_CRASH = 3
_FATAL = {"x": np.zeros((0, 1, 1), np.float32)}


class Faults:
    """Causes the faults, and remembers when processes died, because only that excuses a lost tensor or state."""

    def __init__(self, server, judge):
        self.most_deaths = self.frontend_kills = 0
        self.frontends = len(resources.frontends(server.pid))  # with processes of their own
        self._server = server
        self._judge = judge
        self.worker_died_at = self.instance_died_at = -math.inf

    async def cause(self, tenants, prober, random, seconds, interval):
        """Each crash is another tenant's, or its sender would soon be in quarantine."""
        end = time.perf_counter() + seconds
        for number, tenant in enumerate(itertools.cycle(tenants)):
            pause = random.uniform(0.5, 1.5) * interval
            if number > 1 and time.perf_counter() + pause > end:
                return
            await asyncio.sleep(pause / 2)
            if self.frontends:
                self.frontend_kills += 1
                with contextlib.suppress(NoAnswerError):
                    await frontend_kills.kill_one(self._server, prober)
            with contextlib.suppress(NoAnswerError):
                await self._kill_instances(tenant)
            await asyncio.sleep(pause / 2)
            self.worker_died_at = math.inf
            with contextlib.suppress(NoAnswerError):
                await (self._crash if number % 3 == 1 else self._kill)(tenant.any_client())
            self.worker_died_at = time.perf_counter()

    async def _kill(self, pier):
        restarts = (await self._judge.step(KILLS, pier.status()))["worker_restarts"]
        self.most_deaths += 1
        resources.device_worker(self._server.pid).kill()
        await self._judge.step(KILLS, _recovery(pier, restarts + 1))
        self._judge.note(KILLS, RIGHT)

    async def _kill_instances(self, tenant):
        before = resources.instances(self._server.pid)
        victims = {tenant.pick(before), tenant.pick(before)}
        self.instance_died_at = math.inf
        for victim in victims:
            victim.kill()

        def are_replaced():
            return len(set(resources.instances(self._server.pid)) - victims) >= len(before)

        await self._judge.step(INSTANCE_KILLS, resources.until(are_replaced))
        self.instance_died_at = time.perf_counter()
        self._judge.note(INSTANCE_KILLS, RIGHT)

    async def _crash(self, pier):
        self.most_deaths += _DEATHS_FOR_A_CRASH
        await self._judge.refuses(CRASHES, pier.infer("fragile", _FATAL), caused_by(Cause.WORKER_LOST))
        await self._judge.step(CRASHES, _recovery(pier, 0))


async def _recovery(pier, restarts):
    while not (status := await pier.status())["ready"] or status["worker_restarts"] < restarts:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
