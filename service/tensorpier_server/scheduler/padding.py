"""Unequal lengths in one run, for a model that opts in."""

from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.spec.jobs import Job, Padding
from tensorpier_server.spec.tensors import Tensors


def length_of(job: Job) -> int:
    """The length that all of the job's padded inputs share, or 0 if it cannot be padded."""
    padding = job.target.padding
    if padding is None:
        return 0
    shapes = [array.shape for name, array in job.inputs.items() if name in padding.inputs]
    lengths = {shape[1] if len(shape) > 1 else 0 for shape in shapes}
    return lengths.pop() if len(lengths) == 1 else 0


def group_shapes(job: Job, padding: Padding, length: int) -> list[object]:
    """What jobs must agree on. Lengths go by their next power of two, so padding at most doubles a job."""
    shapes = [(name, array.shape[2 if name in padding.inputs else 1 :]) for name, array in job.inputs.items()]
    return [(length - 1).bit_length(), *shapes]


def join(arrays: Sequence[Array], value: float) -> Array:
    first = arrays[0]
    shape = (sum(map(len, arrays)), max(array.shape[1] for array in arrays), *first.shape[2:])
    joined = np.full(shape, value, first.dtype)
    start = 0
    for array in arrays:
        joined[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return joined


def trim(jobs: Sequence[Job], answers: list[Tensors], padding: Padding) -> list[Tensors] | None:
    """Cut each answer back to its job's length, or give None if an output does not have the padded length."""
    lengths = [length_of(job) for job in jobs]
    longest = max(lengths)
    for length, answer in zip(lengths, answers, strict=True):
        for name in padding.outputs & answer.keys() if length else ():
            if answer[name].shape[1:2] != (longest,):
                return None
            answer[name] = answer[name][:, :length]
    return answers
