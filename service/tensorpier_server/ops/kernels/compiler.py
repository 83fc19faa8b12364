"""With `vector_code`, the only module that imports numba."""

import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, register_jitable, type_callable

from tensorpier_server.ops.kernels import intrinsics, vector_code
from tensorpier_server.ops.kernels.arguments import ELEMENT, WRITABLE
from tensorpier_server.ops.kernels.kernel import ROUTINES, VECTOR_ROUTINES, Kernel

# Without numba's runtime there is no reference counting in loops, and no allocation that our limits would miss.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

_lock = threading.Lock()
# A child that was forked in the middle of a compile would wait for it for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_registered: set[Callable[..., Any]] = set()


def build(kernel: Kernel[..., Any], folder: Path) -> Callable[..., Any]:
    """The kernel's machine code, read from this folder, or compiled and written there."""
    parameters = inspect.signature(kernel.function).parameters.values()
    signatures = [
        tuple(_numba_type(parameter.annotation, element) for parameter in parameters)
        for element in kernel.elements or [ELEMENT]
    ]
    fastmath = {"contract", "reassoc", "nsz"} if kernel.reassociate else False
    with _lock:
        for function in ROUTINES - _registered:
            register_jitable(forceinline=True, **_OPTIONS)(function)
            _registered.add(function)
        for function in VECTOR_ROUTINES - _registered:
            vector_code.register(function)
            _registered.add(function)
        # The setting is put back, since the program around an in-process executor may use numba too.
        locators, numba.config.CACHE_LOCATOR_CLASSES = numba.config.CACHE_LOCATOR_CLASSES, f"{__name__}.Locator"
        Locator.folder = folder
        try:
            dispatcher = numba.njit(cache=True, nogil=True, fastmath=fastmath, **_OPTIONS)(kernel.function)
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = locators
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
    return dispatcher  # type: ignore[no-any-return]


class Locator:
    """Tells numba where a kernel is cached. The folder's name already says what is in it, so no stamp is needed."""

    folder: ClassVar[Path]

    def __init__(self) -> None:
        self._path = str(self.folder)

    @classmethod
    def from_function(cls, function: object, source: str) -> Self:
        return cls()

    def get_cache_path(self) -> str:
        return self._path

    def ensure_cache_path(self) -> None:
        """The cache made it."""

    def get_source_stamp(self) -> int:
        return 0

    def get_disambiguator(self) -> str:
        return "0"


def _numba_type(annotation: Any, element: str) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if hasattr(annotation, "_fields"):
        return types.NamedUniTuple(types.int64, len(annotation._fields), annotation)
    _, holds, *marks = get_args(annotation)
    scalar = numba.from_dtype(np.dtype(element if holds.dtype == ELEMENT else holds.dtype))
    return scalar if holds.rank is None else types.Array(scalar, holds.rank, "C", readonly=WRITABLE not in marks)


def _stopped(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    flag = context.make_array(signature.args[0])(context, builder, arguments[0])
    return cgutils.is_not_null(builder, builder.load_atomic(flag.data, "monotonic", 1, typ=ir.IntType(8)))


def _prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    address = builder.bitcast(builder.gep(array.data, [arguments[1]]), cgutils.voidptr_t)
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    for_reading, every_level, data_cache = word(0), word(3), word(1)
    instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(instruction, [address, for_reading, every_level, data_cache])
    return context.get_dummy_value()


def _stream_zeros(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    line = ir.VectorType(ir.IntType(64), 8)
    lines = builder.bitcast(array.data, line.as_pointer())
    with cgutils.for_range(builder, builder.extract_value(array.shape, 0)) as loop:
        store = builder.store(ir.Constant(line, None), builder.gep(lines, [loop.index]), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
    builder.fence("seq_cst")
    return context.get_dummy_value()


type_callable(intrinsics.stream_zeros)(lambda context: lambda lines: types.none)
lower_builtin(intrinsics.stream_zeros, types.Array)(_stream_zeros)


def _claim(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    counters = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.atomic_rmw("add", builder.gep(counters.data, [arguments[1]]), ir.IntType(64)(1), "monotonic")


type_callable(intrinsics.stopped)(lambda context: lambda flag: types.boolean)
lower_builtin(intrinsics.stopped, types.Array)(_stopped)
type_callable(intrinsics.prefetch)(lambda context: lambda array, position: types.none)
lower_builtin(intrinsics.prefetch, types.Array, types.Integer)(_prefetch)
type_callable(intrinsics.claim)(lambda context: lambda counters, position: types.int64)
lower_builtin(intrinsics.claim, types.Array, types.Integer)(_claim)
