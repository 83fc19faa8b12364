"""A user op's params: a plain dataclass, laid out as C would lay it out after the sub-op number."""

import struct
from collections.abc import Mapping
from dataclasses import MISSING, Field, field, fields, is_dataclass, make_dataclass, replace
from enum import IntEnum
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.param_types import Bool, Choice, Float32, Int32, Int64, ListOf, ParamType, shown
from tensorpier_server.ops.params import ParamLayout

SUB_OP_PARAM = "op_type"
_SUB_OP = struct.Struct("<i")
_SCALARS: dict[object, Any] = {
    bool: Bool,
    int: Int32,
    np.int32: Int32,
    np.int64: Int64,
    float: Float32,
    np.float32: Float32,
}


def sub_op_in(named: Mapping[str, object], block: bytes | None) -> int:
    if block is not None:
        if len(block) < _SUB_OP.size:
            raise Cause.BAD_REQUEST.error(
                f"op 3's params start with a 4-byte sub-op number, but {len(block)} bytes came"
            )
        return int(_SUB_OP.unpack_from(block)[0])
    given = next((value for name, value in named.items() if name.lower() == SUB_OP_PARAM), None)
    if (sub_op := Int32("").convert(given)) is None:
        raise Cause.BAD_REQUEST.error(f"op 3 needs a sub-op number in param {SUB_OP_PARAM}, but {shown(given)} came")
    return sub_op


def layout_of(declaration: type, sub_op: int | None) -> ParamLayout[Any]:
    """What it parses has the declaration's fields, and the sub-op number if there is one."""
    if not is_dataclass(declaration):
        raise TypeError("Params must be a dataclass")
    members: list[Any] = []
    end = widest = _SUB_OP.size
    if sub_op is not None:
        number = Int32("The sub-op number.", 0, minimum=sub_op, maximum=sub_op)
        members.append((SUB_OP_PARAM, Annotated[int, number], field(default=sub_op)))
    hints = get_type_hints(declaration)
    for declared in fields(declaration):
        kind = _param_type(declared, hints[declared.name])
        alignment = struct.calcsize(f"<{kind.packing[-1]}")
        offset = end + -end % alignment
        end, widest = offset + struct.calcsize(f"<{kind.packing}"), max(widest, alignment)
        default = declared.default if declared.default_factory is MISSING else declared.default_factory()
        members.append((declared.name, Annotated[Any, replace(kind, offset=offset)], field(default=default)))
    parsed = make_dataclass("Params", members, kw_only=True)
    return ParamLayout(parsed, struct_size=end + -end % widest, zero_extends=True)


def _param_type(declared: Field[Any], hint: Any) -> ParamType:
    summary = declared.metadata.get("summary", "")
    if hint in _SCALARS:
        scalar: ParamType = _SCALARS[hint](summary)
        return scalar
    if isinstance(hint, type) and issubclass(hint, IntEnum):
        return Choice(summary, among=hint)
    entries = {_SCALARS.get(entry) for entry in get_args(hint)}
    if get_origin(hint) is tuple and len(entries) == 1 and (entry := entries.pop()) in (Int32, Int64, Float32):
        return ListOf(summary, count=len(get_args(hint)), entry=entry)
    raise TypeError(
        f"Params.{declared.name} must be a bool, int, numpy.int64, float or IntEnum, or a tuple of a fixed count of "
        f"one kind of number, but is {hint}"
    )
