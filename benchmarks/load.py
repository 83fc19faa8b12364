"""Closed-loop HTTP load from several processes, with every response checked.

Each connection has a thread that sends prepared bytes on a blocking socket. The kernel's copy is then nearly all the
cost of an image, and it is made outside the GIL.
"""

import itertools
import multiprocessing
import os
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import raw_http

_PROCESSES = multiprocessing.get_context("spawn")
_MOST_PROCESSES = 8
_TIMEOUT_SECONDS = 120  # a request waits for a model that is still loading

_start = None  # in the pool's processes, the barrier at which they start together


class Sample(NamedTuple):
    """A request's inputs by name, and the model's one FP32 output for them."""

    inputs: dict
    expected: np.ndarray


class Result(NamedTuple):
    """What one spell of load measured."""

    per_second: float
    median_milliseconds: float


class Load:
    """A context manager. Its processes last for many runs, since they are slow to start."""

    def __init__(self, processes=None):
        self._count = processes or min(max(len(os.sched_getaffinity(0)) // 2, 1), _MOST_PROCESSES)
        self._pool = ProcessPoolExecutor(self._count, _PROCESSES, _keep, (_PROCESSES.Barrier(self._count),))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def run(self, address, model, samples, clients, seconds, tolerance):
        """Raises for an error, and for a response that is nearer another sample's or off by over `tolerance`."""
        requests = [raw_http.infer_request(address, None, model, sample.inputs) for sample in samples]
        check = partial(_check, np.stack([sample.expected.ravel() for sample in samples]), tolerance)
        # Each client starts at another sample.
        firsts = [client * len(samples) // clients for client in range(clients)]
        jobs = [
            self._pool.submit(_run_clients, address, requests, check, firsts[process :: self._count], seconds)
            for process in range(self._count)
        ]
        failures = [failure for job in jobs if (failure := job.exception())]
        if failures:
            raise failures[0]
        began, ended = np.array([span for job in jobs for span in job.result()]).T
        return Result(len(began) / (ended.max() - began.min()), 1e3 * statistics.median(ended - began))


def _keep(barrier):
    global _start
    _start = barrier


def _run_clients(address, requests, check, firsts, seconds):
    _start.wait(_TIMEOUT_SECONDS)
    end = time.perf_counter() + seconds
    with ThreadPoolExecutor(max(len(firsts), 1)) as threads:
        clients = [threads.submit(_call_until, end, address, requests, check, first) for first in firsts]
    return [span for client in clients for span in client.result()]


def _call_until(end, address, requests, check, first):
    """Returns when each call began and ended, on the clock that all processes share. It makes at least one."""
    spans, (host, _, port) = [], address.rpartition(":")
    with socket.create_connection((host, int(port)), _TIMEOUT_SECONDS) as link, link.makefile("rb") as reader:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for sample in itertools.islice(itertools.cycle(range(len(requests))), first, None):
            began = time.perf_counter()
            link.sendall(requests[sample])
            data = _binary_output(reader)
            spans.append((began, time.perf_counter()))
            check(sample, np.frombuffer(data, np.float32))
            if spans[-1][1] >= end:
                break
    return spans


def _check(expected, tolerance, sample, output):
    distances = np.linalg.norm(expected - output, axis=1)
    error = distances[sample] / np.linalg.norm(expected[sample])
    if not error <= tolerance or distances.argmin() != sample:
        raise RuntimeError(f"the response to sample {sample} is off by {error:.2g}, and nearest {distances.argmin()}'s")


def _binary_output(reader):
    status = reader.readline()
    lines = itertools.takewhile(bytes.strip, reader)
    headers = {name.lower(): value for name, _, value in (line.partition(b":") for line in lines)}
    body = reader.read(int(headers.get(b"content-length", 0)))
    if not status.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"the server sent {status + body[:300]!r}")
    return body[int(headers[b"inference-header-content-length"]) :]
