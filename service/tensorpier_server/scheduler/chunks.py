"""Runs a large job a few rows at a time, so that others get turns in between."""

import dataclasses

import numpy as np

from tensorpier_server.scheduler import costs
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.tensors import Tensors, size_of

# Each slice costs a round trip to the worker. What is much shorter than this takes the short lane, and need not wait.
_CONTENDED_SECONDS = 0.05
# Even a lone caller's job is cut, coarsely, because anyone may arrive while it runs.
_UNCONTENDED_SECONDS = 0.5
# A job that is only a little too long runs whole, rather than leave a sliver.
_SLACK = 1.5
SHORTEST_SLICED_SECONDS = _SLACK * _CONTENDED_SECONDS


def rows_to_run(job: Job, rows: int, seconds: float, contended: bool) -> int:
    """How many of the job's last `rows`, which together take `seconds`, go into the next run."""
    limit = _CONTENDED_SECONDS if contended else _UNCONTENDED_SECONDS
    if seconds <= _SLACK * limit:
        return rows
    chosen, most = max(1, round(rows * limit / seconds)), rows * _UNCONTENDED_SECONDS / seconds
    while 2 * chosen <= most and costs.gains_from_doubling(job.target, job.size * chosen // job.rows):
        chosen *= 2
    return min(chosen, rows)


def cut(job: Job, start: int, rows: int) -> Job:
    inputs = {name: array[start : start + rows] for name, array in job.inputs.items()}
    return dataclasses.replace(job, inputs=inputs, size=job.size * rows // job.rows, rows=rows)


class Chunks:
    """The answers to the slices of one job."""

    def __init__(self) -> None:
        self.rows = 0
        self.size = 0
        self._answers: list[Tensors] = []

    def add(self, rows: int, answer: Tensors) -> bool:
        """False if the answer is not one row for each row in, shaped like the earlier ones."""
        first = self._answers[0] if self._answers else answer
        if any(array.shape != (rows, *first[name].shape[1:]) for name, array in answer.items()):
            return False
        self._answers.append(answer)
        self.rows += rows
        self.size += size_of(answer)
        return True

    def join(self) -> Tensors:
        return {name: np.concatenate([answer[name] for answer in self._answers]) for name in self._answers[0]}
