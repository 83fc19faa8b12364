"""The worker process: it owns the device, loads runners and runs batches in two lanes."""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from tensorpier_server.backends import background
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.common.logs import configure_logging
from tensorpier_server.common.process_memory import return_free_pages
from tensorpier_server.common.process_tuning import end_with_parent, lower_thread_priority, use_one_heap
from tensorpier_server.devices.capture_mode import ignore_other_threads_captures
from tensorpier_server.devices.driver import open_driver
from tensorpier_server.ipc import messages
from tensorpier_server.ipc.arena import Arena, ArenaReader
from tensorpier_server.ipc.bindings import Drop
from tensorpier_server.ipc.exits import exit_for
from tensorpier_server.ipc.messages import MAIN, SHORT
from tensorpier_server.spec.device import FatalDeviceError
from tensorpier_server.spec.runners import FinishLoad
from tensorpier_server.worker import loading
from tensorpier_server.worker.backups import Backups
from tensorpier_server.worker.lane import OverlapClock, WorkerLane, WorkerState
from tensorpier_server.worker.runners import Runners
from tensorpier_server.worker.store import WorkerStore

T = TypeVar("T")

# After a takeover, the requests that have been waiting get the device before the fast paths' self-checks do.
_FAST_PATHS_DELAY_SECONDS = 1.0

log = logging.getLogger(__name__)


class Worker:
    """The threads of a worker process: its lanes, its loads, and the one that obeys the control socket."""

    def __init__(self, inputs_file: int, results_file: int, control: int, lanes: Sequence[int]) -> None:
        self._control = socket.socket(fileno=control)
        self._control_lock = threading.Lock()
        self._orders = messages.receive_all(self._control)
        self._setup: messages.Setup = next(self._orders)
        self._prepared: dict[str, Future[FinishLoad | None]] = {}
        imports = partial(loading.import_libraries, self._setup.device, self._setup.runs_models)
        if self._setup.standby:
            _in_background(imports).result()
        else:
            imports()
        self._driver = open_driver(self._setup.device)
        self._load_stream = self._driver.stream()
        inputs, results = ArenaReader(inputs_file), Arena(results_file, self._setup.pins_memory)
        if self._setup.pins_memory:
            self._driver.pin(inputs.segment_to_pin())
            self._driver.pin(results.segment_to_pin())
        self._runners, self._store = Runners(self._driver, results), WorkerStore()
        state = WorkerState(self._runners, self._store, OverlapClock(), inputs, results, self._setup.max_result_bytes)
        self._lanes = [
            WorkerLane(number, socket.socket(fileno=connection), self._driver.stream(urgent=number == SHORT), state)
            for number, connection in enumerate(lanes)
        ]
        self._backups: Backups | None = None
        if self._load_stream.asynchronous:
            self._backups = Backups(self._store, self._driver.stream(), results, self._report)

    def serve(self) -> None:
        for job in (self._obey_orders, self._lanes[SHORT].serve, self._runners.tidy_for_ever):
            _on_a_thread(job)
        for lane in self._lanes if self._load_stream.asynchronous else ():
            _on_a_thread(lane.complete)
        if self._backups is not None:
            _on_a_thread(self._backups.copy_for_ever)
        self._report(self._setup)
        _run_or_end_the_process(self._lanes[MAIN].serve)

    def _obey_orders(self) -> None:
        for order in self._orders:
            match order:
                case messages.Load():
                    _on_a_thread(self._load, order, self._prepared.pop(order.key, None))
                case messages.Prepare():
                    self._prepared[order.key] = _in_background(partial(self._prepare, order))
                case messages.TakeOver():
                    background.submit(partial(time.sleep, _FAST_PATHS_DELAY_SECONDS))
                    self._report(order)
                case messages.Unload(key):
                    self._prepared.pop(key, None)
                    self._runners.remove(key)
                case Drop():
                    self._store.drop(order)
                    self._runners.tidy_soon()
                case messages.Stop(lane, serial):
                    self._lanes[lane].stop(serial)

    def _prepare(self, order: messages.Prepare) -> FinishLoad | None:
        try:
            with self._load_stream.current():
                return loading.prepare(order.spec, self._setup.device)
        except Exception as failure:  # the load will meet it again, and report it
            log.warning("the standby could not prepare %s: %s", order.key, failure)
            return None
        finally:
            return_free_pages()
            self._report(messages.Prepared(order.key))

    def _load(self, order: messages.Load, preparing: Future[FinishLoad | None] | None) -> None:
        stream, prepared = self._load_stream, None if preparing is None else preparing.result()
        try:
            self._driver.trim()  # ONNX Runtime cannot use the memory that torch has cached
            with stream.current():
                runner, description = loading.load(order.spec, self._setup.device, stream, prepared)
                stream.record().synchronize()
            if runner is not None:
                self._runners.add(order.key, runner)
        except Exception as failure:
            with stream.current():
                explained = stream.to_client_error(failure)
            if isinstance(explained, FatalDeviceError):
                exit_for(explained)
            description = to_client_error(explained)
        self._report(messages.Loaded(order.key, description))

    def _report(self, message: object) -> None:
        with self._control_lock:
            self._control.sendall(messages.frame(message))


def _on_a_thread(job: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=_run_or_end_the_process, args=(job, *arguments), daemon=True).start()


def _in_background(job: Callable[[], T]) -> Future[T]:
    """On a thread of low priority that ends with the job, so that a standby serves at full priority later."""
    pool = ThreadPoolExecutor(1, initializer=lower_thread_priority)
    result = pool.submit(job)
    pool.shutdown(wait=False)
    return result


def _run_or_end_the_process(job: Callable[..., None], *arguments: object) -> None:
    """A worker without one of its threads would leave requests unanswered."""
    ignore_other_threads_captures()
    try:
        job(*arguments)
    except ConnectionError:  # the server has died
        os._exit(1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main() -> None:
    parent, inputs_file, results_file, control, *lanes = map(int, sys.argv[1:])
    end_with_parent(parent)
    use_one_heap()
    # If the host runs out of memory, it should lose us and not the server.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    configure_logging()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports on its use to Microsoft
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")  # another vendor's broken plug-in must not stop us
    # A load in progress must hand the GIL back to the lanes promptly.
    sys.setswitchinterval(0.0005)
    Worker(inputs_file, results_file, control, lanes).serve()


if __name__ == "__main__":
    main()
