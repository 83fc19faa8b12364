"""Every worker of a server: one for each device and, beside the torch backend, one for the ops that run on the host."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from tensorpier.protocol.documents import DeviceInUse
from tensorpier.protocol.errors import Cause
from tensorpier_server.executor.budget import Budgets
from tensorpier_server.executor.resident import DeviceContext
from tensorpier_server.executor.supervisor import Supervisor, WorkerScheduler
from tensorpier_server.executor.worker_pool import WorkerPool
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.spec.device import Device


class Workers:
    """Every worker of a server, with the scheduler that feeds each."""

    def __init__(
        self,
        devices: Sequence[Device],
        host: Device,
        budgets: Budgets,
        max_result_bytes: int,
        resident_file: int,
        schedulers: Sequence[WorkerScheduler],
    ) -> None:
        """`schedulers` has one for each device, and after those one for the host's worker, if there is to be one."""
        on_torch = [device.on_torch for device in devices]
        self.any_on_torch, self.all_on_torch = any(on_torch), all(on_torch)
        self.on_outage: Callable[[Cause, str], None] = lambda *_: None
        self._schedulers: dict[Supervisor, WorkerScheduler] = {}

        def pool(setups: Sequence[Setup], schedulers: Sequence[WorkerScheduler]) -> WorkerPool:
            made = WorkerPool(
                [Supervisor(setup, resident_file, at) for setup, at in zip(setups, schedulers, strict=True)]
            )
            for supervisor, scheduler in zip(made.supervisors, schedulers, strict=True):
                self._schedulers[supervisor] = scheduler
                supervisor.on_outage = partial(self._give_up_on, supervisor)
            return made

        setups = [Setup(device, max_result_bytes) for device in devices]
        self.devices = self.host = pool(setups, schedulers[: len(devices)])
        if self.any_on_torch:
            setup = Setup(host._replace(name="host"), max_result_bytes, runs_models=False)
            self.host = pool([setup], schedulers[len(devices) :])
        self.device_contexts = list(
            map(DeviceContext, range(len(devices)), devices, budgets.each, self.devices.supervisors)
        )

    @property
    def restarts(self) -> int:
        return sum(supervisor.restarts for supervisor in self._schedulers)

    def why_not_serving(self) -> str:
        """Empty while every kind of job has a worker."""
        down = [pool for pool in (self.devices, self.host) if not pool.ready]
        # The gateway's config looks for the first text.
        doing = "the worker is starting again" if self.restarts else "the worker is starting"
        return down[0].outage or doing if down else ""

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for supervisor in self._schedulers:
                tasks.create_task(supervisor.run())

    async def wait_until_ready(self) -> None:
        for supervisor in self._schedulers:
            await supervisor.wait_until_ready()

    def in_use(self) -> list[DeviceInUse]:
        budgets = {home.supervisor: home.budget for home in self.device_contexts}
        return [
            {
                "name": supervisor.device.name,
                "host": supervisor not in budgets,
                "ready": supervisor.ready,
                "threads": supervisor.device.threads,
                "memory_budget": budgets[supervisor].capacity if supervisor in budgets else 0,
                "memory_used": budgets[supervisor].used if supervisor in budgets else 0,
                "device_seconds": scheduler.device_seconds,
                "worker_restarts": supervisor.restarts,
            }
            for supervisor, scheduler in self._schedulers.items()
        ]

    def _give_up_on(self, supervisor: Supervisor) -> None:
        pool = self.devices if supervisor in self.devices.supervisors else self.host
        self._schedulers[supervisor].fail_waiting(
            Cause.OUT_OF_SERVICE, supervisor.outage, all_of_them=bool(pool.outage)
        )
        if pool.outage:
            self.on_outage(Cause.OUT_OF_SERVICE, supervisor.outage)
