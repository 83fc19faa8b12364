"""What a target and a job are: the seam between the doors, the queue, the worker and the things that run.

A model and an op are both targets. The server process holds a `Target` for each and queues `Job`s for it;
the worker process holds the matching `Runner`.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.derived import Derived

Tensors: TypeAlias = dict[str, Array]
# In a worker: numpy arrays, or the torch backend's tensors.
DeviceTensors: TypeAlias = dict[str, Any]
# Gives memory from which a result can be sent without a copy. It may hold an earlier result, so all of it is written.
Allocate: TypeAlias = Callable[[Shape, np.dtype[Any]], Array]


def size_of(tensors: DeviceTensors) -> int:
    size = 0
    for tensor in tensors.values():
        holds_strings = isinstance(tensor, np.ndarray) and tensor.dtype.hasobject
        size += tensor.nbytes + sum(map(len, tensor.flat)) if holds_strings else tensor.nbytes
    return size


def result_too_large(size: str, limit: int) -> OdlaError:
    return Cause.TOO_LARGE.error(f"the result is {size} bytes, over the limit of {limit} (max_response)")


class Urgency(NamedTuple):
    """How a request waits. `timeout` is in seconds; `priority` 1 is the most urgent and 0 the default."""

    timeout: float | None = None
    priority: int = 0
    waited: float = 0.0  # already, for its model to load or for its earlier steps
    under_way: bool = (
        False  # its earlier steps have run, so it is not refused now, and goes before its client's new work
    )


class Timing(NamedTuple):
    """The seconds that one run spent reading its inputs, computing, and writing its outputs."""

    input: float
    compute: float
    output: float


class RunObserver(Protocol):
    def ran(self, rows: int, timing: Timing) -> None: ...


class Padding(NamedTuple):
    """Lets requests of unequal length share a run. The length is axis 1 of the tensors that are named here."""

    inputs: Mapping[str, float]  # with the value that each is padded with
    outputs: frozenset[str]


class QueueLimit(NamedTuple):
    """How long a request may wait for its first run."""

    seconds: float
    overridable: bool  # by a request's own timeout


@dataclass(eq=False, slots=True)
class Target:
    """Something that the worker runs. `key` finds its runner there, and `label` names it in messages."""

    key: str
    label: str
    merged_rows: int = 0  # the most rows of a merged run; 0 where requests must run alone and whole
    observer: RunObserver | None = None
    padding: Padding | None = None
    on_host: bool = False  # beside the torch backend, it runs in a CPU worker of its own
    needs: frozenset[str] = frozenset()  # the keys of other runners that its own calls
    # Seconds per byte of input in its latest runs, by the magnitude of their size: everyone's, and each party's.
    rates: dict[int, tuple[float, ...]] = field(default_factory=dict)
    own_rates: dict[tuple[Hashable, int], tuple[float, ...]] = field(default_factory=dict)
    name: str = ""  # of its model or op, in the metrics
    queue_limit: QueueLimit | None = None


@dataclass(eq=False, slots=True)
class Job:
    """A checked request. `outputs` names what it wants back, and `params` goes to the runner as it is."""

    target: Target
    inputs: Tensors
    outputs: tuple[str, ...]
    size: int  # bytes of input
    params: object = None
    rows: int = 1
    by_rows: bool = False  # every input has `rows` rows and the target keeps them apart, so it may be merged or sliced
    result_size: int = 0  # where it is known before the run


class Result(NamedTuple):
    outputs: Tensors
    queue_seconds: float
    device_seconds: float  # what its tenant was charged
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

    name: str  # as in cpu, torch-cpu:1 or nvidia:0
    kind: str  # one of InfiniCore's types, in lower case
    threads: int
    memory: int  # all of it; on the CPU, this device's part of the host's
    run_memory: int  # the most bytes that one run may allocate
    torch_device: str | None = None  # as in cpu or cuda:0, unless it is the CPU without torch
    plugin: str | None = None  # the module that teaches torch about it

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    @property
    def on_torch(self) -> bool:
        return self.torch_device is not None


class FatalDeviceError(Exception):
    """The device is unusable until the worker's process is replaced."""


class CrowdedOutError(OdlaError):
    """A run was refused memory that it might have had, were it not for the run beside it."""


class Scope(NamedTuple):
    """What a lane lends to one run."""

    interrupt: Interrupt
    allocate: Allocate
    derived: Derived


class Runner(Protocol):
    """A target inside the worker. It may return numpy arrays or, on the torch backend, tensors on its device."""

    on_device: bool  # its inputs come as the backend's own tensors; otherwise as numpy arrays

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors: ...

    def trim(self) -> None:
        """Give back working memory that no run is using. Called on any thread."""


class Loadable(Protocol):
    """A picklable recipe for a runner, which the worker follows again after each restart."""

    def load(self, device: Device) -> tuple[Runner | None, object]:
        """The runner, unless this only asks a question, and a picklable description for the server process."""


class Host(Protocol):
    """Keeps runners alive in the worker."""

    async def load(
        self, key: str, loadable: Loadable, on_lost: Callable[[OdlaError], None], proven: bool, urgent: bool = True
    ) -> Any:
        """Return the runner's description. `on_lost` is called if a restart cannot bring the runner back.

        `proven` says that the same thing has loaded before. After a restart, service waits a moment for `urgent` ones.
        """

    def unload(self, key: str) -> None: ...

    async def ask(self, question: Loadable) -> Any:
        """The description alone."""


class TrialHost(Protocol):
    """Loads what is not trusted, away from the worker that everyone shares."""

    async def try_out(self, loadable: Loadable, size: int) -> int:
        """The bytes that it takes once loaded. `size` is that of its files."""
