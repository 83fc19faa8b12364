"""Seeded inputs for the indexing ops."""

import numpy as np
import torch

DATA_TYPES = ["f4", "f4", "i4", "f2", "f8", "i8", "u1", "?"]
INDEX_TYPES = ["i4", "i4", "i8", "i2"]
MASK_TYPES = ["f4", "i4", "?", "f2", "f8", "i8"]


def generators(count=120):
    return map(np.random.default_rng, range(count))


def shape(rng, rank, least=1):
    """Now and then, one axis is long enough for the loops that prefetch and use vectors."""
    sizes = rng.integers(least, 5, rank).tolist()
    if rank and rng.random() < 0.3:
        sizes[rng.integers(rank)] = int(rng.integers(9, 70))
    return tuple(sizes)


def data(rng, shape, types=DATA_TYPES):
    dtype = np.dtype(rng.choice(types))
    return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 250, shape)).astype(dtype)


def indices(rng, size, shape):
    return np.asarray(rng.integers(-size, size, shape)).astype(rng.choice(INDEX_TYPES))


def tuples(rng, sizes, shape):
    return np.stack([indices(rng, size, shape) for size in sizes], -1)


def mask(rng, shape):
    dtype = np.dtype(rng.choice(MASK_TYPES))
    set_values = [1, -2, np.nan] if dtype.kind == "f" else [1, -2]
    is_set = rng.random(shape) < rng.choice([0, 0.1, 0.5, 0.5, 1])
    return np.where(is_set, rng.choice(set_values, shape), rng.choice([0.0, -0.0], shape)).astype(dtype)


def axis(rng, rank):
    return int(rng.integers(-rank, rank))


def longs(array):
    return torch.from_numpy(np.array(array, np.int64))


def same(outputs, *due):
    for output, each in zip(outputs, due, strict=True):
        np.testing.assert_array_equal(output, np.asarray(each), strict=True)
