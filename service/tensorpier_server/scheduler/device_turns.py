"""Turns in a device's queue, for a Python model that uses the device from a process of its own."""

import asyncio
from collections.abc import Callable

from tensorpier_server.scheduler.device_scheduler import DeviceScheduler
from tensorpier_server.scheduler.requests import Request


class Turn:
    """A place in the device's queue and then, until `end`, the use of the device."""

    def __init__(self, device: DeviceScheduler, leader: Request, on_granted: Callable[[], None]) -> None:
        """It is the turn of the leader's caller."""
        self._device = device
        self._on_granted = on_granted
        self._has_ended = False
        granted, job = asyncio.get_running_loop().create_future(), leader.job
        granted.add_done_callback(self._granted)
        request = Request(
            job, job, leader.caller, leader.principal, granted, leader.context, leader.costs, is_turn=True
        )
        self._entry = device.ask_for_turn(request)

    @property
    def seconds(self) -> float:
        """Of the device's time, so far."""
        return self._device.seconds_lent(self._entry)

    def end(self) -> float:
        """Returns the seconds to bill."""
        self._has_ended = True
        return self._device.end_turn(self._entry)

    def _granted(self, granted: asyncio.Future[object]) -> None:
        if granted.exception() is not None:  # the device's worker is out of service, so there is nobody to wait for
            self._device.end_turn(self._entry)
        if not self._has_ended:
            self._on_granted()
