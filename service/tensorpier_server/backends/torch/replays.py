"""Decides which shapes of a program are recorded as a CUDA graph, and replays those."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch

Compute: TypeAlias = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]

# Eager runs before a shape is recorded. They also warm up the libraries, which cannot start during a capture.
RECURRENCES = 3
MOST_GRAPHS = 16
_MOST_SHAPES = 1024
# A launch from Python takes some 10 µs. A run that takes far longer for each node is waiting for the device.
_LAUNCH_BOUND_SECONDS_PER_NODE = 50e-6
_LEAST_SPEED_UP = 1.1
_TRIAL_REPLAYS = 3

_capturing = threading.Lock()  # torch allows one capture at a time in a process

log = logging.getLogger(__name__)


class Recording(NamedTuple):
    replay: Callable[[], None]
    outputs: list[torch.Tensor]  # which each replay overwrites
    size: int


class Recorder(Protocol):
    def record(self, compute: Compute, inputs: Sequence[torch.Tensor]) -> Recording: ...

    def wait(self) -> None:
        """For this thread's work on the device."""


class CudaRecorder:
    def record(self, compute: Compute, inputs: Sequence[torch.Tensor]) -> Recording:
        # Not `torch.cuda.graph`, which waits for the whole device, and so for the other lane.
        graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            outputs = compute(inputs)
        finally:
            graph.capture_end()
        return Recording(graph.replay, outputs, max(0, torch.cuda.memory_reserved() - reserved))

    def wait(self) -> None:
        torch.cuda.current_stream().synchronize()


class _Graph(NamedTuple):
    inputs: list[torch.Tensor]
    recording: Recording

    @property
    def size(self) -> int:
        return self.recording.size + sum(tensor.nbytes for tensor in self.inputs)

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.recording.replay()
        return [output.clone() for output in self.recording.outputs]


class Replays:
    """Each lane has graphs of its own: one holds its buffers, and the cuBLAS workspace of the stream that it saw."""

    def __init__(
        self, recorder: Recorder, nodes: int, room: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._recorder = recorder
        self._launch_bound_seconds = nodes * _LAUNCH_BOUND_SECONDS_PER_NODE
        self._room = room
        self._clock = clock
        self._graphs: dict[Hashable, _Graph] = {}
        self._eager_seconds: dict[Hashable, list[float]] = {}  # a full list means that the shape was judged
        self._failed = False

    def run(self, eager: Compute, recordable: Compute, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`recordable` does what `eager` does, but never stops or waits."""
        key = (threading.get_ident(), *(tensor.shape for tensor in inputs))
        if (graph := self._graphs.get(key)) is not None:
            return graph.run(inputs)
        if len(self._eager_seconds) >= _MOST_SHAPES:
            self._eager_seconds = {}
        seconds = self._eager_seconds.setdefault(key, [])
        if self._failed or len(seconds) >= RECURRENCES or len(self._graphs) >= MOST_GRAPHS:
            return eager(inputs)
        taken, outputs = self._timed(eager, inputs)
        seconds.append(taken)
        if len(seconds) == RECURRENCES and min(seconds) < self._launch_bound_seconds:
            if _capturing.acquire(blocking=False):
                try:
                    self._capture(key, recordable, inputs, min(seconds))
                finally:
                    _capturing.release()
            else:
                seconds.pop()
        return outputs

    def drop(self) -> None:
        """Called on any thread. A graph that is running lives until its run is over."""
        dropped, self._graphs = self._graphs, {}
        for key in list(dropped):
            self._eager_seconds.pop(key, None)

    def _capture(self, key: Hashable, compute: Compute, inputs: Sequence[torch.Tensor], eager_seconds: float) -> None:
        room = self._room - sum(graph.size for graph in list(self._graphs.values()))
        if len(self._graphs) >= MOST_GRAPHS or sum(tensor.nbytes for tensor in inputs) > room:
            return
        try:
            own = [tensor.clone() for tensor in inputs]
            graph = _Graph(own, self._recorder.record(compute, own))
            seconds = min(self._timed(graph.run, inputs)[0] for _ in range(_TRIAL_REPLAYS))
        except RuntimeError as failure:
            # The request has its answer. If the device is poisoned, the lane finds out when it next waits for it.
            self._failed = not isinstance(failure, torch.OutOfMemoryError)
            log.warning("a CUDA graph could not be captured, so the model runs without: %r", str(failure))
            return
        if graph.size <= room and seconds * _LEAST_SPEED_UP <= eager_seconds:
            self._graphs[key] = graph
            shapes, milliseconds = [list(tensor.shape) for tensor in inputs], (1e3 * seconds, 1e3 * eager_seconds)
            log.info("a CUDA graph runs inputs of %s in %.2f ms, against %.2f ms", shapes, *milliseconds)

    def _timed(self, compute: Compute, inputs: Sequence[torch.Tensor]) -> tuple[float, list[torch.Tensor]]:
        self._recorder.wait()
        began = self._clock()
        outputs = compute(inputs)
        self._recorder.wait()
        return self._clock() - began, outputs
