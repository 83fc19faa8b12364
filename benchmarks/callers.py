"""One tenant's connections, in a process of their own so that tenants share no GIL."""

import contextlib
import multiprocessing
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import servers, stock_client
from benchmarks.measuring import Span

_PROCESSES = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
_TOLERANCE = 1e-3  # merging changes the order of sums
_PAUSE_AFTER_FAILURE = 0.05


class Question(NamedTuple):
    inputs: dict
    expected: dict | None = None  # outputs to check, by name


class Traffic(NamedTuple):
    server: servers.Running
    key: str | None
    model: str
    questions: list[Question]  # each call picks one
    connections: int = 1
    pace: float | None = None  # calls a second on each connection; None sends again as soon as it is answered
    door: str = "http"


class Call(NamedTuple):
    span: Span
    device_seconds: float | None = None
    failure: str | None = None


class Callers:
    """A context manager. The process lasts for many turns, since it is slow to start."""

    def __enter__(self):
        self._pipe, far_end = _PROCESSES.Pipe()
        self._finished = _PROCESSES.Value("q")
        self._process = _PROCESSES.Process(target=_take_orders, args=(far_end, self._finished))
        self._process.start()
        far_end.close()
        self._pipe.recv()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    @contextlib.contextmanager
    def sending(self, traffic, may_fail=False):
        """Gives a list, which holds the calls once the block has ended and the last of them is answered."""
        calls = []
        self._finished.value = 0
        self._pipe.send(traffic)
        yield calls
        self._pipe.send("stop")
        calls += self._pipe.recv()
        if not may_fail and (failures := [call.failure for call in calls if call.failure]):
            raise RuntimeError(f"{len(failures)} calls to {traffic.model} failed, the first with: {failures[0]}")

    @property
    def finished(self):
        """How many calls of the current traffic have ended."""
        return self._finished.value

    def wait_until_finished(self, count, at_most_seconds=stock_client.TIMEOUT_SECONDS):
        give_up = time.perf_counter() + at_most_seconds
        while self.finished < count and time.perf_counter() < give_up:
            time.sleep(0.02)


def answers_during(span, calls):
    """Counts fractions of a call at the edges, since a span may hold only a few slow ones."""
    ends = sorted(call.span.ended for call in calls)
    before, after = np.interp(span, ends, range(len(ends)))
    return after - before


def _take_orders(pipe, finished):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    pipe.send("ready")
    while True:
        traffic, stop = pipe.recv(), threading.Event()
        with ThreadPoolExecutor(traffic.connections) as threads:
            connections = [threads.submit(_keep_calling, traffic, stop, finished) for _ in range(traffic.connections)]
            try:
                pipe.recv()
            finally:
                stop.set()
        pipe.send([call for connection in connections for call in connection.result()])


def _keep_calling(traffic, stop, finished):
    prepared = [(stock_client.tensors(traffic.door, inputs), expected) for inputs, expected in traffic.questions]
    calls = []
    with stock_client.connect(traffic.server, traffic.door, traffic.key, stock_client.TIMEOUT_SECONDS) as infer:
        while not stop.is_set():
            calls.append(call := _call(infer, traffic.model, *random.choice(prepared)))
            with finished.get_lock():
                finished.value += 1
            if call.failure:
                stop.wait(_PAUSE_AFTER_FAILURE)
            elif traffic.pace:
                # Jitter keeps the calls from falling into step with the server's runs.
                stop.wait(random.uniform(0.5, 1.5) / traffic.pace - call.span.seconds)
    return calls


def _call(infer, model, tensors, expected):
    began = time.perf_counter()
    try:
        reply = infer(model, tensors)
    except Exception as failure:  # tritonclient lets its transports' errors through
        return Call(Span(began, time.perf_counter()), failure=f"{type(failure).__name__}: {failure}")
    span = Span(began, time.perf_counter())
    is_right = all(_matches(reply.as_numpy(name), array) for name, array in (expected or {}).items())
    return Call(span, stock_client.device_seconds(reply), None if is_right else "a wrong answer")


def _matches(answer, expected):
    return np.shape(answer) == expected.shape and np.allclose(answer, expected, atol=_TOLERANCE)
