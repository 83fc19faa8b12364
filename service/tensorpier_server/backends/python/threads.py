"""Which requests a model's threads and coroutines work for."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The ids of the batch that the running code works for. The threads and tasks that it starts inherit them.
serving: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("serving", default=())
_this_thread = threading.local()


def follow_threads() -> None:
    """Hands `serving` on to new threads and to a thread pool's tasks, so that their calls have the right caller."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_for_batch(thread: Any) -> None:
        run, batch = thread.run, serving.get()

        def run_for_batch() -> None:
            del thread.run
            serving.set(batch)
            _this_thread.started_for = batch
            run()

        thread.run = run_for_batch
        start(thread)

    def submit_for_batch(pool: ThreadPoolExecutor, task: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        batch = serving.get()
        token = serving.set(())  # a pool's threads belong to no batch
        try:
            return submit(pool, _run_for, batch, task, args, named)
        finally:
            serving.reset(token)

    threading.Thread.start = start_for_batch  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_for_batch  # type: ignore[method-assign, assignment]


def _run_for(batch: tuple[int, ...], task: Callable[..., Any], args: Any, named: Any) -> Any:
    serving.set(batch)
    return task(*args, **named)


def was_started_for(request: int) -> bool:
    """Whether this thread was started by that request's batch."""
    return request in getattr(_this_thread, "started_for", ())


def event_loop() -> Any:
    """The main thread's if it can be used, as the model may have made locks and queues on it."""
    import asyncio  # it is slow to import, and few models need it

    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (loop := asyncio.get_event_loop()).is_closed() and not loop.is_running():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop
