"""Which op a caller means, with its params in the form that crosses the wire."""

import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Shape, element_count

Params: TypeAlias = Mapping[str, Any] | bytes | bytearray | memoryview | None

ONNX_PREFIX = "onnx."
_ALWAYS_PLAIN = (int, bool, str)


class OpCall(NamedTuple):
    """An op's name or number, with its params by name, as a C struct, or both."""

    op: str
    params: dict[str, Any]  # only what JSON can hold
    struct: bytes | None


def op_call(op: str | int, params: Params, extras: Params) -> OpCall:
    struct = bytes(params) if isinstance(params, bytes | bytearray | memoryview) else None
    named: dict[str, Any] = {}
    for given in (None if struct is not None else params, extras):
        if given is not None and not isinstance(given, Mapping):
            raise Cause.BAD_REQUEST.error("params must be a dict or a C struct's bytes, and extras a dict")
        if given and (twice := named.keys() & given.keys()):
            raise Cause.BAD_REQUEST.error(f"param {min(twice)!r} is in both params and extras")
        named.update(given or {})
    return OpCall(str(op), _plain_value(named, is_onnx(str(op))), struct)


def is_onnx(op: str) -> bool:
    return op[: len(ONNX_PREFIX)].lower() == ONNX_PREFIX


def without_absent(call: OpCall, inputs: Iterable[Any]) -> tuple[OpCall, Any]:
    """An ONNX op's inputs that are None cross the wire as their positions, in the param `absent`."""
    if (
        is_onnx(call.op)
        and isinstance(inputs, list | tuple)
        and (absent := [at for at, x in enumerate(inputs) if x is None])
    ):
        return call._replace(params=call.params | {"absent": absent}), [each for each in inputs if each is not None]
    return call, inputs


def labelled_inputs(inputs: Sequence[Any]) -> list[tuple[str, Any]]:
    if not isinstance(inputs, list | tuple):
        raise Cause.BAD_REQUEST.error("an op's inputs must be a list of arrays, even when there is only one")
    return [(f"input {position}", value) for position, value in enumerate(inputs)]


def checked_shapes(shapes: Iterable[Iterable[int]]) -> list[Shape]:
    try:
        given = [tuple(map(operator.index, shape)) for shape in shapes]
    except TypeError as failure:
        raise Cause.BAD_SHAPE.error(f"shapes must be a list of tuples of integers: {failure}") from None
    for position, shape in enumerate(given):
        element_count(f"input {position}", shape)
    return given


def _plain_value(value: object, keeps_types: bool = False) -> Any:
    if type(value) in _ALWAYS_PLAIN:
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        if keeps_types:  # a tensor attribute has one
            data = _plain_value((value.ravel() if value.ndim else value).tolist(), keeps_types)
            return {"datatype": ElementType.of(value.dtype).name, "shape": list(value.shape), "data": data}
        value = value.tolist()
    if keeps_types and isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise Cause.BAD_REQUEST.error("a param's string must be UTF-8") from None
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # in quotes, as JSON has no such number
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, list | tuple):
        return [_plain_value(item, keeps_types) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain_value(item, keeps_types) for name, item in value.items()}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    raise Cause.BAD_REQUEST.error(f"a param cannot be a {type(value).__name__}")
