"""Builds calls from the arguments that both clients take."""

import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tensorpier._arrays import is_untyped, to_array
from tensorpier._calls import Call, Dialect, OpCall
from tensorpier.protocol.documents import ModelMetadata
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape, element_count

Params: TypeAlias = Mapping[str, Any] | bytes | bytearray | memoryview | None
Version: TypeAlias = str | int | None

_LARGEST_PRIORITY = 2**32 - 1


def version_text(version: Version) -> str:
    return "" if version is None else str(version)


def needs_metadata(inputs: Mapping[str, Any]) -> bool:
    """Python lists have no element type, so the model is asked for it."""
    if not isinstance(inputs, Mapping):
        raise Cause.BAD_REQUEST.error("a model's inputs must be a dict of arrays by name")
    return any(map(is_untyped, inputs.values()))


def infer(
    dialect: Dialect,
    model: str,
    version: Version,
    inputs: Mapping[str, Any],
    outputs: Iterable[str] | None,
    priority: int,
    metadata: ModelMetadata | None,
) -> Call[dict[str, Array]]:
    types = {spec["name"]: ElementType.named(spec["datatype"]) for spec in metadata["inputs"]} if metadata else {}
    arrays = {name: to_array(f"input {name!r}", value, types.get(name)) for name, value in inputs.items()}
    wanted = [outputs] if isinstance(outputs, str) else list(outputs or ())
    return dialect.infer(model, version_text(version), arrays, wanted, _checked(priority))


def run_op(
    dialect: Dialect, op: str | int, inputs: Sequence[Any], params: Params, extras: Params, priority: int
) -> Call[dict[str, Array]]:
    if not isinstance(inputs, list | tuple):
        raise Cause.BAD_REQUEST.error("an op's inputs must be a list of arrays, even when there is only one")
    arrays = [to_array(f"input {position}", value) for position, value in enumerate(inputs)]
    return dialect.run_op(_op_call(op, params, extras), arrays, _checked(priority))


def op_shapes(
    dialect: Dialect, op: str | int, shapes: Iterable[Iterable[int]], params: Params, extras: Params
) -> Call[list[Shape]]:
    try:
        given = [tuple(map(operator.index, shape)) for shape in shapes]
    except TypeError as failure:
        raise Cause.BAD_SHAPE.error(f"shapes must be a list of tuples of integers: {failure}") from None
    for position, shape in enumerate(given):
        element_count(f"input {position}", shape)
    return dialect.op_shapes(_op_call(op, params, extras), given)


def op_dtypes(
    dialect: Dialect, op: str | int, dtypes: Iterable[DTypeLike], params: Params, extras: Params
) -> Call[list[np.dtype[Any]]]:
    datatypes = [ElementType.of(np.dtype(dtype)).name for dtype in dtypes]
    call = dialect.op_dtypes(_op_call(op, params, extras), datatypes)
    return call.then(lambda names: [ElementType.named(name).dtype for name in names])


def _op_call(op: str | int, params: Params, extras: Params) -> OpCall:
    struct = bytes(params) if isinstance(params, bytes | bytearray | memoryview) else None
    named: dict[str, Any] = {}
    for given in (None if struct is not None else params, extras):
        if given is not None and not isinstance(given, Mapping):
            raise Cause.BAD_REQUEST.error("params must be a dict or a C struct's bytes, and extras a dict")
        if given and (twice := named.keys() & given.keys()):
            raise Cause.BAD_REQUEST.error(f"param {min(twice)!r} is in both params and extras")
        named.update(given or {})
    return OpCall(str(op), {name: _plain_value(value) for name, value in named.items()}, struct)


def _plain_value(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # in quotes, as JSON has no such number
    if value is None or isinstance(value, int | float | str):
        return value
    raise Cause.BAD_REQUEST.error(f"a param cannot be a {type(value).__name__}")


def _checked(priority: int) -> int:
    if not 0 <= priority <= _LARGEST_PRIORITY:
        raise Cause.BAD_REQUEST.error(f"priority must be 0 to {_LARGEST_PRIORITY}, but is {priority}")
    return operator.index(priority)
