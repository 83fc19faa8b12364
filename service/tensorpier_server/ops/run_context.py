"""What one run of an op may use, whoever started it: threads, memory for its outputs, and time until it is stopped."""

import math
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape, element_count
from tensorpier_server.ops.param_types import INT32_MAX
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.tensors import Allocate, result_too_large

MAX_OUTPUT_ELEMENTS = INT32_MAX

T = TypeVar("T")


@dataclass(slots=True)
class RunContext:
    threads: int = 1
    max_result_bytes: int = 1 << 62
    allocate: Allocate = np.empty
    run_memory: int = 1 << 62
    prepacked: PrepackCache = field(default_factory=PrepackCache)
    flag: Array = field(default_factory=lambda: np.zeros(1, np.uint8))
    allocated_bytes: int = 0

    def stop(self) -> None:
        """Called on any thread."""
        self.flag[0] = 1


current: ContextVar[RunContext] = ContextVar("run_context")


def new_output(shape: Shape, dtype: DTypeLike = np.float32) -> Array:
    """Memory for an output, if the limits allow it. It may hold another caller's data, so write every element."""
    context, element = current.get(), np.dtype(dtype)
    shape = tuple(map(int, shape))
    require_output_size("an output", shape)
    context.allocated_bytes += math.prod(shape) * element.itemsize
    if context.allocated_bytes > context.max_result_bytes:
        raise result_too_large(f"at least {context.allocated_bytes}", context.max_result_bytes)
    return context.allocate(shape, element)


def require_output_size(label: str, shape: Shape) -> None:
    if element_count(label, shape) > MAX_OUTPUT_ELEMENTS:
        raise Cause.BAD_SHAPE.error(
            f"{label} would have shape {list(shape)}; the limit is {MAX_OUTPUT_ELEMENTS} elements"
        )


def require_workspace(size: int) -> None:
    """Call this before allocating scratch space whose size the caller chose."""
    if size > (limit := current.get().run_memory):
        raise Cause.TOO_LARGE.error(f"it needs {size} bytes of workspace, over the limit of {limit} (run_memory)")


def prepacked(position: int, form: Hashable, size: int, build: Callable[[], T]) -> T:
    """Something of `size` bytes that depends only on this input and on `form`. Nobody may write to it.

    It is built once if the input is resident and its owner has room, and otherwise on each call.
    """
    return current.get().prepacked.get(str(position), form, size, build)


def would_keep(position: int, form: Hashable, size: int) -> bool:
    """Whether later calls would get this from `prepacked` without building it."""
    return current.get().prepacked.would_keep(str(position), form, size)


def stop_flag() -> Array:
    """For a kernel that can run long on one item: it polls this with `stopped`, and returns early."""
    return current.get().flag


def checkpoint() -> None:
    """Call this in each long loop, and before reading what a kernel wrote that may have returned early."""
    if current.get().flag[0]:
        raise Cause.TIMEOUT.error("it was interrupted")
