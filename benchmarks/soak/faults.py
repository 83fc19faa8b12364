"""Ends the worker and the front ends again and again."""

import asyncio
import contextlib
import itertools
import math
import time

import numpy as np

from benchmarks.soak import frontend_kills, resources
from benchmarks.soak.judging import RIGHT, NoAnswerError, caused_by
from tensorpier.protocol.errors import Cause

KILLS, CRASHES = "kills of the worker", "requests that crash it"
# The manual's bound on how often one request brings the worker down before it is found out.
_DEATHS_FOR_A_CRASH = 3
_FATAL = {"x": np.zeros((0, 1, 1), np.float32)}


class Faults:
    """Causes the faults, and remembers when the worker died, because only that excuses a lost tensor."""

    def __init__(self, server, judge):
        self.most_deaths = self.frontend_kills = 0
        self.frontends = len(resources.frontends(server.pid))  # with processes of their own
        self._server = server
        self._judge = judge
        self._ended_at = -math.inf

    def any_since(self, moment):
        return self._ended_at >= moment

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
            await asyncio.sleep(pause / 2)
            self._ended_at = math.inf
            with contextlib.suppress(NoAnswerError):
                await (self._crash if number % 3 == 1 else self._kill)(tenant.any_client())
            self._ended_at = time.perf_counter()

    async def _kill(self, pier):
        restarts = (await self._judge.step(KILLS, pier.status()))["worker_restarts"]
        self.most_deaths += 1
        resources.device_worker(self._server.pid).kill()
        await self._judge.step(KILLS, _recovery(pier, restarts + 1))
        self._judge.note(KILLS, RIGHT)

    async def _crash(self, pier):
        self.most_deaths += _DEATHS_FOR_A_CRASH
        await self._judge.refuses(CRASHES, pier.infer("fragile", _FATAL), caused_by(Cause.WORKER_LOST))
        await self._judge.step(CRASHES, _recovery(pier, 0))


async def _recovery(pier, restarts):
    while not (status := await pier.status())["ready"] or status["worker_restarts"] < restarts:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
