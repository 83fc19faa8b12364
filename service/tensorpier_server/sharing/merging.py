"""Joins jobs along their rows into one run, and cuts the answer apart again."""

from collections.abc import Hashable, Sequence

import numpy as np

from tensorpier_server.runtime.worker_process import Run
from tensorpier_server.sharing import costs
from tensorpier_server.targets import Job, Tensors

# Merging copies on the event loop, and large tensors gain nothing from it.
_MERGED_BYTES = 8 * 1024 * 1024


def group_of(job: Job) -> Hashable | None:
    """Equal for jobs that can share a run, and None for a job that cannot."""
    if not job.mergeable or job.size > _MERGED_BYTES:
        return None
    return job.target, *[(name, array.shape[1:]) for name, array in job.inputs.items()]


class Room:
    """What a run has left for more jobs, in rows, bytes and predicted time."""

    def __init__(self, first: Job, seconds: float) -> None:
        self._rows = first.target.merged_rows - first.rows
        self._bytes = _MERGED_BYTES - first.size
        self._seconds = seconds - costs.predict(first)

    def take(self, job: Job) -> float | None:
        """Make room for the job and return its predicted time, or None if it does not fit."""
        seconds = costs.predict(job)
        if job.rows > self._rows or job.size > self._bytes or seconds > self._seconds:
            return None
        self._rows -= job.rows
        self._bytes -= job.size
        self._seconds -= seconds
        return seconds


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
