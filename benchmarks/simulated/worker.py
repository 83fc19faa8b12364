"""The worker of the simulated accelerator: the real loop, on a stream whose work is only a timeline.

Its models are ONNX files, loaded as usual for their signature and their proof. Each returns the first `WIDTH` values
of every row.
"""

import contextlib
import threading
import time
from typing import NamedTuple

import numpy as np

from tensorpier_server.devices.driver import NumpyDriver, NumpyStream
from tensorpier_server.worker import loading, main

BATCH_SECONDS, ROW_SECONDS, NEW_SHAPE_SECONDS = 0.001, 0.00016, 0.06
WIDTH = 4


class Card:
    """It runs one batch at a time, whichever stream brought it."""

    def __init__(self):
        self._lock = threading.Lock()
        self._free_at = 0.0

    def reserve(self, seconds):
        """Returns when that work will be done."""
        with self._lock:
            self._free_at = max(self._free_at, time.perf_counter()) + seconds
            return self._free_at


class Event(NamedTuple):
    reached_at: float

    def synchronize(self):
        time.sleep(max(0.0, self.reached_at - time.perf_counter()))

    def elapsed_time(self, later):
        return 1e3 * (later.reached_at - self.reached_at)


class Stream(NumpyStream):
    """A card fetches its inputs by itself, so a tensor on this one is the parts where they lie."""

    asynchronous = True
    of_thread = threading.local()

    def __init__(self):
        self.done_at = 0.0

    @contextlib.contextmanager
    def current(self):
        self.of_thread.stream = self
        yield

    def upload(self, *parts, pad_value=0):
        return parts

    def record(self):
        return Event(max(self.done_at, time.perf_counter()))


class Driver(NumpyDriver):
    def stream(self, urgent=False):
        return Stream()


class Runner:
    """Queues a batch's time on the card, and returns at once."""

    on_device = True

    def __init__(self, card):
        self._card = card
        self._shapes = set()

    def run(self, inputs, outputs, params, scope):
        y = np.concatenate([part[:, :WIDTH] for part in inputs["x"]])
        if (shape := (len(y), inputs["x"][0].shape[1])) not in self._shapes:
            self._shapes.add(shape)
            self._card.reserve(NEW_SHAPE_SECONDS)
        Stream.of_thread.stream.done_at = self._card.reserve(BATCH_SECONDS + ROW_SECONDS * len(y))
        return {"y": y}

    def trim(self):
        pass


def serve(runner_for):
    real_load, card = loading.load, Card()

    def load(spec, device, *rest):
        runner, description = real_load(spec, device._replace(kind="cpu"), *rest)
        return runner and runner_for(card), description

    loading.load, main.open_driver = load, lambda _: Driver()
    main.main()


if __name__ == "__main__":
    serve(Runner)
