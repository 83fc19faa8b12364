"""Dynamic batching and chunking: which jobs may share a batch, how large it may grow, and how its outputs are divided.

No tensor is copied here. A lane joins a batch's inputs, and each job gets views of its outputs.
"""

import asyncio
import itertools
from collections.abc import Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from tensorpier_server.executor.lane import BatchCall
from tensorpier_server.executor.staging import in_turns
from tensorpier_server.ipc import strings
from tensorpier_server.ipc.arena import COPIED_ON_LOOP_BYTES
from tensorpier_server.scheduler.costs import CostModel
from tensorpier_server.spec.jobs import LENGTH, Job
from tensorpier_server.spec.tensors import Tensors, row_shapes_of, size_of

# What a batch may take, and so what it may cost a client who arrives just after it starts.
BATCH_SECONDS = 0.1
# With nobody else about, even slow requests may pair up.
_UNCONTENDED_STRETCH = 2.5
# Each of its members' inputs and outputs costs the event loop up to a microsecond, all at once.
_MOST_TENSORS = 8192
# Each chunk costs a round trip to the worker. What is much shorter than this takes the short lane, and need not wait.
_CONTENDED_CHUNK_SECONDS = 0.05
# Even a lone caller's job is cut, coarsely, because anyone may arrive while it runs.
_UNCONTENDED_CHUNK_SECONDS = 0.5
# A job that is only a little too long runs whole, rather than leave a sliver.
_CHUNK_SLACK = 1.5
SHORTEST_CHUNKED_SECONDS = _CHUNK_SLACK * _CONTENDED_CHUNK_SECONDS


def group_of(job: Job, any_length: bool) -> Hashable | None:
    """Equal for jobs that can share a batch, and None for a job that cannot.

    Padded jobs go by the next power of two of their length, unless `any_length` leaves that to `BatchBudget`.
    """
    target = job.target
    if not job.by_rows or job.rows >= target.max_batch_size:
        return None
    if target.padding is None or not (length := job.length):
        return target, job.row_shapes or row_shapes_of(job.inputs)
    shapes = [(name, array.shape[2 if name in target.padding.inputs else 1 :]) for name, array in job.inputs.items()]
    return target, None if any_length else _length_class(length), *shapes


def time_for_a_batch(costs: CostModel, own_seconds: float, contended: bool) -> float:
    """A batch that is mostly its fixed part gains too much from growing to be held to the usual time."""
    return max(BATCH_SECONDS, 2 * costs.fixed_seconds, 0.0 if contended else _UNCONTENDED_STRETCH * own_seconds)


class BatchBudget:
    """What a batch has left for more jobs, in rows, in bytes and in predicted device time."""

    def __init__(self, first: Job, costs: CostModel, seconds: float, may_explore: bool) -> None:
        """With `may_explore`, a size that has not been measured lately is tried if half of it fits."""
        self._costs = costs
        self._seconds = seconds
        self._size_limit = costs.size_limit
        self._half_seconds = max(seconds, min(costs.predict(first.size), _UNCONTENDED_CHUNK_SECONDS)) * may_explore
        self._jobs_left = _MOST_TENSORS // (len(first.inputs) + len(first.outputs) or 1) - 1
        self._rows_left = first.target.max_batch_size - first.rows
        self._length = self._first_length = first.length
        self._size = self._unpadded_size = first.size
        self._fitting_size = 0  # any batch up to this is known to fit, at about this time for each byte
        self._rate = 0.0

    def is_worth_padding(self, job: Job) -> bool:
        """Lengths far apart share a batch only while all its padding costs less than another batch's fixed part."""
        if not self._length or _length_class(length := job.length) == _length_class(self._first_length):
            return True
        padded, predict = self._padded_size_with(job, length), self._costs.predict
        return predict(padded) - predict(self._unpadded_size + job.size) < self._costs.fixed_seconds

    def take(self, job: Job) -> float | None:
        """Make room for the job and return its part of the predicted time, or None if it does not fit."""
        if job.rows > self._rows_left or self._jobs_left <= 0:
            return None
        length = self._length and job.length
        size = self._size + job.size if length == self._length else self._padded_size_with(job, length)
        if size > self._fitting_size and not self._fits(size):
            return None
        self._rows_left -= job.rows
        self._jobs_left -= 1
        self._size = size
        self._unpadded_size += job.size
        if length > self._length:
            self._length = length
        return self._rate * size * job.size / self._unpadded_size

    def _fits(self, size: int) -> bool:
        """If twice the size would fit as well, the next jobs need no prediction each."""
        costs = self._costs
        if 2 * size <= self._size_limit and (seconds := costs.predict(2 * size)) <= self._seconds:
            self._fitting_size, self._rate = 2 * size, seconds / (2 * size)
            return True
        seconds = costs.predict(size)
        if size > self._size_limit or (
            seconds > self._seconds and not (costs.is_untried(size) and costs.predict(size // 2) <= self._half_seconds)
        ):
            return False
        self._rate = seconds / size
        return True

    def _padded_size_with(self, job: Job, length: int) -> int:
        longest = max(length, self._length)
        return self._size * longest // self._length + job.size * longest // length


def call_for(jobs: Sequence[Job]) -> tuple[BatchCall, int, Hashable]:
    """What to ask of the worker, the bytes of its inputs once they are padded, and a key for their shapes."""
    first, target = jobs[0], jobs[0].target
    call = BatchCall(target.key, [job.inputs for job in jobs], first.outputs, first.params)
    size, rows, padding = first.size, first.rows, target.padding
    if len(jobs) > 1:
        call.outputs = tuple(dict.fromkeys(itertools.chain(*dict.fromkeys([job.outputs for job in jobs]))))
        size, rows = sum([job.size for job in jobs]), sum([job.rows for job in jobs])
    if padding is not None and first.by_rows and first.length:
        longest, call.pad_values = max(lengths := [job.length for job in jobs]), padding.inputs
        size = sum([job.size * longest // length for job, length in zip(jobs, lengths, strict=True)])
        shape: Hashable = target.key, rows, _length_class(longest)
    else:
        shape = target.key, rows, first.row_shapes or row_shapes_of(first.inputs, first.by_rows)
    call.tensor_bytes = size + first.result_size
    return call, size, shape


def split(jobs: Sequence[Job], outputs: Tensors) -> list[Tensors] | None:
    """Each job's own rows and length of the outputs that it named, or None if the outputs lack the batch's."""
    if len(jobs) == 1:
        return [outputs]
    rows, padding = (sum([job.rows for job in jobs]),), jobs[0].target.padding
    if any(array.shape[:1] != rows for array in outputs.values()):
        return None
    parts: list[Tensors] = [{} for _ in jobs]
    start = 0
    for job, part in zip(jobs, parts, strict=True):
        end = start + job.rows
        for name in job.outputs:
            if name in outputs:
                part[name] = outputs[name][start:end]
        start = end
    if padding is None or len(lengths := {job.length for job in jobs}) == 1:
        return parts
    for name, array in outputs.items():
        if not padding.fits(name, array.shape, max(lengths)):
            return None
        for job, part in zip(jobs, parts, strict=True) if LENGTH in padding.outputs[name] else ():
            if name in part:
                part[name] = part[name][padding.trim(name, job.length)]
    return parts


def _length_class(length: int) -> int:
    return (length - 1).bit_length()


def rows_of_a_chunk(job: Job, costs: CostModel, rows: int, seconds: float, contended: bool) -> int:
    """How many of the job's last `rows`, which together take `seconds`, go into its next chunk."""
    limit = _CONTENDED_CHUNK_SECONDS if contended else _UNCONTENDED_CHUNK_SECONDS
    if seconds <= _CHUNK_SLACK * limit:
        return rows
    chosen, most = max(1, round(rows * limit / seconds)), rows * _UNCONTENDED_CHUNK_SECONDS / seconds
    while 2 * chosen <= most and costs.gains_from_doubling(job.size * chosen // job.rows):
        chosen *= 2
    size = job.size * chosen // job.rows
    if 2 * chosen <= min(most, rows - 1) and costs.has_run(size) and not costs.has_run(2 * size):
        chosen *= 2  # one step beyond what is known, and never the whole job
    return min(chosen, rows)


def cut(job: Job, start: int, rows: int) -> Job:
    inputs = {name: array[start : start + rows] for name, array in job.inputs.items()}
    return replace(job, inputs=inputs, size=size_of(inputs), rows=rows)


class Chunks:
    """The outputs so far of a large job that runs a few rows at a time, so that others get turns in between."""

    def __init__(self) -> None:
        self.rows = 0
        self.size = 0
        self._outputs: list[Tensors] = []

    def add(self, rows: int, outputs: Tensors) -> bool:
        """False if the outputs are not one row for each row in, shaped like the earlier ones."""
        first = self._outputs[0] if self._outputs else outputs
        if any(array.shape != (rows, *first[name].shape[1:]) for name, array in outputs.items()):
            return False
        self._outputs.append(outputs)
        self.rows += rows
        self.size += size_of(outputs)
        return True

    async def join(self) -> Tensors:
        joined: Tensors = {}
        for name in self._outputs[0]:
            parts = [outputs[name] for outputs in self._outputs]
            if parts[0].dtype.hasobject:
                joined[name] = await in_turns(strings.join(parts))
            elif self.size < COPIED_ON_LOOP_BYTES:
                joined[name] = np.concatenate(parts)
            else:
                joined[name] = await asyncio.to_thread(np.concatenate, parts)
        return joined
