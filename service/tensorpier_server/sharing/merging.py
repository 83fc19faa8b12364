"""Joins jobs along their rows into one run, and cuts the answer apart again."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorpier_server.runtime.worker_process import Run
from tensorpier_server.sharing import costs
from tensorpier_server.targets import Job, Tensors

# Merging copies on the event loop, and large tensors gain nothing from it.
_MERGED_BYTES = 8 * 1024 * 1024
# What a merged run may take, and so what it may cost a client who arrives just after it starts.
_MERGED_SECONDS = 0.1
# With nobody else about, even slow requests may pair up.
_UNCONTENDED_STRETCH = 2.5
_GATHERING_SHARE = 0.2
_SHORTEST_TIMER_SECONDS = 0.001


def group_of(job: Job) -> Hashable | None:
    """Equal for jobs that can share a run, and None for a job that cannot."""
    if not job.mergeable or job.size > _MERGED_BYTES:
        return None
    return job.target, *[(name, array.shape[1:]) for name, array in job.inputs.items()]


class Room:
    """What a run has left for more jobs, in rows, bytes and predicted time."""

    def __init__(self, first: Job, contended: bool) -> None:
        own_seconds = costs.predict(first)
        self.seconds = _MERGED_SECONDS if contended else max(_MERGED_SECONDS, _UNCONTENDED_STRETCH * own_seconds)
        self._rows = first.target.merged_rows - first.rows
        self._bytes = _MERGED_BYTES - first.size
        self._seconds_left = self.seconds - own_seconds

    def take(self, job: Job) -> float | None:
        """Make room for the job and return its predicted time, or None if it does not fit."""
        seconds = costs.predict(job)
        if job.rows > self._rows or job.size > self._bytes or seconds > self._seconds_left:
            return None
        self._rows -= job.rows
        self._bytes -= job.size
        self._seconds_left -= seconds
        return seconds


class Gathering(NamedTuple):
    """A pause in which the callers of one run can join the next. It ends once this many jobs of the group wait."""

    group: Hashable
    jobs: int
    until: float


def gathering_after(answered: Sequence[Job], seconds: float, waiting: int, now: float) -> Gathering | None:
    """Callers that send again at once would otherwise split for good into two half-sized runs that take turns."""
    pause = _GATHERING_SHARE * min(seconds, _MERGED_SECONDS)
    if pause < _SHORTEST_TIMER_SECONDS or (group := group_of(answered[0])) is None:
        return None
    fitting = min(answered[0].target.merged_rows // answered[0].rows, int(_MERGED_SECONDS * len(answered) / seconds))
    return Gathering(group, min(len(answered) + waiting, fitting), now + pause)


def merge(jobs: Sequence[Job]) -> Run:
    first = jobs[0]
    if len(jobs) == 1:
        return Run(first.target.key, first.inputs, first.outputs, first.params)
    inputs = {name: np.concatenate([job.inputs[name] for job in jobs]) for name in first.inputs}
    outputs = tuple(dict.fromkeys(name for job in jobs for name in job.outputs))
    return Run(first.target.key, inputs, outputs, first.params)


def split(jobs: Sequence[Job], outputs: Tensors) -> list[Tensors] | None:
    """Each job's own rows of the outputs that it named, or None if the outputs are not one row for each row in."""
    if len(jobs) == 1:
        return [outputs]
    rows = (sum([job.rows for job in jobs]),)
    if any(array.shape[:1] != rows for array in outputs.values()):
        return None
    answers = []
    start = 0
    for job in jobs:
        end = start + job.rows
        answers.append({name: outputs[name][start:end] for name in job.outputs})
        start = end
    return answers
