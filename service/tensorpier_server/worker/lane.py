"""The worker's end of a lane: it runs batches in order on one stream.

On an accelerator, one thread queues each batch's copies and kernels, and a second waits for them and replies. So the
next batch is on its way to the device while this one computes.
"""

import itertools
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.common.diagnostics import to_client_error
from tensorpier_server.devices.driver import Event, NumpyStream, Stream
from tensorpier_server.ipc import messages
from tensorpier_server.ipc.arena import Arena, ArenaReader
from tensorpier_server.ipc.exits import exit_for
from tensorpier_server.ipc.messages import LANES, BatchReply, RunBatch, State, pickled, unpickled
from tensorpier_server.ipc.tensors import PackedTensor, pack, unpack
from tensorpier_server.spec.device import FatalDeviceError
from tensorpier_server.spec.op_jobs import SEGMENT
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Interrupt, Runner, Scope
from tensorpier_server.spec.tensors import DeviceTensors, Tensors, result_too_large, size_of
from tensorpier_server.worker.op_segments import SegmentRunner
from tensorpier_server.worker.runners import Runners
from tensorpier_server.worker.store import RunBindings, WorkerStore

# Batches that were sent together were predicted to be tiny. After this long the rest go back to the fair queue.
HAND_BACK_SECONDS = 0.005
_ON_HOST = NumpyStream()


class OverlapClock:
    """Counts the seconds in which both lanes were busy, so that each can be billed for half of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches = [0 for _ in LANES]
        self._overlap = self._read_at = 0.0

    def read(self, lane: int, started: int) -> float:
        """As a batch starts (1) or ends (-1)."""
        with self._lock:
            now = time.perf_counter()
            if all(self._batches):
                self._overlap += now - self._read_at
            self._read_at = now
            self._batches[lane] += started
            return self._overlap


class WorkerState(NamedTuple):
    """What a worker's lanes have in common."""

    runners: Runners
    store: WorkerStore
    clock: OverlapClock
    inputs: ArenaReader
    results: Arena
    max_result_bytes: int


@dataclass(slots=True)
class _Run:
    """A batch from its launch to its reply."""

    batch: RunBatch
    scope: Scope
    bindings: RunBindings | None
    began: float
    overlap_before: float
    input_seconds: float = 0.0
    launched: float = 0.0
    events: tuple[Event, Event] | None = None
    inputs: DeviceTensors = field(default_factory=dict)  # the device may read them until the run is over
    outputs: Tensors = field(default_factory=dict)
    error: OdlaError | None = None


class WorkerLane:
    """Runs the batches that arrive on one socket. `serve` and `complete` each need a thread."""

    def __init__(self, number: int, connection: socket.socket, stream: Stream, state: WorkerState) -> None:
        self._number = number
        self._connection = connection
        self._stream = stream
        self._runners, self._store, self._clock, self._inputs, self._results, self._max_result_bytes = state
        self._segments = SegmentRunner(self._runners, stream, self._max_result_bytes)
        self._interrupts: dict[int, Interrupt] = {}  # by serial
        self._stopped_serial = -1
        self._replies: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._in_order: Callable[[Callable[[], None]], None] = self._replies.put if stream.asynchronous else call
        self._result_numbers = itertools.count()
        self._lent: dict[int, Array] = {}  # results that the server is reading

    def serve(self) -> None:
        with self._stream.current():
            for submit in messages.receive_all(self._connection, messages.decode_submit):
                for number in submit.released:
                    del self._lent[number]
                hand_back_at = time.perf_counter() + HAND_BACK_SECONDS
                for position, batch in enumerate(submit.batches):
                    if position and time.perf_counter() > hand_back_at:
                        self._in_order(partial(self._send, BatchReply(State.UNSTARTED)))
                    else:
                        self._in_order(partial(self._finish, self._launch(batch)))

    def complete(self) -> None:
        with self._stream.current():
            while True:
                self._replies.get()()

    def stop(self, serial: int) -> None:
        self._stopped_serial = serial
        if (interrupt := self._interrupts.get(serial)) is not None:
            interrupt.request()

    def _launch(self, batch: RunBatch) -> _Run:
        stream, spec = self._stream, unpickled(batch.bindings)
        interrupt = self._interrupts[batch.serial] = Interrupt()
        if self._stopped_serial == batch.serial:  # its `Stop` came first, on the control socket
            interrupt.request()
        bindings = None if spec is None else RunBindings(self._store, spec, stream, self._results)
        prepacked = PrepackCache() if bindings is None else bindings.prepacked
        scope = Scope(interrupt, self._results.empty, prepacked, emit=self._emit)
        run = _Run(batch, scope, bindings, time.perf_counter(), self._clock.read(self._number, 1))
        try:
            started = stream.record()
            runner: Runner
            if batch.key == SEGMENT:
                runner = self._segments
                runner.takes_turns = spec is None or not spec.repairs
            else:
                runner = self._runners.find(batch.key)
            run.inputs = self._gather(batch, runner, bindings)
            run.input_seconds = time.perf_counter() - run.began
            outputs = runner.run(run.inputs, batch.outputs, unpickled(batch.params), scope)
            run.launched = time.perf_counter()
            if batch.key != SEGMENT:  # a segment checks the results of each of its ops
                self._check_size(outputs)
            run.outputs = self._download(outputs if bindings is None else bindings.keep(outputs, scope))
            run.events = started, stream.record()
        except Exception as failure:
            run.error = self._explain(failure)
        return run

    def _finish(self, run: _Run) -> None:
        reply, computed = BatchReply(State.FINISHED), run.launched
        try:
            if run.events is not None:
                run.events[1].synchronize()
                ready = time.perf_counter()
                reply.device_seconds = run.events[0].elapsed_time(run.events[1]) / 1000
                run.scope.verify()
                reply.outputs = self._pack(run.outputs)
        except Exception as failure:
            run.error = self._explain(failure)
        ended, overlap = time.perf_counter(), self._clock.read(self._number, -1) - run.overlap_before
        if run.error is not None:
            reply.error, reply.device_seconds = pickled(run.error), reply.device_seconds or ended - run.began
            reply.timing = run.input_seconds, max(0.0, reply.device_seconds - run.input_seconds), 0.0
        elif self._stream.asynchronous:  # the time that it waited behind the batch before it is queueing
            reply.timing = run.input_seconds, max(0.0, reply.device_seconds - run.input_seconds), ended - ready
        else:
            reply.device_seconds = ended - run.began
            reply.timing = run.input_seconds, computed - run.began - run.input_seconds, ended - computed
        if overlap:
            reply.overlapped = True
            reply.device_seconds *= 1 - min(1.0, overlap / (ended - run.began)) / 2
        if run.bindings is not None:
            reply.bindings = pickled(run.bindings.end(succeeded=run.error is None))
        self._send(reply)
        del self._interrupts[run.batch.serial]
        self._runners.ran(run.batch.key, reply.device_seconds)

    def _gather(self, batch: RunBatch, runner: Runner, bindings: RunBindings | None) -> DeviceTensors:
        """Each input as one tensor, where the runner wants it."""
        stream, inputs = self._stream, {}
        upload = (stream if runner.on_device else _ON_HOST).upload
        for packed in zip(*batch.members, strict=True):
            name, parts = packed[0].name, [unpack(tensor, self._inputs) for tensor in packed]
            if bindings is None or (resident := bindings.tensor(name, parts[0])) is None:
                inputs[name] = upload(*parts, pad_value=batch.pad_values.get(name, 0) if batch.pad_values else 0)
            elif runner.on_device:
                inputs[name] = resident
            else:
                inputs[name] = stream.download(resident, np.empty)
                stream.record().synchronize()
        return inputs

    def _emit(self, outputs: DeviceTensors) -> None:
        self._check_size(outputs)
        # The runner goes on, and may write to its arrays again.
        own = {
            name: self._results.copy(each) if isinstance(each, np.ndarray) else each for name, each in outputs.items()
        }
        arrays = self._download(own)
        self._stream.record().synchronize()
        self._in_order(lambda: self._send(BatchReply(State.PARTIAL, self._pack(arrays))))

    def _check_size(self, outputs: DeviceTensors) -> None:
        if (size := size_of(outputs)) > self._max_result_bytes:
            raise result_too_large(str(size), self._max_result_bytes)

    def _download(self, outputs: DeviceTensors) -> Tensors:
        arrays: Tensors = {}
        try:
            for name, tensor in outputs.items():
                arrays[name] = self._stream.download(tensor, self._results.empty)
        except Exception:
            # The copies that are already queued must land before their memory can go to another batch.
            self._stream.record().synchronize()
            raise
        return arrays

    def _pack(self, outputs: Tensors) -> list[PackedTensor]:
        in_use: list[Array] = []
        packed = pack(outputs.items(), self._results, in_use)
        for array in in_use:
            self._lent[next(self._result_numbers)] = array
        return packed

    def _send(self, reply: BatchReply) -> None:
        self._connection.sendall(messages.frame(reply))

    def _explain(self, failure: Exception) -> OdlaError:
        failure = self._stream.to_client_error(failure)
        if isinstance(failure, FatalDeviceError):
            exit_for(failure, in_run=True)
        return to_client_error(failure)
