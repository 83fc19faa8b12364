"""One model's CUDA graphs, by bucket. A backend supplies only a `Recorder`.

A lane never captures. It counts the batches that had no graph and runs them plainly; once a bucket recurs, the
background thread captures it, checks it against the plain run, and only then lets it serve.
"""

import logging
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from tensorpier_server.backends import background, device_runs, self_check
from tensorpier_server.backends.buckets import Bucket, Buckets, InputShapes
from tensorpier_server.backends.device_runs import INDEX_FLAGS, DeviceRun
from tensorpier_server.devices.capture_mode import between_captures, capture_lock
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import CrowdedOutError, Device
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.shape_rules import Shapes
from tensorpier_server.spec.tensors import Tensors

RECURRENCES = 3  # the batches that ask for a bucket before it is captured
MOST_GRAPHS = 160
MOST_FAILURES = 3
# A model that can hold no more graphs starts afresh once most of them have been unused for this long.
STALE_SECONDS = 60.0
_MEMORY_SHARE = 1 / 2  # of run_memory, for one model's graphs
# Only this part of it is for buckets larger than all before them. Smaller ones mostly reuse their memory, and gain the
# most from a graph, so a burst of large batches must not shut them out.
_GROWING_PART = 1 / 2
_SCARCE_MEMORY = 1 / 10  # of the device's, free
_MOST_SHAPES = 4096
# Until its own bucket is ready, a batch may use one with up to this many times its elements.
_LOOSEST_FIT = 2

_Result = TypeVar("_Result")

_models: "weakref.WeakSet[BucketGraphs]" = weakref.WeakSet()
_models_lock = threading.Lock()

log = logging.getLogger(__name__)


class Recording(NamedTuple):
    """One captured graph."""

    replay: Callable[[], object]  # queues it, in order with the calling thread's current stream
    outputs: Mapping[str, torch.Tensor]  # which any replay of the same recorder's graphs may overwrite
    size: int  # the bytes of device memory that it added


class Recorder(Protocol):
    """Captures graphs of one model. They never run at once, so they may share memory, and they are dropped together."""

    records_alone: bool  # none of its graphs may be replayed while it records another

    def record(self, inputs: Mapping[str, torch.Tensor]) -> Recording:
        """Warms up and captures a run on these very tensors, on the background thread and under `capture_lock`."""


@dataclass(slots=True)
class _Graph:
    bucket: Bucket
    inputs: dict[str, torch.Tensor]
    recording: Recording
    used_at: float


class _Pool:
    """A recorder and its graphs, whose replays it keeps in order across the lanes' streams."""

    def __init__(self, device: torch.device) -> None:
        self.recorder: Recorder | None = None
        self.graphs: dict[Bucket, _Graph] = {}  # replaced and never changed, since lanes read it
        self.asked: Counter[Bucket] = Counter()
        self.refused: set[Bucket] = set()
        self.size = self.captures = self.failures = self.most_elements = 0
        self.paused = False
        self.lock = threading.Lock()
        self.replayed: Any = torch.get_device_module(device.type).Event()

    def record(self, recorder: Recorder, inputs: Mapping[str, torch.Tensor]) -> Recording:
        with capture_lock:
            with self.lock:
                self.paused = recorder.records_alone
            try:
                if self.paused:
                    self.replayed.synchronize()
                return recorder.record(inputs)
            finally:
                with self.lock:
                    if self.paused:
                        self.replayed.record()
                    self.paused = False

    def __del__(self) -> None:
        # A queued replay still uses the graphs' tensors, whose memory goes to other work once they are freed.
        self.replayed.synchronize()


class BucketGraphs:
    """Serves a model's batches from CUDA graphs where it can. Any number of lanes may call it at once."""

    def __init__(
        self,
        description: Description,
        options: ModelOptions,
        device: Device,
        new_recorder: Callable[[], Recorder],
        plain: DeviceRun,
        tolerance: float,
        probe: Callable[[Shapes, int], Tensors] | None = None,
    ) -> None:
        """`plain` is the run without a graph. Both callables run on the background thread, on a stream of its own.

        Neither should refer to the object that holds this one: the cycle would keep an unloaded model's memory.
        `probe` draws inputs from shapes and a seed, for a model that would not take those of the self-check.
        """
        self._label = options.label
        self._signature = description.signature
        self._buckets = Buckets(description, options)
        self._candidates = lru_cache(_MOST_SHAPES)(self._buckets.candidates)
        self._device = torch.device(str(device.torch_device))
        self._room = int(_MEMORY_SHARE * device.run_memory)
        self._new_recorder = new_recorder
        self._plain = plain
        self._tolerance = tolerance
        self._draw = probe or partial(self_check.probe, description.signature)
        self._pool = _Pool(self._device)
        device_runs.background_stream(self._device)
        with _models_lock:
            _models.add(self)

    def run(self, inputs: Mapping[str, torch.Tensor], outputs: tuple[str, ...]) -> dict[str, torch.Tensor] | None:
        """Queues a replay and returns fresh tensors, `INDEX_FLAGS` among them. None if the caller must run plainly."""
        pool = self._pool
        shapes = tuple([tuple(inputs[name].shape) for name in self._buckets.names])
        bucket = next((each for each in self._candidates(shapes) if each not in pool.refused), None)
        if bucket is None or not all(map(all, shapes)):
            return None
        graph = pool.graphs.get(bucket)
        if graph is None:
            self._ask_for(pool, bucket)
            graph = self._nearest(pool, shapes)
        if graph is None:
            return None
        with pool.lock:
            return None if pool.paused else self._replay(pool, graph, outputs, inputs)

    def trim(self) -> None:
        """Graphs are slow to make, so an idle model keeps them unless the device is short of memory."""
        if self._pool.graphs and _memory_is_scarce(self._device):
            self.release()

    def release(self) -> bool:
        """Drops the graphs, and says whether there were any. Buckets that recur are captured again."""
        dropped, self._pool = self._pool, _Pool(self._device)
        return dropped.captures > 0

    def _ask_for(self, pool: _Pool, bucket: Bucket) -> None:
        if pool.failures >= MOST_FAILURES:
            return
        if self._is_full(pool, bucket):
            stale_before = time.monotonic() - STALE_SECONDS
            if 2 * sum(graph.used_at < stale_before for graph in pool.graphs.values()) > len(pool.graphs):
                background.submit(partial(_release_if_loaded, weakref.ref(self), weakref.ref(pool)))
            return
        if len(pool.asked) >= _MOST_SHAPES:
            pool.asked = Counter()
        pool.asked[bucket] += 1
        if pool.asked[bucket] == RECURRENCES:
            background.submit(partial(_prepare_if_loaded, weakref.ref(self), bucket))

    def _is_full(self, pool: _Pool, bucket: Bucket) -> bool:
        room = self._room * (_GROWING_PART if _elements(bucket.shapes) > pool.most_elements else 1)
        return pool.captures >= MOST_GRAPHS or pool.size >= room or len(pool.refused) >= _MOST_SHAPES

    def _nearest(self, pool: _Pool, shapes: InputShapes) -> _Graph | None:
        most = _LOOSEST_FIT * _elements(shapes)
        near = [each for each in pool.graphs if _elements(each.shapes) <= most and self._buckets.fits(shapes, each)]
        return pool.graphs[min(near, key=lambda each: _elements(each.shapes))] if near else None

    def _replay(
        self, pool: _Pool, graph: _Graph, outputs: tuple[str, ...], inputs: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The caller holds the pool's lock."""
        bucket, padding, made = graph.bucket, self._buckets.padding, graph.recording.outputs
        rows = length = None
        graph.used_at = time.monotonic()
        with torch.inference_mode():
            pool.replayed.wait()
            try:
                for name, static in graph.inputs.items():
                    given = inputs[name]
                    if bucket.pads_rows:
                        rows = given.shape[0]
                    if bucket.pads_length and name in padding.inputs:
                        length = given.shape[1]
                    _fill(static, given, padding.inputs.get(name, 0))
                graph.recording.replay()
                results = {INDEX_FLAGS: made[INDEX_FLAGS].clone()} if INDEX_FLAGS in made else {}
                for name in outputs:
                    result = made[name] if rows is None else made[name][:rows]
                    if length is not None:
                        result = result[padding.trim(name, length)]
                    results[name] = result.clone(memory_format=torch.contiguous_format)
            finally:
                pool.replayed.record()
        return results

    def _prepare(self, bucket: Bucket) -> None:
        pool, shapes = self._pool, [list(shape) for shape in bucket.shapes]
        if bucket in pool.graphs or bucket in pool.refused or pool.failures >= MOST_FAILURES:
            return
        if self._is_full(pool, bucket):
            return
        captures = pool.captures
        try:
            with device_runs.on_background_stream(self._device):
                graph = self._capture(pool, bucket)
                self._check(pool, graph)
        except Exception as failure:
            pool.refused.add(bucket)
            # A bucket that is too large, or that padding spoils, says nothing about the model's other buckets.
            padding_failed = bucket.pads and isinstance(failure, self_check.Mismatch | IndexError)
            too_large = isinstance(failure, MemoryError) or _is_out_of_memory(failure)
            pool.failures += pool.captures > captures and not padding_failed and not too_large
            log.warning("%s has no CUDA graph for inputs of %s: %r", self._label, shapes, str(failure))
        else:
            pool.most_elements = max(pool.most_elements, _elements(bucket.shapes))
            pool.graphs = {**pool.graphs, bucket: graph}
            log.info("%s: a CUDA graph runs inputs of %s", self._label, shapes)

    def _capture(self, pool: _Pool, bucket: Bucket) -> _Graph:
        specs = self._signature.inputs.values()
        size = sum(
            math.prod(shape) * spec.element.dtype.itemsize for shape, spec in zip(bucket.shapes, specs, strict=True)
        )
        if pool.size + size > self._room:
            raise MemoryError(f"the model's graphs may take {self._room} bytes")
        drawn = self._probe(bucket.shapes, 2)
        inputs = {name: device_runs.to_torch(array).to(self._device) for name, array in drawn.items()}
        if bucket.pads_length:
            # Padding must never be what takes a valid request beyond a table of positions.
            for name, value in self._buckets.padding.inputs.items():
                inputs[name][:, 1:] = value
        device_runs.require_in_range(self._plain(inputs))
        pool.captures += 1
        if pool.recorder is None:
            pool.recorder = self._new_recorder()
        recording = pool.record(pool.recorder, inputs)
        pool.size += size + recording.size
        if pool.size > self._room:
            if not pool.graphs:  # nothing is lost by giving the memory back
                pool.recorder, pool.size = None, 0
            raise MemoryError(f"the model's graphs may take {self._room} bytes")
        return _Graph(bucket, inputs, recording, time.monotonic())

    def _check(self, pool: _Pool, graph: _Graph) -> None:
        """On other inputs than it was captured with: two that fill the bucket, and one that needs padding."""
        full = graph.bucket.shapes
        probes = [self._probe(full, 0), self._probe(full, 1), self._probe(self._buckets.smaller(graph.bucket), 4)]

        def replay(inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            with pool.lock:
                return self._replay(pool, graph, tuple(self._signature.outputs), inputs)

        fast, plain = (device_runs.from_host(run, self._device) for run in (replay, self._plain))
        self_check.check(fast, plain, probes, self._tolerance)

    def _probe(self, shapes: InputShapes, seed: int) -> dict[str, Any]:
        return self._draw(dict(zip(self._buckets.names, shapes, strict=True)), seed)


def make_room(device: Device) -> bool:
    """For a device that is out of memory: frees what torch has cached, and every model's graphs if that is too little.

    Says whether graphs went. A run that failed with `run_memory` to spare asked for too much, and costs nobody theirs.
    """
    place = torch.device(device.torch_device or "cpu")
    _empty_cache(place)
    if free_bytes(place) >= device.run_memory:
        return False
    with _models_lock:
        models = list(_models)
    released = sum(model.release() for model in models) > 0
    _empty_cache(place)
    return released


def with_room(device: Device, work: Callable[..., _Result], *arguments: object) -> _Result:
    """Does the work, and once more if it ran out of device memory that graphs held. It must be safe to repeat."""
    try:
        return work(*arguments)
    except Exception as failure:
        if not _is_out_of_memory(failure) or not make_room(device):
            raise
    return work(*arguments)


def free_bytes(device: torch.device) -> int:
    """0 where that is not known."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _is_out_of_memory(failure: Exception) -> bool:
    return isinstance(device_fault(failure) or failure, CrowdedOutError)


def _empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        with between_captures():
            torch.get_device_module(device.type).empty_cache()


def _prepare_if_loaded(model: "weakref.ref[BucketGraphs]", bucket: Bucket) -> None:
    if (graphs := model()) is not None:
        graphs._prepare(bucket)


def _release_if_loaded(model: "weakref.ref[BucketGraphs]", pool: "weakref.ref[_Pool]") -> None:
    if (graphs := model()) is not None and graphs._pool is pool():
        graphs.release()


def _fill(static: torch.Tensor, given: torch.Tensor, pad_value: float) -> None:
    """Spare rows repeat the first. Zeros may be invalid, and an earlier batch's rows may hold a bad index."""
    if static.shape == given.shape:
        static.copy_(given)
        return
    rows = given.shape[0]
    if static.shape[1:] != given.shape[1:]:
        static = static.fill_(pad_value)[:, : given.shape[1]]
    static[:rows].copy_(given)
    if rows < static.shape[0]:
        static[rows:].copy_(given[:1])


def _elements(shapes: InputShapes) -> int:
    return sum(map(math.prod, shapes))


def _memory_is_scarce(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return free < _SCARCE_MEMORY * total
