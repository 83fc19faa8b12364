"""An op's params, read by name or from its C struct.

They are declared once, as a frozen dataclass whose fields are annotated with their types:

    k: Annotated[int, Int32("How many to keep.", offset=0, minimum=-1)] = -1
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from enum import IntEnum
from typing import Any, Generic, TypeVar, get_args

from tensorpier.protocol.documents import OpParam
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.ops.param_types import ParamType, shown

P = TypeVar("P")


class ParamLayout(Generic[P]):
    """With `zero_extends`, a struct that is cut short reads as if zero bytes followed; otherwise it is refused."""

    def __init__(self, declaration: type[P], *, struct_size: int, zero_extends: bool = False) -> None:
        self.struct_size = struct_size
        self._declaration = declaration
        declared = fields(declaration)  # type: ignore[arg-type]  # P is a dataclass
        self._types: dict[str, ParamType] = {field.name: get_args(field.type)[1] for field in declared}
        self._defaults: dict[str, Any] = {
            field.name: field.default for field in declared if field.default is not MISSING
        }
        self._offsets = {name: kind.offset for name, kind in self._types.items() if kind.offset is not None}
        ends = [offset + self._types[name].packing.size for name, offset in self._offsets.items()]
        # The compiler's padding after the last field says nothing, so it may always be left off.
        self._shortest_struct = 0 if zero_extends else max(ends, default=0)

    def parse(self, named: Mapping[str, object], struct: bytes | None) -> P:
        for name in named:
            if name not in self._types:
                raise Cause.BAD_REQUEST.error(f"unknown param {quoted(name)}; the params are {', '.join(self._types)}")
            if struct is not None and name in self._offsets:
                raise Cause.BAD_REQUEST.error(f"param {name} is in the struct, so it cannot also be given by name")
        given = {**self._defaults, **named, **({} if struct is None else self._unpack(struct))}
        if missing := [name for name in self._types if name not in given]:
            raise Cause.BAD_REQUEST.error(f"required params are missing: {', '.join(missing)}")
        return self._declaration(**{name: self._convert(name, value) for name, value in given.items()})

    def describe(self) -> list[OpParam]:
        params = [kind.describe(name, required=name not in self._defaults) for name, kind in self._types.items()]
        for param in params:
            if not param["required"]:
                default = self._defaults[param["name"]]
                param["default"] = default.value if isinstance(default, IntEnum) else default
        return params

    def _unpack(self, struct: bytes) -> dict[str, object]:
        if not self._shortest_struct <= len(struct) <= self.struct_size:
            raise Cause.BAD_REQUEST.error(f"the param struct has {self.struct_size} bytes, but {len(struct)} came")
        whole = struct.ljust(self.struct_size, b"\0")
        return {name: self._types[name].packing.unpack_from(whole, at)[0] for name, at in self._offsets.items()}

    def _convert(self, name: str, value: object) -> object:
        converted = self._types[name].convert(value)
        if converted is None:
            raise Cause.BAD_REQUEST.error(f"param {name} must be {self._types[name].expected}, but {shown(value)} came")
        return converted
