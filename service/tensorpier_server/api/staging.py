"""Staging: decoding inputs into the shared memory that workers read, so that the scheduler has nothing to copy."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array

# Allocates so many bytes, as uint8. They may hold an earlier request's data, so all of them must be written.
Stage: TypeAlias = Callable[[int], Array]


def on_heap(size: int) -> Array:
    """The `Stage` for tensors that no worker reads in place."""
    return np.empty(size, np.uint8)
