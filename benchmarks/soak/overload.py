"""Useful throughput when callers with deadlines send at a fixed rate, whatever the server can take."""

import asyncio
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks import shared_server
from benchmarks.measuring import in_turns, print_header, print_row
from benchmarks.soak import models
from benchmarks.soak.judging import Judge
from benchmarks.soak.senders import SdkSender
from benchmarks.soak.tiny_senders import HANG_UP, HEADER, PARAMETER, GrpcSender, HttpSender

LOADS = (0.5, 1, 1.5, 2)  # times the capacity
_LEAST_OF_PEAK = 0.9
# For a tiny model the front end is the limit, and a refusal costs it much of what a response does.
_TINY_OF_PEAK = 0.7
_DEADLINE_SECONDS = 0.5
# By then a queue that is going to fill has filled.
_SETTLING_SECONDS = 3 * _DEADLINE_SECONDS
# A generator that falls further behind than this has not offered the load that it was asked for.
_LEAST_OFFERED = 0.9
_CORES = len(os.sched_getaffinity(0))
_NAMES = [f"tenant{number}" for number in range(20)]


class Case(NamedTuple):
    title: str
    sender: partial
    tenants: int
    callers: int  # that together fill the server, when each waits for its answer
    least_of_peak: float | None = _LEAST_OF_PEAK  # None if it is not judged
    # One core is left for the generator and the event loop, as a device of its own would leave it.
    threads: int = max(1, _CORES - 1)

    @property
    def is_tiny(self):
        return self.sender.func is not SdkSender


_CASES = [
    Case("heavy and batched, gRPC, 1 tenant", partial(SdkSender, "merged", "grpc"), 1, 16),
    Case("heavy and batched, HTTP, 20 tenants", partial(SdkSender, "merged", "http"), 20, 20),
    Case("heavy and unbatched, HTTP, 4 tenants", partial(SdkSender, "unmerged", "http"), 4, 8),
    # Here the generator takes a core from the model, so this says little of the server alone.
    Case("the same on every core (not judged)", partial(SdkSender, "unmerged", "http"), 4, 8, None, _CORES),
    *(
        Case(f"tiny, {protocol}, 4 tenants, deadline by {telling}", partial(sender, telling), 4, 64, _TINY_OF_PEAK)
        for protocol, sender in (("HTTP", HttpSender), ("gRPC", GrpcSender))
        # An HTTP client that hangs up needs a new connection, which costs the server more than a tiny model's response.
        for telling in (PARAMETER, HEADER) + (HANG_UP,) * (sender is GrpcSender)
    ),
]


class Step(NamedTuple):
    """Requests a second."""

    offered: float
    useful: float


async def _capacity(sender, callers, seconds, deadline=None):
    began = time.perf_counter() + _SETTLING_SECONDS
    answered = 0

    def again(right):
        nonlocal answered
        if (now := time.perf_counter()) < began + seconds:
            answered += right and now > began
            sender.send(deadline, again)

    for _ in range(callers):
        again(False)
    await asyncio.sleep(_SETTLING_SECONDS + seconds)
    await sender.drain()
    return answered / seconds


async def _offer(sender, rate, seconds, random):
    """Arrivals are Poisson's. Those of the first and the last moments keep the load up, and are not counted."""
    began = time.perf_counter() + _SETTLING_SECONDS
    end, due, offered, useful = began + seconds, time.perf_counter(), 0, 0

    def count(sent_at, right):
        nonlocal useful
        useful += right and began <= sent_at < end and time.perf_counter() - sent_at <= _DEADLINE_SECONDS

    while (now := time.perf_counter()) < end + _DEADLINE_SECONDS:
        # One that is behind still reads its replies, and what it could not send in time it never sends.
        due = max(due, now - _DEADLINE_SECONDS / 10)
        while due <= now:
            sender.send(_DEADLINE_SECONDS, partial(count, now))
            offered += began <= now < end
            due += random.exponential(1 / rate)
        await asyncio.sleep(max(0.001, due - time.perf_counter()))
    await sender.drain()
    return Step(offered / seconds, useful / seconds)


def _measure(case, server, judge, rounds, seconds, random):
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        asyncio.set_event_loop(runner.get_loop())
        sender = case.sender(server, itertools.islice(_NAMES, case.tenants), judge, random)
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: runner.run(sender.close()))
            capacity = runner.run(_capacity(sender, case.callers, seconds, _DEADLINE_SECONDS if case.is_tiny else None))

            def offer(load):
                return runner.run(_offer(sender, load * capacity, seconds, random))

            figures = in_turns([partial(offer, load) for load in LOADS], rounds)
    return capacity, [Step(*map(statistics.mean, zip(*own, strict=True))) for own in figures]


def of_peak(steps, least_peak=1e-9):
    return steps[-1].useful / max(least_peak, *(step.useful for step in steps))


def shortfalls(capacity, steps, least_of_peak=_LEAST_OF_PEAK, least_peak=1e-9):
    if steps[-1].offered < _LEAST_OFFERED * LOADS[-1] * capacity:
        yield f"only {steps[-1].offered / capacity:.2f} times the capacity was offered"
    if (part := of_peak(steps, least_peak)) < least_of_peak:
        yield f"at {LOADS[-1]} times the capacity, useful throughput is {part:.2f} of its peak"


def run(rounds, seconds, seed):
    """Returns what went wrong."""
    judge, failures, random = Judge(), [], np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        models.write_for_overload(Path(folder))
        title = f"Right answers within {_DEADLINE_SECONDS} s, a second (and requests sent), by load over capacity"
        print_header(title, "Model and protocol", "Capacity", *(f"{load}x" for load in LOADS), "Last, of the peak")
        for case in _CASES:
            flags = "--models", folder, f"--threads={case.threads}"
            with shared_server.start(dict.fromkeys(_NAMES, 1), *flags) as server:
                capacity, steps = _measure(case, server, judge, rounds, seconds, random)
            cells = [f"{step.useful:.0f} ({step.offered:.0f})" for step in steps]
            # A tiny model is at its best in a closed loop, and could look level by being poor at every fixed rate.
            least_peak = capacity if case.is_tiny else 1e-9
            print_row(case.title, f"{capacity:.0f}", *cells, f"{of_peak(steps, least_peak):.2f}")
            if case.least_of_peak is not None:
                failures += [
                    f"{case.title}: {each}" for each in shortfalls(capacity, steps, case.least_of_peak, least_peak)
                ]
    return failures + judge.failures
