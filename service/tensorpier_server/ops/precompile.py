"""Filling the kernel cache, in processes that serve nobody: the compiler holds the GIL for seconds."""

import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

from tensorpier_server.common.logs import configure_logging
from tensorpier_server.common.process_tuning import end_with_parent
from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.ops.kernels.cache import KernelCache, default_folder
from tensorpier_server.ops.kernels.levels import levels
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.registry import builtin_ops

_MOST_PROCESSES = 8


def uncompiled(ops: Iterable[Op], cache: KernelCache) -> list[Op]:
    return [op for op in ops if not all(map(cache.holds, op.kernels))]


@contextmanager
def usable_cache(folder: Path | None) -> Iterator[KernelCache]:
    """The cache in this folder, or in the default one. Kernels that it had no room for are deleted afterwards."""
    cache = KernelCache((folder or default_folder()).absolute())
    try:
        yield cache
    finally:
        cache.remove_spares()


def compile_all(cache: KernelCache) -> Iterator[str]:
    """Yields each missing kernel's name once it is compiled."""
    places = {kernel: (op.name, position) for op in builtin_ops() for position, kernel in enumerate(op.kernels)}
    missing = [place for kernel, place in places.items() if not cache.keeps(kernel)]
    processes = min(usable_cores(), _MOST_PROCESSES)
    with ProcessPoolExecutor(processes, get_context("spawn"), end_with_parent, (os.getpid(),)) as pool:
        yield from pool.map(_compile_one, missing, repeat(cache))


def compile_all_levels(cache: KernelCache) -> Iterator[str]:
    """The same for each standard level, whether or not this CPU reaches it."""
    for level in levels():
        level.adopt()
        yield from compile_all(cache)


def command_for(names: Iterable[str], cache: KernelCache, niceness: int) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(niceness), str(cache.folder), *names]


def _compile_one(place: tuple[str, int], cache: KernelCache) -> str:
    name, position = place
    kernel = builtin_ops().find(name).kernels[position]
    cache.add(kernel)
    return kernel.name


def _run_command(parent: str, niceness: str, folder: str, *names: str) -> None:
    end_with_parent(int(parent))
    configure_logging()
    os.nice(int(niceness))
    cache, ops = KernelCache(Path(folder)), builtin_ops()
    for kernel in (kernel for name in names for kernel in ops.find(name).kernels):
        if not cache.holds(kernel):
            try:
                cache.load(kernel)
            except OSError as failure:
                sys.exit(f"kernel {kernel.name} cannot be stored anywhere: {failure}")


if __name__ == "__main__":
    _run_command(*sys.argv[1:])
