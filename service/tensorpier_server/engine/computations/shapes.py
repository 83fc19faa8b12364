"""What is known of an op's results before it runs.

An op's rules take only definite shapes. So they are tried with several sizes in place of the free ones, and a
size of a result is taken as fixed if it never varies. A refusal stands only if no free size had a part in it.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.engine.computations.free_sizes import FreeSize
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.operands import DType
from tensorpier_server.spec.signature import FREE

_SMALL_SIZES = (1, 2, 3, 4, 5, 6, 8)
_LARGE_SIZE = 840  # with many divisors
_MOST_SIZES = 24
_TRIALS_OF_A_STEP = 256
_TRIALS_OF_A_COMPUTATION = 16_384


# The type of a value that a Python model without a config makes. Only a run tells it.
UNTYPED = np.dtype("V0")


class Kind(NamedTuple):
    """What is known of a value before the run: its type, its shape, and its data if it is a constant."""

    dtype: DType
    shape: Shape | None  # None where even the rank is free
    constant: Array | None = None

    @property
    def is_definite(self) -> bool:
        return self.shape is not None and FREE not in self.shape


class _NeedsValuesError(Exception):
    pass


class _Unread:
    """Stands for a tensor whose values only a run will have."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, _: object) -> NoReturn:
        raise _NeedsValuesError

    __getitem__ = __getattr__


class ShapeFinder:
    """Infers the shapes of one computation's op results. Once its trials are spent, free shapes are left to the run."""

    def __init__(self) -> None:
        self._trials_left = _TRIALS_OF_A_COMPUTATION

    def results(self, op: Op, params: object, named: Mapping[str, object], kinds: Sequence[Kind]) -> list[Shape] | None:
        """None if nothing is known. `named` holds the params as they came, for the numbers among them."""
        shapes = [kind.shape for kind in kinds if kind.shape is not None]
        free = sum(shape.count(FREE) for shape in shapes)
        if len(shapes) < len(kinds) or (free and self._trials_left <= 0):
            return None
        if not free:
            return _results(op, params, kinds, ())
        sizes = _sizes_to_try(shapes, named)

        def attempt(filling: Sequence[int]) -> list[list[Shape] | None]:
            self._trials_left -= 1
            try:
                return [_results(op, params, kinds, filling)]
            except OdlaError:
                return []

        alike = [(size,) * free for size in sizes]
        fillings = itertools.chain(alike, itertools.product(sizes, repeat=free))
        base = next(filter(attempt, itertools.islice(fillings, _TRIALS_OF_A_STEP)), None)
        if base is None:
            _refuse_if_no_size_can_fit(op, params, kinds, free)
            return None
        if free * len(sizes) > _TRIALS_OF_A_STEP:
            return None
        varied = [(*base[:at], size, *base[at + 1 :]) for at in range(free) for size in sizes]
        passed = {filling: found for filling in dict.fromkeys(alike + varied) for found in attempt(filling)}
        # A size that never varied may be one that can, together with another.
        return _in_common(list(passed.values()), all(len(set(tried)) > 1 for tried in zip(*passed, strict=True)))


def _refuse_if_no_size_can_fit(op: Op, params: object, kinds: Sequence[Kind], free: int) -> None:
    decisions: list[str] = []
    try:
        _results(op, params, kinds, [FreeSize(_LARGE_SIZE, decisions) for _ in range(free)])
    except OdlaError as refusal:
        if not decisions:
            raise refusal.cause.error(f"{refusal} ({_LARGE_SIZE} stands for any size)") from None


def _results(op: Op, params: object, kinds: Sequence[Kind], filling: Sequence[int]) -> list[Shape] | None:
    sizes = iter(filling)
    shapes = [tuple(next(sizes) if size == FREE else size for size in kind.shape or ()) for kind in kinds]
    inputs: list[Any] = [
        _Unread(shape, kind.dtype) if kind.constant is None else kind.constant
        for shape, kind in zip(shapes, kinds, strict=True)
    ]
    try:
        exact = op.exact_shapes(inputs, params)
    except _NeedsValuesError:
        exact = None
    if exact is not None or not op.definition.sized_by_data:
        return exact
    try:
        return [(FREE,) * len(bound) for bound in op.reshape(shapes, params)]
    except OdlaError:  # a bound can need a param that a run does not
        return None


def _sizes_to_try(shapes: Sequence[Shape], named: Mapping[str, object]) -> list[int]:
    """A free size may have to match another, or a param."""
    fixed = [[size for size in shape if size != FREE] for shape in shapes]
    likely = {*itertools.chain(*fixed), *map(math.prod, fixed), *_integers(list(named.values()))}
    sizes = dict.fromkeys([*_SMALL_SIZES, _LARGE_SIZE, *sorted(likely), 2 * max(likely) * _LARGE_SIZE])
    return [size for size in sizes if size > 0][:_MOST_SIZES]


def _integers(values: list[object]) -> Iterator[int]:
    for value in values:
        yield from (each for each in (value if isinstance(value, list) else [value]) if type(each) is int)


def _in_common(found: Sequence[list[Shape] | None], all_varied: bool) -> list[Shape] | None:
    known = [shapes for shapes in found if shapes is not None]
    if len(known) < len(found) or len({tuple(map(len, shapes)) for shapes in known}) > 1:
        return None
    return [
        tuple(sizes[0] if all_varied and len(set(sizes)) == 1 else FREE for sizes in zip(*shapes, strict=True))
        for shapes in zip(*known, strict=True)
    ]
