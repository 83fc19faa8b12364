"""Every worker of a server: one for each device and, beside the torch backend, one for the ops that run on the host."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from tensorpier.protocol.documents import DeviceInUse
from tensorpier.protocol.errors import Cause
from tensorpier_server.memory.budget import Budgets
from tensorpier_server.runtime.fleet import Fleet
from tensorpier_server.runtime.messages import Setup
from tensorpier_server.runtime.resident import Home
from tensorpier_server.runtime.supervisor import Supervisor
from tensorpier_server.sharing.requests import Limits
from tensorpier_server.sharing.scheduler import Scheduler
from tensorpier_server.sharing.station import Station
from tensorpier_server.targets import Device


class Workers:
    def __init__(
        self, devices: Sequence[Device], host: Device, budgets: Budgets, limits: Limits, resident_file: int
    ) -> None:
        on_torch = [device.on_torch for device in devices]
        self.any_on_torch, self.all_on_torch = any(on_torch), all(on_torch)
        self.scheduler = Scheduler(limits, time.perf_counter, len(devices), own_host=self.any_on_torch)
        self.on_outage: Callable[[Cause, str], None] = lambda *_: None
        self._stations: dict[Supervisor, Station] = {}

        def fleet(setups: Sequence[Setup], stations: Sequence[Station]) -> Fleet:
            made = Fleet([Supervisor(setup, resident_file, at) for setup, at in zip(setups, stations, strict=True)])
            for supervisor, station in zip(made.supervisors, stations, strict=True):
                self._stations[supervisor] = station
                supervisor.on_outage = partial(self._give_up_on, supervisor)
            return made

        setups = [Setup(device, limits.max_result_bytes) for device in devices]
        self.devices = self.host = fleet(setups, self.scheduler.devices.stations)
        if self.any_on_torch:
            setup = Setup(host._replace(name="host"), limits.max_result_bytes, runs_models=False)
            self.host = fleet([setup], self.scheduler.host.stations)
        self.homes = list(map(Home, range(len(devices)), devices, budgets.each, self.devices.supervisors))

    @property
    def restarts(self) -> int:
        return sum(supervisor.restarts for supervisor in self._stations)

    def why_not_serving(self) -> str:
        """Empty while every kind of job has a worker."""
        down = [fleet for fleet in (self.devices, self.host) if not fleet.ready]
        # The gateway's config looks for the first text.
        doing = "the worker is starting again" if self.restarts else "the worker is starting"
        return down[0].outage or doing if down else ""

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for supervisor in self._stations:
                tasks.create_task(supervisor.run())

    async def wait_until_ready(self) -> None:
        for supervisor in self._stations:
            await supervisor.wait_until_ready()

    def in_use(self) -> list[DeviceInUse]:
        budgets = {home.supervisor: home.budget for home in self.homes}
        return [
            {
                "name": supervisor.device.name,
                "host": supervisor not in budgets,
                "ready": supervisor.ready,
                "threads": supervisor.device.threads,
                "memory_budget": budgets[supervisor].capacity if supervisor in budgets else 0,
                "memory_used": budgets[supervisor].used if supervisor in budgets else 0,
                "device_seconds": station.device_seconds,
                "worker_restarts": supervisor.restarts,
            }
            for supervisor, station in self._stations.items()
        ]

    def _give_up_on(self, supervisor: Supervisor) -> None:
        fleet = self.devices if supervisor in self.devices.supervisors else self.host
        self._stations[supervisor].fail_waiting(Cause.OUT_OF_SERVICE, supervisor.outage, all_of_them=bool(fleet.outage))
        if fleet.outage:
            self.on_outage(Cause.OUT_OF_SERVICE, supervisor.outage)
