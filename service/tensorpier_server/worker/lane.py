"""The worker's end of a lane."""

import socket
import threading
import time
from typing import NamedTuple

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.devices.driver import Stream
from tensorpier_server.ipc import messages
from tensorpier_server.ipc.bindings import Keep
from tensorpier_server.ipc.exits import exit_for
from tensorpier_server.ipc.shared_memory import Packed, TensorReader, TensorWriter
from tensorpier_server.spec.device import FatalDeviceError
from tensorpier_server.spec.op_jobs import SEGMENT
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Runner, Scope
from tensorpier_server.spec.tensors import DeviceTensors, result_too_large, size_of
from tensorpier_server.worker.op_segments import SegmentRunner
from tensorpier_server.worker.runners import Runners
from tensorpier_server.worker.store import RunBindings, WorkerStore

# A batch this old had a run mispredicted as tiny. The rest go back, so that the queue can choose again.
HAND_BACK_SECONDS = 0.005
_NOT_RUNNING = (-1, Interrupt())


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


class Shared(NamedTuple):
    """What a worker's lanes have in common."""

    runners: Runners
    store: WorkerStore
    clock: DeviceClock
    max_result_bytes: int


class WorkerLane:
    def __init__(
        self, connection: socket.socket, inputs: TensorReader, outputs: TensorWriter, stream: Stream, shared: Shared
    ) -> None:
        self._connection = connection
        self._inputs = inputs
        self._outputs = outputs
        self._stream = stream
        self._runners, self._store, self._clock, self._max_result_bytes = shared
        self._segments = SegmentRunner(self._runners, stream, outputs.lend, self._max_result_bytes)
        self._running = _NOT_RUNNING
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
        hand_back_at = time.perf_counter() + HAND_BACK_SECONDS
        for position, run in enumerate(runs):
            serial, interrupt = self._running = (first_serial + position, Interrupt())
            if self._stopped_run == serial:  # the order overtook the run
                interrupt.request()
            visit = None if run[4] is None else RunBindings(self._store, run[4], self._stream)
            began, shared_before = self._clock.read(1)
            answer, timing, on_device = self._run(run, interrupt, visit)
            ended, shared = self._clock.read(-1)
            # The device's own measure, less what the other lane pays of the time that they shared.
            seconds = on_device * (ended - began) / (ended - began + (shared - shared_before) / 2)
            held = visit and visit.end(succeeded=not isinstance(answer, OdlaError))
            self._running = _NOT_RUNNING  # an interrupt refers to what its run used
            self._runners.ran(run[0])
            last = position == len(runs) - 1 or time.perf_counter() > hand_back_at
            self._connection.sendall(messages.frame((answer, timing, seconds, shared > shared_before, last, held)))
            if last:
                return

    def _run(
        self, run: messages.PackedRun, interrupt: Interrupt, visit: RunBindings | None
    ) -> tuple[Packed | OdlaError, tuple[float, ...], float]:
        key, packed_inputs, wanted, params, holding = run
        answer: Packed | OdlaError
        stream = self._stream
        began = read = time.perf_counter()
        try:
            stream.start_timing()
            runner: Runner = self._segments if key == SEGMENT else self._runners.find(key)
            inputs: DeviceTensors = self._inputs.unpack(packed_inputs)
            if runner.on_device or visit is not None:
                inputs = {name: self._bring(name, array, runner, visit) for name, array in inputs.items()}
            read = time.perf_counter()
            allocate = (
                self._runners.kept_memory.allocate if holding and holding.keep is Keep.ALL else self._outputs.lend
            )
            scope = Scope(interrupt, allocate, PrepackCache() if visit is None else visit.prepacked)
            outputs = runner.run(inputs, wanted, params, scope)
            stream.finish()
            scope.verify()
            computed = time.perf_counter()
            # A chain checks the results of each of its ops.
            if key != SEGMENT and (size := size_of(outputs)) > self._max_result_bytes:
                raise result_too_large(str(size), self._max_result_bytes)
            answer = self._pack(outputs if visit is None else visit.keep(outputs))
            on_device = stream.finish()
        except Exception as failure:
            answer = self._explain(failure)
            computed = time.perf_counter()
            on_device = computed - began
        self._outputs.take_back()
        return answer, (read - began, computed - read, time.perf_counter() - computed), on_device

    def _bring(self, name: str, array: Array, runner: Runner, visit: RunBindings | None) -> object:
        resident = visit and visit.tensor(name, array)
        if resident is None:
            return self._stream.upload(array) if runner.on_device else array
        return resident if runner.on_device else self._stream.download(resident, np.empty)

    def _pack(self, outputs: DeviceTensors) -> Packed:
        download, lend = self._stream.download, self._outputs.lend
        return self._outputs.pack({name: download(tensor, lend) for name, tensor in outputs.items()})

    def _explain(self, failure: Exception) -> OdlaError:
        failure = self._stream.to_client_error(failure)
        if isinstance(failure, FatalDeviceError):
            exit_for(failure, in_run=True)
        return to_client_error(failure)
