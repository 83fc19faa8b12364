"""The worker's end of a lane."""

import logging
import os
import socket
import threading
import time

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.derived import Derived
from tensorpier_server.devices.backend import Stream
from tensorpier_server.diagnostics import explain
from tensorpier_server.runtime import messages
from tensorpier_server.runtime.deaths import FATAL_DEVICE_EXIT_CODE
from tensorpier_server.runtime.runners import Runners
from tensorpier_server.runtime.shared_memory import Packed, TensorReader, TensorWriter
from tensorpier_server.targets import FatalDeviceError, Interrupt, Scope, Tensors, result_too_large, size_of

# A batch this old had a run mispredicted as tiny. The rest go back, so that the queue can choose again.
_HAND_BACK_SECONDS = 0.005

log = logging.getLogger(__name__)


class DeviceClock:
    """Runs at full speed for one run, and at half for two, so that the time that they share is split between them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._reading = self._shared = self._read_at = 0.0

    def read(self, runs_started: int) -> tuple[float, float]:
        """The reading, and the time so far in which runs overlapped, as a run starts (1) or ends (-1)."""
        with self._lock:
            now = time.perf_counter()
            if self._runs:
                self._reading += (now - self._read_at) / self._runs
            if self._runs > 1:
                self._shared += now - self._read_at
            self._read_at = now
            self._runs += runs_started
            return self._reading, self._shared


class WorkerLane:
    def __init__(
        self,
        connection: socket.socket,
        inputs: TensorReader,
        outputs: TensorWriter,
        runners: Runners,
        stream: Stream,
        clock: DeviceClock,
        max_result_bytes: int,
    ) -> None:
        self._connection = connection
        self._inputs = inputs
        self._outputs = outputs
        self._runners = runners
        self._stream = stream
        self._clock = clock
        self._max_result_bytes = max_result_bytes
        self._running = (-1, Interrupt())
        self._stopped_run = -1

    def serve(self) -> None:
        with self._stream.current():
            for batch in messages.receive_all(self._connection):
                self._run_batch(batch)

    def stop(self, run: int) -> None:
        self._stopped_run = run
        serial, interrupt = self._running
        if serial == run:
            interrupt.request()

    def _run_batch(self, batch: messages.Batch) -> None:
        first_serial, runs, finished_blocks = batch
        for block in finished_blocks:
            self._outputs.release(block)
        hand_back_at = time.perf_counter() + _HAND_BACK_SECONDS
        for position, run in enumerate(runs):
            serial, interrupt = self._running = (first_serial + position, Interrupt())
            if self._stopped_run == serial:  # the order overtook the run
                interrupt.request()
            began, shared_before = self._clock.read(1)
            answer, timing = self._run(run, interrupt)
            ended, shared = self._clock.read(-1)
            self._runners.ran(run[0])
            last = position == len(runs) - 1 or time.perf_counter() > hand_back_at
            self._connection.sendall(messages.frame((answer, timing, ended - began, shared > shared_before, last)))
            if last:
                return

    def _run(self, run: messages.PackedRun, interrupt: Interrupt) -> tuple[Packed | OdlaError, tuple[float, ...]]:
        key, packed_inputs, wanted, params = run
        answer: Packed | OdlaError
        stream = self._stream
        began = read = time.perf_counter()
        try:
            inputs = self._inputs.unpack(packed_inputs)
            stream.start_timing()
            runner = self._runners.find(key)
            if runner.on_device:
                inputs = {name: stream.upload(array) for name, array in inputs.items()}
            read = time.perf_counter()
            outputs = runner.run(inputs, wanted, params, Scope(interrupt, self._outputs.lend, Derived()))
            stream.finish()
            computed = time.perf_counter()
            answer = self._pack({name: stream.download(each, self._outputs.lend) for name, each in outputs.items()})
        except Exception as failure:
            failure = stream.explain(failure)
            if isinstance(failure, FatalDeviceError):
                log.error("fatal device error: %r", str(failure))
                os._exit(FATAL_DEVICE_EXIT_CODE)
            computed = time.perf_counter()
            answer = explain(failure)
        self._outputs.take_back()
        return answer, (read - began, computed - read, time.perf_counter() - computed)

    def _pack(self, outputs: Tensors) -> Packed:
        size = size_of(outputs)
        if size > self._max_result_bytes:
            raise result_too_large(str(size), self._max_result_bytes)
        return self._outputs.pack(outputs)
