"""Builds calls from the arguments that both clients take."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from tensorpier._calls import Call, Dialect, Input
from tensorpier._resident import Handle
from tensorpier._results import Outputs
from tensorpier._retries import Timeout
from tensorpier.protocol.arrays import is_untyped, to_array
from tensorpier.protocol.documents import ModelMetadata
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import Params, checked_shapes, labelled_inputs, op_call
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Shape

Version: TypeAlias = str | int | None

_LARGEST_PRIORITY = 2**32 - 1


class InferOptions(TypedDict, total=False):
    """The arguments on which the overloads of `infer` agree."""

    outputs: Iterable[str] | None
    version: Version
    priority: int
    timeout: Timeout


class OpOptions(TypedDict, total=False):
    """The same for `run_op`."""

    extras: Params
    priority: int
    timeout: Timeout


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
    keep: bool | str,
    metadata: ModelMetadata | None,
) -> Call[Outputs[Any]]:
    types = {spec["name"]: ElementType.named(spec["datatype"]) for spec in metadata["inputs"]} if metadata else {}
    tensors = {name: _input(f"input {name!r}", value, types.get(name)) for name, value in inputs.items()}
    wanted = [outputs] if isinstance(outputs, str) else list(outputs or ())
    return dialect.infer(model, version_text(version), tensors, wanted, _checked(priority), _kept_as(keep))


def run_op(
    dialect: Dialect,
    op: str | int,
    inputs: Sequence[Any],
    params: Params,
    extras: Params,
    priority: int,
    keep: bool | str,
) -> Call[Outputs[Any]]:
    tensors = [_input(label, value) for label, value in labelled_inputs(inputs)]
    return dialect.run_op(op_call(op, params, extras), tensors, _checked(priority), _kept_as(keep))


def put(dialect: Dialect, array: Any, residency: str) -> Call[Outputs[Any]]:
    if not isinstance(residency, str):
        raise Cause.BAD_REQUEST.error(f"residency must be one of {', '.join(Residency)}, but is {residency!r}")
    return dialect.put_tensor(to_array("the array to put", array), Residency.named(residency).value)


def op_shapes(
    dialect: Dialect, op: str | int, shapes: Iterable[Iterable[int]], params: Params, extras: Params
) -> Call[list[Shape]]:
    return dialect.op_shapes(op_call(op, params, extras), checked_shapes(shapes))


def op_dtypes(
    dialect: Dialect, op: str | int, dtypes: Iterable[DTypeLike], params: Params, extras: Params
) -> Call[list[np.dtype[Any]]]:
    datatypes = [ElementType.of(np.dtype(dtype)).name for dtype in dtypes]
    call = dialect.op_dtypes(op_call(op, params, extras), datatypes)
    return call.then(lambda names: [ElementType.named(name).dtype for name in names])


def _input(label: str, value: Any, wanted: ElementType | None = None) -> Input:
    return value.id if isinstance(value, Handle) else to_array(label, value, wanted)


def _kept_as(keep: bool | str) -> str:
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
