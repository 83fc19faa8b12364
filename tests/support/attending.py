"""A small attention whose caches are resident: the op that changes tensors in place."""

import numpy as np


def token(value):
    return np.full((1, 1, 4), value, np.float32)


def put_caches(pier, length=4):
    return [pier.put(np.zeros((1, length, 4), np.float32)) for _ in range(2)]


def attend(pier, caches, pos, value):
    """Every key is alike, so the answer is the mean of the values so far."""
    return pier.run_op("attention", [token(1), token(1), token(value), *caches], {"pos": pos})[0].item(0)
