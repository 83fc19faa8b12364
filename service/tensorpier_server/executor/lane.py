"""The server's end of a lane: a socket and a thread of the worker that run one batch at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.ipc import messages
from tensorpier_server.ipc.bindings import BindingReport, BindingSpec
from tensorpier_server.ipc.shared_memory import Block, TensorReader, TensorWriter
from tensorpier_server.spec.jobs import Timing
from tensorpier_server.spec.tensors import Tensors


class Run(NamedTuple):
    key: str
    inputs: Tensors
    outputs: tuple[str, ...]
    params: object
    holding: BindingSpec | None = None
    result_size: int = 0


class BatchResult(NamedTuple):
    answer: Tensors | OdlaError
    timing: Timing
    device_seconds: float  # its time, less half of what it shared with a run in the other lane
    overlapped: bool
    last: bool  # the rest of the batch, if any, is handed back without being started
    held: BindingReport | None = None


class Lane:
    _on_outcome: Callable[[BatchResult], None]

    def __init__(self, number: int, control: messages.Channel, inputs: int, outputs: int) -> None:
        self.channel = messages.Channel(self._unpack)
        self.running: int | None = None  # the serial number of the run in progress
        self.tensor_bytes = 0  # the latest batch's inputs, and its results where their size is known
        self._number = number
        self._control = control
        self._inputs = TensorWriter(inputs)
        self._outputs = TensorReader(outputs)
        self.serial = 0  # of the run that is to answer next
        self._input_blocks: list[Block] = []
        self._finished_blocks: deque[Block] = deque()

    def run(self, runs: Sequence[Run], on_outcome: Callable[[BatchResult], None]) -> None:
        """Start a batch. `on_outcome` is called as each run ends, in order, unless the process dies."""
        packed_runs: list[messages.PackedRun] = []
        self.tensor_bytes = 0
        for key, inputs, outputs, params, holding, result_size in runs:
            packed = self._inputs.pack(inputs)
            packed_runs.append((key, packed, outputs, params, holding))
            self.tensor_bytes += result_size
            for array in inputs.values():
                self.tensor_bytes += array.nbytes
            self._input_blocks += packed[1]
        self._on_outcome = on_outcome
        self.running = self.serial
        self._send(packed_runs)

    def interrupt(self) -> None:
        """Stop the run that is to answer next."""
        self._control.send(messages.Stop(self._number, self.serial))

    def return_blocks(self) -> None:
        """Result blocks go back with the next batch, which on an idle lane may be long in coming."""
        if self._finished_blocks and self.running is None:
            self._send([])

    def _send(self, runs: list[messages.PackedRun]) -> None:
        finished = []
        while self._finished_blocks:
            finished.append(self._finished_blocks.popleft())
        self.channel.send((self.serial, runs, finished))

    def _unpack(self, packed: messages.PackedOutcome) -> None:
        result, timing, device_seconds, overlapped, last, held = packed
        self.serial += 1
        self.running = None if last else self.serial
        while last and self._input_blocks:
            self._inputs.release(self._input_blocks.pop())
        answer = result if isinstance(result, OdlaError) else self._outputs.unpack(result, self._finished_blocks.append)
        self._on_outcome(BatchResult(answer, Timing(*timing), device_seconds, overlapped, last, held))
