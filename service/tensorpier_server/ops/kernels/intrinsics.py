"""Machine instructions that kernels need and numba does not offer. The compiler supplies their bodies."""

from tensorpier.protocol.tensors import Array


def stopped(flag: Array) -> bool:
    """Whether the run's `stop_flag()` is raised. It is read afresh on every call, which a plain load need not be."""
    return bool(flag[0])


def prefetch(array: Array, position: int) -> None:
    """Starts to bring the element at this flat position into the cache. Any position is harmless."""


def stream_zeros(lines: Array) -> None:
    """Clears aligned rows of 64 bytes with stores that go past the caches, and so need not read them first."""
    lines.fill(0)


def claim(counters: Array, position: int) -> int:
    """Adds 1 to an int64 and returns what it was, so that no two threads get the same number."""
    counters[position] += 1
    return int(counters[position]) - 1
