"""Builds calls from the arguments that both clients take."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from tensorpier._calls import Call, Dialect
from tensorpier._resident import Handle
from tensorpier._retries import Timeout
from tensorpier._work import Input, Work
from tensorpier.protocol.arrays import is_untyped, to_array
from tensorpier.protocol.documents import ModelMetadata
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import Params, checked_shapes, labelled_inputs, op_call, without_absent
from tensorpier.protocol.parameters import ParameterValue, is_reserved
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Shape, byte_size

Version: TypeAlias = str | int | None
Parameters: TypeAlias = Mapping[str, ParameterValue] | None

_LARGEST_PRIORITY = 2**32 - 1


class InferOptions(TypedDict, total=False):
    """The arguments on which the overloads of `infer` agree."""

    outputs: Iterable[str] | None
    version: Version
    parameters: Parameters
    priority: int
    timeout: Timeout


class OpOptions(TypedDict, total=False):
    """The same for `run_op`."""

    extras: Params
    priority: int
    timeout: Timeout


def version_text(version: Version) -> str:
    return "" if version is None else str(version)


def pin(dialect: Dialect, model: str, version: int | str) -> Call[None]:
    if not (text := version_text(version)):
        raise Cause.BAD_REQUEST.error("a pin needs a version; unpin removes one")
    return dialect.pin(model, text)


def require_name(model: object) -> None:
    if not isinstance(model, str):
        raise Cause.BAD_REQUEST.error(f"a model goes by its name, and a computation by its .id, but {model!r} came")


def needs_metadata(inputs: Mapping[str, Any]) -> bool:
    """Whether an input is made of Python values, whose element type only the model's metadata can tell."""
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise Cause.BAD_REQUEST.error("a model's inputs must be a dict of arrays by name")
    needed = False
    for name, value in inputs.items():
        if not isinstance(name, str):
            raise Cause.BAD_REQUEST.error(f"a model's inputs go by their names, but the key {name!r} came")
        needed = needed or (type(value) is not np.ndarray and is_untyped(value))
    return needed


def infer(
    model: str,
    version: Version,
    outputs: Iterable[str] | None,
    priority: int,
    keep: bool | str,
    parameters: Parameters = None,
) -> Callable[[Mapping[str, Any], ModelMetadata | None], Work]:
    """Checks the options once, and gives what makes the work from some inputs. `run_op` does likewise."""
    require_name(model)
    wanted = [outputs] if isinstance(outputs, str) else list(outputs or ())
    options = kept_as(keep), _checked(priority), version_text(version), wanted, parameters or {}

    def with_inputs(inputs: Mapping[str, Any], metadata: ModelMetadata | None) -> Work:
        types = {spec["name"]: ElementType.named(spec["datatype"]) for spec in metadata["inputs"]} if metadata else {}
        tensors: list[tuple[str, Input]] = []
        size = 0
        for name, value in inputs.items():  # one plain loop, as this is much of a map's cost for each item
            if isinstance(value, Handle):
                tensors.append((name, value.id))
            else:
                tensors.append((name, array := to_array(f"input {name!r}", value, types.get(name))))
                size += byte_size(array)
        return Work("infer", model, tensors, size, *options)

    return with_inputs


def custom_parameters(parameters: Parameters) -> dict[str, ParameterValue]:
    if not isinstance(parameters, Mapping | None):
        raise Cause.BAD_REQUEST.error("parameters must be a dict of strings, numbers and booleans by name")
    checked = {}
    for name, given in (parameters or {}).items():
        if not isinstance(name, str) or is_reserved(name):
            raise Cause.BAD_REQUEST.error(f"{name!r} cannot name a custom parameter")
        value: Any = given
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, ParameterValue) or (isinstance(value, float) and not math.isfinite(value)):
            raise Cause.BAD_REQUEST.error(
                f"the parameter {name!r} must be a string, a finite number or a boolean, but is {value!r}"
            )
        checked[name] = value
    return checked


def run_op(
    op: str | int, params: Params, extras: Params, priority: int, keep: bool | str
) -> Callable[[Sequence[Any]], Work]:
    call, residency, priority = op_call(op, params, extras), kept_as(keep), _checked(priority)

    def with_inputs(inputs: Sequence[Any]) -> Work:
        own, inputs = without_absent(call, inputs)
        tensors = [("", _input(label, value)) for label, value in labelled_inputs(inputs)]
        return Work("run_op", call.op, tensors, _size_of(tensors), residency, priority, op=own)

    return with_inputs


def put(array: Any, residency: str) -> Work:
    if not isinstance(residency, str):
        raise Cause.BAD_REQUEST.error(f"residency must be one of {', '.join(Residency)}, but is {residency!r}")
    tensors = [("", to_array("the array to put", array))]
    return Work("put", "", tensors, _size_of(tensors), Residency.named(residency).value)


def op_shapes(
    dialect: Dialect, op: str | int, shapes: Iterable[Iterable[int]], params: Params, extras: Params
) -> Call[list[Shape]]:
    call, shapes = without_absent(op_call(op, params, extras), shapes)
    return dialect.op_shapes(call, checked_shapes(shapes))


def op_dtypes(
    dialect: Dialect, op: str | int, dtypes: Iterable[DTypeLike], params: Params, extras: Params
) -> Call[list[np.dtype[Any]]]:
    asked, dtypes = without_absent(op_call(op, params, extras), dtypes)
    datatypes = [ElementType.of(np.dtype(dtype)).name for dtype in dtypes]
    call = dialect.op_dtypes(asked, datatypes)
    return call.then(lambda names: [ElementType.named(name).dtype for name in names])


def _input(label: str, value: Any) -> Input:
    return value.id if isinstance(value, Handle) else to_array(label, value)


def _size_of(tensors: Sequence[tuple[str, Input]]) -> int:
    return sum([byte_size(given) for _, given in tensors if not isinstance(given, str)])


def kept_as(keep: bool | str) -> str:
    if not keep:
        return ""
    if keep is True:
        return Residency.PERSISTENT.value
    if not isinstance(keep, str):
        raise Cause.BAD_REQUEST.error(f"keep must be True, False or one of {', '.join(Residency)}, but is {keep!r}")
    return Residency.named(keep).value


def _checked(priority: int) -> int:
    if not 0 <= priority <= _LARGEST_PRIORITY:
        raise Cause.BAD_REQUEST.error(f"priority must be 0 to {_LARGEST_PRIORITY}, but is {priority}")
    return operator.index(priority)
