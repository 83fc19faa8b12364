"""The runners that a device's worker should hold, and the order in which a new worker gets them back."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.common.running_time import running_time
from tensorpier_server.executor.worker_process import WorkerProcess
from tensorpier_server.ipc.exits import ExitReason, WorkerDiedError, WorkerExit
from tensorpier_server.spec.load_specs import LoadSpec

# A worker can die for reasons of its own during a load, so one death proves nothing.
_DEATHS_TO_GIVE_UP = 3
# A kill from outside says little against something that has loaded before, so this many are not held against it.
_KILLS_EXCUSED = 20
# Service resumes after this long, even if some models are not back. Only their own requests wait for them.
_RESTORE_SECONDS = 1.0
# A load that saw a death starts late, so that a request that saw the same one is rerun without it.
_SUSPECT_DELAY_SECONDS = 0.5
# If they have been together at two crashes, every load that the request does not need waits for its rerun, up to this.
_HELD_BACK_SECONDS = 10.0
# Loads share the worker's GIL, so more at once would only delay the first. The others leave room for those asked for.
_RESTORES_FOR_REQUESTS, _OTHER_RESTORES = 4, 1
# A load that has taken this long no longer keeps others from starting.
_SLOW_LOAD_SECONDS = 0.5
_POLL_SECONDS = 0.02
_NO_RUNNER = ""


class Demand(Protocol):
    """What the requests of a device's scheduler need of its worker's runners."""

    def wanted_runners(self) -> set[str]:
        """The keys that queued requests need."""

    def runner_restored(self) -> None:
        """A key has left the worker's `restoring`."""

    def holds_back(self, key: str, crashes: int) -> bool:
        """Whether a request that has seen this many crashes, and does not need this runner, is yet to be cleared."""


@dataclass(eq=False)
class Registration:
    """A runner that the worker should hold, and the deaths that its loads have seen."""

    spec: LoadSpec
    on_lost: Callable[[OdlaError], None]
    first_load: asyncio.Future[Any]
    proven: bool
    urgent: bool
    deaths: int = 0
    kills: int = 0

    def note(self, death: WorkerExit) -> None:
        if death.during_load and death.reason in (ExitReason.CRASHED, ExitReason.KILLED):
            excusable = death.reason is ExitReason.KILLED and self.proven
            self.kills += excusable
            self.deaths += not excusable or self.kills > _KILLS_EXCUSED


class LoadQueue:
    """Loads the registered runners into one worker, for as long as that lives.

    First loads start at once. What earlier workers held comes back a few at a time, and first what requests wait for.
    A crash during both a run and a load can be put down to neither, so loads give way to the reruns after a crash.
    """

    def __init__(
        self, worker: WorkerProcess, registered: dict[str, Registration], demand: Demand, crashed_during_load: bool
    ) -> None:
        """`registered` is the supervisor's, and loses the runners that will not load."""
        self._worker, self._registered, self._demand = worker, registered, demand
        self._crashed_during_load = crashed_during_load  # the last worker did
        self._first_loads: dict[str, None] = {}
        self._restores: dict[str, None] = {}
        self._suspects: dict[str, None] = {}
        self._running: dict[asyncio.Task[None], float] = {}  # since when
        self._loading: dict[str, Registration] = {}  # those that the worker has been sent
        self._suspect_running: asyncio.Task[None] | None = None
        self._awaited: set[str] = set()  # by an idle server, before it says that it is ready
        self._began = running_time()
        self._resumed_at: float | None = None
        self._poll: asyncio.TimerHandle | None = None
        self.may_serve = asyncio.Event()
        worker.restoring.update(registered)
        for key, each in sorted(registered.items(), key=lambda item: not item[1].urgent):
            held_before = each.first_load.done()
            (self._suspects if each.deaths else self._restores if held_before else self._first_loads)[key] = None
            if held_before and each.urgent and not each.deaths:
                self._awaited.add(key)
        self._advance()

    def add(self, key: str) -> None:
        self._worker.restoring.add(key)
        self._first_loads[key] = None
        self._advance()

    def remove(self, key: str) -> None:
        for waiting in (self._first_loads, self._restores, self._suspects):
            if key in waiting:
                del waiting[key]
                self._settle(key)

    def note_death(self, death: WorkerExit, explained: bool) -> None:
        """Holds the death against the loads that it cut short, unless a request has been found to be the cause."""
        for key, runner in list(self._loading.items()):
            runner.note(death)
            if runner.deaths >= _DEATHS_TO_GIVE_UP and not explained:
                error = Cause.BAD_REQUEST.error(f"loading it kills the worker ({death.description})")
                self._give_up(key, runner, error)
        for runner in self._registered.values() if explained else ():
            runner.deaths = 0

    def _advance(self) -> None:
        """Starts the loads whose turn has come."""
        if self._worker.exited.done():
            return
        now = running_time()
        wanted = self._demand.wanted_runners() if self._restores or self._resumed_at is None else set()
        for key in [key for key in self._first_loads if not self._gives_way(key, now, after_crashes=2)]:
            self._start(self._first_loads, key, now)
        self._start_restores(wanted, now)
        self._start_a_suspect(now)
        if self._resumed_at is None and self._is_time_to_serve(wanted, now):
            self._resumed_at = now
            self.may_serve.set()
        if self._poll is None and (self._first_loads or self._restores or self._suspects or self._resumed_at is None):
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._on_poll)

    def _on_poll(self) -> None:
        self._poll = None
        self._advance()

    def _start_restores(self, wanted: set[str], now: float) -> None:
        for keys, most in ((wanted, _RESTORES_FOR_REQUESTS), (self._restores, _OTHER_RESTORES)):
            room = most - sum(now - began < _SLOW_LOAD_SECONDS for began in self._running.values())
            due = (
                key
                for key in keys
                if key in self._restores
                and (key in wanted or self._registered[key].urgent or self._resumed_at is not None)
                and not self._gives_way(key, now, after_crashes=1)
            )
            for key in list(itertools.islice(due, max(room, 0))):
                self._start(self._restores, key, now)

    def _start_a_suspect(self, now: float) -> None:
        """They go one at a time, so that the next death names its cause."""
        if self._suspect_running not in self._running and self._seconds_in_service(now) > _SUSPECT_DELAY_SECONDS:
            key = next((key for key in self._suspects if not self._gives_way(key, now, after_crashes=2)), None)
            if key is not None:
                self._suspect_running = self._start(self._suspects, key, now)

    def _gives_way(self, key: str, now: float, after_crashes: int) -> bool:
        """Whether a load waits for the rerun of a request that has seen at least this many crashes."""
        seconds = self._seconds_in_service(now)
        if after_crashes == 1 and seconds < _SUSPECT_DELAY_SECONDS and self._demand.holds_back(key, 1):
            return True
        return self._crashed_during_load and seconds < _HELD_BACK_SECONDS and self._demand.holds_back(key, 2)

    def _seconds_in_service(self, now: float) -> float:
        return 0.0 if self._resumed_at is None else now - self._resumed_at

    def _is_time_to_serve(self, wanted: set[str], now: float) -> bool:
        if now - self._began > _RESTORE_SECONDS:
            return True
        if self._demand.holds_back(_NO_RUNNER, 1):  # only what the reruns need is loading
            return not self._running
        return not self._awaited or not wanted <= self._worker.restoring

    def _start(self, waiting: dict[str, None], key: str, now: float) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            del self._running[task]
            if not task.cancelled():
                self._advance()

        del waiting[key]
        task = asyncio.create_task(self._load(key, self._registered[key]))
        self._running[task] = now
        task.add_done_callback(finished)
        return task

    async def _load(self, key: str, runner: Registration) -> None:
        if self._worker.exited.done():
            return
        self._loading[key] = runner
        try:
            description = await self._worker.load(key, runner.spec)
        except WorkerDiedError:
            return
        except OdlaError as error:
            self._give_up(key, runner, error)
        else:
            runner.deaths, runner.kills, runner.proven = 0, 0, True
            if key not in self._registered:  # unloaded meanwhile
                self._worker.unload(key)
            if not runner.first_load.done():
                runner.first_load.set_result(description)
        self._loading.pop(key, None)
        self._settle(key)

    def _settle(self, key: str) -> None:
        """Requests for this runner need wait no longer: it is there, or will not come."""
        self._awaited.discard(key)
        if key in self._worker.restoring and not self._worker.exited.done():
            self._worker.restoring.remove(key)
            self._demand.runner_restored()

    def _give_up(self, key: str, runner: Registration, error: OdlaError) -> None:
        if self._registered.get(key) is not runner:
            return
        del self._registered[key]
        if runner.first_load.done():
            runner.on_lost(error)
        else:
            runner.first_load.set_exception(error)
