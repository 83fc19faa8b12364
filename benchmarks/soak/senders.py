"""Send without waiting. `send(deadline, done)` calls `done` once, with whether the right answer came."""

import asyncio

import tensorpier
from benchmarks.shared_server import key_of
from benchmarks.soak import models
from benchmarks.soak.judging import NoAnswerError, caused_by
from tensorpier.protocol.errors import Cause

_KIND = "overload"


class SdkSender:
    """A heavy model through the SDK, whose deadline is a gRPC deadline or a hang-up."""

    def __init__(self, model, door, server, tenants, judge, random):
        url = f"{door}://{server.addresses[door]}"
        self._clients = [tensorpier.AsyncClient(url, key_of(name), retries=0) for name in tenants]
        self._model, self._judge, self._random = model, judge, random
        self._calls = set()

    def send(self, deadline, done):
        self._calls.add(call := asyncio.create_task(self._call(deadline, done)))
        call.add_done_callback(self._calls.remove)

    async def _call(self, deadline, done):
        pier, x = (
            self._clients[self._random.integers(len(self._clients))],
            models.numbers(self._random, 1, models.WIDTH),
        )
        call = pier.infer(self._model, {"x": x}, timeout=deadline)
        try:
            await self._judge.answers(_KIND, call, models.rotate(x), caused_by(Cause.TIMEOUT, Cause.QUEUE_FULL))
        except NoAnswerError:
            done(False)
        else:
            done(True)

    async def drain(self):
        await asyncio.gather(*self._calls)

    async def close(self):
        await asyncio.gather(*(client.close() for client in self._clients))
