"""What a target and a job are: the seam between the doors, the queue, the worker and the things that run.

A model and an op are both targets. The server process holds a `Target` for each and queues `Job`s for it;
the worker process holds the matching `Runner`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array

Tensors: TypeAlias = dict[str, Array]


def size_of(tensors: Tensors) -> int:
    size = 0
    for array in tensors.values():
        size += array.nbytes + sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes
    return size


class Caller(NamedTuple):
    """Who sent a request: the name whose share of the device it draws on."""

    client: str


class Urgency(NamedTuple):
    """How a request waits. `timeout` is in seconds; `priority` 1 is the most urgent and 0 the default."""

    timeout: float | None = None
    priority: int = 0


class Timing(NamedTuple):
    """The seconds that one run spent reading its inputs, computing, and writing its outputs."""

    input: float
    compute: float
    output: float


class RunObserver(Protocol):
    def ran(self, rows: int, timing: Timing) -> None: ...


@dataclass(eq=False, slots=True)
class Target:
    """Something that the worker runs. `key` finds its runner there, and `label` names it in messages."""

    key: str
    label: str
    merged_rows: int = 0  # the most rows of a merged run; 0 where requests must run alone
    observer: RunObserver | None = None
    seconds_per_byte: tuple[float, ...] = ()  # in its latest runs


@dataclass(eq=False, slots=True)
class Job:
    """A checked request. `outputs` names what it wants back, and `params` goes to the runner as it is."""

    target: Target
    inputs: Tensors
    outputs: tuple[str, ...]
    size: int  # bytes of input
    params: object = None
    rows: int = 1
    mergeable: bool = False  # every input has `rows` rows, and the target keeps rows apart


class Result(NamedTuple):
    outputs: Tensors
    queue_seconds: float
    timing: Timing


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


class Device(NamedTuple):
    """What a worker runs on."""

    name: str
    threads: int


class Runner(Protocol):
    """A target inside the worker."""

    def run(self, inputs: Tensors, outputs: tuple[str, ...], params: Any, interrupt: Interrupt) -> Tensors: ...


class Loadable(Protocol):
    """A picklable recipe for a runner, which the worker follows again after each restart."""

    def load(self, device: Device) -> tuple[Runner, object]:
        """The runner, and a picklable description of it for the server process."""


class Host(Protocol):
    """Keeps runners alive in the worker."""

    async def load(self, key: str, loadable: Loadable, on_lost: Callable[[OdlaError], None]) -> Any:
        """Return the runner's description. `on_lost` is called if a restart cannot bring the runner back."""

    def unload(self, key: str) -> None: ...
