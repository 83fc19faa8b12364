"""Joins jobs along their rows into one run, and cuts the answer apart again."""

from collections.abc import Hashable, Sequence

import numpy as np

from tensorpier_server.executor.lane import Run
from tensorpier_server.scheduler import costs, padding
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.tensors import Tensors

# Merging copies on the event loop, and large tensors gain nothing from it.
_MERGED_BYTES = 8 * 1024 * 1024
# What a merged run may take, and so what it may cost a client who arrives just after it starts.
MERGED_SECONDS = 0.1
# With nobody else about, even slow requests may pair up.
_UNCONTENDED_STRETCH = 2.5


def group_of(job: Job) -> Hashable | None:
    """Equal for jobs that can share a run, and None for a job that cannot."""
    target = job.target
    if not job.by_rows or job.rows >= target.max_batch_size or job.size > _MERGED_BYTES:
        return None
    if target.padding is not None and (length := padding.length_of(job)):
        return target, *padding.group_shapes(job, target.padding, length)
    return target, *[(name, array.shape[1:]) for name, array in job.inputs.items()]


def longest_run(own_seconds: float, contended: bool) -> float:
    return MERGED_SECONDS if contended else max(MERGED_SECONDS, _UNCONTENDED_STRETCH * own_seconds)


class Room:
    """What a run has left for more jobs, in rows, bytes and predicted time."""

    def __init__(self, first: Job, seconds: float) -> None:
        self._seconds = seconds
        self._rows = first.target.max_batch_size - first.rows
        self._size = first.size

    def take(self, job: Job) -> float | None:
        """Make room for the job and return its part of the predicted time, or None if it does not fit."""
        size = self._size + job.size
        if job.rows > self._rows or size > _MERGED_BYTES:
            return None
        seconds = costs.predict(job.target, size)
        if seconds > self._seconds:
            return None
        self._rows -= job.rows
        self._size = size
        return seconds * job.size / size


def merge(jobs: Sequence[Job]) -> Run:
    first = jobs[0]
    if len(jobs) == 1:
        return Run(first.target.key, first.inputs, first.outputs, first.params, result_size=first.result_size)
    padded = first.target.padding.inputs if first.target.padding and padding.length_of(first) else {}
    inputs = {}
    for name in first.inputs:
        arrays = [job.inputs[name] for job in jobs]
        inputs[name] = padding.join(arrays, padded[name]) if name in padded else np.concatenate(arrays)
    outputs = tuple(dict.fromkeys(name for job in jobs for name in job.outputs))
    return Run(first.target.key, inputs, outputs, first.params)


def split(jobs: Sequence[Job], outputs: Tensors) -> list[Tensors] | None:
    """Each job's own rows of the outputs that it named, or None if the outputs are not one row for each row in."""
    rows = (sum([job.rows for job in jobs]),)
    if any(array.shape[:1] != rows for array in outputs.values()):
        return None
    answers = []
    start = 0
    for job in jobs:
        end = start + job.rows
        answers.append({name: outputs[name][start:end] for name in job.outputs})
        start = end
    padded = jobs[0].target.padding
    return answers if padded is None else padding.trim(jobs, answers, padded)
