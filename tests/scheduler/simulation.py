"""The real scheduler on a fake clock, with a pretend device whose runs take as long as their inputs say."""

import asyncio
import selectors
from collections import Counter

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier_server.executor.lane import BatchResult
from tensorpier_server.executor.resident import DeviceContext
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.exits import WorkerExit
from tensorpier_server.scheduler.requests import Limits
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.spec.jobs import Job, Target, Timing
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy
from tensorpier_server.worker.lane import HAND_BACK_SECONDS

RESTART_SECONDS = 1.0


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "everything is waiting, and nothing is due"
        self.now += timeout
        return []


class FakeTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_SkippingSelector())

    def time(self):
        return self._selector.now


def simulate(scenario, **limits):
    async def main():
        return await scenario(World(**limits))

    with asyncio.Runner(loop_factory=FakeTimeLoop) as runner:
        return runner.run(main())


def caller(name, weight=1.0, client="", keyed=True, max_queue=10_000):
    return Caller(Tenant(name, TenantPolicy(max_queue, 10**12, weight), keyed), client)


def target(name="model", by_rows=True):
    return Target(name, f"model {name!r}", max_batch_size=64 if by_rows else 0)


def job(on, seconds_per_row, rows=1, poison=0, length=None):
    """Each row holds its cost, its poison and its number. Its length follows its cost, as in a real model."""
    x = np.zeros((rows, length or max(3, round(seconds_per_row * 4000))))
    x[:, 0], x[:, 1], x[:, 2] = seconds_per_row, poison, range(rows)
    return Job(on, {"x": x}, ("y",), x.nbytes, rows=rows, by_rows=on.max_batch_size > 0)


class _Lane:
    def __init__(self, worker):
        self.worker = worker
        self.runs = []

    def run(self, runs, on_outcome):
        assert not self.runs, "a lane takes one batch at a time"
        self.worker.advance()
        self.runs, self.on_outcome = list(runs), on_outcome
        self.begin()
        self.worker.plan()

    def begin(self):
        self.x = self.runs[0].inputs["x"]
        self.left, self.spent, self.began, self.stopped = self.x[:, 0].sum(), 0.0, self.worker.world.now(), False
        self.worker.world.runs.append((self.worker.lanes.index(self), len(self.x)))

    def interrupt(self):
        if self.runs and self.worker.world.obeys_interrupts:
            self.worker.advance()
            self.left, self.stopped = 0.0, True
            self.worker.plan()

    def end(self):
        wall = self.worker.world.now() - self.began
        answer = Cause.BAD_REQUEST.error("interrupted") if self.stopped else {"y": self.x}
        last = len(self.runs) == 1 or wall > HAND_BACK_SECONDS
        report = BatchResult(answer, Timing(0, wall, 0), self.spent, self.spent < wall - 1e-9, last)
        self.runs = [] if last else self.runs[1:]
        if self.runs:
            self.begin()
        self.on_outcome(report)


class _Worker:
    """Two runs at once each go at half speed. A poisoned run ends the worker, in that manner, as it finishes."""

    def __init__(self, world, device_index):
        self.world, self.device_index = world, device_index
        self.lanes = [_Lane(self), _Lane(self)]
        self.restoring = set()
        self.advanced_at = world.now()
        self.timer = None

    def busy(self):
        return [lane for lane in self.lanes if lane.runs]

    def advance(self):
        elapsed, self.advanced_at = self.world.now() - self.advanced_at, self.world.now()
        for lane in (busy := self.busy()):
            lane.left -= elapsed / len(busy)
            lane.spent += elapsed / len(busy)

    def plan(self):
        if self.timer:
            self.timer.cancel()
        if busy := self.busy():
            lane = min(busy, key=lambda lane: lane.left)
            self.timer = asyncio.get_running_loop().call_later(max(lane.left, 0) * len(busy), self.finish, lane)

    def finish(self, lane):
        self.advance()
        if lane.x[:, 1].any() and not lane.stopped:
            self.kill(self.world.poisons[int(lane.x[:, 1].max())], "poison")
            return
        lane.end()
        self.plan()

    def kill(self, reason, description):
        for lane in self.lanes:
            lane.runs = []
        self.plan()
        asyncio.get_running_loop().call_soon(
            self.world.lose_worker, self.device_index, WorkerExit(reason, description, False)
        )


class World:
    def __init__(self, max_run_seconds=60.0, short_lane=True, obeys_interrupts=True, poisons=(), devices=1):
        self.now = asyncio.get_running_loop().time
        self.scheduler = Scheduler(Limits(max_run_seconds, 2**30, 300.0, short_lane), self.now, devices)
        self.device_schedulers = self.scheduler.devices.device_schedulers
        self.obeys_interrupts = obeys_interrupts
        self.poisons = dict(enumerate(poisons, 1))
        self.runs = []  # lane and rows
        self.work = Counter()  # seconds of finished work, by tenant and client
        self.deaths = 0
        self.tasks = []
        self.workers = {}
        for device_index in range(devices):
            self.start_worker(device_index)

    @property
    def worker(self):
        return self.workers[0]

    def start_worker(self, device_index):
        self.workers[device_index] = _Worker(self, device_index)
        self.device_schedulers[device_index].worker_ready(self.workers[device_index])

    def lose_worker(self, device_index, death):
        self.deaths += 1
        self.device_schedulers[device_index].worker_lost(death)
        asyncio.get_running_loop().call_later(RESTART_SECONDS, self.start_worker, device_index)

    async def call(self, who, sent, timeout=None, device_index=None, writes=False):
        """Checks the answer, and returns how long it took. With a `device_index`, its tensors are on that device."""
        began = self.now()
        bindings = (
            None
            if device_index is None
            else TensorBindings([], DeviceContext(device_index, None, None, None), {}, [object()] if writes else [])
        )
        context = RequestContext(who, began)
        if timeout is not None:
            context.has_own_timeout = True
            context.set_timeout(timeout, began)
        result = await self.scheduler.run(sent, context, bindings=bindings)
        assert result.outputs["y"].tobytes() == sent.inputs["x"].tobytes()
        self.work[who.tenant.name, who.client] += sent.inputs["x"][:, 0].sum()
        return self.now() - began

    def start(self, who, sent, timeout=None):
        self.tasks.append(asyncio.create_task(self.call(who, sent, timeout)))
        return self.tasks[-1]

    def keep_calling(self, who, sent, connections=1, gap=0.001, device_index=None):
        """Returns the list that their latencies go into."""
        latencies = []

        async def loop():
            while True:
                latencies.append(await self.call(who, sent, device_index=device_index))
                await asyncio.sleep(gap)

        self.tasks += [asyncio.create_task(loop()) for _ in range(connections)]
        return latencies

    def failures(self):
        return [task.exception() for task in self.tasks if task.done() and task.exception()]
