"""The thread on which a worker prepares fast paths, outside any tenant's turn."""

import logging
import threading
import weakref
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

from tensorpier_server.devices.capture_mode import ignore_other_threads_captures

_jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
_starting = threading.Lock()

log = logging.getLogger(__name__)


def submit(job: Callable[[], object]) -> None:
    """Jobs run one at a time, in order."""
    with _starting:
        _start()
    _jobs.put(job)


def call_if_alive(method: "weakref.WeakMethod[Callable[..., None]]", *arguments: object) -> None:
    """For a job that must not keep its model loaded."""
    if (call := method()) is not None:
        call(*arguments)


def wait() -> None:
    """Returns once the jobs submitted so far have run."""
    done = threading.Event()
    submit(done.set)
    done.wait()


@cache
def _start() -> None:
    threading.Thread(target=_run_jobs, name="fast paths", daemon=True).start()


def _run_jobs() -> None:
    ignore_other_threads_captures()
    while True:
        try:
            _jobs.get()()
        except Exception:
            log.exception("a fast path could not be prepared")
