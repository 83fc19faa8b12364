"""The real scheduler on a fake clock, with a pretend device whose runs take as long as their inputs say."""

import asyncio
import math
import selectors
from collections import Counter
from types import SimpleNamespace

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier_server.devices.driver import join
from tensorpier_server.executor.lane import BatchResult
from tensorpier_server.executor.resident import DeviceContext
from tensorpier_server.executor.tensor_bindings import TensorBindings
from tensorpier_server.ipc.exits import WorkerExit
from tensorpier_server.ipc.messages import State
from tensorpier_server.scheduler.requests import Limits
from tensorpier_server.scheduler.scheduler import Scheduler
from tensorpier_server.spec.device import CrowdedOutError
from tensorpier_server.spec.jobs import Job, Target, Timing
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy
from tensorpier_server.worker.lane import HAND_BACK_SECONDS

RESTART_SECONDS = 1.0
# Poisons that only fail their batch: always, or if the other lane was busy meanwhile.
BAD_INPUT, NEEDS_ALL_MEMORY = -1, -2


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


def simulate(scenario, world=None, **limits):
    async def main():
        asyncio.get_running_loop().set_exception_handler(note)
        result = await scenario((world or World)(**limits))
        if raised_in_callbacks:
            raise raised_in_callbacks[0]
        return result

    def note(_, context):
        if "handle" in context:
            raised_in_callbacks.append(context["exception"])

    raised_in_callbacks = []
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
    return Job(
        on, {"x": x}, ("y",), x.nbytes, rows=rows, by_rows=on.max_batch_size > 0, length=x.shape[1] if on.padding else 0
    )


class _Lane:
    """Runs its batches in order. A CPU hands back those that came with one that took long."""

    def __init__(self, worker):
        self.worker = worker
        self.runs, self.on_their_way = [], []

    def submit(self, calls):
        if self.worker.dead:
            return
        assert not self.runs or self.worker.device.is_accelerator, "a CPU's lane takes one submission at a time"
        self.worker.advance()
        was_idle = not self.runs
        self.runs += calls
        if was_idle:
            self.begin()
        self.worker.plan()

    def begin(self):
        world, call = self.worker.world, self.runs[0]
        self.x = world.rows_of(call)
        self.left, self.spent, self.began, self.stopped = self.x[:, 0].sum() + world.fixed, 0.0, world.now(), False
        if (call.key, self.x.shape) not in self.worker.shapes:
            self.worker.shapes.add((call.key, self.x.shape))
            self.left += world.warm_up
        world.runs.append((self.worker.lanes.index(self), len(self.x)))

    def interrupt(self):
        # With a result on its way, the order is for a batch that has ended.
        if self.runs and not self.on_their_way and self.worker.world.obeys_interrupts:
            self.worker.advance()
            self.left, self.stopped = 0.0, True
            self.worker.plan()

    def end(self):
        world = self.worker.world
        wall = world.now() - self.began
        outputs, overlapped = {"y": self.x}, self.spent < wall - 1e-9
        if self.stopped or (self.x[:, 1] == BAD_INPUT).any():
            outputs = Cause.BAD_REQUEST.error("interrupted" if self.stopped else "bad input")
        elif len(self.x) > world.most_rows:
            outputs = Cause.TOO_LARGE.error("too many rows for its memory")
        elif overlapped and (self.x[:, 1] == NEEDS_ALL_MEMORY).any():
            outputs = CrowdedOutError(Cause.TOO_LARGE, "out of memory")
        elif self.runs[0].params is not None:
            outputs = world.step(self.worker, self.runs[0].params)
        results = [BatchResult(State.FINISHED, outputs, Timing(0, wall, 0), self.spent, overlapped)]
        del self.runs[0]
        if wall > HAND_BACK_SECONDS and not self.worker.device.is_accelerator:
            results += [BatchResult(State.UNSTARTED, {}, Timing(0, 0, 0), 0.0, False)] * len(self.runs)
            self.runs = []
        if self.runs:
            self.begin()
        for result in results:
            if world.trip:
                self.on_their_way.append(result)  # timers that are due together fire in any order
                asyncio.get_running_loop().call_later(world.trip, lambda: self.on_result(self.on_their_way.pop(0)))
            else:
                self.on_result(result)


class _Worker:
    """Two runs at once each go at half speed. A poisoned run ends the worker, in that manner, as it finishes."""

    def __init__(self, world, device_index):
        self.world, self.device_index = world, device_index
        self.lanes = [_Lane(self), _Lane(self)]
        self.restoring, self.shapes = set(), set()
        self.device = SimpleNamespace(is_accelerator=world.accelerator)
        self.advanced_at = world.now()
        self.timer = None
        self.dead = self.frozen = False
        self.pid = device_index

    def busy(self):
        return [lane for lane in self.lanes if lane.runs]

    def advance(self):
        elapsed, self.advanced_at = self.world.now() - self.advanced_at, self.world.now()
        for lane in (busy := self.busy()):
            lane.left -= elapsed / len(busy) * (not self.frozen)
            lane.spent += elapsed / len(busy)

    def plan(self):
        if self.timer:
            self.timer.cancel()
        if (busy := self.busy()) and not self.frozen:
            lane = min(busy, key=lambda lane: lane.left)
            self.timer = asyncio.get_running_loop().call_later(max(lane.left, 0) * len(busy), self.finish, lane)

    def freeze(self, frozen=True):
        self.advance()
        self.frozen = frozen
        self.plan()

    def finish(self, lane):
        self.advance()
        if (lane.x[:, 1] > 0).any() and not lane.stopped:
            self.kill(self.world.poisons[int(lane.x[:, 1].max())], "poison")
            return
        lane.end()
        self.plan()

    def kill(self, reason, description):
        for lane in self.lanes:
            lane.runs = []
        self.plan()
        self.dead = True
        # After any result that is already on its way.
        asyncio.get_running_loop().call_later(
            2 * self.world.trip, self.world.lose_worker, self.device_index, WorkerExit(reason, description, False)
        )


class World:
    def __init__(self, max_run_seconds=60.0, short_lane=True, obeys_interrupts=True, poisons=(), devices=1, **device):
        """A batch takes `fixed` seconds more than its rows, a new shape `warm_up` more, and a result `trip`."""
        self.now = asyncio.get_running_loop().time
        self.accelerator = device.pop("accelerator", False)
        self.fixed, self.warm_up, self.trip = (device.pop(name, 0.0) for name in ("fixed", "warm_up", "trip"))
        self.most_rows = device.pop("most_rows", math.inf)
        assert not device
        limits = Limits(max_run_seconds, 2**30, 300.0, short_lane)
        # The fake clock cannot wait for a thread, so nothing is moved to shared memory.
        arena = SimpleNamespace(needs_copy=lambda _: False)
        meter = SimpleNamespace(**dict.fromkeys(("waited", "charged", "ran", "used_tokens"), lambda *_: None))
        self.scheduler = Scheduler(
            limits, self.now, meter, arena, devices, is_frozen=lambda pid: self.workers[pid].frozen
        )
        self.device_schedulers = self.scheduler.device_schedulers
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

    def rows_of(self, call):
        return join([inputs["x"] for inputs in call.members], 0)

    def pass_time(self, seconds):
        """As if the loop had been busy for this long."""
        asyncio.get_running_loop()._selector.now += seconds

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
