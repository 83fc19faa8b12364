"""What a `vector_routine` is written in. Each operation on these objects appends instructions to the kernel.

So a Python loop in such a routine is unrolled, and a list of vectors lives in registers. The kernel's integers and
bools arrive as `Integer`, its floats as a `Vector` of copies, and a tuple `(array, start, stride)` as a `View`.
Multiplies are fused with adds where the CPU can, and nothing is reordered.
"""

import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from tensorpier_server.ops.kernels.kernel import LANES

_WORD, _LONG = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FUSED = ("contract",)
# How inline assembly names a vector register, and the floats in one without AVX-512.
_REGISTERS = {"x86_64": ("v", 8), "aarch64": ("w", 4)}

Whole: TypeAlias = "Integer | int"


class Integer:
    def __init__(self, builder: Any, value: Any) -> None:
        self._builder = builder
        self.value = value

    def __add__(self, other: Whole) -> "Integer":
        return Integer(self._builder, self._builder.add(self.value, _long(other)))

    def __sub__(self, other: Whole) -> "Integer":
        return Integer(self._builder, self._builder.sub(self.value, _long(other)))

    def __mul__(self, other: Whole) -> "Integer":
        return Integer(self._builder, self._builder.mul(self.value, _long(other)))

    def __floordiv__(self, other: int) -> "Integer":
        """For a number that is not negative."""
        return Integer(self._builder, self._builder.udiv(self.value, _long(other)))

    def at_most(self, other: Whole) -> "Integer":
        lower = self._builder.icmp_signed("<", self.value, _long(other))
        return Integer(self._builder, self._builder.select(lower, self.value, _long(other)))

    def cases(self, values: Iterable[int]) -> Iterator[int]:
        """The loop's body is written once for each value, and the kernel runs the one that matches."""
        builder = self._builder
        after = builder.append_basic_block()
        switch = builder.switch(self.value, after)
        for value in values:
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(_LONG(int(value)), builder.block)
            yield value
            builder.branch(after)
        builder.position_at_end(after)


class Vector:
    def __init__(self, builder: Any, value: Any) -> None:
        self._builder = builder
        self.value = value

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(self._builder, self._builder.fadd(self.value, other.value, flags=_FUSED))

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(self._builder, self._builder.fsub(self.value, other.value, flags=_FUSED))

    def __mul__(self, other: "Vector | float") -> "Vector":
        factor = other.value if isinstance(other, Vector) else _constant(other)
        return Vector(self._builder, self._builder.fmul(self.value, factor, flags=_FUSED))

    def at_least(self, floor: "Vector") -> "Vector":
        """NaN stays."""
        below = self._builder.fcmp_ordered("<", self.value, floor.value)
        return Vector(self._builder, self._builder.select(below, floor.value, self.value))

    def shuffled(self, other: "Vector", lanes: Sequence[int]) -> "Vector":
        """The other vector's lanes are numbered after this one's."""
        chosen = ir.Constant(ir.VectorType(_WORD, LANES), list(lanes))
        return Vector(self._builder, self._builder.shuffle_vector(self.value, other.value, chosen))


class Variable:
    """A vector that keeps its value through the kernel's loops and cases."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._slot = cgutils.alloca_once(builder, _VECTOR)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def set(self, vector: Vector) -> None:
        self._builder.store(vector.value, self._slot)


class View:
    """A float32 array seen as a matrix: element (row, column) is at the flat position `start + row * stride + column`.

    Where `lanes` is given, only those below it are touched, less the first `skipped`; the others read as zero.
    """

    def __init__(self, builder: Any, strayed: Any, array: Any, start: Integer, stride: Integer) -> None:
        self._builder, self._strayed = builder, strayed
        self._array, self._start, self._stride = array, start, stride

    def load(self, row: Whole, column: Whole, lanes: Integer | None = None, skipped: Integer | None = None) -> Vector:
        address = self._address(row, column, LANES if lanes is None else lanes, skipped or 0)
        if lanes is None:
            return Vector(self._builder, self._builder.load(address, align=4, typ=_VECTOR))
        mask = self._mask(lanes) if skipped is None else self._builder.xor(self._mask(lanes), self._mask(skipped))
        arguments = [address, _WORD(4), mask, _constant(0)]
        return Vector(self._builder, self._call(f"llvm.masked.load.v{LANES}f32.p0", _VECTOR, arguments))

    def store(self, row: Whole, column: Whole, vector: Vector, lanes: Integer | None = None) -> None:
        address = self._address(row, column, LANES if lanes is None else lanes)
        if lanes is None:
            self._builder.store(vector.value, address, align=4)
        else:
            arguments = [vector.value, address, _WORD(4), self._mask(lanes)]
            self._call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments)

    def broadcast(self, row: Whole, column: Whole) -> Vector:
        address = self._builder.bitcast(self._address(row, column, 1), _VECTOR.element.as_pointer())
        return Vector(self._builder, _copies(self._builder, self._builder.load(address)))

    def integer(self, row: Whole) -> Integer:
        """The row's first element, where the array is of int64."""
        address = self._builder.bitcast(self._address(row, 0, 1), _LONG.as_pointer())
        return Integer(self._builder, self._builder.load(address))

    def prefetch(self, row: Whole, column: Whole, level: int) -> None:
        """Into the first or the second level of cache. Any position is harmless."""
        address = self._builder.bitcast(self._address(row, column, None), cgutils.voidptr_t)
        for_reading, locality, data_cache = _WORD(0), _WORD(4 - level), _WORD(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), [address, for_reading, locality, data_cache])

    def _address(self, row: Whole, column: Whole, touched: "Whole | None", skipped: Whole = 0) -> Any:
        builder, position = self._builder, self._start + self._stride * row + column
        if touched is not None and self._strayed is not None:
            negative = builder.icmp_signed("<", (position + skipped).value, _LONG(0))
            beyond = builder.icmp_signed(">", (position + touched).value, self._array.nitems)
            builder.store(builder.or_(builder.load(self._strayed), builder.or_(negative, beyond)), self._strayed)
        return builder.bitcast(builder.gep(self._array.data, [position.value]), _VECTOR.as_pointer())

    def _mask(self, lanes: Integer) -> Any:
        numbers = ir.Constant(ir.VectorType(_WORD, LANES), list(range(LANES)))
        return self._builder.icmp_signed("<", numbers, _copies(self._builder, self._builder.trunc(lanes.value, _WORD)))

    def _call(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, kind, name), arguments)


class Code:
    def __init__(self, context: Any, builder: Any) -> None:
        self._builder = builder
        *_, self._features = context.codegen().magic_tuple()
        self.zero = Vector(builder, _constant(0))

    def loop(self, stop: Whole, start: Whole = 0) -> Iterator[Integer]:
        """The loop's body is written once, and the kernel repeats it."""
        with cgutils.for_range(self._builder, _long(stop), _long(start), _LONG) as loop:
            yield Integer(self._builder, loop.index)

    def keep_apart(self) -> None:
        """The routine is then called, not inlined, so that the kernel around it does not compete for registers."""
        self._builder.function.attributes.add("noinline")

    def finish(self, vectors: Sequence[Vector]) -> None:
        """No later load starts before these are computed. It costs no instruction, but holds LLVM's scheduler back."""
        if platform.machine() in _REGISTERS:
            register, width = _REGISTERS[platform.machine()]
            firsts = [0] if "+avx512f" in self._features else range(0, LANES, width)
            lanes = [self._builder.extract_element(each.value, _WORD(lane)) for each in vectors for lane in firsts]
            kind = ir.FunctionType(ir.VoidType(), [lane.type for lane in lanes])
            self._builder.asm(kind, "", f"{register}," * len(lanes) + "~{memory}", lanes, side_effect=True)

    def variable(self) -> Variable:
        return Variable(self._builder)


def register(function: Callable[..., None]) -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            return signature(types.none, *map(types.unliteral, arguments))

    def call(context: Any, builder: Any, typed: Any, arguments: Any) -> Any:
        written = _written(function, context, builder.module, typed.args)
        status, _ = context.call_conv.call_function(builder, written, types.none, typed.args, arguments)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    infer_global(function)(Typing)
    lower_builtin(function, types.VarArg(types.Any))(call)


def _written(function: Callable[..., None], context: Any, module: Any, kinds: Sequence[Any]) -> Any:
    convention = context.call_conv
    name = module.get_unique_name(function.__name__)
    written = ir.Function(module, convention.get_function_type(types.none, kinds), name)
    written.linkage = "internal"
    builder = ir.IRBuilder(written.append_basic_block())
    arguments = zip(kinds, convention.decode_arguments(builder, kinds, written), strict=True)
    # Where bounds are checked, it is as the routine ends: a branch for each vector takes very long to compile.
    strayed = cgutils.alloca_once_value(builder, cgutils.false_bit) if context.enable_boundscheck else None
    function(Code(context, builder), *(_wrapped(context, builder, strayed, *each) for each in arguments))
    if strayed is not None:
        with builder.if_then(builder.load(strayed)):
            convention.return_user_exc(builder, IndexError, (f"{function.__name__} went out of bounds",))
    convention.return_native_none(builder)
    return written


def _wrapped(context: Any, builder: Any, strayed: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        return View(builder, strayed, *(_wrapped(context, builder, strayed, *member) for member in members))
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value)
    if isinstance(kind, types.Float):
        return Vector(builder, _copies(builder, context.cast(builder, value, kind, types.float32)))
    return Integer(builder, context.cast(builder, value, kind, types.int64))


def _long(number: Whole) -> Any:
    return number.value if isinstance(number, Integer) else _LONG(number)


def _constant(number: float) -> Any:
    return ir.Constant(_VECTOR, [float(number)] * LANES)


def _copies(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = ir.Constant(ir.VectorType(_WORD, LANES), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _WORD(0)), empty, first)
