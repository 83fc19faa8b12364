"""Inputs for the ranking ops, and what a stable sort makes of them."""

import ml_dtypes
import numpy as np

TYPES = [np.float32] * 6 + [np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.int32, np.int64, np.uint64]
TYING = [0.0, -0.0, 1.0, -1.0, 0.5, np.inf, -np.inf, 1e-45, -1e-45]


def drawn(rng, shortest=0):
    """A tensor, and an axis of it that may be long."""
    shape = rng.choice([0, 1, 1, 2, 2, 3, 3, 3, 5], rng.integers(1, 4))
    axis = int(rng.integers(-len(shape), len(shape)))
    shape[axis] = rng.integers(shortest, rng.choice([8, 70, 400, 3000]))
    return values(rng, tuple(shape), TYPES[rng.integers(len(TYPES))]), axis


def values(rng, shape, dtype):
    if np.dtype(dtype).kind in "iu":
        limits, span = np.iinfo(dtype), rng.choice([3, 100])
        lowest = [limits.min, 0, limits.max - int(span)][rng.integers(3)]
        highest = limits.max if rng.random() < 0.3 else lowest + int(span)
        return rng.integers(lowest, highest, shape, dtype, endpoint=True)
    normal = rng.standard_normal(shape)
    ways = [
        normal,
        np.round(normal * 4),
        rng.choice(TYING, shape),
        np.sort(normal),
        1 + normal * 1e-7,
        np.where(normal > 2.2, normal, 0),
        np.where(normal > rng.choice([-2, 2]), normal, rng.choice([np.nan, np.inf, -np.inf])),
    ]
    return ways[rng.integers(len(ways))].astype(dtype)


def drawn_k(rng, length):
    """From 1 to the length, and often small."""
    return int(rng.integers(1, max(length // rng.choice([1, 6, 40]), 1), endpoint=True))


def ranking(x, axis, descending):
    if x.dtype.kind in "iu":
        return np.argsort(~x if descending else x, axis, kind="stable")
    wide = x.astype(np.float64)
    return np.argsort(-wide if descending else wide, axis, kind="stable")


def assert_picked(got, x, positions, axis):
    due = np.take_along_axis(x, positions, axis)
    assert (got.dtype, got.shape, got.tobytes()) == (due.dtype, due.shape, due.tobytes())
