"""Declaring kernels. Nothing here imports numba, so a process that only checks requests never pays for it.

Compiled code checks no bounds, cannot allocate, and does not hold the GIL. Its caller validates every index and size,
and passes in outputs and scratch space.
"""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensorpier_server.ops.kernels.references import code_within, reachable

A = ParamSpec("A")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

ROUTINES: set[Callable[..., Any]] = set()
VECTOR_ROUTINES: set[Callable[..., Any]] = set()

# The floats in a vector routine's vectors, on any CPU: a cache line, which takes one or several registers.
LANES = 16


def routine(function: F) -> F:
    """A function that kernels may call. It is inlined there, with whatever types it is given."""
    ROUTINES.add(function)
    return function


def vector_routine(function: Callable[..., None]) -> Callable[..., None]:
    """A routine in explicit vector instructions. It runs once, in the compiler, and writes them: see `vector_code`.

    Kernels call it without its first argument, which is the `Code` to write to.
    """
    VECTOR_ROUTINES.add(function)
    return function


class Kernel(Generic[A, R]):
    def __init__(self, function: Callable[A, R], elements: tuple[DTypeLike, ...], reassociate: bool) -> None:
        self.function = function
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self.elements = tuple(np.dtype(element).name for element in elements)
        self.reassociate = reassociate
        self.compiled: Callable[A, R] | None = None

    def __call__(self, *args: A.args, **kwargs: A.kwargs) -> R:
        if self.compiled is None:
            raise RuntimeError(f"kernel {self.name} was called before its op was loaded")
        return self.compiled(*args, **kwargs)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with its code, its signature, and any routine or constant that it uses."""
        parts = [self.elements, self.reassociate, repr(self.function.__annotations__)]
        parts += [getattr(annotation, "_fields", None) for annotation in self.function.__annotations__.values()]
        used = reachable(self.function)
        parts += map(_essence, used)
        if any(isinstance(each, FunctionType) and each in VECTOR_ROUTINES for each in used):
            parts.append(Path(__file__).with_name("vector_code.py").read_text())
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def kernel(function: Callable[A, R]) -> Kernel[A, R]:
    """Its floating-point operations round one by one, exactly as written."""
    return Kernel(function, (), reassociate=False)


def summing_kernel(function: Callable[A, R]) -> Kernel[A, R]:
    """May fuse multiplies with adds and reorder sums, which lets reductions use vector instructions."""
    return Kernel(function, (), reassociate=True)


def kernel_for(*elements: DTypeLike) -> Callable[[Callable[A, R]], Kernel[A, R]]:
    """A `kernel` that is compiled for each of these dtypes of its `Elements` arrays."""
    return lambda function: Kernel(function, elements, reassociate=False)


def kernels_used_by(code: object) -> list[Kernel[..., Any]]:
    return [value for value in reachable(code) if isinstance(value, Kernel)]


def _essence(value: object) -> Any:
    match value:
        case FunctionType():
            return value.__defaults__, [
                (code.co_code, code.co_names, [each for each in code.co_consts if not isinstance(each, CodeType)])
                for code in code_within(value.__code__)
            ]
        case np.ndarray():
            return value.dtype.name, value.shape, value.tobytes()
        case tuple() if any(map(callable, value)):
            # Its text would hold an address. Its members are reached one by one.
            return None
        case int() | float() | np.generic() | tuple():
            return repr(value)
    return None
