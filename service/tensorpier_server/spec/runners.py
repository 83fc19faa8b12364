"""The interface between a worker's lanes and the models and ops that they run."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from tensorpier_server.common.running_time import RunningTime
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.tensors import Allocate, DeviceTensors

_TICK_SECONDS = 0.05


@dataclass(slots=True)
class Interrupt:
    """Lets another thread stop a run. A runner that can be stopped early says how with `on_request`."""

    requested: bool = False
    _stop: Callable[[], None] | None = field(default=None, repr=False)

    def on_request(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        if self.requested:
            stop()

    def request(self) -> None:
        self.requested = True
        if self._stop is not None:
            self._stop()


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[Interrupt]:
    """An interrupt that is requested once the block has run for this long. Time spent frozen does not count."""

    def watch() -> None:
        clock = RunningTime()
        while clock() < seconds:
            if ended.wait(_TICK_SECONDS):
                return
        interrupt.request()

    interrupt, ended = Interrupt(), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield interrupt
    finally:
        ended.set()


@dataclass(slots=True)
class Scope:
    """What a lane lends to one run.

    A runner on an accelerator only queues work, and should not wait for it. What it must read back, such as a flag
    that an index was out of range, it copies to the host without blocking, and reads in one of the `checks`. Those are
    called once the device has finished the run, on any thread, and fail the run by raising an `OdlaError`.
    """

    interrupt: Interrupt
    allocate: Allocate
    prepacked: PrepackCache
    checks: list[Callable[[], None]] = field(default_factory=list)
    # Sends outputs ahead of those that the run returns. Where nobody listens, as in a warm-up, they are dropped.
    emit: Callable[[DeviceTensors], None] = lambda _: None
    # Set by a runner whose outputs are contiguous and share memory with nothing, so that they are kept without a copy.
    outputs_are_fresh: bool = False

    def verify(self) -> None:
        """For whoever made the scope, once the device has finished."""
        for check in self.checks:
            check()


class Runner(Protocol):
    """A model or an op inside the worker.

    It returns numpy arrays or, on the torch backend, tensors on its device. Those need stay valid only for the work
    that its caller queues on the same stream before the runner's next run there.
    """

    on_device: bool  # its inputs come as the backend's own tensors; otherwise as numpy arrays

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors: ...

    def trim(self) -> None:
        """Give back working memory that no run is using. Called on any thread."""


# The rest of a load. It may be called again after it has failed.
FinishLoad: TypeAlias = Callable[[], tuple[Runner, Description]]


class BackendLoader(Protocol):
    """The module `loader` of a backend's package."""

    def load(self, file: ModelFile, options: ModelOptions, device: Device) -> tuple[Runner, Description]: ...

    def prepare(self, file: ModelFile, options: ModelOptions, device: Device) -> FinishLoad:
        """The part of `load` that puts no weights in memory. Only for a backend that `prepares`."""

    def check_device(self, device: Device) -> None:
        """Raises an OdlaError if its library cannot use the device. Only for a backend that is `built_per_device`."""
