"""The worker process: it owns the device, loads runners and runs batches."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.diagnostics import configure_logging, explain
from tensorpier_server.models import onnx_file
from tensorpier_server.runtime import messages
from tensorpier_server.runtime.shared_memory import Packed, TensorReader, TensorWriter
from tensorpier_server.targets import Interrupt, Runner, Tensors, size_of

_PR_SET_PDEATHSIG = 1
# A batch this old had a run mispredicted as tiny. The rest go back, so that the queue can choose again.
_HAND_BACK_SECONDS = 0.005


class Worker:
    def __init__(self, control: socket.socket, lane: socket.socket, inputs: int, outputs: int) -> None:
        self._control = control
        self._control_lock = threading.Lock()
        self._orders = messages.receive_all(control)
        self._lane = lane
        self._inputs = TensorReader(inputs)
        self._outputs = TensorWriter(outputs)
        self._runners: dict[str, Runner] = {}
        self._running = (-1, Interrupt())
        self._stopped_run = -1
        self._setup: messages.Setup = next(self._orders)

    def serve(self) -> None:
        threading.Thread(target=self._obey_orders, name="control", daemon=True).start()
        self._report(self._setup)
        for batch in messages.receive_all(self._lane):
            self._run_batch(batch)

    def _run_batch(self, batch: messages.Batch) -> None:
        first_serial, runs, finished_blocks = batch
        for block in finished_blocks:
            self._outputs.release(block)
        hand_back_at = time.perf_counter() + _HAND_BACK_SECONDS
        for position, run in enumerate(runs):
            serial, interrupt = self._running = (first_serial + position, Interrupt())
            if self._stopped_run == serial:  # the order overtook the run
                interrupt.request()
            answer, timing = self._run(run, interrupt)
            last = position == len(runs) - 1 or time.perf_counter() > hand_back_at
            self._lane.sendall(messages.frame((answer, timing, last)))
            if last:
                return

    def _run(self, run: messages.PackedRun, interrupt: Interrupt) -> tuple[Packed | OdlaError, tuple[float, ...]]:
        key, packed_inputs, wanted, params = run
        answer: Packed | OdlaError
        began = time.perf_counter()
        inputs = self._inputs.unpack(packed_inputs)
        read = time.perf_counter()
        try:
            outputs = self._runner(key).run(inputs, wanted, params, interrupt)
            computed = time.perf_counter()
            answer = self._pack(outputs)
        except Exception as failure:
            computed = time.perf_counter()
            answer = explain(failure)
        return answer, (read - began, computed - read, time.perf_counter() - computed)

    def _runner(self, key: str) -> Runner:
        if key not in self._runners:
            raise Cause.UNAVAILABLE.error("the worker is still starting, or lost the model when it restarted")
        return self._runners[key]

    def _pack(self, outputs: Tensors) -> Packed:
        size = size_of(outputs)
        if size > self._setup.max_result_bytes:
            raise Cause.TOO_LARGE.error(
                f"the result is {size} bytes, over the limit of {self._setup.max_result_bytes} (max_response)"
            )
        return self._outputs.pack(outputs)

    def _obey_orders(self) -> None:
        for order in self._orders:
            match order:
                case messages.Load():
                    threading.Thread(target=self._load, args=(order,), name="load", daemon=True).start()
                case messages.Unload(key):
                    self._runners.pop(key, None)
                case messages.Stop(run):
                    self._stopped_run = run
                    serial, interrupt = self._running
                    if serial == run:
                        interrupt.request()

    def _load(self, order: messages.Load) -> None:
        try:
            self._runners[order.key], description = order.loadable.load(self._setup.device)
        except Exception as failure:
            description = explain(failure)
        self._report(messages.Loaded(order.key, description))

    def _report(self, message: object) -> None:
        with self._control_lock:
            self._control.sendall(messages.frame(message))


def main() -> None:
    parent, control, lane, inputs, outputs = map(int, sys.argv[1:])
    # The kernel ends us with the server, even in the middle of a run.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    configure_logging()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports on its use to Microsoft
    onnx_file.import_engine()
    # A load in progress must hand the GIL back to the lane promptly.
    sys.setswitchinterval(0.0005)
    Worker(socket.socket(fileno=control), socket.socket(fileno=lane), inputs, outputs).serve()


if __name__ == "__main__":
    main()
