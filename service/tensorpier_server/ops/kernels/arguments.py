"""The annotations that give a kernel its compiled signature.

Arrays are C-contiguous, and the digit is their rank. They are read-only unless wrapped, as in `Out[Floats2]`.
Plain `int`, `float` and `bool` stand for int64, float64 and bool. A `NamedTuple` of ints stands for itself.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from tensorpier.protocol.tensors import Array

T = TypeVar("T")

WRITABLE = "writable"
ELEMENT = "element"


class Holds(NamedTuple):
    dtype: str
    rank: int | None = None  # a scalar has none


Out: TypeAlias = Annotated[T, WRITABLE]

Single: TypeAlias = Annotated[Any, Holds("float32")]

Floats1: TypeAlias = Annotated[Array, Holds("float32", 1)]
Floats2: TypeAlias = Annotated[Array, Holds("float32", 2)]
Floats3: TypeAlias = Annotated[Array, Holds("float32", 3)]
Floats4: TypeAlias = Annotated[Array, Holds("float32", 4)]
Doubles1: TypeAlias = Annotated[Array, Holds("float64", 1)]
Doubles2: TypeAlias = Annotated[Array, Holds("float64", 2)]
Ints1: TypeAlias = Annotated[Array, Holds("int32", 1)]
Ints2: TypeAlias = Annotated[Array, Holds("int32", 2)]
Longs1: TypeAlias = Annotated[Array, Holds("int64", 1)]
Longs2: TypeAlias = Annotated[Array, Holds("int64", 2)]
Longs3: TypeAlias = Annotated[Array, Holds("int64", 3)]
Bytes1: TypeAlias = Annotated[Array, Holds("uint8", 1)]
Bytes2: TypeAlias = Annotated[Array, Holds("uint8", 2)]

# A `kernel_for` is compiled once for each of its dtypes, which these then hold.
Elements1: TypeAlias = Annotated[Array, Holds(ELEMENT, 1)]
Elements2: TypeAlias = Annotated[Array, Holds(ELEMENT, 2)]
