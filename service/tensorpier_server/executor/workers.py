"""The worker processes: one for each device and, beside devices that torch drives, a host worker on the CPU."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from tensorpier.protocol.documents import DeviceInUse
from tensorpier.protocol.errors import Cause
from tensorpier_server.devices.discovery import is_auto
from tensorpier_server.executor.budget import Budget, Budgets
from tensorpier_server.executor.host_fallback import HostFallback
from tensorpier_server.executor.resident import DeviceContext
from tensorpier_server.executor.supervisor import Supervisor, WorkerScheduler
from tensorpier_server.executor.worker_pool import WorkerPool
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.messages import Setup
from tensorpier_server.settings import Settings
from tensorpier_server.spec.device import Device

_HOST = "host"


class Workers:
    """Every worker of a server, with the scheduler that feeds it and the budget for its memory.

    The host worker runs the ops that have no device kernel, and the models of a `HostFallback`. Where no device is
    driven by torch, `host` and `devices` are the same pool. User ops have workers apart from both.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        host: Device,
        settings: Settings,
        arena: Arena,
        schedulers: Sequence[WorkerScheduler],
        on_outage: Callable[[Cause, str], None],
    ) -> None:
        """`schedulers` has one for each device, and after those one for the host worker, if there is to be one."""
        on_torch = [device.on_torch for device in devices]
        self.any_on_torch, self.all_on_torch = any(on_torch), all(on_torch)
        self._on_outage = on_outage
        self._op_setup = Setup(host, settings.max_response, runs_models=False)
        self._arena, self._standby = arena, settings.standby_worker
        self.for_ops: list[Supervisor] = []
        self._tasks = asyncio.TaskGroup()
        self._schedulers: dict[Supervisor, WorkerScheduler] = {}

        def pool(setups: Sequence[Setup], schedulers: Sequence[WorkerScheduler]) -> WorkerPool:
            pairs = zip(setups, schedulers, strict=True)
            made = WorkerPool([Supervisor(setup, arena, at, settings.standby_worker) for setup, at in pairs])
            for supervisor, scheduler in zip(made.supervisors, schedulers, strict=True):
                self._schedulers[supervisor] = scheduler
                supervisor.on_outage = partial(self._give_up_on, supervisor)
            return made

        setups = [Setup(device, settings.max_response, pins_memory=device.pins_memory) for device in devices]
        self.devices = self.host = pool(setups, schedulers[: len(devices)])
        self.device_budgets = Budgets([_capacity(device, settings) for device in devices])
        self.device_contexts = list(
            map(DeviceContext, range(len(devices)), devices, self.device_budgets.each, self.devices.supervisors)
        )
        self.host_budgets = self.device_budgets
        self.host_fallback: HostFallback | None = None
        if self.any_on_torch:
            setup = Setup(host._replace(name=_HOST), settings.max_response, runs_models=False)
            self.host = pool([setup], schedulers[len(devices) :])
            self.host_budgets = Budgets([_capacity(setup.device, settings)])
            if is_auto(settings.device):  # a device that the operator named never falls back
                self.host_fallback = HostFallback(self.devices, self.host, self.host_budgets)

    @property
    def restarts(self) -> int:
        return sum(supervisor.restarts for supervisor in (*self._schedulers, *self.for_ops))

    def why_not_serving(self) -> str:
        """Why some kind of job has no worker now. Empty if all have one."""
        down = [pool for pool in (self.devices, self.host) if not pool.ready]
        # The gateway's config looks for the first text.
        doing = "the worker is starting again" if self.restarts else "the worker is starting"
        return down[0].outage or doing if down else ""

    async def run(self) -> None:
        """Supervises every worker, until cancelled."""
        async with self._tasks:
            for supervisor in self._schedulers:
                self._tasks.create_task(supervisor.run())

    def start_for_op(self, label: str, scheduler: WorkerScheduler) -> WorkerPool:
        """One more worker on the host, while `run` is under way."""
        setup = self._op_setup._replace(device=self._op_setup.device._replace(name=label))
        self.for_ops.append(supervisor := Supervisor(setup, self._arena, scheduler, self._standby))
        supervisor.on_outage = lambda: scheduler.fail_waiting(Cause.OUT_OF_SERVICE, supervisor.outage, all_of_them=True)
        self._tasks.create_task(supervisor.run())
        return WorkerPool([supervisor])

    async def wait_until_ready(self) -> None:
        for supervisor in self._schedulers:
            await supervisor.wait_until_ready()

    def pool_for(self, on_host: bool) -> WorkerPool:
        return self.host if on_host else self.devices

    def budgets(self) -> dict[str, Budget]:
        """By the worker's name. The host worker has one only if models run on the host."""
        budgets = {context.device.name: context.budget for context in self.device_contexts}
        if self.any_on_torch and (self.host_budgets.model_sizes or (self.host_fallback and self.host_fallback.reasons)):
            budgets[_HOST] = self.host_budgets.each[0]
        return budgets

    def resize_budgets(self, settings: Settings) -> None:
        for context in self.device_contexts:
            context.budget.resize(_capacity(context.device, settings))
        if self.any_on_torch:
            self.host_budgets.each[0].resize(_capacity(self.host.supervisors[0].device, settings))

    def in_use(self) -> list[DeviceInUse]:
        budgets = self.budgets()
        return [
            {
                "name": (name := supervisor.device.name),
                "host": name == _HOST,
                "ready": supervisor.ready,
                "threads": supervisor.device.threads,
                "memory_budget": budgets[name].capacity if name in budgets else 0,
                "memory_used": budgets[name].used if name in budgets else 0,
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
            self._on_outage(Cause.OUT_OF_SERVICE, supervisor.outage)


def _capacity(device: Device, settings: Settings) -> int:
    """The bytes that a worker's models and resident tensors may hold.

    An accelerator's default leaves room for one run and the driver; a CPU's also for requests and other processes.
    The host worker never gets more than its default, as `device_memory` is then sized for the accelerator.
    """
    default = int(device.memory * (0.7 if device.is_accelerator else 0.5))
    capacity = settings.device_memory or default
    return min(capacity, default) if device.name == _HOST else capacity
