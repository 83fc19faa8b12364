"""Keeps the instances of one version of a Python model alive, and within their memory."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.common.backoff import Backoff
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.process_memory import private_bytes
from tensorpier_server.common.running_time import running_time
from tensorpier_server.common.tracing import fault
from tensorpier_server.executor.instance_process import POLL_SECONDS, InstanceProcess, Interpreter
from tensorpier_server.ipc.arena import Arena
from tensorpier_server.ipc.exits import ExitReason, WorkerExit
from tensorpier_server.ipc.instance_messages import UNHEARD, Load, Ready, Request, WarmUp
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.load_specs import Sample

_FINALIZE_SECONDS = 5.0
# Importing and `initialize` may download weights, so they get this many times a run's limit, and at least ten minutes.
_RUNS_FOR_A_LOAD, _LEAST_LOAD_SECONDS = 10, 600.0
_FAILED_STARTS_TO_GIVE_UP_WAITING = 3
# One that crashes sooner, with nothing to do, has not really started.
_SETTLED_SECONDS = 10.0
_NOTED_GROWTH_BYTES = 16 * 1024 * 1024

log = logging.getLogger(__name__)


class InstanceSpec(NamedTuple):
    """How to start one instance."""

    interpreter: Interpreter
    load: Load
    device_index: int | None  # in whose queue it takes turns; None for one that stays on the host
    most_growth: int  # the bytes that it may take beyond what it held once loaded


class InstanceListener(Protocol):
    """The scheduler of one process, as its group sees it."""

    is_serving: bool  # it may be sent batches
    has_had_work: bool

    def oldest_run(self) -> object: ...

    def receive(self, message: Any) -> None: ...

    def ready(self, seconds_to_load: float) -> None: ...

    def lost(self, death: WorkerExit) -> None: ...


class GroupListener(Protocol):
    """The queue of a group's requests."""

    def listener_for(self, number: int, process: InstanceProcess) -> InstanceListener: ...

    def dispatch(self) -> None: ...

    def is_calling(self) -> bool:
        """Whether an instance is waiting for another model."""


class _Started(NamedTuple):
    process: InstanceProcess
    listener: InstanceListener
    held: int  # of the host's memory


class InstanceGroup:
    """The processes of one version. It starts them at each load, and replaces one that dies or leaks."""

    listener: GroupListener

    def __init__(
        self, label: str, arena: Arena, max_run_seconds: Callable[[], float], on_growth: Callable[[], None]
    ) -> None:
        self.label = label
        self.specs: Sequence[InstanceSpec] = ()
        self.held: dict[int, int] = {}  # the host's bytes, by instance
        self.device_bytes: dict[int, int] = {}
        self._arena = arena
        self._max_run_seconds = max_run_seconds
        self._on_growth = on_growth
        self._warm_ups: Callable[[Ready], Sequence[tuple[Sample, Job]]] = lambda _: ()
        self._supervisors: list[asyncio.Task[None]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._outages: dict[int, str] = {}

    def outage(self, number: int | None) -> OdlaError | None:
        """Why waiting for this instance, or for any, makes no sense."""
        if not self._supervisors:
            return Cause.UNAVAILABLE.error(f"{self.label} is not loaded")
        if number in self._outages or len(self._outages) == len(self.specs):
            why = self._outages[min(self._outages) if number is None else number]
            return Cause.OUT_OF_SERVICE.error(f"{self.label} will not start ({why}); the server keeps trying")
        return None

    async def start(
        self, specs: Sequence[InstanceSpec], warm_ups: Callable[[Ready], Sequence[tuple[Sample, Job]]], proven: bool
    ) -> None:
        """Start all of them, or none. `warm_ups` is given what each reports of its model.

        A model that is `proven` has run before, so one failed start is no reason to give it up.
        """
        self.specs, self._warm_ups, self._outages, self.held, self.device_bytes = specs, warm_ups, {}, {}, {}
        first_starts = [asyncio.get_running_loop().create_future() for _ in specs]
        self._supervisors = [self._in_background(self._supervise(*each, proven)) for each in enumerate(first_starts)]
        try:
            await asyncio.gather(*first_starts)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        while self._supervisors:
            self._supervisors.pop().cancel()

    async def close(self) -> None:
        """Stop, and wait until each has been finalized."""
        self.stop()
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task

    async def _supervise(self, number: int, first_start: asyncio.Future[None], proven: bool) -> None:
        backoff = Backoff()
        while True:
            try:
                started = await self._start(number)
            except Exception as failure:
                may_retry = proven and backoff.failures + 1 < _FAILED_STARTS_TO_GIVE_UP_WAITING
                if not (first_start.done() or may_retry):
                    first_start.set_exception(failure)
                    return
                await self._back_off(number, backoff, str(to_client_error(failure)))
                continue
            if not first_start.done():
                first_start.set_result(None)
            began = running_time()
            if (death := await self._serve(number, started)) and running_time() - began < _SETTLED_SECONDS:
                await self._back_off(number, backoff, f"{death.description}, just after it was up")
            else:
                backoff.reset()

    async def _back_off(self, number: int, backoff: Backoff, why: str) -> None:
        seconds = backoff.after_failure()
        noted = fault("failed_start")
        log.error("%s would not start (%s); trying again in %.1f s", self.label, why, seconds, extra=noted)
        if backoff.failures >= _FAILED_STARTS_TO_GIVE_UP_WAITING:
            self._outages[number] = why
            self.listener.dispatch()
        await asyncio.sleep(seconds)

    async def _start(self, number: int) -> _Started:
        spec, began = self.specs[number], running_time()
        process = InstanceProcess(spec.interpreter, self._arena)
        listener = self.listener.listener_for(number, process)
        process.on_message = listener.receive
        process.exited.add_done_callback(partial(_report_death, listener))
        try:
            seconds = max(_RUNS_FOR_A_LOAD * self._max_run_seconds(), _LEAST_LOAD_SECONDS)
            ready = await process.ask(spec.load, f"loading {spec.load.file.rpartition('/')[2]}", seconds)
            in_use: list[Array] = []
            for sample, job in self._warm_ups(ready):
                order = WarmUp(Request(UNHEARD, process.pack(job.inputs.items(), in_use), job.outputs), sample.runs)
                ready = await process.ask(order, sample.label, sample.runs * self._max_run_seconds())
        except BaseException:
            process.kill(ExitReason.KILLED, "its load has failed")
            raise
        self._outages.pop(number, None)
        self.held[number], self.device_bytes[number] = private_bytes(process.pid), ready.device_bytes
        log.info("instance %d of %s is up as process %d", number, self.label, process.pid)
        listener.ready(running_time() - began)
        return _Started(process, listener, self.held[number])

    async def _serve(self, number: int, started: _Started) -> WorkerExit | None:
        """Returns its death if it never had anything to do."""
        process, listener, loaded = started
        most, run, before_run, is_leaking = self.specs[number].most_growth, None, loaded, False
        try:
            while not process.exited.done() and not (is_leaking and listener.oldest_run() is None):
                await asyncio.wait([process.exited], timeout=POLL_SECONDS)
                held = private_bytes(process.pid) or self.held[number]
                if run is not (run := listener.oldest_run()):
                    before_run = held
                if held - max(before_run, loaded) > most and run is not None:
                    process.kill(ExitReason.OUT_OF_MEMORY, f"the run took more than {most} bytes (instance_memory)")
                elif is_leaking != (held - loaded > most):
                    is_leaking = not is_leaking
                    listener.is_serving = not is_leaking
                    self.listener.dispatch()
                if abs(held - self.held[number]) > _NOTED_GROWTH_BYTES:
                    self.held[number] = held
                    self._on_growth()
        finally:
            listener.is_serving = False
            if not process.exited.done():
                self._in_background(process.finalize(_FINALIZE_SECONDS))
        if not process.exited.done():
            log.warning(
                "instance %d of %s has grown by over %d bytes (instance_memory); starting another",
                number,
                self.label,
                most,
            )
            return None
        death, noted = process.exited.result(), fault("worker_death")
        log.error("instance %d of %s died (%s); starting another", number, self.label, death.description, extra=noted)
        return None if listener.has_had_work else death


def _report_death(listener: InstanceListener, exited: asyncio.Task[WorkerExit]) -> None:
    if not exited.cancelled():
        listener.lost(exited.result())
