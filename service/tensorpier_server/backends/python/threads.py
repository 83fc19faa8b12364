"""Which requests a model's threads and coroutines work for."""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The ids of the batch that the running code works for. The threads and tasks that it starts inherit them.
serving: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("serving", default=())
_this_thread = threading.local()
_IDS_REMEMBERED = 1024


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
    _follow_queue(queue.Queue, "put", "get")


def _follow_queue(kind: type, put_name: str, get_name: str) -> None:
    """A worker that one batch has started also works for the batches that feed its queue."""
    put, get, lock = getattr(kind, put_name), getattr(kind, get_name), threading.RLock()

    def put_for_batch(self: Any, *args: Any, **named: Any) -> Any:
        if batch := serving.get():
            with lock:
                self._fed_by = _joined(getattr(self, "_fed_by", ()), batch)
        return put(self, *args, **named)

    def get_for_batch(self: Any, *args: Any, **named: Any) -> Any:
        item = get(self, *args, **named)
        if _is_a_worker():
            serving.set(_joined(serving.get(), getattr(self, "_fed_by", ())))
        return item

    setattr(kind, put_name, put_for_batch)
    setattr(kind, get_name, get_for_batch)


def _joined(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return first if first == second else tuple(sorted({*first, *second})[-_IDS_REMEMBERED:])


def _is_a_worker() -> bool:
    """Whether the running code has inherited a batch. The main thread's is never in doubt."""
    return bool(serving.get()) and threading.current_thread() is not threading.main_thread()


def note_response_to(request: int) -> None:
    """A worker that answers a request from outside its batches is fed by other means, and could work for any."""
    if request not in serving.get() and _is_a_worker():
        serving.set(())


def _run_for(batch: tuple[int, ...], task: Callable[..., Any], args: Any, named: Any) -> Any:
    serving.set(batch)
    return task(*args, **named)


def was_started_for(request: int) -> bool:
    """Whether this thread was started by that request's batch."""
    return request in getattr(_this_thread, "started_for", ())


def follow_async_queues() -> None:
    import asyncio  # it is slow to import, and few models need it

    _follow_queue(asyncio.Queue, "put_nowait", "get_nowait")


def event_loop() -> Any:
    """The main thread's if it can be used, as the model may have made locks and queues on it."""
    import asyncio  # it is slow to import, and few models need it

    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (loop := asyncio.get_event_loop()).is_closed() and not loop.is_running():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop
